"""A gated MLP of plain linear layers as one step of autograd, with its activation in the matmuls' epilogues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from flag_gems.fused.activation.gated import gated
from flag_gems.fused.binding import autograd_function, needs_grad
from flag_gems.fused.matmul.fused_gemm import is_faster_fused
from flag_gems.fused.matmul.gated import gated_linear, gated_linear_backward
from flag_gems.models.projections import as_matrix, runs_as_given, saved_input, to_save


def _gate_and_up(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return weights if len(weights) == 2 else weights[0].chunk(2)


def _run(x: Tensor, activation: str, down: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gate, product = gated_linear(as_matrix(x), *_gate_and_up(weights), activation)
    return linear(product.view(*x.shape[:-1], -1), down).detach(), gate, product


def _forward(ctx: Any, x: Tensor, activation: str, down: Tensor, *weights: Tensor) -> Tensor:
    y, gate, product = _run(x, activation, down, *weights)
    ctx.save_for_backward(*to_save(ctx, x), gate, product, down, *weights)
    ctx.activation = activation
    return y


def _differentiable_backward(ctx: Any, grad: Tensor, x: Tensor, down: Tensor, *weights: Tensor) -> tuple[Any, ...]:
    """For `create_graph=True`. The saved gate and product have no history, so this starts from the input again."""
    x, down, *own = (each.view_as(each) for each in (x, down, *weights))  # so that each gets its own part only
    y = linear(gated(*[linear(x, each) for each in _gate_and_up(own)], ctx.activation, None), down)
    wanted = [each for each, needs in zip((x, None, down, *own), ctx.needs_input_grad) if needs]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=True))
    return tuple([next(found) if needs else None for needs in ctx.needs_input_grad])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed, saved = ctx.needs_input_grad, ctx.saved_tensors
    gate, product, down, *weights = saved[3:]
    if torch.is_grad_enabled():
        return _differentiable_backward(ctx, grad, saved_input(ctx, saved), down, *weights)
    shape, grad = saved[0].shape, as_matrix(grad).contiguous()
    grad_down = grad.t() @ product if needed[2] else None
    if not (needed[0] or any(needed[3:])):
        return None, None, grad_down, *[None] * len(weights)
    grads = gated_linear_backward(grad, down, gate, product, ctx.activation).chunk(len(weights), 1)
    grad_x = None
    if needed[0]:
        grad_x = (grads[0] @ weights[0]).to(grad.dtype)  # a backward pass may run under autocast
        grad_x = (grad_x.addmm_(grads[1], weights[1]) if len(weights) == 2 else grad_x).view(shape)
    x: Any = as_matrix(saved_input(ctx, saved)) if any(needed[3:]) else None
    return grad_x, None, grad_down, *[each.t() @ x if needs else None for each, needs in zip(grads, needed[3:])]


_mlp = autograd_function("fused_mlp", _forward, _backward)


def fused_mlp(x: Tensor, layers: Sequence[Any], activation: str, down: nn.Module) -> Tensor | None:
    """`down(activation(gate(x)) * up(x))`, or None where that is not the faster way.

    `layers` are gate and up, or one layer that gives both in that order.
    """
    every: list[Any] = [down, *layers]
    if not (runs_as_given(x, every) and all(each.bias is None for each in every)):
        return None
    operands = [each.weight for each in every]
    halves = _gate_and_up(operands[1:])
    fits = x.ndim and halves[0].shape == halves[-1].shape == operands[0].shape[::-1] and x.shape[-1] == len(operands[0])
    if not (fits and len(halves) == 2 and is_faster_fused("gated", x, *halves) and operands[0].is_contiguous()):
        return None
    return _mlp(x, activation, *operands) if needs_grad(x, *operands) else _run(x, activation, *operands)[0]
