"""Gives a declared op its fake kernel and its gradient, and Python the cheapest way to call it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from flag_gems.runtime import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import NAMESPACE, schema_for
from flag_gems.runtime.reference import SECOND_DERIVATIVE
from flag_gems.runtime.stock import run_reference
from flag_gems.runtime.torch_private import is_transforming

Op = Callable[..., Any]

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_BACKENDS = frozenset({"CPU", "CUDA", "MPS", "XPU"})  # where the dispatcher's own error would be a page of keys


def _returns_nothing(*args: Any) -> None:
    return None


def _refuse_device(name: str, device_type: str, *args: Any) -> None:
    state = get_backend_state()
    if state.vendor is None:
        advice = "found no accelerator. `flag-gems info` says why; GEMS_VENDOR=interpreter runs it on the CPU, slowly"
    else:
        advice = f"runs on {state.device_name} here. Move them there"
    raise NotImplementedError(f"{NAMESPACE}::{name} was given {device_type} tensors, but flag_gems {advice}")


def forward_only(name: str, fake: Op = _returns_nothing) -> Op:
    """The op `flag_gems::name`. `fake` makes its results, without data, from its arguments."""
    overload = schema_for(f"{NAMESPACE}::{name}").overload
    torch.library.register_fake(overload, fake, lib=_library)
    vendor = get_backend_state().vendor
    for dispatch_key in _BACKENDS - {vendor and vendor.dispatch_key}:
        _library.impl(name, functools.partial(_refuse_device, name, dispatch_key.lower()), dispatch_key)
    return overload


def backward_op(name: str, fake: Op) -> Op:
    """As `forward_only`, for an op that a backward pass calls. Under `create_graph=True` its reference runs.

    That reference must compute from the forward's inputs, and not from saved results that carry no gradient.
    """
    overload, key = forward_only(name, fake), f"{NAMESPACE}::{name}"
    return lambda *args: run_reference(key, SECOND_DERIVATIVE, *args) if needs_grad(*args) else overload(*args)


def differentiable(name: str, fake: Op, save: Op, backward: Op) -> Op:
    """As `forward_only`, with `save(ctx, result, *args)` and `backward(ctx, *grads)`. Pass every argument by position.

    An autograd kernel in Python costs several times the launch itself, so a call that needs no gradient goes round it.
    """
    overload = forward_only(name, fake)
    launch = torch_private.below_autograd(overload)  # type: ignore[arg-type]

    def forward(ctx: Any, *args: Any) -> Any:
        result = launch(*args)
        save(ctx, result, *args)
        return result

    function = autograd_function(name, forward, backward)

    def with_autograd(*args: Any) -> Any:
        if needs_grad(*args) or (is_transforming() and _has_tangent(args)):
            return function(*args)
        return launch(*args)

    def call(*args: Any) -> Any:
        return overload(*args) if is_dynamo_compiling() else with_autograd(*args)

    _library.impl(name, with_autograd, "Autograd")
    return call


def autograd_function(name: str, forward: Op, backward: Op) -> Op:
    """The `apply` of a `torch.autograd.Function` that refuses to lose any other derivative silently."""

    def first_derivative(ctx: Any, *grads: Any) -> Any:
        if is_grad_enabled():
            raise NotImplementedError(f"flag_gems: {name} has no second derivative, so create_graph=True cannot work")
        return backward(ctx, *grads)

    def tangent(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"flag_gems: {name} has no forward-mode derivative")

    methods = dict(forward=staticmethod(forward), backward=staticmethod(first_derivative), jvp=staticmethod(tangent))
    function: Any = type(f"Gems{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    bare = torch_private.bare_apply(function)
    return lambda *args: function.apply(*args) if is_transforming() else bare(*args)


def _has_tangent(args: tuple[Any, ...]) -> bool:
    return any(isinstance(each, Tensor) and unpack_dual(each).tangent is not None for each in args)


def needs_grad(*args: Any) -> bool:
    if is_grad_enabled():
        for each in args:
            if isinstance(each, Tensor) and each.requires_grad:
                return True
    return False


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, cast as autocast would cast them. None stays None."""
    device_type = tensors[0].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple([each if each is None or each.dtype is torch.float64 else each.to(dtype) for each in tensors])
