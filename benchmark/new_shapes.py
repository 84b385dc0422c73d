"""What a small op costs the host at a size that it has never been called with."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.benchmark import timing
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.dispatch.overrides import get_overrides

_LENGTHS, _ROUNDS = 2048, 5
_ON = partial(flag_gems.use_gems, policy="triton")


@cache
def _operands() -> dict[str, torch.Tensor]:
    t = Tensors(flag_gems.device, torch.bfloat16)
    found = dict(hidden=t(_LENGTHS, 256), flat=t(512 * _LENGTHS), weight=t(256, 256), token=t(1, 8, 1, 64))
    return found | dict(ids=torch.randint(256, (_LENGTHS,), device=flag_gems.device), flags=t(_LENGTHS) > 0)


def _first(name: str, count: int | None = None) -> torch.Tensor:
    return _operands()[name][:count]


def _viewed(*shape: int) -> torch.Tensor:
    return _first("flat", torch.Size(shape).numel()).view(shape)


# Each op at a sequence length, with its operands made in advance.
_OPS: dict[str, Callable[[int], Callable[[], Any]]] = {
    "add": lambda n: partial(torch.add, _first("hidden", n), _first("hidden", n)),
    "mul": lambda n: partial(torch.mul, _first("hidden", n), _viewed(256)),
    "cast": lambda n: _first("hidden", n).float,
    "mean": lambda n: partial(_first("hidden", n).mean, -1),
    "softmax": lambda n: partial(torch.softmax, _viewed(8, n), -1),
    "cat": lambda n: partial(torch.cat, (_viewed(1, 8, n, 64), _first("token")), 2),
    "linear": lambda n: partial(F.linear, _first("hidden", n), _first("weight")),
    "log_softmax": lambda n: partial(torch.log_softmax, _viewed(8, n), -1),
    "sum": lambda n: partial(_viewed(8, n).sum, -1),
    "layer_norm": lambda n: partial(F.layer_norm, _first("hidden", n), (256,), _viewed(256), _viewed(256)),
    "cross_entropy": lambda n: partial(F.cross_entropy, _first("hidden", n), _first("ids", n)),
    "bmm": lambda n: partial(torch.bmm, _viewed(8, 1, 64), _viewed(8, n, 64).mT),
    "embedding": lambda n: partial(F.embedding, _first("ids", n), _first("weight")),
    "index": lambda n: partial(_first("weight").__getitem__, _first("ids", n)),
    "cumsum": lambda n: partial(_first("ids", n).cumsum, 0),
    "topk": lambda n: partial(_viewed(n, 64).topk, 4),
    "masked_fill": lambda n: partial(_viewed(8, n).masked_fill, _first("flags", n), 0),
}


def _mean_seconds(op: str, lengths: list[int]) -> float:
    runs = [_OPS[op](n) for n in lengths]
    timing.accelerator.synchronize()
    start = time.perf_counter()
    for run in runs:
        run()
    return (time.perf_counter() - start) / len(runs)


def _measure(op: str, subject: Result) -> Iterator[Result]:
    """A call at a length never seen before, after a third of the lengths have been. The two take turns."""
    lengths = random.Random(0).sample(range(1, _LENGTHS + 1), _LENGTHS)
    first, stocks, ours = (lengths[part::3] for part in range(3))
    with _ON():
        _mean_seconds(op, lengths)  # no timed call compiles
        get_overrides().forget_plans()
        _mean_seconds(op, first)
    _mean_seconds(op, first)
    rounds = []
    for turn in range(_ROUNDS):
        with _ON():
            new, repeated = (_mean_seconds(op, ours[turn::_ROUNDS]) for _ in range(2))
        rounds.append((new, repeated, _mean_seconds(op, stocks[turn::_ROUNDS])))
    new, repeated, stock = map(statistics.median, zip(*rounds))
    notes = f"mean {statistics.mean(each[0] for each in rounds) * 1e6:.1f} µs; {repeated * 1e6:.1f} when repeated"
    yield replace(subject, seconds=new, stock_seconds=stock, notes=notes)


def tasks() -> list[Task]:
    variant = f"{get_overrides().launcher.name} replay"
    subjects = {op: Result("host", "new shape", f"{op} at a new shape", variant=variant) for op in _OPS}
    return [Task([subject], partial(_measure, op, subject)) for op, subject in subjects.items()]
