"""Linear layers that share an input, with their adapters, as one node of the autograd graph.

The node keeps the input, the dropout masks and a [tokens, rank] matrix for each adapter. An input that is a gated
activation is computed again instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.engines import random
from flag_gems.fused.activation.gated import gated, gated_backward, packed_gated, packed_gated_recompute
from flag_gems.fused.binding import autograd_function, needs_grad
from flag_gems.fused.lora import high_rank, matmul, products, reference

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
    dtype: torch.dtype  # of the input as stock hands it to dropout, which decides the masks
    scale: float
    dropout: float


class _Call(NamedTuple):
    outs: list[Tensor]
    hidden: Tensor
    masks: Maybe
    ops: ModuleType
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


def _ops_for(rank: int, dtype: torch.dtype, *operands: Tensor) -> tuple[ModuleType, bool]:
    """The module that computes the adapters' products in `dtype`, and whether that rounds them to bfloat16."""
    is_ordinary = all(each.dtype is dtype for each in operands) and high_rank.is_high(rank, dtype)
    return high_rank if is_ordinary else products, dtype is torch.bfloat16


def _shrink(
    ops: ModuleType, x: Tensor, downs: list[Tensor], settings: Settings, rounds: bool
) -> tuple[Tensor, Maybe, float]:
    """`hidden`, the dropout masks, and the scale with dropout's."""
    masks, scale = None, settings.scale / (1 - settings.dropout)
    if settings.dropout:
        draw = products.dropout_masks if random.matches_stock() else reference.dropout_masks
        masks = draw(x, len(downs), settings.dropout, settings.dtype)
    return ops.shrink([x], downs, masks, scale, False, rounds), masks, scale


def _write(ops: ModuleType, outs: list[Tensor], x: Tensor, layers: Sequence[Any], hidden: Tensor, rounds: bool) -> None:
    adapted = [i for i, layer in enumerate(layers) if layer.down is not None]
    weights, ups = [layers[i].weight for i in adapted], [layers[i].up for i in adapted]
    for is_fused in matmul.choices([x], weights, [each.shape[0] for each in weights], hidden.shape[2]):
        for i, ((weight, bias, _, up), out) in enumerate(zip(layers, outs)):
            if is_fused and up is not None:
                matmul.matmul(out, [x], [weight], bias, hidden.narrow(0, adapted.index(i), 1), [up], True, rounds)
            elif bias is None:
                torch.mm(x, weight.t(), out=out)
            else:
                torch.addmm(bias, x, weight.t(), out=out)
        if not is_fused:
            ops.expand([outs[i] for i in adapted], hidden, ups, None, True, rounds)


def _input_gradient(
    ops: ModuleType, grads: list[Tensor], weights: list[Tensor], hidden: Tensor, downs: list[Tensor], masks: Maybe,
    rounds: bool,
) -> Tensor:  # fmt: skip
    width, may_fuse = weights[0].shape[1], masks is None and ops is not reference
    for is_fused in matmul.choices(grads, weights, [width], hidden.shape[2]) if may_fuse else (False,):
        if is_fused:
            result = grads[0].new_empty(hidden.shape[1], width)
            matmul.matmul(result, grads, weights, None, hidden, downs, False, rounds)
        else:
            # A backward pass may run under autocast although its forward did not.
            result = torch.mm(grads[0], weights[0]).to(grads[0].dtype)
            for grad, weight in zip(grads[1:], weights[1:]):
                result.addmm_(grad, weight)
            ops.expand([result], hidden, downs, masks, False, rounds)
    return result


def _attach(ctx: Any, call: _Call, x: Tensor, second: Maybe, *parameters: Maybe) -> tuple[Tensor, ...]:
    ctx.save_for_backward(call.hidden, call.masks, x, second, *parameters)
    ctx.set_materialize_grads(False)
    ctx.options = call[3:]
    # Autograd forbids writing to a view that a `Function` returns, and `detach` makes it none.
    return tuple([out.view(*x.shape[:-1], out.shape[1]).detach() for out in call.outs])


