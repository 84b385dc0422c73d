"""Holds Python's signal handlers back over a critical section, and runs them when it ends.

A handler can raise anything, between any two bytecodes of the main thread. Inside `deferred()` none runs, so its
exception cannot leave our state half changed, be wrapped by Triton's compiler, or pass for a kernel's failure.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts each value to an enum, at 20 times the cost
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

_SIGNALS = sorted(_signal.valid_signals())
_PATIENCE = 10.0  # seconds for which Ctrl-C waits, before another one gets through to a section that hangs

# `signal.signal` also replaces the system's record of a signal: its flags, and a handler that C code has installed.
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256  # room for any platform's `struct sigaction`


class _StandIn:
    """Takes a handler's place. Outside a section it calls the handler, so one that is left behind does no harm."""

    def __init__(self, number: int, handler: Handler) -> None:
        self.number, self.handler, self.action = number, handler, _Action()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _section.depth:
            *_, since = _section.arrived.setdefault(number, (self.handler, frame, time.monotonic()))
            if number != _signal.SIGINT or time.monotonic() - since < _PATIENCE:
                return
            del _section.arrived[number]
        self.handler(number, frame)

    def install(self) -> None:
        _sigaction(self.number, None, self.action)
        _signal.signal(self.number, self)

    def remove(self) -> None:
        if _signal.getsignal(self.number) is self:
            _signal.signal(self.number, self.handler)
            _sigaction(self.number, self.action, None)


class _Section:
    """The main thread's. The order of the statements matters: a handler can run at any call while `depth` is 0."""

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident
        self.depth = 0
        self.arrived: dict[int, tuple[Handler, FrameType | None, float]] = {}  # by signal
        self._handlers: list[Any] = []
        self._stand_ins: list[_StandIn] = []

    def __enter__(self) -> None:
        if threading.get_ident() != self.thread:
            return
        if not self.depth:
            handlers = list(map(_signal.getsignal, _SIGNALS))
            if handlers != self._handlers:
                self._stand_ins = [_StandIn(*each) for each in zip(_SIGNALS, handlers) if callable(each[1])]
                self._handlers = handlers
            try:
                for each in self._stand_ins:
                    each.install()
            except BaseException:
                self._remove_stand_ins()
                raise
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        if threading.get_ident() != self.thread:
            return
        if self.depth > 1:
            self.depth -= 1
            return
        try:
            self._remove_stand_ins()
        finally:
            self.depth = 0
            if self.arrived:
                arrived, self.arrived = self.arrived, {}
                _run_handlers(arrived)

    def _remove_stand_ins(self) -> None:
        for each in self._stand_ins:
            each.remove()

    def after_fork(self) -> None:
        """The thread that forked is the child's main thread. Signals that arrived were for the parent."""
        self.arrived = {}
        if threading.get_ident() != self.thread:
            self.thread, self.depth = threading.get_ident(), 0
            self._remove_stand_ins()


def _run_handlers(arrived: dict[int, tuple[Handler, FrameType | None, float]]) -> None:
    number, (handler, frame, _) = arrived.popitem()
    try:
        if arrived:
            _run_handlers(arrived)  # those that came earlier
    finally:
        handler(number, frame)


_section = _Section()
os.register_at_fork(after_in_child=_section.after_fork)


def deferred() -> _Section:
    """A context manager for a critical section. Sections nest. On other threads it does nothing."""
    return _section


def is_pending() -> bool:
    """Whether a signal waits for the section to end. Sent to a process group, it has also killed any compiler."""
    return bool(_section.arrived)


class ExitMethod:
    """Makes an `__exit__` that calls `leave(instance, done)` even if a signal arrives just before it.

    Python runs pending handlers on entering a function, ahead of any `try` in it. A generator that is resumed is
    already inside its `try`. `leave` is called again after an exception, so it notes in `done` that it has run.
    """

    def __init__(self, leave: Callable[[Any, list[bool]], None]) -> None:
        self._leave = leave

    def __get__(self, instance: Any, owner: type) -> Callable[..., None]:
        if instance is None:  # as `ExitStack` looks it up
            return lambda instance, *exception: self.__get__(instance, owner)(*exception)
        waiting = _when_resumed(functools.partial(self._leave, instance, []))
        next(waiting)
        # Only C code may run before the generator. `min` sends it each argument, and returns the first, None.
        return functools.partial(min, None, key=waiting.send)


def _when_resumed(action: Callable[[], None]) -> Generator[int, Any, None]:
    try:
        yield 0
        action()
    except GeneratorExit:
        raise
    except BaseException:
        action()
        raise
    while True:
        yield 0
