"""The backward pass, as one kernel for the queries' gradient and one for the keys' and values'.

Both recompute the weights. That makes seven products where atomic additions would need five, but the result is the
same on every run, and no float32 copy of a gradient is needed.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import scores, tiles
from flag_gems.ops.attention.problem import Attention, Gradients, bias_tile_bytes, fit_stages, statistic
from flag_gems.ops.attention.schedule import locate, schedule
from flag_gems.ops.products.gemm import strides_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.dtypes import compute_type
from flag_gems.runtime.operands import Multiple, Opaque, TensorSpec


@triton.jit
def _saved_key(dropout, flat_head):
    return scores.dropout_key(tl.load(dropout.state), tl.load(dropout.state + 1), flat_head)


@triton.jit(do_not_specialize=["order", "queries", "keys", "group"])
def gems_attention_backward_queries(
    grad_q, grad_bias, terms, grad, out, lse, q, k, v, scoring, band, dropout, order, queries, keys, group, length,
    ACC: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Also fills `terms`, of shape (batch, heads, 2, length), for the other kernel.

    They are each query's offset from scores to weights, and the weighted mean of its weights' gradients.
    """
    batch, head, rank, _ = locate(tl.program_id(0), order)
    first = (order.tiles - 1 - rank) * BLOCK_M
    rows = first + tl.arange(0, BLOCK_M)
    low, high = scores.reach(band, queries, keys)
    start, stop = scores.span(first, first + BLOCK_M - 1, low, high, keys, BLOCK_N)
    if grad_bias is not False:
        start, stop = 0, keys  # its zeros have to be written too
    if dropout is not False:
        key = _saved_key(dropout, batch * order.heads + head)

    q_tile = tiles.load_tile(q, batch, head, first, queries, BLOCK_M)
    grad_tile = tiles.load_tile(grad, batch, head, first, queries, BLOCK_M)
    out_tile = tiles.load_tile(out, batch, head, first, queries, BLOCK_M)
    offset = scores.saved_offset(tiles.row_address(lse, batch, head, rows), rows < queries, scoring.plain)
    mean = tl.sum(out_tile.to(ACC) * grad_tile.to(ACC), 1)
    own_terms = terms + (batch * order.heads + head).to(tl.int64) * 2 * length + rows
    tl.store(own_terms, offset, rows < length)
    tl.store(own_terms + length, mean, rows < length)

    acc = tl.zeros((BLOCK_M, q.block), ACC)
    for n in range(start, stop, BLOCK_N):
        columns = n + tl.arange(0, BLOCK_N)[None, :]
        k_tile = tiles.load_tile(k, batch, head // group, n, keys, BLOCK_N)
        v_tile = tiles.load_tile(v, batch, head // group, n, keys, BLOCK_N)
        s = tl.dot(q_tile, k_tile.T, input_precision=PRECISION, out_dtype=ACC)
        grad_weights = tl.dot(grad_tile, v_tile.T, input_precision=PRECISION, out_dtype=ACC)
        s = scores.score(s, scoring, batch, head, rows[:, None], columns, queries, keys)
        if scores.crosses_edge(first, first + BLOCK_M - 1, n, n + BLOCK_N, low, high, keys):
            s = scores.hide(s, band, rows[:, None], columns, low, high, keys)
        if dropout is not False:
            grad_weights = scores.drop(grad_weights, dropout, key, rows[:, None], columns)
        grad_s = scores.weigh(s, scoring, offset[:, None]) * (grad_weights - mean[:, None])
        if grad_bias is not False:
            targets = tiles.row_address(grad_bias, batch, head, rows[:, None]) + columns
            tl.store(targets, grad_s, (rows[:, None] < queries) & (columns < grad_bias.length))
        acc = tl.dot(grad_s.to(k_tile.dtype), k_tile, acc, input_precision=PRECISION, out_dtype=ACC)
    tiles.store_tile(grad_q, batch, head, first, queries, acc * tl.cast(scoring.scale, ACC))


@triton.jit(do_not_specialize=["order", "queries", "keys", "group"])
def gems_attention_backward_keys(
    grad_k, grad_v, terms, grad, q, k, v, scoring, band, dropout, order, queries, keys, group, length,
    ACC: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Tiles are (keys, queries) here, so that no computed operand of a product has to be transposed."""
    batch, key_head, rank, _ = locate(tl.program_id(0), order)
    first = rank * BLOCK_N
    columns = first + tl.arange(0, BLOCK_N)[:, None]
    low, high = scores.reach(band, queries, keys)
    start, stop = scores.span(first, first + BLOCK_N - 1, -high, -low, queries, BLOCK_M)
    k_tile = tiles.load_tile(k, batch, key_head, first, keys, BLOCK_N)
    v_tile = tiles.load_tile(v, batch, key_head, first, keys, BLOCK_N)

    k_acc, v_acc = tl.zeros((BLOCK_N, k.block), ACC), tl.zeros((BLOCK_N, v.block), ACC)
    for step in range(tl.cdiv(tl.maximum(stop - start, 0), BLOCK_M) * group):  # one loop keeps the pipeline full
        m, head = start + step // group * BLOCK_M, key_head * group + step % group
        flat_head = batch * order.heads * group + head
        rows = tl.multiple_of(m, BLOCK_M) + tl.arange(0, BLOCK_M)
        q_tile = tiles.load_tile(q, batch, head, m, queries, BLOCK_M)
        grad_tile = tiles.load_tile(grad, batch, head, m, queries, BLOCK_M)
        own_terms = terms + flat_head.to(tl.int64) * 2 * length + rows
        offset = tl.load(own_terms, rows < length, other=scores.INF)
        mean = tl.load(own_terms + length, rows < length, other=0.0)

        s = tl.dot(k_tile, q_tile.T, input_precision=PRECISION, out_dtype=ACC)
        grad_weights = tl.dot(v_tile, grad_tile.T, input_precision=PRECISION, out_dtype=ACC)
        s = scores.score(s, scoring, batch, head, rows[None, :], columns, queries, keys)
        if band.before is not False or band.after is not False:
            if scores.crosses_edge(m, m + BLOCK_M - 1, first, first + BLOCK_N, low, high, keys):
                s = scores.hide(s, band, rows[None, :], columns, low, high, keys)
        weights = scores.weigh(s, scoring, offset[None, :])
        kept = weights
        if dropout is not False:
            key = _saved_key(dropout, flat_head)
            kept = scores.drop(weights, dropout, key, rows[None, :], columns)
            grad_weights = scores.drop(grad_weights, dropout, key, rows[None, :], columns)
        v_acc = tl.dot(kept.to(q_tile.dtype), grad_tile, v_acc, input_precision=PRECISION, out_dtype=ACC)
        grad_s = weights * (grad_weights - mean[None, :])
        k_acc = tl.dot(grad_s.to(q_tile.dtype), q_tile, k_acc, input_precision=PRECISION, out_dtype=ACC)
    tiles.store_tile(grad_k, batch, key_head, first, keys, k_acc * tl.cast(scoring.scale, ACC))
    tiles.store_tile(grad_v, batch, key_head, first, keys, v_acc)


def _default_config(a: Attention, resident: str, streamed: str) -> dict[str, Any]:
    """`resident` names the block of rows whose gradient a program accumulates."""
    row_bytes = a.head_block * a.q.itemsize
    if a.q.itemsize == 2:
        kept, passing = (64, 64) if row_bytes <= 128 else (64, 32) if row_bytes <= 256 else (32, 32)
    else:
        kept, passing = (32, 32) if row_bytes <= 256 else (32, 16) if row_bytes <= 512 else (16, 16)
    stages = 3 if a.q.itemsize == 2 else 2
    return {resident: kept, streamed: passing} | dict(
        PRECISION="ieee", DESCRIPTORS=False, num_warps=4, num_stages=stages
    )


def plan_backward(
    p: PlanBuilder, a: Attention, grad: TensorSpec, out: TensorSpec, lse: TensorSpec, into: Gradients
) -> None:
    batch, heads, queries, _ = a.q.shape
    _, key_heads, keys, _ = a.k.shape
    row_bytes, wide = a.head_block * a.q.itemsize, compute_type(a.q.dtype)
    features = a.features()
    length = cdiv(queries, 16) * 16
    terms = p.empty((batch, heads, 2, length), wide)
    dropout = a.dropout is not None and scores.Dropout(a.dropout.as_float(), Opaque(a.random_state))
    rules, sizes = (a.scoring(), a.band(), dropout), (queries, keys, a.group, Multiple(length, 16))

    config = dict(p.config("attention_backward_queries", _default_config(a, "BLOCK_M", "BLOCK_N"), **features))
    rows, columns, described = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS")
    config = fit_stages(p, config, 3 * rows * row_bytes, 2 * columns * row_bytes + bias_tile_bytes(a, config))
    order = schedule(cdiv(queries, rows), batch, heads, 2 * keys * row_bytes // max(a.group, 1))
    p.launch(
        gems_attention_backward_queries,
        order.tiles * order.total,
        tiles.matrices(into.q, described * rows),
        into.bias is not None and tiles.Statistic._make((into.bias, *strides_of(into.bias)[:3], keys)),
        terms,
        tiles.matrices(grad, described * rows),
        tiles.matrices(out),
        statistic(lse),
        tiles.matrices(a.q, described * rows),
        *(tiles.matrices(each, described * columns) for each in (a.k, a.v)),
        *rules,
        order,
        *sizes,
        ACC=wide,
        **config,
    )

    config = dict(p.config("attention_backward_keys", _default_config(a, "BLOCK_N", "BLOCK_M"), **features))
    rows, columns, described = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS")
    config = fit_stages(p, config, 2 * columns * row_bytes, 2 * rows * (row_bytes + 8) + bias_tile_bytes(a, config))
    order = schedule(cdiv(keys, columns), batch, key_heads, 2 * queries * row_bytes * a.group)
    p.launch(
        gems_attention_backward_keys,
        order.tiles * order.total,
        *(tiles.matrices(each, described * columns) for each in (into.k, into.v)),
        terms,
        *(tiles.matrices(each, described * rows) for each in (grad, a.q)),
        *(tiles.matrices(each, described * columns) for each in (a.k, a.v)),
        *rules,
        order,
        *sizes,
        ACC=wide,
        **config,
    )
