"""Measures contenders in turn, round after round, because clocks drift by more than the differences sought."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.runtime import torch_device_fn as accelerator
from flag_gems.runtime.adapters import torch_private

_CYCLES_PER_SECOND = 2e9  # no GPU is faster, so a spin of this many cycles lasts at least a second
_MOST_ROUNDS = 24  # of those that noise asks for

Run = Callable[[], Any]
Sample = Callable[[], tuple[float, float]]  # gives a call's seconds, and how many of them the host needed
Method = Callable[[Run], Sample]  # called once, in the contender's setting


class Contender(NamedTuple):
    run: Run
    setting: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext


class Effort(NamedTuple):
    warmup: float = 0  # seconds for which each contender runs first
    duration: float = 0  # the least seconds for which each is then measured
    rounds: int = 4  # the least number
    patience: float = 0.2  # seconds that may go into further rounds while the ratios are noisy


class Timing(NamedTuple):
    seconds: float
    host_seconds: float
    noise: float  # the relative standard error of its ratio to the first contender
    rounds: int


def geometric_mean(values: Iterable[float]) -> float:
    values = list(values)
    return statistics.geometric_mean(values) if values else math.nan


def take_turns(contenders: Mapping[Any, Contender], method: Method, effort: Effort) -> dict[Any, Timing]:
    """A GPU under load slows down within milliseconds, so whoever always went last would always lose.

    Hence every second round mirrors the one before, each such pair starts with another contender, and a time is the
    first contender's median times the median ratio to it within a round.
    """
    names = list(contenders)
    samplers: dict[Any, Sample] = {}
    samples: dict[Any, list[tuple[float, float]]] = {name: [] for name in names}
    spent = dict.fromkeys(names, 0.0)

    def play(number: int) -> None:
        first = number // 2 % len(names)
        order = names[first:] + names[:first]
        for name in reversed(order) if number % 2 else order:
            run, setting = contenders[name]
            with setting():
                if name not in samplers:
                    _warm_up(run, effort.warmup)
                    samplers[name] = method(run)
                start = time.perf_counter()
                samples[name].append(samplers[name]())
                spent[name] += time.perf_counter() - start

    rounds = 0
    while rounds < effort.rounds or min(spent.values()) < effort.duration or (effort.duration and rounds % 2):
        play(rounds)
        rounds += 1
    deadline = time.perf_counter() + effort.patience
    while True:
        timings = {name: _estimate(samples[name], samples[names[0]]) for name in names}
        is_noisy = any(_is_noisy(each, timings[names[0]]) for each in timings.values())
        if not is_noisy or rounds >= _MOST_ROUNDS or time.perf_counter() + 2 * sum(spent.values()) / rounds > deadline:
            return timings
        play(rounds)
        play(rounds + 1)
        rounds += 2


def _estimate(samples: Sequence[tuple[float, float]], first: Sequence[tuple[float, float]]) -> Timing:
    logs = [math.log(own[0] / other[0]) for own, other in zip(samples, first)]
    middle = statistics.median(logs)
    # For normal samples the median's standard error is 1.57 mean deviations over the root of their number.
    noise = 1.57 * statistics.fmean(abs(each - middle) for each in logs) / math.sqrt(len(logs))
    seconds = statistics.median(each[0] for each in first) * math.exp(middle)
    return Timing(seconds, statistics.median(each[1] for each in samples), noise, len(logs))


def _is_noisy(timing: Timing, first: Timing) -> bool:
    """A hundredth matters only where it could decide which of the two is faster."""
    return timing.noise > (0.007 if 0.85 < timing.seconds / first.seconds < 1.15 else 0.03)


def _warm_up(run: Run, seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        run()
        accelerator.synchronize()


def _repeat(run: Run, calls: int) -> float:
    """The host's seconds for one call, which do not include waiting for the device."""
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _between_events(run: Run, calls: int) -> tuple[float, float]:
    start, end = accelerator.Event(enable_timing=True), accelerator.Event(enable_timing=True)
    start.record()
    host = _repeat(run, calls)
    end.record()
    end.synchronize()
    return max(start.elapsed_time(end), 1e-6) / 1e3 / calls, host


@functools.cache
def _ballast() -> tuple[Run, float]:
    fill = torch.empty(2**28, dtype=torch.uint8, device=flag_gems.device).zero_
    fill()
    return fill, _between_events(fill, 4)[0]


def _occupy_device(seconds: float) -> None:
    if flag_gems.device == "cuda":
        torch_private.spin_device(int(seconds * _CYCLES_PER_SECOND))
    else:
        fill, each = _ballast()
        _repeat(fill, math.ceil(seconds / each))


def _queued(run: Run, calls: int, host_seconds: float) -> tuple[float, float]:
    """The calls queue behind other work, which hides their launch cost."""
    _occupy_device(1.3 * host_seconds * calls + 1e-4)
    device, host = _between_events(run, calls)
    return device, min(host, host_seconds)  # an op that reads a result back has waited for that other work too


def _pace(run: Run, least_calls: int) -> tuple[int, float]:
    """How many calls last about a millisecond, and the host's seconds for one."""
    run()
    host = _repeat(run, 2)
    return max(least_calls, min(round(1e-3 / max(_queued(run, 1, host)[0], host)), 20)), host


def on_device(least_calls: int = 2) -> Method:
    """The device's time alone."""

    def method(run: Run) -> Sample:
        pace = _pace(run, least_calls)

        def sample() -> tuple[float, float]:
            run()
            return _queued(run, *pace)

        return sample

    return method


def on_wall(calls: int, *, waits: bool = True) -> Method:
    """The wall clock up to the end of the device's work, or without `waits` up to the last launch."""

    def sample(run: Run) -> tuple[float, float]:
        for _ in range(calls // 20):
            run()
        accelerator.synchronize()
        start = time.perf_counter()
        host = _repeat(run, calls)
        accelerator.synchronize()
        return (time.perf_counter() - start) / calls if waits else host, host

    return lambda run: functools.partial(sample, run)


def in_graph(calls: int) -> Method:
    """The replay of a CUDA graph of the calls."""

    def method(run: Run) -> Sample:
        graph, stream = accelerator.CUDAGraph(), accelerator.Stream()
        stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(stream):
            run()  # libraries set up a workspace for each stream
        with accelerator.graph(graph, stream=stream):
            _repeat(run, calls)

        def sample() -> tuple[float, float]:
            graph.replay()
            device, host = _queued(graph.replay, 1, 1e-4)
            return device / calls, host / calls

        return sample

    return method


def time_on_device(contenders: Mapping[Any, Contender], least_calls: int = 2, rounds: int = 4) -> dict[Any, float]:
    """Each contender's device seconds for a call. An even number of rounds balances the order."""
    timings = take_turns(contenders, on_device(least_calls), Effort(rounds=rounds, patience=0))
    return {name: each.seconds for name, each in timings.items()}
