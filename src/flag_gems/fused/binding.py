"""Gives a declared op its fake kernel and its gradient, and Python the cheapest way to call it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.adapters.torch_private import is_transforming
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import NAMESPACE, schema_for
from flag_gems.runtime.dispatch.reference import SECOND_DERIVATIVE, reference_kernel
from flag_gems.runtime.dispatch.stock import run_reference
from flag_gems.runtime.observe import record
from flag_gems.runtime.observe.counters import tally

Op = Callable[..., Any]

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_BACKENDS = frozenset({"CPU", "CUDA", "MPS", "XPU"})


def _returns_nothing(*args: Any) -> None:
    return None


def _on_another_device(key: str, device_type: str, *args: Any) -> Any:
    state = get_backend_state()
    if state.vendor is not None:
        advice = f"runs on {state.device_name} here. Move them there"
        raise NotImplementedError(f"{key} was given {device_type} tensors, but flag_gems {advice}")
    record.count(tally(key, "no usable accelerator: `flag-gems info` says why"))
    return reference_kernel(schema_for(key))(*args)


def forward_only(name: str, fake: Op = _returns_nothing) -> Op:
    """The op `flag_gems::name`. `fake` makes its results, without data, from its arguments."""
    key = f"{NAMESPACE}::{name}"
    overload = schema_for(key).overload
    torch.library.register_fake(overload, fake, lib=_library)
    vendor = get_backend_state().vendor
    for dispatch_key in _BACKENDS - {vendor and vendor.dispatch_key}:
        _library.impl(name, functools.partial(_on_another_device, key, dispatch_key.lower()), dispatch_key)
    return overload


def batch_as_reference(name: str, reference: Op) -> None:
    """For an op that a backward pass calls with lists of tensors, for which `vmap` has no fallback."""
    for batched in ("Batched", "FuncTorchBatchedDecomposition"):
        _library.impl(name, reference, batched)


def backward_op(name: str, fake: Op) -> Op:
    """As `forward_only`, for an op that a backward pass calls. Under `create_graph=True` its reference runs.

    That reference must compute from the forward's inputs, and not from saved results that carry no gradient.
    """
    overload, key = forward_only(name, fake), f"{NAMESPACE}::{name}"
    return lambda *args: run_reference(key, SECOND_DERIVATIVE, *args) if needs_grad(*args) else overload(*args)


def differentiable(name: str, fake: Op, save: Op, backward: Op, constants: tuple[int, ...] = ()) -> Op:
    """As `forward_only`, with `save(ctx, result, *args)` and `backward(ctx, *grads)`. Pass every argument by position.

    `backward` must itself be differentiable: build it from PyTorch's ops and `backward_op`s. `constants` are the
    positions of tensors that it has no gradient for. The op's reference runs if one of those needs a gradient, and
    under `torch.func` and forward-mode differentiation.
    """
    overload, key = forward_only(name, fake), f"{NAMESPACE}::{name}"
    launch = torch_private.below_autograd(overload)  # type: ignore[arg-type]

    def forward(ctx: Any, *args: Any) -> Any:
        result = launch(*args)
        save(ctx, result, *args)
        return result

    function = autograd_function(name, forward, backward)

    def with_autograd(*args: Any) -> Any:
        if is_transforming():
            return run_reference(key, "no kernel for torch.func or forward mode", *args)
        if not needs_grad(*args):
            return launch(*args)
        if constants and needs_grad(*[args[position] for position in constants]):
            return run_reference(key, "no kernel for the gradient of a table or of class weights", *args)
        return function(*args)

    def call(*args: Any) -> Any:
        # The dispatcher's way into a Python autograd kernel costs several launches, so eager calls skip it.
        return overload(*args) if is_dynamo_compiling() else with_autograd(*args)

    _library.impl(name, with_autograd, "Autograd")
    return call


def autograd_function(name: str, forward: Op, backward: Op) -> Op:
    """The `apply` of a new `torch.autograd.Function`. It is not for `torch.func` or forward mode."""
    methods = dict(forward=staticmethod(forward), backward=staticmethod(backward))
    return torch_private.bare_apply(type(f"Gems{name.title().replace('_', '')}", (torch.autograd.Function,), methods))


def needs_grad(*args: Any) -> bool:
    if is_grad_enabled():
        for each in args:
            if isinstance(each, Tensor) and each.requires_grad:
                return True
    return False


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matmul, cast as autocast would cast them. None stays None."""
    device_type = tensors[0].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple([each if each is None or each.dtype is torch.float64 else each.to(dtype) for each in tensors])
