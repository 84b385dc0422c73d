"""Attention to a latent cache (DeepSeek-V2, 2024), over all of a sequence's keys or over chosen ones (V3.2, 2025).

    out = softmax(scale * (q_latent @ latents.T + q_rope @ ropes.T)) @ latents

The matrices that would expand the latents to keys and values are absorbed into the query and the output, so all heads
share one key, whose latent part is also the value. A program holds a block of heads, and reads each tile of the cache
once for both products, with an online softmax. schedule.py splits the keys, and a second launch merges the pieces.
Keys that are hidden or out of range are never read.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.fused.mla import schedule
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3e38)  # as the running maximum, it keeps -inf - -inf from being computed


class Queries(NamedTuple):
    latent: TensorSpec  # [batch, queries, heads, LATENT]
    rope: TensorSpec  # [batch, queries, heads, ROPE]
    latent_batch_stride: int
    latent_query_stride: int
    latent_head_stride: int
    rope_batch_stride: int
    rope_query_stride: int
    rope_head_stride: int
    heads: Opaque
    rows: Opaque  # of a stream: the heads of one query, or of all the sequence's queries
    last_query: Opaque  # if causal, a query sees a key less for each query after it. Otherwise 0.
    scale: Number


class Keys(NamedTuple):
    latents: TensorSpec  # [pages, tokens, LATENT]
    ropes: TensorSpec  # [pages, tokens, ROPE]
    latent_page_stride: int
    latent_token_stride: int
    rope_page_stride: int
    rope_token_stride: int
    pages: Opaque
    capacity: Opaque  # the tokens that a sequence can have
    block_table: Opaque | bool  # [batch, capacity / PAGE], or False if each sequence is one page
    table_stride: Opaque
    indices: Opaque | bool  # [batch, queries, chosen]
    index_batch_stride: Opaque
    index_query_stride: Opaque
    mask: Opaque | bool  # [batch, queries, capacity]
    mask_batch_stride: Opaque
    mask_query_stride: Opaque
    PAGE: Constant
    LATENT: Constant
    ROPE: Constant


class Results(NamedTuple):
    out: TensorSpec  # [streams * rows, LATENT]
    lse: TensorSpec  # [streams * rows]
    max_logits: TensorSpec
    partial_out: TensorSpec  # [slots * rows, LATENT], each divided by its own sum
    partial_stats: TensorSpec  # [slots * rows, 2]: the maximum in base 2, and the sum
    sinks: Opaque | bool  # [heads]


@triton.jit
def query_rows(q, work, stream, row):
    """Pointers to the latent and the RoPE part of these rows."""
    batch, head = tl.cast(stream // work.per_batch, tl.int64), (row % q.heads).to(tl.int64)
    query = (stream % work.per_batch + row // q.heads).to(tl.int64)
    latent = q.latent + (batch * q.latent_batch_stride + query * q.latent_query_stride + head * q.latent_head_stride)
    return latent, q.rope + (batch * q.rope_batch_stride + query * q.rope_query_stride + head * q.rope_head_stride)


@triton.jit
def causal_limits(q, work, stream, row, length):
    """The number of keys that each row sees."""
    return length - tl.maximum(q.last_query - stream % work.per_batch - row // q.heads, 0)


@triton.jit
def key_rows(keys, work, stream, length, place):
    """Pointers to both parts of the keys at these places in the stream's list, and which of them are visible."""
    batch, query = tl.cast(stream // work.per_batch, tl.int64), tl.cast(stream % work.per_batch, tl.int64)
    token, visible = place, place < length
    if keys.indices is not False:
        chosen = keys.indices + batch * keys.index_batch_stride + query * keys.index_query_stride
        index = tl.load(chosen + place, visible, -1)
        token, visible = index.to(tl.int32), (index >= 0) & (index < keys.capacity)
    if keys.mask is not False:
        allowed = keys.mask + batch * keys.mask_batch_stride + query * keys.mask_query_stride
        visible = tl.load(allowed + token, visible, 0) != 0
    if keys.block_table is False:
        page, within = batch, token.to(tl.int64)
    else:
        page = tl.load(keys.block_table + batch * keys.table_stride + token // keys.PAGE, visible, -1).to(tl.int64)
        visible, within = (page >= 0) & (page < keys.pages), (token % keys.PAGE).to(tl.int64)
    latents = keys.latents + (page * keys.latent_page_stride + within * keys.latent_token_stride)
    return latents, keys.ropes + (page * keys.rope_page_stride + within * keys.rope_token_stride), visible


@triton.jit
def softmax_step(logits, peak, total):
    """For logits in base 2: their weights, the factor for the earlier sums, and the new maximum and sum."""
    highest = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = tl.exp2(logits - highest[:, None]), tl.exp2(peak - highest)
    return weights, decay, highest, total * decay + tl.sum(weights, 1)


@triton.jit
def _finish(results, line, head, peak, total, inside):
    """Stores the statistics of whole rows, and returns the factor for their sums. A row without keys gives zeros."""
    is_empty = total == 0
    tl.store(results.lse + line, tl.where(is_empty, float("inf"), (peak + tl.log2(total)) / LOG2_E), inside)
    tl.store(results.max_logits + line, tl.where(is_empty, float("-inf"), peak / LOG2_E), inside)
    if results.sinks is not False:
        total += tl.exp2(tl.load(results.sinks + head).to(tl.float32) * LOG2_E - peak)
    return tl.where(is_empty, 0.0, 1.0 / total)


@triton.jit
def store_stats(results, q, stream, slot, row, peak, total):
    """At the end of a piece. Returns the factor for its sums."""
    if slot < 0:
        factor = _finish(results, tl.cast(stream, tl.int64) * q.rows + row, row % q.heads, peak, total, row < q.rows)
    else:
        stats = results.partial_stats + 2 * (slot.to(tl.int64) * q.rows + row)
        tl.store(stats, peak, row < q.rows)
        tl.store(stats + 1, total, row < q.rows)
        factor = tl.where(total == 0, 0.0, 1.0 / total)
    return factor


@triton.jit
def store_sums(results, q, stream, slot, row, column, values, LATENT: tl.constexpr):
    """`row` and `column` are ready to broadcast."""
    inside = (row < q.rows) & (column < LATENT)
    if slot < 0:
        whole = results.out + (tl.cast(stream, tl.int64) * q.rows + row) * LATENT
        tl.store(whole + column, values.to(results.out.dtype.element_ty), inside)
    else:
        tl.store(results.partial_out + (slot.to(tl.int64) * q.rows + row) * LATENT + column, values, inside)


@triton.jit
def _read(rows, inside, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + column, inside[:, None] & (column < SIZE), 0.0)


@triton.jit
def gems_mla(
    results, q, keys, work, BLOCK_M: tl.constexpr, BLOCK_LATENT: tl.constexpr, BLOCK_ROPE: tl.constexpr,
    BEGIN: tl.constexpr,
):  # fmt: skip
    LATENT: tl.constexpr = keys.LATENT
    ROPE: tl.constexpr = keys.ROPE
    BLOCK_N: tl.constexpr = work.BLOCK_N
    BEGIN()
    row, worker = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1)
    each, scale = schedule.share(work), tl.cast(q.scale, tl.float32) * LOG2_E
    first_stream, end_stream = schedule.streams_of(work, each, worker)
    for stream in range(first_stream, end_stream):
        first, last, slot = schedule.piece(work, each, worker, stream)
        length = schedule.length_of(work, stream)
        limits = causal_limits(q, work, stream, row, length)
        latent_rows, rope_rows = query_rows(q, work, stream, row)
        q_latent = _read(latent_rows, row < q.rows, LATENT, BLOCK_LATENT)
        if ROPE > 0:
            q_rope = _read(rope_rows, row < q.rows, ROPE, BLOCK_ROPE)
        peak, total = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        sums = tl.zeros((BLOCK_M, BLOCK_LATENT), tl.float32)
        for tile in range(first, last):
            place = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            latent_keys, rope_keys, visible = key_rows(keys, work, stream, length, place)
            latents = _read(latent_keys, visible, LATENT, BLOCK_LATENT)
            logits = tl.dot(q_latent, latents.trans(), input_precision="ieee")
            if ROPE > 0:
                ropes = _read(rope_keys, visible, ROPE, BLOCK_ROPE)
                logits = tl.dot(q_rope, ropes.trans(), logits, input_precision="ieee")
            logits = tl.where(visible[None, :] & (place[None, :] < limits[:, None]), logits * scale, float("-inf"))
            weights, decay, peak, total = softmax_step(logits, peak, total)
            sums = tl.dot(weights.to(latents.dtype), latents, sums * decay[:, None], input_precision="ieee")
        sums *= store_stats(results, q, stream, slot, row, peak, total)[:, None]
        store_sums(results, q, stream, slot, row[:, None], tl.arange(0, BLOCK_LATENT)[None, :], sums, LATENT)


@triton.jit
def gems_mla_merge(
    results, q, work, LATENT: tl.constexpr, PIECES: tl.constexpr, BLOCK: tl.constexpr, BEGIN: tl.constexpr
):
    """The grid is (rows, blocks of columns, streams). If there are more streams than workers, its last axis is the
    workers, each for the stream that it begins and does not end."""
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    stream, each = tl.program_id(2), schedule.share(work)
    if work.streams > work.workers:
        stream = tl.maximum(schedule.streams_of(work, each, stream)[1] - 1, 0)
    begin, end = schedule.span(work, stream)
    first, last = begin // each, (end - 1) // each
    BEGIN()  # the schedule was complete before the kernel ahead of this one let it start
    if (first < last) & ((work.streams <= work.workers) | (first == tl.program_id(2))):
        # Each row of these merges its own pieces, so that no load waits for a reduction.
        peaks, totals = tl.full((PIECES, 1), LOWEST, tl.float32), tl.zeros((PIECES, 1), tl.float32)
        sums = tl.zeros((PIECES, BLOCK), tl.float32)
        for base in range(first, last + 1, PIECES):
            worker = base + tl.arange(0, PIECES)[:, None]
            line, exists = (2 * worker + (worker == first).to(tl.int32)) * q.rows + row, worker <= last
            values = tl.load(results.partial_out + (line * LATENT + column), exists & (column < LATENT), 0.0)
            own_peaks = tl.load(results.partial_stats + 2 * line, exists, LOWEST)
            own_totals = tl.load(results.partial_stats + 2 * line + 1, exists, 0.0)
            highest = tl.maximum(peaks, own_peaks)
            weights, decay = own_totals * tl.exp2(own_peaks - highest), tl.exp2(peaks - highest)
            sums, totals, peaks = sums * decay + values * weights, totals * decay + weights, highest
        peak = tl.max(peaks, 0, keep_dims=True)
        decay = tl.exp2(peaks - peak)
        total, merged = tl.sum(totals * decay, 0, keep_dims=True), tl.sum(sums * decay, 0, keep_dims=True)
        whole = tl.full((1, 1), stream, tl.int64) * q.rows + row
        factor = _finish(results, whole, row % q.heads, peak, total, tl.program_id(1) == 0)
        tl.store(results.out + whole * LATENT + column, merged * factor, column < LATENT)
