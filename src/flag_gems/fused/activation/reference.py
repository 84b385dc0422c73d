"""The gated activations in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.runtime.dispatch.reference import gradients, widened

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def gated(gate: Tensor, up: Tensor, activation: str, limit: float | None = None) -> Tensor:
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    x, y = widened(gate), widened(up)
    if limit is not None:
        x, y = x.clamp(max=limit), y.clamp(-limit, limit)
    return (ACTIVATIONS[activation](x) * y).to(torch.promote_types(gate.dtype, up.dtype))


def gated_into(gate: Tensor, up: Tensor, activation: str, limit: float | None, result: Tensor) -> None:
    result.copy_(gated(gate, up, activation, limit))


def gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, limit: float | None, recompute: bool
) -> tuple[Tensor, ...]:
    product = gated(gate, up, activation, limit)
    grads = gradients(lambda x, y: gated(x, y, activation, limit), torch.broadcast_tensors(gate, up), grad)
    return *(each.to(product.dtype) for each in grads), product if recompute else product.new_empty(0)


def packed_gated(x: Tensor, activation: str) -> Tensor:
    gate, up = x.unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
    return gated(gate, up, activation)


def packed_gated_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    return gradients(lambda x: packed_gated(x, activation), [x], grad)[0].to(x.dtype)


def packed_gated_recompute(grad: Tensor, x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return packed_gated_backward(grad, x, activation), packed_gated(x, activation)
