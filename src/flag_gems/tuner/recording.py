"""Records the calls that reach our planners. Stock computes them meanwhile, so recording waits for no compiler."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import flag_gems
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.workers import in_child, joining_leftovers
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.declines import NotOurs, Routed
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.dispatch import stock
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.dispatch.script import run_script
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.handover import HandOver
from flag_gems.runtime.planning.operands import Guard
from flag_gems.runtime.planning.planner import MOST_PLANS_PER_KEY, Planning
from flag_gems.runtime.planning.schema import Role
from flag_gems.runtime.replay.python import PythonReplay
from flag_gems.tuner import contents, workload
from flag_gems.tuner.workload import RecordedCall

_RECORDING = NotOurs("the call is being recorded")


class _Thread(threading.local):
    is_busy = False  # the recorder's own calls are not part of the workload
    hidden_beyond = sys.maxsize  # nor are those of a stock kernel that stands in for ours, at this depth


class Recorder:
    def __init__(self, reads_data: bool) -> None:
        self._reads_data = reads_data
        self._driver = DryDriver(get_backend_state().driver)
        self._thread = _Thread()
        self._seen: dict[str, dict[str, tuple[RecordedCall | None, bool]]] = {}  # by shapes, and then by numbers

    @property
    def calls(self) -> list[RecordedCall]:
        return [call for alike in self._seen.values() for call, _ in alike.values() if call]

    def observe(self, planning: Planning, args: tuple[Any, ...], call: Call) -> None:
        thread, depth = self._thread, stock.thread.depth
        if call.refusal is not None or call.device_index is None:
            return
        if not thread.is_busy and depth <= thread.hidden_beyond:
            thread.is_busy = True
            try:
                is_ours = self._count(planning, args)
            finally:
                thread.is_busy = False
            thread.hidden_beyond = depth if is_ours else sys.maxsize
            if is_ours is None:
                return
        if not is_own(planning.key) and torch_private.has_stock_kernel(planning.key, get_overrides().dispatch_key):
            call.refusal = _RECORDING

    def _count(self, planning: Planning, args: tuple[Any, ...]) -> bool | None:
        """Whether a kernel of ours would run. None if the call only leads to others, as resizing an `out=` does."""
        device_type = self._driver.device_type
        arguments = workload.encode(args, device_type)
        settings = workload.settings_now()
        alike = self._seen.setdefault(f"{workload.without_numbers(planning.key, arguments)}{settings}", {})
        numbers = repr(arguments)
        if numbers not in alike and len(alike) >= MOST_PLANS_PER_KEY:
            numbers = next(reversed(alike))
        if numbers in alike:
            known, is_ours = alike[numbers]
            alike[numbers] = known and known._replace(calls=known.calls + 1), is_ours
            return is_ours
        dry = Planning(planning.key, planning.state, self._driver, planning.routes)
        plan = dry.plan(describe(planning.schema, args, device_type), lambda plan: plan)
        if plan.resize or isinstance(plan.decline, HandOver):
            return None
        recorded = None
        if plan.launches or isinstance(plan.decline, Routed):
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            args = self._with_rounded_integers(planning, args)
            arguments = workload.encode(args, device_type)
            for encoded, value, name in zip(arguments, args, planning.schema.names):
                if (self._reads_data and not is_capturing) or _has_host_tensor(value):
                    workload.add_contents(encoded, value, name)
            recorded = RecordedCall(planning.key, arguments, settings)
        alike[numbers] = recorded, plan.decline is None
        return plan.decline is None

    def _with_rounded_integers(self, planning: Planning, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A scalar may be the user's data, as in `ids.fill_(token)`. It stays exact only if the plan needs that."""
        dry = Planning(planning.key, planning.state, self._driver, routes=False)

        def guards(args: tuple[Any, ...]) -> list[Guard]:
            return dry.plan(describe(dry.schema, args, self._driver.device_type), lambda plan: plan.guards)

        for position, (role, value) in enumerate(zip(dry.schema.roles, args)):
            is_tensor = isinstance(value, torch.Tensor)
            on_host = is_tensor and not value.ndim and value.device.type != self._driver.device_type
            number = value.item() if on_host else value
            if role is not Role.VALUE and type(number) is int and abs(number) > 8:
                rounded = contents.rounded_towards_zero(number)
                changed = (*args[:position], value.new_tensor(rounded) if on_host else rounded, *args[position + 1 :])
                if guards(changed) == guards(args):
                    args = changed
        return args


def _has_host_tensor(value: Any) -> bool:
    """A planner may ask for the value of one."""
    return any(each.is_cpu for each in tensors_in(value))


@contextlib.contextmanager
def recording(reads_data: bool = True) -> Iterator[Recorder]:
    """For a process of its own, because it has to choose the Python replay. Reading data waits for the device."""
    os.environ["GEMS_LAUNCHER"] = "python"
    overrides = get_overrides()
    if overrides.launcher.name != "python":
        raise RuntimeError("calls cannot be recorded once the native replay has been loaded")
    recorder = Recorder(reads_data)
    overrides.forget_plans()
    PythonReplay.observer = recorder.observe
    try:
        yield recorder
    finally:
        PythonReplay.observer = None


def record_script(script: str, args: Sequence[str], save_to: Path | None = None) -> list[RecordedCall]:
    """Runs the script with the library on, in a child process."""
    if not os.path.exists(script):
        raise FileNotFoundError(f"there is no script {script}")
    if save_to and not save_to.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {save_to}: there is no folder {save_to.parent}")
    with tempfile.TemporaryDirectory(prefix="flag_gems_") as folder:
        file = Path(folder, "workload.json")

        def run() -> bool:
            with recording() as recorder:
                flag_gems.enable()
                with joining_leftovers():
                    if run_script(script, args, restore=False):
                        return False
            workload.save(recorder.calls, file)
            return True

        if not in_child(run) or not file.exists():
            raise ValueError(f"{script} failed, so nothing was recorded")
        calls = workload.load(file)
    if not calls:
        raise ValueError(f"{script} called no op of ours on the device {flag_gems.device!r}")
    if save_to:
        workload.save(calls, save_to)
    return calls
