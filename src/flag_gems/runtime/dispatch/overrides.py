"""Puts our kernels into PyTorch's dispatcher, and takes them out again."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import BackendState, get_backend_state
from flag_gems.runtime.background.client import worker_count
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.collector import collector_paused
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.dispatch import interim
from flag_gems.runtime.dispatch.launchers import Launcher, PythonLauncher
from flag_gems.runtime.dispatch.registry import REGISTRY, join_key
from flag_gems.runtime.observe import notices, watch
from flag_gems.runtime.replay.native.build import BuildError
from flag_gems.runtime.replay.native.launcher import NativeLauncher, native_library

LAUNCHERS = ("python", "native")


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


@contextlib.contextmanager
def _switching_threads_often() -> Iterator[None]:
    """Hashing Triton's library needs the GIL twice for each megabyte, and by default waits 5 ms for it."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(5e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def _load_and_choose(state: BackendState) -> Callable[[], Launcher | None]:
    """Loads the ops while the native replay is built, if that is wanted. Returns what makes its launcher."""
    wanted = os.environ.get("GEMS_LAUNCHER", "").strip().lower()
    if wanted and wanted not in LAUNCHERS:
        raise ValueError(f"GEMS_LAUNCHER={wanted!r} is no launcher. Choose from: {', '.join(LAUNCHERS)}")
    driver = state.driver
    worker_count()  # a mistake in its variable is an error here, and not a failure of each kernel
    if wanted == "python" or (not wanted and not (driver.native_source and driver.prefers_native)):
        state.load()
        return lambda: None

    def load() -> None:
        with _switching_threads_often(), ThreadPoolExecutor() as pool:  # it is joined, since the caller may fork next
            for preparation in driver.preparations():
                pool.submit(preparation)  # if that fails, the first compilation does it again, and reports it
            state.load()

    def build_now() -> NativeLauncher | None:
        return _native_launcher(state, lambda: native_library(driver))

    if not wanted and interim.load_beside_build(state, load):
        return lambda: interim.InterimLauncher(state, build_now)
    with ThreadPoolExecutor(1) as builder:
        built = builder.submit(native_library, driver)
        load()
    if built.exception() and interrupts.is_pending():  # Ctrl-C reaches the compiler too
        return build_now
    return lambda: _native_launcher(state, built.result)


def _native_launcher(state: BackendState, library: Callable[[], Any]) -> NativeLauncher | None:
    try:
        return NativeLauncher(state, library())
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
        with interrupts.deferred(), LOCK, collector_paused():
            make_launcher = (lambda: None) if _overrides else _load_and_choose(state)
        with interrupts.deferred(), LOCK:
            if _overrides is None:
                _overrides = Overrides(state, make_launcher())
    return _overrides
