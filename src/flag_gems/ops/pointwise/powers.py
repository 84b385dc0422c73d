"""Powers, roots, exponentials and logarithms."""

from __future__ import annotations

import math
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
from flag_gems.runtime.planning.dtypes import FLOATS, NUMERIC
from flag_gems.runtime.planning.operands import Number, TensorSpec, contiguous_strides


@float_function()
@triton.jit
def exp(x):
    return libdevice.exp(x)


@float_function()
@triton.jit
def exp2(x):
    return libdevice.exp2(x)


@float_function()
@triton.jit
def expm1(x):
    return libdevice.expm1(x)


@float_function()
@triton.jit
def log(x):
    return libdevice.log(x)


@float_function()
@triton.jit
def log2(x):
    return libdevice.log2(x)


@float_function()
@triton.jit
def log10(x):
    return libdevice.log10(x)


@float_function()
@triton.jit
def log1p(x):
    return libdevice.log1p(x)


@float_function()
@triton.jit
def rsqrt(x):
    return libdevice.rsqrt(x)


@float_function()
@triton.jit
def sqrt(x):
    return maths.sqrt(x)


@pointwise(dtypes=FLOATS)
@triton.jit
def hypot(x, y):
    return libdevice.hypot(x, y)


@triton.jit
def _unless_same_infinity(x, y, value):
    return tl.where((x == y) & (tl.abs(x) == float("inf")), x, value)


@pointwise(dtypes=FLOATS)
@triton.jit
def logaddexp(x, y):
    return _unless_same_infinity(x, y, tl.maximum(x, y) + libdevice.log1p(libdevice.exp(-tl.abs(x - y))))


@pointwise(dtypes=FLOATS)
@triton.jit
def logaddexp2(x, y):
    rest = libdevice.log1p(libdevice.exp2(-tl.abs(x - y))) * 1.4426950408889634
    return _unless_same_infinity(x, y, tl.maximum(x, y) + rest)


@float_function()
@triton.jit
def xlogy(x, y):
    return tl.where((x == 0) & (y == y), 0, x * libdevice.log(y))


@float_function(opinfos=["special.xlog1py"])
@triton.jit
def special_xlog1py(x, y):
    return tl.where((x == 0) & (y == y), 0, x * libdevice.log1p(y))


@triton.jit
def _first_power(x, exponent):
    return x


@triton.jit
def _square(x, exponent):
    return x * x


@triton.jit
def _cube(x, exponent):
    return x * x * x


@triton.jit
def _root(x, exponent):
    return maths.sqrt(x)


@triton.jit
def _inverse_root(x, exponent):
    return libdevice.rsqrt(x)


@triton.jit
def _inverse(x, exponent):
    return maths.divide(tl.full(x.shape, 1, x.dtype), x)


@triton.jit
def _inverse_square(x, exponent):
    return _inverse(x * x, exponent)


_WHOLE_POWERS: dict[float, Any] = {2: _square, 1: _first_power, 3: _cube}
_POWERS = {**_WHOLE_POWERS, 0.5: _root, -0.5: _inverse_root, -1: _inverse, -2: _inverse_square}


def _simple_power(common: torch.dtype, x: Operand, exponent: Operand) -> Any:
    if isinstance(exponent, Number):
        powers = _POWERS if common.is_floating_point else _WHOLE_POWERS
        return next((fn for value, fn in powers.items() if exponent.equals(value)), None)
    return None


def _check_exponent(common: torch.dtype, x: Operand, exponent: Operand) -> None:
    if isinstance(exponent, Number):
        valid(common.is_floating_point or exponent.within(0, math.inf), "an integer to a negative power")
        valid(exponent.fits(common), "the exponent overflows")


@rule(dtypes=NUMERIC, check=_check_exponent, shortcut=_simple_power)
@triton.jit
def power(x, exponent):
    if x.dtype.is_floating():
        return libdevice.pow(x, exponent)
    else:
        vanishes = (exponent < 0) & (tl.abs(x) != 1)
        bits = tl.where(exponent < 0, exponent & 1, exponent).to(tl.int64)
        result = tl.full(x.shape, 1, x.dtype)
        longest = tl.max(bits)
        while longest > 0:
            result = tl.where((bits & 1) != 0, result * x, result)
            x = x * x
            bits = bits >> 1
            longest = longest >> 1
        return tl.where(vanishes, 0, result)


@pointwise_planner(power, opinfos=["pow", "__rpow__", "square"], declines="bool to a bool power")
def pow_(p: PlanBuilder, x: Operand, exponent: Operand) -> TensorSpec:
    if isinstance(x, Number) and isinstance(exponent, TensorSpec):
        return power(p, x, exponent, strides=contiguous_strides(exponent.shape))
    return power(p, x, exponent)
