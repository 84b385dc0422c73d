"""Reductions. Sums and arg-reductions go down every path of the engine; other ops take one of each kind."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, reference

Layouts = Iterator[tuple[torch.Tensor, int]]


def main_layouts(t: Tensors) -> Layouts:
    """Tensors and the dim to reduce: a tiny one, misaligned rows, and columns in two stages."""
    yield t(5, 7), 1
    yield t(3, 3001), 1
    yield t(2100 if t.on_cpu else 40000, 32 // t.dtype.itemsize), 0


def all_layouts(t: Tensors) -> Layouts:
    yield from main_layouts(t)
    vector = 16 // t.dtype.itemsize
    yield t(3, 300).t(), 0
    yield t(140, 64), 1
    yield t(5, 2048), 1
    yield t.unaligned(8200 * vector), 0
    yield t(3, 2816), 0
    yield t(3, 50, 80)[:, :, :64], 1
    yield t(2, 9000)[:, ::2], 1
    yield t(50, 400)[:, ::2], 1
    yield t(17, 501), 0
    yield t(101, 29, 3), 1
    yield t(261 if t.on_cpu else 2101, (64 if t.on_cpu else 300) * vector + 1), 0


def with_special_values(t: Tensors) -> torch.Tensor:
    """Each pair of the dtype's extremes, and of a few ordinary values, in a row."""
    special = t.special()
    special = special[[0, 4, 11, 12, 13, 17, 25, 26]] if t.dtype.is_floating_point else special
    return torch.stack(torch.meshgrid(special, special, indexing="ij"), -1).flatten(0, 1)


@cases("sum")
def sums(t: Tensors) -> Cases:
    for x, dim in all_layouts(t):
        yield call("sum.dim_IntList", x, [dim])
    yield call("sum.dim_IntList", t(6, 5, 18, 16), [0, 2, 3], True)
    yield call("sum.dim_IntList", t(3, 4, 5, 2, 3).permute(4, 2, 0, 1, 3), [0, 2, -1])
    yield call("sum.dim_IntList", t(701 if t.on_cpu else 12001, 67, 3), [1])  # many short runs of outputs
    yield call("sum.dim_IntList", t(1, 9).expand(5, 9), [0])
    yield call("sum.dim_IntList", with_special_values(t), [1])
    yield call("sum.dim_IntList", t(3, 0), [1])
    yield call("sum.dim_IntList", t(3, 2), [1, -1])
    yield call("sum", t())
    for dtype in (torch.float32, torch.int32, torch.bool):
        yield call("sum", t(40), dtype=dtype)
    yield call("sum.IntList_out", t(4, 5), [1], out=t.of(torch.float64)(4))


@cases("mean", "nansum", "prod", "count_nonzero", "trace")
def other_sums(t: Tensors) -> Cases:
    for x, dim in (*main_layouts(t), (t(3, 0), 1)):
        yield call("mean.dim", x, [dim])
        yield call("count_nonzero.dim_IntList", x, [dim])
        yield call("nansum", x.where(x < 1, torch.nan) if x.is_floating_point() else x, [dim])
        yield call("prod.dim_int", x / 256 + 1 if x.is_floating_point() else x | True, dim).but(tolerance=8)
    yield call("mean", t(3, 5), dtype=torch.float32)
    yield call("prod", t(3, 2))
    yield call("trace", t(9, 14))
    yield call("trace", t(9))


@reference("trace")
def trace(x: torch.Tensor) -> torch.Tensor:
    return x.diagonal().sum()


@cases("argmax")
def positions(t: Tensors) -> Cases:
    for x, dim in all_layouts(t):
        yield call("argmax", x.round() if x.is_floating_point() else x, dim)  # with many ties
    yield call("argmax", t(7, 9, 5).permute(2, 0, 1))


@cases("amax", "amin", "aminmax", "max", "min", "argmax", "argmin")
def extremes(t: Tensors) -> Cases:
    special = t.special()
    constant_rows = special[:, None].repeat(1, 5)
    for x, dim in (*main_layouts(t), (with_special_values(t), 1), (constant_rows, 1), (t(3, 0), 1), (t(0, 3), 1)):
        yield from (call(key, x, [dim]) for key in ("amax", "amin"))
        yield from (call(key, x, dim) for key in ("max.dim", "min.dim", "argmax", "argmin"))
        yield call("aminmax", x, dim=dim)
    for x in (t(4, 5), special, t(0)):
        yield from (call(key, x) for key in ("max", "min", "aminmax"))


@cases("any", "all")
def truths(t: Tensors) -> Cases:
    for x, dim in (*main_layouts(t), (t(3, 0), 1)):
        lone = torch.zeros_like(x)
        lone.view(-1)[-1:] = 1
        yield call("any.dim", lone, dim)
        yield call("all.dim", (lone == 0).to(t.dtype), dim)
    for name in ("any", "all"):
        yield call(name, t(4, 5))
        yield call(f"{name}.dims", t.special()[:, None], [1])
        yield call(f"{name}.dims", t(4, 5), [])


_SPREADS = ("var", "std", "var_mean", "std_mean")
EXPECTED_DECLINES.update({name: {"no degrees of freedom"} for name in _SPREADS})


@cases(*_SPREADS)
def spreads(t: Tensors) -> Cases:
    for name in _SPREADS:
        for x, dim in main_layouts(t):
            yield call(f"{name}.correction", x + (1000 if t.dtype.itemsize > 2 else 10), [dim])
        yield call(f"{name}.correction", t(4, 5), correction=2.5)
        yield call(f"{name}.correction", t(4, 1), [1], correction=0, keepdim=True)
        yield call(f"{name}.correction", t(4, 1), [1])
    yield call("var.correction", torch.tensor([[1, torch.nan], [torch.inf, 1], [6e4, 6e4]]).to(t.device, t.dtype), [1])
