"""Compiles what a workload will need."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import flag_gems
from flag_gems.harness.progress import progress
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.store import Store
from flag_gems.runtime.devices.machine import Machine
from flag_gems.tuner.compiling import Planner, compile_all, kernels_of
from flag_gems.tuner.workload import RecordedCall


def warm_up(calls: Sequence[RecordedCall], machine: Machine, workers: int) -> bool:
    """Under the policy, and with the tuning results, that a later run will have. Whether every kernel compiled."""
    began = time.monotonic()
    tuning, planner = get_backend_state().tuning, Planner(machine)
    tuning.stores[0] = Store(machine.store_folder)
    failures: list[str] = []
    plans = []
    with flag_gems.use_gems(include=[]):  # builds the native replay, and reads GEMS_POLICY
        for call in calls:
            try:
                plans.append(planner.plan(call, routes=True))
            except Exception as error:
                failures.append(f"{call}: {type(error).__name__}: {error}")
        needed_now = kernels_of(plans)
        kernels = list(dict.fromkeys(needed_now + kernels_of(planner.at_other_lengths(calls))))
    with progress(len(kernels), "compiling") as advance:

        def note(index: int, error: Any) -> None:
            failures.extend([f"{kernels[index].variant.name}: {error}"] if error and index < len(needed_now) else [])
            advance(kernels[index].variant.name)

        compile_all(kernels, machine, workers, note)
    for failure in failures:
        print(f"FAILED {failure[-600:]}")
    needed = f"{len(calls)} distinct calls need {len(needed_now)} kernels"
    needed += f", and {len(kernels) - len(needed_now)} more at other lengths" * (kernels != needed_now)
    if machine.triton_target is None:
        print(f"{needed}, which are interpreted here: there is nothing to compile")
    else:
        state = f"{len(failures)} failed" if failures else "all are in Triton's cache"
        print(f"{needed}: {state}, after {time.monotonic() - began:.1f} s on {workers} cores")
    return not failures
