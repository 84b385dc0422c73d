"""Smooth activation functions and their gradients."""

from __future__ import annotations

import functools
import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.layout import like_strides
from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import (
    float_function,
    pointwise,
    pointwise_output,
    pointwise_planner,
    rule,
    same_dtypes,
)
from flag_gems.engines.promotion import Promotion
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec, contiguous_strides

activation = functools.partial(pointwise, dtypes=FLOATS, casts=False)
gradient = functools.partial(pointwise, dtypes=FLOATS)


@float_function()
@triton.jit
def sigmoid(x, DTYPE: tl.constexpr):
    return maths.sigmoid_for(x, DTYPE)


@gradient(opinfos=["sigmoid"])
@triton.jit
def sigmoid_backward(grad, y):
    return grad * (1 - y) * y


@gradient(opinfos=["tanh"])
@triton.jit
def tanh_backward(grad, y):
    return grad * (1 - y * y)


@activation(opinfos=["nn.functional.silu"])
@triton.jit
def silu(x, DTYPE: tl.constexpr):
    return maths.divide_for(x, 1 + maths.exp_for(-x, DTYPE), DTYPE)


@gradient(opinfos=["nn.functional.silu"])
@triton.jit
def silu_backward(grad, x, DTYPE: tl.constexpr):
    gate = maths.sigmoid_for(x, DTYPE)
    return grad * gate * (1 + x * (1 - gate))


@triton.jit
def normal_cdf(x, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth < 32:
        # A minimax fit to log2 of the tail: as exact as 1 + erf in half the instructions, and it falls for ever.
        a = tl.abs(x)
        fit = ((-1.68105852e-06 * a + 2.52631129e-05) * a - 0.000117711341) * a - 0.00030545372
        fit = (((fit * a + 0.00728655847) * a - 0.0526508691) * a - 0.459158427) * a - 1.15111051
        tail = tl.exp2(fit * a - 1)
        return tl.where(x > 0, 1 - tail, tail)
    else:
        return 0.5 * (1 + libdevice.erf(x * 0.7071067811865476))


@triton.jit
def _tanh_cdf(x, DTYPE: tl.constexpr):
    """(1 + tanh(u)) / 2 is sigmoid(2u)."""
    return maths.sigmoid_for(x * (1.5957691216057308 + 0.07135481627260025 * (x * x)), DTYPE)


@rule(dtypes=FLOATS, casts=False)
@triton.jit
def _gelu(x, DTYPE: tl.constexpr):
    return x * normal_cdf(x, DTYPE)


@rule(dtypes=FLOATS, casts=False)
@triton.jit
def _gelu_tanh(x, DTYPE: tl.constexpr):
    return x * _tanh_cdf(x, DTYPE)


@rule(dtypes=FLOATS)
@triton.jit
def _gelu_backward(grad, x, DTYPE: tl.constexpr):
    density = maths.exp_for(-0.5 * x * x, DTYPE) * 0.3989422804014327
    return grad * (normal_cdf(x, DTYPE) + x * density)


@rule(dtypes=FLOATS)
@triton.jit
def _gelu_tanh_backward(grad, x, DTYPE: tl.constexpr):
    cdf = _tanh_cdf(x, DTYPE)
    return grad * (cdf + x * cdf * (1 - cdf) * (1.5957691216057308 + 0.21406444881780073 * (x * x)))


def _is_exact(approximate: str) -> bool:
    valid(approximate in ("none", "tanh"), "unknown approximation")
    return approximate == "none"


@pointwise_planner(_gelu, opinfos=["nn.functional.gelu"])
def gelu(p: PlanBuilder, x: TensorSpec, approximate: str) -> TensorSpec:
    return (_gelu if _is_exact(approximate) else _gelu_tanh)(p, x)


@pointwise_planner(_gelu_backward, opinfos=["nn.functional.gelu"])
def gelu_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, approximate: str) -> TensorSpec:
    return (_gelu_backward if _is_exact(approximate) else _gelu_tanh_backward)(p, grad, x)


