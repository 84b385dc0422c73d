"""`sort`, always stable: a bitonic sort of tiles in registers, and for longer lines a merge sort of those tiles.

A line of up to 4096 elements takes one launch, in which a program sorts one or several lines. Each merge pass doubles
the sorted runs. It follows Merge Path: a program finds which parts of the two runs make up its tile of the output,
by a search along the diagonal, and then merges them with a bitonic network.
"""

from __future__ import annotations

from typing import Any, cast

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, index_type, like_strides, next_power_of_2
from flag_gems.engines.lines import SMALL, empty_lines, length_of, lines_of, loosely, start_of
from flag_gems.engines.transposing import is_worth_tiling
from flag_gems.ops.sorting import bitonic, keys
from flag_gems.runtime.declare import op
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

LONGEST_TILE = 4096
_RUN = 2048  # the tile of a line that has to be merged
_PROBES = tl.constexpr(128)


@triton.jit
def _load_items(x, line, position, inside, flip, WORD: tl.constexpr):
    element = tl.load(start_of(x, line) + position * x.step, inside)
    return keys.pack(keys.key_of(element) ^ flip, keys.tag_of(element, position), inside, WORD)


@triton.jit
def gems_sort(
    values,
    indices,
    x,
    count,
    length,
    kept,
    flip,
    WORD: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    KEEP: tl.constexpr,
    VECTOR: tl.constexpr,
    THREADS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Sorts lines that fit a tile, and stores the first `kept` <= KEEP elements of each."""
    line = tl.program_id(0).to(INDEX) * LINES + tl.arange(0, LINES)[:, None]
    position = tl.arange(0, BLOCK)[None, :].to(INDEX)
    item = _load_items(x, line, position, (line < count) & (position < length), flip, WORD)
    if LINES == 1:
        item = bitonic.as_loaded(item, VECTOR, THREADS)
    # Pairs are the widest store of indices. Storing values in pairs too saves a second transposition.
    rank = tl.max_contiguous(tl.arange(0, KEEP), 2)[None, :].to(INDEX)
    item = bitonic.sort(item, KEEP, THREADS)
    keys.write(keys.targets(values, indices, line, rank), item, flip, (line < count) & (rank < kept))


@triton.jit
def gems_sort_runs(runs, x, length, tiles, flip, BLOCK: tl.constexpr, THREADS: tl.constexpr, INDEX: tl.constexpr):
    """runs: each word of the items as [lines, tiles * BLOCK], padding included."""
    program = tl.program_id(0).to(INDEX)
    column = tl.arange(0, BLOCK)[None, :]
    position = program % tiles * BLOCK + column
    item = _load_items(x, program // tiles, position, position < length, flip, runs[0].dtype.element_ty)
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
def _merge_path(runs, a, b, a_size, b_size, taken):
    """How many of the first `taken` items of the merge of the runs at `a` and `b` come from the one at `a`."""
    low, high = tl.maximum(taken - b_size, 0), tl.minimum(taken, a_size)
    while tl.max(high - low) > 0:
        gap = (high - low + _PROBES - 1) // _PROBES
        probe = low + tl.arange(0, _PROBES)[None, :] * gap
        live = probe < high
        is_taken = keys.precedes(_items_at(runs, a + probe, live), _items_at(runs, b + taken - 1 - probe, live))
        passed = tl.sum((live & is_taken).to(low.dtype), 1, keep_dims=True)
        high = tl.minimum(high, low + passed * gap)
        low = tl.where(passed > 0, low + (passed - 1) * gap + 1, low)
    return low


@triton.jit
def gems_sort_merge(
    outs,
    runs,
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
    first = tile // (2 * run) * (2 * run)
    a_size, b_size = tl.minimum(tiles - first, run) * BLOCK, tl.maximum(tl.minimum(tiles - first - run, run), 0) * BLOCK
    a = (line * tiles + first) * BLOCK
    edge = tl.arange(0, 2)[:, None]
    taken = _merge_path(runs, a, a + a_size, a_size, b_size, (tile - first + edge) * BLOCK)
    a_start, a_end = tl.min(taken), tl.max(taken)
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


@triton.jit
def _unpack_word(word, flip, dtype: tl.constexpr):
    return keys.value_and_index((word,), flip, dtype)


@triton.jit
def _unpack_words(key, tag, flip, dtype: tl.constexpr):
    return keys.value_and_index((key, tag), flip, dtype)


def sort_into(
    p: PlanBuilder, values: TensorSpec, indices: TensorSpec, x: TensorSpec, dim: int, descending: bool
) -> None:
    """The outputs may be shorter than `x` along `dim`, and then get the first elements of the order."""
    if not values.numel:
        return
    length = length_of(x, dim)
    longest = _RUN if x.itemsize == 8 and 2 * length_of(values, dim) > length else LONGEST_TILE  # for the registers
    (_sort_tiles if length <= longest else sort_by_merging)(p, values, indices, x, dim, keys.flip_for(descending))


def _sort_tiles(p: PlanBuilder, values: TensorSpec, indices: TensorSpec, x: TensorSpec, dim: int, flip: Opaque) -> None:
    length, kept = length_of(x, dim), length_of(values, dim)
    count, operands = lines_of(dim, values, indices, x)
    block, is_small = max(next_power_of_2(length), 8), x.numel <= SMALL
    if is_small and block < LONGEST_TILE:  # every second size, since a network takes seconds to compile
        block <<= block.bit_length() % 2
    keep = block if is_small else min(max(next_power_of_2(kept), 2), block)
    default = dict(TILE=max(block, 512), PER_THREAD=16)
    config = p.config("sort" if keep == block else "topk_short", default, length=length, lines=count, dtype=x.dtype)
    lines = max(config["TILE"] // block, 1)
    warps = max(lines * block // (config["PER_THREAD"] * p.hardware.warp_size), 1)
    value_lines, index_lines, source = operands
    is_aligned = (
        not is_small and x.aligned and source.step == 1 and not any(each % 8 for each in cast(Shape, source.strides))
    )
    vector = min(16 // x.itemsize, config["PER_THREAD"]) if is_aligned and lines == 1 else 1
    if is_small:
        value_lines, index_lines, source = map(loosely, operands)
    p.launch(
        gems_sort,
        cdiv(count, lines),
        values=value_lines,
        indices=index_lines,
        x=source,
        count=Opaque(count),
        length=Opaque(length) if is_small else length,
        kept=Opaque(kept) if is_small else kept,
        flip=flip,
        WORD=keys.word_types(p, x, block)[0],
        LINES=lines,
        BLOCK=block,
        KEEP=keep,
        VECTOR=vector,
        THREADS=warps * p.hardware.warp_size,
        INDEX=index_type(x, values, indices),
        num_warps=warps,
    )


def sort_by_merging(
    p: PlanBuilder,
    values: TensorSpec,
    indices: TensorSpec,
    x: TensorSpec,
    dim: int,
    flip: Opaque,
    name: str = "sort_long",
) -> None:
    """`name` is the name of the config, which decides which routing rules apply."""
    length, kept = length_of(x, dim), length_of(values, dim)
    features: dict[str, Any] = dict(length=length, lines=x.numel // length, dtype=x.dtype)
    config = p.config(name, dict(BLOCK=_RUN, num_warps=8), numel=x.numel, **features)
    is_strided = x.strides[dim] > 1 and x.numel > length and is_worth_tiling(p, x.numel)
    if is_strided:  # a program would use a fraction of each sector, so tiled copies transpose the lines, and back
        x, given = empty_lines(p, x, dim, length, x.dtype), x
        elementwise.copy(p, x, given)
    count, (source, *outs) = lines_of(dim, x, values, indices)
    block = config["BLOCK"]
    tiles = cdiv(length, block)
    words = keys.word_types(p, x, tiles * block)
    last_run = tiles if is_strided else cdiv(tiles, 2)  # the final merge writes the results itself, if it can
    runs = tuple([empty_lines(p, x, dim, tiles * block, word) for word in words])
    spare = tuple([empty_lines(p, x, dim, tiles * block, word) for word in words]) if last_run > 1 else ()
    options = dict(
        config, THREADS=config["num_warps"] * p.hardware.warp_size, INDEX=index_type(x, *runs, values, indices)
    )
    p.launch(
        gems_sort_runs,
        count * tiles,
        runs=runs,
        x=loosely(source),
        length=Opaque(length),
        tiles=Opaque(tiles),
        flip=flip,
        **options,
    )
    run = 1
    while run < last_run:
        p.launch(
            gems_sort_merge,
            count * tiles,
            outs=spare,
            runs=runs,
            run=Opaque(run),
            tiles=Opaque(tiles),
            kept=0,
            flip=flip,
            FINAL=False,
            **options,
        )
        runs, spare, run = spare, runs, 2 * run
    if is_strided:
        unpack, items = _unpack_words if runs[1:] else _unpack_word, [each.narrow(dim, 0, kept) for each in runs]
        return elementwise.map_elements(p, unpack, (values, indices), (*items, flip.value, x.dtype), label="sort")
    p.launch(
        gems_sort_merge,
        count * cdiv(kept, block),
        outs=tuple(map(loosely, outs)),
        runs=runs,
        run=Opaque(run),
        tiles=Opaque(tiles),
        kept=Opaque(kept),
        flip=flip,
        FINAL=True,
        **options,
    )


@op(
    "sort.stable",
    "sort.values_stable",
    opinfos=["sort", "argsort", "msort"],
    declines="a dim of more than 2**30 elements",
)
def sort(
    p: PlanBuilder, x: TensorSpec, stable: bool | None, dim: int, descending: bool
) -> tuple[TensorSpec, TensorSpec]:
    dim = x.wrap_dim(dim)
    values, indices = (p.output(x.shape, each, like_strides(x), any_layout=True) for each in (x.dtype, torch.int64))
    sort_into(p, values, indices, x, dim, descending)
    return values, indices


@op("sort", "sort.values", name="sort", opinfos=[])
def sort_unstable(p: PlanBuilder, x: TensorSpec, dim: int, descending: bool) -> tuple[TensorSpec, TensorSpec]:
    return sort(p, x, False, dim, descending)
