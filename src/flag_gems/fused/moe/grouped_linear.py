"""One linear layer for each expert, on rows that are sorted by expert: out[rows of e] = x[rows of e] @ w[e].T

`ends` holds the end of each expert's rows, and its last entry must be the number of rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.binding import backward_op, differentiable
from flag_gems.fused.moe import reference
from flag_gems.fused.moe.steps import DTYPES, MOST_EXPERTS, dense, grouped_gemm
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec

Spec = TensorSpec
_OPERANDS = "Tensor x, Tensor w, Tensor ends"
_DECLARATION: dict[str, Any] = dict(name="grouped_linear", dtypes=DTYPES, checks_own_dtypes=True, opinfos=[])


def _check(x: Spec, w: Spec, ends: Spec) -> None:
    valid(x.ndim == 2 and w.ndim == 3 and x.shape[1] == w.shape[2], "x must be (rows, K), and w (E, N, K)")
    valid(x.dtype is w.dtype and ends.dtype is torch.int32 and ends.shape == w.shape[:1], "a wrong dtype or `ends`")
    supported(x.dtype in DTYPES and 0 < w.shape[0] <= MOST_EXPERTS, "dtype float64, or too many experts")


@op(f"flag_gems::grouped_linear({_OPERANDS}) -> Tensor", reference=reference.grouped_linear, **_DECLARATION)
def plan_forward(p: PlanBuilder, x: Spec, w: Spec, ends: Spec) -> Spec:
    _check(x, w, ends)
    return grouped_gemm(p, x, w.transpose(1, 2), ends)


@op(
    f"flag_gems::grouped_linear_backward(Tensor grad, bool trains_weights, {_OPERANDS}) -> (Tensor, Tensor)",
    reference=reference.grouped_linear_backward,
    **_DECLARATION,
)
def plan_backward(p: PlanBuilder, grad: Spec, trains_weights: bool, x: Spec, w: Spec, ends: Spec) -> Any:
    _check(x, w, ends)
    valid(grad.shape == (x.shape[0], w.shape[1]) and grad.dtype is x.dtype, "the gradient differs from the result")
    rows: Any = dense(p, grad)
    grad_w = grouped_gemm(p, rows.transpose(0, 1), x, ends) if trains_weights else p.empty((0,), x.dtype)
    return grouped_gemm(p, rows, w, ends), grad_w


def _fake_backward(grad: Tensor, trains_weights: bool, x: Tensor, w: Tensor, ends: Tensor) -> Any:
    return x.new_empty(x.shape), w.new_empty(w.shape if trains_weights else 0)


def _backward(ctx: Any, grad: Tensor) -> Any:
    grad_x, grad_w = _gradients(grad, ctx.needs_input_grad[1], *ctx.saved_tensors)
    return grad_x, grad_w if ctx.needs_input_grad[1] else None, None


grouped_linear = differentiable(
    "grouped_linear",
    lambda x, w, ends: x.new_empty(x.shape[0], w.shape[1]),
    lambda ctx, result, *args: ctx.save_for_backward(*args),
    _backward,
)
_gradients = backward_op("grouped_linear_backward", _fake_backward)
