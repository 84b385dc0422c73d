"""`topk`, by a tournament tree and bitonic top-k. Ties go to the earlier element, and the result is always sorted.

Split a line into groups of FAN elements, and rank each group by its best element. The k best elements always lie in the
k best groups. In the first launch, a program reads one tile of the line and writes its part of a tree of those best
keys. In the second, one program per line descends the tree, and keeps the k best nodes of each level.
"""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv, index_type, next_power_of_2
from flag_gems.engines.lines import length_of, lines_of, loosely, start_of
from flag_gems.ops.sorting import bitonic, keys
from flag_gems.ops.sorting.sort import LONGEST_TILE, sort_into
from flag_gems.ops.sorting.threshold import MOST_KEPT, select_by_counting, select_by_threshold
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC
from flag_gems.runtime.planning.operands import Int64, Opaque, Shape, TensorSpec

_SHORTEST_FOR_TREE = 2049
_MOST_FOR_TREE = LONGEST_TILE // 4
_WIDEST_FAN = 16
_MOST_TO_SORT = 2**20  # elements, which take less time to sort than the launches of a radix select


@triton.jit
def _aligned_start(x, line, ALIGN: tl.constexpr):
    """Groups are counted from the aligned address at or before the line, so that odd lengths keep wide loads."""
    origin = offsets(line, x.sizes, x.strides)
    return x.data + origin // ALIGN * ALIGN, origin % ALIGN


@triton.jit
def _greater(a, b):
    return maths.maximum(a, b)


@triton.jit
def _lesser(a, b):
    """NaN only if both are."""
    return tl.minimum(a, b)


