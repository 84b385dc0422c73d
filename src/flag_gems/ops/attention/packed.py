"""The forward pass for decoding and for batches of ragged sequences.

The query heads that share a key head are packed into one tile, so that keys and values are read once. When that leaves
processors idle, the keys are split among programs, and a second kernel merges their partial results.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import scores, tiles
from flag_gems.ops.attention.problem import Attention, fit_stages, statistic
from flag_gems.ops.products.gemm import IN_ORDER, Start
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.dtypes import compute_type
from flag_gems.runtime.operands import TensorSpec
from flag_gems.runtime.variants import constant

_MERGE_BLOCKS = (16, 128)  # the numbers of splits that a variant of the merging kernel takes


class Ragged(NamedTuple):
    """Sequences whose lengths are data, in int32 tensors. With `query_starts` they lie end to end in one batch."""

    sequences: int
    most_queries: int
    most_keys: int
    query_starts: TensorSpec | None
    key_starts: TensorSpec | None
    key_counts: TensorSpec | None
    table: TensorSpec | None  # (sequences, pages). With it, the first dim of the keys and values counts pages.


class Pages(NamedTuple):
    table: Any
    stride: Any
    count: Any
    size: Any


class Extents(NamedTuple):
    tiles: int
    splits: int
    key_heads: int
    group: int
    queries: int
    keys: int


@triton.jit
def _stretch(starts, sequence, limit):
    """(first, length) of a sequence, within `limit`."""
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    sound = (first >= 0) & (first <= end) & (end <= limit)
    tl.device_assert(sound, "cumulative sequence lengths out of range")
    return tl.where(sound, first, 0), tl.where(sound, end - first, 0)


@triton.jit
def _check_pages(pages, sequence, start, stop):
    """Apart from the main loop, whose loads an assertion would keep from being pipelined."""
    for first in range(start // pages.size, tl.cdiv(stop, pages.size), 128):
        slots = first + tl.arange(0, 128)
        page = tl.load(pages.table + sequence.to(tl.int64) * pages.stride + slots, slots * pages.size < stop, other=0)
        tl.device_assert((page >= 0) & (page < pages.count), "block table entry out of range")


@triton.jit(debug=True, do_not_specialize=["sinks", "query_starts", "key_starts", "key_counts", "pages", "extents"])
def gems_attention_packed(
    out, lse, partial, q, k, v, scoring, band, sinks, query_starts, key_starts, key_counts, pages, extents,
    unseen, ACC: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BEGIN: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    tile = extents.tiles - 1 - index % extents.tiles
    index = index // extents.tiles
    key_head = index % extents.key_heads
    index = index // extents.key_heads
    split, sequence = index % extents.splits, index // extents.splits
    BEGIN()

    batch, first_query, first_key, queries, keys = sequence, 0, 0, extents.queries, extents.keys
    if query_starts is not None:
        batch = 0
        first_query, queries = _stretch(query_starts, sequence, extents.queries)
        tl.device_assert(queries * extents.group <= extents.tiles * BLOCK_M, "a sequence exceeds max_seqlen_q")
    if key_starts is not None:
        first_key, keys = _stretch(key_starts, sequence, extents.keys)
    if key_counts is not None:
        keys = tl.load(key_counts + sequence)
        tl.device_assert((keys >= 0) & (keys <= extents.keys), "seqused_k out of range")
        keys = tl.minimum(keys, extents.keys)
    if tile * BLOCK_M < queries * extents.group:
        packed = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        rows, heads = packed // extents.group, key_head * extents.group + packed % extents.group
        first = tile * BLOCK_M // extents.group
        last = tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // extents.group, queries - 1)
        low, high = scores.reach(band, queries, keys)
        start, stop = scores.span(first, last, low, high, keys, BLOCK_N)
        if partial is not None:
            share = tl.cdiv(tl.maximum(stop - start, 0), extents.splits * BLOCK_N) * BLOCK_N
            start += split * share
            stop = tl.minimum(stop, start + share)
        if pages is not False:
            _check_pages(pages, sequence, start, stop)

        q_tile = tiles.gather_rows(q, batch, heads, first_query + rows, rows < queries)
        peak, total, acc = scores.empty_softmax(BLOCK_M, v.block, ACC)
        if sinks is not None:
            # A sink is one more score, whose value is zero.
            sink = tl.load(sinks + heads).to(ACC) * (scores.LOG2E if scoring.plain else 1.0)
            counted = (split == 0) & (sink > peak)
            peak, total = tl.where(counted, sink, peak), tl.where(counted, 1.0, total)
        for n in range(start, stop, BLOCK_N):
            columns = n + tl.arange(0, BLOCK_N)
            if pages is not False:
                slots = pages.table + sequence.to(tl.int64) * pages.stride + columns // pages.size
                page = tl.load(slots, columns < stop, other=-1)
                present = (page >= 0) & (page < pages.count)
                k_tile = tiles.gather_rows(k, page, key_head, columns % pages.size, present)
                v_tile = tiles.gather_rows(v, page, key_head, columns % pages.size, present)
            else:
                k_tile = tiles.load_tile(k, batch, key_head, first_key + n, first_key + stop, BLOCK_N)
                v_tile = tiles.load_tile(v, batch, key_head, first_key + n, first_key + stop, BLOCK_N)
            s = tl.dot(q_tile, k_tile.T, input_precision=PRECISION, out_dtype=ACC)
            s = scores.score(s, scoring, sequence, heads[:, None], rows[:, None], columns[None, :], queries, keys)
            if scores.crosses_edge(first, last, n, n + BLOCK_N, low, high, keys):
                s = scores.hide(s, band, rows[:, None], columns[None, :], low, high, keys)
            weights, decay, peak, total = scores.softmax_step(s, scoring, peak, total)
            acc = acc * decay[:, None]
            acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc, input_precision=PRECISION, out_dtype=ACC)

        if partial is None:
            norm, logsumexp = scores.finish_softmax(peak, total, scoring.plain, unseen)
            tiles.scatter_rows(out, batch, heads, first_query + rows, rows < queries, acc * norm[:, None])
            if lse is not False:
                tl.store(tiles.row_address(lse, batch, heads, first_query + rows), logsumexp, rows < queries)
        else:
            # For each (batch, head, query, split): the weighted values, their maximum score and their sum of weights.
            flat = tl.cast(batch * extents.key_heads * extents.group + heads, tl.int64) * extents.queries
            record = partial + ((flat + first_query + rows) * extents.splits + split) * (v.block + 8)
            tl.store(record[:, None] + tl.arange(0, v.block)[None, :], acc, (rows < queries)[:, None])
            tl.store(record + v.block, peak, rows < queries)
            tl.store(record + v.block + 1, total, rows < queries)


@triton.jit(do_not_specialize=["splits", "heads", "queries"])
def gems_attention_merge(
    out, lse, partial, splits, heads, queries,
    unseen, PLAIN: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    flat = tl.program_id(0)
    batch, head, row = flat // queries // heads, flat // queries % heads, flat % queries
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    used = tl.arange(0, SPLITS) < splits
    records = partial + (flat.to(tl.int64) * splits + tl.arange(0, SPLITS)) * (out.block + 8)
    BEGIN()
    peaks = tl.load(records + out.block, used, other=-scores.INF)
    totals = tl.load(records + out.block + 1, used, other=0.0)
    values = tl.load(records[:, None] + columns[None, :], used[:, None], other=0.0)
    peak = tl.max(peaks, 0)
    shares = scores.exponential(peaks - peak, PLAIN)
    norm, logsumexp = scores.finish_softmax(peak, tl.sum(totals * shares, 0), PLAIN, unseen)
    merged = tl.sum(values * shares[:, None], 0) * norm
    tl.store(tiles.row_address(out, batch, head, row) + columns * out.column_stride, merged, columns < out.width)
    if lse is not False:
        tl.store(tiles.row_address(lse, batch, head, row), logsumexp, tl.program_id(1) == 0)


def suits_packing(p: PlanBuilder, a: Attention, lse: TensorSpec | None) -> bool:
    """Whether there are so few queries that blocks of one head's would be mostly padding, or leave processors idle."""
    batch, heads, queries, _ = a.q.shape
    if a.dropout is not None or (lse is not None and lse.shape[2] != queries):
        return False
    starved = 2 * batch * heads * cdiv(queries, 64) <= p.hardware.processors and a.k.shape[2] >= max(2048, 4 * queries)
    return queries <= 16 or starved