@triton.jit
def _expm1(x, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth < 32:
        return tl.where(tl.abs(x) < 0.008, x * (1 + 0.5 * x), tl.exp(x) - 1)
    else:
        return libdevice.expm1(x)


@activation(parameters=["alpha", "scale", "input_scale"], opinfos=["nn.functional.elu", "nn.functional.selu"])
@triton.jit
def elu(x, alpha, scale, input_scale, DTYPE: tl.constexpr):
    return tl.where(x > 0, x * scale, _expm1(x * input_scale, DTYPE) * (alpha * scale))


def _check_celu(common: torch.dtype, x: TensorSpec, alpha: Number) -> None:
    valid(not alpha.equals(0), "alpha is zero")


@activation(parameters=["alpha"], check=_check_celu, opinfos=["nn.functional.celu"])
@triton.jit
def celu(x, alpha, DTYPE: tl.constexpr):
    return tl.where(x > 0, x, _expm1(x * maths.divide(tl.full(x.shape, 1, x.dtype), alpha), DTYPE) * alpha)


@rule(dtypes=FLOATS, parameters=["alpha", "scale", "input_scale"])
@triton.jit
def _elu_backward(grad, x, alpha, scale, input_scale, DTYPE: tl.constexpr):
    return grad * tl.where(x <= 0, input_scale * alpha * scale * maths.exp_for(x * input_scale, DTYPE), scale)


@rule(dtypes=FLOATS, parameters=["alpha", "scale", "input_scale"])
@triton.jit
def _elu_backward_from_result(grad, y, alpha, scale, input_scale):
    return grad * tl.where(y <= 0, input_scale * (y + alpha * scale), scale)


@pointwise_planner(_elu_backward, opinfos=["nn.functional.elu"])
def elu_backward(
    p: PlanBuilder, grad: TensorSpec, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: TensorSpec
) -> TensorSpec:
    valid(not is_result or alpha.within(0, math.inf), "the result does not tell the input's sign")
    return (_elu_backward_from_result if is_result else _elu_backward)(p, grad, x, alpha, scale, input_scale)


@activation(parameters=["beta", "threshold"], opinfos=["nn.functional.softplus"])
@triton.jit
def softplus(x, beta, threshold, DTYPE: tl.constexpr):
    soft = maths.divide_for(libdevice.log1p(maths.exp_for(x * beta, DTYPE)), beta, DTYPE)
    return tl.where(x * beta > threshold, x, soft)


@gradient(parameters=["beta", "threshold"], opinfos=["nn.functional.softplus"])
@triton.jit
def softplus_backward(grad, x, beta, threshold, DTYPE: tl.constexpr):
    z = maths.exp_for(x * beta, DTYPE)
    return tl.where(x * beta > threshold, grad, maths.divide_for(grad * z, z + 1, DTYPE))


@triton.jit
def _tanh_of_softplus(x, DTYPE: tl.constexpr):
    """With e = exp(x) it is n / (n + 2), where n = e * (e + 2); from 20 on that rounds to 1."""
    e = maths.exp_for(tl.where(x > 20, 20, x), DTYPE)
    n = e * (e + 2)
    return maths.divide_for(n, n + 2, DTYPE)


@activation(opinfos=["nn.functional.mish"])
@triton.jit
def mish(x, DTYPE: tl.constexpr):
    return x * _tanh_of_softplus(x, DTYPE)


@gradient(check=same_dtypes, opinfos=["nn.functional.mish"])
@triton.jit
def mish_backward(grad, x, DTYPE: tl.constexpr):
    gate = _tanh_of_softplus(x, DTYPE)
    return grad * (gate + x * maths.sigmoid_for(x, DTYPE) * (1 - gate * gate))


@triton.jit
def _log_sigmoid(x):
    return tl.minimum(x, 0) - libdevice.log1p(libdevice.exp(-tl.abs(x)))


@triton.jit
def _log_sigmoid_and_buffer(x):
    return _log_sigmoid(x), libdevice.exp(-tl.abs(x))


@op("log_sigmoid_forward", dtypes=FLOATS, opinfos=["nn.functional.logsigmoid"])
def log_sigmoid_forward(p: PlanBuilder, x: TensorSpec) -> list[TensorSpec]:
    """Only stock's CPU kernel fills the buffer."""
    casts = [(None, compute_type(x.dtype))]
    if p.stock.fills_log_sigmoid_buffer:
        outs = [pointwise_output(p, [x], x.dtype, False, contiguous_strides(x.shape)) for _ in range(2)]
        map_elements(p, _log_sigmoid_and_buffer, outs, [x], label="log_sigmoid", casts=casts)
        return outs
    out = pointwise_output(p, [x], x.dtype, False, like_strides(x))
    map_elements(p, _log_sigmoid, [out], [x], label="log_sigmoid", casts=casts)
    return [out, p.empty((0,), x.dtype)]


@rule(dtypes=FLOATS, casts=False, check=same_dtypes)
@triton.jit
def _log_sigmoid_backward(x, grad, DTYPE: tl.constexpr):
    small = maths.exp_for(-tl.abs(x), DTYPE)
    return grad * maths.divide_for(tl.where(x < 0, 1, small), 1 + small, DTYPE)


@pointwise_planner(_log_sigmoid_backward, opinfos=["nn.functional.logsigmoid"])
def log_sigmoid_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, buffer: TensorSpec) -> TensorSpec:
    valid(grad.shape == x.shape, "the shapes differ")
    if p.stock.fills_log_sigmoid_buffer:
        valid(buffer.shape == x.shape and buffer.dtype is x.dtype, "the buffer is not the forward's")
    return _log_sigmoid_backward(p, x, grad, strides=like_strides(grad))


