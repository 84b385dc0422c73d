"""Direct calls such as `flag_gems.mm(a, b)`, which run our kernels whether or not the library is enabled.

Every aten op has one. An op of ours runs its kernel, a composite op runs its decomposition on our kernels, and any
other runs PyTorch's kernel and is counted as stock.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.declines import Decline
from flag_gems.runtime.dispatch import external
from flag_gems.runtime.dispatch.conventions import as_aten
from flag_gems.runtime.dispatch.launchers import python_kernel
from flag_gems.runtime.dispatch.names import called_op, keys_by_name
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.dispatch.registry import Implementation
from flag_gems.runtime.dispatch.stock import Stock
from flag_gems.runtime.observe import record, watch
from flag_gems.runtime.observe.counters import tally

_NO_KERNEL = "no kernel of ours"
_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_COMPUTES_NOTHING = re.compile(r"(new_)?empty|_unsafe_view|_local_scalar_dense|set_|resize_|_resize_output_")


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


def _is_on_device(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call's tensors, or the one that it makes, are dense ones on our device."""
    tensors = [each for each in torch_private.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if any(each.layout is not torch.strided or each.is_nested or each.is_quantized for each in tensors):
        return False
    devices = [each.device for each in tensors] or [torch.device(kwargs.get("device") or "cpu")]
    is_dense = kwargs.get("layout") in (None, torch.strided)
    return is_dense and any(each.type == get_backend_state().device_name for each in devices)


@functools.cache
def _decomposes(key: str, dispatch_key: str) -> bool:
    """Whether PyTorch computes the op on this device by calling other ops."""
    has = torch_private.has_kernel
    return not has(key, dispatch_key) and any(has(key, each) for each in _COMPOSITE_KEYS)


class _Route(torch_private.TorchDispatchMode):
    """Sends this thread's calls to our kernels, also from inside a composite op. Autograd and autocast sit above it.

    Enter it inside `interrupts.deferred()`: an interrupt in a mode's `__enter__` or `__exit__` would leave it on.
    """

    def __init__(self, only: dict[str, Callable[..., Any]] | None = None) -> None:
        """`only` has the kernels of some keys, and leaves all others alone."""
        super().__init__()
        self._only = only
        self.has_counted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key, kwargs = torch_private.key_of(func), kwargs or {}
        if types or func.is_view or not _is_on_device(args, kwargs):
            return func(*args, **kwargs)
        if self._only is not None:
            return self._only.get(key, func)(*args, **kwargs)
        if key in DECLARED:
            self.has_counted = True
            return kernel_for(key)(*args, **kwargs)
        if func.namespace != "aten" or _COMPUTES_NOTHING.match(key) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        dispatch_key = get_overrides().dispatch_key
        if _decomposes(key, dispatch_key):

            def decompose() -> Any:
                with self:
                    return func.redispatch(torch_private.keyset(dispatch_key), *args, **kwargs)

            return torch_private.with_numbers_as_tensors(decompose)
        self.has_counted = True
        record.count(tally(key, _NO_KERNEL))
        return func(*args, **kwargs)


def slot_kernel(key: str, in_front: Implementation | None) -> Callable[..., Any]:
    """What an `OpSlot` calls for a dispatcher op. Only a call that needs autograd or autocast takes the long way."""
    overload, device_type = schema_for(key).overload, get_backend_state().device_name
    kernel = kernel_for(key) if in_front is None else external.dispatcher_kernel(key, in_front, kernel_for(key))

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type) or external.needs_grad((*args, *kwargs.values())):
            with interrupts.deferred(), _Route({key: kernel}):
                return overload(*args, **kwargs)
        return kernel(*args, **kwargs)

    call.__name__ = key
    return call


def on_our_kernels(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a PyTorch function with its ops on our kernels. If it computes nothing there, `name` counts as stock."""
    if get_backend_state().vendor is None:
        return function(*args, **kwargs)
    route = _Route()
    with interrupts.deferred(), route:
        result = function(*args, **kwargs)
    if not route.has_counted:
        record.count(tally(name, _NO_KERNEL if _is_on_device(args, kwargs) else "no dense tensor on the device"))
    return result


def _planner_defaults(key: str) -> list[tuple[int, str, Any]]:
    """(position, name, value) for the arguments that aten requires and our planner does not."""
    schema = schema_for(key)
    parameters = list(inspect.signature(get_backend_state().planners(key)[-1]).parameters.values())[1:]
    return [
        (position, schema.names[position], each.default)
        for position, each in enumerate(parameters[: schema.inputs])
        if each.default is not each.empty and schema.required[position]
    ]


def _torch_function(name: str) -> Callable[..., Any] | None:
    """The function that users know an aten op by, such as `torch.linalg.det` for `linalg_det`."""
    prefix, _, rest = name.partition("_")
    places = [(getattr(torch, prefix), rest)] if prefix in ("fft", "linalg", "special") else []
    found = (getattr(module, each, None) for module, each in (*places, (F, name), (torch, name), (torch.Tensor, name)))
    return next((each for each in found if inspect.isroutine(each)), None)


def direct_call(name: str) -> Callable[..., Any] | None:
    """The function called `name`, or None.

    It takes the aten op's arguments, with its planner's defaults if it has one, FlagGems', and the torch function's.
    """
    state = get_backend_state()
    state.load()
    base = called_op(name)
    if base is None:
        function: Any = vars(F).get(name)
        if name.startswith("_") or getattr(function, "__module__", None) != F.__name__:
            return None
        return functools.wraps(function)(functools.partial(on_our_kernels, name, function))
    packet, other = getattr(torch.ops.aten, base), _torch_function(name) or _torch_function(base)
    keys = [key for key in keys_by_name().get(name, ()) if key.partition(".")[0] == base]
    defaults = _planner_defaults(keys[0]) if keys else []
    schemas = [torch_private.schema_of(getattr(packet, each)) for each in packet.overloads()]
    is_factory = any(each.name == "device" and each.kwarg_only for schema in schemas for each in schema.arguments)
    outs = next(filter(None, ([each.name for each in schema.arguments if each.is_out] for schema in schemas)), [])
    outs = outs if name.endswith("_out") else []

    def call(*args: Any, **kwargs: Any) -> Any:
        if outs and kwargs.keys().isdisjoint(("out", *outs)) and len(args) > len(outs):
            if all(isinstance(each, torch.Tensor) for each in args[-len(outs) :]):  # FlagGems takes them by position
                args, kwargs = args[: -len(outs)], kwargs | dict(zip(outs, args[-len(outs) :]))
        if is_factory and kwargs.get("device") is None:
            if not any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values())):
                kwargs["device"] = torch.device(state.device_name)
        # `F.nll_loss` and its kin take more ranks than the aten ops of their names.
        is_functional = other is not None and not outs and isinstance(kwargs.get("reduction"), str)
        left_out = {each: value for position, each, value in defaults if position >= len(args)}
        with interrupts.deferred():  # or a handler's exception would pass for arguments that do not fit
            bound = None if is_functional else as_aten(base, schemas, args, left_out | kwargs)
            if bound is None:
                return on_our_kernels(base, other or packet, *args, **(kwargs if other else left_out | kwargs))
            return on_our_kernels(base, packet, *bound[0], **bound[1])

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`torch.ops.aten.{base}`, computed by Triton kernels wherever there is one."
    return call
