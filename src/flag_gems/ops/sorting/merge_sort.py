"""A merge sort of long lines: tiles are sorted in registers, and each pass then doubles the sorted runs.

It follows Merge Path: a search along the diagonal finds which parts of two runs make up a tile of the output, and a
program merges them with a bitonic network.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.lines import empty_lines, length_of, lines_of, loosely
from flag_gems.ops.sorting import bitonic, keys
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

RUN = 2048  # the tile of a line that has to be merged


@triton.jit
def gems_sort_runs(runs, x, length, tiles, flip, BLOCK: tl.constexpr, THREADS: tl.constexpr, INDEX: tl.constexpr):
    """runs: each word of the items as [lines, tiles * BLOCK], padding included."""
    program = tl.program_id(0).to(INDEX)
    column = tl.arange(0, BLOCK)[None, :]
    position = program % tiles * BLOCK + column
    item = keys.load(x, program // tiles, position, position < length, flip, runs[0].dtype.element_ty)
    item = bitonic.sort(item, BLOCK, THREADS)
    for i in tl.static_range(len(runs)):
        tl.store(runs[i] + program * BLOCK + column, item[i])


@triton.jit
def _items_at(runs, offset, mask):
    item = ()
    for i in tl.static_range(len(runs)):
        item = item + (tl.load(runs[i] + offset, mask, 0),)
    return item


@triton.jit
def _merge_path(runs, a, b, a_size, b_size, taken, PROBES: tl.constexpr):
    """How many of the first `taken` items of the merge of the runs at `a` and `b` come from the one at `a`."""
    low, high = tl.maximum(taken - b_size, 0), tl.minimum(taken, a_size)
    while tl.max(high - low) > 0:
        gap = (high - low + PROBES - 1) // PROBES
        probe = low + tl.arange(0, PROBES)[None, :] * gap
        live = probe < high
        is_taken = keys.precedes(_items_at(runs, a + probe, live), _items_at(runs, b + taken - 1 - probe, live))
        passed = tl.sum((live & is_taken).to(low.dtype), 1, keep_dims=True)
        high = tl.minimum(high, low + passed * gap)
        low = tl.where(passed > 0, low + (passed - 1) * gap + 1, low)
    return low


@triton.jit
def _pair_of(line, tile, run, tiles, BLOCK: tl.constexpr):
    """The two runs of `run` tiles that merge into this tile: their first tile, their offset and their sizes."""
    first = tile // (2 * run) * (2 * run)
    a_size, b_size = tl.minimum(tiles - first, run) * BLOCK, tl.maximum(tl.minimum(tiles - first - run, run), 0) * BLOCK
    return first, (line * tiles + first) * BLOCK, a_size, b_size


@triton.jit
def gems_sort_splits(splits, runs, run, tiles, count, TILES: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """splits: [lines, tiles], the merge path at the end of each tile."""
    at = tl.minimum(tl.program_id(0).to(INDEX) * TILES + tl.arange(0, TILES)[:, None], count - 1)
    first, a, a_size, b_size = _pair_of(at // tiles, at % tiles, run, tiles, BLOCK)
    tl.store(splits + at, _merge_path(runs, a, a + a_size, a_size, b_size, (at % tiles - first + 1) * BLOCK, 8))


@triton.jit
def gems_sort_merge(
    outs,
    runs,
    splits,
    run,
    tiles,
    kept,
    flip,
    FINAL: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """One tile of the merge of two runs of `run` tiles. `outs` are like `runs`, or the FINAL values and indices."""
    program = tl.program_id(0).to(INDEX)
    per_line = tl.cdiv(kept, BLOCK) if FINAL else tiles
    line, tile = program // per_line, program % per_line
    first, a, a_size, b_size = _pair_of(line, tile, run, tiles, BLOCK)
    if splits is None:
        edge = tl.arange(0, 2)[:, None]
        taken = _merge_path(runs, a, a + a_size, a_size, b_size, (tile - first + edge) * BLOCK, 128)
        a_start, a_end = tl.min(taken), tl.max(taken)
    else:
        split = splits + line * tiles + tile
        a_start, a_end = tl.load(split - 1, tile > first, 0), tl.load(split)
    b_end = (tile - first + 1) * BLOCK - a_end
    column = tl.arange(0, BLOCK)
    rising = a_start + column
    offset = a + tl.where(rising < a_end, rising, a_size + b_end - 1 - (rising - a_end))
    item = bitonic.merge(_items_at(runs, offset, column < BLOCK), BLOCK, THREADS)
    rank = tile * BLOCK + column
    if FINAL:
        keys.write(keys.targets(outs[0], outs[1], line, rank), item, flip, rank < kept)
    else:
        for i in tl.static_range(len(runs)):
            tl.store(outs[i] + line * tiles * BLOCK + rank, item[i])


def sort_by_merging(
    p: PlanBuilder, outs: tuple[TensorSpec, ...], x: TensorSpec, dim: int, flip: Opaque
) -> tuple[TensorSpec, ...]:
    """Writes the values and indices in `outs`, or without them returns the words of the sorted items."""
    length = length_of(x, dim)
    count, (source, *results) = lines_of(dim, x, *outs)
    # A search with few probes loads less but waits longer, so for many tiles it gets a launch of its own.
    is_large = x.numel * x.itemsize > 6 << 20
    default = dict(BLOCK=RUN, num_warps=4 if is_large else 8, searches_ahead=is_large)
    config = dict(p.config("sort_merge", default, length=length, lines=count, dtype=x.dtype))
    block, searches_ahead = config["BLOCK"], config.pop("searches_ahead")
    tiles = cdiv(length, block)
    words = keys.word_types(p, x, tiles * block)
    runs = tuple([empty_lines(p, x, dim, tiles * block, word) for word in words])
    spare = tuple([empty_lines(p, x, dim, tiles * block, word) for word in words]) if tiles > 2 or not outs else ()
    index, warp_size = index_type(x, *runs, *outs), p.hardware.warp_size
    splits = p.empty((count, tiles), index) if searches_ahead else None
    options: dict[str, Any] = dict(
        config, tiles=Opaque(tiles), flip=flip, THREADS=config["num_warps"] * warp_size, INDEX=index
    )
    p.launch(gems_sort_runs, count * tiles, runs=runs, x=loosely(source), length=Opaque(length), **options)
    run = 1
    while run < max(tiles, 2):
        if splits:
            p.launch(
                gems_sort_splits, cdiv(count * tiles, warp_size // 8), splits=splits, runs=runs, run=Opaque(run),
                tiles=Opaque(tiles), count=Opaque(count * tiles), TILES=warp_size // 8, BLOCK=block, INDEX=index,
                num_warps=1,
            )  # fmt: skip
        is_final = bool(outs) and 2 * run >= tiles
        kept = length_of(outs[0], dim) if is_final else 0
        p.launch(
            gems_sort_merge,
            count * (cdiv(kept, block) if is_final else tiles),
            outs=tuple(map(loosely, results)) if is_final else spare,
            runs=runs,
            splits=splits,
            run=Opaque(run),
            kept=Opaque(kept),
            FINAL=is_final,
            **options,
        )
        runs, spare, run = spare, runs, 2 * run
    return () if outs else runs
