"""The recurrence in chunks, with its backward pass.

    S[t] = exp(g[t]) * S[t - 1]
    S[t] += beta[t] * k[t] (v[t] - S[t]^T k[t])^T       the delta rule; without it, beta[t] * k[t] v[t]^T
    out[t] = scale * S[t]^T q[t]

Gated DeltaNet (arXiv:2412.06464) has one g a head, KDA one for each channel of k, and Mamba-2 no delta rule.
The forward pass is prepare.py and scan.py. The backward pass prepares again, scans in reverse, and runs gradients.py.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import backward_op, differentiable, needs_grad
from flag_gems.fused.recurrence import reference
from flag_gems.fused.recurrence.channel_gate import gems_recurrence_channel_gradients, gems_recurrence_channel_prepare
from flag_gems.fused.recurrence.gradients import Gradients, gems_recurrence_gradients, gems_recurrence_sum_heads
from flag_gems.fused.recurrence.operands import (
    DECLINES,
    DTYPES,
    OPERANDS,
    as_heads,
    as_state,
    checked_lengths,
    checked_sizes,
    form_of,
)
from flag_gems.fused.recurrence.prepare import gems_recurrence_prepare
from flag_gems.fused.recurrence.reference import chunk_size, slot_count
from flag_gems.fused.recurrence.scan import Prepared, gems_recurrence_scan, gems_recurrence_scan_backward
from flag_gems.fused.recurrence.tiles import FACTORS, Form, Sizes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Spec = TensorSpec
_ARGUMENTS = f"{OPERANDS}, Tensor? initial, Tensor? cu_seqlens, float scale, bool l2norm, bool delta, int saves"
_DECLARATION: dict[str, Any] = dict(
    name="chunked_recurrence", dtypes=DTYPES, opinfos=[], declines=DECLINES, checks_own_dtypes=True
)


class Chunks(NamedTuple):
    """How a call is cut into chunks."""

    slots: int
    cu_seqlens: Opaque | None
    sizes: Sizes
    form: Form

    def arguments(self) -> dict[str, Any]:
        return dict(cu_seqlens=self.cu_seqlens, sizes=Opaque(self.sizes), form=self.form)


def _cut(
    p: PlanBuilder, operands: tuple[Spec, ...], initial: Spec | None, cu_seqlens: Spec | None,
    l2norm: bool, delta: bool, saves: int,
) -> Chunks:  # fmt: skip
    q, k, v, g, beta = operands
    sizes, chunk = checked_sizes(q, k, v, g, beta, [initial], cu_seqlens), chunk_size(v.dtype)
    valid(saves in (0, chunk), "saves must be 0 or the chunk size of the dtype")
    supported(delta or g.ndim == 3, "a gate for each channel without the delta rule")
    form = form_of(k, v, g, chunk, l2norm, delta)
    return Chunks(slot_count(v, cu_seqlens), checked_lengths(p, cu_seqlens, sizes), sizes, form)


def _prepare(p: PlanBuilder, chunks: Chunks, inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Launches what needs no state, and returns the arguments that both scans take."""
    sizes, form = chunks.sizes, chunks.form
    chunk, programs = form.CHUNK.value, chunks.slots * sizes.heads
    scores = p.empty((programs, chunk, chunk), dtype)
    inverse = p.empty(scores.shape, dtype) if form.DELTA.value else scores
    if not form.PER_CHANNEL.value:
        factors = p.empty((programs, FACTORS.value, chunk), torch.float32)
        config = p.config("recurrence_prepare", dict(num_warps=4), dtype=dtype)
        p.launch(
            gems_recurrence_prepare, programs,
            inverse=inverse, scores=scores, factors=factors, **inputs, **chunks.arguments(), **config,
        )  # fmt: skip
        prepared = Prepared(inverse, scores, factors)
        return dict(q=inputs["q"], k=inputs["k"], k_write=None, prepared=prepared, **chunks.arguments())
    prepared = Prepared(inverse, scores, p.empty((programs, form.BLOCK_K.value), torch.float32))
    q_read, k_read, k_write = (as_heads(p, p.empty(inputs["g"].data.shape, dtype)) for _ in range(3))
    default = dict(BLOCK=chunk, num_warps=4, num_stages=1)
    p.launch(
        gems_recurrence_channel_prepare, programs,
        prepared=prepared, q_read=q_read, k_read=k_read, k_write=k_write, **inputs, **chunks.arguments(),
        **p.config("recurrence_channel_prepare", default, dtype=dtype),
    )  # fmt: skip
    ungrouped = chunks._replace(sizes=sizes._replace(group=1))
    return dict(q=q_read, k=k_read, k_write=k_write, prepared=prepared, **ungrouped.arguments())


