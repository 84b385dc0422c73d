"""What a launcher is, and the one that registers Python kernels."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, Protocol

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.declare import DECLARED, NAMESPACE, schema_for
from flag_gems.runtime.declines import Decline, Unsupported
from flag_gems.runtime.dispatch import external
from flag_gems.runtime.dispatch.registry import Implementation
from flag_gems.runtime.dispatch.stock import Stock
from flag_gems.runtime.observe import record
from flag_gems.runtime.observe.counters import tally
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.replay.python import Fallback, PythonReplay


class Launcher(Protocol):
    """Registers one of the two replays with the dispatcher. Installing or removing a key twice does nothing."""

    name: str

    def install(self, keys: list[str]) -> None: ...

    def remove(self, keys: list[str]) -> None: ...

    def forget_plans(self) -> None: ...

    def settings_changed(self) -> None:
        """Called after the policy or the recorder has changed."""


class PythonLauncher:
    name = "python"

    def __init__(self, state: BackendState) -> None:
        assert state.vendor is not None
        self.in_front: dict[str, Implementation] = {}  # the external kernels that `install` puts before the plans
        self._state = state
        self._dispatch_key = state.vendor.dispatch_key
        self._kernels: dict[str, tuple[Stock, Callable[..., Any]]] = {}
        self._removers: dict[str, Callable[[], None]] = {}
        # Another thread may be waiting for the GIL inside a kernel that we remove. This keeps it alive for long enough.
        self._retired: collections.deque[Any] = collections.deque(maxlen=16384)

    def install(self, keys: list[str]) -> None:
        for key in keys:
            if key in self._removers:
                continue
            if key not in self._kernels:
                stock = Stock(schema_for(key), self._dispatch_key)
                self._kernels[key] = stock, python_kernel(key, self._state, stock.take_over)
            stock, kernel = self._kernels[key]
            stock.capture()
            if key in self.in_front:
                kernel = external.dispatcher_kernel(key, self.in_front[key], kernel)
            self._register(key, kernel)

    def _register(self, key: str, kernel: Callable[..., Any]) -> None:
        self._removers[key] = torch_private.register_kernel(key, kernel, self._dispatch_key)

    def remove(self, keys: list[str]) -> None:
        for key in self._removers.keys() & keys:
            self._retired.append(torch.library.get_kernel(schema_for(key).overload, self._dispatch_key))
            self._removers.pop(key)()

    def forget_plans(self) -> None:
        PythonReplay.forget_all()

    def settings_changed(self) -> None:
        """Python kernels read the settings where they are."""


def python_kernel(key: str, state: BackendState, fallback: Fallback, routes: bool = True) -> Callable[..., Any]:
    if not DECLARED[key].composed:
        return PythonReplay(Planning(key, state, routes=routes), fallback).kernel
    schema = schema_for(key)

    @torch_private.hidden_from_compiler
    def composed(*args: Any, **kwargs: Any) -> Any:
        arguments = schema.bind(args, kwargs)
        try:
            result = state.planners(key)[0](*arguments)
        except Decline as decline:
            declined = decline
        except NotImplementedError as error:  # a private op of ours declined, as for a dtype that the vendor lacks
            if not str(error).startswith(f"{NAMESPACE}::"):
                raise
            declined = Unsupported(str(error).partition(": ")[2])
        else:
            record.count(tally(key))
            return result
        return fallback(arguments, declined)

    return composed
