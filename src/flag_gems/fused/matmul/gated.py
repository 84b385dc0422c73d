"""A gated MLP's activation in the epilogues of the matmuls beside it, forward and backward.

    gate = x @ gate_weight.T,  up = x @ up_weight.T,  product = activation(gate) * up
    d_product = grad @ down_weight,  d_gate = d_product * up * activation'(gate),  d_up = d_product * activation(gate)

The backward pass needs the product as well, for the down weight's gradient. So the forward pass writes only the gate
and the product, and `up` is recovered as `product / activation(gate)`. That costs one more rounding of `up`, in a dtype
with float32's range. So that the quotient exists, a gate is kept at least 2^-60 away from zero. Where the activation
vanishes for a very negative gate, its derivative does too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from flag_gems.fused.activation.gated import activate, activation_code
from flag_gems.fused.binding import forward_only
from flag_gems.fused.matmul import reference
from flag_gems.fused.matmul.fused_gemm import (
    DTYPES,
    PORTABLE,
    FusedGemm,
    Launcher,
    Matrix,
    matrix,
    result_shape,
    store_block,
)
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.variants import Constant

Spec = TensorSpec
_DECLARATION: dict[str, Any] = dict(name="gated_linear", dtypes=DTYPES, checks_own_dtypes=True, opinfos=[])
_LEAST_GATE, _LEAST_VALUE = tl.constexpr(reference.LEAST_GATE), tl.constexpr(reference.LEAST_VALUE)


class Results(NamedTuple):
    first: Matrix
    second: Matrix
    ACTIVATION: Constant


@triton.jit
def _forward(results, inputs, out, block):
    gate, up = results[0].to(tl.float32), results[1].to(tl.float32)
    gate = tl.where(tl.abs(gate) < _LEAST_GATE, tl.where(gate > 0, _LEAST_GATE, -_LEAST_GATE), gate)
    store_block(out.first, block, gate)
    store_block(out.second, block, activate(gate, out.ACTIVATION, True)[0] * up)


@triton.jit
def _backward(results, inputs, out, block):
    grad, gate, product = results[0].to(tl.float32), inputs[0].to(tl.float32), inputs[1].to(tl.float32)
    value, slope = activate(gate, out.ACTIVATION, True)
    up = tl.where(tl.abs(value) < _LEAST_VALUE, 0.0, libdevice.fast_dividef(product, value))
    store_block(out.first, block, grad * up * slope)
    store_block(out.second, block, grad * value)


@op(
    "flag_gems::gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, str activation) -> (Tensor, Tensor)",
    reference=reference.gated_linear,
    **_DECLARATION,
)
def plan_forward(
    p: PlanBuilder, x: Spec, gate_weight: Spec, up_weight: Spec, activation: str, *, launcher: Launcher = PORTABLE
) -> tuple[Spec, Spec]:
    """The gate and the product."""
    valid(gate_weight.ndim == up_weight.ndim == 2, "the weights must be matrices")
    bs = gate_weight.transpose(0, 1), up_weight.transpose(0, 1)
    gate, product = (p.empty(result_shape(x, *bs), x.dtype) for _ in range(2))
    out = Results(matrix(gate), matrix(product), activation_code(activation))
    launcher.launch(p, FusedGemm(f"gated_{activation}", x, bs, _forward, out))
    return gate, product


@op(
    "flag_gems::gated_linear_backward(Tensor grad, Tensor down_weight, Tensor gate, Tensor product, str activation)"
    " -> Tensor",
    reference=reference.gated_linear_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad: Spec, down_weight: Spec, gate: Spec, product: Spec, activation: str,
    *, launcher: Launcher = PORTABLE,
) -> Spec:  # fmt: skip
    """The gradients of gate and of up, side by side."""
    m, n = result_shape(grad, down_weight)
    valid(gate.shape == product.shape == (m, n), "the gate and the product do not fit the matmul")
    valid(gate.dtype is product.dtype is grad.dtype, "the operands' dtypes differ")
    both = p.empty((m, 2 * n), grad.dtype)
    out = Results(matrix(both.narrow(1, 0, n)), matrix(both.narrow(1, n, n)), activation_code(activation))
    inputs = matrix(gate), matrix(product)
    launcher.launch(p, FusedGemm(f"gated_{activation}_backward", grad, (down_weight,), _backward, out, inputs))
    return both


def _fake_forward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple([x.new_empty((x.shape[0], weight.shape[0])) for _ in range(2)])


gated_linear = forward_only("gated_linear", _fake_forward)
gated_linear_backward = forward_only(
    "gated_linear_backward", lambda grad, weight, *rest: grad.new_empty((grad.shape[0], 2 * weight.shape[1]))
)
