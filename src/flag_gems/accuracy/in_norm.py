"""The benchmarks' checks, which keep a wrong kernel from being timed. The conformance suite is far stricter."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

TOLERANCE = 2e-2


def error_in_norm(ours: torch.Tensor, stock: torch.Tensor) -> float:
    """Infinite if we have a NaN where stock has none."""
    a, b = (each.detach().float() for each in (ours, stock))
    if (a.isnan() & ~b.isnan()).any():
        return math.inf
    a, b = (each.nan_to_num(0, 1e4, -1e4) for each in (a, b))
    difference = (a - b).norm()
    return (difference / b.norm()).nan_to_num(math.inf).item() if difference else 0.0


def worst_error(ours: Sequence[torch.Tensor], stock: Sequence[torch.Tensor]) -> float:
    """The largest over the results, in norm. Shapes, dtypes and integers have to be equal."""
    worst = 0.0
    for a, b in zip(ours, stock, strict=True):
        if a.shape != b.shape or a.dtype != b.dtype or not (a.is_floating_point() or torch.equal(a, b)):
            return math.inf
        if a.is_floating_point():
            worst = max(worst, error_in_norm(a, b))
    return worst


def every_element_is_close(ours: torch.Tensor, stock: torch.Tensor) -> bool:
    """For the tiny tensors that time the host."""
    return torch.allclose(ours, stock, rtol=TOLERANCE, atol=TOLERANCE)