def _default_config(a: Attention, rows: int) -> dict[str, Any]:
    row_bytes = a.head_block * a.q.itemsize
    narrow = a.q.itemsize == 2
    return dict(
        BLOCK_M=16 if rows <= 32 or not narrow else 64,
        BLOCK_N=max(16, min(128 if rows <= 32 else 64, (16384 if narrow else 8192) // row_bytes)),
        PRECISION="ieee",
        PER_PROCESSOR=2,  # programs to aim for
        LEAST_SPLIT=512,  # keys, up to which a second launch costs more than it saves
        num_warps=4,
        num_stages=3,
    )


def plan_packed(
    p: PlanBuilder,
    a: Attention,
    out: TensorSpec,
    lse: TensorSpec | None,
    ragged: Ragged | None = None,
    sinks: TensorSpec | None = None,
    start: Start = IN_ORDER,
) -> None:
    batch, heads, queries, _ = a.q.shape
    _, key_heads, keys, _ = a.k.shape
    sequences, most_queries, most_keys = ragged[:3] if ragged else (batch, queries, keys)
    pages: Any = False
    if ragged and ragged.table:
        pages = Pages(ragged.table, ragged.table.strides[0], a.k.shape[0], constant(keys))
        keys *= ragged.table.shape[1]
    if a.before is not None and a.after is not None:
        most_keys = min(most_keys, a.before + a.after + most_queries)

    rows = most_queries * a.group
    features = a.features() | dict(keys=most_keys, packed=rows, streams=sequences * key_heads)
    config = dict(p.config("attention_packed", _default_config(a, rows), **features))
    count = cdiv(rows, config["BLOCK_M"])
    programs = count * key_heads * sequences
    wanted, least = config.pop("PER_PROCESSOR") * p.hardware.processors, config.pop("LEAST_SPLIT")
    splits = 1
    if a.may_split and most_keys > least and 0 < 2 * programs <= wanted:
        blocks = cdiv(most_keys, config["BLOCK_N"])
        splits = cdiv(blocks, cdiv(blocks, min(wanted // programs, _MERGE_BLOCKS[-1])))
    row_bytes = a.head_block * a.q.itemsize
    config = fit_stages(p, config, 2 * config["BLOCK_M"] * row_bytes, 2 * config["BLOCK_N"] * row_bytes)

    wide, results, statistics = compute_type(a.q.dtype), tiles.matrices(out), statistic(lse)
    width = tiles.padded(out.shape[3])
    partial = p.empty((batch * heads * queries * splits * (width + 8),), wide) if splits > 1 else None
    scoring = a.scoring(vector_bias=False)
    p.launch(
        gems_attention_packed,
        programs * splits,
        partial is None and results,
        partial is None and statistics,
        partial,
        tiles.matrices(a.q),
        tiles.matrices(a.k),
        tiles.matrices(a.v),
        scoring,
        a.band(),
        sinks,
        *(ragged[3:6] if ragged else (None, None, None)),
        pages,
        Extents(count, splits, key_heads, a.group, queries, keys),
        unseen=a.unseen_lse,
        ACC=wide,
        BEGIN=start.begin,
        **start.options,
        **config,
    )
    if partial is not None:
        block = next(each for each in _MERGE_BLOCKS if splits <= each)
        columns = min(width, 4096 // block)
        grid = (batch * heads * queries, width // columns)
        constants = dict(PLAIN=scoring.plain, unseen=a.unseen_lse, SPLITS=block, COLUMNS=columns, BEGIN=start.begin)
        operands = results, statistics, partial, splits, heads, queries
        p.launch(gems_attention_merge, grid, *operands, **constants, **start.options)
