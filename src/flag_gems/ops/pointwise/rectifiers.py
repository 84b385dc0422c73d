"""Piecewise activation functions and their gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.pointwise import (
    pointwise,
    pointwise_output,
    pointwise_planner,
    rule,
    same_dtypes,
)
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES, NUMERIC, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec


@pointwise(dtypes=NUMERIC, casts=False, opinfos=["nn.functional.relu"])
@triton.jit
def relu(x):
    return maths.maximum(x, tl.zeros_like(x))


def _numbers_fit(common: torch.dtype, *inputs: Any) -> None:
    valid(all(each.fits(common) for each in inputs if isinstance(each, Number)), "a number overflows")


@pointwise(dtypes=NUMERIC, parameters=["limit", "value"], check=_numbers_fit, opinfos=["nn.functional.threshold"])
@triton.jit
def threshold(x, limit, value, DTYPE: tl.constexpr):
    return tl.where(x <= maths.round_to(limit, DTYPE), value, x)


@rule(dtypes=NUMERIC, parameters=["limit"], check=_numbers_fit)
@triton.jit
def _threshold_backward(x, grad, limit, DTYPE: tl.constexpr):
    return tl.where(x <= maths.round_to(limit, DTYPE), 0, grad)


@pointwise_planner(_threshold_backward, opinfos=["nn.functional.threshold", "nn.functional.relu"])
def threshold_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, limit: Number) -> TensorSpec:
    return _threshold_backward(p, x, grad, limit)  # the result is laid out like `x`, not like `grad`


@pointwise(dtypes=FLOATS, parameters=["slope"], casts=False, opinfos=["nn.functional.leaky_relu"])
@triton.jit
def leaky_relu(x, slope):
    return tl.where(x > 0, x, x * slope)


@rule(dtypes=FLOATS, parameters=["slope"])
@triton.jit
def _leaky_relu_backward(x, grad, slope):
    return tl.where(x > 0, grad, grad * slope)


@pointwise_planner(_leaky_relu_backward, opinfos=["nn.functional.leaky_relu"])
def leaky_relu_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, slope: Number, is_result: bool) -> TensorSpec:
    valid(not is_result or slope.within(0, math.inf), "the result does not tell the input's sign")
    return _leaky_relu_backward(p, x, grad, slope)


@pointwise("_prelu_kernel", dtypes=FLOATS, check=same_dtypes, opinfos=["nn.functional.prelu"])
@triton.jit
def prelu(x, weight):
    return tl.where(x > 0, x, x * weight)


@triton.jit
def _prelu_backward(x, weight, grad):
    return tl.where(x > 0, grad, grad * weight), tl.where(x > 0, 0, x * grad)


@op("_prelu_kernel_backward", name="_prelu_kernel_backward", dtypes=FLOATS, opinfos=["nn.functional.prelu"])
def prelu_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, weight: TensorSpec) -> list[TensorSpec]:
    inputs = (x, weight, grad)
    same_dtypes(x.dtype, *inputs)
    outs = [pointwise_output(p, inputs, x.dtype) for _ in range(2)]
    map_elements(p, _prelu_backward, outs, inputs, label="prelu_backward", casts=[(None, compute_type(x.dtype))] * 3)
    return outs


def _check_limits(common: torch.dtype, x: TensorSpec, low: Number, high: Number) -> None:
    _numbers_fit(common, low, high)
    if common is torch.uint8:
        valid(low.within(0, math.inf) and high.within(0, math.inf), "a negative limit for an unsigned type")


@pointwise(
    dtypes=NUMERIC, parameters=["low", "high"], casts=False, check=_check_limits, opinfos=["nn.functional.hardtanh"]
)
@triton.jit
def hardtanh(x, low, high):
    return maths.minimum(maths.maximum(x, low), high)


@pointwise(dtypes=FLOATS, parameters=["low", "high"], opinfos=["nn.functional.hardtanh"])
@triton.jit
def hardtanh_backward(grad, x, low, high):
    return tl.where((x <= low) | (x >= high), 0, grad)


@triton.jit
def _ramp(x):
    """From 0 at -3 to 6 at 3."""
    return maths.minimum(maths.maximum(x + 3, tl.zeros_like(x)), tl.full(x.shape, 6, x.dtype))


@pointwise(dtypes=FLOATS, casts=False, opinfos=["nn.functional.hardsigmoid"])
@triton.jit
def hardsigmoid(x):
    return _ramp(x) * (1 / 6)


@pointwise(dtypes=FLOATS, opinfos=["nn.functional.hardsigmoid"])
@triton.jit
def hardsigmoid_backward(grad, x):
    return tl.where((x > -3) & (x < 3), grad * (1 / 6), 0)


@pointwise(dtypes=FLOATS, casts=False, opinfos=["nn.functional.hardswish"])
@triton.jit
def hardswish(x):
    return x * _ramp(x) * (1 / 6)


@pointwise(dtypes=FLOATS, opinfos=["nn.functional.hardswish"])
@triton.jit
def hardswish_backward(grad, x):
    return tl.where(x <= -3, 0, tl.where(x < 3, grad * ((x + 1.5) * (1 / 3)), grad))


@pointwise(dtypes=FLOATS, parameters=["width"], casts=False, check=_numbers_fit, opinfos=["nn.functional.hardshrink"])
@triton.jit
def hardshrink(x, width, DTYPE: tl.constexpr):
    return tl.where(tl.abs(x) <= maths.round_to(width, DTYPE), 0, x)


def _check_width(common: torch.dtype, x: TensorSpec, width: Number) -> None:
    valid(width.within(0, torch.finfo(common).max), "the width is out of range")


@pointwise(dtypes=FLOATS, parameters=["width"], casts=False, check=_check_width, opinfos=["nn.functional.softshrink"])
@triton.jit
def softshrink(x, width, DTYPE: tl.constexpr):
    width = maths.round_to(width, DTYPE)
    return tl.where(tl.abs(x) <= width, 0, tl.where(x > 0, x - width, x + width))


@pointwise(
    "hardshrink_backward",
    "softshrink_backward",
    dtypes=FLOATS,
    parameters=["width"],
    check=_numbers_fit,
    opinfos=["nn.functional.hardshrink", "nn.functional.softshrink"],
)
@triton.jit
def shrink_backward(grad, x, width, DTYPE: tl.constexpr):
    return tl.where(tl.abs(x) <= maths.round_to(width, DTYPE), 0, grad)


@pointwise(
    "_add_relu",
    dtypes=[each for each in NUMERIC if each not in (*HALVES, torch.uint8)],
    parameters=["alpha"],
    casts=False,
    check=same_dtypes,
)
@triton.jit
def add_relu(x, y, alpha):
    total = maths.maximum(x + alpha * y, tl.zeros_like(x))
    if x.dtype.is_floating():  # stock caps it at the largest finite value
        largest = tl.full(x.shape, 1.7976931348623157e308 if x.dtype == tl.float64 else 3.4028234663852886e38, x.dtype)
        total = maths.minimum(total, largest)
    return total
