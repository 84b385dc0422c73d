"""Starts a compile server when a kernel is missing from the cache, and tells it what this process plans.

Nothing here waits for the server or needs it to succeed: the two meet only in the caches on disk.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gc
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import torch

from flag_gems.runtime.adapters import torch_private, triton_cache
from flag_gems.runtime.background import confinement, messages, starting
from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.background.same_bits import stock_may_serve
from flag_gems.runtime.concurrency.cores import cores
from flag_gems.runtime.declines import StillCompiling
from flag_gems.runtime.devices.machine import Machine
from flag_gems.runtime.observe import watch
from flag_gems.runtime.planning import ambient

if TYPE_CHECKING:
    from flag_gems.runtime.backend import BackendState
    from flag_gems.runtime.devices.driver import Driver
    from flag_gems.runtime.planning.builder import Call
    from flag_gems.runtime.planning.planner import Planning
    from flag_gems.runtime.planning.variants import Variant

WORKERS_VARIABLE = "GEMS_COMPILE_WORKERS"

_MOST_WORKERS = 16
_MOST_CALLS = 2048  # that are kept or sent, apart from those that miss a kernel. A model's step has a few hundred
_MOST_STARTS, _MOST_REHEARSALS = 8, 16
_MOST_GIB_TO_REHEARSE = 64
_WAITS_OF_COLD_START = 3  # kernels that calls have waited for
_PATIENCE = 30.0  # seconds for which stock serves in a kernel's place, before we compile it ourselves


def worker_count() -> int:
    """For the whole machine. By default every rank keeps a core for itself."""
    chosen = os.environ.get(WORKERS_VARIABLE, "").strip()
    if chosen and not chosen.isdecimal():
        raise ValueError(f"{WORKERS_VARIABLE}={chosen!r} is not a number of processes")
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(chosen) if chosen else min(max(cores() - (int(ranks) if ranks.isdecimal() else 1), 0), _MOST_WORKERS)


def _is_alive(child: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return not os.waitpid(child, os.WNOHANG)[0]
    return False


def _collect_garbage(driver: Driver) -> None:
    """Planning soon causes a walk over the program's heap, of up to a second. While the workers compile, it is free."""
    if gc.isenabled() and not driver.is_capturing():
        gc.collect()


