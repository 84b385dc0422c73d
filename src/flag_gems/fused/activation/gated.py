"""Gated activations (Shazeer, "GLU Variants Improve Transformer", 2020): `activation(gate) * up`.

The operands are two tensors, or the halves of one. The elementwise engine makes the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.layout import broadcast_shape
from flag_gems.fused.activation import reference
from flag_gems.fused.activation.clamps import is_unclamped
from flag_gems.fused.binding import backward_op, differentiable, forward_only
from flag_gems.fused.rows import writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
_SILU, _GELU, _GELU_TANH = map(tl.constexpr, range(3))

Spec = TensorSpec
_OPERANDS = "Tensor gate, Tensor up, str activation, float? limit"
_DECLARATION: dict[str, Any] = dict(name="gated_activation", dtypes=FLOATS, opinfos=[])


@triton.jit
def _sigmoid_of_minus(x, FAST: tl.constexpr):
    if FAST:
        return libdevice.fast_dividef(tl.cast(1.0, tl.float32), 1.0 + maths.fast_exp(x))
    else:
        return 1.0 / (1.0 + tl.exp(x))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, FAST: tl.constexpr = False):
    """The activation and its derivative. The compiler drops whichever is not used. `FAST` needs float32."""
    if ACTIVATION == _SILU:
        cdf = _sigmoid_of_minus(-x, FAST)
        return x * cdf, cdf * (1.0 + x * (1.0 - cdf))
    elif ACTIVATION == _GELU:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        return x * cdf, cdf + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif ACTIVATION == _GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        cdf = _sigmoid_of_minus(x * (-1.5957691216057308 - 0.07135481627260025 * x * x), FAST)
        return x * cdf, cdf * (1.0 + x * (1.0 - cdf) * (1.5957691216057308 + 0.21406444881780073 * x * x))
    else:
        return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0).to(x.dtype)


@triton.jit
def _clamp(gate, up, limit):
    return maths.minimum(gate, limit), maths.maximum(maths.minimum(up, limit), -limit)


@triton.jit
def _product(gate, up, limit, ACTIVATION: tl.constexpr, CLAMPS: tl.constexpr):
    if CLAMPS:
        gate, up = _clamp(gate, up, limit)
    return activate(gate, ACTIVATION)[0] * up


@triton.jit
def _gradients(grad, gate, up, limit, ACTIVATION: tl.constexpr, CLAMPS: tl.constexpr):
    """The gradients of `gate` and `up`, and the forward's result for a caller that did not save it."""
    if CLAMPS:
        gate_grad = tl.where(is_unclamped(gate, limit), grad, 0.0)
        up_grad = tl.where(is_unclamped(tl.abs(up), limit), grad, 0.0)
        gate, up = _clamp(gate, up, limit)
    else:
        gate_grad, up_grad = grad, grad
    value, slope = activate(gate, ACTIVATION)
    return gate_grad * up * slope, up_grad * value, value * up


def activation_code(activation: str) -> Constant:
    valid(activation in ACTIVATIONS, f"the activation must be one of {', '.join(ACTIVATIONS)}")
    return constant(ACTIVATIONS.index(activation))


def _map(p: PlanBuilder, outs: Sequence[Spec], ins: Sequence[Spec], activation: str, limit: Number | None) -> None:
    valid(all(each.dtype in FLOATS for each in (*outs, *ins)), "operands must be floating point")
    compute = compute_type(torch.promote_types(ins[-2].dtype, ins[-1].dtype))
    options = (False if limit is None else limit.as_float(), activation_code(activation), limit is not None)
    casts = [*[(None, compute)] * (len(ins) + 1), (None, None), (None, None)]
    fn, label = (_product, activation) if len(ins) == 2 else (_gradients, f"{activation}_backward")
    map_elements(p, fn, outs, (*ins, *options), label=f"gated_{label}", casts=casts)


def _like_product(p: PlanBuilder, gate: Spec, up: Spec) -> Spec:
    return p.empty(broadcast_shape([gate.shape, up.shape]), torch.promote_types(gate.dtype, up.dtype))


def _halves(x: Spec) -> tuple[Spec, Spec]:
    valid(x.ndim and x.shape[-1] % 2 == 0, "the last dim must be even")
    half = x.shape[-1] // 2
    return x.narrow(x.ndim - 1, 0, half), x.narrow(x.ndim - 1, half, half)


@op(f"flag_gems::gated({_OPERANDS}) -> Tensor", reference=reference.gated, **_DECLARATION)
def plan_gated(p: PlanBuilder, gate: Spec, up: Spec, activation: str, limit: Number | None) -> Spec:
    out = _like_product(p, gate, up)
    _map(p, [out], [gate, up], activation, limit)
    return out


@op(f"flag_gems::gated_into({_OPERANDS}, Tensor(a!) result) -> ()", reference=reference.gated_into, **_DECLARATION)
def plan_into(p: PlanBuilder, gate: Spec, up: Spec, activation: str, limit: Number | None, result: Spec) -> None:
    valid(result.shape == broadcast_shape([gate.shape, up.shape]), "the output has the wrong shape")
    writes(p, result)
    p.elementwise = True
    p.interleaved = () if result.is_dense() else (result, gate, up)
    _map(p, [result], [gate, up], activation, limit)


