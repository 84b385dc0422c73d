"""Ops that choose among their operands."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.layout import broadcast_shape
from flag_gems.engines.pointwise import (
    Pointwise,
    pointwise,
    pointwise_planner,
    rule,
    same_dtypes,
)
from flag_gems.engines.promotion import Operand, promote_types, result_type
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, NUMERIC, REAL, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec, contiguous_strides


def _check_mask(common: torch.dtype, mask: Operand, *others: Operand) -> None:
    valid(mask.dtype is torch.bool, "the mask is not bool")


@pointwise(masks=["condition"], casts=False, check=_check_mask, declines="a uint8 condition, which is deprecated")
@triton.jit
def where(condition, x, y):
    return tl.where(condition, x, y)


@rule(parameters=["value"], masks=["mask"], casts=False, check=_check_mask)
@triton.jit
def _masked_fill(mask, x, value):
    return tl.where(mask, value, x)


@pointwise_planner(_masked_fill, declines="a value on the device that may overflow the dtype")
def masked_fill(p: PlanBuilder, x: TensorSpec, mask: TensorSpec, value: Operand) -> TensorSpec:
    valid(not x.on_host and not mask.on_host, "an operand is on the CPU")
    if isinstance(value, TensorSpec):
        valid(not value.shape, "value must be a 0-d tensor")
    if isinstance(value, Number) or value.on_host:
        valid(p.number(value).fits(x.dtype), "the value overflows")
    else:
        supported(promote_types(value.dtype, x.dtype) is x.dtype, "the value may overflow")
    return _masked_fill(p, mask, x, value, strides=contiguous_strides(broadcast_shape([x.shape, mask.shape])))


@triton.jit
def larger(x, y):
    if x.dtype == tl.int1:
        return x | y
    else:
        return maths.maximum(x, y)


@triton.jit
def smaller(x, y):
    if x.dtype == tl.int1:
        return x & y
    else:
        return maths.minimum(x, y)


maximum = pointwise("maximum")(larger)
minimum = pointwise("minimum")(smaller)


@pointwise()
@triton.jit
def fmax(x, y):
    return tl.where((x > y) | (y != y), x, y)


@pointwise()
@triton.jit
def fmin(x, y):
    return tl.where((x < y) | (y != y), x, y)


@rule(dtypes=NUMERIC)
@triton.jit
def _clamp(x, low, high):
    return maths.minimum(maths.maximum(x, low), high)


# With numbers for bounds, stock takes neither bool nor an output of another dtype.
_BY_TENSORS = {"both": _clamp, "low": maximum, "high": minimum}
_BY_NUMBERS = {side: Pointwise(each.fn, dtypes=NUMERIC, casts=False) for side, each in _BY_TENSORS.items()}


@pointwise_planner(_clamp)
def clamp(p: PlanBuilder, x: TensorSpec, low: Operand | None, high: Operand | None) -> TensorSpec:
    bounds = [each for each in (low, high) if each is not None]
    valid(bool(bounds), "no bound")
    side = "high" if low is None else "low" if high is None else "both"
    numbers = [each for each in bounds if isinstance(each, Number)]
    if not numbers:
        return _BY_TENSORS[side](p, x, *bounds)
    common = result_type(p, [x, *bounds])
    limits = compute_type(common) if p.stock.widens_halves else common
    valid(common in REAL and all(each.fits(limits) for each in numbers), "a bound overflows")
    return _BY_NUMBERS[side](p, x, *bounds)


@pointwise_planner(_clamp)
def clamp_min(p: PlanBuilder, x: TensorSpec, low: Operand) -> TensorSpec:
    return clamp(p, x, low, None)


@pointwise_planner(_clamp)
def clamp_max(p: PlanBuilder, x: TensorSpec, high: Operand) -> TensorSpec:
    return clamp(p, x, None, high)


@pointwise(casts=False, check=same_dtypes)
@triton.jit
def heaviside(x, at_zero):
    return tl.where(x == 0, at_zero, (x > 0).to(x.dtype))


@rule(parameters=["nan", "high", "low"], casts=False)
@triton.jit
def _nan_to_num(x, nan, high, low):
    if x.dtype.is_floating():
        return tl.where(x != x, nan, tl.where(x == float("inf"), high, tl.where(x == float("-inf"), low, x)))
    else:
        return x


@pointwise_planner(_nan_to_num)
def nan_to_num(p: PlanBuilder, x: TensorSpec, *given: Number | None) -> TensorSpec:
    if x.dtype not in FLOATS:
        return _nan_to_num(p, x, 0, 0, 0)
    largest = torch.finfo(x.dtype).max
    values = [default if each is None else each for each, default in zip(given, (0.0, largest, -largest))]
    return _nan_to_num(p, x, *values)


@rule(dtypes=FLOATS, parameters=["scale"])
@triton.jit
def _scale_masked(x, mask, scale):
    return x * mask * scale


@pointwise_planner(_scale_masked)
def _masked_scale(p: PlanBuilder, x: TensorSpec, mask: TensorSpec, scale: Number) -> TensorSpec:
    valid(mask.dtype is torch.uint8 and mask.shape == x.shape, "the mask is not uint8 of the input's shape")
    return _scale_masked(p, x, mask, scale, strides=contiguous_strides(x.shape))
