"""Scans."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import Cases, cases


def _layouts(t: Tensors) -> Iterator[tuple[torch.Tensor, int]]:
    yield t(70, 13), 1
    yield t(4, 4501), -1  # several tiles, each line aligned differently
    yield t(2, 27001), 1  # split into parts
    yield t(2, 300, 40), 1
    yield t(1700, 16), 0  # split, with the tile across the lines
    yield t(11, 1200), 0  # each thread has whole lines
    yield t(5, 40, 3), 1
    yield t(), 0
    yield t(0, 3), 1
    yield t(3), 1


@cases("cumsum")
def sums(t: Tensors) -> Cases:
    for x, dim in _layouts(t):
        yield call("cumsum", x, dim).but(tolerance=4)
    yield call("cumsum", t(5, 1).expand(5, 40), 1)
    yield call("cumsum", t(4, 6).abs() if t.dtype.is_signed else t(4, 6), 1, dtype=torch.int16)
    yield call("cumsum", t(4, 6), 1, dtype=torch.bool)
    yield call("cumsum.out", t(4, 6), 1, out=t.of(torch.float64)(4, 6))
    yield call("cumsum_", t(2, 27001), 1).but(tolerance=4)


@cases("cumprod")
def products(t: Tensors) -> Cases:
    for x, dim in _layouts(t):
        yield call("cumprod", torch.where(x > 0, 1, -1).to(t.dtype), dim)
    yield call("cumprod", t(70, 13), 1).but(tolerance=2)


@cases("logcumsumexp")
def log_sums(t: Tensors) -> Cases:
    for x, dim in _layouts(t):
        yield call("logcumsumexp", x, dim)
    yield call("_logcumsumexp", torch.cartesian_prod(t.special(), t.special()), 1)


@cases("cummax", "cummin")
def extremes(t: Tensors) -> Cases:
    special = t.special()
    for name in ("cummax", "cummin"):
        for x, dim in _layouts(t):
            yield call(name, x, dim)
        yield call(name, special[t.indices(len(special), 70, 13)], 1)
        yield call(f"_{name}_helper", t(70, 13), t(70, 13), t.indices(2, 70, 13), 1)
