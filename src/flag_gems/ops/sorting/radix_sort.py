"""A stable LSD radix sort of long lines, with three launches for each byte of the keys.

The first counts the digits in each tile, and the second sums those counts over the tiles. The third sorts each tile by
its digits, so that neighbouring threads store to neighbouring addresses, and moves each digit's items to their place.
An item (see `keys`) is one int64: with keys and tags apart, twice as many sectors would be written in part.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Pointer
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.lines import empty_lines, length_of, lines_of, loosely, start_of
from flag_gems.ops.sorting import bitonic, keys
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_DIGITS = tl.constexpr(256)
_MOST_GROUPS = 1024  # of tiles, in a line


class _Pass(NamedTuple):
    """The tables have a column for each digit."""

    counts: Pointer  # [lines, tiles]: in this tile and the earlier ones of its group
    before: Pointer  # [lines, groups]: in this group at first, and then in the earlier groups
    totals: Pointer  # [lines]
    length: Integer
    tiles: Integer  # in a line
    group: Integer  # tiles in a group
    groups: Integer
    flip: Integer
    shift: Integer  # of the digit in a key
    sign: Integer  # 128 for the top digit, of a signed key


@triton.jit
def _load_tile(items, x, line, tile, work, BLOCK: tl.constexpr):
    """Items, or in the first pass elements of `x`. Masks would take more predicate registers than there are."""
    position = tile * BLOCK + tl.arange(0, BLOCK)
    if x is None:
        return tl.load(items + line * work.tiles * BLOCK + position)
    else:
        return tl.load(start_of(x, line) + tl.minimum(position, work.length - 1) * x.step)


@triton.jit
def _key_and_tag(loaded, position, work):
    """Padding has the greatest key, and so stays at the end of its line."""
    if loaded.dtype == tl.int64:
        return keys.unpack((loaded,))
    else:
        bits: tl.constexpr = 8 if loaded.dtype == tl.int8 else max(loaded.dtype.primitive_bitwidth, 16)
        key = tl.where(position < work.length, keys.key_of(loaded) ^ work.flip, 2 ** (bits - 1) - 1)
        return key, keys.tag_of(loaded, position)


@triton.jit
def _digit_of(key, work):
    return ((key >> work.shift) & (_DIGITS - 1)) ^ work.sign


@triton.jit
def gems_sort_count(items, x, work, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """A program takes a group of tiles."""
    program, digits = tl.program_id(0).to(INDEX), tl.arange(0, _DIGITS)
    line, first = program // work.groups, program % work.groups * work.group
    counts = tl.zeros((_DIGITS,), tl.int32)
    last = tl.minimum(first + work.group, work.tiles) - 1
    ahead = _load_tile(items, x, line, first, work, BLOCK)
    for tile in range(first, last + 1):
        loaded, ahead = ahead, _load_tile(items, x, line, tl.minimum(tile + 1, last), work, BLOCK)
        key, _ = _key_and_tag(loaded, tile * BLOCK + tl.arange(0, BLOCK), work)
        counts += tl.histogram(_digit_of(key, work), _DIGITS)
        tl.store(work.counts + (line * work.tiles + tile) * _DIGITS + digits, counts)
    tl.store(work.before + program * _DIGITS + digits, counts)


@triton.jit
def gems_sort_scan(before, totals, groups, GROUPS: tl.constexpr, COLUMNS: tl.constexpr):
    """An exclusive scan over the groups, in place."""
    line, digit = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    group = tl.arange(0, GROUPS)[:, None]
    pointers = before + (line * groups + group) * _DIGITS + digit[None, :]
    counts = tl.load(pointers, group < groups, 0)
    tl.store(pointers, tl.cumsum(counts, 0) - counts, group < groups)
    tl.store(totals + line * _DIGITS + digit, tl.sum(counts, 0))


@triton.jit
def gems_sort_scatter(outs, items, x, work, kept, BLOCK: tl.constexpr, THREADS: tl.constexpr, INDEX: tl.constexpr):
    """`outs` are one buffer like `items`, or the values and indices."""
    program, column, digits = tl.program_id(0).to(INDEX), tl.arange(0, BLOCK), tl.arange(0, _DIGITS)
    line, tile = program // work.tiles, program % work.tiles
    upto = tl.load(work.counts + program * _DIGITS + digits)
    earlier = tl.load(work.counts + (program - 1) * _DIGITS + digits, tile % work.group > 0, 0)
    before = tl.load(work.before + (line * work.groups + tile // work.group) * _DIGITS + digits)
    others = tl.load(work.totals + line * _DIGITS + digits) - (upto - earlier)
    loaded = _load_tile(items, x, line, tile, work, BLOCK)
    ahead = tl.cumsum(others, 0) - others + before + earlier  # the other tiles' items that precede this digit's
    order = _digit_of(_key_and_tag(loaded, tile * BLOCK + column, work)[0], work) * BLOCK + column
    order = bitonic.sort(bitonic.as_loaded((order,), 2 if x is None else 1, THREADS), BLOCK, THREADS)[0].reshape(BLOCK)
    place = order & (BLOCK - 1)
    loaded = loaded.to(tl.uint8) if loaded.dtype == tl.int1 else loaded
    key, tag = _key_and_tag(tl.gather(loaded, place, 0), tile * BLOCK + place, work)
    rank = (tl.gather(ahead, _digit_of(key, work), 0) + column).to(INDEX)
    item = keys.pack(key, tag, True, tl.int64)
    if len(outs) == 2:
        keys.write(keys.targets(outs[0], outs[1], line, rank), item, work.flip, rank < kept)
    else:
        tl.store(outs[0] + line * work.tiles * BLOCK + rank, item[0])


def sort_by_radix(
    p: PlanBuilder, outs: tuple[TensorSpec, ...], x: TensorSpec, dim: int, flip: Opaque
) -> tuple[TensorSpec, ...]:
    """For keys of up to 32 bits. Writes the values and indices in `outs`, or without them returns the sorted items."""
    length = length_of(x, dim)
    keys.check_length(length)
    count, (source, *results) = lines_of(dim, x, *outs)
    config = p.config("sort_radix", dict(BLOCK=2048, num_warps=4), length=length, lines=count, dtype=x.dtype)
    block, passes = config["BLOCK"], x.itemsize
    tiles = cdiv(length, block)
    group = cdiv(tiles, _MOST_GROUPS)
    groups = cdiv(tiles, group)
    buffers = [empty_lines(p, x, dim, tiles * block, torch.int64) for _ in range(min(passes - bool(outs), 2))]
    counts, before, totals = (p.empty((count * rows, _DIGITS.value), torch.int32) for rows in (tiles, groups, 1))
    index, items = index_type(x, *buffers, *outs), None
    scan = dict(GROUPS=_MOST_GROUPS, COLUMNS=4, num_warps=8) if groups > 128 else dict(GROUPS=128, COLUMNS=16)
    for done in range(passes):
        is_last = done == passes - 1
        out = None if is_last and outs else buffers[done % 2]
        numbers = length, tiles, group, groups, flip.value, 8 * done, 128 if is_last and x.dtype.is_signed else 0
        work = _Pass(counts, before, totals, *map(Opaque, numbers))
        inputs = dict(items=items, x=None if done else loosely(source), work=work, INDEX=index)
        p.launch(gems_sort_count, count * groups, **inputs, **config)
        grid = count, _DIGITS.value // scan["COLUMNS"]
        p.launch(gems_sort_scan, grid, before=before, totals=totals, groups=Opaque(groups), **scan)
        p.launch(
            gems_sort_scatter,
            count * tiles,
            outs=(out,) if out else tuple(map(loosely, results)),
            kept=Opaque(length_of(outs[0], dim) if outs else 0),
            THREADS=config["num_warps"] * p.hardware.warp_size,
            **inputs,
            **config,
        )
        items = out
    return (items,) if items else ()
