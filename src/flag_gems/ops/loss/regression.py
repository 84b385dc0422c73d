"""Losses on the difference between an input and its target: squared, Huber's and smooth L1."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.layout import broadcast_shape, elementwise_strides, like_strides
from flag_gems.engines.promotion import result_type
from flag_gems.ops.loss.modes import elementwise_loss, gradient_scale
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, REAL, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec


@triton.jit
def _squared(x, target):
    return (x - target) * (x - target)


@triton.jit
def _squared_slope(grad, x, target, scale):
    return 2 * scale * (x - target) * grad


@triton.jit
def _huber(x, target, delta):
    gap = tl.abs(x - target)
    return tl.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


@triton.jit
def _huber_slope(grad, x, target, scale, delta):
    gap = x - target
    return scale * grad * tl.where(gap < -delta, -delta, tl.where(gap > delta, delta, gap))


@triton.jit
def _smooth(x, target, beta):
    gap = tl.abs(x - target)
    return tl.where(gap < beta, maths.divide(0.5 * gap * gap, beta), gap - 0.5 * beta)


@triton.jit
def _smooth_slope(grad, x, target, scale, beta):
    gap = x - target
    return scale * grad * tl.where(gap < -beta, -1, tl.where(gap > beta, 1, maths.divide(gap, beta)))


def _common_type(p: PlanBuilder, *tensors: TensorSpec) -> torch.dtype:
    supported(all(each.dtype in REAL for each in tensors), "an unusual dtype")
    dtype = result_type(p, tensors)
    valid(dtype in FLOATS, "an operand must have a floating-point dtype")
    return dtype


def _forward(p: PlanBuilder, fn: Any, x: TensorSpec, target: TensorSpec, reduction: int, *knee: Number) -> TensorSpec:
    shape, dtype = broadcast_shape([x.shape, target.shape]), _common_type(p, x, target)
    strides = elementwise_strides(shape, (x, target))
    valid(fn is not _huber or not (x.on_host or target.on_host), "an operand is on the CPU")
    if fn is _huber and p.destination() is None:  # its result is made in the image of the input alone
        valid(x.dtype in FLOATS, "the input must have a floating-point dtype")
        dtype, strides = x.dtype, like_strides(x) if shape == x.shape else strides
    return elementwise_loss(p, fn, (x.expand(shape), target.expand(shape)), dtype, strides, reduction, knee)


def _backward(
    p: PlanBuilder, fn: Any, grad: TensorSpec, x: TensorSpec, target: TensorSpec, reduction: int, *knee: Number
) -> TensorSpec:
    dtype = _common_type(p, grad, x, target)
    valid(x.dtype in FLOATS, "the input must have a floating-point dtype")
    valid(not any(each.on_host for each in (grad, x, target)), "an operand is on the CPU")
    valid(fn is _smooth_slope or grad.dtype is x.dtype is target.dtype, "the operands' dtypes differ")
    valid(broadcast_shape([grad.shape, x.shape, target.shape]) == x.shape, "the input is broadcast")
    p.elementwise = True
    strides = elementwise_strides(x.shape, (x, target, grad)) if p.destination() else None
    out = p.output(x.shape, x.dtype, strides, any_layout=True)
    ins = (grad, x, target, gradient_scale(x, reduction), *knee)
    label = p.schema.key.partition(".")[0]
    map_elements(p, fn, (out,), ins, label=label, casts=[(None, compute_type(dtype))] * len(ins))
    return out


def _declare(name: str, *keys: str) -> Any:
    opinfo = f"nn.functional.{name.removesuffix('_backward')}"
    return op(name, *keys, name=name, dtypes=FLOATS, opinfos=[opinfo], checks_own_dtypes=True)


@_declare("mse_loss", "mse_loss.out")
def mse_loss(p: PlanBuilder, x: TensorSpec, target: TensorSpec, reduction: int) -> TensorSpec:
    return _forward(p, _squared, x, target, reduction)


@_declare("mse_loss_backward", "mse_loss_backward.grad_input")
def mse_loss_backward(
    p: PlanBuilder, grad: TensorSpec, x: TensorSpec, target: TensorSpec, reduction: int
) -> TensorSpec:
    return _backward(p, _squared_slope, grad, x, target, reduction)


@_declare("huber_loss", "huber_loss.out")
def huber_loss(p: PlanBuilder, x: TensorSpec, target: TensorSpec, reduction: int, delta: Number) -> TensorSpec:
    valid(delta.within(math.ulp(0), math.inf), "delta is not positive")
    return _forward(p, _huber, x, target, reduction, delta)


@_declare("huber_loss_backward", "huber_loss_backward.out")
def huber_loss_backward(
    p: PlanBuilder, grad: TensorSpec, x: TensorSpec, target: TensorSpec, reduction: int, delta: Number
) -> TensorSpec:
    valid(delta.within(math.ulp(0), math.inf), "delta is not positive")
    return _backward(p, _huber_slope, grad, x, target, reduction, delta)


@_declare("smooth_l1_loss", "smooth_l1_loss.out")
def smooth_l1_loss(p: PlanBuilder, x: TensorSpec, target: TensorSpec, reduction: int, beta: Number) -> TensorSpec:
    valid(beta.within(0, math.inf), "beta is negative")
    return _forward(p, _smooth, x, target, reduction, beta)


@_declare("smooth_l1_loss_backward", "smooth_l1_loss_backward.grad_input")
def smooth_l1_loss_backward(
    p: PlanBuilder, grad: TensorSpec, x: TensorSpec, target: TensorSpec, reduction: int, beta: Number
) -> TensorSpec:
    valid(beta.within(0, math.inf), "beta is negative")
    return _backward(p, _smooth_slope, grad, x, target, reduction, beta)
