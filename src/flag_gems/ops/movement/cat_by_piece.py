"""Joins up to 256 inputs in one launch. A program looks up one input, and copies one block of it.

The table of inputs travels in the kernel's parameters, which saves a copy to the device. If the inputs have one shape
and layout, it holds only their addresses.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.foreach import padded
from flag_gems.engines.indexing import Divisor, divisors, dot, quotient, unravel_by
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Int64, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

_TABLE_ROWS = (8, 32, 64, 128, 256)  # a shorter list repeats its last input
_TABLE_BYTES = 3584  # of the 4 KB that a kernel's parameters may take
_CACHE_LINE = 128


class Joining(NamedTuple):
    """The result and its pieces, with their dims merged. Sizes and strides count vectors of `lanes` elements."""

    out: TensorSpec
    pieces: list[TensorSpec]
    sizes: list[int]  # of the result
    strides: list[list[int]]  # of the result, and then of each piece
    axis: int
    lengths: list[int]  # of the pieces, along the axis
    lanes: int


@triton.jit
def _look_up(row, table, firsts, at):
    """Row number `at`, or the one whose programs include `at`.

    Parameters cannot be indexed at run time. The tree has no `else`, whose arms LLVM would merge, loading every row.
    """
    step: tl.constexpr = 1 if len(table) <= 8 else len(table) // 4
    for i in tl.static_range(0, len(table), step):
        if firsts is None:
            if (at >= i) & (at < i + step):
                row = table[i] if step == 1 else _look_up(row, table[i : i + step], None, at - i)
        elif (at >= firsts[i]) & (at < firsts[i + step]):
            if step == 1:
                row = table[i] + (firsts[i],)
            else:
                row = _look_up(row, table[i : i + step], firsts[i : i + step + 1], at)
    return row


@triton.jit
def gems_cat_by_piece(
    out, strides, table, firsts, shared, common_strides, outer, inner, across,
    SKEW: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A row of the table is an input's address, its start in `out`, its length along the axis, and its own leading
    strides. With `outer` dims and no vectors, the rest of the length's `Divisor` comes before those strides.

    `firsts` are the rows' first programs. Without them, the rows end after the address, and `shared` continues the
    first one. `across` is the product of the other sizes. Blocks start at multiples of SKEW + 1 in `out`.
    """
    if firsts is None:
        number, block = tl.program_id(1), tl.program_id(0)
        row = _look_up(table[0], table, None, number) + shared
        start = row[1] + number.to(INDEX) * row[2] * strides[0 if outer is None else len(outer) + 1]
    else:
        row = _look_up(table[0] + (firsts[0],), table, firsts, tl.program_id(0))
        start, block = row[1], tl.program_id(0) - row[len(row) - 1]
    index = block.to(INDEX) * BLOCK - (start & SKEW) + tl.arange(0, BLOCK)[:, None]
    coordinates, length = unravel_by(index, inner), row[2]
    if outer is not None:
        rest = quotient(coordinates[0], Divisor(length, row[3], row[4])) if LANES == 1 else coordinates[0] // length
        coordinates = unravel_by(rest, outer) + (coordinates[0] - rest * length,) + coordinates[1:]
    first_stride: tl.constexpr = 3 if outer is None or LANES > 1 else 5
    own_strides: tl.constexpr = len(strides) - len(common_strides)
    offset = 0
    for dim in tl.static_range(len(strides)):
        stride = row[first_stride + dim] if dim < own_strides else common_strides[dim - own_strides]
        offset += coordinates[dim] * stride
    is_inside = index < length * across
    if SKEW:
        is_inside &= index >= 0
    lane = tl.arange(0, LANES)[None, :]
    values = tl.load(row[0] + offset * LANES + lane, is_inside)
    tl.store(out + (start + dot(coordinates, strides)) * LANES + lane, values, is_inside)


def join_by_piece(p: PlanBuilder, joining: Joining) -> None:
    out, pieces, sizes, all_strides, axis, lengths, lanes = joining
    if axis and sizes[0] == 1:
        sizes, all_strides, axis = sizes[1:], [each[1:] for each in all_strides], axis - 1
    (out_strides, *strides), rank, index = all_strides, len(sizes), index_type(out, *pieces)
    own = next(n for n in (0, 1, rank) if all(each[n:] == strides[0][n:] for each in strides[1:]))
    are_alike = not own and all(each == lengths[0] for each in lengths[1:])
    accesses = out.numel // lanes
    block = 4096 // min(out.itemsize, 4) if lanes == 1 else 256 if are_alike or rank == 1 else 512
    block = 128 if accesses <= 256 * len(pieces) else block
    config = p.config("cat_by_piece", dict(BLOCK=block, num_warps=4), lanes=lanes, pieces=len(pieces))
    skew = _CACHE_LINE // (lanes * out.itemsize) - 1 if rank == 1 else 0  # so that stores fill whole sectors

    integer: Any = Opaque if index is torch.int32 else Int64
    starts = list(itertools.accumulate([length * out_strides[axis] for length in lengths], initial=0))
    rows = []
    for piece, start, length, steps in zip(pieces, starts, lengths, strides):
        data = elementwise.as_bits(piece)
        division = Divisor.of(length if index is torch.int32 else 1)[1:] if axis and lanes == 1 else ()
        fields = integer(start), integer(length), *map(Opaque, division), *map(integer, steps[:own])
        rows.append((data if lanes > 1 else Opaque(data), *fields))
    row_bytes = 8 if are_alike else 12 + cdiv((len(rows[0]) - 1) * index.itemsize, 8) * 8
    fitting = [size for size in _TABLE_ROWS if size * row_bytes <= _TABLE_BYTES] or [2]
    size = next((each for each in fitting if each >= len(pieces)), fitting[-1])
    across, target = math.prod(sizes[:axis]) * math.prod(sizes[axis + 1 :]), elementwise.as_bits(out)
    for first in range(0, len(rows), size):
        table = rows[first : first + size]
        blocks = [cdiv(length * across + skew, config["BLOCK"]) for length in lengths[first : first + size]]
        p.launch(
            gems_cat_by_piece,
            (blocks[0], len(table)) if are_alike else sum(blocks),
            out=target if lanes > 1 else Opaque(target),
            strides=_with_unit_stride(out_strides),
            table=padded([row[:1] for row in table] if are_alike else table, size),
            firsts=None if are_alike else Opaque(padded(list(itertools.accumulate(blocks, initial=0)), size + 1)),
            shared=table[0][1:] if are_alike else None,
            common_strides=_with_unit_stride(strides[0][own:]),
            outer=Opaque(divisors(sizes[:axis])) if axis else None,
            inner=Opaque(divisors(sizes[axis:])),
            across=Opaque(across),
            SKEW=skew,
            LANES=lanes,
            INDEX=index,
            **config,
        )


def _with_unit_stride(strides: list[int]) -> tuple[Any, ...]:
    """Only an innermost stride of 1 selects a compiled variant."""
    return (*map(Opaque, strides[:-1]), *[constant(1) if each == 1 else Opaque(each) for each in strides[-1:]])
