"""The fused losses in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.runtime.dispatch.reference import gradients, widened

Maybe = Tensor | None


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


def _token_losses(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, cap: float | None) -> Tensor:
    return _loss(logits if cap is None else (logits / cap).tanh() * cap, target, None, "none", ignore_index, smoothing)


def chunk_cross_entropy(
    logits: Tensor, target: Tensor, grad: Maybe, ignore_index: int, smoothing: float, cap: float | None, overwrite: bool
) -> Tensor:
    losses = _token_losses(widened(logits), target, ignore_index, smoothing, cap)
    if overwrite:
        scale = torch.ones_like(losses) if grad is None else grad
        logits.copy_(gradients(lambda x: _token_losses(x, target, ignore_index, smoothing, cap), [logits], scale)[0])
    return torch.stack((losses, (target != ignore_index).to(losses.dtype)))


def linear_cross_entropy_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, smoothing: float,
    cap: float | None, chunk_size: int | None, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    if not any(wanted):
        return tuple(x.new_empty(0) for _ in wanted)
    logits = F.linear(x, weight, bias)
    (grad_logits,) = gradients(lambda each: _token_losses(each, target, ignore_index, smoothing, cap), [logits], grad)
    grad_logits = grad_logits.to(x.dtype)
    grads = (grad_logits @ weight, grad_logits.t() @ x, grad_logits.sum(0))
    return tuple(each if want else x.new_empty(0) for each, want in zip(grads, wanted))


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, smoothing: float, cap: float | None,
    chunk_size: int | None, wanted: Sequence[bool], sums: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    losses = _token_losses(widened(F.linear(x, weight, bias)), target, ignore_index, smoothing, cap)
    grad_x, grad_weight, grad_bias = linear_cross_entropy_backward(
        torch.ones_like(losses), x, weight, bias, target, ignore_index, smoothing, cap, chunk_size, wanted
    )
    return losses.sum() if sums else losses, grad_x, widened(grad_weight), widened(grad_bias)


def scale(x: Tensor, factor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.where(x == 0, 0, widened(x) * factor).to(dtype or x.dtype)
