"""The recurrence in chunks, with its backward pass.

    S[t] = exp(g[t]) * S[t - 1]
    S[t] += beta[t] * k[t] (v[t] - S[t]^T k[t])^T       the delta rule; without it, beta[t] * k[t] v[t]^T
    out[t] = scale * S[t]^T q[t]

Gated DeltaNet (arXiv:2412.06464) has one g a head, KDA one for each channel of k, and Mamba-2 no delta rule.
The forward pass is prepare.py and scan.py. The backward pass prepares again, scans in reverse, and runs gradients.py.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.fused.binding import backward_op, differentiable, needs_grad
from flag_gems.fused.recurrence import reference
from flag_gems.fused.recurrence.gradients import Gradients
from flag_gems.fused.recurrence.launches import Chunks
from flag_gems.fused.recurrence.operands import (
    DECLINES,
    DTYPES,
    OPERANDS,
    as_heads,
    as_state,
)
from flag_gems.fused.recurrence.reference import chunk_size, slot_count
from flag_gems.fused.recurrence.scan import gems_recurrence_scan, gems_recurrence_scan_backward
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec

Spec = TensorSpec
_ARGUMENTS = f"{OPERANDS}, Tensor? initial, Tensor? cu_seqlens, float scale, bool l2norm, bool delta, int saves"
_DECLARATION: dict[str, Any] = dict(
    name="chunked_recurrence", dtypes=DTYPES, opinfos=[], declines=DECLINES, checks_own_dtypes=True
)


def _result_shapes(k: Any, v: Any, cu_seqlens: Any, delta: bool, saves: int) -> list[tuple[Any, torch.dtype]]:
    sequences, heads = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, v.shape[2]
    return [
        (v.shape, v.dtype),
        ((sequences, heads, k.shape[3], v.shape[3]), compute_type(v.dtype)),
        ((slot_count(v, cu_seqlens, saves) if saves else 0, heads, v.shape[3], k.shape[3]), v.dtype),
        (v.shape if saves and delta else (0,), v.dtype),
    ]


@op(
    f"flag_gems::chunked_recurrence({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.chunked,
    **_DECLARATION,
)
def plan_forward(
    p: PlanBuilder, q: Spec, k: Spec, v: Spec, g: Spec, beta: Spec, initial: Spec | None, cu_seqlens: Spec | None,
    scale: Number, l2norm: bool, delta: bool, saves: int,
) -> tuple[Spec, ...]:  # fmt: skip
    chunks = Chunks(p, (q, k, v, g, beta), initial, cu_seqlens, scale, l2norm, delta, saves)
    out, final, states, errors = (p.empty(*each) for each in _result_shapes(k, v, cu_seqlens, delta, saves))
    chunks.scan(
        gems_recurrence_scan, "recurrence_scan",
        out=as_heads(p, out), final=as_state(final), states=states if saves else None,
        errors=as_heads(p, errors) if saves and delta else None, v=as_heads(p, v), initial=as_state(initial),
    )  # fmt: skip
    return out, final, states, errors


@op(
    "flag_gems::chunked_recurrence_backward(Tensor grad_out, Tensor? grad_final, Tensor states, Tensor errors, "
    f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=reference.chunked_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad_out: Spec, grad_final: Spec | None, states: Spec, errors: Spec,
    q: Spec, k: Spec, v: Spec, g: Spec, beta: Spec, initial: Spec | None, cu_seqlens: Spec | None,
    scale: Number, l2norm: bool, delta: bool, saves: int,
) -> tuple[Spec, ...]:  # fmt: skip
    """The gradients of q, k, v, g, beta and the initial state. Without such a state, the last is empty."""
    chunks = Chunks(p, (q, k, v, g, beta), initial, cu_seqlens, scale, l2norm, delta, saves)
    given = zip((grad_out, grad_final, states, errors), _result_shapes(k, v, cu_seqlens, delta, saves))
    valid(all(not x or (x.shape, x.dtype) == wanted for x, wanted in given), "these are not the forward's results")
    supported(saves, "the forward pass saved no states")
    grad_q, grad_k, grad_v, grad_g, grad_beta = (p.empty(each.shape, each.dtype) for each in (q, k, v, g, beta))
    grad_initial = p.empty(initial.shape, initial.dtype) if initial else p.empty((0,), v.dtype)
    scanned = dict(
        grad_out=as_heads(p, grad_out), grad_v=as_heads(p, grad_v), grad_states=p.empty(states.shape, v.dtype)
    )
    chunks.scan(
        gems_recurrence_scan_backward, "recurrence_scan_backward",
        grad_initial=as_state(initial and grad_initial), grad_final=as_state(grad_final), **scanned,
    )  # fmt: skip
    grads = Gradients(grad_q, grad_k, grad_g, grad_beta)
    chunks.gradients(grads, errors=as_heads(p, errors if delta else v), states=contiguous(p, states), **scanned)
    return grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial


def _fake(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Any, cu_seqlens: Any, *options: Any
) -> Any:
    return tuple(v.new_empty(shape, dtype=dtype) for shape, dtype in _result_shapes(k, v, cu_seqlens, *options[2:]))


def _fake_backward(grad_out: Tensor, grad_final: Any, states: Tensor, errors: Tensor, *inputs: Any) -> Any:
    return tuple(grad_out.new_empty(0) if each is None else each.new_empty(each.shape) for each in inputs[:6])


def _save(ctx: Any, result: Any, *arguments: Any) -> None:
    ctx.save_for_backward(*result[2:], *arguments[:7])
    ctx.mark_non_differentiable(*result[2:])
    ctx.set_materialize_grads(False)
    ctx.options = arguments[7:]


def _backward(ctx: Any, grad_out: Tensor | None, grad_final: Tensor | None, *unused: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grad_out = torch.zeros_like(saved[4]) if grad_out is None else grad_out
    grads = (*_chunked_backward(grad_out, grad_final, *saved, *ctx.options), *[None] * 5)
    return tuple([each if needed else None for each, needed in zip(grads, ctx.needs_input_grad)])


_chunked = differentiable("chunked_recurrence", _fake, _save, _backward)
_chunked_backward = backward_op("chunked_recurrence_backward", _fake_backward)


def chunked_recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, l2norm: bool, delta: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the final state."""
    saves = chunk_size(v, g) if needs_grad(q, k, v, g, beta, initial) else 0
    return _chunked(q, k, v, g, beta, initial, cu_seqlens, scale, l2norm, delta, saves)[:2]
