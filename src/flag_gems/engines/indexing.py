"""Device code that turns flat indices into offsets."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl


class Divisor(NamedTuple):
    """A size, and what turns a division by it into a multiplication (Granlund and Montgomery, 1994)."""

    size: int
    multiplier: int  # a uint32, passed as an int32
    shift: int

    @staticmethod
    def of(size: int) -> "Divisor":
        size = max(size, 1)
        shift = (size - 1).bit_length()
        multiplier = (((1 << shift) - size) << 32) // size + 1
        return Divisor(size, (multiplier ^ 2**31) - 2**31, shift)


def divisors(shape: Sequence[int]) -> tuple[Divisor, ...]:
    """A shape as `unravel_by` takes it. Pass them as `Opaque`."""
    return tuple([Divisor.of(size) for size in shape[1:]])


@triton.jit
def quotient(index, divisor):
    """Of a non-negative index."""
    if index.dtype == tl.int32:
        unsigned = index.to(tl.uint32)
        high = tl.umulhi(unsigned, divisor.multiplier.to(tl.uint32))
        return ((high + unsigned) >> divisor.shift.to(tl.uint32)).to(tl.int32)
    else:
        return index // divisor.size


@triton.jit
def unravel_by(index, divisors):
    """`unravel` in a third of the instructions. It hides from the compiler which coordinates are contiguous."""
    coordinates = ()
    for dim in tl.static_range(len(divisors) - 1, -1, -1):
        outer = quotient(index, divisors[dim])
        coordinates = (index - outer * divisors[dim].size,) + coordinates
        index = outer
    return (index,) + coordinates


@triton.jit
def unravel(index, shape):
    """The coordinates of non-negative flat indices. The size of the outermost dim is not read."""
    coordinates = ()
    for dim in tl.static_range(len(shape) - 1, 0, -1):
        if index.dtype == tl.int32:  # unsigned division takes half the instructions
            size = tl.cast(shape[dim], tl.uint32)
            remainder = (index.to(tl.uint32) % size).to(tl.int32)
            index = (index.to(tl.uint32) // size).to(tl.int32)
        else:
            remainder = index % shape[dim]
            index = index // shape[dim]
        coordinates = (remainder,) + coordinates
    return (index,) + coordinates


@triton.jit
def dot(coordinates, strides):
    total = coordinates[0] * strides[0]
    for dim in tl.static_range(1, len(strides)):
        total = total + coordinates[dim] * strides[dim]
    return total


@triton.jit
def offsets(index, shape, strides):
    """Where the elements with these flat indices lie in a tensor of `shape` and `strides`."""
    return dot(unravel(index, shape), strides)


@triton.jit
def coalesced(base, offset, AXIS: tl.constexpr):
    """`base + offset` for a 2-d tile, with a warp's lanes along AXIS. None leaves that to the compiler.

    Where it cannot prove that an axis is contiguous, it may choose the other one, and every lane then touches a sector
    of its own. The hint of contiguity need not be true, because the hint of no alignment rules out vectors.
    """
    pointers = base + offset
    if AXIS is not None:
        pointers = tl.max_contiguous(tl.multiple_of(pointers, (1, 1)), (2 - AXIS, 1 + AXIS))
    return pointers
