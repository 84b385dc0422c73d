"""The forward pass: out = softmax(scale * Q K^T + mask) V, by FlashAttention-2 (Dao, 2023).

One program holds BLOCK_M queries of one head, and loops over the keys that they see with an online softmax. Under GQA,
`group` query heads read one KV head.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import dropout_mask, online_softmax, scores, tiles
from flag_gems.ops.attention.packed import plan_packed, suits_packing
from flag_gems.ops.attention.problem import Attention, bias_tile_bytes, fit_stages
from flag_gems.ops.attention.schedule import locate, schedule
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec


@triton.jit(do_not_specialize=["order", "sizes"])
def gems_attention_forward(
    out, lse, inputs, scoring, window, dropout, order, sizes, lse_format,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    ACC: tl.constexpr = inputs.acc_dtype
    queries, keys = sizes.queries, sizes.keys
    batch, head, rank, _ = locate(tl.program_id(0), order)
    first = (order.tiles - 1 - rank) * BLOCK_M  # under a causal mask the last queries have the most work
    last = first + BLOCK_M - 1
    rows = first + tl.arange(0, BLOCK_M)
    low, high = scores.window_offsets(window, queries, keys)
    start, stop = scores.key_range(window, first, last, low, high, keys, BLOCK_N)
    if dropout is not False:
        dropout_key = dropout_mask.new_key(dropout, batch * order.heads + head)

    q = tiles.load_tile(inputs.q, batch, head, first, queries, BLOCK_M)
    row_max, row_sum, acc = online_softmax.initial_state(BLOCK_M, inputs.v.block, ACC)
    for retry in tl.static_range(2 if scoring.has_boolean_mask else 1):
        if retry:
            failed = scores.has_nan(acc)
            row_max, row_sum, acc = online_softmax.reset_if(failed, row_max, row_sum, acc)
            stop = tl.where(failed, stop, start)
        for n in tl.range(start, stop, BLOCK_N, num_stages=1 if retry else None):
            columns = n + tl.arange(0, BLOCK_N)[None, :]
            k = tiles.load_tile(inputs.k, batch, head // sizes.group, n, sizes.visible_keys, BLOCK_N)
            s = tl.dot(q, k.T, input_precision=PRECISION, out_dtype=ACC)
            s = scores.score(s, scoring, batch, head, rows[:, None], columns, queries, keys)
            if scores.needs_masking(first, last, n, n + BLOCK_N, low, high, keys):
                s = scores.mask_window(s, window, rows[:, None], columns, low, high, keys)
            p, rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
            if dropout is not False:
                p = dropout_mask.apply(p, dropout, dropout_key, rows[:, None], columns)
            v = tiles.load_tile(inputs.v, batch, head // sizes.group, n, sizes.visible_keys, BLOCK_N)
            if retry:
                v = scores.zero_masked_keys(v, s)
            acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision=PRECISION, out_dtype=ACC)

    norm, logsumexp = online_softmax.finish(row_max, row_sum, lse_format, scoring.plain)
    tiles.store_tile(out, batch, head, first, queries, acc * norm[:, None])
    if lse is not False:
        # The memory-efficient backward kernel counts on +inf in the padding.
        logsumexp = tl.where(rows < queries, logsumexp, scores.INF)
        tl.store(tiles.row_address(lse, batch, head, rows), logsumexp, rows < lse.length)


def _default_config(a: Attention) -> dict[str, Any]:
    row_bytes = a.head_block * a.q.itemsize
    if a.q.itemsize == 2:
        block_m, block_n = (64, 64) if row_bytes <= 256 else (64, 32)
    else:
        block_m, block_n = (64, 32) if row_bytes <= 256 else (32, 32) if row_bytes <= 512 else (32, 16)
    stages = 3 if a.q.itemsize == 2 else 2
    return dict(BLOCK_M=block_m, BLOCK_N=block_n, PRECISION="ieee", DESCRIPTORS=False, num_warps=4, num_stages=stages)


def plan_forward(p: PlanBuilder, a: Attention, out: TensorSpec, lse: TensorSpec | None) -> None:
    """Fill `out`, and `lse` of shape (batch, heads, queries or more)."""
    if suits_packing(p, a, lse):
        return plan_packed(p, a, out, lse)
    batch, heads, queries, _ = a.q.shape
    keys, row_bytes = a.k.shape[2], a.head_block * a.q.itemsize
    config = dict(p.config("attention_forward", _default_config(a), **a.features()))
    block_m, block_n, use_tma = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS")
    config = fit_stages(p, config, block_m * row_bytes, 2 * block_n * row_bytes + bias_tile_bytes(a, config))
    order = schedule(cdiv(queries, block_m), batch, heads, 2 * keys * row_bytes // max(a.group, 1))
    p.launch(
        gems_attention_forward,
        order.tiles * order.total,
        out=tiles.matrices(out, use_tma * block_m),
        lse=tiles.row_values(lse),
        inputs=a.inputs(use_tma * block_m, use_tma * block_n),
        scoring=a.scoring(),
        window=a.window(),
        dropout=a.dropout_argument(a.dropout is not None and p.random(None, 4)),
        order=order,
        sizes=a.sizes(),
        lse_format=a.lse_format,
        **config,
    )
