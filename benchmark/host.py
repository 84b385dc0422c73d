"""What a call costs the host: replayed, declined, and planned for the first time."""

from __future__ import annotations

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.accuracy import in_norm
from flag_gems.benchmark import timing
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.benchmark.timing import Contender, Effort, on_wall, take_turns
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.dispatch.overrides import get_overrides

_ON = functools.partial(flag_gems.use_gems, policy="triton")
_OPS = ("add", "mul by a changing number", "cast", "mean", "softmax", "cat", "linear")
_CALLS, _ROUNDS = 1000, 12
_SWITCHES = 9
_LENGTHS = 2048


def _small_ops(t: Tensors, width: int, weight: torch.Tensor) -> dict[str, Callable[[], Any]]:
    x, y, rows = t(1, width), t(1, width), t(width, weight.shape[1])[:1]
    numbers = itertools.count(0.5)
    return {
        "add": lambda: torch.add(x, y),
        "mul by a changing number": lambda: torch.mul(x, next(numbers)),
        "cast": lambda: x.float(),
        "mean": lambda: x.mean(-1),
        "softmax": lambda: torch.softmax(x, -1),
        "cat": lambda: torch.cat((x, y), -1),
        "linear": lambda: F.linear(rows, weight),
    }


def _seeded_ops(t: Tensors) -> dict[str, Callable[[], Any]]:
    torch.manual_seed(0)
    return _small_ops(t, 2048, t(256, 256))


def _by_length(t: Tensors) -> dict[str, Callable[[int], Callable[[], Any]]]:
    """Each op at a sequence length, with its operands made in advance."""
    hidden, scores, cache, weight = t(2048, 256), t(8 * 2048), t(8 * 2048 * 64), t(256, 256)
    token = t(1, 8, 1, 64)
    return {
        "add": lambda n: functools.partial(torch.add, hidden[:n], hidden[:n]),
        "mul": lambda n: functools.partial(torch.mul, hidden[:n], hidden[0]),
        "cast": lambda n: hidden[:n].float,
        "mean": lambda n: functools.partial(hidden[:n].mean, -1),
        "softmax": lambda n: functools.partial(torch.softmax, scores[: 8 * n].view(8, n), -1),
        "cat": lambda n: functools.partial(torch.cat, (cache[: 512 * n].view(1, 8, n, 64), token), 2),
        "linear": lambda n: functools.partial(F.linear, hidden[:n], weight),
    }


def _timed(subject: Result, run: Callable[[], Any], effort: Effort) -> Result:
    contenders = {"stock": Contender(run), "ours": Contender(run, _ON)}
    timings = take_turns(contenders, on_wall(_CALLS), effort._replace(rounds=_ROUNDS, patience=0.1))
    return subject.timed(timings["ours"], timings["stock"])


def _replayed(t: Tensors, effort: Effort, subject: Result) -> Iterator[Result]:
    run, again = (_seeded_ops(t)[subject.name] for _ in range(2))
    expected = again()
    flag_gems.reset_stats()
    with _ON():
        result = run()
    if not flag_gems.stats() or any(each.stock for each in flag_gems.stats().values()):
        subject = replace(subject, error="it did not run in Triton")
    elif not in_norm.every_element_is_close(result, expected):
        subject = replace(subject, error="the result is wrong")
    yield _timed(subject, run, effort)


def _declined(t: Tensors, effort: Effort, subject: Result) -> Iterator[Result]:
    z = t.of(torch.float32)(1, 2048).to(torch.complex64)
    result = _timed(subject, lambda: torch.add(z, z), effort)
    assert result.seconds and result.stock_seconds
    yield replace(result, notes=f"{(result.seconds - result.stock_seconds) * 1e6:+.2f} µs")


def _new_shapes(t: Tensors, op: str, subject: Result) -> Iterator[Result]:
    """The mean time of a call at a length never seen before, once a third of the lengths have compiled the kernels."""
    at_length, lengths = _by_length(t)[op], random.Random(0).sample(range(1, _LENGTHS + 1), _LENGTHS)
    first, stocks, ours = (lengths[part::3] for part in range(3))

    def mean_seconds(chosen: list[int]) -> float:
        runs = [at_length(n) for n in chosen]
        timing.accelerator.synchronize()
        start = time.perf_counter()
        for run in runs:
            run()
        return (time.perf_counter() - start) / len(runs)

    with _ON():
        mean_seconds(lengths)  # no timed call compiles
        get_overrides().forget_plans()
        mean_seconds(first)
        seconds, repeated = mean_seconds(ours), mean_seconds(ours)
    mean_seconds(first)
    notes = f"{repeated * 1e6:.1f} µs when repeated"
    yield replace(subject, seconds=seconds, stock_seconds=mean_seconds(stocks), notes=notes)


def _switching(*subjects: Result) -> Iterator[Result]:
    seconds: list[list[float]] = [[], []]
    for _ in range(_SWITCHES):
        for switch, taken in zip((flag_gems.enable, flag_gems.disable), seconds):
            start = time.perf_counter()
            switch()
            taken.append(time.perf_counter() - start)
    yield from (replace(subject, seconds=statistics.median(taken)) for subject, taken in zip(subjects, seconds))


def tasks(effort: Effort) -> list[Task]:
    t, variant = Tensors(flag_gems.device, torch.bfloat16), f"{get_overrides().launcher.name} replay"

    def task(measure: Callable[..., Iterator[Result]], suite: str, *names: str) -> Task:
        subjects = [Result("host", suite, name, variant=variant) for name in names]
        return Task(subjects, functools.partial(measure, *subjects))

    return [
        *(task(functools.partial(_replayed, t, effort), "replay", op) for op in _OPS),
        task(functools.partial(_declined, t, effort), "declined", "declined (complex add)"),
        *(
            task(functools.partial(_new_shapes, t, op), "new shape", f"{op} at a new shape")
            for op in (each.split()[0] for each in _OPS)
        ),
        task(_switching, "switching", "enable()", "disable()"),
    ]
