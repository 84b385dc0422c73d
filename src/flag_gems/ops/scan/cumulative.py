"""cumsum, cumprod, logcumsumexp, cummax and cummin."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.maths import libdevice
from flag_gems.engines.scan import Scan, scan
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, REAL
from flag_gems.runtime.planning.operands import TensorSpec


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def _add_pairs(a, a_before, b, b_before):
    return a + b, a + b_before


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _multiply_pairs(a, a_before, b, b_before):
    return a * b, a * b_before


@triton.jit
def _log_add_exp(a, b):
    high, low = maths.maximum(a, b), maths.minimum(a, b)
    return tl.where(
        (high == low) & (tl.abs(high) == float("inf")), high, high + libdevice.log1p(libdevice.exp(low - high))
    )


@triton.jit
def _log_add_exp_pairs(a, a_before, b, b_before):
    return _log_add_exp(a, b), _log_add_exp(a, b_before)


@triton.jit
def _greater(a, i, b, j):
    return maths.winner(a, i, b, j, b > a)


@triton.jit
def _lesser(a, i, b, j):
    return maths.winner(a, i, b, j, b < a)


SUM = Scan("cumsum", _add, _add_pairs)
_PRODUCT = Scan("cumprod", _multiply, _multiply_pairs)
_LOG_SUM_EXP = Scan("logcumsumexp", _log_add_exp, _log_add_exp_pairs)
_MAXIMUM = Scan("cummax", _greater)
_MINIMUM = Scan("cummin", _lesser)


def _accumulate(
    p: PlanBuilder, rule: Scan, identity: int, x: TensorSpec, dim: int, dtype: torch.dtype | None
) -> TensorSpec:
    dim, given = x.wrap_dim(dim), p.destination()
    dtype = dtype or (given.dtype if given else x.dtype if x.dtype.is_floating_point else torch.int64)
    supported(dtype in REAL, "an unusual result dtype")
    valid(dtype is not torch.bool or not x.numel, "a bool result")
    p.elementwise = True  # a program writes only elements that it alone still has to read
    out = p.output(x.shape, dtype, any_layout=True)
    scan(p, rule, (out,), x, dim, identity)
    return out


@op("cumsum", "cumsum_", "cumsum.out")
def cumsum(p: PlanBuilder, x: TensorSpec, dim: int, dtype: torch.dtype | None) -> TensorSpec:
    return _accumulate(p, SUM, 0, x, dim, dtype)


@op("cumprod", "cumprod_", "cumprod.out")
def cumprod(p: PlanBuilder, x: TensorSpec, dim: int, dtype: torch.dtype | None) -> TensorSpec:
    return _accumulate(p, _PRODUCT, 1, x, dim, dtype)


@op("_logcumsumexp", "_logcumsumexp.out", "logcumsumexp", "logcumsumexp.out", dtypes=FLOATS)
def logcumsumexp(p: PlanBuilder, x: TensorSpec, dim: int) -> TensorSpec:
    dim = x.wrap_dim(dim)
    out = p.output(x.shape, x.dtype, any_layout=True)
    scan(p, _LOG_SUM_EXP, (out,), x, dim, -math.inf)
    return out


def _running_extreme(p: PlanBuilder, rule: Scan, x: TensorSpec, dim: int, *given: TensorSpec) -> tuple[TensorSpec, ...]:
    dim = x.wrap_dim(dim)
    outs = given or tuple([p.output(x.shape, dtype, any_layout=True) for dtype in (x.dtype, torch.int64)])
    valid([each.dtype for each in outs] == [x.dtype, torch.int64], "an output has the wrong dtype")
    valid(all(each.shape == x.shape and not each.is_expanded() for each in outs), "an output has the wrong shape")
    if x.dtype.is_floating_point:
        bounds: tuple[float, float] = (-math.inf, math.inf)
    else:
        bounds = (0, 1) if x.dtype is torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    scan(p, rule, outs, x, dim, bounds[rule is _MINIMUM])
    return outs


@op("cummax", "cummax.out")
def cummax(p: PlanBuilder, x: TensorSpec, dim: int) -> tuple[TensorSpec, ...]:
    return _running_extreme(p, _MAXIMUM, x, dim)


@op("cummin", "cummin.out")
def cummin(p: PlanBuilder, x: TensorSpec, dim: int) -> tuple[TensorSpec, ...]:
    return _running_extreme(p, _MINIMUM, x, dim)


@op("_cummax_helper", name="cummax", opinfos=[])
def cummax_into(p: PlanBuilder, x: TensorSpec, values: TensorSpec, indices: TensorSpec, dim: int) -> None:
    _running_extreme(p, _MAXIMUM, x, dim, values, indices)


@op("_cummin_helper", name="cummin", opinfos=[])
def cummin_into(p: PlanBuilder, x: TensorSpec, values: TensorSpec, indices: TensorSpec, dim: int) -> None:
    _running_extreme(p, _MINIMUM, x, dim, values, indices)
