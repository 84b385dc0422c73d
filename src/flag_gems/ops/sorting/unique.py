"""The `unique` ops, whose output sizes depend on the data: a sort, a comparison of neighbours and a running count."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.dtypes import REAL

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


NAN_SLICES = "slices that hold NaN, whose order and number depend on stock's sorting algorithm"


def _like_cpu() -> bool:
    """Stock's CPU kernels differ from its GPU kernels in which results they fill, and in their layouts."""
    return get_backend_state().driver.stock.unique_fills_every_result


def _screen(x: torch.Tensor) -> None:
    supported(x.dtype in REAL, "an unusual dtype")


def _runs(rows: torch.Tensor, order: torch.Tensor | None, wants_inverse: bool, wants_counts: bool) -> Results:
    """The first of each run of equal rows, each row's run, and the runs' lengths. Row i was at `order[i]`."""
    n = len(rows)
    begins = rows.new_ones(n + 1, dtype=torch.bool)
    differs = rows[1:] != rows[:-1]
    begins[1:n].copy_(differs if rows.ndim == 1 else differs.any(1))
    edges = begins.nonzero().view(-1)
    inverse = begins[:n].cumsum(0).sub_(1) if wants_inverse else edges.new_empty(0)
    if wants_inverse and order is not None:
        inverse = torch.empty_like(inverse).scatter_(0, order, inverse)
    return rows.index_select(0, edges[:-1]), inverse, edges.diff() if wants_counts else edges.new_empty(0)


def _of_elements(x: torch.Tensor, sorts: bool, wants_inverse: bool, wants_counts: bool) -> Results:
    flat = x.reshape(-1)
    rows, order = flat.sort(stable=True) if sorts else (flat, None)
    values, inverse, counts = _runs(rows, order, wants_inverse, wants_counts)
    keeps_shape = wants_inverse or (not x.numel() and not _like_cpu())
    return values, inverse.view(x.shape) if keeps_shape else inverse, counts


def _lexical_order(rows: torch.Tensor) -> torch.Tensor:
    """Replaces pairs of columns by their ranks until one column is left: a sort for each halving."""
    while rows.shape[1] > 1:
        ranks = _of_elements(rows, True, True, False)[1]
        rows = ranks[:, ::2] * ranks.numel()
        rows[:, : ranks.shape[1] // 2] += ranks[:, 1::2]
    return rows[:, 0].argsort(stable=True)


def _of_slices(x: torch.Tensor, dim: int, sorts: bool, wants_inverse: bool, wants_counts: bool) -> Results:
    valid(-x.ndim <= dim < x.ndim, "dim out of range")
    valid(x.shape.count(0) == (x.shape[dim] == 0), "a dim other than `dim` is empty")
    supported(x.numel() < 2**31, "2**31 elements or more")
    if not x.numel():
        return x.new_empty(x.shape), x.new_empty(0, dtype=torch.int64), x.new_empty(0, dtype=torch.int64)
    slices = x.movedim(dim, 0)
    rows = slices.reshape(len(slices), -1)
    # Stock's comparison ties NaN with every value. That is no ordering, so equal slices may or may not end up adjacent.
    supported(not (sorts and x.is_floating_point() and x.isnan().any()), NAN_SLICES)
    order = _lexical_order(rows) if sorts else None
    rows = rows if order is None else rows.index_select(0, order)
    values, inverse, counts = _runs(rows, order, wants_inverse or _like_cpu(), wants_counts or _like_cpu())
    values = values.view(-1, *slices.shape[1:]).movedim(0, dim)
    return values if _like_cpu() else values.contiguous(), inverse, counts


@op("_unique2", composed=True)
def unique(x: torch.Tensor, sorted: bool, return_inverse: bool, return_counts: bool) -> tuple[Any, ...]:
    _screen(x)
    if x.dtype is torch.bool and not _like_cpu() and x.numel():  # stock always counts, and leaves no empty inverse
        values, inverse, counts = _of_elements(x, True, return_inverse, True)
        return values, inverse if return_inverse else None, counts
    return _of_elements(x, True, return_inverse, return_counts)


@op("_unique", name="unique", composed=True, opinfos=[])
def unique_without_counts(x: torch.Tensor, sorted: bool, return_inverse: bool) -> tuple[torch.Tensor, ...]:
    return unique(x, sorted, return_inverse, False)[:2]


@op("unique_dim", name="unique", composed=True, opinfos=[], declines=NAN_SLICES)
def unique_dim(x: torch.Tensor, dim: int, sorted: bool, return_inverse: bool, return_counts: bool) -> Results:
    _screen(x)
    return _of_slices(x, dim, True, return_inverse, return_counts)


@op("unique_consecutive", composed=True)
def unique_consecutive(x: torch.Tensor, return_inverse: bool, return_counts: bool, dim: int | None) -> Results:
    _screen(x)
    if dim is None or (_like_cpu() and dim == 0 and x.ndim == 1):
        return _of_elements(x, False, return_inverse, return_counts)
    return _of_slices(x, dim, False, return_inverse, return_counts)
