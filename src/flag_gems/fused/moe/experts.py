"""The experts of a mixture: sort the slots, two grouped products with a gated activation between, and a weighted sum.

T tokens choose k of E experts. x is (T, H), w1 (E, 2I, H) with the gate first, and w2 (E, H, I). No step waits for
the host, and all of them are one plan.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous, fill
from flag_gems.engines.layout import cdiv
from flag_gems.fused.activation.gated import activation_code, plan_packed
from flag_gems.fused.binding import autocast, differentiable, forward_only
from flag_gems.fused.moe import kernels
from flag_gems.fused.moe.sort import Order, sort_slots
from flag_gems.fused.rows import as_rows, writes
from flag_gems.ops.products.gemm import as_batch
from flag_gems.ops.products.grouped import Groups, portable_groups
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import Decline, supported, valid
from flag_gems.runtime.dtypes import FLOATS, HALVES, compute_type
from flag_gems.runtime.operands import Opaque, TensorSpec

Spec = TensorSpec
DTYPES = (*HALVES, torch.float32)
MOST_EXPERTS = 1024
OPERANDS = "Tensor x, Tensor w1, Tensor w2, Tensor weights, Tensor ids, str activation"

_BLOCK = 1024
_DECLARATION: dict[str, Any] = dict(name="moe_experts", dtypes=DTYPES, opinfos=[])


def check_experts(x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec) -> None:
    valid(x.ndim == ids.ndim == 2 and w1.ndim == w2.ndim == 3, "an operand has the wrong number of dims")
    experts, hidden, inner = w2.shape
    valid(x.shape[1] == hidden and w1.shape == (experts, 2 * inner, hidden), "w1 must be (E, 2I, H), and w2 (E, H, I)")
    valid(weights.shape == ids.shape and ids.shape[0] == x.shape[0], "weights and ids must be (tokens, k)")
    valid(weights.dtype in FLOATS, "the router's weights must be floats")
    supported(experts <= MOST_EXPERTS, "too many experts")


def sort_by_expert(p: PlanBuilder, ids: Spec, experts: int, local_ids: Spec | None = None) -> tuple[Spec, Spec]:
    places, ends = p.empty(ids.shape, torch.int32), p.empty((experts,), torch.int32)
    sort_slots(p, Order(places, ends), ids, experts, local_ids=local_ids)
    return places, ends


def _move(
    p: PlanBuilder, kernel: Any, out: Spec, source: Spec, choices: tuple[int, ...], *routing: Spec | None
) -> Spec:
    (tokens, k), n = choices, out.shape[-1]
    places, weights = (Opaque(each and contiguous(p, each)) for each in routing)
    arguments = (as_rows(out), as_rows(source), places, weights, n, k, compute_type(out.dtype), _BLOCK)
    p.launch(kernel, (tokens, cdiv(n, _BLOCK)), *arguments)
    return out


def spread(p: PlanBuilder, x: Spec, places: Spec, weights: Spec | None = None) -> Spec:
    """Each token's row at the places of its slots."""
    out = p.empty((places.numel, x.shape[1]), x.dtype)
    return _move(p, kernels.gems_experts_spread, out, x, places.shape, places, weights)


def combine(p: PlanBuilder, y: Spec, places: Spec, weights: Spec | None) -> Spec:
    """For each token, the weighted sum of the rows at the places of its slots."""
    out = p.empty((places.shape[0], y.shape[1]), y.dtype)
    return _move(p, kernels.gems_experts_combine, out, y, places.shape, places, weights)


def grouped_product(p: PlanBuilder, a: Spec, b: Spec, ends: Spec) -> Spec:
    """aten's grouped product in the best kernel that takes the layout. The result is contiguous."""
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


@op(f"flag_gems::experts({OPERANDS}) -> (Tensor, Tensor, Tensor, Tensor)", **_DECLARATION)
def plan_forward(p: PlanBuilder, x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec, activation: str) -> Any:
    """The result, and for the backward the first product, the slots' places and the ends of the experts' runs."""
    check_experts(x, w1, w2, weights, ids)
    valid(x.dtype is w1.dtype is w2.dtype, "the input and the experts' weights differ in dtype")
    places, ends = sort_by_expert(p, ids, w1.shape[0])
    gate_up = grouped_product(p, spread(p, x, places), w1.transpose(1, 2), ends)
    y = grouped_product(p, plan_packed(p, gate_up, activation), w2.transpose(1, 2), ends)
    return combine(p, y, places, weights), gate_up, places, ends


@op(
    "flag_gems::experts_backward(Tensor grad, Tensor gate_up, Tensor places, Tensor ends, Tensor x, Tensor w1,"
    " Tensor w2, Tensor weights, str activation, bool trains_experts) -> (Tensor, Tensor, Tensor, Tensor)",
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad: Spec, gate_up: Spec, places: Spec, ends: Spec, x: Spec, w1: Spec, w2: Spec, weights: Spec,
    activation: str, trains_experts: bool,
) -> Any:  # fmt: skip
    check_experts(x, w1, w2, weights, places)
    valid(grad.shape == x.shape and gate_up.shape == (places.numel, w1.shape[1]), "these are not the forward's shapes")
    grad_y = spread(p, grad, places)
    hidden = grouped_product(p, grad_y, w2, ends)
    grad_gate_up, grad_weights = p.empty(gate_up.shape, x.dtype), p.empty(weights.shape, weights.dtype)
    p.launch(
        kernels.gems_experts_gate_backward,
        places.numel,
        *(grad_gate_up, grad_weights, hidden, *[contiguous(p, each) for each in (gate_up, places, weights)]),
        *(w2.shape[2], activation_code(activation).value, compute_type(x.dtype), _BLOCK),
    )
    grad_x = combine(p, grouped_product(p, grad_gate_up, w1, ends), places, None)
    if not trains_experts:
        return grad_x, p.empty((0,), x.dtype), p.empty((0,), x.dtype), grad_weights
    grad_w2 = grouped_product(p, grad_y.transpose(0, 1), hidden, ends)
    spread_x = _move(p, kernels.gems_experts_spread, grad_y, x, places.shape, places, None)
    return grad_x, grouped_product(p, grad_gate_up.transpose(0, 1), spread_x, ends), grad_w2, grad_weights


@op("flag_gems::moe_sum(Tensor y, Tensor(a!) result) -> ()", name="moe_sum", dtypes=FLOATS, opinfos=[])
def plan_sum(p: PlanBuilder, y: Spec, result: Spec) -> None:
    valid(
        y.ndim == 3 and result.shape == (y.shape[0], y.shape[2]), "the input must be (T, k, H), and the output (T, H)"
    )
    valid(result.dtype in FLOATS, "the output is no float")
    writes(p, result)
    _move(p, kernels.gems_experts_combine, result, y, y.shape[:2], None, None)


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
_experts_backward = forward_only("experts_backward", _fake_backward)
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
