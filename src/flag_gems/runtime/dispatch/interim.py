"""The Python replay serves while the compile server builds the native one. Both give the same bits."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.background import starting
from flag_gems.runtime.background.client import BACKGROUND
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.declare import schema_for
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.dispatch.launchers import PythonLauncher
from flag_gems.runtime.dispatch.stock import Stock
from flag_gems.runtime.replay.native import build
from flag_gems.runtime.replay.native.launcher import NativeLauncher, native_library

_POLL_SECONDS = 0.25
_PATIENCE = 300.0  # seconds, after which we build it ourselves
_has_names = getattr(torch.Tensor, "has_names", lambda tensor: False)


def _is_built(driver: Driver) -> bool:
    """Or never will be."""
    try:
        return native_library(driver, builds=False) is not None
    except build.BuildError:
        return True


def load_beside_build(state: BackendState, load: Callable[[], None]) -> bool:
    """If the native replay is missing and the compile server can build it: calls `load`, and says if that has begun."""
    if not BACKGROUND.can_start(state) or _is_built(state.driver) or not build.is_cache_writable():
        return False
    if not starting.may_fork():
        BACKGROUND.start(state, builds_replay=True)  # first, since it has the same to load
    load()
    if not BACKGROUND.start(state, builds_replay=True):
        return False
    message = "building the native replay in the background, once. Until it is done (about 15 s), small ops are slower"
    print(f"flag_gems: {message}", file=sys.stderr, flush=True)
    return True


class InterimLauncher(PythonLauncher):
    """Once the build has ended, each op changes to the native replay at its next call."""

    def __init__(self, state: BackendState, make_native: Callable[[], NativeLauncher | None]) -> None:
        super().__init__(state)
        self._make_native = make_native
        self._native: NativeLauncher | None = None
        self._next_poll, self._deadline = 0.0, time.monotonic() + _PATIENCE
        self._kernel_counts: dict[str, int] = {}
        state.driver.awaits_native = True

    def install(self, keys: list[str]) -> None:
        if self._native:
            self._native.install([key for key in keys if key not in self._removers])
        else:
            super().install(keys)

    def remove(self, keys: list[str]) -> None:
        super().remove(keys)
        if self._native:
            self._native.remove(keys)

    def forget_plans(self) -> None:
        super().forget_plans()
        if self._native:
            self._native.forget_plans()

    def settings_changed(self) -> None:
        if self._native:
            self._native.settings_changed()

    def _register(self, key: str, kernel: Callable[..., Any]) -> None:
        driver = self._state.driver

        @torch_private.hidden_from_compiler
        def interim(*args: Any, **kwargs: Any) -> Any:
            if driver.awaits_native:
                self._poll(args)
            if self._native and (present := self._change_over(key)):
                return present.run(present.schema.bind(args, kwargs))
            return kernel(*args, **kwargs)

        super()._register(key, interim)
        self._kernel_counts[key] = torch_private.kernel_count(key, self._dispatch_key)

    def _poll(self, args: tuple[Any, ...]) -> None:
        """Waits for the build where the Python replay would differ: in a graph capture, and with named dims."""
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        must_wait = any(map(_has_names, tensors)) or self._state.driver.is_capturing()
        if must_wait or time.monotonic() >= self._next_poll:
            with interrupts.deferred(), LOCK:
                driver, self._next_poll = self._state.driver, time.monotonic() + _POLL_SECONDS
                is_over = not BACKGROUND.is_running or self._next_poll > self._deadline
                if driver.awaits_native and (must_wait or is_over or _is_built(driver)):
                    driver.awaits_native = False
                    super().forget_plans()
                    if native := self._make_native():
                        native.settings_changed()
                        self._native, self.name = native, native.name

    def _change_over(self, key: str) -> Stock | None:
        """The native kernel, or None while another kernel lies over ours. At no moment does a call reach stock."""
        assert self._native is not None
        with interrupts.deferred(), LOCK:
            if (
                key not in self._removers
                or torch_private.kernel_count(key, self._dispatch_key) != self._kernel_counts[key]
            ):
                return None
            self._retired.append(torch.library.get_kernel(schema_for(key).overload, self._dispatch_key))
            self._native.take_over(key, has_stock=self._kernels[key][0].kernel is not None)
            self._removers.pop(key)()
            present = Stock(schema_for(key), self._dispatch_key)
            present.capture()
            return present