@rule(promotion=Promotion.TO_FLOAT, dtypes=FLOATS, parameters=["eps"])
@triton.jit
def _logit(x, eps):
    x = tl.where(eps < 0, x, tl.where(x < eps, eps, tl.where(x > 1 - eps, 1 - eps, x)))
    return libdevice.log(maths.divide(x, 1 - x))


@pointwise_planner(_logit)
def logit(p: PlanBuilder, x: TensorSpec, eps: Number | None) -> TensorSpec:
    return _logit(p, x, -1.0 if eps is None else eps)


@rule(dtypes=FLOATS, parameters=["eps"])
@triton.jit
def _logit_backward(grad, x, eps):
    margin = tl.maximum(eps, 0)
    outside = tl.where(eps < 0, float("nan"), 0)
    return tl.where((x < margin) | (x > 1 - margin), outside, maths.divide(grad, x * (1 - x)))


@pointwise_planner(_logit_backward, opinfos=["logit"])
def logit_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, eps: Number | None) -> TensorSpec:
    return _logit_backward(p, grad, x, -1.0 if eps is None else eps)


def _halves(x: TensorSpec, dim: int) -> list[TensorSpec]:
    dim = x.wrap_dim(dim)
    valid(x.ndim > 0 and x.shape[dim] % 2 == 0, "the dim cannot be halved")
    half = x.shape[dim] // 2
    return [x.narrow(dim, 0, half), x.narrow(dim, half, half)]


@rule(dtypes=FLOATS)
@triton.jit
def _glu(value, gate, DTYPE: tl.constexpr):
    return value * maths.sigmoid_for(gate, DTYPE)


@pointwise_planner(_glu, opinfos=["nn.functional.glu"])
def glu(p: PlanBuilder, x: TensorSpec, dim: int) -> TensorSpec:
    return _glu(p, *_halves(x, dim))


@triton.jit
def _glu_backward(grad, value, gate, DTYPE: tl.constexpr):
    opening = maths.sigmoid_for(gate, DTYPE)
    return grad * opening, (1 - opening) * opening * grad * value


@op(*overloads("glu_backward"), dtypes=FLOATS, opinfos=["nn.functional.glu"])
def glu_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, dim: int) -> TensorSpec:
    value, gate = _halves(x, dim)
    valid(grad.shape == value.shape and grad.dtype is x.dtype, "the gradient does not match")
    out = p.output(x.shape, x.dtype, any_layout=True)
    casts = [*[(None, compute_type(x.dtype))] * 3, (None, None)]
    map_elements(p, _glu_backward, _halves(out, dim), [grad, value, gate, x.dtype], label="glu_backward", casts=casts)
    return out
