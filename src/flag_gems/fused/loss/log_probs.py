"""Each token's log-probability, entropy, logsumexp and top token, from hidden states and the output layer's weights.

With `p = softmax(z)` and the entropy `H`, the gradients of the three with respect to the logits `z` are
`onehot - p`, `-p * (log p + H)` and `p`. The forward pass reads each chunk of logits once, by online softmax, and the
backward pass computes them again: four matmuls. With a frozen output layer it takes two. Each token's log-probability
then depends on that token's input alone, so the forward pass can multiply its gradient out, and the backward scales it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import elementwise
from flag_gems.fused.binding import autocast, backward_op, differentiable, forward_only, needs_grad
from flag_gems.fused.loss import chunks, reference
from flag_gems.fused.loss.chunks import Head, for_all_tokens
from flag_gems.fused.loss.logits import (
    LOWEST,
    load_label,
    load_logits,
    pointers,
    row_config,
    through_transform,
    transform_of,
    weighted,
)
from flag_gems.fused.rows import as_rows, one_each, row_start, writes
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec

Spec = TensorSpec
# The rows of `stats`. The last two add up to the logsumexp, and apart keep the precision that large logits would cost.
STATISTICS = ("log_probs", "entropy", "logsumexp", "mean_logits", "log_sum_sq_probs", "peak", "log_total")
_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, int? ignore_index, float scale, float? cap"
_DECLARATION: dict[str, Any] = dict(name="fused_linear_log_probs", dtypes=FLOATS, opinfos=[])
_NO_LABEL = -(2**63)


@triton.jit(debug=True)
def gems_log_probs(stats, top, logits, target, ignore_index, transform, classes, BLOCK: tl.constexpr):
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    label, counted = load_label(target, row, row < rows, ignore_index, classes)
    vector = tl.arange(0, BLOCK // 8) * 8  # each keeps statistics of its own until the end
    peaks = tl.full((BLOCK // 8,), LOWEST, COMPUTE)
    totals, sums, squares = tl.zeros_like(peaks), tl.zeros_like(peaks), tl.zeros_like(peaks)
    moments, places = tl.zeros_like(peaks), vector  # sum(exp(x - peak) * (x - peak)), and where the peak is
    for start in range(0, tl.where(counted, classes, 0), BLOCK):
        col = start + vector[:, None] + tl.arange(0, 8)[None, :]
        x = load_logits(pointers(logits, row, col), col < classes, transform, COMPUTE)
        new_peaks = tl.maximum(peaks, tl.max(x, 1))
        places = tl.where(new_peaks > peaks, start + vector, places)
        shift = tl.where(new_peaks == LOWEST, 0.0, new_peaks)
        decay, powers = tl.exp(peaks - shift), tl.exp(x - shift[:, None])
        moments = weighted(decay, moments + (peaks - shift) * totals) + tl.sum(weighted(powers, x - shift[:, None]), 1)
        totals = totals * decay + tl.sum(powers, 1)
        squares = squares * decay * decay + tl.sum(powers * powers, 1)
        sums += tl.sum(tl.where(col < classes, x, 0.0), 1)
        peaks = new_peaks
    peak = tl.max(peaks)
    decay = tl.exp(peaks - peak)
    total = tl.sum(totals * decay)
    log_total = tl.log(total)
    results = (
        load_logits(pointers(logits, row, label), counted, transform, COMPUTE) - peak - log_total,
        log_total - tl.sum(weighted(decay, moments + (peaks - peak) * totals)) / total,
        peak + log_total,
        tl.sum(sums) / tl.cast(classes, COMPUTE),
        tl.log(tl.sum(squares * decay * decay)) - 2.0 * log_total,
        peak,
        log_total,
    )
    for i in tl.static_range(7):
        tl.store(stats + i * rows + row, tl.where(counted, results[i], 0.0))
    place = tl.min(tl.where(peaks < peak, classes, places))
    near = place + tl.arange(0, 8)
    last = load_logits(pointers(logits, row, near), near < classes, transform, COMPUTE)
    tl.store(top + row, tl.where(counted, tl.min(tl.where(last < tl.max(last), classes, near)), -1))


@triton.jit
def gems_log_probs_backward(logits, grads, stats, target, first_class, transform, classes, BLOCK: tl.constexpr):
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    of_log_prob, of_entropy = tl.load(grads + row), tl.load(grads + rows + row)
    of_logsumexp = tl.load(grads + 2 * rows + row)
    counted = (of_log_prob != 0) | (of_entropy != 0) | (of_logsumexp != 0)
    slope = of_logsumexp - of_log_prob - of_entropy * tl.load(stats + rows + row)
    peak, log_total = tl.load(stats + 5 * rows + row), tl.load(stats + 6 * rows + row)
    label = (tl.load(row_start(target, row)) - first_class).to(tl.int32)
    for start in range(0, classes, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = load_logits(pointers(logits, row, col), (col < classes) & counted, transform, COMPUTE)
        log_p = x - peak - log_total
        gradient = weighted(tl.exp(log_p), slope - of_entropy * log_p) + tl.where(col == label, of_log_prob, 0.0)
        gradient = tl.where(counted, through_transform(gradient, x, transform), 0.0)
        tl.store(pointers(logits, row, col), gradient, col < classes)


@op(
    "flag_gems::_chunk_statistics(Tensor logits, Tensor target, int? ignore_index, float scale, float? cap)"
    " -> (Tensor, Tensor)",
    reference=reference.chunk_statistics,
    **_DECLARATION,
)
def plan_chunk(
    p: PlanBuilder, logits: Spec, target: Spec, ignore_index: int | None, scale: Number, cap: Number | None
) -> tuple[Spec, Spec]:
    """`stats` and the top tokens."""
    config, (rows, classes) = row_config(p, logits), logits.shape
    valid(target.shape == (rows,) and target.dtype in INDICES, "the target must be one class index a token")
    stats, top = p.empty((len(STATISTICS), rows), compute_type(logits.dtype)), p.empty((rows,), torch.int64)
    p.launch(
        gems_log_probs, rows, stats=stats, top=top, logits=as_rows(logits), target=one_each(target), classes=classes,
        ignore_index=Int64(_NO_LABEL if ignore_index is None else ignore_index), transform=transform_of(scale, cap),
        **config,
    )  # fmt: skip
    return stats, top


@op(
    "flag_gems::_chunk_statistics_backward(Tensor(a!) logits, Tensor grads, Tensor stats, Tensor target,"
    " int first_class, float scale, float? cap) -> ()",
    reference=reference.chunk_statistics_backward,
    **_DECLARATION,
)
def plan_chunk_backward(
    p: PlanBuilder, logits: Spec, grads: Spec, stats: Spec, target: Spec, first: int, scale: Number, cap: Number | None
) -> None:
    """The logits of the classes from `first` on become their gradient. `grads` is that of the first three `stats`."""
    config, (rows, classes) = row_config(p, logits), logits.shape
    valid((grads.shape, stats.shape, target.shape) == ((3, rows), (len(STATISTICS), rows), (rows,)), "sizes differ")
    writes(p, logits)
    p.launch(
        gems_log_probs_backward, rows, logits=as_rows(logits), grads=Opaque(elementwise.contiguous(p, grads)),
        stats=Opaque(elementwise.contiguous(p, stats)), target=one_each(target), first_class=Opaque(first),
        transform=transform_of(scale, cap), classes=classes, **config,
    )  # fmt: skip


def _fake_chunk(logits: Tensor, target: Tensor, *rest: Any) -> Any:
    stats = logits.new_empty((len(STATISTICS), *target.shape), dtype=compute_type(logits.dtype))
    return stats, target.new_empty(target.shape, dtype=torch.int64)


_chunk_statistics = forward_only("_chunk_statistics", _fake_chunk)
_chunk_backward = forward_only("_chunk_statistics_backward")


def _without_ignored(head: Head, target: Tensor, ignore_index: int | None) -> tuple[Head, Tensor, Tensor | None]:
    valid(target.shape == head.x.shape[:1], "the target must be one class index a token")
    counted = None if ignore_index is None else chunks.counted_tokens(target != ignore_index)
    return head.of_tokens(counted), target if counted is None else target[counted], counted


@op(
    f"flag_gems::linear_log_probs({_OPERANDS}, int? chunk_size, bool with_jacobian)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=reference.linear_log_probs,
    composed=True,
    **_DECLARATION,
)
def run_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int | None, scale: float,
    cap: float | None, chunk_size: int | None, with_jacobian: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The three differentiable results, the top tokens, `stats`, and each log-probability's gradient for its input."""
    Head(x, weight, bias).check(chunk_size)
    head, target, counted = _without_ignored(Head(x, weight, bias), target, ignore_index)
    rows = chunk_size or chunks.chunk_rows(len(target), len(weight) * x.itemsize)
    buffer, jacobian = head.new_buffer(rows, len(weight)), x.new_empty(head.x.shape if with_jacobian else (0,))
    results = []
    for chunk in chunks.slices(len(target), rows):
        logits, labels = head.of_tokens(chunk).logits_in(buffer), target[chunk]
        stats, top = _chunk_statistics(logits, labels, ignore_index, scale, cap)
        results.append((stats, top))
        if with_jacobian:
            grads = torch.zeros_like(stats[:3])
            grads[0] = top >= 0
            _chunk_backward(logits, grads, stats, labels, 0, scale, cap)
            torch.mm(logits, weight, out=jacobian[chunk])
    stats, top = (torch.cat(each, -1) for each in zip(*results))
    stats, top = for_all_tokens(stats, counted, len(x), dim=1), for_all_tokens(top, counted, len(x), fill=-1)
    jacobian = for_all_tokens(jacobian, counted if with_jacobian else None, len(x))
    return *[each.clone() for each in stats[:3]], top, stats, jacobian