@triton.jit
def _best_keys(elements, FAN: tl.constexpr, LARGEST: tl.constexpr):
    """Reduces the values, since turning each into a key would take longer than loading it."""
    groups = elements.reshape(elements.numel // FAN, FAN)
    groups = groups.to(tl.float32) if groups.dtype.is_floating() and groups.dtype.primitive_bitwidth < 32 else groups
    best = tl.reduce(groups, 1, _greater) if LARGEST else tl.reduce(groups, 1, _lesser)
    return keys.key_of(best.to(elements.dtype)) ^ (-1 if LARGEST else 0)


@triton.jit
def gems_topk_tree(
    tree,
    x,
    length,
    tiles,
    nodes,
    worst,
    LARGEST: tl.constexpr,
    FAN: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
):
    """tree: [lines, nodes], the level nearest to the elements first. A level has a FAN-th of the nodes before it."""
    program = tl.program_id(0).to(INDEX)
    line, tile = program // tiles, program % tiles
    start, shift = _aligned_start(x, line, ALIGN)
    at = tile * BLOCK + tl.arange(0, BLOCK)
    elements = tl.load(start + at * x.step, at < (shift + length + ALIGN - 1) // ALIGN * ALIGN)
    if (tile == 0) | ((tile + 1) * BLOCK > length):
        elements = tl.where((at >= shift) & (at < shift + length), elements, maths.convert(worst, elements.dtype))
    key = _best_keys(elements, FAN, LARGEST)
    level = tree + line * nodes
    for depth in tl.static_range(LEVELS):
        if depth > 0:
            key = tl.min(key.reshape(key.numel // FAN, FAN), 1)
        tl.store(level + tile * key.numel + tl.arange(0, key.numel), key)
        level += tiles * key.numel


class _Tree(NamedTuple):
    keys: TensorSpec  # [lines, nodes]
    levels: Opaque
    nodes: Opaque  # of all levels, per line
    top: Opaque  # nodes of the last level: at most KEEP * FAN


@triton.jit
def gems_topk_descend(
    values,
    indices,
    tree,
    x,
    length,
    k,
    flip,
    WORD: tl.constexpr,
    FAN: tl.constexpr,
    KEEP: tl.constexpr,
    THREADS: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
):
    levels = tree.levels
    line = tl.program_id(0).to(INDEX)
    source, rank = start_of(x, line), tl.arange(0, KEEP)[None, :].to(INDEX)
    shift, targets = _aligned_start(x, line, ALIGN)[1], keys.targets(values, indices, line, rank)
    level, size = tree.keys + (line + 1) * tree.nodes, tree.top
    best = keys.pack(tl.zeros((1, KEEP), tree.keys.dtype.element_ty), 2 * rank.to(tl.int32), True, WORD)
    for depth in range(levels + 1):  # not unrolled, so that the network is compiled once
        position = (keys.unpack(best)[1] >> 1).reshape(KEEP, 1).to(INDEX) * FAN + tl.arange(0, FAN)[None, :]
        if depth < levels:
            level -= size
            inside = position < size
            key = tl.load(level + position, inside)
            tag = 2 * tl.minimum(position, size).to(tl.int32)
            size *= FAN
        else:
            inside = (position >= shift) & (position < shift + length)
            element = tl.load(source + (position - shift) * x.step, inside)
            key, tag = keys.key_of(element) ^ flip, keys.tag_of(element, tl.where(inside, position - shift, length))
        flat: tl.constexpr = (1, KEEP * FAN)
        item = keys.pack(key.reshape(flat), tag.reshape(flat), inside.reshape(flat), WORD)
        best = bitonic.sort(bitonic.as_loaded(item, 1, THREADS), KEEP, THREADS)
    keys.write(targets, best, flip, rank < k)


def select_into(
    p: PlanBuilder, values: TensorSpec, indices: TensorSpec, x: TensorSpec, dim: int, largest: bool
) -> None:
    """As `sort_into`, reading a long line only once if the outputs are short."""
    length, k = length_of(x, dim), length_of(values, dim)
    keep = max(next_power_of_2(k), 16)
    if not values.numel or length < _SHORTEST_FOR_TREE or keep > min(_MOST_FOR_TREE, length // 8):
        return _select_without_tree(p, values, indices, x, dim, largest)
    count, (source, *outs) = lines_of(dim, x, values, indices)
    default = dict(FAN=_fan_for(length, keep), PER_THREAD=8, BLOCK=4096, num_warps=4)
    config = p.config("topk", default, length=length, lines=count, k=k, dtype=x.dtype)
    fan, block, levels = config["FAN"], config["BLOCK"], 1
    align = min(16 // x.itemsize, fan) if x.aligned and source.step == 1 else 1
    tiles = cdiv(length + (align - 1 if any(each % align for each in cast(Shape, source.strides)) else 0), block)
    while keep * fan ** (levels + 1) < tiles * block:
        levels += 1
    if fan**levels > block:
        return _select_without_tree(p, values, indices, x, dim, largest)
    sizes = [tiles * block // fan**level for level in range(1, levels + 1)]
    tree = p.empty((count, sum(sizes)), torch.int64 if x.itemsize == 8 else torch.int32)
    source, outs = source._replace(strides=Opaque(source.strides)), [loosely(each) for each in outs]
    nodes, index = Opaque(sum(sizes)), index_type(x, tree, values, indices)
    p.launch(
        gems_topk_tree,
        count * tiles,
        tree=tree,
        x=source,
        length=Opaque(length),
        tiles=Opaque(tiles),
        nodes=nodes,
        worst=_worst(x.dtype, largest),
        LARGEST=largest,
        FAN=fan,
        LEVELS=levels,
        BLOCK=block,
        ALIGN=align,
        INDEX=index,
        num_warps=config["num_warps"],
    )
    warps = max(min(keep * fan // config["PER_THREAD"], 1024) // p.hardware.warp_size, 1)
    word = keys.word_types(p, x, max(length, sizes[0]) + 1)[0]
    p.launch(
        gems_topk_descend,
        count,
        values=outs[0],
        indices=outs[1],
        tree=_Tree(tree, Opaque(levels), nodes, Opaque(sizes[-1])),
        x=source,
        length=Opaque(length),
        k=Opaque(k),
        flip=keys.flip_for(largest),
        WORD=word,
        FAN=fan,
        KEEP=keep,
        THREADS=warps * p.hardware.warp_size,
        ALIGN=align,
        INDEX=index,
        num_warps=warps,
    )


def _select_without_tree(
    p: PlanBuilder, values: TensorSpec, indices: TensorSpec, x: TensorSpec, dim: int, largest: bool
) -> None:
    length, k = length_of(x, dim), length_of(values, dim)
    if values.numel and length > LONGEST_TILE and 4 * k <= 3 * length:
        if k <= MOST_KEPT // 4 or (k <= MOST_KEPT and length <= 2 * MOST_KEPT):  # few launches of the filter will do
            return select_by_threshold(p, values, indices, x, dim, largest)
        if x.numel > _MOST_TO_SORT and 4 * k <= length:
            return select_by_counting(p, values, indices, x, dim, largest)
    sort_into(p, values, indices, x, dim, largest)


def _fan_for(length: int, keep: int) -> int:
    """A narrow fan has less to sort at each level, and a wide one a smaller tree, which counts for long lines."""
    fan = min(_WIDEST_FAN, LONGEST_TILE // keep)
    if length <= 1024 * keep:
        return 4 if keep >= 128 and length <= 256 * keep else min(fan, 8)
    return fan


def _worst(dtype: torch.dtype, largest: bool) -> float | Int64:
    if dtype.is_floating_point:
        return -math.inf if largest else math.nan
    return Int64(torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max)


@op("topk", "topk.values", dtypes=NUMERIC, declines="a dim of more than 2**30 elements")
def topk(p: PlanBuilder, x: TensorSpec, k: int, dim: int, largest: bool, sorted: bool) -> tuple[TensorSpec, TensorSpec]:
    dim = x.wrap_dim(dim)
    valid(0 <= k <= length_of(x, dim), "k is out of range")
    shape = (*x.shape[:dim], k, *x.shape[dim + 1 :]) if x.shape else ()
    values, indices = (p.output(shape, each, any_layout=True) for each in (x.dtype, torch.int64))
    select_into(p, values, indices, x, dim, largest)
    return values, indices
