"""The Triton kernels of `elementwise.map_elements`: outs[i] = FN(*ins[i]), with broadcasting and casts.

In `flat` a program takes BLOCK consecutive elements. In `tiled`, for transposed inputs, it takes a 2-d tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integers, Pointer
from flag_gems.engines.indexing import coalesced, dot, unravel, unravel_by
from flag_gems.engines.maths import convert
from flag_gems.runtime.planning.operands import Int64, Number
from flag_gems.runtime.planning.variants import Constant

# Modes. Triton takes neither strings nor None inside tuples.
DENSE = tl.constexpr(0)  # at the flat index
STRIDED = tl.constexpr(1)
SINGLE = tl.constexpr(2)  # one element for all
NUMBER = tl.constexpr(3)
CONSTANT = tl.constexpr(4)
POSITION = tl.constexpr(5)
DOWN = tl.constexpr(6)  # strided in a tile, without vectors. A warp's lanes lie along its axis 0,
ACROSS = tl.constexpr(7)  # or its axis 1


class Access(NamedTuple):
    """How a kernel reads or writes one operand. The upper-case fields are compile-time constants."""

    data: Pointer | Number | Int64 | Constant | float  # a pointer, or the value itself
    strides: Integers | Constant  # over the kernel's shape, for the modes that need them
    MODE: Constant
    ROUND: Constant  # a dtype that the value passes through
    COMPUTE: Constant  # the dtype that the function receives


@triton.jit
def _locate(access, coordinates):
    return coalesced(access.data, dot(coordinates, access.strides), access.MODE - DOWN if access.MODE >= DOWN else None)


@triton.jit
def _read(source, index, coordinates, mask, PADDING: tl.constexpr):
    if source.MODE == DENSE:
        value = tl.load(source.data + index, mask)
    elif source.MODE == STRIDED or source.MODE >= DOWN:
        value = tl.load(_locate(source, coordinates), mask, PADDING)
    elif source.MODE == SINGLE:
        value = tl.load(source.data)
    elif source.MODE == POSITION:
        value = dot(coordinates, source.strides)
    else:
        value = source.data
    return tl.broadcast_to(convert(convert(value, source.ROUND), source.COMPUTE), index.shape)


@triton.jit
def _write(target, value, index, coordinates, mask):
    value = convert(convert(value, target.ROUND), target.data.dtype.element_ty)
    if target.MODE == DENSE:
        tl.store(target.data + index, value, mask)
    else:
        tl.store(_locate(target, coordinates), value, mask)


@triton.jit
def _apply(outs, ins, index, at, mask, FN: tl.constexpr, PADDING: tl.constexpr = None):
    # In one expression: an assignment or a return would make run-time values of the constants.
    results = FN(*[each.data if each.MODE == CONSTANT else _read(each, index, at, mask, PADDING) for each in ins])
    if len(outs) == 1:
        _write(outs[0], results, index, at, mask)
    else:
        for i in tl.static_range(len(outs)):
            _write(outs[i], results[i], index, at, mask)


@triton.jit
def flat(
    outs, ins, shape, divisors, n, FN: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr, INDEX: tl.constexpr
):
    """Each program takes BLOCK consecutive elements in the order of the output's memory.

    The planner passes either `shape`, if strided operands may be read in vectors, or else its `divisors`.
    """
    start = tl.program_id(0).to(INDEX) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if divisors is None:
        coordinates = unravel(index, shape)
    else:
        coordinates = unravel_by(index, divisors)
    if RAGGED:  # a mask that can end inside a vector would cost every block its wide accesses
        if start + BLOCK <= n:
            _apply(outs, ins, index, coordinates, None, FN)
        else:
            _apply(outs, ins, index, coordinates, index < n, FN)
    else:
        _apply(outs, ins, index, coordinates, index < n, FN)


@triton.jit
def _along_side(index, divisors):
    """The coordinates of a side that spans several dims, and then the index along it."""
    if len(divisors) > 0:
        return unravel_by(index, divisors) + (index,)
    else:
        return (index,)


@triton.jit
def tiled(
    outs,
    ins,
    batch,
    row_divisors,
    col_divisors,
    rows,
    cols,
    FN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """For an input that is contiguous along `rows` when the output is along `cols`. Triton transposes the tile."""
    tile = unravel(tl.program_id(0).to(INDEX), batch + (tl.cdiv(rows, ROWS), tl.cdiv(cols, COLS)))
    row = tile[len(batch)] * ROWS + tl.arange(0, ROWS)[:, None]
    col = tile[len(batch) + 1] * COLS + tl.arange(0, COLS)[None, :]
    coordinates = ()
    for dim in tl.static_range(len(batch)):
        coordinates = coordinates + (tile[dim],)
    coordinates = coordinates + _along_side(row, row_divisors) + _along_side(col, col_divisors)
    # Much of a tile may be padding, and zeros there would send a division down its slow path.
    _apply(outs, ins, row + col, coordinates, (row < rows) & (col < cols), FN, 1)
