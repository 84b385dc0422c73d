"""The compile server: plans what its parent planned and what it may call next, and compiles that in forked workers.

It ends with its parent, or once it has been idle for a while. It never touches the device.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import os
import shutil
import signal
import tempfile
import time
from functools import cache, partial

from flag_gems.runtime.adapters import triton_cache
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.background import confinement, predictions
from flag_gems.runtime.background.lengths import OtherLengths
from flag_gems.runtime.background.messages import Planned, Reader
from flag_gems.runtime.background.same_bits import stock_may_serve
from flag_gems.runtime.background.workers import DEFERRED, LIKELY, SLOW, SPECULATIVE, URGENT, Job, Workers
from flag_gems.runtime.configs.store import Store
from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.devices.compiling import Compiler
from flag_gems.runtime.devices.driver import LoadedKernel
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.devices.machine import Machine
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.replay.native import build

_IDLE_SECONDS = 15
_POLL_SECONDS = 0.01
_MESSAGES_AT_ONCE = 32
_NICENESS = 5  # no more, since the parent may come to wait for a worker
_BUILD_JOBS = 4
_BUILD_DELAY = 1.0  # seconds, in which a first step's kernels get ahead of the native replay in the queue
_SLOW_FAMILIES = ("attention", "conv", "matmul", "sorting")  # their kernels take seconds to compile, and others 0.2


class _Target:
    """Plans and compiles for the parent's device."""

    def __init__(self, machine: Machine) -> None:
        self._state = state = get_backend_state()
        state.confirm_arch(machine.arch_target)
        self.driver, self._store = DryDriver(state.driver, machine), Store(machine.store_folder)
        options = getattr(state.driver, "compile_options", {})
        self.compiler = Compiler(machine.triton_target, options, state.vendor, waits=False)

    def kernels(self, planned: Planned) -> list[LoadedKernel]:
        ambient.READERS.update({name: lambda value=value: value for name, value in planned.settings.items()})
        self._state.tuning.stores[planned.call.device_index or 0] = self._store
        plan = Planning(planned.key, self._state, self.driver, planned.routes).plan_or_raise(planned.call)
        return [launch.kernel for launch in plan.launches]


_target = cache(_Target)


def _compile_launch(machine: Machine, planned: Planned, position: int) -> None:
    """In a worker. It plans the call again, since a kernel cannot be pickled."""
    target = _target(machine)
    target.compiler.compile(target.kernels(planned)[position].variant, machine.limits.shared_memory)


class Server:
    def __init__(self, machine: Machine, workers: Workers) -> None:
        self._state, self._target = get_backend_state(), _target(machine)
        self._machine, self._workers = machine, workers
        self._priorities: dict[LoadedKernel, int] = {}
        self._lengths = OtherLengths()
        self._rehearsed: set[LoadedKernel] = set()
        self._forward_calls: collections.deque[tuple[Planned, list[LoadedKernel]]] = collections.deque()

    def take(self, planned: Planned) -> None:
        """An error only loses a prediction. If it is a kernel's, the parent will meet it and report it."""
        if planned.key not in DECLARED:  # the user's own op
            return
        with contextlib.suppress(Exception):
            is_slow = is_own(planned.key) or DECLARED[planned.key].family in _SLOW_FAMILIES
            kernels = self._compile(planned, SLOW if is_slow else URGENT)
            self._lengths.add(planned)
            if planned.is_rehearsed:
                self._rehearsed.update(kernels)
            else:
                self._forward_calls.append((planned, kernels))

    def speculate(self) -> bool:
        """Plans one call's backward pass, or else one call at another length. False if there is none left."""
        with contextlib.suppress(Exception):
            if self._forward_calls:
                planned, kernels = self._forward_calls.popleft()
                if not (kernels and self._rehearsed.issuperset(kernels)):
                    for likely in predictions.backward_calls(planned, self._state, self._target.driver):
                        self._compile(likely, LIKELY)
            elif (resized := self._lengths.next_call()) is None:
                return False
            else:
                self._compile(resized, SPECULATIVE)
        return True

    def _compile(self, planned: Planned, priority: int) -> list[LoadedKernel]:
        if stock_may_serve(planned, self._state.driver):
            priority = max(priority, DEFERRED)
        kernels = self._target.kernels(planned)
        for position, kernel in enumerate(kernels):
            if priority < self._priorities.get(kernel, SPECULATIVE + 1):
                self._priorities[kernel] = priority
                self._workers.add(priority, Job(partial(_compile_launch, self._machine, planned, position)))
        return kernels


def _serve(parent: int, workers: Workers, builds_replay: bool) -> None:
    state, reader, server = get_backend_state(), Reader(0), None
    source = state.driver.native_source if builds_replay else None
    state.load()
    triton_cache.hash_installation()
    began = last_busy = time.monotonic()
    while os.getppid() == parent and time.monotonic() - last_busy < _IDLE_SECONDS:
        if source and time.monotonic() - began > _BUILD_DELAY:
            jobs = min(max(workers.count // 3, 1), _BUILD_JOBS)
            workers.add(LIKELY, Job(partial(build.library_for, source, jobs), jobs, shared_as="the native replay"))
            source = None
        arrived = list(itertools.islice(reader.arrived(), _MESSAGES_AT_ONCE))
        for message in arrived:
            if isinstance(message, Machine):
                server = Server(message, workers)
            elif server:
                server.take(message)
        has_worked = arrived or (server and server.speculate())
        workers.advance(0 if has_worked else _POLL_SECONDS)
        if has_worked or not workers.is_idle:
            last_busy = time.monotonic()


def main(parent: int, count: int, builds_replay: int) -> None:
    """Messages come on standard input. The process must lead a session of its own."""
    gc.freeze()  # nothing of the parent's is ever finalised here
    confinement.close_descriptors(kept=0)
    os.nice(_NICENESS)
    tempfile.tempdir = os.environ["TMPDIR"] = scratch = tempfile.mkdtemp(prefix="flag_gems_")
    signal.signal(signal.SIGTERM, lambda *_: _end(scratch))
    try:
        if os.getppid() == parent:
            _serve(parent, Workers(count), bool(builds_replay))
    finally:
        _end(scratch)


def _end(scratch: str) -> None:
    """Ends the workers and their compilers, and removes what they were writing."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
