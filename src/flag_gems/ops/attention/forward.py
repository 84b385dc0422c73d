"""The forward pass: out = softmax(scale * Q K^T + mask) V, by FlashAttention-2 (Dao, 2023).

One program holds BLOCK_M queries of one head, and loops over the keys that they see with an online softmax. Under GQA,
`group` query heads read one KV head.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flag_gems.ops.attention import dropout_mask, head_parts, online_softmax, scores, tiles
from flag_gems.ops.attention.packed import plan_packed, suits_packing
from flag_gems.ops.attention.problem import Attention, bias_tile_bytes, fit_stages
from flag_gems.ops.attention.schedule import locate
from flag_gems.ops.attention.sequences import place, plan_work
from flag_gems.ops.attention.spans import mask_keys, narrow_keys, plan_spans
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec


@triton.jit
def _attend(
    state, q, inputs, scoring, window, dropout, own_spans, item, start, stop,
    IS_RETRY: tl.constexpr, PRECISION: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Adds the keys [start, stop) to `state`, which is (row_max, row_sum, acc)."""
    ACC: tl.constexpr = inputs.acc_dtype
    row_max, row_sum, acc = state
    sequence, batch, head, kv_head, first, queries, keys, k_start, k_end, low, high, dropout_key = item
    rows = first + tl.arange(0, q[0].shape[0])[:, None]
    for n in tl.range(start, stop, BLOCK_N, num_stages=1 if IS_RETRY else None):
        columns = n + tl.arange(0, BLOCK_N)[None, :]
        k = head_parts.load(inputs.k, batch, kv_head, k_start + n, k_end, BLOCK_N)
        s = head_parts.dot_rows(q, k, PRECISION, ACC)
        s = scores.score(s, scoring, sequence, head, rows, columns, queries, keys)
        if own_spans is not False:
            s = mask_keys(s, own_spans, n)
        if scores.needs_masking(first, first + q[0].shape[0] - 1, n, n + BLOCK_N, low, high, keys):
            s = scores.mask_window(s, window, rows, columns, low, high, keys)
        p, rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
        if dropout is not False:
            p = dropout_mask.apply(p, dropout, dropout_key, rows, columns)
        v = head_parts.load(inputs.v, batch, kv_head, k_start + n, k_end, BLOCK_N)
        if IS_RETRY:
            v = head_parts.zero_masked_keys(v, s)
        acc = head_parts.accumulate(head_parts.times(acc, rescale[:, None]), p, v, PRECISION)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["sinks", "spans", "work"])
def gems_attention_forward(
    out, lse, inputs, scoring, unbiased, window, dropout, sinks, spans, work, lse_format,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """`unbiased` is `scoring` without the mask tensor, for programs whose `spans` are exact."""
    batch, head, rank, _ = locate(tl.program_id(0), work.order)
    sequence, q_start, k_start, first, queries, keys = place(work, batch, rank, BLOCK_M, False)
    rows = first + tl.arange(0, BLOCK_M)
    low, high = scores.window_offsets(window, queries, keys, k_start)
    start, stop = scores.key_range(window, first, first + BLOCK_M - 1, low, high, keys, BLOCK_N)
    dropout_key = dropout_mask.load_key(dropout, sequence * work.order.heads + head)
    k_end = tl.minimum(k_start + keys, work.sizes.visible_keys)
    kv_head = head // work.sizes.group
    item = sequence, batch, head, kv_head, first, queries, keys, k_start, k_end, low, high, dropout_key

    q = head_parts.load(inputs.q, batch, head, q_start + first, q_start + queries, BLOCK_M)
    no_max, row_sum, _unused = online_softmax.initial_state(BLOCK_M, 1, inputs.acc_dtype)
    row_max, acc = no_max, head_parts.zeros(inputs.v, BLOCK_M, inputs.acc_dtype)
    is_exact = False
    if spans is not False:
        start, stop, exact_rows, own_spans = narrow_keys(spans, batch, rows, queries, start, stop, BLOCK_N)
        is_exact = tl.min(exact_rows.to(tl.int32), 0) != 0
        row_max, row_sum, acc = _attend(
            (row_max, row_sum, acc), q, inputs, unbiased, window, dropout, own_spans, item, start,
            tl.where(is_exact, stop, start), False, PRECISION, BLOCK_N,
        )  # fmt: skip
        row_max = tl.where(is_exact, row_max * online_softmax.LN2, row_max)
    row_max, row_sum, acc = _attend(
        (row_max, row_sum, acc), q, inputs, scoring, window, dropout, False, item, start,
        tl.where(is_exact, start, stop), False, PRECISION, BLOCK_N,
    )  # fmt: skip
    if scoring.has_boolean_mask:
        failed = head_parts.has_nan(acc)
        state = tl.where(failed, no_max, row_max), tl.where(failed, 0.0, row_sum), head_parts.zero_where(failed, acc)
        row_max, row_sum, acc = _attend(
            state, q, inputs, scoring, window, dropout, False, item, start,
            tl.where(failed, stop, start), True, PRECISION, BLOCK_N,
        )  # fmt: skip

    norm, logsumexp = online_softmax.finish_with_sink(row_max, row_sum, sinks, head, lse_format, scoring.plain)
    head_parts.store(out, batch, head, q_start + first, q_start + queries, head_parts.times(acc, norm[:, None]))
    if lse is not False:
        online_softmax.store_lse(lse, work, batch, head, q_start, rows, queries, logsumexp)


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
    row_bytes = a.head_block * a.q.itemsize
    config = dict(p.config("attention_forward", _default_config(a), **a.features()))
    block_m, block_n, use_tma = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS") and a.is_dense
    config = fit_stages(p, config, block_m * row_bytes, 2 * block_n * row_bytes + bias_tile_bytes(a, config))
    work = plan_work(p, a, block_m)
    spans, a = plan_spans(p, a)
    p.launch(
        gems_attention_forward,
        work.order.tiles * work.order.total,
        out=tiles.matrices(out, use_tma * block_m, in_parts=True),
        lse=tiles.row_values(lse),
        inputs=a.inputs(use_tma * block_m, use_tma * block_n, in_parts=True),
        scoring=a.scoring(),
        unbiased=spans and a.without_bias().scoring(),
        window=a.window(),
        dropout=a.new_dropout(p),
        sinks=a.sinks or False,
        spans=spans,
        work=work,
        lse_format=a.lse_format,
        **config,
    )