@op(
    f"flag_gems::gated_backward(Tensor grad, {_OPERANDS}, bool recompute) -> (Tensor, Tensor, Tensor)",
    reference=reference.gated_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad: Spec, gate: Spec, up: Spec, activation: str, limit: Number | None, recompute: bool
) -> tuple[Spec, ...]:
    outs = [_like_product(p, gate, up) for _ in range(2 + recompute)]
    _map(p, outs, [grad, gate, up], activation, limit)
    return tuple(outs) if recompute else (*outs, p.empty((0,), outs[0].dtype))


@op("flag_gems::packed_gated(Tensor x, str activation) -> Tensor", reference=reference.packed_gated, **_DECLARATION)
def plan_packed(p: PlanBuilder, x: Spec, activation: str) -> Spec:
    return plan_gated(p, *_halves(x), activation, None)


@op(
    "flag_gems::packed_gated_backward(Tensor grad, Tensor x, str activation) -> Tensor",
    reference=reference.packed_gated_backward,
    **_DECLARATION,
)
def plan_packed_backward(p: PlanBuilder, grad: Spec, x: Spec, activation: str) -> Spec:
    out = p.empty(x.shape, x.dtype)
    _map(p, _halves(out), [grad, *_halves(x)], activation, None)
    return out


@op(
    "flag_gems::packed_gated_recompute(Tensor grad, Tensor x, str activation) -> (Tensor, Tensor)",
    reference=reference.packed_gated_recompute,
    **_DECLARATION,
)
def plan_packed_recompute(p: PlanBuilder, grad: Spec, x: Spec, activation: str) -> tuple[Spec, Spec]:
    """The input's gradient, and the forward's result for a caller that did not save it."""
    out, product = p.empty(x.shape, x.dtype), _like_product(p, *_halves(x))
    _map(p, [*_halves(out), product], [grad, *_halves(x)], activation, None)
    return out, product


def _fake_product(gate: Tensor, up: Tensor, *options: Any) -> Tensor:
    shape = torch.broadcast_shapes(gate.shape, up.shape)
    return gate.new_empty(shape, dtype=torch.promote_types(gate.dtype, up.dtype))


def _fake_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str, limit: Any, recompute: bool) -> Any:
    product = _fake_product(gate, up)
    return torch.empty_like(product), torch.empty_like(product), product if recompute else product.new_empty(0)


def _fake_packed(x: Tensor, activation: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _save(ctx: Any, result: Tensor, gate: Tensor, up: Tensor, *options: Any) -> None:
    ctx.save_for_backward(gate, up)
    ctx.options = options


def _backward(ctx: Any, grad: Tensor) -> Any:
    return *gated_backward(grad, *ctx.saved_tensors, *ctx.options, False)[:2], None, None


def _save_packed(ctx: Any, result: Tensor, x: Tensor, activation: str) -> None:
    ctx.save_for_backward(x)
    ctx.activation = activation


def _packed_backward(ctx: Any, grad: Tensor) -> Any:
    return packed_gated_backward(grad, *ctx.saved_tensors, ctx.activation), None


gated = differentiable("gated", _fake_product, _save, _backward)
gated_backward = backward_op("gated_backward", _fake_backward)
packed_gated = differentiable("packed_gated", _fake_packed, _save_packed, _packed_backward)
packed_gated_backward = backward_op("packed_gated_backward", lambda grad, x, activation: x.new_empty(x.shape))
packed_gated_recompute = backward_op(
    "packed_gated_recompute", lambda grad, x, activation: (x.new_empty(x.shape), _fake_packed(x, activation))
)
_gated_into = forward_only("gated_into")


def silu_and_mul(A: Tensor, B: Tensor) -> Tensor:
    """`silu(A) * B`."""
    return gated(A, B, "silu", None)


def silu_and_mul_out(A: Tensor, B: Tensor, out: Tensor) -> Tensor:
    """`silu(A) * B` in `out`, which may be either of them."""
    _gated_into(A, B, "silu", None, out)
    return out


def silu_and_mul_with_clamp(x: Tensor, y: Tensor, limit: float) -> Tensor:
    """`silu(x.clamp(max=limit)) * y.clamp(-limit, limit)`."""
    return gated(x, y, "silu", limit)


def silu_and_mul_with_clamp_out(x: Tensor, y: Tensor, out: Tensor, limit: float) -> Tensor:
    """`silu_and_mul_with_clamp` in `out`."""
    _gated_into(x, y, "silu", limit, out)
    return out


def gelu_and_mul(x: Tensor, y: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(x, approximate=approximate) * y`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return gated(x, y, "gelu" if approximate == "none" else "gelu_tanh", None)


def _refuse(quantizer: Any) -> None:
    if quantizer is not None:
        raise NotImplementedError("flag_gems takes no quantizer here: quantise the result instead")


def _packed(activation: str) -> tuple[Any, Any]:
    def forward(input_tensor: Tensor, quantizer: Any = None) -> Tensor:
        """The activation of the first half of the last dim, times the second half."""
        _refuse(quantizer)
        return packed_gated(input_tensor, activation)

    def backward(grad_output: Tensor, input_tensor: Tensor, quantizer: Any = None) -> Tensor:
        """The gradient of the input, for a backward pass that is written by hand."""
        _refuse(quantizer)
        return torch.ops.flag_gems.packed_gated_backward.default(grad_output, input_tensor, activation)

    return forward, backward


swiglu, dswiglu = _packed("silu")
geglu, dgeglu = _packed("gelu_tanh")
reglu, dreglu = _packed("relu")