class Background:
    """Its methods are called with `LOCK` held."""

    def __init__(self) -> None:
        self._server = 0  # its process id
        self._outbox: IO[bytes] | None = None
        self._starts = self._waits = 0
        self._machine: Machine | None = None
        self._history: list[Planned] = []
        self._sent: set[int] = set()
        self._missing_since: dict[Any, float] = {}
        self._current: tuple[Planning, Planned] | None = None
        self._embedded_shapes: set[tuple[int, ...]] = set()
        self._rehearsed: list[tuple[Any, bool, Any]] = []  # a module, whether it had gradients, and its inputs' shapes
        self._rehearsals: list[int] = []  # the processes that have not been reaped

    @property
    def is_running(self) -> bool:
        self._rehearsals = list(filter(_is_alive, self._rehearsals))
        self._server = self._server if self._server and _is_alive(self._server) else 0
        return bool(self._server)

    def can_start(self, state: BackendState) -> bool:
        is_wanted = state.driver.compiles_ahead and self._starts < _MOST_STARTS and worker_count() > 0
        return is_wanted and triton_cache.folder() is not None and bool(sys.executable)

    def start(self, state: BackendState, builds_replay: bool = False) -> bool:
        """Whether a server is running."""
        if self.is_running or not self.can_start(state):
            return self.is_running
        cache = triton_cache.folder()
        assert cache is not None
        self._starts += 1
        self.forget_server()
        try:
            cache.mkdir(parents=True, exist_ok=True)
            self._outbox = tempfile.TemporaryFile("a+b", buffering=0, dir=cache)  # fails if the cache is read-only
            fcntl.fcntl(self._outbox, fcntl.F_SETFL, os.O_APPEND)  # a rehearsal writes to it too
            arguments = self._outbox.fileno(), os.getpid(), worker_count(), int(builds_replay)
            if starting.may_fork():
                self._server = starting.fork(*arguments)
            else:
                self._server = starting.spawn(*arguments, vendor=str(state.vendor_name), cache=cache)
        except (OSError, NotImplementedError):
            self._starts = _MOST_STARTS
        return self.is_running

    def stop(self) -> None:
        """Does not wait for it."""
        if self.is_running and self._server:  # to `kill`, 0 means the whole process group
            os.kill(self._server, signal.SIGTERM)
        for each in self._rehearsals:
            os.kill(each, signal.SIGKILL)

    def forget_server(self) -> None:
        """It has ended, or belongs to the process that this one was forked from."""
        if self._outbox:
            self._outbox.close()
        self._server, self._outbox, self._sent = 0, None, set()

    def wants_every_shape(self, key: str) -> bool:
        """Whether no template may serve `key` yet. The server learns from an embedding that lengths vary."""
        return key == "embedding" and self.is_running and len(self._embedded_shapes) < 4

    @contextlib.contextmanager
    def planning(self, planning: Planning, call: Call) -> Iterator[None]:
        settings = {name: read() for name, read in ambient.READERS.items()}
        planned = Planned(planning.key, call, planning.routes, settings, torch.is_grad_enabled())
        before, self._current = self._current, (planning, planned)
        if self.wants_every_shape(planning.key):
            self._embedded_shapes.add(call.arguments[1].shape)
        try:
            yield
        finally:
            self._current = before
        if len(self._history) < _MOST_CALLS:
            if not self.is_running or self._send(planning, planned):
                self._history.append(planned)

    def kernel_is_missing(self, variant: Variant) -> None:
        """Called before a compilation. Raises `StillCompiling` if stock can serve the call meanwhile."""
        if self._current is None:
            return
        planning, planned = self._current
        key, now = (id(variant.kernel), *variant[1:]), time.monotonic()
        need_not_wait = not watch.observers and stock_may_serve(planned, planning.driver)
        if key not in self._missing_since and self.start(planning.state):
            self._missing_since[key] = now
            if self._send(planning, planned) and len(self._history) < _MOST_CALLS:
                self._history.append(planned)
            with contextlib.suppress(Exception):  # the kernels are then found one by one
                self._rehearse(planning, planned, waits=not need_not_wait)
            self._waits += not need_not_wait
            if not need_not_wait and self._waits == _WAITS_OF_COLD_START:
                _collect_garbage(planning.driver)
        if need_not_wait and self.is_running and now - self._missing_since.get(key, -_PATIENCE) < _PATIENCE:
            raise StillCompiling(StillCompiling.REASON)

    def _rehearse(self, planning: Planning, planned: Planned, waits: bool) -> None:
        """Once for a model in training and once in inference, and again where other shapes make a call wait."""
        from flag_gems.runtime.background import rehearsal

        calls, trains = rehearsal.current_calls(), planned.has_backward or torch_private.is_in_autograd_function()
        if not calls or len(self._rehearsed) == _MOST_REHEARSALS:
            return
        model, shapes = (id(calls[0][0]), calls[0][0].training), rehearsal.shapes_in(calls[0])
        for other, trained, other_shapes in self._rehearsed:  # a training step has parts without gradients too
            if other == model and (trained or not trains) and (other_shapes == shapes or not waits):
                return
        self._rehearsed.append((model, trains, shapes))
        if confinement.is_possible() and starting.private_gib() < _MOST_GIB_TO_REHEARSE:
            assert self._machine and self._outbox
            step = rehearsal.current_step(calls, trains, planning.driver)
            self._rehearsals.append(rehearsal.start(step, planned, self._machine, self._outbox.fileno()))

    def _send(self, planning: Planning, planned: Planned) -> bool:
        """Whether the call is new to the server. A new server first gets the machine, and the calls so far."""
        if not self._sent:
            self._machine = self._machine or Machine.of(planning.driver, planned.call.device_index or 0)
            for message in (self._machine, *self._history):
                self._write(message)
        return self._write(planned)

    def _write(self, message: Any) -> bool:
        assert self._outbox is not None
        try:
            content = messages.encode(message)
        except Exception:  # an argument that cannot be pickled
            return False
        if hash(content) in self._sent:
            return False
        self._sent.add(hash(content))
        try:
            if self._outbox.write(content) < len(content):
                self.stop()
        except OSError:  # the disk is full
            self.stop()
        return True


BACKGROUND = Background()
atexit.register(BACKGROUND.stop)
os.register_at_fork(after_in_child=BACKGROUND.forget_server)
