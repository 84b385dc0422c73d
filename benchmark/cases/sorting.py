"""Sorting and selection."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from flag_gems.benchmark.case import Case, kind, kind_by_shapes
from flag_gems.harness.tensors import Tensors


def _same_values(ours: Any, stock: Any) -> bool:
    """Ties may be in another order."""
    return torch.equal(ours[0], stock[0])


def _mode(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return *x.mode(keepdim=True), x


def _as_frequent(ours: Any, stock: Any) -> bool:
    """Stock returns any of the most frequent values."""
    return torch.equal(*((x == values).sum(-1) for values, _, x in (ours, stock)))


_kind = functools.partial(kind_by_shapes, dtype=torch.float32)

_kind(
    "top-50 over a vocabulary (fp32)",
    lambda x: x.topk(50),
    check=_same_values,
    memory=[(200, 128256), (511, 50257), (800, 32000)],
    mid=[(8, 128256), (33, 50257)],
)
_kind(
    "sort, rows of 2,048 (fp32)",
    torch.sort,
    check=_same_values,
    memory=[(12800, 2048), (6001, 2047)],
    mid=[(512, 2048)],
)

_kind("sort, first dim (fp32)", lambda x: x.sort(0), check=_same_values, other=[(1000, 2048)])
_kind("topk, first dim (fp32)", lambda x: x.topk(10, 0), check=_same_values, other=[(10000, 512)])
_kind("topk, routing", lambda x: x.topk(min(8, x.shape[1] // 4)), check=_same_values, other=[(8192, 8), (16384, 128)])
_kind("topk, decoding", lambda x: x.topk(50), check=_same_values, other=[(1, 128256)])
_kind("topk, large k", lambda x: x.topk(x.shape[1] // 128), check=_same_values, other=[(64, 128256), (8, 1000000)])
_kind("topk, bf16", lambda x: x.topk(32), dtype=torch.bfloat16, check=_same_values, other=[(4096, 2048), (2048, 16384)])
_kind(
    "sort, long rows (fp32)",
    torch.sort,
    check=_same_values,
    other=[(1, 128256), (32, 50257), (1024, 8192), (1, 800000), (16, 900000), (1, 2000000), (1, 16000000)],
)
_kind("sort, short rows (fp32)", torch.sort, check=_same_values, other=[(100000, 30), (20000, 256), (2000, 4096)])
_kind(
    "sort, bf16", torch.sort, dtype=torch.bfloat16, check=_same_values, other=[(4096, 2048), (32, 50257), (8, 600000)]
)
_kind(
    "sort, int64",
    torch.sort,
    dtype=torch.int64,
    check=_same_values,
    other=[(1, 512), (1, 65536), (2048, 1024), (1, 4000000)],
)
_kind(
    "median",
    lambda x: x.median(-1),
    check=_same_values,
    other=[(11884, 4), (50000, 49), (4096, 4096), (512, 20000), (4, 1000000)],
)
_kind("median, all", torch.median, other=[(1000,), (60000,), (16000000,)])
_kind("mode", _mode, dtype=torch.int64, check=_as_frequent, other=[(4096, 100), (1024, 2048), (4, 100000)])
_kind("unique", lambda x: x.unique(return_inverse=True), dtype=torch.int32, other=[(4096,), (4000000,)])
_kind("unique, rows", lambda x: x.unique(dim=0), dtype=torch.int32, other=[(100000, 3)])
_kind("unique_consecutive", torch.unique_consecutive, dtype=torch.int32, other=[(4096,), (4000000,)])


@kind("searchsorted", "other")
def searches(t: Tensors) -> Iterator[Case]:
    fp32 = t.of(torch.float32)
    for n, queries in ((32, 8000000), (1000000, 1000000), (1000, 1000)):

        def make(n: int = n, queries: int = queries) -> tuple[torch.Tensor, ...]:
            return fp32(n).sort().values, fp32(queries)

        yield Case(f"{queries} in {n}", make, torch.searchsorted)


@kind("isin", "other")
def memberships(t: Tensors) -> Iterator[Case]:
    for n, tests in ((8, 3), (1000000, 50), (1000000, 50000)):

        def make(n: int = n, tests: int = tests) -> tuple[torch.Tensor, ...]:
            return t.indices(100000, n), t.indices(100000, tests)

        yield Case(f"{n} in {tests}", make, torch.isin)
