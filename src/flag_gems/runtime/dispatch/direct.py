"""Direct calls such as `flag_gems.mm(a, b)`, which run our kernel whether or not the library is enabled."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.declare import is_own, schema_for
from flag_gems.runtime.declines import Decline
from flag_gems.runtime.dispatch import external
from flag_gems.runtime.dispatch.names import keys_by_name
from flag_gems.runtime.dispatch.overrides import get_overrides, python_kernel
from flag_gems.runtime.dispatch.registry import Implementation
from flag_gems.runtime.dispatch.stock import Stock
from flag_gems.runtime.observe import watch


@functools.cache
def kernel_for(key: str) -> Callable[..., Any]:
    schema, overrides = schema_for(key), get_overrides()
    stock = Stock(schema, overrides.dispatch_key)

    def fall_back(arguments: Sequence[Any], decline: Decline) -> Any:
        if key in overrides.keys or is_own(key):  # the override declines as well, and knows the kernel beneath it
            args, kwargs = schema.unbind(arguments)
            return schema.overload(*args, **kwargs)
        stock.capture()
        return stock.take_over(arguments, decline)

    return watch.direct(key, python_kernel(key, get_backend_state(), fall_back, routes=False))


class _Route(torch_private.TorchDispatchMode):
    """Sends this thread's calls of some keys to our kernels. Autograd and autocast sit above a mode, so both work.

    Enter it inside `interrupts.deferred()`: an interrupt in a mode's `__enter__` or `__exit__` would leave it on.
    """

    def __init__(self, keys: Sequence[str], kernel: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self._kernel = kernel
        self._keys = {schema_for(key).overload: key for key in keys}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = self._keys.get(func)
        device_type = get_backend_state().device_name
        tensors = [each for each in torch_private.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if key is None or types or not any(each.device.type == device_type for each in tensors):
            return func(*args, **(kwargs or {}))
        return (self._kernel or kernel_for(key))(*args, **(kwargs or {}))


def slot_kernel(key: str, in_front: Implementation | None) -> Callable[..., Any]:
    """What an `OpSlot` calls for a dispatcher op. Only a call that needs autograd or autocast takes the long way."""
    overload, device_type = schema_for(key).overload, get_backend_state().device_name
    kernel = kernel_for(key) if in_front is None else external.dispatcher_kernel(key, in_front, kernel_for(key))

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type) or external.needs_grad((*args, *kwargs.values())):
            with interrupts.deferred(), _Route([key], kernel):
                return overload(*args, **kwargs)
        return kernel(*args, **kwargs)

    call.__name__ = key
    return call


def direct_call(name: str) -> Callable[..., Any] | None:
    """The function called `name`, or None. It takes the aten op's arguments, with its planner's defaults."""
    state = get_backend_state()
    state.load()
    keys = keys_by_name().get(name)
    if keys is None:
        return None
    base = keys[0].partition(".")[0]
    packet = getattr(torch.ops.aten, base)
    routed = keys_by_name()[base]
    schema = schema_for(keys[0])
    parameters = list(inspect.signature(state.planners(keys[0])[-1]).parameters.values())[1:]
    defaults = [
        (position, schema.names[position], each.default)
        for position, each in enumerate(parameters[: schema.inputs])
        if each.default is not each.empty and schema.required[position]
    ]

    def call(*args: Any, **kwargs: Any) -> Any:
        missing = {name: default for position, name, default in defaults if position >= len(args)}
        if state.vendor is None:
            return packet(*args, **missing | kwargs)
        with interrupts.deferred(), _Route(routed):
            return packet(*args, **missing | kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`torch.ops.aten.{base}`, computed by its Triton kernel."
    return call
