"""Quotients, remainders and common divisors. As on any GPU, an integer divided by zero is arbitrary."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import (
    float_function,
    pointwise,
    pointwise_planner,
    rule,
)
from flag_gems.engines.promotion import Operand
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import INTEGERS, NUMERIC
from flag_gems.runtime.planning.operands import Number, TensorSpec


@triton.jit
def _times_reciprocal(x, y):
    return x * maths.divide(tl.full(y.shape, 1, y.dtype), y)


def _by_number(common: torch.dtype, x: Operand, y: Operand) -> Any:
    """Stock's GPU kernel multiplies by the reciprocal of a number too."""
    return _times_reciprocal if isinstance(y, Number) else None


@float_function(exact_numbers=True, shortcut=_by_number)
@triton.jit
def div(x, y):
    return maths.divide(x, y)


@float_function()
@triton.jit
def reciprocal(x, DTYPE: tl.constexpr):
    return maths.divide_for(tl.full(x.shape, 1, x.dtype), x, DTYPE)


@triton.jit
def _truncated_remainder(x, y):
    if x.dtype.is_floating():
        return libdevice.fmod(x, y)
    else:
        return x % y


@triton.jit
def _rounded_up(remainder, y):
    """Whether the truncated quotient lies above the true one."""
    return (remainder != 0) & ((remainder < 0) != (y < 0))


@pointwise(dtypes=NUMERIC)
@triton.jit
def fmod(x, y):
    return _truncated_remainder(x, y)


@pointwise(dtypes=NUMERIC)
@triton.jit
def remainder(x, y):
    rest = _truncated_remainder(x, y)
    return tl.where(_rounded_up(rest, y), rest + y, rest)


@pointwise(dtypes=NUMERIC, exact_numbers=True)
@triton.jit
def floor_divide(x, y):
    rest = _truncated_remainder(x, y)
    excess = _rounded_up(rest, y).to(x.dtype)
    if x.dtype.is_floating():  # as in Python: floor(x / y) can be one too high, and disagree with the remainder
        quotient = maths.divide(x - rest, y) - excess
        whole = tl.floor(quotient)
        whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
        return tl.where(y == 0, x / y, tl.where(quotient == 0, maths.copysign(quotient, x / y), whole))
    else:
        return x // y - excess


@triton.jit
def _truncate_by_number(x, y):
    return libdevice.trunc(_times_reciprocal(x, y))


def _float_by_number(common: torch.dtype, x: Operand, y: Operand) -> Any:
    return _truncate_by_number if common.is_floating_point and isinstance(y, Number) else None


@rule(dtypes=NUMERIC, exact_numbers=True, shortcut=_float_by_number)
@triton.jit
def _trunc_divide(x, y, DTYPE: tl.constexpr):
    if x.dtype.is_floating():
        return libdevice.trunc(maths.round_to(maths.divide(x, y), DTYPE))
    else:
        return x // y


@pointwise_planner(div, "div")
def div_with_mode(p: PlanBuilder, x: Operand, y: Operand, mode: str | None) -> TensorSpec:
    valid(mode in (None, "trunc", "floor"), "unknown rounding mode")
    return (div if mode is None else floor_divide if mode == "floor" else _trunc_divide)(p, x, y)


@triton.jit
def _euclid(x, y):
    a, b = tl.abs(x), tl.abs(y)
    if a.dtype == tl.int64:  # whose remainder takes several times the instructions
        if tl.max(((a | b) >> 32 != 0).to(tl.int32)) == 0:
            b = _divide_in_turn(a.to(tl.uint32), b.to(tl.uint32)).to(tl.int64)
        else:
            b = _divide_in_turn(a, b)
    else:
        b = _divide_in_turn(a, b)
    return b


@triton.jit
def _divide_in_turn(a, b):
    while tl.max((a != 0).to(tl.int32)) > 0:
        done = a == 0
        rest = b % tl.where(done, 1, a).to(a.dtype)
        b = tl.where(done, b, a)
        a = rest
    return b


@pointwise(dtypes=INTEGERS)
@triton.jit
def gcd(x, y):
    return _euclid(x, y)


@pointwise(dtypes=INTEGERS)
@triton.jit
def lcm(x, y):
    if x.dtype.primitive_bitwidth < 32:  # C's promotion: the product wraps after its sign is dropped
        x, y = x.to(tl.int32), y.to(tl.int32)
    divisor = _euclid(x, y)
    return tl.abs(x // tl.where(divisor == 0, 1, divisor) * y)
