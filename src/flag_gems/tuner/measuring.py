"""Checks and times one subject on the device. Runs in a worker, since a config may crash its process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import flag_gems
from flag_gems.accuracy.configs import Reference, poison_free_memory, roughly_equal
from flag_gems.benchmark.kernels import BEYOND_THE_CACHE, enabled, input_sets_for
from flag_gems.benchmark.timing import Contender, time_on_device
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.tensors import seed
from flag_gems.runtime import torch_device_fn
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.rules import Config
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices
from flag_gems.tuner.subjects import Candidate, Subject
from flag_gems.tuner.workload import under

NOISE = 1.03  # a smaller ratio between two timings may be chance

_HOPELESS = 0.92  # after one round, a config this slow is timed no further
_LAUNCH_SECONDS = 2e-6
_LEAST_LOSS = 0.2e-6  # seconds on the device; a plan saves several times that on the host

Forced = dict[str, Config]


def time_all(contenders: Mapping[Any, Contender], least_calls: int, rounds: int) -> dict[Any, float]:
    if flag_gems.device == "cuda":
        return time_on_device(contenders, least_calls, rounds)
    seconds = dict.fromkeys(contenders, math.inf)
    calls, rounds = (1, 1) if flag_gems.device == "cpu" else (20, rounds)
    for _, (name, (run, setting)) in itertools.product(range(rounds), contenders.items()):
        with setting():
            for _ in range(calls // 10):
                run()
            torch_device_fn.synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                run()
            torch_device_fn.synchronize()
            seconds[name] = min(seconds[name], (time.perf_counter() - began) / calls)
    return seconds


@functools.cache
def _bytes_per_second() -> float:
    source = torch.zeros(2**20 if flag_gems.device == "cpu" else 2**28, dtype=torch.uint8, device=flag_gems.device)
    return 2 * source.nbytes / time_all({"copy": Contender(source.clone)}, 2, 3)["copy"]


class Bench:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.case = subject, subject.case
        self._enabled = enabled(subject.keys, "triton")
        self._stock = self.case.stock or self.case.run
        self.traffic = 0
        self._sets: list[Any] = []

    @contextlib.contextmanager
    def using(self, forced: Forced) -> Iterator[None]:
        get_overrides().forget_plans()
        with get_backend_state().tuning.trying(forced), self._enabled():
            yield

    def outcome(self, forced: Forced | None, like: Any = ()) -> Any:
        """On the same inputs each time. None stands for stock."""
        seed(0)
        inputs = self.case.make()
        poison_free_memory(tensors_in(like))
        with contextlib.nullcontext() if forced is None else self.using(forced):
            result = (self._stock if forced is None else self.case.run)(*inputs)
        self.traffic = self.traffic or self.case.least_bytes(inputs, result)
        return inputs if result is None else result

    def time(self, configs: Mapping[Any, Forced | None], rounds: int) -> dict[Any, float]:
        if not self._sets:
            count = input_sets_for(self.traffic)
            is_cached_anyway = flag_gems.device == "cpu" or self.traffic * count < BEYOND_THE_CACHE / 10
            self._sets = [self.case.make() for _ in range(1 if is_cached_anyway else count)]
        sets = itertools.cycle(self._sets)
        contenders = {
            name: Contender(lambda: self._stock(*next(sets)))
            if forced is None
            else Contender(lambda: self.case.run(*next(sets)), functools.partial(self.using, forced))
            for name, forced in configs.items()
        }
        return time_all(contenders, max(2, min(len(self._sets), 20)), rounds)


@contextlib.contextmanager
def _bench_for(subject: Subject) -> Iterator[Bench]:
    with warnings.catch_warnings(), under(subject.calls[0].settings if subject.suite is None else {}):
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", notices.KernelFailureWarning)
        yield Bench(subject)


def baseline(subject: Subject) -> dict[str, Any]:
    """The seconds of stock and of the present config, twice if that could change the routing."""
    with _bench_for(subject) as bench:
        ours, is_right = bench.outcome({}), True
        if subject.has_stock and not any(plan.random for plan in subject.plans):
            stock = bench.outcome(None)
            check = subject.case.check or (lambda a, b: roughly_equal(tensors_in(a)[0], tensors_in(b)[0]))
            is_right = bool(check(ours, stock))
            del stock
        del ours
        sides: dict[str, Forced | None] = {"ours": {}, "stock": None} if subject.has_stock else {"ours": {}}
        timings = [bench.time(sides, 3)]
        ratio = timings[0].get("stock", math.nan) / timings[0]["ours"]
        if ratio > NOISE if subject.is_routed else ratio < 1:
            timings.append(bench.time(sides, 5))
        floor = bench.traffic / _bytes_per_second() + _LAUNCH_SECONDS
        return {**{side: [each[side] for each in timings] for side in sides}, "floor": floor, "right": is_right}


def search(subject: Subject, admit: Callable[[Candidate | None], str | None]) -> dict[str, Any]:
    """For each candidate, its gains over the present config in successive timings, or why it was rejected.

    `admit` is told of each candidate before it first runs, and may object. None means that those runs are over.
    """
    with _bench_for(subject) as bench:
        present = tensors_in(bench.outcome({}))
        stock = tensors_in(bench.outcome(None)) if subject.has_stock else None
        reference = Reference(stock, present, tensors_in(bench.outcome({}, present)))

        def objection(forced: Forced) -> str | None:
            try:
                results = tensors_in(bench.outcome(forced, present))
            except Exception as error:
                torch_device_fn.synchronize()  # raises if the device is beyond use
                return f"cannot run ({str(error).strip().splitlines()[-1][-120:]})"
            return reference.objection(results)

        tried: list[dict[str, Any]] = []
        usable: dict[int, Forced] = {}
        for position, each in enumerate(subject.candidates):
            rejected = admit(each) or objection({each.name: each.use})
            outcome: dict[str, Any] = {"rejected": rejected} if rejected else {"gains": []}
            tried.append({"name": each.name, "use": each.use, **outcome})
            if not rejected:
                usable[position] = {each.name: each.use}
        admit(None)
        for rounds, least in ((1, _HOPELESS), (3, NOISE), (3, NOISE)):
            seconds = bench.time({"present": {}, **usable}, rounds) if usable else {}
            for position in usable:
                tried[position]["gains"].append(round(seconds["present"] / seconds[position], 3))
            usable = {position: each for position, each in usable.items() if tried[position]["gains"][-1] >= least}

        ranked = [tried[position] for position in sorted(usable, key=lambda each: gain_of(tried[each]))]
        if not ranked:
            return {"tried": tried, "best": {}, "gain": 1.0}
        best, gain = {ranked[-1]["name"]: ranked[-1]["use"]}, gain_of(ranked[-1])
        together = {each["name"]: each["use"] for each in ranked}
        if len(together) > 1 and not objection(together):
            seconds = bench.time({"best": best, "together": together}, 3)
            if seconds["together"] < seconds["best"]:
                best, gain = together, gain * seconds["best"] / seconds["together"]
        return {"tried": tried, "best": best, "gain": gain}


def is_slower(seconds: float, ratios: Sequence[float]) -> bool:
    """Whether a call that takes `seconds` is to go to stock, given stock's time over ours in each timing."""
    return bool(ratios) and max(ratios) < 1 / NOISE and seconds * (1 - max(ratios)) > _LEAST_LOSS


def gain_of(tried: Mapping[str, Any]) -> float:
    """The least of the careful timings, if there were any. A rejected config has none."""
    gains = tried.get("gains", [0.0])
    return min(gains[1:] or gains)
