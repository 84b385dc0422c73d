"""dQ of attention's backward pass, by FlashAttention-2 (Dao, 2023).

    P = exp(S - lse);  dP = dO V^T;  delta = rowsum(dO * O);  dS = P * (dP - delta);  dQ = scale * dS K

One program holds BLOCK_M queries of one head and loops over keys. It also writes `stats` for the dK/dV kernel.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.ops.attention import dropout_mask, head_parts, online_softmax, row_stats, scores, tiles
from flag_gems.ops.attention.schedule import locate
from flag_gems.ops.attention.sequences import place, stats_start
from flag_gems.ops.attention.spans import mask_keys, narrow_keys


@triton.jit
def _accumulate(
    dq, grad_bias, held, inputs, scoring, window, dropout, own_spans, item, start, stop,
    IS_RETRY: tl.constexpr, PRECISION: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Adds dS K for the keys [start, stop) to `dq`."""
    ACC: tl.constexpr = inputs.acc_dtype
    q, do, offset, log2_sum, delta = held
    sequence, batch, head, kv_head, first, queries, keys, k_start, k_end, low, high, dropout_key = item
    rows = first + tl.arange(0, q[0].shape[0])[:, None]
    for n in tl.range(start, stop, BLOCK_N, num_stages=1 if IS_RETRY else None):
        columns = n + tl.arange(0, BLOCK_N)[None, :]
        k = head_parts.load(inputs.k, batch, kv_head, k_start + n, k_end, BLOCK_N)
        v = head_parts.load(inputs.v, batch, kv_head, k_start + n, k_end, BLOCK_N)
        product = head_parts.dot_rows(q, k, PRECISION, ACC)
        dp = head_parts.dot_rows(do, v, PRECISION, ACC)
        s = scores.score(product, scoring, sequence, head, rows, columns, queries, keys)
        if own_spans is not False:
            s = mask_keys(s, own_spans, n)
        if scores.needs_masking(first, first + q[0].shape[0] - 1, n, n + BLOCK_N, low, high, keys):
            s = scores.mask_window(s, window, rows, columns, low, high, keys)
        if dropout is not False:
            dp = dropout_mask.apply(dp, dropout, dropout_key, rows, columns)
        p = row_stats.probabilities(s, scoring, offset[:, None], log2_sum[:, None], own_spans is not False)
        ds = p * (dp - delta[:, None])
        if IS_RETRY:  # a visible key that is not finite has already made dS NaN
            k, ds = head_parts.zero_unless_finite(k), tl.where(s == -scores.INF, 0.0, ds)
        if grad_bias is not False:
            targets = tiles.row_address(grad_bias, batch, head, rows) + columns
            tl.store(targets, ds, (rows < queries) & (columns < grad_bias.length))
        ds = scores.through_softcap(ds, product, scoring)
        dq = head_parts.accumulate(dq, ds, k, PRECISION)
    return dq


@triton.jit(do_not_specialize=["spans", "work"])
def gems_attention_backward_queries(
    grad_q, grad_bias, stats, grad_out, saved, inputs, scoring, unbiased, window, dropout, spans, work,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """`unbiased` is `scoring` without the mask tensor, for programs whose `spans` are exact."""
    ACC: tl.constexpr = inputs.acc_dtype
    batch, head, rank, _ = locate(tl.program_id(0), work.order)
    sequence, q_start, k_start, first, queries, keys = place(work, batch, rank, BLOCK_M, False)
    rows = first + tl.arange(0, BLOCK_M)
    low, high = scores.window_offsets(window, queries, keys, k_start)
    start, stop = scores.key_range(window, first, first + BLOCK_M - 1, low, high, keys, BLOCK_N)
    if grad_bias is not False:
        start, stop = 0, keys  # its zeros have to be written too
    is_exact, exact_rows = False, rows < 0
    if spans is not False:
        start, stop, exact_rows, own_spans = narrow_keys(spans, batch, rows, queries, start, stop, BLOCK_N)
        is_exact = tl.min(exact_rows.to(tl.int32), 0) != 0
    dropout_key = dropout_mask.load_key(dropout, sequence * work.order.heads + head)
    k_end = tl.minimum(k_start + keys, work.sizes.visible_keys)
    kv_head = head // work.sizes.group
    item = sequence, batch, head, kv_head, first, queries, keys, k_start, k_end, low, high, dropout_key

    q = head_parts.load(inputs.q, batch, head, q_start + first, q_start + queries, BLOCK_M)
    do = head_parts.load(grad_out, batch, head, q_start + first, q_start + queries, BLOCK_M)
    o = head_parts.load(saved.out, batch, head, q_start + first, q_start + queries, BLOCK_M)
    tokens, inside = q_start + rows, rows < queries
    offset = online_softmax.load_lse(tiles.row_address(saved.lse, batch, head, tokens), inside, scoring.plain)
    delta = tl.zeros_like(offset)
    for part in tl.static_range(len(o)):
        delta += tl.sum(o[part].to(ACC) * do[part].to(ACC), 1)
    delta = row_stats.finish_delta(delta, offset, saved, batch, head, tokens, inside, scoring.plain)
    own_start = stats_start(work, sequence, q_start, row_stats.ALIGNMENT)
    own_stats = row_stats.address(stats, batch * work.order.heads + head, own_start) + rows
    has_stats = rows < tl.cdiv(queries, row_stats.ALIGNMENT) * row_stats.ALIGNMENT
    log2_sum = tl.zeros_like(offset)
    if scoring.has_additive_mask:
        coarse = row_stats.is_coarse(offset) & ~exact_rows
        offset, log2_sum = row_stats.refine_rows(
            offset, coarse, q, inputs, scoring, window, item, start, stop, PRECISION, BLOCK_N
        )
        tl.store(own_stats + 2 * stats.length, log2_sum, has_stats)
    tl.store(own_stats, offset, has_stats)
    tl.store(own_stats + stats.length, delta, has_stats)

    held = q, do, offset, log2_sum, delta
    dq = head_parts.zeros(inputs.q, BLOCK_M, ACC)
    if spans is not False:
        dq = _accumulate(
            dq, False, held, inputs, unbiased, window, dropout, own_spans, item, start, tl.where(is_exact, stop, start),
            False, PRECISION, BLOCK_N,
        )  # fmt: skip
    dq = _accumulate(
        dq, grad_bias, held, inputs, scoring, window, dropout, False, item, start, tl.where(is_exact, start, stop),
        False, PRECISION, BLOCK_N,
    )  # fmt: skip
    if scoring.has_boolean_mask:
        failed = head_parts.has_nan(dq)
        dq = _accumulate(
            head_parts.zero_where(failed, dq), False, held, inputs, scoring, window, dropout, False, item, start,
            tl.where(failed, stop, start), True, PRECISION, BLOCK_N,
        )  # fmt: skip
    dq = head_parts.times(dq, tl.cast(scoring.scale, ACC))
    head_parts.store(grad_q, batch, head, q_start + first, q_start + queries, dq)
