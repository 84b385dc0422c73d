"""The fused norms in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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
    by_group = (len(x), *[1] * (x.ndim - 2), x.shape[-1])
    weight, bias = (each.reshape(by_group) if each is not None and each.ndim == 2 else each for each in (weight, bias))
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


GATE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "swish": F.silu, "sigmoid": torch.sigmoid}


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Maybe, eps: float, activation: str, norm_before_gate: bool, group_size: int
) -> Tensor:
    activated = GATE_ACTIVATIONS[activation](widened(gate))
    y = widened(x) if norm_before_gate else widened(x) * activated
    y = F.rms_norm(y.unflatten(-1, (x.shape[-1] // group_size, group_size)), (group_size,), eps=eps).flatten(-2)
    y = y * activated if norm_before_gate else y
    return (y if weight is None else y * weight).to(x.dtype)


def gated_rms_norm_backward(grad: Tensor, x: Tensor, gate: Tensor, weight: Maybe, *options: Any) -> tuple[Tensor, ...]:
    def forward(x: Tensor, gate: Tensor, w: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, None if weight is None else w, *options)

    inputs = [x, gate, x.new_empty(0) if weight is None else weight]
    return tuple(each.to(like.dtype) for each, like in zip(gradients(forward, inputs, grad), inputs))
