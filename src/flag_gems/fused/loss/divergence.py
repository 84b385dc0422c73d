"""KL and Jensen-Shannon divergences between a student's and a teacher's next-token distributions, `p` and `q`.

`beta` chooses as in generalised knowledge distillation (Agarwal et al., 2024). With `m = (1 - beta) * p + beta * q`:

    beta = 0    KL(q || p)                                     gradient of the student's logits: p - q
    beta = 1    KL(p || q)                                     p * (log p - log q - KL(p || q))
    between     beta * KL(q || m) + (1 - beta) * KL(p || m)    (1 - beta) * p * (log p - log m - KL(p || m))

A program takes one token: a pass for both logsumexps, and one for the sums. The logits are kept in float32, because
the divergence of two close distributions is smaller than what rounding them to 16 bits would add.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import elementwise
from flag_gems.fused.binding import autocast, backward_op, differentiable, forward_only
from flag_gems.fused.loss import chunks, reference
from flag_gems.fused.loss.chunks import Head, for_all_tokens
from flag_gems.fused.loss.logits import (
    LOWEST,
    load_logits,
    online_softmax_step,
    pointers,
    row_config,
    through_transform,
    transform_of,
    weighted,
)
from flag_gems.fused.rows import as_rows, one_each, row_start, writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Spec = TensorSpec
STATISTICS = ("divergence", "entropy", "KL(p || m)", "student's logsumexp", "teacher's logsumexp")  # rows of `stats`
_FORWARD_KL, _REVERSE_KL, _JENSEN_SHANNON = map(tl.constexpr, range(3))
_OPTIONS = "float beta, float scale, float? cap, float teacher_scale, float? teacher_cap"
_OPERANDS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor teacher_x, Tensor teacher_weight, Tensor? teacher_bias,"
    f" Tensor? mask, {_OPTIONS}, int? chunk_size"
)
_DECLARATION: dict[str, Any] = dict(name="fused_linear_divergence", dtypes=FLOATS, opinfos=[])


@triton.jit
def _logsumexp(logits, row, transform, classes, COMPUTE: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK // 4)[:, None] * 4 + tl.arange(0, 4)[None, :]  # a thread's vector is the second axis
    peaks = tl.full((BLOCK // 4,), LOWEST, COMPUTE)
    totals = tl.zeros_like(peaks)
    for start in range(0, classes, BLOCK):
        x = load_logits(pointers(logits, row, start + lane), start + lane < classes, transform, COMPUTE)
        peaks, totals = online_softmax_step(peaks, totals, x)
    peak = tl.max(peaks)
    return peak + tl.log(tl.sum(totals * tl.exp(peaks - peak)))


@triton.jit
def _log_mixture(p, q, beta):
    return tl.log(tl.maximum((1.0 - beta) * p + beta * q, 1.2e-38))  # the least normal float32


@triton.jit
def gems_divergence(
    stats, student, teacher, beta, transform, teacher_transform, classes, KIND: tl.constexpr, BLOCK: tl.constexpr
):
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    share = tl.cast(beta, COMPUTE)
    student_norm = _logsumexp(student, row, transform, classes, COMPUTE, BLOCK)
    teacher_norm = _logsumexp(teacher, row, teacher_transform, classes, COMPUTE, BLOCK)
    entropies = tl.zeros((BLOCK,), COMPUTE)
    from_student, from_teacher = tl.zeros_like(entropies), tl.zeros_like(entropies)
    for start in range(0, classes, BLOCK):
        col = start + tl.arange(0, BLOCK)
        log_p = load_logits(pointers(student, row, col), col < classes, transform, COMPUTE) - student_norm
        log_q = load_logits(pointers(teacher, row, col), col < classes, teacher_transform, COMPUTE) - teacher_norm
        p, q = tl.exp(log_p), tl.exp(log_q)
        entropies -= weighted(p, log_p)
        if KIND == _FORWARD_KL:
            from_teacher += weighted(q, log_q - log_p)
        elif KIND == _REVERSE_KL:
            from_student += weighted(p, log_p - log_q)
        else:
            log_m = _log_mixture(p, q, share)
            from_student += weighted(p, log_p - log_m)
            from_teacher += weighted(q, log_q - log_m)
    student_term, teacher_term = tl.sum(from_student), tl.sum(from_teacher)
    if KIND == _JENSEN_SHANNON:
        divergence = (1.0 - share) * student_term + share * teacher_term
    else:
        divergence = student_term + teacher_term
    results = (divergence, tl.sum(entropies), student_term, student_norm, teacher_norm)
    for i in tl.static_range(5):
        tl.store(stats + i * rows + row, results[i])


@triton.jit
def gems_divergence_backward(
    out, grad, stats, student, teacher, beta, transform, teacher_transform, classes, KIND: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    share = tl.cast(beta, COMPUTE)
    factor, student_term = tl.load(row_start(grad, row)).to(COMPUTE), tl.load(stats + 2 * rows + row)
    student_norm, teacher_norm = tl.load(stats + 3 * rows + row), tl.load(stats + 4 * rows + row)
    for start in range(0, classes, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = load_logits(pointers(student, row, col), col < classes, transform, COMPUTE)
        log_p = x - student_norm
        log_q = load_logits(pointers(teacher, row, col), col < classes, teacher_transform, COMPUTE) - teacher_norm
        p = tl.exp(log_p)
        if KIND == _FORWARD_KL:
            gradient = p - tl.exp(log_q)
        elif KIND == _REVERSE_KL:
            gradient = weighted(p, log_p - log_q - student_term)
        else:
            gradient = weighted(p, log_p - _log_mixture(p, tl.exp(log_q), share) - student_term) * (1.0 - share)
        gradient = weighted(factor, through_transform(gradient, x, transform))
        tl.store(pointers(out, row, col), gradient, col < classes)


def _arguments(p: PlanBuilder, student: Spec, teacher: Spec, beta: Number, *transforms: Any) -> dict[str, Any]:
    valid(beta.within(0, 1), "beta must be between 0 and 1")
    valid(student.shape == teacher.shape, "the student and the teacher must have the same tokens and classes")
    kind = _FORWARD_KL if beta.equals(0) else _REVERSE_KL if beta.equals(1) else _JENSEN_SHANNON
    return dict(
        row_config(p, student) | row_config(p, teacher), student=as_rows(student), teacher=as_rows(teacher),
        beta=beta.as_float(), transform=transform_of(*transforms[:2]), teacher_transform=transform_of(*transforms[2:]),
        classes=student.shape[1], KIND=kind.value,
    )  # fmt: skip


@op(
    f"flag_gems::_chunk_divergence(Tensor student, Tensor teacher, {_OPTIONS}) -> Tensor",
    reference=reference.chunk_divergence,
    **_DECLARATION,
)
def plan_chunk(p: PlanBuilder, student: Spec, teacher: Spec, *options: Any) -> Spec:
    arguments = _arguments(p, student, teacher, *options)
    stats = p.empty((len(STATISTICS), student.shape[0]), compute_type(student.dtype))
    p.launch(gems_divergence, student.shape[0], stats=stats, **arguments)
    return stats


@op(
    "flag_gems::_chunk_divergence_backward(Tensor(a!) out, Tensor grad, Tensor stats, Tensor student, Tensor teacher,"
    f" {_OPTIONS}) -> ()",
    reference=reference.chunk_divergence_backward,
    **_DECLARATION,
)
def plan_chunk_backward(p: PlanBuilder, out: Spec, grad: Spec, stats: Spec, student: Spec, *rest: Any) -> None:
    arguments, rows = _arguments(p, student, *rest) | row_config(p, out), student.shape[0]
    valid((out.shape, grad.shape, stats.shape) == (student.shape, (rows,), (len(STATISTICS), rows)), "sizes differ")
    writes(p, out)
    stats = elementwise.contiguous(p, stats)
    p.launch(gems_divergence_backward, rows, out=as_rows(out), grad=one_each(grad), stats=Opaque(stats), **arguments)


def _new_stats(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((len(STATISTICS), x.shape[0]), dtype=compute_type(x.dtype))


_chunk_divergence = forward_only("_chunk_divergence", _new_stats)
_chunk_backward = forward_only("_chunk_divergence_backward")


def _without_masked(operands: tuple[Any, ...]) -> tuple[Head, Head, Tensor | None]:
    student, teacher, mask, chunk_size = Head(*operands[:3]), Head(*operands[3:6]), operands[6], operands[12]
    student.check(chunk_size)
    teacher.check(chunk_size)
    valid(len(student.x) == len(teacher.x), "the student and the teacher must have the same tokens")
    valid(len(student.weight) == len(teacher.weight), "the student and the teacher must have the same vocabulary")
    counted = None if mask is None else chunks.counted_tokens(mask)
    return student.of_tokens(counted), teacher.of_tokens(counted), counted


@op(
    f"flag_gems::linear_divergence({_OPERANDS}) -> (Tensor, Tensor)",
    reference=reference.linear_divergence,
    composed=True,
    **_DECLARATION,
)
def run_forward(*operands: Any) -> tuple[Tensor, Tensor]:
    """Each token's divergence, and `stats`."""
    (*heads, counted), (mask, *options, chunk_size) = _without_masked(operands), operands[6:]
    tokens, classes, wide = len(heads[0].x), len(heads[0].weight), compute_type(heads[0].x.dtype)
    rows = chunk_size or chunks.chunk_rows(tokens, 2 * classes * wide.itemsize)
    buffers = [head.new_buffer(rows, classes, wide) for head in heads]
    results = []
    for chunk in chunks.slices(tokens, rows):
        logits = [head.of_tokens(chunk).logits_in(buffer) for head, buffer in zip(heads, buffers)]
        results.append(_chunk_divergence(*logits, *options))
    stats = for_all_tokens(torch.cat(results, 1), counted, len(operands[0]), dim=1)
    stats = stats if mask is None else stats.where(mask, 0)
    return stats[0].clone(), stats


