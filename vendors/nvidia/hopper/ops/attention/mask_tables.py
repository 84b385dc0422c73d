"""The small kernels that prepare an additive mask for the warp-specialised ones.

`tile_ranges` reduces the rows' spans (`spans.py`) to four numbers for each work item. `row_offsets` gives the backward
pass what it needs to normalise rows whose logsumexp is too coarse.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import head_parts, online_softmax, row_stats, scores, spans, tiles
from flag_gems.ops.attention.problem import Attention
from flag_gems.ops.attention.sequences import Ranges, Work
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec

PLANES = tl.constexpr(4)  # of `stats`: lse in base 2, delta, and then the offset and log2_sum of `row_stats.py`
_BLOCK, _BLOCKS = tl.constexpr(128), tl.constexpr(4)


@triton.jit
def _store_range(at, start, stop, clear_start, clear_stop):
    tl.store(at, tl.minimum(start, stop))
    tl.store(at + 1, stop)
    tl.store(at + 2, clear_start)
    tl.store(at + 3, clear_stop)


@triton.jit(do_not_specialize=["row_spans", "query_tiles", "key_tiles", "block", "queries", "keys"])
def gems_attention_tile_ranges(ranges, row_spans, query_tiles, key_tiles, block, queries, keys):
    """A program takes one tile of `block` queries, or after those one of keys. See `sequences.Ranges`."""
    batch, tile = tl.program_id(0) // (query_tiles + key_tiles), tl.program_id(0) % (query_tiles + key_tiles)
    at = ranges + 4 * tl.program_id(0)
    if tile < query_tiles:
        rows = tile * block + tl.minimum(tl.arange(0, 256), block - 1)
        start, stop, is_exact, own = spans.narrow_keys(row_spans, batch, rows, queries, 0, keys, 1)
        _store_range(at, start, stop, own[2], own[3] * tl.min(is_exact.to(tl.int32), 0))
    else:
        first = (tile - query_tiles) * block
        end = tl.minimum(first + block, keys)
        start, stop, _, clear = spans.narrow_queries(row_spans, batch, first, end, queries, 0, queries, 1)
        _store_range(at, start, stop, clear[0], clear[1])


def plan_ranges(p: PlanBuilder, a: Attention, block: int, *works: Work) -> tuple[Attention, list[Work]]:
    """The call with its mask's rows aligned, and `works` with their ranges: by queries, and then any by keys."""
    if a.bias is None:
        return a, list(works)
    # Two more launches cost more than skipping can save over two tiles, or over a few where SMs are idle anyway.
    most_keys = 512 if works[0].order.tiles * works[0].order.total <= p.hardware.sm_count else 256
    is_short = a.k.shape[2] <= most_keys and not spans.is_copied(a.bias)
    row_spans, a = (False, a) if is_short else spans.plan_spans(p, a)
    if row_spans is False:
        unfilled = Ranges(p.empty((4,), torch.int32), 0, -1)  # so that the same variant runs
        return a, [each._replace(ranges=unfilled) for each in works]
    batch, counts = row_spans.data.shape[0], [each.order.tiles for each in works]
    table = p.empty((batch, sum(counts), 4), torch.int32)
    p.launch(
        gems_attention_tile_ranges,
        batch * sum(counts),
        ranges=table,
        row_spans=row_spans,
        query_tiles=counts[0],
        key_tiles=sum(counts[1:]),
        block=block,
        queries=a.q.shape[2],
        keys=a.k.shape[2],
        num_warps=4,
    )
    stride = 4 * sum(counts) * (batch > 1)
    return a, [each._replace(ranges=Ranges(table, stride, 4 * counts[0] * i)) for i, each in enumerate(works)]


@triton.jit(do_not_specialize=["length", "blocks", "heads", "sizes"])
def gems_attention_row_offsets(stats, length, blocks, lse, inputs, scoring, window, heads, sizes):
    """A program takes `_BLOCKS` blocks of queries: at once, unless a row is coarse."""
    queries, keys, per_head = sizes.queries, sizes.keys, length // _BLOCK
    flat_rows = tl.minimum(tl.program_id(0) * _BLOCKS * _BLOCK + tl.arange(0, _BLOCKS * _BLOCK), blocks * _BLOCK - 1)
    flats, own_rows = flat_rows // length, flat_rows % length
    saved = online_softmax.load_lse(
        tiles.row_address(lse, flats // heads, flats % heads, own_rows), own_rows < queries, False
    )
    if tl.max(row_stats.is_coarse(saved).to(tl.int32), 0) == 0:
        _store_offsets(stats, length, flats, own_rows, saved, tl.zeros_like(saved))
    else:
        for block in range(tl.program_id(0) * _BLOCKS, tl.minimum((tl.program_id(0) + 1) * _BLOCKS, blocks)):
            flat, first = block // per_head, block % per_head * _BLOCK
            batch, head, rows = flat // heads, flat % heads, first + tl.arange(0, _BLOCK)
            offset = online_softmax.load_lse(tiles.row_address(lse, batch, head, rows), rows < queries, False)
            low, high = scores.window_offsets(window, queries, keys)
            start, stop = scores.key_range(window, first, first + _BLOCK - 1, low, high, keys, 64)
            item = batch, batch, head, head // sizes.group, first, queries, keys, 0, sizes.visible_keys, low, high, 0
            q = head_parts.load(inputs.q, batch, head, first, queries, _BLOCK)
            offset, log2_sum = row_stats.refine_rows(
                offset, row_stats.is_coarse(offset), q, inputs, scoring, window, item, start, stop, "ieee", 64
            )
            _store_offsets(stats, length, flat, rows, offset, log2_sum)


@triton.jit
def _store_offsets(stats, length, flat_head, rows, offset, log2_sum):
    own = stats + (flat_head * PLANES + 2) * length + rows
    tl.store(own, offset)
    tl.store(own + length, log2_sum)


def plan_row_offsets(p: PlanBuilder, a: Attention, lse: TensorSpec, stats: TensorSpec, length: int) -> None:
    if a.bias is None:
        return
    batch, heads, _, _ = a.q.shape
    blocks = batch * heads * length // _BLOCK.value
    p.launch(
        gems_attention_row_offsets,
        cdiv(blocks, _BLOCKS.value),
        stats=stats,
        length=length,
        blocks=blocks,
        lse=tiles.row_values(lse),
        inputs=a.inputs(),
        scoring=a.scoring(),
        window=a.window(),
        heads=heads,
        sizes=a.sizes(),
        num_warps=8,
    )
