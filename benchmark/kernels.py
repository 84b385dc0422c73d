"""Times benchmark cases on the device: stock, our kernels (the `triton` policy), and the default policy."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import flag_gems
from flag_gems.benchmark.case import Case, Kind, select_cases
from flag_gems.benchmark.timing import Ceilings, Contender, geometric_mean, measure_ceilings, time_on_device
from flag_gems.runtime import notices
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.overrides import get_overrides
from flag_gems.testing.calls import tensors_in
from flag_gems.testing.workers import try_all

_BEYOND_THE_CACHE = 150e6  # bytes: inputs are rotated until they amount to three times an H100's L2
_MOST_INPUT_SETS = 48


@dataclass
class Trial:
    """What one checked run of a case shows."""

    keys: list[str]  # the overridden ops that it calls
    declines: list[str]  # why some of them went to stock under the `triton` policy
    is_routed: bool  # the default policy sends more of them there
    traffic: int


@dataclass
class Row:
    kind: Kind
    label: str
    trial: Trial
    stock: float
    triton: float
    default: float
    floor: float


def seeded(make: Callable[[], Any]) -> Any:
    torch.manual_seed(0)
    return make()


def outcome_of(case: Case, run: Callable[..., Any]) -> Any:
    """The result on fresh inputs, or for a case that works in place, the inputs."""
    inputs = seeded(case.make)
    result = run(*inputs)
    return inputs if result is None else result


def agrees(case: Case, ours: Any, stock: Any) -> bool:
    if case.check:
        return case.check(ours, stock)
    for a, b in zip(tensors_in(ours), tensors_in(stock), strict=True):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        if a.is_floating_point():
            a, b = a.detach().float().nan_to_num(0, 1e4, -1e4), b.detach().float().nan_to_num(0, 1e4, -1e4)
            if not (a - b).norm() <= 2e-2 * b.norm():
                return False
        elif not torch.equal(a, b):
            return False
    return True


def enabled(keys: Sequence[str], policy: str) -> Callable[[], Any]:
    names = [key if "." in key else f"{key}.default" for key in keys if not is_own(key)]
    return functools.partial(flag_gems.use_gems, include=names, policy=policy)


def try_case(case: Case) -> Trial:
    """Raises if the result is wrong."""
    warnings.simplefilter("error", notices.KernelFailureWarning)
    expected = outcome_of(case, case.stock or case.run)
    counts = {}
    for policy in ("triton", "fastest"):
        inputs = seeded(case.make)
        flag_gems.reset_stats()
        with flag_gems.use_gems(policy=policy):
            result = case.run(*inputs)
        counts[policy] = flag_gems.stats()
        if not agrees(case, inputs if result is None else result, expected):
            raise RuntimeError(f"the result is wrong under the {policy} policy")
    declines = [f"{key}: {reason}" for key, each in counts["triton"].items() for reason in each.reasons]
    is_routed = dict(counts["triton"]) != dict(counts["fastest"])
    return Trial(list({**counts["triton"], **counts["fastest"]}), declines, is_routed, case.least_bytes(inputs, result))


def rotating(case: Case, traffic: int) -> tuple[Callable[[Callable[..., Any]], Callable[[], Any]], int]:
    """A way to call a function on sets of inputs that are never in the cache, and how many sets there are."""
    count = min(_MOST_INPUT_SETS, max(1, int(_BEYOND_THE_CACHE / max(traffic, 1) + 0.99)))
    sets = itertools.cycle([case.make() for _ in range(count)])
    return lambda run: lambda: run(*next(sets)), count


def measure(kind: Kind, case: Case, trial: Trial, ceilings: Ceilings) -> Row:
    on_inputs, sets = rotating(case, trial.traffic)
    contenders = {"stock": Contender(on_inputs(case.stock or case.run))}
    for policy in ("triton", "fastest") if trial.is_routed else ("triton",):
        contenders[policy] = Contender(on_inputs(case.run), enabled(trial.keys, policy))
    seconds = time_on_device(contenders, max(2, min(sets, 20)))
    default = seconds.get("fastest", seconds["triton"])
    floor = ceilings.floor(trial.traffic, case.flops)
    return Row(kind, case.label, trial, seconds["stock"], seconds["triton"], default, floor)


def _line(row: Row) -> str:
    notes = ["routed"] * row.trial.is_routed + row.trial.declines + ["no op of ours"] * (not row.trial.keys)
    figures = (
        f"{row.stock * 1e6:9.1f} {row.triton * 1e6:9.1f} {row.stock / row.triton:7.2f} {row.stock / row.default:7.2f}"
    )
    title = f"{row.kind.name}: {row.label}"
    return f"{row.kind.suite:<8} {title:<76} {figures} {row.floor / row.triton:6.0%}  {'; '.join(notes)}"


def summarise(rows: Sequence[Row]) -> None:
    """A suite's mean weighs its kinds equally."""
    print(f"\n{'geometric means':<60} {'triton':>7} {'worst':>6} {'default':>7} {'worst':>6} {'floor':>6}")
    for suite in dict.fromkeys(row.kind.suite for row in rows):
        kinds: dict[str, list[Row]] = {}
        for row in rows:
            if row.kind.suite == suite:
                kinds.setdefault(row.kind.name, []).append(row)
        listed = {f"  {name}": [each] for name, each in kinds.items() if suite not in ("other", "mid")}
        for name, groups in {suite: list(kinds.values()), **listed}.items():
            ratios = (lambda r: r.stock / r.triton, lambda r: r.stock / r.default, lambda r: r.floor / r.triton)
            means = [geometric_mean(geometric_mean(map(ratio, group)) for group in groups) for ratio in ratios]
            worst = [min(ratio(row) for group in groups for row in group) for ratio in ratios]
            print(f"{name:<60} {means[0]:7.2f} {worst[0]:6.2f} {means[1]:7.2f} {worst[1]:6.2f} {means[2]:6.0%}")


def run(names: Sequence[str]) -> bool:
    """Print a line for each case and a summary. False if a case failed."""
    get_overrides()  # built once, before the workers are forked
    cases = list(select_cases(names, flag_gems.device))
    trials = try_all(lambda index: try_case(cases[index][1]), len(cases))
    ceilings = measure_ceilings()
    copy_rate, product_rate = (rate / 1e12 for rate in ceilings)
    print(f"ceilings: copy {copy_rate:.2f} TB/s, bf16 mm {product_rate:.0f} TFLOP/s")
    print(f"{'suite':<8} {'case':<76} {'stock µs':>9} {'triton µs':>9} {'triton':>7} {'default':>7} {'floor':>6}")
    rows = []
    for index, (kind, case) in enumerate(cases):
        if isinstance(trials[index], Exception):
            print(f"{kind.suite:<8} {kind.name}: {case.label}  FAILED: {str(trials[index])[:600]}", flush=True)
        else:
            rows.append(measure(kind, case, trials[index], ceilings))
            print(_line(rows[-1]), flush=True)
    summarise(rows)
    return len(rows) == len(cases)
