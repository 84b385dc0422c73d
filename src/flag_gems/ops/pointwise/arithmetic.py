"""Sums, products and signs."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.pointwise import (
    float_function,
    pointwise,
    pointwise_planner,
)
from flag_gems.engines.promotion import Operand
from flag_gems.ops.pointwise.complex_product import complex_product
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, NUMERIC, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec


def check_alpha(common: torch.dtype, x: Operand, y: Operand, alpha: Number) -> None:
    valid(alpha.dtype is not torch.bool or common is torch.bool, "a bool alpha needs bool operands")
    valid(common.is_floating_point or not alpha.is_float, "a float alpha needs floating operands")


@pointwise(parameters=["alpha"], exact_numbers=True, check=check_alpha)
@triton.jit
def add(x, y, alpha):
    if x.dtype == tl.int1:
        return x | (y & alpha)
    else:
        return x + y * alpha


def _check_sub(common: torch.dtype, x: Operand, y: Operand, alpha: Number) -> None:
    valid(torch.bool not in (x.dtype, y.dtype), "bools cannot be subtracted")
    check_alpha(common, x, y, alpha)


@pointwise(dtypes=NUMERIC, parameters=["alpha"], exact_numbers=True, check=_check_sub)
@triton.jit
def sub(x, y, alpha):
    return x - y * alpha


@pointwise_planner(sub, opinfos=["rsub", "__rsub__"])
def rsub(p: PlanBuilder, x: Operand, y: Operand, alpha: Number) -> TensorSpec:
    return sub(p, y, x, alpha)


@pointwise(exact_numbers=True, on_complex=complex_product, declines="complex32, and Python's complex numbers")
@triton.jit
def mul(x, y):
    return x * y


@pointwise(dtypes=NUMERIC, parameters=["value"], exact_numbers=True)
@triton.jit
def addcmul(x, a, b, value):
    return x + value * (a * b)


def _check_addcdiv(common: torch.dtype, x: Operand, a: Operand, b: Operand, value: Number) -> None:
    valid(a.dtype.is_floating_point or b.dtype.is_floating_point, "integer division")


@pointwise(dtypes=FLOATS, parameters=["value"], check=_check_addcdiv)
@triton.jit
def addcdiv(x, a, b, value):
    return x + value * maths.divide(a, b)


def _check_lerp(common: torch.dtype, start: Operand, end: Operand, weight: Operand) -> None:
    promotes = isinstance(weight, Number) or not weight.shape
    valid(start.dtype is end.dtype is common and (promotes or weight.dtype is common), "the dtypes differ")
    valid(not isinstance(weight, Number) or weight.fits(compute_type(common)), "the weight overflows")


@pointwise(dtypes=FLOATS, exact_numbers=True, casts=False, check=_check_lerp)
@triton.jit
def lerp(start, end, weight):
    """From the nearer end, so that both ends are exact."""
    span = end - start
    return tl.where(tl.abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


@pointwise(dtypes=NUMERIC, casts=False)
@triton.jit
def neg(x):
    return maths.negate(x)


@pointwise(casts=False)
@triton.jit
def abs_(x):
    if x.dtype == tl.int1:
        return x
    else:
        return tl.abs(x)


@pointwise("sign", "sgn", opinfos=["sign", "sgn"], casts=False)
@triton.jit
def sign(x):
    if x.dtype == tl.int1:
        return x
    else:
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@float_function()
@triton.jit
def copysign(x, y):
    return maths.copysign(x, y)
