"""From measured shapes to a class of shapes: the `when` of a rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Features = dict[str, Any]
When = dict[str, Any]

# These say how much work there is, and change a grid. Any other number may change a tile, so a rule stays close to
# the values that were measured.
_AMOUNTS = frozenset({"rows", "cols", "lines", "numel", "outputs", "gflop", "slots", "key_rows", "streams", "batch"})
_LABELS = frozenset(
    {"itemsize", "operands", "dims", "lanes", "across", "head", "sums", "inputs", "terms"}
)  # categories, although they are numbers
_HALVES = ["float16", "bfloat16"]  # the same traffic, and the same instructions


def _is_size(name: str, values: Sequence[Any]) -> bool:
    return name not in _LABELS and all(type(value) in (int, float) and value > 0 for value in values)


def _power_of_two_bucket(value: float) -> tuple[float, float]:
    """The sizes that are padded to the same power of two."""
    top = 2.0 ** math.ceil(math.log2(value))
    return (int(top) // 2 + 1, int(top)) if type(value) is int else (top / 2, top)


def kind_of(features: Features) -> When:
    """The class with the same op, dtype, layout and alignment, at any size."""
    return {name: test for name, test in hull([features]).items() if not _is_size(name, [features[name]])}


def hull(members: Sequence[Features], reach: int = 1, endless: Container[str] = ()) -> When:
    """The class around `members`. Amounts reach that many times further, and those in `endless` have no maximum."""
    when: When = {}
    for name in members[0]:
        values: list[Any] = [each.get(name) for each in members]
        if _is_size(name, values):
            low, high = _power_of_two_bucket(min(values))[0], _power_of_two_bucket(max(values))[1]
            if name in _AMOUNTS and high != 1:
                low = (low - 1) // reach + 1 if type(low) is int else low / reach
                high = math.inf if name in endless else high * reach
            low, high = (each if type(each) is int else float(f"{each:.4g}") for each in (low, high))
            ends = {end: bound for end, bound in (("min", low), ("max", high)) if bound not in (1, math.inf)}
            when |= {name: [1]} if high == 1 else {name: ends} if ends else {}
        elif set(values) != {True, False} or not all(type(value) is bool for value in values):
            widened = [each for value in values for each in (_HALVES if value in _HALVES else [value])]
            when[name] = list(dict.fromkeys(widened))
    return when


def within(inner: When, outer: When) -> When:
    """The calls that are in both classes."""
    when = dict(inner)
    for name, test in outer.items():
        mine = when.get(name)
        if isinstance(test, dict) and isinstance(mine, dict):
            tighter: dict[str, Callable[..., Any]] = {"min": max, "max": min}
            when[name] = {**mine, **{end: tighter[end](bound, mine.get(end, bound)) for end, bound in test.items()}}
        elif not isinstance(test, dict) and isinstance(mine, list):
            when[name] = [each for each in mine if each in (test if isinstance(test, list) else [test])]
        elif not isinstance(mine, list):
            when[name] = test
    return when


def narrowed(when: When, kept: Sequence[Features], measured: Sequence[Features]) -> Iterator[When]:
    """`when` with one more bound on one size, just short of the nearest of `measured` that lies beyond `kept`."""
    for name in kept[0] if kept else ():
        values: list[Any] = [each.get(name) for each in measured]
        if _is_size(name, values) and (name in _AMOUNTS or isinstance(when.get(name), dict)):
            step = 1 if type(values[0]) is int else 1e-3
            if above := [value for value in values if value > max(each[name] for each in kept)]:
                yield within({name: {"max": round(min(above) - step, 3)}}, when)
            if below := [value for value in values if value < min(each[name] for each in kept)]:
                yield within({name: {"min": round(max(below) + step, 3)}}, when)


def grow(seed: T, others: Sequence[T], is_acceptable: Callable[[list[T]], bool]) -> list[T]:
    """`seed` and as many of `others`, in their order, as can join it."""
    members = [seed]
    for other in others:
        if other is not seed and is_acceptable([*members, other]):
            members.append(other)
    return members
