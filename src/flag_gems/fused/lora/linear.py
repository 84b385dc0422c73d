"""Linear layers that share an input, with their adapters, as one node of the autograd graph.

The node keeps the input, the dropout masks and a [tokens, rank] matrix for each adapter. An input that is a gated
activation is computed again instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.engines import random
from flag_gems.fused.activation.gated import gated, gated_backward, packed_gated, packed_gated_recompute
from flag_gems.fused.binding import autograd_function, needs_grad
from flag_gems.fused.lora import products, reference

Maybe = Tensor | None


class Layer(NamedTuple):
    """`linear(x, weight, bias) + scale * dropout(x) @ down^T @ up^T`, or only the first term."""

    weight: Tensor
    bias: Maybe
    down: Maybe = None  # PEFT's lora_A
    up: Maybe = None


class Settings(NamedTuple):
    """What the adapters of a group have in common."""

    rank: int
    dtype: torch.dtype
    scale: float
    dropout: float


class _Call(NamedTuple):
    outs: list[Tensor]
    hidden: Tensor
    masks: Maybe
    scale: float
    rounds: bool
    activation: str | None


def _as_matrix(x: Tensor) -> Tensor:
    matrix = x.reshape(-1, x.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _input(x: Tensor, second: Maybe, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return packed_gated(x, activation) if second is None else gated(x, second, activation, None)


def _input_backward(grad: Tensor, x: Tensor, second: Maybe, activation: str | None) -> tuple[Tensor, Maybe, Tensor]:
    """The gradients of both operands, and the layers' input."""
    if activation is None:
        return grad, None, x
    if second is None:
        grad, product = packed_gated_recompute(grad, x, activation)
        return grad, None, product
    return gated_backward(grad, x, second, activation, None, True)


def _attach(ctx: Any, call: _Call, x: Tensor, second: Maybe, *parameters: Maybe) -> tuple[Tensor, ...]:
    ctx.save_for_backward(call.hidden, call.masks, x, second, *parameters)
    ctx.set_materialize_grads(False)
    ctx.options = call[3:]
    # Autograd forbids writing to a view that a `Function` returns, and `detach` makes it none.
    return tuple([out.view(*x.shape[:-1], out.shape[1]).detach() for out in call.outs])


def _backward(ctx: Any, *given: Maybe) -> tuple[Maybe, ...]:
    hidden, masks, x, second, *parameters = ctx.saved_tensors
    (scale, rounds, activation), needed = ctx.options, ctx.needs_input_grad[3:]
    weights, downs, ups = parameters[::4], parameters[2::4], parameters[3::4]
    adapted = [i for i, down in enumerate(downs) if down is not None]
    downs, ups = [downs[i] for i in adapted], [ups[i] for i in adapted]
    grads = [
        x.new_zeros(hidden.shape[1], weight.shape[0]) if grad is None else _as_matrix(grad)
        for grad, weight in zip(given, weights)
    ]
    adapter_grads, ops = [grads[i] for i in adapted], products
    if torch.is_grad_enabled():  # for a second derivative
        ops = reference
        hidden = ops.shrink([_as_matrix(_input(x, second, activation))], downs, masks, scale, False, rounds)
    grad_hidden = ops.shrink(adapter_grads, ups, None, scale, True, rounds)
    results: list[Maybe] = [None] * len(parameters)
    if any(needed[3::4]):
        for i, each in zip(adapted, ops.weight_gradients(adapter_grads, hidden, ups, None, True, rounds)):
            results[4 * i + 3] = each

    grad_x: Any = None
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        # A backward pass may run under autocast although its forward did not.
        grad_x = torch.mm(grads[0], weights[0]).to(x.dtype)
        for grad, weight in zip(grads[1:], weights[1:]):
            grad_x.addmm_(grad, weight)
        ops.expand([grad_x], grad_hidden, downs, masks, False, rounds)
        grad_x, second, x = _input_backward(grad_x.view(*x.shape[:-1], grad_x.shape[1]), x, second, activation)
    else:
        x, second = _input(x, second, activation), None

    x = _as_matrix(x)
    if any(needed[2::4]):
        for i, each in zip(adapted, ops.weight_gradients([x], grad_hidden, downs, masks, False, rounds)):
            results[4 * i + 2] = each
    for i, grad in enumerate(grads):
        results[4 * i] = grad.t() @ x if needed[4 * i] else None
        results[4 * i + 1] = grad.sum(0) if needed[4 * i + 1] else None
        if given[i] is None:  # an optimizer skips the parameters of a layer whose result was not used
            results[4 * i : 4 * i + 4] = [None] * 4
    return None, grad_x, second, *results


_node = autograd_function("lora_linear", _attach, _backward)


def lora_linear(
    layers: Sequence[Layer], settings: Settings, rounds: bool, x: Tensor, second: Maybe, activation: str | None
) -> Sequence[Tensor]:
    """Each layer applied to `x`, or to `activation(x) * second`, or to that of the halves of `x`.

    With `rounds`, the adapters compute in bfloat16.
    """
    parameters = [each for layer in layers for each in layer]
    adapters: list[Any] = [layer for layer in layers if layer.down is not None]
    trains, masks, scale = needs_grad(x, second, *parameters), None, settings.scale
    with torch.no_grad():
        matrix = _as_matrix(_input(x, second, activation))
        if settings.dropout:
            ops = products if random.matches_stock() else reference
            masks = ops.dropout_masks(matrix, len(adapters), settings.dropout, settings.dtype)
            scale /= 1 - settings.dropout
        hidden = products.shrink([matrix], [each.down for each in adapters], masks, scale, False, rounds)
    outs = [matrix.new_empty(matrix.shape[0], layer.weight.shape[0]) for layer in layers]
    # The node comes before its results are computed. A checkpoint's recomputation ends at the last tensor that is
    # saved, so it never runs the matmuls of a block's last layer.
    if trains:
        results = _node(_Call(outs, hidden, masks, scale, rounds, activation), x, second, *parameters)
    else:
        results = [out.view(*x.shape[:-1], out.shape[1]) for out in outs]
    with torch.no_grad():
        for layer, out in zip(layers, outs):
            if layer.bias is None:
                torch.mm(matrix, layer.weight.t(), out=out)
            else:
                torch.addmm(layer.bias, matrix, layer.weight.t(), out=out)
    adapted = [out for layer, out in zip(layers, outs) if layer.down is not None]
    products.expand(adapted, hidden, [each.up for each in adapters], None, True, rounds)
    return results
