"""Bitwise ops and shifts."""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines.pointwise import (
    pointwise,
)
from flag_gems.runtime.planning.dtypes import INTEGERS, INTEGRALS


@pointwise(dtypes=INTEGRALS)
@triton.jit
def bitwise_and(x, y):
    return x & y


@pointwise(dtypes=INTEGRALS)
@triton.jit
def bitwise_or(x, y):
    return x | y


@pointwise(dtypes=INTEGRALS)
@triton.jit
def bitwise_xor(x, y):
    return x ^ y


@pointwise(dtypes=INTEGRALS, casts=False)
@triton.jit
def bitwise_not(x):
    if x.dtype == tl.int1:
        return x == 0
    else:
        return x ^ (tl.zeros_like(x) - 1)


@triton.jit
def _is_shift(count):
    """Other counts shift every bit out."""
    return (count >= 0) & (count < count.dtype.primitive_bitwidth)


@pointwise("bitwise_left_shift", "__lshift__", dtypes=INTEGERS)
@triton.jit
def bitwise_left_shift(x, count):
    return tl.where(_is_shift(count), x << count, 0)


@pointwise("bitwise_right_shift", "__rshift__", dtypes=INTEGERS)
@triton.jit
def bitwise_right_shift(x, count):
    return tl.where(_is_shift(count), x >> count, -(x < 0).to(x.dtype))
