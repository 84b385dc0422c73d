"""Times every config of `tune_configs.yaml` on the benchmark cases that consult it. Needs a GPU.

    python tools/sweep.py softmax memory      suites, or the starts of cases' names

Each line gives the time with the present config, and each alternative's speed relative to it, best first.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import flag_gems
from flag_gems.benchmark import kernels
from flag_gems.benchmark.case import Case, select_cases
from flag_gems.benchmark.timing import Contender, time_on_device
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.overrides import get_overrides
from flag_gems.testing.workers import try_all

search_space = functools.cache(lambda name: get_backend_state().tuning.search_space(name))


@contextlib.contextmanager
def forcing(keys: list[str], forced: dict[str, dict[str, Any]]) -> Iterator[None]:
    get_backend_state().tuning.forced = forced
    get_overrides().forget_plans()
    with kernels.enabled(keys, "triton")():
        yield


def try_configs(case: Case) -> tuple[kernels.Trial, dict[str, Any]]:
    """For each name consulted: its features, its present config, and the alternatives that give the right result."""
    tuning = get_backend_state().tuning
    tuning.forced, tuning.consulted = {}, []
    get_overrides().forget_plans()
    trial = kernels.try_case(case)
    found: dict[str, Any] = {
        name: (features, config, []) for name, features, config in tuning.consulted if search_space(name)
    }
    expected = kernels.outcome_of(case, case.stock or case.run)
    for name, (_, present, usable) in found.items():
        others = [config for config in search_space(name) if {**present, **config} != present]
        random.Random(os.getpid()).shuffle(others)  # so that workers compile different variants
        for config in others:
            inputs = kernels.seeded(case.make)
            flag_gems.reset_stats()
            with warnings.catch_warnings(), forcing(trial.keys, {name: config}):
                warnings.simplefilter("ignore")
                result = case.run(*inputs)
            if sum(len(each.reasons) for each in flag_gems.stats().values()) <= len(trial.declines):
                usable.append((config, kernels.agrees(case, inputs if result is None else result, expected)))
    return trial, found


def show(mapping: dict[str, Any]) -> str:
    return ",".join(f"{name}={value}" for name, value in mapping.items()).replace("torch.", "").replace("num_", "")


def main(names: list[str]) -> None:
    get_overrides()
    cases = list(select_cases(names, flag_gems.device))
    outcomes = try_all(lambda index: try_configs(cases[index][1]), len(cases))
    for index, (kind, case) in enumerate(cases):
        if isinstance(outcomes[index], Exception):
            print(f"{kind.name}: {case.label}  FAILED: {str(outcomes[index])[:300]}")
            continue
        trial, found = outcomes[index]
        on_inputs, sets = kernels.rotating(case, trial.traffic)
        for name, (features, present, tried) in found.items():
            configs = {"": {}, **{show(config): config for config, is_right in tried if is_right}}
            contenders = {
                label: Contender(on_inputs(case.run), functools.partial(forcing, trial.keys, {name: config}))
                for label, config in configs.items()
            }
            contenders["stock"] = Contender(on_inputs(case.stock or case.run))
            seconds = time_on_device(contenders, max(2, min(sets, 8)), rounds=2)
            now = seconds.pop("")
            ranked = [f"{now / time:.2f} {label}" for label, time in sorted(seconds.items(), key=lambda item: item[1])]
            wrong = [f"WRONG {show(config)}" for config, is_right in tried if not is_right]
            print(
                f"{kind.suite} {kind.name}: {case.label} [{name} {show(features)}] {now * 1e6:.1f} µs {show(present)}"
            )
            print("    " + " | ".join(ranked + wrong), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
