"""What a benchmark case is, and where they are collected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from flag_gems.harness.calls import tensors_in
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.backend import import_tree

F = TypeVar("F", bound=Callable[..., Any])
Make = Callable[..., Sequence[Any]]  # a case's inputs, from a `Tensors` and a shape

DEFAULT_DTYPE = torch.bfloat16
SUITE_OF_SHAPE_FILES = "shape-file"


@dataclass(frozen=True)
class Case:
    """`run(*make())` is timed with the library off and on. Its result is checked against stock's."""

    label: str
    make: Callable[[], Sequence[Any]]
    run: Callable[..., Any]
    flops: float = 0
    bytes: int | None = None  # minimum traffic; default: each input read once, each result written once
    check: Callable[[Any, Any], bool] | None = None  # (ours, stock), where results may rightly differ
    stock: Callable[..., Any] | None = None  # what to time with the library off, if it is not `run`
    on_wall: bool = False  # its cost is the host's, so the mode `kernel` times it as `operator` does
    tunes: bool = False  # its first call autotunes for minutes, and needs the device to itself
    is_brief: bool = False  # one of hundreds: it is timed in full only if a first look shows a loss

    def least_bytes(self, inputs: Sequence[Any], result: Any) -> int:
        if self.bytes is not None:
            return self.bytes
        return sum(_distinct_bytes(each) for each in tensors_in((inputs, result)))


def _distinct_bytes(tensor: torch.Tensor) -> int:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())].nbytes


@dataclass(frozen=True)
class Kind:
    """Cases that are reported together, such as "softmax backward" at several shapes."""

    name: str
    suite: str
    cases: Callable[[Tensors], Iterable[Case]]

    def cases_on(self, device: str, dtype: torch.dtype) -> Iterable[Case]:
        return self.cases(Tensors(device, dtype))


_KINDS: list[Kind] = []


def kind(name: str, suite: str) -> Callable[[F], F]:
    """Register a function that takes a `Tensors`, bfloat16 unless the user asks otherwise, and yields `Case`s."""

    def register(fn: F) -> F:
        _KINDS.append(Kind(name, suite, fn))
        return fn

    return register


def kind_by_shapes(
    name: str,
    run: Callable[..., Any],
    make: Make = lambda t, *shape: (t(*shape),),
    dtype: torch.dtype | None = None,
    check: Callable[[Any, Any], bool] | None = None,
    **suites: Sequence[tuple[int, ...]],
) -> None:
    """Register `run` with a case for each shape of each suite."""

    def cases(shapes: Sequence[tuple[int, ...]], t: Tensors) -> Iterator[Case]:
        for shape in shapes:
            inputs = functools.partial(make, t.of(dtype or t.dtype), *shape)
            yield Case(" x ".join(map(str, shape)), inputs, run, check=check)

    for suite, shapes in suites.items():
        kind(name, suite)(functools.partial(cases, shapes))


def kinds_by_suite() -> dict[str, list[str]]:
    import_tree("flag_gems.benchmark.cases")
    return {
        suite: [each.name for each in _KINDS if each.suite == suite] for suite in {each.suite: 0 for each in _KINDS}
    }


def select_kinds(names: Sequence[str], unregistered: Sequence[Kind] = ()) -> list[Kind]:
    """Those of each suite that is named, and each whose name begins with one of `names`. Without names, all."""
    suites = dict.fromkeys([*kinds_by_suite(), *(each.suite for each in unregistered)])
    kinds = [*_KINDS, *unregistered]
    for name in names:
        if not any(_matches(each, name) for each in kinds):
            raise ValueError(f"no benchmark is called {name!r}. The suites are {', '.join(suites)}; --list shows more")
    return [each for each in kinds if not names or any(_matches(each, name) for name in names)]


def select_cases(names: Sequence[str], device: str, dtype: torch.dtype = DEFAULT_DTYPE) -> Iterator[tuple[Kind, Case]]:
    return ((each, case) for each in select_kinds(names) for case in each.cases_on(device, dtype))


def _matches(each: Kind, name: str) -> bool:
    return name == each.suite or each.name.startswith(name)
