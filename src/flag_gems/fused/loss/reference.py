"""The fused losses in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.runtime.dispatch.reference import gradients, widened

Maybe = Tensor | None
HEADROOM, MARGIN = 40.0, 2.0**-6  # see head.py


def _loss(x: Tensor, target: Tensor, weight: Maybe, reduction: str, ignore_index: int, smoothing: float) -> Tensor:
    target = target.to(x.dtype if target.is_floating_point() else torch.int64)
    weight = None if weight is None else weight.to(x.dtype)
    return F.cross_entropy(x, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing)


def _statistics(x: Tensor, target: Tensor, weight: Maybe, ignore_index: int, smoothing: float) -> tuple[Tensor, Tensor]:
    """What the backward kernel reads: the rows' `stats`, which kernels.py defines, and the divisor of the mean."""
    dim = min(x.ndim - 1, 1)
    rows = x.movedim(dim, -1).reshape(-1, x.shape[dim])
    weights = rows.new_ones(x.shape[dim]) if weight is None else weight.to(rows.dtype)
    if target.is_floating_point():
        counted = rows.new_ones(len(rows), dtype=torch.bool)
        mass = (target.movedim(dim, -1).reshape(rows.shape).to(rows.dtype) * weights).sum(1)
        divisor = counted.sum().to(rows.dtype)
    else:
        labels = target.flatten().long()
        counted = labels != ignore_index
        mass = weights[labels * counted]
        divisor = mass.where(counted, 0).sum()
    peak, mass = rows.amax(1), mass * (1 - smoothing) + smoothing * weights.mean()
    total = (rows - peak[:, None]).exp().sum(1)
    return torch.stack((peak.where(counted, 0), total.where(counted, 1), mass.where(counted, 0))), divisor


def cross_entropy(
    x: Tensor, target: Tensor, weight: Maybe, reduction: str, ignore_index: int, smoothing: float, widens: bool
) -> tuple[Tensor, Tensor, Tensor]:
    logits = widened(x)
    loss = _loss(logits, target, weight, reduction, ignore_index, smoothing)
    with torch.no_grad():
        stats, divisor = _statistics(logits, target, weight, ignore_index, smoothing)
    return loss if widens else loss.to(x.dtype), stats, stats.new_empty(0) if reduction == "none" else divisor


def cross_entropy_backward(
    grad: Tensor, stats: Tensor, divisor: Tensor, x: Tensor, target: Tensor, weight: Maybe, reduction: str,
    ignore_index: int, smoothing: float,
) -> Tensor:  # fmt: skip
    return gradients(lambda x: _loss(x, target, weight, reduction, ignore_index, smoothing), [x], grad)[0].to(x.dtype)


def _transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    return logits * scale if cap is None else (logits * scale / cap).tanh() * cap


def _token_losses(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, scale: float, cap: float | None
) -> Tensor:
    return _loss(_transformed(logits, scale, cap), target, None, "none", ignore_index, smoothing)


def chunk_cross_entropy(
    logits: Tensor, target: Tensor, grad: Maybe, ignore_index: int, smoothing: float, scale: float, cap: float | None,
    overwrite: bool,
) -> Tensor:  # fmt: skip
    options = (target, ignore_index, smoothing, scale, cap)
    losses = _token_losses(widened(logits), *options)
    if overwrite:
        factors = torch.ones_like(losses) if grad is None else grad
        logits.copy_(gradients(lambda x: _token_losses(x, *options), [logits], factors)[0])
    return torch.stack((losses, (target != ignore_index).to(losses.dtype)))


