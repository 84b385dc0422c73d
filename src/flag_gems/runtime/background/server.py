"""The compile server: plans what its parent planned and what it may call next, and compiles that in forked workers.

It ends with its parent, or once it has been idle for a while. It never touches the device.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import os
import shutil
import signal
import tempfile
import time
from functools import partial

from flag_gems.runtime.adapters import triton_cache
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.background import confinement, predictions
from flag_gems.runtime.background.lengths import OtherLengths
from flag_gems.runtime.background.messages import Planned, Reader
from flag_gems.runtime.background.same_bits import stock_may_serve
from flag_gems.runtime.background.workers import DEFERRED, LIKELY, SPECULATIVE, URGENT, Job, Workers
from flag_gems.runtime.configs.store import Store
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.devices.compiling import Compiler
from flag_gems.runtime.devices.driver import LoadedKernel
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.devices.machine import Machine
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.planning.variants import Variant
from flag_gems.runtime.replay.native import build

_IDLE_SECONDS = 15
_POLL_SECONDS = 0.01
_NICENESS = 5  # no more, since the parent may come to wait for a worker
_BUILD_JOBS = 4


class _Missing(Exception):
    pass


def _raise_missing(variant: Variant) -> None:
    raise _Missing


class Server:
    def __init__(self, machine: Machine, workers: Workers) -> None:
        self._state = state = get_backend_state()
        state.confirm_arch(machine.arch_target)
        self._machine, self._workers = machine, workers
        self._driver, self._store = DryDriver(state.driver, machine), Store(machine.store_folder)
        options = getattr(state.driver, "compile_options", {})
        self._probe = Compiler(machine.triton_target, options, state.vendor, _raise_missing)
        self._compiler = Compiler(machine.triton_target, options, state.vendor, waits=False)
        self._priorities: dict[LoadedKernel, int] = {}
        self._lengths = OtherLengths()
        self._rehearsed: set[LoadedKernel] = set()
        self._forward_calls: collections.deque[tuple[Planned, list[LoadedKernel]]] = collections.deque()

    def take(self, planned: Planned) -> None:
        """An error only loses a prediction. If it is a kernel's, the parent will meet it and report it."""
        if planned.key not in DECLARED:  # the user's own op
            return
        with contextlib.suppress(Exception):
            kernels = self._compile(planned, URGENT)
            if planned.is_rehearsed:
                self._rehearsed.update(kernels)
            else:
                self._lengths.add(planned)
                self._forward_calls.append((planned, kernels))

    def speculate(self) -> bool:
        """Plans one call's backward pass, or else one call at another length. False if there is none left."""
        with contextlib.suppress(Exception):
            if self._forward_calls:
                planned, kernels = self._forward_calls.popleft()
                if not (kernels and self._rehearsed.issuperset(kernels)):
                    for likely in predictions.backward_calls(planned, self._state, self._driver):
                        self._compile(likely, LIKELY)
            elif (resized := self._lengths.next_call()) is None:
                return False
            else:
                self._compile(resized, SPECULATIVE)
        return True

    def _compile(self, planned: Planned, priority: int) -> list[LoadedKernel]:
        if stock_may_serve(planned, self._state.driver):
            priority = max(priority, DEFERRED)
        ambient.READERS.update({name: lambda value=value: value for name, value in planned.settings.items()})
        self._state.tuning.stores[planned.call.device_index or 0] = self._store
        plan = Planning(planned.key, self._state, self._driver, planned.routes).plan_or_raise(planned.call)
        shared_memory = self._machine.limits.shared_memory
        for kernel in (launch.kernel for launch in plan.launches):
            if priority < self._priorities.get(kernel, SPECULATIVE + 1):
                self._priorities[kernel] = priority
                try:
                    self._probe.compile(kernel.variant, shared_memory)
                except _Missing:
                    self._workers.add(priority, Job(partial(self._compiler.compile, kernel.variant, shared_memory)))
        self._workers.advance()
        return [launch.kernel for launch in plan.launches]


def _serve(parent: int, workers: Workers, builds_replay: bool) -> None:
    state, reader, server = get_backend_state(), Reader(0), None
    if builds_replay and (source := state.driver.native_source):
        jobs = min(max(workers.count // 3, 1), _BUILD_JOBS)
        workers.add(URGENT, Job(partial(build.library_for, source, jobs), jobs, shared_as="the native replay"))
        workers.advance()
    state.load()
    triton_cache.hash_installation()
    last_busy = time.monotonic()
    while os.getppid() == parent and time.monotonic() - last_busy < _IDLE_SECONDS:
        message = next(reader.arrived(), None)
        if isinstance(message, Machine):
            server = Server(message, workers)
        elif server and message:
            server.take(message)
        has_worked = message is not None or (server and server.speculate())
        workers.advance()
        if has_worked or not workers.is_idle:
            last_busy = time.monotonic()
        if not has_worked:
            time.sleep(_POLL_SECONDS)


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
