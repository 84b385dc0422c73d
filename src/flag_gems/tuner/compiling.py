"""Finds the kernels that calls need without touching the device, and compiles them into Triton's cache on all cores."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import multiprocessing
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from flag_gems.harness.workers import try_all
from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.background.lengths import OtherLengths
from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.devices.compiling import Compiler
from flag_gems.runtime.devices.driver import LoadedKernel
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.devices.machine import Machine
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.plan import INTEGER, Plan
from flag_gems.runtime.planning.planner import Planning
from flag_gems.tuner.workload import RecordedCall, under

_SECONDS_TO_COMPILE = 120


def find_machine() -> Machine:
    """A child process asks the first device. A process that had asked for itself could not fork workers."""
    state = get_backend_state()
    if state.vendor is None:
        raise ValueError("found no accelerator. GEMS_VENDOR=interpreter tries the command out on the CPU")

    machine = try_all(lambda _: Machine.of(state.driver, 0), 1)[0]
    if isinstance(machine, Exception):
        raise OSError(f"cannot use the device: {machine}")
    state.load()
    state.confirm_arch(machine.arch_target)
    return machine


class Planner:
    """Plans recorded calls for a machine. Calls that need the same variant get the same `LoadedKernel`."""

    def __init__(self, machine: Machine) -> None:
        self._driver = DryDriver(get_backend_state().driver, machine)

    def plan(self, call: RecordedCall, routes: bool) -> Plan:
        return self._plan(call.key, call.for_planner(self._driver.device_type), routes, call.settings)

    def at_other_lengths(self, calls: Iterable[RecordedCall]) -> Iterator[Plan]:
        """If the calls are a language model's, and its batches seem to vary in length."""
        lengths = OtherLengths()
        for call in calls:
            lengths.add(Planned(call.key, call.for_planner(self._driver.device_type), True, call.settings, False))
        for planned in iter(lengths.next_call, None):
            with contextlib.suppress(Exception):  # the sizes are a guess
                yield self._plan(planned.key, planned.call, planned.routes, planned.settings)

    def _plan(self, key: str, call: Call, routes: bool, settings: dict[str, str]) -> Plan:
        with under(settings):
            return Planning(key, get_backend_state(), self._driver, routes).plan_or_raise(call)


def kernels_of(plans: Iterable[Plan]) -> list[LoadedKernel]:
    return list(dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches))


def digest(value: Any) -> str:
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(value)).encode()).hexdigest()[:10]


@functools.cache
def kernel_digest(kernel: LoadedKernel) -> str:
    source, *rest = kernel.variant
    return digest((triton_private.source_hash(source), rest))


def plans_digest(plans: Iterable[Plan]) -> str:
    """Equal for plans that do the same, in any process."""
    launches = [launch for plan in plans for launch in plan.launches]
    integers = [[what for source, what in launch.parameters if source == INTEGER] for launch in launches]
    return digest([[(kernel_digest(launch.kernel), launch.grid) for launch in launches], integers])


def compile_all(
    kernels: Sequence[LoadedKernel], machine: Machine, workers: int, on_outcome: Callable[[int, Any], object]
) -> None:
    """In the order given. An outcome is None, or the error."""
    state = get_backend_state()

    def job(index: int) -> str | None:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # Triton prints the whole of what its assembler refuses
                compiler.compile(kernels[index].variant, machine.limits.shared_memory)
        except Exception as error:  # returned, since a worker that raises is replaced, and a new one starts slowly
            return f"{type(error).__name__}: {error}"
        return None

    if machine.triton_target is None:
        for index in range(len(kernels)):
            on_outcome(index, None)
    elif kernels:
        compiler = Compiler(machine.triton_target, getattr(state.driver, "compile_options", {}), state.vendor)
        try_all(job, len(kernels), _SECONDS_TO_COMPILE, workers=workers, on_outcome=on_outcome, in_order=True)


@contextlib.contextmanager
def in_background(
    kernels: Sequence[LoadedKernel], machine: Machine, workers: int
) -> Iterator[Callable[[Iterable[LoadedKernel]], bool]]:
    """Yields a function, for this process or its children, that waits for some kernels and says if they compiled."""
    context = multiprocessing.get_context("fork")
    waiting, compiled, failed = range(3)
    states = context.RawArray("b", len(kernels))
    positions = {kernel: index for index, kernel in enumerate(kernels)}

    def note(index: int, error: Any) -> None:
        states[index] = failed if error else compiled

    def serve() -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinding stops the workers
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.nice(10)  # a measurement must not wait for a core
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # where the compiler dumps its IR when a config is impossible
        try:
            compile_all(kernels, machine, workers, note)
        finally:
            states[:] = [state or failed for state in states]

    def wait(wanted: Iterable[LoadedKernel]) -> bool:
        indices = [positions[kernel] for kernel in wanted if kernel in positions]
        while any(states[index] == waiting for index in indices):
            time.sleep(0.01)
        return all(states[index] == compiled for index in indices)

    sys.stdout.flush()
    process = context.Process(target=serve)
    process.start()
    try:
        yield wait
    finally:
        process.terminate()
        process.join()
