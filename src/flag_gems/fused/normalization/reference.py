"""The fused norms in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.runtime.dispatch.reference import gradients, widened

STYLES = ("rms", "llama", "gemma", "layer")
Maybe = Tensor | None


def sum_and_norm(
    x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, eps: float, style: str
) -> tuple[Tensor, Tensor]:
    if style not in STYLES:
        raise ValueError(f"the style must be one of {', '.join(STYLES)}, not {style!r}")
    total = x if residual is None else x + residual
    y, dtype = widened(total), total.dtype
    if style == "layer":  # the shift makes a constant row exactly 0
        y = F.layer_norm(y - y[..., :1].detach(), y.shape[-1:], eps=eps)
    else:
        y = F.rms_norm(y, y.shape[-1:], eps=eps)
    if style == "llama" and weight is not None:
        y, dtype = y.to(dtype).to(y.dtype), torch.promote_types(dtype, weight.dtype)
    if weight is not None:
        y = y * (widened(weight) + 1 if style == "gemma" else weight)
    return (y if bias is None else y + bias).to(dtype), total


def norm(x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, eps: float, style: str) -> Tensor:
    return sum_and_norm(x, residual, weight, bias, eps, style)[0]


def norm_into(x: Tensor, weight: Maybe, eps: float, style: str, result: Tensor) -> None:
    result.copy_(norm(x, None, weight, None, eps, style))


def add_rms_norm_inplace(x: Tensor, residual: Tensor, weight: Maybe, eps: float) -> None:
    out, total = sum_and_norm(x, residual, weight, None, eps, "rms")
    x.copy_(out)
    residual.copy_(total)


def norm_backward(
    grad: Tensor, grad_total: Maybe, x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, eps: float, style: str
) -> tuple[Tensor, ...]:
    total = x if residual is None else x + residual

    def forward(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return norm(x, None, None if weight is None else w, None if bias is None else b, eps, style)

    parameters = [total.new_empty(0) if each is None else each for each in (weight, bias)]
    grad_x, *others = gradients(forward, [total, *parameters], grad)
    grad_x = grad_x if grad_total is None else grad_x + grad_total
    return grad_x.to(total.dtype), *[other.to(each.dtype) for each, other in zip(parameters, others)]
