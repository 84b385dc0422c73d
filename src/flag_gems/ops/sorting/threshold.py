"""Top-k for a k in the thousands: tiles are filtered by a threshold until k elements are left, and those are sorted.

A program holds a tile of a line in registers, and finds its k-th best key by bisection, a bit at a time. It then
writes the k best elements in their original order, so that ties still go to the earlier one.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.lines import empty_lines, length_of, lines_of, loosely, start_of
from flag_gems.ops.indexing.addressing import element_access
from flag_gems.ops.indexing.gather_scatter import gather
from flag_gems.ops.sorting import keys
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
    ranks = empty_lines(p, x, dim, k, torch.int64)
    sort_into(p, values, ranks, x, dim, largest)
    gather(p, element_access(dim, ranks), indices, earlier)
