"""The experts of an MoE layer, with gradients. With e = ids[t, j]:

    out[t] = sum_j weights[t, j] * (w2[e] @ gate(w1[e] @ x[t] + b1[e]) + b2[e])

x is (T, H), w1 (E, 2I, H) and w2 (E, H, I). Under `transposed` the last two dims of both have changed places, as have
those of their gradients. The forward pass is one plan of the steps in steps.py, and so is the backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import autocast, backward_op, differentiable, forward_only
from flag_gems.fused.moe import kernels, reference, steps
from flag_gems.fused.moe.gate import SCHEMA, Gate, gate_code, gate_of
from flag_gems.fused.moe.steps import DTYPES, dense, grouped_gemm
from flag_gems.fused.rows import writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec
_OPERANDS = f"{steps.OPERANDS}, Tensor? b1, Tensor? b2, bool transposed, {SCHEMA}"
_DECLARATION: dict[str, Any] = dict(name="moe_experts", dtypes=DTYPES, checks_own_dtypes=True, opinfos=[])


def _upright(w1: Spec, w2: Spec, transposed: bool) -> tuple[Spec, Spec]:
    valid(w1.ndim == w2.ndim == 3, "the experts' weights must be 3-d")
    return (w1.transpose(1, 2), w2.transpose(1, 2)) if transposed else (w1, w2)


@op(f"flag_gems::experts({_OPERANDS}) -> (Tensor, Tensor, Tensor, Tensor)", reference=reference.experts, **_DECLARATION)
def plan_forward(
    p: PlanBuilder, x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec, b1: Spec | None, b2: Spec | None,
    transposed: bool, *options: Any,
) -> Any:  # fmt: skip
    """The result, and what the backward needs: the first GEMM's result, `places`, and the end of each expert's rows."""
    valid(x.dtype is w1.dtype is w2.dtype, "the input and the experts' weights differ in dtype")
    gate, (w1, w2) = gate_of(options), _upright(w1, w2, transposed)
    steps.check_experts(x, w1, w2, weights, ids, gate, b1, b2)
    places, ends = steps.sort_by_expert(p, ids, w1.shape[0])
    gate_up = grouped_gemm(p, steps.permute(p, x, places), w1.transpose(1, 2), ends)
    y = grouped_gemm(p, steps.gate_rows(p, gate_up, gate, b1, places, ids), w2.transpose(1, 2), ends)
    return steps.unpermute(p, y, places, weights, b2, ids), gate_up, places, ends


def _bias_gradient(p: PlanBuilder, bias: Spec | None, grad: Spec, row_weights: Spec | None, ends: Spec) -> Spec:
    if bias is None:
        return p.empty((0,), grad.dtype)
    out, (m, n), block_n = p.empty(bias.shape, bias.dtype), grad.shape, 64
    p.launch(
        kernels.gems_moe_bias_backward, (bias.shape[0], cdiv(n, block_n)),
        out=out, grad=grad, row_weights=row_weights, ends=Opaque(dense(p, ends)), m=Opaque(m), n=n,
        BLOCK_M=64, BLOCK_N=block_n,
    )  # fmt: skip
    return out


@op(
    "flag_gems::experts_backward(Tensor grad, bool trains_weights, bool trains_biases, Tensor gate_up, Tensor places,"
    f" Tensor ends, {_OPERANDS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=reference.experts_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad: Spec, trains_weights: bool, trains_biases: bool, gate_up: Spec, places: Spec, ends: Spec,
    x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec, b1: Spec | None, b2: Spec | None, transposed: bool,
    *options: Any,
) -> Any:  # fmt: skip
    """The gradients of x, w1, w2, weights, b1 and b2. Those that are not asked for are empty."""
    gate, (w1, w2) = gate_of(options), _upright(w1, w2, transposed)
    steps.check_experts(x, w1, w2, weights, ids, gate, b1, b2)
    fits = grad.shape == x.shape and places.shape == ids.shape and gate_up.shape == (ids.numel, w1.shape[1])
    valid(fits, "the shapes differ from the forward pass's")
    grad_y = steps.permute(p, grad, places)
    hidden = grouped_gemm(p, grad_y, w2, ends)
    grad_gate_up, grad_weights = p.empty(gate_up.shape, x.dtype), p.empty(weights.shape, weights.dtype)
    row_weights = b2 and p.empty((ids.numel,), torch.float32)
    p.launch(
        kernels.gems_moe_gate_backward, ids.numel,
        grad_gate_up=grad_gate_up, grad_weights=grad_weights, row_weights=row_weights, hidden=hidden,
        gate_up=dense(p, gate_up), grad_y=grad_y, places=dense(p, places), weights=dense(p, weights),
        ids=Opaque((b1 or b2) and dense(p, ids)), bias=dense(p, b1), down_bias=dense(p, b2), n=w2.shape[2],
        width=x.shape[1], code=gate_code(gate), BLOCK=steps.BLOCK,
    )  # fmt: skip
    grad_x = steps.unpermute(p, grouped_gemm(p, grad_gate_up, w1, ends), places, None)
    grad_b1 = _bias_gradient(p, b1 if trains_biases else None, grad_gate_up, None, ends)
    grad_b2 = _bias_gradient(p, b2 if trains_biases else None, grad_y, row_weights, ends)

    def weight_gradient(of_rows: Spec, rows: Spec) -> Spec:
        left, right = (rows, of_rows) if transposed else (of_rows, rows)
        return grouped_gemm(p, left.transpose(0, 1), right, ends)

    if not trains_weights:
        return grad_x, p.empty((0,), x.dtype), p.empty((0,), x.dtype), grad_weights, grad_b1, grad_b2
    grad_w2 = weight_gradient(grad_y, hidden)
    grad_w1 = weight_gradient(grad_gate_up, steps.permute(p, x, places, out=grad_y))
    return grad_x, grad_w1, grad_w2, grad_weights, grad_b1, grad_b2


@op(
    "flag_gems::moe_sum(Tensor y, Tensor(a!) result) -> ()",
    reference=reference.moe_sum,
    name="moe_sum",
    dtypes=FLOATS,
    opinfos=[],
)
def plan_sum(p: PlanBuilder, y: Spec, result: Spec) -> None:
    valid(
        y.ndim == 3 and result.shape == (y.shape[0], y.shape[2]), "the input must be (T, k, H), and the output (T, H)"
    )
    valid(result.dtype in FLOATS, "the output must be floating point")
    writes(p, result)
    steps.sum_choices(p, result, y, y.shape[1])


def _fake(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> Any:
    _, _, transposed, *_ = rest
    order = [ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, w1.shape[:1])]
    return x.new_empty(x.shape), x.new_empty((ids.numel(), w1.shape[2 if transposed else 1])), *order


def _fake_backward(grad: Tensor, trains_weights: bool, trains_biases: bool, *rest: Any) -> Any:
    x, w1, w2, weights, _, b1, b2 = rest[3:10]
    wanted = (x, *[w if trains_weights else None for w in (w1, w2)], weights)
    wanted += (b1, b2) if trains_biases else (None, None)
    return tuple([x.new_empty(0) if each is None else each.new_empty(each.shape) for each in wanted])


def _save(ctx: Any, result: Any, *args: Any) -> None:
    ctx.mark_non_differentiable(*result[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*result[1:], *args[:7])
    ctx.options = args[7:]


def _backward(ctx: Any, grad: Tensor | None, *unused: Any) -> Any:
    needed = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(needed)
    trains = (needed[1] or needed[2], needed[5] or needed[6])
    grads = _experts_backward(grad, *trains, *ctx.saved_tensors, *ctx.options)
    grads = (*grads[:4], None, *grads[4:], *ctx.options)
    return tuple([each if needs else None for each, needs in zip(grads, needed)])


_experts = differentiable("experts", _fake, _save, _backward)
_experts_backward = backward_op("experts_backward", _fake_backward)
_sum = forward_only("moe_sum")


def run_experts(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, b1: Tensor | None, b2: Tensor | None,
    transposed: bool, gate: Gate,
) -> Tensor:  # fmt: skip
    # torch.compile cannot unpack a named tuple that it takes for a constant.
    options = (gate.activation, gate.packing, gate.limit, gate.alpha, gate.offset, gate.limits_activation)
    result = _experts(*autocast(x, w1, w2), weights, ids, b1, b2, transposed, *options)[0]
    return result if result.dtype is x.dtype else result.to(x.dtype)


def moe_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, activation: str = "silu", *,
    w1_bias: Tensor | None = None, w2_bias: Tensor | None = None, interleaved: bool = False,
    limit: float | None = None, alpha: float = 1.0, offset: float = 0.0,
) -> Tensor:  # fmt: skip
    """For each token, the weighted sum of its experts' gated MLPs. A choice outside `range(E)` adds nothing.

    The gate is `activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + offset)`. w1's rows are all
    the gates and then all the ups, or `interleaved`. Pass `w.mT` for weights that are stored as (E, in, out).
    """
    gate = Gate(activation, "interleaved" if interleaved else "gate_first", limit, alpha, offset)
    transposed = w1.ndim == w2.ndim == 3 and bool(w1.stride(1) == 1) and bool(w2.stride(1) == 1)
    w1, w2 = (w1.mT, w2.mT) if transposed else (w1, w2)
    return run_experts(hidden_states, w1, w2, topk_weights, topk_ids, w1_bias, w2_bias, transposed, gate)


def moe_sum(input: Tensor, output: Tensor) -> None:
    """Sum (T, k, H) into (T, H)."""
    _sum(input, output)
