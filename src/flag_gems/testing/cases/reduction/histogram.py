"""histc and bincount."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import INTEGERS
from flag_gems.testing.hooks import NONDETERMINISTIC, Cases, cases, reference

NONDETERMINISTIC.update(("bincount", "flag_gems::_tally"))  # with weights


@reference("histc", "histc.out", "flag_gems::_histogram")
def histc(x: torch.Tensor, bins: int, low: Any, high: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    """On the CPU stock has no kernel for integers."""
    as_float = x.is_cpu and x.dtype in INTEGERS
    counts = torch.histc(x.double() if as_float else x, bins, low, high).long().to(x.dtype)
    return counts if out is None else out.resize_(bins).copy_(counts)


@reference("flag_gems::_tally")
def tally(x: torch.Tensor, weights: torch.Tensor | None, bins: int) -> torch.Tensor:
    return torch.bincount(x, weights, bins)


@cases("histc")
def histograms(t: Tensors) -> Cases:
    low, high = (-2.0, 6.0) if t.dtype.is_floating_point else (0, 8)
    for x, bins in ((t(70), 8), (t(90, 60).t()[1:], 64), (t(2100 if t.on_cpu else 33000), 1024), (t(0), 4)):
        if t.dtype.itemsize > 1 or x.numel() < 100:
            yield call("histc", x, bins, low, high)
            yield call("flag_gems::_histogram", x, bins, low, high)
    yield call("histc", t(50), 4)
    yield call("histc", t(1).expand(5), 3)
    yield call("histc", t.special(), 4, 0, 2)
    yield call("histc", t(5), 4, 3, 1)
    if t.dtype.is_floating_point:
        yield call("histc", t.special(), 4)


@cases("bincount")
def bincounts(t: Tensors) -> Cases:
    floats = t.of(torch.float32)
    for x, bins in ((t(140).abs()[::2], 10), (t(5000).abs(), 40), (t(32000).abs(), 700)):
        yield call("bincount", x, None, bins)
        yield call("flag_gems::_tally", x, None, bins)
    for weights in (floats(1100).abs(), floats(2200).abs().half()[::2]):
        yield call("flag_gems::_tally", t(1100).abs(), weights, 10)
        yield call("bincount", t(1100).abs(), weights)
    yield call("bincount", t(0), None, 3)
    yield call("bincount", t(9).abs() - 10)
    yield call("bincount", t(2, 2).abs())
