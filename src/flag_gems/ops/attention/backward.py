"""The backward pass of FlashAttention-2 (Dao, 2023), as one kernel for dQ and one for dK and dV.

    P = exp(S - lse);  dP = dO V^T;  delta = rowsum(dO * O);  dS = P * (dP - delta)
    dQ = scale * dS K;  dK = scale * dS^T Q;  dV = P^T dO

A dQ program holds BLOCK_M queries and loops over keys. A dK/dV program holds BLOCK_N keys and loops over the queries of
every head in its GQA group. Both recompute P. That makes seven matmuls where atomic adds to dQ would need five, but
the result is deterministic, and dQ needs no float32 copy.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import dropout_mask, online_softmax, scores, tiles
from flag_gems.ops.attention.problem import Attention, Gradients, bias_tile_bytes, fit_stages
from flag_gems.ops.attention.schedule import locate, schedule
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Multiple, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

# Beyond this, rounding a float32 logsumexp can change the weights by more than 6e-5. At 1e9 it drops all of log(sum).
COARSE_LSE = tl.constexpr(1024.0)


class RowStats(NamedTuple):
    """What the dQ kernel leaves for the dK/dV kernel: each query's offset, delta and log2_sum.

    `data` is (batch, heads, planes, length). Only an additive mask needs the third, which is otherwise 0.
    """

    data: TensorSpec
    length: Multiple
    planes: Constant


@triton.jit
def _stats_address(stats, flat_head, rows):
    return stats.data + flat_head.to(tl.int64) * stats.planes * stats.length + rows


@triton.jit
def _probabilities(s, scoring, offset, log2_sum):
    """P = exp(s - offset) / 2^log2_sum."""
    if scoring.has_additive_mask:
        return tl.exp2((s - offset) * scores.LOG2E - log2_sum)
    else:
        return online_softmax.exp_scores(s, scoring, offset)


@triton.jit(do_not_specialize=["order", "sizes"])
def gems_attention_backward_queries(
    grad_q, grad_bias, stats, grad_out, out, lse, inputs, scoring, window, dropout, order, sizes,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    ACC: tl.constexpr = inputs.acc_dtype
    queries, keys = sizes.queries, sizes.keys
    batch, head, rank, _ = locate(tl.program_id(0), order)
    first = (order.tiles - 1 - rank) * BLOCK_M
    last = first + BLOCK_M - 1
    rows = first + tl.arange(0, BLOCK_M)
    low, high = scores.window_offsets(window, queries, keys)
    start, stop = scores.key_range(window, first, last, low, high, keys, BLOCK_N)
    if grad_bias is not False:
        start, stop = 0, keys  # its zeros have to be written too
    if dropout is not False:
        dropout_key = dropout_mask.saved_key(dropout, batch * order.heads + head)

    q = tiles.load_tile(inputs.q, batch, head, first, queries, BLOCK_M)
    do = tiles.load_tile(grad_out, batch, head, first, queries, BLOCK_M)
    o = tiles.load_tile(out, batch, head, first, queries, BLOCK_M)
    offset = online_softmax.load_lse(tiles.row_address(lse, batch, head, rows), rows < queries, scoring.plain)
    delta = tl.sum(o.to(ACC) * do.to(ACC), 1)
    own_stats = _stats_address(stats, batch * order.heads + head, rows)
    log2_sum = tl.zeros_like(offset)
    if scoring.has_additive_mask:
        # A large finite mask over a whole row, as left padding gives, leaves a logsumexp too coarse to normalise by.
        # Blocks with such a row redo the online softmax, and keep its maximum and its sum apart.
        is_coarse = (tl.abs(offset) > COARSE_LSE) & (offset != scores.INF)
        redo_stop = tl.where(tl.max(is_coarse.to(tl.int32), 0) > 0, stop, start)
        row_max, row_sum, _unused = online_softmax.initial_state(BLOCK_M, 1, ACC)
        for n in tl.range(start, redo_stop, BLOCK_N, num_stages=1):
            columns = n + tl.arange(0, BLOCK_N)[None, :]
            k = tiles.load_tile(inputs.k, batch, head // sizes.group, n, sizes.visible_keys, BLOCK_N)
            s = tl.dot(q, k.T, input_precision=PRECISION, out_dtype=ACC)
            s = scores.score(s, scoring, batch, head, rows[:, None], columns, queries, keys)
            s = scores.mask_window(s, window, rows[:, None], columns, low, high, keys)
            _p, _rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
        offset = tl.where(is_coarse, row_max, offset)
        log2_sum = tl.where(is_coarse, tl.log2(tl.maximum(row_sum, 1.0)), 0.0)
        tl.store(own_stats + 2 * stats.length, log2_sum, rows < stats.length)
    tl.store(own_stats, offset, rows < stats.length)
    tl.store(own_stats + stats.length, delta, rows < stats.length)

    dq = tl.zeros((BLOCK_M, inputs.q.block), ACC)
    for retry in tl.static_range(2 if scoring.has_boolean_mask else 1):
        if retry:
            failed = scores.has_nan(dq)
            dq, stop = tl.where(failed, 0.0, dq), tl.where(failed, stop, start)
        for n in tl.range(start, stop, BLOCK_N, num_stages=1 if retry else None):
            columns = n + tl.arange(0, BLOCK_N)[None, :]
            k = tiles.load_tile(inputs.k, batch, head // sizes.group, n, sizes.visible_keys, BLOCK_N)
            v = tiles.load_tile(inputs.v, batch, head // sizes.group, n, sizes.visible_keys, BLOCK_N)
            s = tl.dot(q, k.T, input_precision=PRECISION, out_dtype=ACC)
            dp = tl.dot(do, v.T, input_precision=PRECISION, out_dtype=ACC)
            s = scores.score(s, scoring, batch, head, rows[:, None], columns, queries, keys)
            if scores.needs_masking(first, last, n, n + BLOCK_N, low, high, keys):
                s = scores.mask_window(s, window, rows[:, None], columns, low, high, keys)
            if dropout is not False:
                dp = dropout_mask.apply(dp, dropout, dropout_key, rows[:, None], columns)
            ds = _probabilities(s, scoring, offset[:, None], log2_sum[:, None]) * (dp - delta[:, None])
            if retry:  # a visible key that is not finite has already made dS NaN
                k, ds = tl.where(tl.abs(k) < scores.INF, k, tl.zeros_like(k)), tl.where(s == -scores.INF, 0.0, ds)
            if grad_bias is not False:
                targets = tiles.row_address(grad_bias, batch, head, rows[:, None]) + columns
                tl.store(targets, ds, (rows[:, None] < queries) & (columns < grad_bias.length))
            dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=PRECISION, out_dtype=ACC)
    tiles.store_tile(grad_q, batch, head, first, queries, dq * tl.cast(scoring.scale, ACC))


@triton.jit(do_not_specialize=["order", "sizes"])
def gems_attention_backward_keys(
    grad_k, grad_v, stats, grad_out, inputs, scoring, window, dropout, order, sizes,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Tiles are (keys, queries) here, so that P^T and dS^T need no transpose."""
    ACC: tl.constexpr = inputs.acc_dtype
    queries, keys, group = sizes.queries, sizes.keys, sizes.group
    batch, kv_head, rank, _ = locate(tl.program_id(0), order)
    first = rank * BLOCK_N
    columns = first + tl.arange(0, BLOCK_N)[:, None]
    low, high = scores.window_offsets(window, queries, keys)
    start, stop = scores.block_range(first, first + BLOCK_N - 1, -high, -low, queries, BLOCK_M)
    k = tiles.load_tile(inputs.k, batch, kv_head, first, sizes.visible_keys, BLOCK_N)
    v = tiles.load_tile(inputs.v, batch, kv_head, first, sizes.visible_keys, BLOCK_N)

    dk, dv = tl.zeros((BLOCK_N, inputs.k.block), ACC), tl.zeros((BLOCK_N, inputs.v.block), ACC)
    for step in range(tl.cdiv(tl.maximum(stop - start, 0), BLOCK_M) * group):  # one loop keeps the pipeline full
        m, head = start + step // group * BLOCK_M, kv_head * group + step % group
        flat_head = batch * order.heads * group + head
        rows = tl.multiple_of(m, BLOCK_M) + tl.arange(0, BLOCK_M)
        q = tiles.load_tile(inputs.q, batch, head, m, queries, BLOCK_M)
        do = tiles.load_tile(grad_out, batch, head, m, queries, BLOCK_M)
        own_stats = _stats_address(stats, flat_head, rows)
        offset = tl.load(own_stats, rows < stats.length, other=scores.INF)
        if scoring.has_additive_mask:  # delta is loaded later: all three at once would spill registers
            log2_sum = tl.load(own_stats + 2 * stats.length, rows < stats.length, other=0.0)
        else:
            log2_sum = tl.zeros_like(offset)
            delta = tl.load(own_stats + stats.length, rows < stats.length, other=0.0)

        s = tl.dot(k, q.T, input_precision=PRECISION, out_dtype=ACC)
        dp = tl.dot(v, do.T, input_precision=PRECISION, out_dtype=ACC)
        s = scores.score(s, scoring, batch, head, rows[None, :], columns, queries, keys)
        if window.left is not False or window.right is not False:
            if scores.needs_masking(m, m + BLOCK_M - 1, first, first + BLOCK_N, low, high, keys):
                s = scores.mask_window(s, window, rows[None, :], columns, low, high, keys)
        if scoring.has_boolean_mask:
            dp = tl.where(s == -scores.INF, 0.0, dp)  # a masked value may be NaN
        p = _probabilities(s, scoring, offset[None, :], log2_sum[None, :])
        kept = p
        if dropout is not False:
            dropout_key = dropout_mask.saved_key(dropout, flat_head)
            kept = dropout_mask.apply(p, dropout, dropout_key, rows[None, :], columns)
            dp = dropout_mask.apply(dp, dropout, dropout_key, rows[None, :], columns)
        dv = tl.dot(kept.to(q.dtype), do, dv, input_precision=PRECISION, out_dtype=ACC)
        if scoring.has_additive_mask:
            delta = tl.load(own_stats + stats.length, rows < stats.length, other=0.0)
        ds = p * (dp - delta[None, :])
        dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=PRECISION, out_dtype=ACC)
    tiles.store_tile(grad_k, batch, kv_head, first, keys, dk * tl.cast(scoring.scale, ACC))
    tiles.store_tile(grad_v, batch, kv_head, first, keys, dv)


