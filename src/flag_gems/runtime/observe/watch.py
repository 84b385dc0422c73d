"""Shows observers every call that reaches one of our kernels, on any thread, and lets them run stock beside it.

While there is an observer, each override has a Python kernel over it. A dispatch mode would miss other threads and the
calls inside stock kernels, and PyTorch takes other paths under one, so the run would not be the user's.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.dispatch.stock import Stock

# Takes the key, all the arguments, whether the call is a direct one, and `run`. Returns what `run()` returned.
Observer = Callable[[str, tuple[Any, ...], bool, Callable[[], Any]], Any]

observers: tuple[Observer, ...] = ()  # set by `scopes`


class _Thread(threading.local):
    uses_stock = False  # this thread's calls bypass our kernels, and are neither observed nor counted


thread = _Thread()


def _observed(key: str, arguments: tuple[Any, ...], is_direct: bool, run: Callable[[], Any]) -> Any:
    for observer in observers:
        run = functools.partial(observer, key, arguments, is_direct, run)
    return run()


def direct(key: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a kernel that is called without the dispatcher, so that observers see its calls too."""
    schema = schema_for(key)

    @torch_private.hidden_from_compiler
    def call(*args: Any, **kwargs: Any) -> Any:
        if not observers:
            return kernel(*args, **kwargs)
        return _observed(key, schema.bind(args, kwargs), True, lambda: kernel(*args, **kwargs))

    return call


class Taps:
    """A tap is the Python kernel that lies over an override and shows its calls to the observers."""

    def __init__(self, dispatch_key: str) -> None:
        self._dispatch_key = dispatch_key
        self._removers: dict[str, Callable[[], None]] = {}
        self._stock: dict[str, Stock] = {}
        self._retired: collections.deque[Any] = collections.deque(maxlen=16384)  # as in `PythonLauncher`

    def set_keys(self, keys: frozenset[str], override: Callable[[frozenset[str]], None]) -> None:
        """Overrides `keys` by means of `override`, and taps them and our own ops if anything observes."""
        if not observers and not self._removers:
            return override(keys)
        tapped = keys | {key for key in DECLARED if is_own(key)} if observers else frozenset()
        for key in self._removers.keys() - tapped:
            self._remove(key)
        added = tapped - self._removers.keys()
        override(keys - added)  # stock can only be captured while nothing lies over it
        for key in added:
            if not is_own(key):
                self._stock.setdefault(key, Stock(schema_for(key), self._dispatch_key)).capture()
        override(keys)
        for key in added:
            self._install(key)

    @contextlib.contextmanager
    def lifted(self, key: str) -> Iterator[None]:
        """For replacing the override beneath a tap."""
        is_tapped = key in self._removers
        if is_tapped:
            self._remove(key)
        try:
            yield
        finally:
            if is_tapped:
                self._install(key)

    def _present(self, key: str) -> Stock:
        kernel = Stock(schema_for(key), self._dispatch_key)
        kernel.capture()
        return kernel

    def _install(self, key: str) -> None:
        tap = _tap(self._present(key), self._stock.get(key))
        self._removers[key] = torch_private.register_kernel(key, tap, self._dispatch_key)

    def _remove(self, key: str) -> None:
        self._retired.append(self._present(key).kernel)
        self._removers.pop(key)()


@functools.cache
def taps(dispatch_key: str) -> Taps:
    return Taps(dispatch_key)


def _tap(ours: Stock, stock: Stock | None) -> Callable[..., Any]:
    schema = ours.schema

    @torch_private.hidden_from_compiler
    def tap(*args: Any, **kwargs: Any) -> Any:
        arguments = schema.bind(args, kwargs)
        if not thread.uses_stock:
            return _observed(schema.key, arguments, False, lambda: ours.run(arguments))
        if stock is None or stock.kernel is None:
            raise NotImplementedError(f"PyTorch has no kernel for {schema.key} on this device")
        return stock.run(arguments)

    return tap
