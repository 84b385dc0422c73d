"""`sort`, always stable: a bitonic sort of tiles in registers, and for longer lines a merge sort or a radix sort.

A line of up to 4096 elements takes one launch, in which a program sorts one or several lines.
"""

from __future__ import annotations

from typing import Any, cast

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, index_type, like_strides, next_power_of_2
from flag_gems.engines.lines import SMALL, empty_lines, length_of, lines_of, loosely
from flag_gems.engines.transposing import is_worth_tiling
from flag_gems.ops.sorting import bitonic, keys
from flag_gems.ops.sorting.merge_sort import RUN, sort_by_merging
from flag_gems.ops.sorting.radix_sort import sort_by_radix
from flag_gems.runtime.declare import op
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

LONGEST_TILE = 4096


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
    item = keys.load(x, line, position, (line < count) & (position < length), flip, WORD)
    if LINES == 1:
        item = bitonic.as_loaded(item, VECTOR, THREADS)
    # Pairs are the widest store of indices. Storing values in pairs too saves a second transposition.
    rank = tl.max_contiguous(tl.arange(0, KEEP), 2)[None, :].to(INDEX)
    item = bitonic.sort(item, KEEP, THREADS)
    keys.write(keys.targets(values, indices, line, rank), item, flip, (line < count) & (rank < kept))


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
    longest = RUN if x.itemsize == 8 and 2 * length_of(values, dim) > length else LONGEST_TILE  # for the registers
    (_sort_tiles if length <= longest else sort_long_lines)(p, values, indices, x, dim, keys.flip_for(descending))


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


def sort_long_lines(
    p: PlanBuilder,
    values: TensorSpec,
    indices: TensorSpec,
    x: TensorSpec,
    dim: int,
    flip: Opaque,
    name: str = "sort_long",
) -> None:
    """`name` is the name of the config, which decides which routing rules apply."""
    length = length_of(x, dim)
    # A radix sort needs no more passes as a line grows, but one costs as much as three merges.
    by_radix = length > 2**15 if x.itemsize <= 2 else x.itemsize == 4 and length > 2**19
    features: dict[str, Any] = dict(length=length, lines=x.numel // length, numel=x.numel, dtype=x.dtype)
    method = sort_by_radix if p.config(name, dict(by_radix=by_radix), **features)["by_radix"] else sort_by_merging
    if x.strides[dim] <= 1 or x.numel == length or not is_worth_tiling(p, x.numel):
        method(p, (values, indices), x, dim, flip)
        return
    # A program would use a fraction of each sector, so tiled copies transpose the lines, and back.
    lines = empty_lines(p, x, dim, length, x.dtype)
    elementwise.copy(p, lines, x)
    words = [each.narrow(dim, 0, length_of(values, dim)) for each in method(p, (), lines, dim, flip)]
    unpack = _unpack_words if words[1:] else _unpack_word
    elementwise.map_elements(p, unpack, (values, indices), (*words, flip.value, x.dtype), label="sort")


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
