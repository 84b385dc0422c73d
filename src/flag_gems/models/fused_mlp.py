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
from flag_gems.fused.matmul.merged import summed_matmul
from flag_gems.models.patching import is_ours, is_plain_linear
from flag_gems.models.projections import as_matrix, cast_operands, input_gradient, runs_as_given, saved_input, to_save


def _gate_and_up(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return weights if len(weights) == 2 else weights[0].chunk(2)


def _run(x: Tensor, residual: Tensor | None, activation: str, down: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    gate, product = gated_linear(as_matrix(x), *_gate_and_up(weights), activation)
    if residual is not None and is_faster_fused("residual", (product, down), down.shape[:1], down.shape[1]):
        y = summed_matmul([product], [down.t()], as_matrix(residual)).view(x.shape)
    else:
        y = linear(product.view(*x.shape[:-1], -1), down)
        y = y if residual is None else y + residual  # not in place: selective checkpointing may keep `y`
    return y.detach(), gate, product


def _forward(ctx: Any, x: Tensor, residual: Tensor | None, activation: str, down: Tensor, *weights: Tensor) -> Tensor:
    y, gate, product = _run(x, residual, activation, down, *weights)
    ctx.save_for_backward(*to_save(ctx, x), gate, product, down, *weights)
    ctx.activation = activation
    return y


def _differentiable_backward(ctx: Any, grad: Tensor, x: Tensor, down: Tensor, *weights: Tensor) -> list[Any]:
    """For `create_graph=True`. The saved gate and product have no history, so this starts from the input again."""
    x, down, *own = (each.view_as(each) for each in (x, down, *weights))  # so that each gets its own part only
    y = linear(gated(*[linear(x, each) for each in _gate_and_up(own)], ctx.activation, None), down)
    wanted = [each for each in (x, down, *own) if each.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=True) if wanted else ())
    return [next(found) if each.requires_grad else None for each in (x, down, *own)]


def _gradients(ctx: Any, grad: Tensor, needed: Sequence[bool]) -> list[Any]:
    """Of the input, the down weight and the other weights."""
    saved = ctx.saved_tensors
    gate, product, down, *weights = saved[3:]
    if torch.is_grad_enabled():
        return _differentiable_backward(ctx, grad, saved_input(ctx, saved), down, *weights)
    shape, grad = saved[0].shape, as_matrix(grad).contiguous()
    grad_down = grad.t() @ product if needed[1] else None
    if not (needed[0] or any(needed[2:])):
        return [None, grad_down, *[None] * len(weights)]
    grads = gated_linear_backward(grad, down, gate, product, ctx.activation).chunk(len(weights), 1)
    grad_x = input_gradient(grads, weights).view(shape) if needed[0] else None
    x: Any = as_matrix(saved_input(ctx, saved)) if any(needed[2:]) else None
    return [grad_x, grad_down, *[each.t() @ x if needs else None for each, needs in zip(grads, needed[2:])]]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    grad_x, *others = _gradients(ctx, grad, (needed[0], *needed[3:]))
    return grad_x, grad if needed[1] else None, None, *others


_mlp = autograd_function("fused_mlp", _forward, _backward)


def fused_mlp(
    x: Tensor, layers: Sequence[Any], activation: str, down: nn.Module, residual: Tensor | None
) -> Tensor | None:
    """`down(activation(gate(x)) * up(x)) + residual`, or None where that is not the faster way.

    `layers` are gate and up, or one layer that gives both in that order. `residual` is contiguous, and like `x`.
    """
    every: list[Any] = [down, *layers]
    if torch.compiler.is_compiling() or not is_ours(x):
        return None
    if not (all(is_plain_linear(each) and each.bias is None for each in every) and x.numel() and x.is_contiguous()):
        return None
    weights, (hidden, width) = [each.weight for each in every], down.weight.shape  # type: ignore[misc]
    if x.shape[-1:] != (hidden,) or any(each.shape != (2 * width // len(layers), hidden) for each in weights[1:]):
        return None
    if not runs_as_given(x, every):
        cast = None if residual is not None else cast_operands(x, every, "gated", [2 * width], hidden)
        if cast is None:
            return None
        x, weights = cast[0], cast[1::2]
    if not is_faster_fused("gated", (as_matrix(x), *weights), [2 * width], hidden):
        return None
    operands = (x, residual, activation, *weights)
    return _mlp(*operands) if needs_grad(*operands) else _run(x, residual, activation, *weights)[0]
