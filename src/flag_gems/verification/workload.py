"""`flag_gems.verify()`: checks the calls of a running workload against stock, without changing what it computes."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from flag_gems.harness.calls import AtenCall
from flag_gems.harness.workers import is_out_of_memory
from flag_gems.runtime import device, torch_device_fn
from flag_gems.runtime.backend import get_backend_state, import_tree
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.dispatch import scopes, switch
from flag_gems.runtime.dispatch.registry import REGISTRY, split_key
from flag_gems.runtime.observe import watch
from flag_gems.runtime.observe.counters import tally
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.schema import Role
from flag_gems.verification import copies
from flag_gems.verification.exclusions import names_to_exclude
from flag_gems.verification.report import Finding, Report, announce, announce_finding
from flag_gems.verification.reproducer import reproducer
from flag_gems.verification.shadow import Shadow, Unchecked, first_line

T = TypeVar("T")


@contextlib.contextmanager
def verify(*, times: int = 1, rtol: float | None = None, atol: float = 0.0, enable: bool = True) -> Iterator[Report]:
    """Check each distinct call that runs in Triton against stock. Prints to stderr what disagrees, and a summary.

    Args:
        times: how often a call is checked, among those with the same shapes, strides and options.
        rtol, atol: differences to accept. Those that rounding explains always are.
        enable: turn the library on for the block, if it is off.
    """
    checker = Checker(times, rtol, atol, announce_finding)
    with switch.use_gems() if enable and not switch.is_on() else contextlib.nullcontext():
        checker.start()
        try:
            yield checker.report
        finally:
            checker.stop()
            announce(str(checker.report))


class _Thread(threading.local):
    wrong_calls = 0


class Checker:
    """An observer of calls. `on_finding` hears of each finding at once, as the process may not live to report it."""

    def __init__(
        self,
        times: int,
        rtol: float | None,
        atol: float,
        on_finding: Callable[[Finding], object],
        most_per_overload: float = math.inf,
    ) -> None:
        if not isinstance(times, int) or times < 1:
            raise ValueError(f"times must be a positive integer, not {times!r}")
        for name, value in (("rtol", rtol or 0), ("atol", atol)):
            if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
        self.report = Report()
        self._times, self._rtol, self._atol = times, rtol, atol
        self._on_finding, self._most_per_overload = on_finding, most_per_overload
        self._checks: collections.Counter[int] = collections.Counter()  # made or tried, by kind of call
        self._left_to_stock: set[int] = set()
        self._wrong: set[int] = set()
        self._thread = _Thread()
        self._lock = threading.Lock()

    def start(self) -> None:
        get_backend_state().load()
        import_tree("flag_gems.testing.cases")  # for the references and comparisons
        scopes.observe(self._observe)

    def stop(self) -> None:
        scopes.observe(self._observe, wanted=False)

    def _observe(self, key: str, arguments: tuple[Any, ...], is_direct: bool, run: Callable[[], Any]) -> Any:
        if _is_a_step(key):
            return run()
        call = AtenCall(key, arguments)
        kind = _kind(call, is_direct)
        if kind in self._left_to_stock:
            count, returned = _calls_taken(key), run()
            if _calls_taken(key) != count:  # a number's value made the difference
                self._left_to_stock.discard(kind)
            return returned
        if self._checks[kind] < self._times and self.report.checked[key] < self._most_per_overload:
            with interrupts.deferred():  # or a signal handler's exception would pass for a failed check
                return self._run_and_check(call, kind, is_direct, run)
        self._thread.wrong_calls += kind in self._wrong
        return run()

    def _run_and_check(self, call: AtenCall, kind: int, is_direct: bool, run: Callable[[], Any]) -> Any:
        key, count = call.key, _calls_taken(call.key)
        shadow: Shadow | str  # or why there is none, which matters only if the call turns out to be ours
        try:
            shadow = _aside(call, lambda: Shadow(call, self._rtol, self._atol))
        except Exception as error:
            shadow = _reason(error)
        wrong_calls = self._thread.wrong_calls
        returned = run()
        if _calls_taken(key) == count:
            self._left_to_stock.add(kind)
            return returned
        try:
            if isinstance(shadow, str):
                raise Unchecked(shadow)
            if self._thread.wrong_calls != wrong_calls:
                raise Unchecked("it calls an op that is wrong")
            finding = _aside(call, lambda: self._check(shadow, returned, is_direct))
        except Exception as error:
            with self._lock:
                self.report.unchecked[key, _reason(error)] += 1
                if not _is_capturing():
                    self._checks[kind] += 1
            return returned
        with self._lock:
            self.report.checked[key] += 1
            self._checks[kind] += 1
            if finding:
                self._wrong.add(kind)
                self._thread.wrong_calls += 1
                self.report.findings.append(finding)
                try:
                    self._on_finding(finding)
                except (OSError, ValueError) as error:  # the workload is not to hear of it
                    announce(f"could not record a finding: {error}")
        return returned

    def _check(self, shadow: Shadow, returned: Any, is_direct: bool) -> Finding | None:
        call = shadow.before
        problem: str | None
        try:
            _wait_for_device()
        except RuntimeError as error:  # the device was sound before the call, and now its data is out of reach
            problem, has_data = f"the device faulted: {first_line(error)}", False
        else:
            with copies.giving_back():
                problem, has_data = shadow.check(returned), True
        if problem is None:
            return None
        is_first = all(each.key != call.key for each in self.report.findings)
        given = {"rtol": self._rtol, "atol": self._atol or None}
        options = {name: value for name, value in given.items() if value is not None}
        policy = "triton" if is_direct else ambient.policy
        script = reproducer(call, policy, options, has_data) if is_first else None
        return Finding(call.key, str(call), problem, script)


def _reason(error: Exception) -> str:
    if isinstance(error, Unchecked):
        return str(error)
    if is_out_of_memory(error):
        return "stock or the reference ran out of memory"
    return f"the check raised {type(error).__name__}: {first_line(error)}"


@functools.cache
def _is_a_step(key: str) -> bool:
    """Whether it is a private part of an aten op, which is checked as a whole."""
    return is_own(key) and bool(names_to_exclude([DECLARED[key].name]))


@functools.cache
def _rows_of(key: str) -> list[str]:
    """In `stats()`: its own, and those of the composed ops that its planner may hand a call over to."""
    name = DECLARED[key].name
    return [
        key,
        *(other for other, each in DECLARED.items() if each.composed and each.name == name and _is_a_step(other)),
    ]


def _calls_taken(key: str) -> int:
    """By our kernels, and by an external one in front of them. The count tells whether a call went to stock."""
    in_front = REGISTRY.preferred(*split_key(key))
    external = [f"{key} [{in_front.name}]"] if in_front and in_front.external else []
    return sum(tally(row).count for row in (*_rows_of(key), *external))


def _kind(call: AtenCall, is_direct: bool) -> int:
    """Calls of one kind get the same plan, as far as can be told from outside."""
    addresses: dict[int, int] = {}

    def describe(value: Any, role: Role) -> Any:
        if isinstance(value, torch.Tensor):
            address = value.data_ptr()
            alias = addresses.setdefault(address, len(addresses))
            return value.dtype, value.device, value.shape, value.stride(), not address % 16, alias
        if isinstance(value, (list, tuple)):
            return tuple([describe(each, role) for each in value])
        if role is Role.VALUE or not isinstance(value, (int, float)):
            return value if role is Role.VALUE else type(value)
        # `pow(x, 2)` has a kernel of its own, but a learning rate is another at each step.
        return type(value), value if abs(value) <= 8 and value * 2 % 1 == 0 else (value > 0, abs(value) < 1)

    settings = [read() for read in ambient.READERS.values()]
    # As text, because hash(-1) == hash(-2).
    return hash(repr((call.key, is_direct, settings, list(map(describe, call.arguments, call.schema.roles)))))


def _aside(call: AtenCall, work: Callable[[], T]) -> T:
    """Does `work` with stock's kernels on the caller's stream, and waits for it.

    A new thread is free of all that the workload has set for its own: autocast, inference mode, dispatch modes, and the
    hooks by which activation checkpointing counts saved tensors.
    """
    if _is_capturing():
        raise Unchecked("it was captured into a graph")
    index = next((each.device.index for each in call.tensors if each.device.type == device.name), None)
    stream = None if index is None else torch_device_fn.current_stream(index)
    outcome: list[Any] = []

    def body() -> None:
        watch.thread.uses_stock = True
        try:
            with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
                if stream is not None:
                    torch_device_fn.set_device(index)
                    torch_device_fn.set_stream(stream)
                outcome.append(work())
                if not isinstance(outcome[0], Finding):
                    _wait_for_device()
        except Exception as error:
            outcome.append(error.with_traceback(None))

    thread = threading.Thread(target=body, name="flag_gems.verify", daemon=True)
    thread.start()
    thread.join()
    if isinstance(outcome[-1], Exception):
        raise outcome.pop()
    return outcome.pop()


def _wait_for_device() -> None:
    if device.name != "cpu":
        torch_device_fn.current_stream().synchronize()


def _is_capturing() -> bool:
    return hasattr(torch_device_fn, "is_current_stream_capturing") and torch_device_fn.is_current_stream_capturing()