@op(
    f"flag_gems::linear_divergence_backward(Tensor grad, Tensor stats, {_OPERANDS}, bool[] gradients)"
    " -> (Tensor, Tensor, Tensor)",
    reference=reference.linear_divergence_backward,
    composed=True,
    **_DECLARATION,
)
def run_backward(grad: Tensor, stats: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    (student, teacher, counted), (mask, *options, chunk_size, wanted) = _without_masked(operands), operands[6:]
    grad = grad if mask is None else grad.where(mask, 0)
    grad, stats = (grad, stats) if counted is None else (grad[counted], stats[:, counted])
    columns = chunks.chunk_columns(student, chunk_size, stats.itemsize)
    *buffers, out = [student.new_buffer(len(grad), columns, each.dtype) for each in (stats, stats, student.x)]

    def grad_logits(classes: slice) -> Tensor:
        logits = [head.of_classes(classes).logits_in(buffer) for head, buffer in zip((student, teacher), buffers)]
        result = out[:, : logits[0].shape[1]]
        _chunk_backward(result, grad, stats, *logits, *options)
        return result

    grad_x, *others = chunks.gradients_by_classes(student, columns, wanted, grad_logits)
    return for_all_tokens(grad_x, counted if wanted[0] else None, len(operands[0])), *others


def _save(ctx: Any, result: Any, *operands: Any) -> None:
    ctx.options = operands[7:]
    ctx.mark_non_differentiable(result[1])
    ctx.save_for_backward(result[1], *operands[:7])


def _backward(ctx: Any, grad: Tensor, unused: Any) -> Any:
    needed = ctx.needs_input_grad[:3]
    gradients = _linear_backward(grad, *ctx.saved_tensors, *ctx.options, needed)
    return *[each if needs else None for each, needs in zip(gradients, needed)], *[None] * 10


_linear_divergence = differentiable(
    "linear_divergence", lambda x, *rest: (_new_stats(x)[0].clone(), _new_stats(x)), _save, _backward
)
_linear_backward = backward_op(
    "linear_divergence_backward",
    lambda grad, stats, x, weight, *rest: tuple(chunks.empty_gradients(x, weight, rest[-1], x.dtype)),
)


class TokenDivergence(NamedTuple):
    """Each has a value for every token, which is 0 where the mask is false."""

    divergence: Tensor
    entropy: Tensor  # the student's, without a gradient


def fused_linear_divergence(
    inp: Tensor,
    weight: Tensor,
    teacher_inp: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    beta: float = 0.0,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    chunk_size: int | None = None,
) -> TokenDivergence:
    """The divergence between the softmaxes of two linear layers, in float32. The teacher gets no gradient.

    `beta` is 0 for KL(teacher || student), 1 for KL(student || teacher), and 0.5 for Jensen-Shannon. Tokens whose
    `mask` is false are left out of the matmuls. The other options are those of `fused_linear_log_probs`.
    """
    shape = inp.shape[:-1]
    if teacher_inp.shape[:-1] != shape or (mask is not None and mask.shape != shape):
        raise ValueError(f"the teacher's input and the mask must have the student's tokens, of shape {[*shape]}")
    student = autocast(inp.reshape(-1, inp.shape[-1]), weight, bias)
    teacher = autocast(teacher_inp.reshape(-1, teacher_inp.shape[-1]), teacher_weight, teacher_bias)
    divergence, stats = _linear_divergence(
        *student,
        *[None if each is None else each.detach() for each in teacher],
        None if mask is None else mask.reshape(-1).bool(),
        float(beta),
        *chunks.at_temperature(logit_scale, softcap, temperature),
        *chunks.at_temperature(teacher_logit_scale, teacher_softcap, temperature),
        chunk_size,
    )
    return TokenDivergence(divergence.view(shape), stats[1].view(shape))
