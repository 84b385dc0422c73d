"""Sums, means, products, counts and the trace."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.reduction import SUM, Reducer, add, reduce, reduced_dims, reduced_length, reduced_shape
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, REAL
from flag_gems.runtime.planning.operands import Shape, TensorSpec


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _either(a, b):
    return a | b


@triton.jit
def _nan_as_zero(x):
    return tl.where(x != x, 0, x)


MEAN = Reducer(add, (0,), finish=maths.divide)  # takes the count
ANY = Reducer(_either, (0,))
_PRODUCT = Reducer(_multiply, (1,))
_NAN_SUM = Reducer(add, (0,), map=_nan_as_zero)


def _result(p: PlanBuilder, x: TensorSpec, dims: Shape, keepdim: bool, dtype: torch.dtype | None) -> TensorSpec:
    """Its dtype, which the input is rounded to, is `dtype`, or the destination's, or a float input's, or int64."""
    given = p.destination()
    dtype = dtype or (given.dtype if given else x.dtype if x.dtype.is_floating_point else torch.int64)
    supported(dtype in REAL, "a result of an unusual dtype")
    return p.output(reduced_shape(x.shape, dims, keepdim), dtype, any_layout=True)


def _count_true(p: PlanBuilder, out: TensorSpec, x: TensorSpec, dims: Shape) -> None:
    accumulator = torch.int32 if reduced_length(x, dims) < 2**31 else torch.int64
    reduce(p, SUM, (out,), (x,), dims, label="sum", dtype=torch.bool, accumulator=accumulator)


@op("sum.dim_IntList", "sum.IntList_out", name="sum")
def sum_dims(p: PlanBuilder, x: TensorSpec, dim: Shape | None, keepdim: bool, dtype: torch.dtype | None) -> TensorSpec:
    dims = reduced_dims(x, dim)
    out = _result(p, x, dims, keepdim, dtype)
    if x.dtype is torch.bool and out.dtype is torch.int64:
        _count_true(p, out, x, dims)
    else:
        reduce(p, ANY if out.dtype is torch.bool else SUM, (out,), (x,), dims, label="sum", dtype=out.dtype)
    return out


@op("sum", name="sum")
def sum_all(p: PlanBuilder, x: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    return sum_dims(p, x, None, False, dtype)


@op("nansum", "nansum.out")
def nansum(p: PlanBuilder, x: TensorSpec, dim: Shape | None, keepdim: bool, dtype: torch.dtype | None) -> TensorSpec:
    if not x.dtype.is_floating_point:
        return sum_dims(p, x, dim, keepdim, dtype)
    dims = reduced_dims(x, dim)
    out = _result(p, x, dims, keepdim, dtype)
    supported(out.dtype.is_floating_point, "floats summed as integers")
    reduce(p, _NAN_SUM, (out,), (x,), dims, label="nansum", dtype=out.dtype)
    return out


@op("mean.dim", "mean.out", name="mean", dtypes=FLOATS, checks_own_dtypes=True)
def mean_dims(p: PlanBuilder, x: TensorSpec, dim: Shape | None, keepdim: bool, dtype: torch.dtype | None) -> TensorSpec:
    supported(x.dtype in REAL and (dtype or x.dtype) in REAL, "an unusual dtype")
    valid((dtype or x.dtype).is_floating_point, "the mean of integers")
    dims = reduced_dims(x, dim)
    out = _result(p, x, dims, keepdim, dtype)
    valid(out.dtype.is_floating_point, "the mean of integers")
    reduce(p, MEAN, (out,), (x,), dims, label="mean", dtype=out.dtype, finish_args=(1.0 * reduced_length(x, dims),))
    return out


@op("mean", "mean.dtype_out", name="mean", dtypes=FLOATS, checks_own_dtypes=True)
def mean_all(p: PlanBuilder, x: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    return mean_dims(p, x, None, False, dtype)


@op("prod.dim_int", "prod.int_out", name="prod")
def prod_dim(p: PlanBuilder, x: TensorSpec, dim: int | None, keepdim: bool, dtype: torch.dtype | None) -> TensorSpec:
    dims = reduced_dims(x, dim)
    out = _result(p, x, dims, keepdim, dtype)
    reduce(p, _PRODUCT, (out,), (x,), dims, label="prod", dtype=out.dtype)
    return out


@op("prod", name="prod")
def prod_all(p: PlanBuilder, x: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    return prod_dim(p, x, None, False, dtype)


@op("count_nonzero.dim_IntList")
def count_nonzero(p: PlanBuilder, x: TensorSpec, dim: Shape) -> TensorSpec:
    dims = reduced_dims(x, dim)
    out = p.output(reduced_shape(x.shape, dims, False), torch.int64)
    _count_true(p, out, x, dims)
    return out


@op("trace")
def trace(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    valid(x.ndim == 2, "the input must be 2-d")
    return sum_all(p, x.as_strided((min(x.shape),), (sum(x.strides),)), None)