def _scan_config(p: PlanBuilder, name: str, chunks: Chunks, dtype: torch.dtype) -> tuple[int, dict[str, Any]]:
    """The grid and the config of a scan."""
    form, pairs = chunks.form, chunks.sizes.sequences * chunks.sizes.heads
    chunk, keys, values = form.CHUNK.value, form.BLOCK_K.value, form.V.value
    block = chunk
    stage_bytes = chunk * ((2 + form.PER_CHANNEL.value) * keys + 2 * chunk + block) * dtype.itemsize
    stages = min(max((p.hardware.shared_memory - block * keys * 4) // stage_bytes, 1), 3)
    config = p.config(name, dict(BLOCK_V=block, STAGES=stages, num_warps=4), pairs=pairs, dtype=dtype)
    return pairs * cdiv(values, config["BLOCK_V"]), config


def _launch_gradients(
    p: PlanBuilder,
    chunks: Chunks,
    grads: Gradients,
    inputs: dict[str, Any],
    scanned: dict[str, Any],
    prepared: Prepared,
) -> None:
    form, dtype, programs = chunks.form, grads.k.dtype, chunks.slots * chunks.sizes.heads
    undoes_norm = form.PER_CHANNEL.value and form.L2NORM.value
    parts = grads
    if chunks.sizes.group > 1 or undoes_norm:
        shape = (*grads.beta.shape, form.K.value)
        parts = grads._replace(q=p.empty(shape, dtype), k=p.empty(shape, dtype))
    if form.PER_CHANNEL.value:
        default = dict(BLOCK=form.CHUNK.value, num_warps=4, num_stages=1)
        p.launch(
            gems_recurrence_channel_gradients, programs,
            grads=parts, **inputs, **scanned, **chunks.arguments(),
            **p.config("recurrence_channel_gradients", default, dtype=dtype),
        )  # fmt: skip
    else:
        default = dict(BLOCK_V=form.CHUNK.value, num_warps=4, num_stages=1)
        p.launch(
            gems_recurrence_gradients, programs,
            grads=parts, q=inputs["q"], k=inputs["k"], scale=inputs["scale"], factors=prepared.factors,
            **scanned, **chunks.arguments(), **p.config("recurrence_gradients", default, dtype=dtype),
        )  # fmt: skip
    if parts is grads:
        return
    rows, height = grads.k.numel // form.K.value, 2048 // form.BLOCK_K.value
    for total, each, x in ((grads.q, parts.q, inputs["q"]), (grads.k, parts.k, inputs["k"])):
        p.launch(
            gems_recurrence_sum_heads, cdiv(rows, height),
            out=total, parts=each, x=x if undoes_norm else None, rows=Opaque(rows), sizes=Opaque(chunks.sizes),
            form=form, ROWS=height,
        )  # fmt: skip


def _result_shapes(k: Any, v: Any, cu_seqlens: Any, delta: bool, saves: int) -> list[tuple[Any, torch.dtype]]:
    sequences, heads = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, v.shape[2]
    return [
        (v.shape, v.dtype),
        ((sequences, heads, k.shape[3], v.shape[3]), compute_type(v.dtype)),
        ((slot_count(v, cu_seqlens) if saves else 0, heads, v.shape[3], k.shape[3]), v.dtype),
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
    chunks = _cut(p, (q, k, v, g, beta), initial, cu_seqlens, l2norm, delta, saves)
    out, final, states, errors = (p.empty(*each) for each in _result_shapes(k, v, cu_seqlens, delta, saves))
    inputs = dict(q=as_heads(p, q), k=as_heads(p, k), g=as_heads(p, g), beta=as_heads(p, beta), scale=scale.as_float())
    shared = _prepare(p, chunks, inputs, v.dtype)
    grid, config = _scan_config(p, "recurrence_scan", chunks, v.dtype)
    p.launch(
        gems_recurrence_scan, grid,
        out=as_heads(p, out), final=as_state(final), states=states if saves else None,
        errors=as_heads(p, errors) if saves and delta else None, v=as_heads(p, v), initial=as_state(initial),
        **shared, **config,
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
    chunks = _cut(p, (q, k, v, g, beta), initial, cu_seqlens, l2norm, delta, saves)
    given = zip((grad_out, grad_final, states, errors), _result_shapes(k, v, cu_seqlens, delta, saves))
    valid(all(not x or (x.shape, x.dtype) == wanted for x, wanted in given), "these are not the forward's results")
    supported(saves, "the forward pass saved no states")
    grad_q, grad_k, grad_v, grad_g, grad_beta = (p.empty(each.shape, each.dtype) for each in (q, k, v, g, beta))
    grad_initial = p.empty(initial.shape, initial.dtype) if initial else p.empty((0,), v.dtype)
    inputs = dict(q=as_heads(p, q), k=as_heads(p, k), g=as_heads(p, g), beta=as_heads(p, beta), scale=scale.as_float())
    shared = _prepare(p, chunks, inputs, v.dtype)
    scanned = dict(
        grad_out=as_heads(p, grad_out), grad_v=as_heads(p, grad_v), grad_states=p.empty(states.shape, v.dtype)
    )
    grid, config = _scan_config(p, "recurrence_scan_backward", chunks, v.dtype)
    p.launch(
        gems_recurrence_scan_backward, grid,
        grad_initial=as_state(initial and grad_initial), grad_final=as_state(grad_final), **scanned, **shared, **config,
    )  # fmt: skip

    scanned.update(errors=as_heads(p, errors if delta else v), states=contiguous(p, states))
    _launch_gradients(p, chunks, Gradients(grad_q, grad_k, grad_g, grad_beta), inputs, scanned, shared["prepared"])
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
    saves = chunk_size(v.dtype) if needs_grad(q, k, v, g, beta, initial) else 0
    return _chunked(q, k, v, g, beta, initial, cu_seqlens, scale, l2norm, delta, saves)[:2]
