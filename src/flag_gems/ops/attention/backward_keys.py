"""dK and dV of attention's backward pass, by FlashAttention-2 (Dao, 2023).

    P = exp(S - lse);  dP = dO V^T;  dS = P * (dP - delta);  dK = scale * dS^T Q;  dV = P^T dO

One program holds BLOCK_N keys, and loops over the queries of every head in its GQA group. Tiles are (keys, queries), so
that P^T and dS^T need no transpose.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.ops.attention import dropout_mask, head_parts, row_stats, scores
from flag_gems.ops.attention.schedule import locate
from flag_gems.ops.attention.sequences import place, stats_start
from flag_gems.ops.attention.spans import mask_queries, narrow_queries


@triton.jit
def _accumulate(
    grads, held, stats, grad_out, inputs, scoring, window, dropout, spans, clear, item, start, stop,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Adds the terms of the queries [start, stop). With `spans`, they stand in for the mask tensor."""
    ACC: tl.constexpr = inputs.acc_dtype
    dk, dv = grads
    k, v = held
    sequence, batch, kv_head, heads, group, first, queries, keys, q_start, own_start, low, high = item
    columns = first + tl.arange(0, k[0].shape[0])[:, None]
    for step in range(tl.cdiv(tl.maximum(stop - start, 0), BLOCK_M) * group):  # one loop keeps the pipeline full
        m, head = start + step // group * BLOCK_M, kv_head * group + step % group
        rows = tl.multiple_of(m, BLOCK_M) + tl.arange(0, BLOCK_M)
        q = head_parts.load(inputs.q, batch, head, q_start + m, q_start + queries, BLOCK_M)
        do = head_parts.load(grad_out, batch, head, q_start + m, q_start + queries, BLOCK_M)
        own_stats = row_stats.address(stats, batch * heads + head, own_start) + rows
        has_stats = rows < tl.cdiv(queries, row_stats.ALIGNMENT) * row_stats.ALIGNMENT
        offset = tl.load(own_stats, has_stats, other=scores.INF)
        if scoring.has_additive_mask:  # delta is loaded later: all three at once would spill registers
            log2_sum = tl.load(own_stats + 2 * stats.length, has_stats, other=0.0)
        else:
            log2_sum = tl.zeros_like(offset)
            delta = tl.load(own_stats + stats.length, has_stats, other=0.0)

        product = head_parts.dot_rows(k, q, PRECISION, ACC)
        dp = head_parts.dot_rows(v, do, PRECISION, ACC)
        s = scores.score(product, scoring, sequence, head, rows[None, :], columns, queries, keys)
        if spans is not False:
            s, dp = mask_queries(s, dp, spans, clear, batch, m, columns, queries)
        if window.left is not False or window.right is not False:
            if scores.needs_masking(m, m + BLOCK_M - 1, first, first + k[0].shape[0], low, high, keys):
                s = scores.mask_window(s, window, rows[None, :], columns, low, high, keys)
        if scoring.has_boolean_mask:
            dp = tl.where(s == -scores.INF, 0.0, dp)  # a masked value may be NaN
        p = row_stats.probabilities(s, scoring, offset[None, :], log2_sum[None, :], spans is not False)
        kept = p
        if dropout is not False:
            dropout_key = dropout_mask.load_key(dropout, sequence * heads + head)
            kept = dropout_mask.apply(p, dropout, dropout_key, rows[None, :], columns)
            dp = dropout_mask.apply(dp, dropout, dropout_key, rows[None, :], columns)
        dv = head_parts.accumulate(dv, kept, do, PRECISION)
        if scoring.has_additive_mask:
            delta = tl.load(own_stats + stats.length, has_stats, other=0.0)
        ds = scores.through_softcap(p * (dp - delta[None, :]), product, scoring)
        dk = head_parts.accumulate(dk, ds, q, PRECISION)
    return dk, dv


@triton.jit(do_not_specialize=["spans", "work"])
def gems_attention_backward_keys(
    grad_k, grad_v, stats, grad_out, inputs, scoring, unbiased, window, dropout, spans, work,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """`unbiased` is `scoring` without the mask tensor, for programs whose `spans` are exact."""
    ACC: tl.constexpr = inputs.acc_dtype
    batch, kv_head, rank, _ = locate(tl.program_id(0), work.order)
    sequence, q_start, k_start, first, queries, keys = place(work, batch, rank, BLOCK_N, True)
    low, high = scores.window_offsets(window, queries, keys, k_start)
    start, stop = scores.query_range(first, first + BLOCK_N - 1, low, high, queries, keys, BLOCK_M)
    own_start = stats_start(work, sequence, q_start, row_stats.ALIGNMENT)
    heads, group = work.order.heads * work.sizes.group, work.sizes.group
    item = sequence, batch, kv_head, heads, group, first, queries, keys, q_start, own_start, low, high
    k_end = tl.minimum(k_start + keys, work.sizes.visible_keys)
    k = head_parts.load(inputs.k, batch, kv_head // work.sizes.splits, k_start + first, k_end, BLOCK_N)
    v = head_parts.load(inputs.v, batch, kv_head // work.sizes.splits, k_start + first, k_end, BLOCK_N)

    dk, dv = head_parts.zeros(inputs.k, BLOCK_N, ACC), head_parts.zeros(inputs.v, BLOCK_N, ACC)
    if spans is not False:
        end = tl.minimum(first + BLOCK_N, keys)
        start, stop, is_exact, clear = narrow_queries(spans, batch, first, end, queries, start, stop, BLOCK_M)
        dk, dv = _accumulate(
            (dk, dv), (k, v), stats, grad_out, inputs, unbiased, window, dropout, spans, clear, item, start,
            tl.where(is_exact, stop, start), PRECISION, BLOCK_M,
        )  # fmt: skip
        stop = tl.where(is_exact, start, stop)
    dk, dv = _accumulate(
        (dk, dv), (k, v), stats, grad_out, inputs, scoring, window, dropout, False, False, item, start, stop,
        PRECISION, BLOCK_M,
    )  # fmt: skip

    is_seen = scores.is_seen(first + tl.arange(0, BLOCK_N)[:, None], low, high, queries, keys)
    dk = head_parts.zero_where(~is_seen, head_parts.times(dk, tl.cast(scoring.scale, ACC)))
    dv = head_parts.zero_where(~is_seen, dv)
    limit = work.sizes.keys
    if work.is_packed:
        limit = k_start + keys
    head_parts.store(grad_k, batch, kv_head, k_start + first, limit, dk)
    head_parts.store(grad_v, batch, kv_head, k_start + first, limit, dv)
