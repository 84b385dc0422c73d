"""Runs PyTorch code on CPU tensors that stand in for the device's, to learn which calls it will make.

Only small tensors are computed, since masks and positions steer a model's code. The others are never written, so
they take no memory. Our plans lay results out, which is quicker and more exact than meta kernels are.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.adapters import torch_private, torch_rehearsal
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.configs.unmeasured import is_compute_bound
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.describe import describe, leaves
from flag_gems.runtime.planning.plan import Plan
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.replay.python import result_of

MOST_COMPUTED = 2**17  # elements

_CPU = torch.device("cpu")


def blank(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros if it is small."""
    tensor = torch_private.empty_strided_cpu(tuple(shape), tuple(strides), dtype)
    if math.prod(shape) <= MOST_COMPUTED and tensor.untyped_storage().nbytes() <= 16 * MOST_COMPUTED:
        ctypes.memset(tensor.data_ptr(), 0, tensor.untyped_storage().nbytes())
    return tensor


def blank_like(value: Any) -> Any:
    return blank(value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.storage_offset() % 16
    return tuple(map(_signature, value)) if isinstance(value, (list, tuple)) else value


def _on_host(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_on_host(each) for each in value]
    return _CPU if isinstance(value, torch.device) else value if getattr(value, "is_cpu", True) else blank_like(value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _are_small(values: Any) -> bool:
    if isinstance(values, (list, tuple)):
        return all(map(_are_small, values))
    return not isinstance(values, Tensor) or values.numel() <= MOST_COMPUTED


def is_rehearsing() -> bool:
    return any(isinstance(each, StandIns) for each in torch_private.dispatch_modes())


class StandIns(torch_private.EagerDispatchMode):
    """`report` gets each distinct call that one of our planners would."""

    def __init__(self, state: BackendState, driver: Driver, report: Callable[[str, Call], object]) -> None:
        super().__init__()
        assert state.vendor is not None
        self._state, self._driver, self._report = state, driver, report
        self._device_key = state.vendor.dispatch_key
        self._handlers: dict[Any, Callable[..., Any]] = {}
        self._plans: dict[Any, Plan | None] = {}
        self._meta_results: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each is not Tensor and each is not torch.nn.Parameter for each in types):
            return NotImplemented  # the subclass goes first
        if func not in self._handlers:
            self._handlers[func] = self._handler(func)
        return self._handlers[func](*_on_host(args), **{name: _on_host(each) for name, each in (kwargs or {}).items()})

    def _handler(self, func: Any) -> Callable[..., Any]:
        key = torch_private.key_of(func)
        if key in DECLARED:
            run = self._composed if DECLARED[key].composed else self._planned
            return lambda *args, **kwargs: run(key, args, kwargs)
        if func.namespace in ("prim", "profiler") or torch_rehearsal.changes_only_metadata(func):
            return func
        if inner := torch_rehearsal.inner_calls(func, self._device_key):
            return lambda *args, **kwargs: self._watching(inner, *args, **kwargs)
        return lambda *args, **kwargs: self._unplanned(func, args, kwargs)

    def _watching(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _planned(self, key: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        schema = schema_for(key)
        arguments = schema.bind(tuple(args), kwargs)
        signature = key, _signature(arguments)
        if signature not in self._plans:
            self._plans[signature] = None
            call = describe(schema, arguments, self._driver.device_type, pretend=True)
            self._report(key, call)
            with contextlib.suppress(Exception):
                self._plans[signature] = Planning(key, self._state, self._driver, routes=False).plan_or_raise(call)
        plan = self._plans[signature]
        if plan is None or plan.decline or plan.resize:
            return self._unplanned(schema.overload, args, kwargs)
        is_cheap = not (is_own(key) or is_compute_bound(key)) and _are_small(arguments)
        if is_cheap and all(each.numel <= MOST_COMPUTED for each in plan.buffers):
            with contextlib.suppress(Exception):  # as for an index that was never computed
                return schema.overload(*args, **kwargs)
        buffers = [blank(each.shape, each.strides, each.dtype) for each in plan.buffers]
        return result_of(plan, [*leaves(schema, arguments), *buffers])

    def _composed(self, key: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Its kernels do not run, so the sizes that it reads back are wrong. Stock's result has the right ones."""
        schema = schema_for(key)
        with contextlib.suppress(Exception):
            result = self._watching(self._state.planners(key)[0], *schema.bind(tuple(args), kwargs))
            if is_own(key) or not _are_small(args):
                return result
        return self._unplanned(schema.overload, args, kwargs)

    def _unplanned(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_small = func.namespace == "aten" and _are_small([args, *kwargs.values()])
        signature = func, _signature(args), tuple(kwargs), _signature([*kwargs.values()])
        if signature not in self._meta_results:
            try:
                on_meta, named = torch_private.tree_map(_on_meta, (args, kwargs))
                self._meta_results[signature] = func(*on_meta, **named)
            except Exception:  # its result depends on data
                if not is_small:
                    raise
                self._meta_results[signature] = None
        result = self._meta_results[signature]
        if is_small and _are_small(result) and not func.name().startswith("aten::empty"):
            with contextlib.suppress(Exception):  # only the device has a kernel
                return func(*args, **kwargs)
        returns = torch_private.schema_of(func).returns
        if returns and returns[0].alias_info is not None:
            written = tuple(kwargs.values())[-len(returns) :] if "out" in func.name() and kwargs else args[:1]
            return written[0] if len(returns) == 1 else written
        return torch_private.tree_map(blank_like, result)