def _backward(ctx: Any, *given: Maybe) -> tuple[Maybe, ...]:
    hidden, masks, x, second, *parameters = ctx.saved_tensors
    (ops, scale, rounds, activation), needed = ctx.options, ctx.needs_input_grad[3:]
    weights, downs, ups = parameters[::4], parameters[2::4], parameters[3::4]
    adapted = [i for i, down in enumerate(downs) if down is not None]
    downs, ups = [downs[i] for i in adapted], [ups[i] for i in adapted]
    grads = [
        x.new_zeros(hidden.shape[1], weight.shape[0]) if grad is None else _as_matrix(grad)
        for grad, weight in zip(given, weights)
    ]
    adapter_grads = [grads[i] for i in adapted]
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
        grad_x = _input_gradient(ops, grads, weights, grad_hidden, downs, masks, rounds)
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


def _add(
    ctx: Any, result: Tensor, x: Tensor, down: Tensor, up: Tensor, settings: Settings, dtype: torch.dtype
) -> Tensor:
    ops, rounds = _ops_for(settings.rank, dtype, x, result)
    hidden, masks, scale = _shrink(ops, _as_matrix(x), [down], settings, rounds)
    out = ops.expanded(_as_matrix(result.contiguous()), True, hidden, [up], None, True, rounds)
    ctx.save_for_backward(hidden, masks, x, down, up)
    ctx.options = ops, scale, rounds
    return out.view(result.shape).detach()


def _add_backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    hidden, masks, x, down, up = ctx.saved_tensors
    (ops, scale, rounds), needed, xs, grads = ctx.options, ctx.needs_input_grad, [_as_matrix(x)], [_as_matrix(grad)]
    if torch.is_grad_enabled():
        ops = reference
        hidden = ops.shrink(xs, [down], masks, scale, False, rounds)
    grad_hidden, grad_x = ops.shrink(grads, [up], None, scale, True, rounds), None
    if needed[1]:
        grad_x = ops.expanded(xs[0], False, grad_hidden, [down], masks, False, rounds).view(x.shape)
    grad_down = ops.weight_gradients(xs, grad_hidden, [down], masks, False, rounds)[0] if needed[2] else None
    grad_up = ops.weight_gradients(grads, hidden, [up], None, True, rounds)[0] if needed[3] else None
    return grad, grad_x, grad_down, grad_up, None, None


_node = autograd_function("lora_linear", _attach, _backward)
# (result, x, down, up, settings, dtype): adds an adapter to the result of a base layer that ran by itself.
add_adapter = autograd_function("add_adapter", _add, _add_backward)


def lora_linear(
    layers: Sequence[Layer], settings: Settings, dtype: torch.dtype, x: Tensor, second: Maybe, activation: str | None
) -> Sequence[Tensor]:
    """Each layer applied to `x`, or to `activation(x) * second`, or to that of the halves of `x`.

    The adapters compute in `dtype`, or more precisely.
    """
    parameters = [each for layer in layers for each in layer]
    adapters: list[Any] = [layer for layer in layers if layer.down is not None]
    ops, rounds = _ops_for(settings.rank, dtype, x)
    with torch.no_grad():
        matrix = _as_matrix(_input(x, second, activation))
        hidden, masks, scale = _shrink(ops, matrix, [each.down for each in adapters], settings, rounds)
    outs = [matrix.new_empty(matrix.shape[0], layer.weight.shape[0]) for layer in layers]
    # The node comes before its results are computed. A checkpoint's recomputation ends at the last tensor that is
    # saved, so it never runs the matmuls of a block's last layer.
    if needs_grad(x, second, *parameters):
        results = _node(_Call(outs, hidden, masks, ops, scale, rounds, activation), x, second, *parameters)
    else:
        results = [out.view(*x.shape[:-1], out.shape[1]) for out in outs]
    with torch.no_grad():
        _write(ops, outs, matrix, layers, hidden, rounds)
    return results
