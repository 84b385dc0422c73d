"""Triangular solves."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import Cases, cases, comparison


def _triangle(t: Tensors, *batch: int, n: int, upper: bool, unit: bool = False) -> torch.Tensor:
    """Well conditioned, with NaN wherever the solver must not read."""
    a = t(*batch, n, n) / max(n, 1) ** 0.5 + 3 * torch.eye(n, device=t.device)
    unread = torch.ones(n, n, dtype=torch.bool, device=t.device)
    return a.masked_fill(unread.tril(unit - 1) if upper else unread.triu(1 - unit), torch.nan)


@cases("linalg_solve_triangular", "triangular_solve")
def systems(t: Tensors) -> Cases:
    for batch, n, k, upper, unit in (
        ((37,), 3, 1, False, False),
        ((2,), 35, 33, True, False),
        ((), 33, 3, False, True),
    ):
        a, b = _triangle(t, *batch, n=n, upper=upper, unit=unit), t(*batch, n, k)
        yield call("linalg_solve_triangular", a, b, upper=upper, unitriangular=unit)
        yield call("triangular_solve", b, a, upper, unit, unit)
    yield call("linalg_solve_triangular", _triangle(t, 3, 1, n=7, upper=True).mT, t(2, 5, 7), upper=False, left=False)
    for a, b in (
        (_triangle(t, 3, 1, n=3, upper=True), t(2, 3, 1)),
        (t(0, 2, 2), t(2, 1)),
        (t(2, 2), t(2, 0)),
        (t(2, 2), t(3, 1)),
    ):
        yield call("linalg_solve_triangular", a, b, upper=True)
        yield call("triangular_solve", b, a)


@comparison("linalg_solve_triangular", "linalg_solve_triangular.out", "triangular_solve", "triangular_solve.X")
def _close_in_norm(case: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """An element is a difference of terms as large as the others, so its error is a share of the largest."""
    for a, b, c in zip(ours, stock, exact):
        largest = c.nan_to_num(0, 0, 0).abs().max().item() if c.numel() else 0
        compare.assert_accurate(a, b, c, floor=4 * torch.finfo(a.dtype).eps * largest)
