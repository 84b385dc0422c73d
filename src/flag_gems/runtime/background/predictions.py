"""Calls that are likely to follow one that was planned. They are found by running PyTorch on meta tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.declare import DECLARED, schema_for
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.planning.describe import describe, leaves
from flag_gems.runtime.planning.operands import GeneratorSpec, Number, TensorSpec
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.replay.python import result_of

_SMALLEST_VOCABULARY = 4096  # smaller tables hold positions or token types
_WITHOUT_GRADIENT = ("running_mean", "running_var", "attn_bias", "attn_mask")


class _Rehearsal(torch_private.EagerDispatchMode):
    """Collects calls. Our plans lay their results out, which is quicker and more exact than meta kernels are."""

    def __init__(self, like: Planned, state: BackendState, driver: Driver) -> None:
        super().__init__()
        self.calls: list[Planned] = []
        self._like, self._state, self._driver = like, state, driver

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key, kwargs = torch_private.key_of(func), kwargs or {}
        if key not in DECLARED or DECLARED[key].composed:
            return func(*args, **kwargs)
        schema = schema_for(key)
        arguments = schema.bind(args, kwargs)
        call = describe(schema, arguments, self._driver.device_type, pretend=True)
        self.calls.append(self._like._replace(key=key, call=call, routes=True))
        plan = Planning(key, self._state, self._driver, routes=False).plan_or_raise(call)
        if plan.decline or plan.resize:
            return func(*args, **kwargs)
        operands = [*leaves(schema, arguments), *map(_on_meta, plan.buffers)]
        return result_of(plan, operands)


def likely_calls(planned: Planned, state: BackendState, driver: Driver) -> Iterator[Planned]:
    """In about the order in which they will come."""
    scripts: list[Callable[[Planned], None]] = []
    if planned.key == "embedding" and planned.call.arguments[0].shape[0] >= _SMALLEST_VOCABULARY:
        scripts = [_positions, _norms, _activations, _loss]
    elif planned.key == "native_layer_norm" and planned.call.arguments[0].ndim == 3:
        scripts = [_encoder_attention, _encoder_layers, _classification]
    if planned.has_backward and not schema_for(planned.key).written:
        scripts += [_backward_pass, _adam] if scripts else [_backward_pass]
    for script in scripts:
        rehearsal = _Rehearsal(planned, state, driver)
        with contextlib.suppress(Exception), rehearsal:  # as for an op without a gradient
            script(planned)
        yield from rehearsal.calls


def _on_meta(value: Any) -> Any:
    if type(value) is list:
        return [_on_meta(each) for each in value]
    if type(value) is TensorSpec:
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return value.value if type(value) is Number else None if type(value) is GeneratorSpec else value


def _backward(result: torch.Tensor) -> None:
    if result.requires_grad:
        torch_private.run_backward(result, torch.empty_like(result))


def _backward_pass(planned: Planned) -> None:
    schema, arguments = schema_for(planned.key), _on_meta(planned.call.arguments)
    constants = (*_WITHOUT_GRADIENT, "weight") if DECLARED[planned.key].family == "loss" else _WITHOUT_GRADIENT
    for name, value in zip(schema.names, arguments):
        if isinstance(value, torch.Tensor) and value.is_floating_point() and name not in constants:
            value.requires_grad_()
    args, kwargs = schema.unbind(arguments)
    _backward(torch_private.tree_leaves(schema.overload(*args, **kwargs))[0])


# A language model begins with an embedding, which tells the sizes and the dtype of what most of them go on to do.


def _empty(planned: Planned, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype or planned.call.arguments[0].dtype, device="meta")
    return tensor.requires_grad_(planned.has_backward and tensor.is_floating_point())


def _hidden_states(planned: Planned) -> torch.Tensor:
    table, tokens, *_ = planned.call.arguments
    return _empty(planned, *tokens.shape, table.shape[1])


def _positions(planned: Planned) -> None:
    *batch, length = planned.call.arguments[1].shape
    _empty(planned, *batch, length, dtype=torch.bool).cumsum(-1)
    for rows in ((*batch, length), batch):
        _empty(planned, *rows, dtype=torch.bool).all()
    frequencies, positions = (torch.empty(shape, device="meta") for shape in ((1, 32, 1), (1, 1, length)))
    angles = torch.bmm(frequencies, positions)
    angles.cos()
    angles.sin()
    heads = _empty(planned, *batch, length, 8, 64).transpose(-2, -3)
    _backward(-heads[..., 32:])


def _norms(planned: Planned) -> None:
    x = _hidden_states(planned)
    weight, wide = _empty(planned, x.shape[-1]), x.float()
    _backward(weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype))
    _backward(F.layer_norm(x, weight.shape, weight, weight))


def _activations(planned: Planned) -> None:
    for activation in (F.silu, F.gelu):
        _backward(activation(_hidden_states(planned)))


def _loss(planned: Planned) -> None:
    table, tokens, *_ = planned.call.arguments
    labels = _empty(planned, tokens.numel, dtype=torch.int64)
    for dtype in dict.fromkeys((torch.float32, table.dtype)) if planned.has_backward else ():
        _backward(F.cross_entropy(_empty(planned, tokens.numel, table.shape[0], dtype=dtype), labels))


# An encoder such as BERT or ViT has a layer norm before its first matmul. Its heads nearly always have a size of 64.


def _encoder_attention(planned: Planned) -> None:
    batch, length, width = planned.call.arguments[0].shape
    q, k, v = (_empty(planned, batch, length, width // 64, 64).transpose(1, 2) for _ in range(3))
    _backward(torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0])


def _encoder_layers(planned: Planned) -> None:
    *rows, width = planned.call.arguments[0].shape
    for inner, outer in ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)):
        _backward(F.linear(_empty(planned, *rows, inner), _empty(planned, outer, inner), _empty(planned, outer)))
    _backward(F.gelu(_empty(planned, *rows, 4 * width)))


def _classification(planned: Planned) -> None:
    batch, _, width = planned.call.arguments[0].shape
    if planned.has_backward:
        logits = F.linear(_empty(planned, batch, width), _empty(planned, 1000, width), _empty(planned, 1000))
        _backward(F.cross_entropy(logits, _empty(planned, batch, dtype=torch.int64)))


def _adam(planned: Planned) -> None:
    """The fused step, and then the default one."""
    like = planned.call.arguments[0]
    params, grads, means, squares = ([_on_meta(like) for _ in range(2)] for _ in range(4))
    steps = [torch.empty((), device="meta") for _ in params]
    options = dict(lr=1e-3, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8, amsgrad=False, maximize=False)
    aten = torch.ops.aten
    aten._foreach_add_(steps, 1)
    aten._fused_adamw_(params, grads, means, squares, [], steps, **options)
    aten._foreach_mul_(params, 0.9)
    aten._foreach_lerp_(means, grads, 0.1)
    aten._foreach_addcmul_(squares, grads, grads, 0.1)
    roots = aten._foreach_sqrt(squares)
    aten._foreach_div_(roots, [0.5] * len(roots))
    aten._foreach_add_(roots, 1e-8)
    aten._foreach_addcdiv_(params, means, roots, [0.5] * len(roots))
