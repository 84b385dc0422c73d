"""Times benchmark cases: stock, our kernels (the `triton` policy), and the default policy."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.accuracy import in_norm
from flag_gems.benchmark import ceilings, timing
from flag_gems.benchmark.case import DEFAULT_DTYPE, SUITE_OF_SHAPE_FILES, Case, Kind
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Session, Task
from flag_gems.benchmark.timing import Contender, Effort, take_turns
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.progress import progress
from flag_gems.harness.workers import is_out_of_memory, try_all
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.dtypes import dtype_name

BEYOND_THE_CACHE = 150e6  # bytes: inputs are rotated until they amount to three times an H100's L2
_MOST_INPUT_SETS = 48


class Options(NamedTuple):
    mode: str = "kernel"
    effort: Effort = Effort()
    devices: int = 1


@dataclass
class Trial:
    """What one checked run of a case shows."""

    keys: list[str]  # the overridden ops that it calls
    declines: list[str]  # why some of them went to stock under the `triton` policy
    is_routed: bool  # the default policy sends more of them there
    traffic: int
    dtype: str = ""  # of its first floating-point input, or else of its first
    relative_error: float | None = None  # against stock, unless the case has a check of its own


def _seeded(make: Callable[[], Any]) -> Any:
    torch.manual_seed(0)
    return make()


def _stock_outcome(case: Case) -> Any:
    """The result on fresh inputs, or for a case that works in place, the inputs."""
    inputs = _seeded(case.make)
    result = (case.stock or case.run)(*inputs)
    return inputs if result is None else result


def enabled(keys: Sequence[str], policy: str) -> Callable[[], Any]:
    names = [key if "." in key else f"{key}.default" for key in keys if not is_own(key)]
    return functools.partial(flag_gems.use_gems, include=names, policy=policy)


def _trial(case: Case, expected: Any) -> Trial:
    warnings.simplefilter("error", notices.KernelFailureWarning)
    counts = {}
    for policy in ("fastest", "triton"):
        inputs = _seeded(case.make)
        flag_gems.reset_stats()
        with flag_gems.use_gems(policy=policy):
            result = case.run(*inputs)
        counts[policy] = flag_gems.stats()
        outcome = inputs if result is None else result
        if case.check:
            error, is_right = None, case.check(outcome, expected)
        else:
            is_right = (error := in_norm.worst_error(tensors_in(outcome), tensors_in(expected))) <= in_norm.TOLERANCE
        if not is_right:
            raise RuntimeError(f"the result is wrong under the {policy} policy")
    declines = [f"{key}: {reason}" for key, each in counts["triton"].items() for reason in each.reasons]
    is_routed = dict(counts["triton"]) != dict(counts["fastest"])
    first = min(tensors_in(inputs) or tensors_in(result), key=lambda each: not each.is_floating_point())
    keys = list({**counts["triton"], **counts["fastest"]})
    return Trial(keys, declines, is_routed, case.least_bytes(inputs, result), dtype_name(first.dtype), error)


def _try_or_skip(case: Case, mode: str, is_usual: bool) -> Trial | str:
    """Returns a reason if the case is skipped. Stock need not accept every dtype and shape that a user asks for."""
    try:
        expected = _stock_outcome(case)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if is_usual or is_out_of_memory(error):
            raise
        return "stock raises: " + " ".join(str(error).split())[:200]
    trial = _trial(case, expected)
    return "a graph cannot hold it, since it waits for the device" if mode == "cudagraph" and _waits(case) else trial


def _waits(case: Case) -> bool:
    inputs = case.make()
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    timing.accelerator.set_sync_debug_mode("error")
    try:
        (case.stock or case.run)(*inputs)
        with flag_gems.use_gems(policy="triton"):
            case.run(*inputs)
    except RuntimeError:
        return True
    finally:
        timing.accelerator.set_sync_debug_mode("default")
    return False


def input_sets_for(traffic: int) -> int:
    return min(_MOST_INPUT_SETS, max(1, int(BEYOND_THE_CACHE / max(traffic, 1) + 0.99)))


def _rotating(case: Case, traffic: int) -> tuple[Callable[[Callable[..., Any]], Callable[[], Any]], int]:
    """A way to call a function on sets of inputs that are never in the cache, and how many sets there are."""
    count = input_sets_for(traffic)
    sets = itertools.cycle([case.make() for _ in range(count)])
    return lambda run: lambda: run(*next(sets)), count


def _briefly(contenders: dict[str, Contender], method: timing.Method, effort: Effort) -> dict[str, timing.Timing]:
    timings = take_turns(contenders, method, effort._replace(rounds=2, patience=0))
    is_loss = 0.95 * timings.get("default", timings["triton"]).seconds > timings["stock"].seconds
    return take_turns(contenders, method, effort) if is_loss else timings


def _measure(case: Case, trial: Trial, subjects: Sequence[Result], effort: Effort) -> Iterator[Result]:
    mode = subjects[0].mode
    floor = ceilings.floor(trial.traffic, case.flops, trial.dtype)
    on_inputs, sets = _rotating(case, trial.traffic)
    contenders = {"stock": Contender(on_inputs(case.stock or case.run))}
    contenders["triton"] = Contender(on_inputs(case.run), enabled(trial.keys, "triton"))
    if trial.is_routed:
        contenders["default"] = Contender(on_inputs(case.run), enabled(trial.keys, "fastest"))
    calls = max(2, min(sets, 20))
    if mode == "kernel":
        apart = timings = (_briefly if case.is_brief else take_turns)(contenders, timing.on_device(calls), effort)
    else:
        apart = take_turns(contenders, timing.on_device(calls), Effort(patience=0))
        longest = max(max(each.seconds, each.host_seconds) for each in apart.values())
        calls = max(calls, min(round(5e-3 / longest), 100))  # more could fill the queue of launches
        waits = mode == "operator"
        method = timing.in_graph(calls) if mode == "cudagraph" else timing.on_wall(calls, waits=waits)
        timings = take_turns(contenders, method, effort)
    notes = ["routed"] * trial.is_routed + trial.declines + ["no op of ours"] * (not trial.keys)
    work: dict[str, Any] = dict(bytes=trial.traffic, flops=case.flops or None, floor_seconds=floor)
    if mode == "wrapper":  # the time ends before the work does, so it gives no rate
        work = {}
    for subject in subjects:
        name = subject.variant if trial.is_routed else "triton"
        yield replace(
            subject.timed(timings[name], timings["stock"]),
            notes="; ".join(notes),
            device_seconds=apart[name].seconds,
            stock_device_seconds=apart["stock"].seconds,
            host_seconds=apart[name].host_seconds,
            stock_host_seconds=apart["stock"].host_seconds,
            relative_error=trial.relative_error,
            **work,
        )


def _ceilings(dtypes: Iterable[str]) -> Task:
    subjects = [
        Result("ceiling", "ceiling", "copy"),
        *(Result("ceiling", "ceiling", "product", dtype=d) for d in dtypes),
    ]

    def measure() -> Iterator[Result]:
        yield replace(subjects[0], seconds=1, bytes=ceilings.bytes_per_second())
        yield from (replace(each, seconds=1, flops=ceilings.flops_per_second(each.dtype)) for each in subjects[1:])

    return Task(subjects, measure)


def run(session: Session, cases: Sequence[tuple[Kind, Case, torch.dtype]], options: Options) -> None:
    """Checks and compiles the cases on all cores, and then times those that passed."""

    def attempt(index: int) -> Trial | str:
        kind, case, dtype = cases[index]
        return _try_or_skip(case, options.mode, dtype is DEFAULT_DTYPE and kind.suite != SUITE_OF_SHAPE_FILES)

    def try_those(tunes: bool, **limits: Any) -> dict[int, Any]:
        indices = [index for index, each in enumerate(cases) if each[1].tunes is tunes]
        outcomes = try_all(lambda i: attempt(indices[i]), len(indices), on_outcome=lambda *_: advance(), **limits)
        return {indices[i]: outcome for i, outcome in outcomes.items()}

    with progress(len(cases), "checking") as advance:
        trials = try_those(False) | try_those(True, seconds_each=math.inf, workers=1)
    products = {each.dtype for index, each in trials.items() if isinstance(each, Trial) and cases[index][1].flops}
    tasks: dict[Any, Task] = {"ceilings": _ceilings(sorted(products))}
    for index, (kind, case, dtype) in enumerate(cases):
        trial = trials[index]
        actual = trial.dtype if isinstance(trial, Trial) else dtype_name(dtype)
        mode = "operator" if case.on_wall and options.mode == "kernel" else options.mode
        first = Result("kernel", kind.suite, kind.name, case.label, actual, mode, "triton")
        subjects = [first, replace(first, variant="default")]
        if isinstance(trial, Trial):
            measure: Any = functools.partial(_measure, case, trial, subjects, options.effort)
        else:
            why = {"notes": f"skipped: {trial}"} if isinstance(trial, str) else {"error": str(trial)[:600]}
            measure = [replace(each, **why) for each in subjects].copy  # type: ignore[arg-type]
        tasks.setdefault(first.key, Task(subjects, measure))  # a case that fixes its own dtype is timed once
    session.perform("timing", list(tasks.values()), options.devices)
