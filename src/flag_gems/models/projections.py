"""Backward passes that span plain linear layers, for training. Each has an eager equivalent for all other cases."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from flag_gems.fused.activation.gated import gated, gated_backward, packed_gated, packed_gated_recompute
from flag_gems.fused.binding import autocast, autograd_function
from flag_gems.fused.matmul.fused_gemm import is_faster_at, is_faster_fused
from flag_gems.fused.matmul.merged import merged_linear, summed_matmul
from flag_gems.fused.normalization.norm import norm
from flag_gems.models import lora
from flag_gems.models.patching import is_ours, is_plain_linear
from flag_gems.runtime.adapters.torch_private import version_of


class _Normed(NamedTuple):
    """How a tensor came from a norm, whose own backward keeps these tensors anyway."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    style: str

    def __reduce__(self) -> Any:
        """A tensor is saved with its attributes. This one becomes an empty value that `torch.load` accepts."""
        return collections.OrderedDict, ()


def _are_plain(x: Tensor, layers: Sequence[Any]) -> bool:
    """`torch.compile` does better without us."""
    return is_ours(x) and not torch.compiler.is_compiling() and all(map(is_plain_linear, layers))


def cast_operands(x: Tensor, layers: Sequence[Any], name: str, widths: Sequence[int], k: int) -> Any:
    """Under autocast, `x` and each weight and bias in its dtype, if the `FusedGemm` called `name` then pays."""
    if not (_are_plain(x, layers) and x.numel() and x.ndim and torch.is_autocast_enabled(x.device.type)):
        return None
    operands = [x, *[each for layer in layers for each in (layer.weight, layer.bias)]]
    if not all(each is None or each.dtype in (torch.float32, torch.bfloat16) for each in operands):
        return None
    is_faster = is_faster_at(name, x, torch.get_autocast_dtype(x.device.type), x.numel() // x.shape[-1], widths, k)
    return autocast(*operands) if is_faster else None


def runs_as_given(x: Tensor, layers: Sequence[Any]) -> bool:
    """Whether these are plain linear layers whose operands nothing casts."""
    if not _are_plain(x, layers):
        return False
    if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) is not x.dtype:
        return False
    return all(each is None or each.dtype is x.dtype for layer in layers for each in (layer.weight, layer.bias))


def _trains(x: Tensor, *layers: nn.Module) -> bool:
    return runs_as_given(x, layers) and x.requires_grad and torch.is_grad_enabled()


def mark_recomputable(normed: Tensor, x: Tensor, weight: Any, bias: Any, eps: float, style: str) -> None:
    """If the result of this norm goes to `project`, its backward recomputes it, to save memory."""
    if _trains(normed):
        normed.gems_normed = _Normed(x, weight, bias, eps, style)  # type: ignore[attr-defined]


def to_save(ctx: Any, x: Tensor | None) -> tuple[Tensor | None, ...]:
    """Three tensors to save first, from which `saved_input` gives `x` again."""
    normed = getattr(x, "gems_normed", None) if x is not None and not version_of(x) else None
    ctx.norm_options = normed and (normed.eps, normed.style)
    return normed[:3] if normed else (x, None, None)


def saved_input(ctx: Any, saved: Sequence[Any]) -> Tensor:
    return norm(saved[0], None, *saved[1:3], *ctx.norm_options) if ctx.norm_options else saved[0]


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _parameter_gradients(grad: Tensor, x: Tensor, needed: tuple[bool, ...]) -> list[Tensor | None]:
    return [grad.t() @ as_matrix(x) if needed[0] else None, grad.sum(0) if needed[1] else None]


