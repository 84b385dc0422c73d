"""The experts of an MoE layer: out[t] = sum_j weights[t, j] * w2[e] @ gated(w1[e] @ x[t]), with e = ids[t, j].

T tokens choose k of E experts. x is (T, H), w1 (E, 2I, H) with the gate first, and w2 (E, H, I). The steps are those of
a dropless MoE: sort the (token, choice) pairs by expert, permute, two grouped GEMMs, and unpermute. `places` (T, k)
holds each pair's row in the sorted order, or -1. The steps are one plan, and none waits for the host.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous, fill
from flag_gems.engines.layout import cdiv
from flag_gems.fused.activation.gated import activation_code, plan_packed
from flag_gems.fused.binding import autocast, backward_op, differentiable, forward_only
from flag_gems.fused.moe import kernels, reference
from flag_gems.fused.moe.sort import ID_DTYPES, Order, counting_sort
from flag_gems.fused.rows import as_rows, writes
from flag_gems.ops.matmul.gemm import as_batch
from flag_gems.ops.matmul.grouped import Groups, portable_groups
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import Decline, supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec
DTYPES = (*HALVES, torch.float32)
MOST_EXPERTS = 1024
OPERANDS = "Tensor x, Tensor w1, Tensor w2, Tensor weights, Tensor ids, str activation"

_BLOCK = 1024
_DECLARATION: dict[str, Any] = dict(name="moe_experts", dtypes=DTYPES, checks_own_dtypes=True, opinfos=[])


def check_experts(x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec) -> None:
    valid(x.ndim == ids.ndim == 2 and w1.ndim == w2.ndim == 3, "an operand has the wrong number of dims")
    experts, hidden, inner = w2.shape
    valid(x.shape[1] == hidden and w1.shape == (experts, 2 * inner, hidden), "w1 must be (E, 2I, H), and w2 (E, H, I)")
    valid(weights.shape == ids.shape and ids.shape[0] == x.shape[0], "weights and ids must be (tokens, k)")
    valid(x.dtype in FLOATS and weights.dtype in FLOATS, "the input and the router's weights must be floating point")
    valid(ids.dtype in ID_DTYPES, "expert ids must be int32, int64 or uint32")
    supported(experts <= MOST_EXPERTS, "too many experts")
    supported(x.dtype in DTYPES, "dtype float64")


def sort_by_expert(p: PlanBuilder, ids: Spec, experts: int, local_ids: Spec | None = None) -> tuple[Spec, Spec]:
    places, ends = p.empty(ids.shape, torch.int32), p.empty((experts,), torch.int32)
    counting_sort(p, Order(places, ends), ids, experts, local_ids=local_ids)
    return places, ends


def _move(
    p: PlanBuilder, kernel: Any, out: Spec, source: Spec, choices: tuple[int, ...], *routing: Spec | None
) -> Spec:
    (tokens, k), n = choices, out.shape[-1]
    places, weights = (Opaque(each and contiguous(p, each)) for each in routing)
    p.launch(
        kernel, (tokens, cdiv(n, _BLOCK)),
        out=as_rows(out), x=as_rows(source), places=places, weights=weights, n=n,
        CHOICES=k, COMPUTE=compute_type(out.dtype), BLOCK=_BLOCK,
    )  # fmt: skip
    return out


def permute(p: PlanBuilder, x: Spec, places: Spec, weights: Spec | None = None) -> Spec:
    """Copies each token's row to its k places in the sorted order."""
    out = p.empty((places.numel, x.shape[1]), x.dtype)
    return _move(p, kernels.gems_moe_permute, out, x, places.shape, places, weights)


def unpermute(p: PlanBuilder, y: Spec, places: Spec, weights: Spec | None) -> Spec:
    """For each token, the weighted sum of the rows at its k places."""
    out = p.empty((places.shape[0], y.shape[1]), y.dtype)
    return _move(p, kernels.gems_moe_unpermute, out, y, places.shape, places, weights)


def grouped_gemm(p: PlanBuilder, a: Spec, b: Spec, ends: Spec) -> Spec:
    """aten's `_grouped_mm`, by the best planner that takes the layout. The result is contiguous."""
    by_depth = b.ndim == 2
    if a.numel and b.numel and b.shape[-1] * b.itemsize % 16 == 0:
        for planner in get_backend_state().planners("_grouped_mm"):
            with contextlib.suppress(Decline):
                return planner(p, a, b, ends, None, None)
    out = p.empty((*(ends.shape if by_depth else ()), a.shape[0], b.shape[-1]), a.dtype)
    if a.numel and b.numel:
        portable_groups(p, Groups(as_batch(out), as_batch(a), as_batch(b), ends, by_depth))
    else:
        fill(p, out, 0.0)
    return out


