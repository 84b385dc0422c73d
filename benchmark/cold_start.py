"""Starting on empty caches. These tasks must be forked from a process that has not enabled the library yet."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import flag_gems
from flag_gems.benchmark import first_step
from flag_gems.benchmark.models import VARIANTS, triton_share
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.harness.workers import try_all
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices

_PROCESSES = 8
_WIDTH = 512
_are_close = functools.partial(math.isclose, rel_tol=1e-3)


def _use_caches(folder: str) -> None:
    os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", FLAGGEMS_CACHE_DIR=f"{folder}/gems")


def first_steps(models: Sequence[str]) -> Task:
    chosen = [each for each in models if each != "timm" or importlib.util.find_spec("timm")]
    subjects = [
        Result("host", "first-step", name, case, variant="enable")
        for name in chosen
        for case in ("empty caches", "warm caches")
    ]
    return Task(subjects, functools.partial(first_step.measure, subjects))


class _Start(NamedTuple):
    losses: list[float]
    stock_losses: list[float]
    triton_share: float
    launcher: str
    seconds: float


def _losses(variant: str) -> list[float]:
    torch.manual_seed(0)
    with torch.device(flag_gems.device):
        model = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH))
        x, labels = torch.randn(_WIDTH, _WIDTH), torch.randint(_WIDTH, [_WIDTH])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    losses = []
    with VARIANTS[variant][1]():
        for _ in range(3):
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


def _start(_: int) -> _Start:
    warnings.simplefilter("error", notices.GemsWarning)  # such as one about a damaged cache, or a failed build
    start = time.perf_counter()
    losses = _losses("triton")
    seconds = time.perf_counter() - start
    return _Start(losses, _losses("stock"), triton_share(), get_overrides().launcher.name, seconds)


def _cached_files(caches: str) -> set[tuple[Path, int]]:
    return {(each, each.stat().st_size) for each in Path(caches).rglob("*") if each.is_file()}


def _start_together(subject: Result, caches: str) -> Iterator[Result]:
    """All must compute the same bits without a warning, and leave caches to which one more process adds nothing."""
    _use_caches(caches)
    starts = list(try_all(_start, _PROCESSES, 600, workers=_PROCESSES).values())
    files = _cached_files(caches)
    starts += try_all(_start, 1, 600).values()
    if failed := [each for each in starts if isinstance(each, Exception)]:
        raise failed[0]
    *together, last = starts
    problems = {
        "their losses differ from one another's": any(each.losses != last.losses for each in together),
        "their losses differ from stock's": not all(map(_are_close, last.losses, last.stock_losses)),
        "no call ran in Triton": not last.triton_share,
        "the next process still had to compile": files != _cached_files(caches),
    }
    seconds = max(each.seconds for each in together)
    notes = f"{_PROCESSES} processes trained after {seconds:.1f} s, with the {last.launcher} replay, and left "
    notes += f"{len(files)} files; the next took {last.seconds:.1f} s"
    yield replace(subject, notes=notes, error="; ".join(text for text, holds in problems.items() if holds))


def start_together(caches: str) -> Task:
    subject = Result("soak", "soak", "soak-processes")
    return Task([subject], functools.partial(_start_together, subject, caches))
