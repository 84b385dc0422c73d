"""Top-k for a k of thousands or more: the k best elements are picked by a threshold, and then sorted.

For the smaller k, a program holds a tile of a line in registers, and finds its k-th best key by bisection, a bit at a
time. That is repeated until k elements are left. For any k, `counting` finds the k-th best key of the whole line.
Equal elements are written in their original order, so that ties still go to the earlier one.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.lines import empty_lines, length_of, lines_of, loosely, start_of
from flag_gems.ops.indexing.addressing import element_access
from flag_gems.ops.indexing.gather_scatter import gather
from flag_gems.ops.sorting import counting, keys
from flag_gems.ops.sorting.sort import sort_into
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_TILE = 16384
MOST_KEPT = _TILE // 2
_PER_THREAD = 32


@triton.jit
def gems_topk_filter(
    best, places, x, earlier, length, tiles, k, flip, BITS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    """`places` get the positions of the `best`, or what an `earlier` filter has noted at those positions."""
    line, tile = tl.program_id(0).to(INDEX) // tiles, tl.program_id(0).to(INDEX) % tiles
    source, values, indices = start_of(x, line), start_of(best, line), start_of(places, line)
    noted = None if earlier is None else start_of(earlier, line)
    position = tile * BLOCK + tl.arange(0, BLOCK)
    key = keys.unsigned(keys.key_of(tl.load(source + position * x.step, position < length)) ^ flip, BITS)
    key = tl.where(position < length, key, 2**BITS - 1)
    quota, below = tl.minimum(length - tile * BLOCK, k).to(tl.int32), tl.zeros((), tl.int32)
    threshold, bit = tl.zeros((), key.dtype), tl.full((), 2 ** (BITS - 1), key.dtype)
    while (bit > 0) & (below < quota):
        count = tl.sum((key < (threshold | bit)).to(tl.int32))
        threshold = tl.where(count <= quota, threshold | bit, threshold)
        below = tl.where(count <= quota, count, below)
        bit >>= 1
    counts = tl.cumsum(tl.where(key < threshold, 2**16, (key == threshold).to(tl.int32)), 0)  # two scans in one
    ties = counts & 0xFFFF
    is_taken = (key < threshold) | ((key == threshold) & (ties <= quota - below))
    slot = tl.where(is_taken, (counts >> 16) + tl.minimum(ties, quota - below), 0) - 1
    tl.store(indices + tile * k + slot, position, slot >= 0)
    tl.debug_barrier()
    for start in range(0, quota, BLOCK // 8):
        rank = start + tl.arange(0, BLOCK // 8)
        place = tl.load(indices + tile * k + rank, rank < quota, 0)
        tl.store(values + tile * k + rank, tl.load(source + place * x.step, rank < quota), rank < quota)
        if earlier is not None:
            place = tl.load(noted + place, rank < quota)
            tl.debug_barrier()
            tl.store(indices + tile * k + rank, place, rank < quota)


@triton.jit
def gems_topk_shares(shares, thresholds, tally, BITS: tl.constexpr):
    """shares: [lines, parts, 2], the keys below the k-th and those equal to it.

    thresholds: [lines, 2], that key, and how many of a line's keys lie below it.
    """
    line, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    passes: tl.constexpr = BITS // 4
    threshold, rank = counting.state_after(tally, passes - 1, BITS)
    done, digit = tl.arange(0, passes)[:, None], tl.arange(0, 16)[None, :]
    counts = tl.load(counting.histogram_at(tally, done, part) + digit)
    chosen = (threshold >> (BITS - 4 - 4 * done).to(threshold.dtype)).to(tl.int32) & 15
    share = shares + 2 * (line * tally.parts + part)
    tl.store(share, tl.sum(tl.where(digit < chosen, counts, 0)))
    tl.store(share + 1, tl.sum(tl.where((digit == chosen) & (done == passes - 1), counts, 0)))
    tl.store(thresholds + 2 * line, threshold.to(tl.int64), part == 0)
    tl.store(thresholds + 2 * line + 1, tally.rank - rank, part == 0)


@triton.jit
def gems_topk_compact(
    best, places, shares, thresholds, tally, x, BITS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    """Writes the elements below the threshold, and after them those equal to it, each in their original order."""
    line, part = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX)
    source, values, indices = start_of(x, line), start_of(best, line), start_of(places, line)
    threshold = tl.load(thresholds + 2 * line).to(tl.uint64 if BITS == 64 else tl.uint32)
    earlier = tl.arange(0, counting.MOST_PARTS)
    share = shares + 2 * (line * tally.parts + earlier)
    below = tl.sum(tl.load(share, earlier < part, 0))
    ties = tl.sum(tl.load(share + 1, earlier < part, 0)) + tl.load(thresholds + 2 * line + 1).to(tl.int32)
    end = tl.minimum((part + 1) * tally.span, tally.length)
    for start in range(part * tally.span, end, BLOCK):
        position = start + tl.arange(0, BLOCK)
        element = tl.load(source + position * x.step, position < end)
        key = counting.unsigned_key(element, tally.flip)
        marks = tl.where(position < end, tl.where(key < threshold, 2**16, (key == threshold).to(tl.int32)), 0)
        counts, total = tl.cumsum(marks, 0) - marks, tl.sum(marks)  # two scans in one
        slot = tl.where(marks > 1, below + (counts >> 16), ties + (counts & 0xFFFF))
        is_taken = (marks > 0) & (slot <= tally.rank)
        tl.store(values + slot, element, is_taken)
        tl.store(indices + slot, position, is_taken)
        below, ties = below + (total >> 16), ties + (total & 0xFFFF)


def select_by_threshold(
    p: PlanBuilder, values: TensorSpec, indices: TensorSpec, x: TensorSpec, dim: int, largest: bool
) -> None:
    """As `sort_into`, for outputs that are shorter than `x` and at most `MOST_KEPT` long."""
    k = length_of(values, dim)
    earlier: TensorSpec | None = None
    while (length := length_of(x, dim)) > k:
        block = _TILE if length > _TILE // 2 else _TILE // 2
        tiles = cdiv(length, block)
        kept = (tiles - 1) * k + min(length - (tiles - 1) * block, k)
        best, places = empty_lines(p, x, dim, kept, x.dtype), empty_lines(p, x, dim, kept, torch.int64)
        count, (source, *others) = lines_of(dim, x, best, places, *([earlier] if earlier else []))
        best_lines, place_lines, *noted = map(loosely, others)
        p.launch(
            gems_topk_filter, count * tiles, best=best_lines, places=place_lines, x=source,
            earlier=noted[0] if noted else None, length=length, tiles=Opaque(tiles), k=Opaque(k),
            flip=keys.flip_for(largest), BITS=max(8 * x.itemsize, 16), BLOCK=block, INDEX=index_type(x, places),
            num_warps=block // (_PER_THREAD * p.hardware.warp_size),
        )  # fmt: skip
        x, earlier = best, places
    assert earlier is not None
    _sort_chosen(p, values, indices, x, earlier, dim, largest)


def select_by_counting(
    p: PlanBuilder, values: TensorSpec, indices: TensorSpec, x: TensorSpec, dim: int, largest: bool
) -> None:
    """As `sort_into`, for outputs of any length."""
    k = length_of(values, dim)
    keys.check_length(length_of(x, dim))
    best, places = empty_lines(p, x, dim, k, x.dtype), empty_lines(p, x, dim, k, torch.int64)
    count, (source, *outs) = lines_of(dim, x, best, places)
    flip, index = keys.flip_for(largest), index_type(x, places)
    tally, grid, options = counting.count_digits(p, source, count, length_of(x, dim), k - 1, flip, index)
    shares, thresholds = p.empty((*grid, 2), torch.int32), p.empty((count, 2), torch.int64)
    p.launch(gems_topk_shares, grid, shares=shares, thresholds=thresholds, tally=tally, BITS=options["BITS"])
    best_lines, place_lines = map(loosely, outs)
    p.launch(
        gems_topk_compact, grid, best=best_lines, places=place_lines, shares=shares, thresholds=thresholds,
        tally=tally, x=source, **options,
    )  # fmt: skip
    _sort_chosen(p, values, indices, best, places, dim, largest)


def _sort_chosen(
    p: PlanBuilder, values: TensorSpec, indices: TensorSpec, best: TensorSpec, places: TensorSpec, dim: int,
    largest: bool,
) -> None:  # fmt: skip
    ranks = empty_lines(p, best, dim, length_of(best, dim), torch.int64)
    sort_into(p, values, ranks, best, dim, largest)
    gather(p, element_access(dim, ranks), indices, places)