@op(f"flag_gems::experts({OPERANDS}) -> (Tensor, Tensor, Tensor, Tensor)", reference=reference.experts, **_DECLARATION)
def plan_forward(p: PlanBuilder, x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec, activation: str) -> Any:
    """The result, and what the backward needs: the first GEMM's result, `places`, and the end of each expert's rows."""
    valid(x.dtype is w1.dtype is w2.dtype, "the input and the experts' weights differ in dtype")
    check_experts(x, w1, w2, weights, ids)
    places, ends = sort_by_expert(p, ids, w1.shape[0])
    gate_up = grouped_gemm(p, permute(p, x, places), w1.transpose(1, 2), ends)
    y = grouped_gemm(p, plan_packed(p, gate_up, activation), w2.transpose(1, 2), ends)
    return unpermute(p, y, places, weights), gate_up, places, ends


@op(
    "flag_gems::experts_backward(Tensor grad, Tensor gate_up, Tensor places, Tensor ends, Tensor x, Tensor w1,"
    " Tensor w2, Tensor weights, str activation, bool trains_experts) -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.experts_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad: Spec, gate_up: Spec, places: Spec, ends: Spec, x: Spec, w1: Spec, w2: Spec, weights: Spec,
    activation: str, trains_experts: bool,
) -> Any:  # fmt: skip
    check_experts(x, w1, w2, weights, places)
    valid(
        grad.shape == x.shape and gate_up.shape == (places.numel, w1.shape[1]),
        "the shapes differ from the forward pass's",
    )
    grad_y = permute(p, grad, places)
    hidden = grouped_gemm(p, grad_y, w2, ends)
    grad_gate_up, grad_weights = p.empty(gate_up.shape, x.dtype), p.empty(weights.shape, weights.dtype)
    p.launch(
        kernels.gems_moe_gate_backward, places.numel,
        grad_gate_up=grad_gate_up, grad_weights=grad_weights, hidden=hidden, gate_up=contiguous(p, gate_up),
        places=contiguous(p, places), weights=contiguous(p, weights), n=w2.shape[2],
        ACTIVATION=activation_code(activation).value, COMPUTE=compute_type(x.dtype), BLOCK=_BLOCK,
    )  # fmt: skip
    grad_x = unpermute(p, grouped_gemm(p, grad_gate_up, w1, ends), places, None)
    if not trains_experts:
        return grad_x, p.empty((0,), x.dtype), p.empty((0,), x.dtype), grad_weights
    grad_w2 = grouped_gemm(p, grad_y.transpose(0, 1), hidden, ends)
    permuted_x = _move(p, kernels.gems_moe_permute, grad_y, x, places.shape, places, None)
    return grad_x, grouped_gemm(p, grad_gate_up.transpose(0, 1), permuted_x, ends), grad_w2, grad_weights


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
    _move(p, kernels.gems_moe_unpermute, result, y, y.shape[:2], None, None)


def _fake(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str) -> Any:
    order = [ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, w1.shape[:1])]
    return x.new_empty(x.shape), x.new_empty((ids.numel(), w1.shape[1])), *order


def _fake_backward(grad: Tensor, gate_up: Tensor, places: Tensor, ends: Tensor, *rest: Any) -> Any:
    x, w1, w2, weights, _, trains_experts = rest
    grads = [each.new_empty(each.shape if trains_experts else 0) for each in (w1, w2)]
    return x.new_empty(x.shape), *grads, weights.new_empty(weights.shape)


def _save(
    ctx: Any, result: Any, x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> None:
    ctx.mark_non_differentiable(*result[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*result[1:], x, w1, w2, weights)
    ctx.activation = activation


def _backward(ctx: Any, grad: Tensor | None, *unused: Any) -> Any:
    if grad is None:
        return (None,) * 6
    needed = ctx.needs_input_grad
    grads = _experts_backward(grad, *ctx.saved_tensors, ctx.activation, needed[1] or needed[2])
    return *[each if needs else None for each, needs in zip(grads, needed)], None, None


experts = differentiable("experts", _fake, _save, _backward)
_experts_backward = backward_op("experts_backward", _fake_backward)
_sum = forward_only("moe_sum")


def moe_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, activation: str = "silu"
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs. A choice outside `range(E)` adds nothing."""
    result = experts(*autocast(hidden_states, w1, w2), topk_weights, topk_ids, activation)[0]
    return result if result.dtype is hidden_states.dtype else result.to(hidden_states.dtype)


def moe_sum(input: Tensor, output: Tensor) -> None:
    """Sum (T, k, H) into (T, H)."""
    _sum(input, output)
