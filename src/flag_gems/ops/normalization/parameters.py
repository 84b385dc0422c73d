"""The small operands of a norm: weights, biases, saved statistics and pivots."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.runtime.adapters.triton_private import constexpr_function
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES, compute_type
from flag_gems.runtime.planning.operands import TensorSpec

Parameter = TensorSpec | None


def packed(p: PlanBuilder, tensor: Parameter) -> Parameter:
    return None if tensor is None else elementwise.contiguous(p, tensor)


def parameter_type(x: TensorSpec, parameters: Sequence[Parameter], mixed: bool) -> torch.dtype:
    """The one dtype of those that are given: the input's, or with `mixed` also float32 beside a half input."""
    dtypes = {each.dtype for each in parameters if each is not None} or {x.dtype}
    dtype = dtypes.pop()
    widened = mixed and x.dtype in HALVES and dtype is torch.float32
    valid(not dtypes and (dtype is x.dtype or widened), "the parameters have another dtype")
    return dtype


def saved_type(p: PlanBuilder, parameters: torch.dtype) -> torch.dtype:
    """The dtype in which stock's layer norm and batch norm return their statistics."""
    return compute_type(parameters) if p.stock.widens_halves else parameters


def zero(p: PlanBuilder, *gradients: Parameter) -> None:
    for each in gradients:
        if each is not None:
            elementwise.fill(p, each, 0.0)


@triton.jit
def load_wide(pointer, mask):
    """Zero where masked, and in the type that arithmetic runs in."""
    value = tl.load(pointer, mask, other=0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def inverse_deviation(variance, eps):
    """rstd."""
    if variance.dtype == tl.float64:
        return 1.0 / tl.sqrt(variance + eps)
    else:
        return tl.rsqrt(variance + tl.cast(eps, tl.float32))


@constexpr_function
def sums_exactly(dtype, count):
    """Whether float32 adds up `count` equal values of `dtype` without rounding. If so, they need no pivot."""
    return count <= (65536 if dtype == tl.bfloat16 else 8192 if dtype == tl.float16 else 1)


@triton.jit
def load_pivot(first, last, mask):
    """A value to subtract before summing, so that constant data sums to exactly 0 and a large mean costs no digits.

    It is the value nearest to zero between two samples of the data, so a single outlier cannot become the pivot.
    """
    a, b = load_wide(first, mask), load_wide(last, mask)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), 0.0))
