"""relu(a @ b + bias), with the bias and the ReLU in the epilogue of the architecture's matmul kernel."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.binding import autocast, differentiable
from flag_gems.fused.matmul import reference
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import Unsupported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Number, TensorSpec


@op(
    "flag_gems::matmul_bias_relu(Tensor a, Tensor b, Tensor bias) -> Tensor",
    reference=reference.matmul_bias_relu,
    name="matmul_bias_activation",
    dtypes=FLOATS,
    opinfos=[],
)
def plan(p: PlanBuilder, a: TensorSpec, b: TensorSpec, bias: TensorSpec) -> TensorSpec:
    one = Number(-1, torch.int64, 1, [])  # no operand of the call, so its guards are dropped
    *specialised, generic = get_backend_state().planners("_addmm_activation")
    for planner in specialised:
        with contextlib.suppress(Unsupported):
            return planner(p, bias, a, b, one, one, False)
    return generic(p, bias, a, b, one, one, False)


def _save(ctx: Any, result: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> None:
    ctx.save_for_backward(result, a, b)
    ctx.bias_shape = bias.shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (result, a, b), needed = ctx.saved_tensors, ctx.needs_input_grad
    grad = torch.ops.aten.threshold_backward(grad, result, 0)
    return (
        grad @ b.t() if needed[0] else None,
        a.t() @ grad if needed[1] else None,
        grad.sum_to_size(ctx.bias_shape) if needed[2] else None,
    )


_op = differentiable("matmul_bias_relu", lambda a, b, bias: a.new_empty((a.shape[0], b.shape[1])), _save, _backward)


def matmul_bias_activation(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`relu(input @ weight + bias)`, for an (M, K) input, a (K, N) weight, and a bias that broadcasts to (M, N)."""
    return _op(*autocast(input, weight, bias))