def _through_linear(grad_logits: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    grad_logits = grad_logits.to(x.dtype)
    grads = (grad_logits @ weight, grad_logits.t() @ x, grad_logits.sum(0))
    return tuple(each if want else x.new_empty(0) for each, want in zip(grads, wanted))


def linear_cross_entropy_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, smoothing: float,
    scale: float, cap: float | None, chunk_size: int | None, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    if not any(wanted):
        return tuple(x.new_empty(0) for _ in wanted)
    options = (target, ignore_index, smoothing, scale, cap)
    (grad_logits,) = gradients(lambda each: _token_losses(each, *options), [F.linear(x, weight, bias)], grad)
    return _through_linear(grad_logits, x, weight, wanted)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, smoothing: float, scale: float,
    cap: float | None, chunk_size: int | None, wanted: Sequence[bool], sums: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    options = (target, ignore_index, smoothing, scale, cap)
    losses = _token_losses(widened(F.linear(x, weight, bias)), *options)
    grad_x, grad_weight, grad_bias = linear_cross_entropy_backward(
        torch.ones_like(losses), x, weight, bias, *options, chunk_size, wanted[:3]
    )
    kept = x.new_empty(0)
    if wanted[3]:
        (kept,) = gradients(
            lambda each: _token_losses(each, *options), [F.linear(x, weight, bias)], losses.new_ones(())
        )
        kept = F.pad(kept.to(x.dtype), (0, -len(weight) % 8))
    factors = losses.new_ones(len(kept))
    return losses.sum() if sums else losses, grad_x, widened(grad_weight), widened(grad_bias), kept, factors


def scale(x: Tensor, factor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.where(x == 0, 0, widened(x) * factor).to(dtype or x.dtype)


def _expectation(log_p: Tensor, values: Tensor) -> Tensor:
    """A class of probability 0 adds nothing, although its value may be infinite."""
    p = log_p.exp()
    return (p * values.where(p != 0, 0)).sum(1)


def _counted(target: Tensor, ignore_index: int | None) -> Tensor:
    return torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index


def _softmax_statistics(logits: Tensor, target: Tensor, ignore_index: int | None) -> Tensor:
    """The rows of `statistics.STATISTICS`."""
    counted = _counted(target, ignore_index)
    log_p, peak = logits.log_softmax(1), logits.amax(1)
    rows = (
        log_p.gather(1, (target.long() * counted)[:, None])[:, 0],
        -_expectation(log_p, log_p),
        logits.logsumexp(1),
        logits.mean(1),
        (2 * log_p).logsumexp(1),
        peak,
        (logits - peak[:, None]).logsumexp(1),
    )
    return torch.stack(rows).where(counted, 0)


def chunk_statistics(
    logits: Tensor, target: Tensor, ignore_index: int | None, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    logits = _transformed(widened(logits), scale, cap)
    return _softmax_statistics(logits, target, ignore_index), logits.argmax(1).where(_counted(target, ignore_index), -1)


def head_statistics(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int | None, scale: float, details: bool, powers: Maybe
) -> tuple[Tensor, Tensor, Tensor]:
    logits, counted = widened(x @ weight.t()) * scale, _counted(target, ignore_index)
    stats, top = chunk_statistics(logits, target, ignore_index, 1.0, None)
    if not details:
        stats[[1, 3, 4]], top = 0, torch.full_like(top, -1)
    if powers is None:
        return stats, top, stats.new_empty(0)
    peak, own = logits.amax(1), (widened(x) * widened(weight[target.where(counted, 0)])).sum(1) * scale
    floor = (own - own.abs() * MARGIN).where(counted, torch.inf)
    exponentials = (logits - peak.where(peak > floor + HEADROOM, floor)[:, None]).exp()
    total = exponentials.sum(1)
    is_target = (torch.arange(len(weight), device=x.device) == target[:, None]) & counted[:, None]
    powers.copy_(exponentials - is_target * total[:, None])
    return stats, top, (-scale / total).where(counted, 0)


def _overwrite(out: Tensor, logits: Tensor, gradient: Tensor, scale: float, cap: float | None) -> None:
    out.copy_(gradients(lambda x: _transformed(x, scale, cap), [logits], gradient)[0])


def chunk_statistics_backward(
    logits: Tensor, grads: Tensor, stats: Tensor, target: Tensor, first_class: int, scale: float, cap: float | None
) -> None:
    of_log_prob, of_entropy, of_logsumexp = grads[..., None]
    log_p = _transformed(widened(logits), scale, cap) - stats[5, :, None] - stats[6, :, None]
    is_target = torch.arange(logits.shape[1], device=logits.device) + first_class == target[:, None]
    gradient = log_p.exp() * (of_logsumexp - of_log_prob - of_entropy * (log_p + stats[1, :, None]))
    gradient = gradient.where((log_p.exp() != 0) & grads.any(0)[:, None], 0) + is_target * of_log_prob
    _overwrite(logits, logits, gradient, scale, cap)


def linear_log_probs_backward(
    grads: Tensor, stats: Tensor, kept: Tensor, factors: Tensor, x: Tensor, weight: Tensor, bias: Maybe, target: Tensor,
    ignore_index: int | None, scale: float, cap: float | None, chunk_size: int | None, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    def results(logits: Tensor) -> Tensor:
        return _softmax_statistics(_transformed(logits, scale, cap), target, ignore_index)[:3]

    return _through_linear(gradients(results, [F.linear(x, weight, bias)], grads)[0], x, weight, wanted)


def linear_log_probs(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int | None, scale: float, cap: float | None,
    chunk_size: int | None, kept_tokens: int, with_jacobian: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    stats, top = chunk_statistics(F.linear(x, weight, bias), target, ignore_index, scale, cap)
    jacobian = x.new_empty(0)
    kept = x.new_zeros(min(kept_tokens, len(x)), len(weight) + -len(weight) % 8)  # the backward's reference reads none
    factors = stats.new_zeros(len(kept))
    if with_jacobian:
        operands = (x, weight, bias, target, ignore_index, scale, cap, chunk_size, (True, False, False))
        jacobian = linear_log_probs_backward(torch.eye(3, 1, device=x.device), stats, kept, factors, *operands)[0]
    return *[each.clone() for each in stats[:3]], top, stats.detach(), kept, factors, jacobian


def _log_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    """What the student's distribution is compared with."""
    if beta == 1:
        return log_q
    return ((1 - beta) * log_p.exp() + beta * log_q.exp()).clamp(min=torch.finfo(log_p.dtype).tiny).log()


def chunk_divergence(
    student: Tensor, teacher: Tensor, beta: float, scale: float, cap: float | None, teacher_scale: float,
    teacher_cap: float | None,
) -> Tensor:  # fmt: skip
    """The rows of `divergence.STATISTICS`."""
    student, teacher = _transformed(widened(student), scale, cap), _transformed(teacher, teacher_scale, teacher_cap)
    log_p, log_q = student.log_softmax(1), teacher.log_softmax(1)
    if beta == 0:
        divergence = _expectation(log_q, log_q - log_p)
        from_student = torch.zeros_like(divergence)
    else:
        log_m = _log_mixture(log_p, log_q, beta)
        divergence = from_student = _expectation(log_p, log_p - log_m)
        if beta != 1:
            divergence = (1 - beta) * from_student + beta * _expectation(log_q, log_q - log_m)
    return torch.stack(
        (divergence, -_expectation(log_p, log_p), from_student, student.logsumexp(1), teacher.logsumexp(1))
    )


def chunk_divergence_backward(
    out: Tensor, grad: Tensor, stats: Tensor, student: Tensor, teacher: Tensor, beta: float, scale: float,
    cap: float | None, teacher_scale: float, teacher_cap: float | None,
) -> None:  # fmt: skip
    log_p = _transformed(student, scale, cap) - stats[3, :, None]
    log_q = _transformed(teacher, teacher_scale, teacher_cap) - stats[4, :, None]
    if beta == 0:
        gradient = log_p.exp() - log_q.exp()
    else:
        centred = log_p - _log_mixture(log_p, log_q, beta) - stats[2, :, None]
        gradient = log_p.exp() * centred.where(log_p.exp() != 0, 0) * (1 - beta or 1)
    _overwrite(out, student, (gradient * grad[:, None]).where(grad[:, None] != 0, 0), scale, cap)


def _wide_linear(x: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
    return F.linear(widened(x), widened(weight), None if bias is None else widened(bias))


def linear_divergence(
    x: Tensor, weight: Tensor, bias: Maybe, teacher_x: Tensor, teacher_weight: Tensor, teacher_bias: Maybe, mask: Maybe,
    *options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    teacher = _wide_linear(teacher_x, teacher_weight, teacher_bias).detach()
    stats = chunk_divergence(_wide_linear(x, weight, bias), teacher, *options[:-1])
    stats = stats if mask is None else stats.where(mask, 0)
    return stats[0].clone(), stats.detach()


def linear_divergence_backward(
    grad: Tensor, stats: Tensor, x: Tensor, weight: Tensor, bias: Maybe, teacher_x: Tensor, teacher_weight: Tensor,
    teacher_bias: Maybe, mask: Maybe, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    teacher = _wide_linear(teacher_x, teacher_weight, teacher_bias).detach()
    grad, student = grad if mask is None else grad.where(mask, 0), _wide_linear(x, weight, bias)
    (grad_logits,) = gradients(lambda each: chunk_divergence(each, teacher, *options[:-2])[0], [student], grad)
    return _through_linear(grad_logits, x, weight, options[-1])
