"""Finds what got slower, larger or wrong between two runs."""

from __future__ import annotations

import math
from typing import NamedTuple

from flag_gems.benchmark.results import Result, Run
from flag_gems.benchmark.table import duration
from flag_gems.benchmark.timing import geometric_mean

_NOT_OURS = ("stock", "liger", "compile")
_OCCASION = ("date", "command")


class Change(NamedTuple):
    verdict: str  # "regression", "improvement", "missing", "new" or "same"
    result: Result
    detail: str = ""
    slowdown: float | None = None


def _slowdown(old: Result, new: Result, same_device: bool) -> float | None:
    """The milder of the changes in our time and in the speed-up.

    A hot or busy machine changes only the first, and another PyTorch only the second. A regression changes both.
    """
    ratios = [new.seconds / old.seconds] if same_device and old.seconds and new.seconds else []
    ratios += [old.speedup / new.speedup] if old.speedup and new.speedup else []
    return sorted([1.0, min(ratios), max(ratios)])[1] if ratios else None


def _judge(old: Result, new: Result, threshold: float, same_device: bool) -> Change:
    if new.error or old.error:
        verdict = "same" if new.error and old.error else "regression" if new.error else "improvement"
        return Change(verdict, new, f"fails: {new.error}" if new.error else "no longer fails")
    if old.seconds and new.seconds is None:
        return Change("regression", new, f"is no longer timed: {new.notes}")
    if old.peak_bytes and new.peak_bytes and new.peak_bytes > old.peak_bytes * (1 + threshold):
        return Change(
            "regression", new, f"peak memory {old.peak_bytes / 2**30:.2f} to {new.peak_bytes / 2**30:.2f} GiB"
        )
    slowdown = _slowdown(old, new, same_device)
    if not (slowdown and old.seconds and new.seconds):
        return Change("same", new)
    detail = f"{duration(old.seconds)} to {duration(new.seconds)}"
    if old.speedup and new.speedup:
        detail += f", speed-up {old.speedup:.2f} to {new.speedup:.2f}"
        margin = 1 + threshold + 2 * math.hypot(old.noise or 0, new.noise or 0)
    else:  # no stock baseline was timed to cancel drift
        margin = 1 + 5 * threshold
    verdict = "regression" if slowdown > margin else "improvement" if slowdown < 1 / margin else "same"
    return Change(verdict, new, detail, slowdown)


def compare(old: Run, new: Run, threshold: float) -> list[Change]:
    """`threshold` is the fraction by which a result may be worse, beyond its measured noise."""
    same_device = old.environment.get("device") == new.environment.get("device")
    before, after = (
        {each.key: each for each in run.results if each.section != "ceiling" and each.variant not in _NOT_OURS}
        for run in (old, new)
    )
    changes = [
        _judge(before[key], each, threshold, same_device)
        if key in before
        else Change("regression" if each.error else "new", each, each.error and f"fails: {each.error}")
        for key, each in after.items()
    ]
    if not before.keys() & after.keys() and not any(each.error for each in after.values()):
        raise ValueError("the two runs have no result in common")
    return changes + [Change("missing", each) for key, each in before.items() if key not in after]


def print_comparison(old: Run, new: Run, threshold: float) -> bool:
    """Whether the new run passes. One that was cut short cannot vouch for what it lacks."""
    changes = compare(old, new, threshold)
    for name in old.environment | new.environment:
        values = [run.environment.get(name, "none") for run in (old, new)]
        if name not in _OCCASION and values[0] != values[1]:
            print(f"{name}: {values[0]} to {values[1]}" + ", so only speed-ups are compared" * (name == "device"))
    verdicts = ("regression", "improvement", "same", "new", "missing")
    found = {verdict: [each for each in changes if each.verdict == verdict] for verdict in verdicts}
    for each in (*found["improvement"], *found["regression"]):
        label = each.verdict.upper() if each.verdict == "regression" else each.verdict
        print(f"{label:<12} {each.result.suite}: {each.result.title} ({each.result.variant}): {each.detail}")
    counts = ", ".join(f"{verdict}: {len(each)}" for verdict, each in found.items())
    slowdowns = [each.slowdown for each in changes if each.slowdown]
    print(counts + (f". Times are {geometric_mean(slowdowns):.3f} of the old ones in the mean" if slowdowns else ""))
    if is_cut_short := not new.complete and bool(found["missing"]):
        print("The new run did not finish, and lacks results that the old one has.")
    return not found["regression"] and not is_cut_short
