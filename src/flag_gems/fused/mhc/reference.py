"""The mHC ops in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened

CONVERGED = 1e-12  # of the first squared residual. Steps beyond it would only amplify float32's rounding


def _projected(streams: Tensor, weight: Tensor, rms_eps: float) -> Tensor:
    x = widened(streams).flatten(1)
    return x @ weight.to(x.dtype).t() * (x.square().mean(1, keepdim=True) + rms_eps).rsqrt()


def _merged(streams: Tensor, logits: Tensor, eps: float) -> Tensor:
    return ((logits.sigmoid() + eps)[:, :, None] * streams).sum(1).to(streams.dtype)


def mhc_pre(
    streams: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, rms_eps: float, pre_eps: float, sinkhorn_eps: float,
    post_factor: float, steps: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    count = streams.shape[1]
    parts = zip(*(each.split([count, count, count**2], -1) for each in (_projected(streams, weight, rms_eps), bias)))
    pre, post, mix = (part * scale + shift for (part, shift), scale in zip(parts, scales))
    mix = mix.unflatten(1, (count, count)).softmax(2) + sinkhorn_eps
    for dim in [1, *[2, 1] * (steps - 1)]:
        mix = mix / (mix.sum(dim, keepdim=True) + sinkhorn_eps)
    return post.sigmoid() * post_factor, mix, _merged(streams, pre, pre_eps)


def mhc_head(
    streams: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, rms_eps: float, pre_eps: float, result: Tensor
) -> None:
    result.copy_(_merged(streams, _projected(streams, weight, rms_eps) * scales + bias, pre_eps))


def mhc_post(streams: Tensor, x: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    wide = widened(streams)
    return (post[:, :, None] * widened(x)[:, None] + mix.to(wide.dtype).mT @ wide).to(streams.dtype)


def sinkhorn(logits: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    exps = result = widened(logits).exp()
    for dim in [1, 2] * steps:
        result = result / result.sum(dim, keepdim=True)
    return result.to(logits.dtype, copy=True), exps.to(logits.dtype)


def sinkhorn_backward(result: Tensor, grad: Tensor, steps: int) -> Tensor:
    matrix, grad, count = widened(result), widened(grad), result.shape[1]

    def times(vector: Tensor) -> Tensor:
        weighted = matrix * (vector[:, :count, None] + vector[:, None, count:])
        return torch.cat([weighted.sum(2), weighted.sum(1)], 1)

    residual = direction = torch.cat([(matrix * grad).sum(2), (matrix * grad).sum(1)], 1)
    solution, norm = torch.zeros_like(residual), residual.square().sum(1, keepdim=True)
    floor = CONVERGED * norm
    for _ in range(steps):
        product, goes_on = times(direction), norm > floor
        rate = torch.where(goes_on, norm / (direction * product).sum(1, keepdim=True), 0)
        solution, residual = solution + rate * direction, residual - rate * product
        norm, earlier = residual.square().sum(1, keepdim=True), norm
        direction = residual + torch.where(goes_on, norm / earlier, 0) * direction
    return (grad - solution[:, :count, None] - solution[:, None, count:]) * matrix
