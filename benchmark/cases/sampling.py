"""The random ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors


def _kind(name: str, suite: str, run: Callable[..., Any], *shapes: tuple[int, int], writes_only: bool = False) -> None:
    @kind(name, suite)
    def cases(t: Tensors) -> Iterator[Case]:
        for m, n in shapes:
            traffic = m * n * t.dtype.itemsize if writes_only else None
            yield Case(f"{m} x {n}", lambda m=m, n=n: (t(m, n),), run, bytes=traffic)  # type: ignore[misc]


def _dropout(x: torch.Tensor) -> Any:
    return torch.native_dropout(x, 0.1, True)


_kind("dropout", "memory", _dropout, (12800, 4096), (4001, 14336), (1021, 50257))
_kind("dropout", "mid", _dropout, (2048, 768), (513, 4096))
_kind("uniform_", "other", torch.Tensor.uniform_, (12800, 4096), (513, 1001), writes_only=True)
_kind("normal_", "other", torch.Tensor.normal_, (12800, 4096), (513, 1001), writes_only=True)
_kind("exponential_", "other", torch.Tensor.exponential_, (4096, 4096), writes_only=True)
_kind("bernoulli_", "other", torch.Tensor.bernoulli_, (4096, 4096), writes_only=True)
_kind("bernoulli", "other", lambda x: torch.bernoulli(x.sigmoid()), (4096, 4096))
_kind("rrelu", "other", lambda x: torch.rrelu(x, training=True), (4096, 4096))
_kind("random_", "other", lambda x: x.random_(100), (4096, 4096), writes_only=True)


@kind("dropout backward", "other")
def dropout_backward(t: Tensors) -> Iterator[Case]:
    def make() -> tuple[Any, ...]:
        return t(12800, 4096), t.of(torch.bool)(12800, 4096), 1.25

    yield Case("12800 x 4096", make, torch.ops.aten.native_dropout_backward)


@kind("multinomial", "other")
def multinomial(t: Tensors) -> Iterator[Case]:
    for m, n in ((1, 128256), (64, 50257)):
        yield Case(f"{m} x {n}", lambda m=m, n=n: (t(m, n).float().softmax(-1), 1), torch.multinomial)  # type: ignore[misc]
