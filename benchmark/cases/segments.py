"""`segment_reduce`, over segments of random lengths."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

# (rows, segments, columns, reduction): of graph networks, point clouds and pooled sentences
POOLINGS = [
    (1000000, 100000, 64, "sum"),
    (1000000, 100000, 20, "sum"),
    (1000000, 300000, 7, "max"),
    (500000, 4000, 96, "max"),
    (16384, 64, 1024, "mean"),
    (4000000, 200000, 1, "sum"),
    (4000000, 100, 1, "max"),
    (2000, 100, 32, "mean"),
]


def _inputs(t: Tensors, rows: int, segments: int, columns: int) -> tuple[torch.Tensor, ...]:
    cuts = t.indices(rows, segments - 1).add(1).sort().values
    offsets = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), rows)])
    return t(rows, columns).squeeze(1).requires_grad_(), offsets, offsets.diff(), t(segments, columns).squeeze(1)


def _by_offsets(reduce: str, data: torch.Tensor, offsets: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return torch.segment_reduce(data.detach(), reduce, offsets=offsets, initial=0)


def _both_ways(reduce: str, data: torch.Tensor, _: torch.Tensor, lengths: torch.Tensor, grad: torch.Tensor) -> Any:
    return torch.autograd.grad(torch.segment_reduce(data, reduce, lengths=lengths), data, grad)


def _poolings(run: Any, t: Tensors) -> Iterator[Case]:
    """In float32, because stock sums a half type in that type."""
    for rows, segments, columns, reduce in POOLINGS:
        make = partial(_inputs, t.of(torch.float32), rows, segments, columns)
        yield Case(f"{rows} x {columns} to {segments}, {reduce}", make, partial(run, reduce), on_wall=True)


kind("segment_reduce by offsets (fp32)", "model-ops")(partial(_poolings, _by_offsets))
kind("segment_reduce by lengths, and backward (fp32)", "model-ops")(partial(_poolings, _both_ways))