def input_gradient(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The sum of each `grad @ weight`."""
    depth = sum([len(each) for each in weights])
    if not torch.is_grad_enabled() and is_faster_fused("summed", (*grads, *weights), weights[0].shape[1:], depth):
        return summed_matmul(grads, weights, None)
    total = (grads[0] @ weights[0]).to(grads[0].dtype)  # a backward pass may run under autocast
    for grad, weight in zip(grads[1:], weights[1:]):
        total.addmm_(grad, weight)
    return total


def _linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    if x.ndim and x.is_contiguous() and x.numel() and all(each is None for each in biases):
        rows, widths = as_matrix(x), [len(each) for each in weights]
        if is_faster_fused("merged", (rows, *weights), widths, x.shape[-1]):
            return [each.view(*x.shape[:-1], -1) for each in merged_linear(rows, weights)]
    return [linear(x, weight, bias) for weight, bias in zip(weights, biases)]


def _shared_forward(ctx: Any, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    weights = parameters[::2]
    ctx.save_for_backward(*to_save(ctx, x if any(ctx.needs_input_grad[1::2]) else None), *weights)
    ctx.shape = x.shape
    ctx.set_materialize_grads(False)  # an optimizer skips the parameters of a layer whose result was not used
    return tuple(map(_own_tensor, _linears(x, weights, parameters[1::2])))


def _shared_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad
    x, used = saved_input(ctx, saved), {i: as_matrix(each) for i, each in enumerate(grads) if each is not None}
    results: list[Tensor | None] = [None] * len(needed)
    if used:
        results[0] = input_gradient([*used.values()], [saved[3 + i] for i in used]).view(ctx.shape)
    for i, grad in used.items():
        results[2 * i + 1 : 2 * i + 3] = _parameter_gradients(grad, x, needed[2 * i + 1 :])
    return tuple(results)


def _gated_forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    ctx.save_for_backward(gate, up, weight)
    ctx.activation = activation
    return _own_tensor(linear(gated(gate, up, activation, None), weight, bias))


def _gated_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    gate, up, weight = ctx.saved_tensors
    needed, grad = ctx.needs_input_grad[2:], as_matrix(grad)
    grad_gate, grad_up, product = gated_backward(
        (grad @ weight).view(gate.shape), gate, up, ctx.activation, None, needed[0]
    )
    return grad_gate, grad_up, *_parameter_gradients(grad, product, needed), None


def _packed_forward(ctx: Any, packed: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    ctx.save_for_backward(packed, weight)
    ctx.activation = activation
    return _own_tensor(linear(packed_gated(packed, activation), weight, bias))


def _packed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (packed, weight), grad = ctx.saved_tensors, as_matrix(grad)
    grad_product = (grad @ weight).view(*packed.shape[:-1], weight.shape[1])
    grad_packed, product = packed_gated_recompute(grad_product, packed, ctx.activation)
    return grad_packed, *_parameter_gradients(grad, product, ctx.needs_input_grad[1:]), None


def _own_tensor(result: Tensor) -> Tensor:
    """With a bias, `linear` returns a view, and autograd forbids writing to a view that a `Function` returns."""
    return result.detach()


_shared_linear = autograd_function("shared_linear", _shared_forward, _shared_backward)
_packed_linear = autograd_function("packed_linear", _packed_forward, _packed_backward)
_gated_linear = autograd_function("gated_linear", _gated_forward, _gated_backward)


def project(x: Tensor, *layers: nn.Module) -> Any:
    """Each layer applied to `x`. The input's gradient adds up inside the matmuls, not in passes of its own."""
    if _trains(x, *layers):
        return _shared_linear(x, *[each for layer in layers for each in (layer.weight, layer.bias)])
    if _are_plain(x, layers) and x.requires_grad and torch.is_grad_enabled():
        widths = [len(each.weight) for each in layers]  # type: ignore[arg-type]
        if operands := cast_operands(x, layers, "summed", x.shape[-1:], sum(widths)):
            return _shared_linear(*operands)
    return lora.project(layers, x) or [layer(x) for layer in layers]


def project_gated(gate: Tensor, up: Tensor, activation: str, layer: nn.Module) -> Tensor:
    """`layer(activation(gate) * up)`. The product is not kept: the backward kernel writes it again."""
    if _trains(gate, layer):
        return _gated_linear(gate, up, layer.weight, layer.bias, activation)
    if results := lora.project([layer], gate, up, activation):
        return results[0]
    return layer(gated(gate, up, activation, None))


def project_packed(packed: Tensor, activation: str, layer: nn.Module) -> Tensor:
    """As `project_gated`, where the halves of one tensor are gate and up."""
    if _trains(packed, layer):
        return _packed_linear(packed, layer.weight, layer.bias, activation)
    if results := lora.project([layer], packed, None, activation):
        return results[0]
    return layer(packed_gated(packed, activation))