@op(
    f"flag_gems::linear_log_probs_backward(Tensor grads, Tensor stats, {_OPERANDS}, int? chunk_size, bool[] gradients)"
    " -> (Tensor, Tensor, Tensor)",
    reference=reference.linear_log_probs_backward,
    composed=True,
    **_DECLARATION,
)
def run_backward(
    grads: Tensor, stats: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
    ignore_index: int | None, scale: float, cap: float | None, chunk_size: int | None, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    grads = grads if ignore_index is None else grads.where(target != ignore_index, 0)
    head, target, counted = _without_ignored(Head(x, weight, bias), target, ignore_index)
    grads, stats = (grads, stats) if counted is None else (grads[:, counted], stats[:, counted])
    columns = chunks.chunk_columns(head, chunk_size, x.itemsize)
    buffer = head.new_buffer(len(target), columns)

    def grad_logits(classes: slice) -> Tensor:
        logits = head.of_classes(classes).logits_in(buffer)
        _chunk_backward(logits, grads, stats, target, classes.start, scale, cap)
        return logits

    grad_x, *others = chunks.gradients_by_classes(head, columns, wanted, grad_logits)
    return for_all_tokens(grad_x, counted if wanted[0] else None, len(x)), *others


def _fake(x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> Any:
    stats, top = _fake_chunk(x, target)
    return *[each.clone() for each in stats[:3]], top, stats, x.new_empty(x.shape if rest[-1] else (0,))


def _save(ctx: Any, result: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> None:
    *ctx.options, with_jacobian = rest
    ctx.mark_non_differentiable(*result[3:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(result[5] if with_jacobian else None, result[4], x, weight, bias, target)


def _backward(ctx: Any, *grads: Any) -> Any:
    needed, (jacobian, stats, *operands) = ctx.needs_input_grad[:3], ctx.saved_tensors
    if all(each is None for each in grads[:3]):
        return (None,) * 9
    if jacobian is not None and grads[1] is grads[2] is None and not (any(needed[1:]) or torch.is_grad_enabled()):
        return (jacobian * grads[0][:, None]).to(jacobian.dtype), *[None] * 8
    stacked = torch.stack([torch.zeros_like(stats[0]) if each is None else each for each in grads[:3]])
    gradients = _linear_backward(stacked, stats, *operands, *ctx.options, needed)
    return *[each if needs else None for each, needs in zip(gradients, needed)], *[None] * 6


_linear_log_probs = differentiable("linear_log_probs", _fake, _save, _backward)
_linear_backward = backward_op(
    "linear_log_probs_backward",
    lambda grads, stats, x, weight, *rest: tuple(chunks.empty_gradients(x, weight, rest[-1], x.dtype)),
)


def linear_log_probs(
    head: Head, target: Tensor, ignore_index: int | None, scale: float, cap: float | None, chunk_size: int | None = None
) -> tuple[Tensor, ...]:
    """For a matrix of tokens: the results of `TokenStatistics`, and `stats`."""
    x, weight, bias = autocast(*head)
    # In float16 the gradient underflows until the loss scale has been applied.
    is_early = x.dtype is not torch.float16 and not torch_private.is_transforming()
    with_jacobian = is_early and needs_grad(x) and not needs_grad(weight, bias)
    return _linear_log_probs(x, weight, bias, target, ignore_index, scale, cap, chunk_size, with_jacobian)[:5]


class TokenStatistics(NamedTuple):
    """Each has the target's shape. An ignored token has zeros, and -1 as its top token."""

    log_probs: Tensor
    entropy: Tensor
    logsumexp: Tensor
    top_token: Tensor


def fused_linear_log_probs(
    inp: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = -100,
    chunk_size: int | None = None,
) -> TokenStatistics:
    """Statistics of `softmax(linear(inp, weight, bias))`, in float32. `inp` is (*, H), `weight` (V, H), `target` (*).

    The logits are multiplied by `logit_scale`, softcapped, and divided by `temperature`, in that order. Ignored tokens
    are left out of the matmuls, for which the host waits for the device. With `ignore_index=None` it does not.
    """
    if target.shape != inp.shape[:-1]:
        raise ValueError(f"an input of shape {[*inp.shape]} does not fit a target of shape {[*target.shape]}")
    head = Head(inp.reshape(target.numel(), inp.shape[-1]), weight, bias)
    transform = chunks.at_temperature(logit_scale, softcap, temperature)
    results = linear_log_probs(head, target.reshape(-1), ignore_index, *transform, chunk_size)
    return TokenStatistics(*[each.view(target.shape) for each in results[:4]])
