"""The reductions that a scatter can apply, and their identity elements."""

from __future__ import annotations

import math

import torch
import triton

from flag_gems.engines import maths


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def average(total, count):
    """Integers round down."""
    count = count.to(total.dtype)
    if total.dtype.is_floating():
        return maths.divide(total, count)
    else:
        return total // count - (total % count < 0).to(total.dtype)


COMBINERS = {"sum": add, "mean": add, "last": add, "prod": multiply, "amax": maths.maximum, "amin": maths.minimum}


def identity_of(reduction: str, dtype: torch.dtype) -> float:
    """The identity element of `reduction`."""
    if reduction not in ("amax", "amin"):
        return (float if dtype.is_floating_point else int)(reduction == "prod")
    if dtype.is_floating_point:
        return -math.inf if reduction == "amax" else math.inf
    lowest, highest = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return lowest if reduction == "amax" else highest
