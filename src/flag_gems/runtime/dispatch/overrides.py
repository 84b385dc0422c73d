"""Puts our kernels into PyTorch's dispatcher, and takes them out again."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import BackendState, get_backend_state
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.declare import DECLARED, NAMESPACE, is_own, schema_for
from flag_gems.runtime.declines import Decline, Unsupported
from flag_gems.runtime.dispatch import external
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation, join_key
from flag_gems.runtime.dispatch.stock import Stock
from flag_gems.runtime.observe import notices, record, watch
from flag_gems.runtime.observe.counters import tally
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.replay.native.build import BuildError
from flag_gems.runtime.replay.native.launcher import NativeLauncher, native_library
from flag_gems.runtime.replay.python import Fallback, PythonReplay

LAUNCHERS = ("python", "native")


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


class Overrides:
    """The keys that are overridden now. Ops of our own namespace always are."""

    def __init__(self, state: BackendState, native: Launcher | None) -> None:
        assert state.vendor is not None
        torch_private.spend_override_warning()
        torch_private.with_numbers_as_tensors(
            lambda: None
        )  # its first call defines an op, which must not be interrupted
        self.dispatch_key = state.vendor.dispatch_key
        self._python = PythonLauncher(state)
        self.launcher: Launcher = native or self._python
        self.keys: frozenset[str] = frozenset()
        self._own: set[str] = set()
        self._stock: dict[str, Callable[..., Any]] = {}
        self._python.in_front = {key: each for key, each in REGISTRY.preferences().items() if each.external}
        self.install_own()
        REGISTRY.listeners.append(self._registry_changed)

    def install_own(self) -> None:
        with interrupts.deferred(), LOCK:
            new = [key for key in DECLARED if is_own(key) and key not in self._own]
            self._own.update(new)
            self._install(new)

    def set_keys(self, keys: frozenset[str]) -> None:
        """All or nothing."""
        with interrupts.deferred(), LOCK:
            old, new = self.keys - keys, keys - self.keys
            try:
                self._remove(old)
                self._install(new)
            except BaseException:
                self._remove(new)
                self._install(old)
                raise
            self.keys = keys

    def forget_plans(self) -> None:
        self._python.forget_plans()
        self.launcher.forget_plans()

    def stock_kernel(self, key: str) -> Callable[..., Any]:
        """PyTorch's own kernel for the device, whether or not `key` is overridden. It knows nothing of autograd."""
        if key not in self._stock:
            with interrupts.deferred(), LOCK, self._lifted(key):
                kernel = torch.library.get_kernel(schema_for(key).overload, self.dispatch_key)
            self._stock[key] = functools.partial(kernel.call_boxed, torch_private.keyset(self.dispatch_key))
        return self._stock[key]

    def _registry_changed(self, op: str, variant: str) -> None:
        self.forget_plans()
        key, preferred = join_key(op, variant), REGISTRY.preferred(op, variant)
        chosen = preferred if preferred and preferred.external else None
        if chosen is not self._python.in_front.get(key):
            with interrupts.deferred(), LOCK, self._lifted(key):
                self._python.in_front.pop(key, None)
                if chosen:
                    self._python.in_front[key] = chosen

    @contextlib.contextmanager
    def _lifted(self, key: str) -> Iterator[None]:
        """Takes the override of `key` off, if there is one, and installs it anew."""
        installed = [key] if key in self.keys or key in self._own else []
        with watch.taps(self.dispatch_key).lifted(key):
            self._remove(installed)
            try:
                yield
            finally:
                self._install(installed)

    def _remove(self, keys: Iterable[str]) -> None:
        for launcher, subset in self._by_launcher(keys):
            launcher.remove(subset)

    def _install(self, keys: Iterable[str]) -> None:
        for launcher, subset in self._by_launcher(keys):
            launcher.install(subset)

    def _by_launcher(self, keys: Iterable[str]) -> list[tuple[Launcher, list[str]]]:
        in_python: list[str] = []
        planned: list[str] = []
        for key in keys:
            (in_python if DECLARED[key].composed or key in self._python.in_front else planned).append(key)
        return [(self._python, in_python), (self.launcher, planned)]


def _load_beside_the_build(state: BackendState) -> Future[Path] | None:
    """Loads the ops while another thread builds the native replay, if that is wanted. Returns the finished build."""
    wanted = os.environ.get("GEMS_LAUNCHER", "").strip().lower()
    if wanted and wanted not in LAUNCHERS:
        raise ValueError(f"GEMS_LAUNCHER={wanted!r} is no launcher. Choose from: {', '.join(LAUNCHERS)}")
    if wanted == "python" or (not wanted and not (state.driver.native_source and state.driver.prefers_native)):
        state.load()
        return None
    driver, built = state.driver, Future[Path]()

    def build() -> None:
        try:
            built.set_result(native_library(driver))
        except BaseException as error:
            built.set_exception(error)

    builder = threading.Thread(target=build)
    builder.start()
    try:
        state.load()
        if not built.done():
            with contextlib.suppress(Exception):  # the first compilation does it again, and reports the failure
                driver.prepare_compiler()
    finally:
        builder.join()  # the caller may fork next
    return built


def _native_launcher(state: BackendState, built: Future[Path]) -> Launcher | None:
    try:
        return NativeLauncher(state, built.result())
    except BuildError as error:
        if os.environ.get("GEMS_LAUNCHER", "").strip():
            raise RuntimeError(f"GEMS_LAUNCHER=native, but the native replay is unavailable: {error}") from None
        notices.warn(f"using the slower Python replay, because the native one is unavailable: {error}")
        return None


_overrides: Overrides | None = None


def get_overrides() -> Overrides:
    """The first call loads the ops and builds the native replay."""
    global _overrides
    if _overrides is None:
        state = get_backend_state()
        with interrupts.deferred(), LOCK:
            built = None if _overrides else _load_beside_the_build(state)
            was_killed = built and built.exception() and interrupts.is_pending()  # Ctrl-C reaches the compiler too
        with interrupts.deferred(), LOCK:
            if _overrides is None:
                built = _load_beside_the_build(state) if was_killed else built
                _overrides = Overrides(state, _native_launcher(state, built) if built else None)
    return _overrides