def _default_config(a: Attention, resident: str, streamed: str) -> dict[str, Any]:
    """`resident` names the block whose gradient a program accumulates, and `streamed` the one that it loops over."""
    row_bytes = a.head_block * a.q.itemsize
    if a.q.itemsize == 2:
        blocks = (64, 64) if row_bytes <= 128 else (64, 32) if row_bytes <= 256 else (32, 32)
    else:
        blocks = (32, 32) if row_bytes <= 256 else (32, 16) if row_bytes <= 512 else (16, 16)
    stages = 3 if a.q.itemsize == 2 else 2
    return dict(zip((resident, streamed), blocks), PRECISION="ieee", DESCRIPTORS=False, num_warps=4, num_stages=stages)


def plan_backward(
    p: PlanBuilder, a: Attention, grad: TensorSpec, out: TensorSpec, lse: TensorSpec, into: Gradients
) -> None:
    batch, heads, queries, _ = a.q.shape
    _, kv_heads, keys, _ = a.k.shape
    row_bytes, features, scoring = a.head_block * a.q.itemsize, a.features(), a.scoring()
    length, planes = cdiv(queries, 16) * 16, 3 if scoring.has_additive_mask else 2
    buffer = p.empty((batch, heads, planes, length), compute_type(a.q.dtype))
    stats = RowStats(buffer, Multiple(length, 16), constant(planes))

    config = dict(p.config("attention_backward_queries", _default_config(a, "BLOCK_M", "BLOCK_N"), **features))
    block_m, block_n, use_tma = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS")
    config = fit_stages(p, config, 3 * block_m * row_bytes, 2 * block_n * row_bytes + bias_tile_bytes(a, config))
    order = schedule(cdiv(queries, block_m), batch, heads, 2 * keys * row_bytes // max(a.group, 1))
    p.launch(
        gems_attention_backward_queries,
        order.tiles * order.total,
        grad_q=tiles.matrices(into.q, use_tma * block_m),
        grad_bias=into.bias is not None and tiles.RowValues._make((into.bias, *strides_of(into.bias)[:3], keys)),
        stats=stats,
        grad_out=tiles.matrices(grad, use_tma * block_m),
        out=tiles.matrices(out),
        lse=tiles.row_values(lse),
        inputs=a.inputs(use_tma * block_m, use_tma * block_n),
        scoring=scoring,
        window=a.window(),
        dropout=a.dropout_argument(),
        order=order,
        sizes=a.sizes(),
        **config,
    )

    config = dict(p.config("attention_backward_keys", _default_config(a, "BLOCK_N", "BLOCK_M"), **features))
    block_m, block_n, use_tma = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS")
    per_stage = 2 * block_m * (row_bytes + 8) + bias_tile_bytes(a, config)
    config = fit_stages(p, config, 2 * block_n * row_bytes, per_stage)
    order = schedule(cdiv(keys, block_n), batch, kv_heads, 2 * queries * row_bytes * a.group)
    p.launch(
        gems_attention_backward_keys,
        order.tiles * order.total,
        grad_k=tiles.matrices(into.k, use_tma * block_n),
        grad_v=tiles.matrices(into.v, use_tma * block_n),
        stats=stats,
        grad_out=tiles.matrices(grad, use_tma * block_m),
        inputs=a.inputs(use_tma * block_m, use_tma * block_n),
        scoring=scoring,
        window=a.window(),
        dropout=a.dropout_argument(),
        order=order,
        sizes=a.sizes(),
        **config,
    )
