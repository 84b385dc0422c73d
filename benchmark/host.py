"""What a call costs the host: replayed and declined."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.accuracy import in_norm
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.benchmark.timing import Contender, Effort, on_wall, take_turns
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.dispatch.overrides import get_overrides

_ON = functools.partial(flag_gems.use_gems, policy="triton")
_OPS = ("add", "mul by a changing number", "cast", "mean", "softmax", "cat", "linear")
_CALLS, _ROUNDS = 1000, 12
_SWITCHES = 9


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
        task(_switching, "switching", "enable()", "disable()"),
    ]
