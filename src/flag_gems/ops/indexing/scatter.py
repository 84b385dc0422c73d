"""Scatters of single elements (`scatter`, `put_`) and of whole slices (`index_add`, `index_copy`, `index_fill`)."""

from __future__ import annotations

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import like_strides
from flag_gems.ops.indexing.addressing import (
    IndexedAccess,
    at_least_1d,
    element_access,
    slice_access,
    valid_elements,
    valid_vector,
)
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.indexing.scatter_strategy import assign, combine, start_from
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC
from flag_gems.runtime.planning.operands import Number, TensorSpec

_REDUCTIONS = {"prod": "prod", "mean": "mean", "amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}


def _fitting(number: Number, dtype: torch.dtype) -> Number:
    valid(number.fits(dtype), "the value overflows")
    return number.as_float() if dtype.is_floating_point else number


def _scatter(
    p: PlanBuilder,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec | Number,
    reduction: str | None,
    include_self: bool = True,
) -> TensorSpec:
    dim, index = x.wrap_dim(dim), at_least_1d(index)
    valid_elements(at_least_1d(x), dim, index)
    if isinstance(source, TensorSpec):
        valid(source.dtype is x.dtype, "the source has another dtype")
        valid_elements(at_least_1d(source), None, index)
        source = source.as_strided(index.shape, at_least_1d(source).strides) if index.numel else source
    else:
        source = _fitting(source, x.dtype)
    has_bool = reduction in (None, "sum") or (p.stock.scatter_reduces_bool and reduction != "mean")
    valid(x.dtype is not torch.bool or has_bool, "dtype bool")
    if reduction == "prod":
        decline_if_deterministic(p)
    out = start_from(p, x)
    if reduction is None:
        assign(p, element_access(dim, index), at_least_1d(out), source)
    else:
        combine(p, element_access(dim, index), at_least_1d(out), source, reduction, with_table=include_self)
    return out


@op(*overloads("scatter", "scatter_", where=lambda schema: schema.types[1] == "int"))
def scatter(
    p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec | Number, reduce: str | None = None
) -> TensorSpec:
    valid(reduce in (None, "add", "multiply"), "an unknown reduction")
    return _scatter(p, x, dim, index, source, reduce and ("sum" if reduce == "add" else "prod"))


@op("scatter_add", "scatter_add_", "scatter_add.out")
def scatter_add(p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec) -> TensorSpec:
    return _scatter(p, x, dim, index, source, "sum")


@op(*overloads("scatter_reduce", "scatter_reduce_"))
def scatter_reduce(
    p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec, reduce: str, include_self: bool
) -> TensorSpec:
    valid(reduce == "sum" or reduce in _REDUCTIONS, "an unknown reduction")
    return _scatter(p, x, dim, index, source, _REDUCTIONS.get(reduce, "sum"), include_self)


def _slices(x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec) -> IndexedAccess:
    access = slice_access(at_least_1d(x), x.wrap_dim(dim), index)
    valid(
        source.dtype is x.dtype and at_least_1d(source).shape == access.shape, "the source has another dtype or shape"
    )
    return access


@op("index_add", "index_add_", "index_add.out")
def index_add(
    p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec, alpha: Number
) -> TensorSpec:
    valid(source.ndim == x.ndim, "the source has another number of dims")
    access = _slices(x, dim, valid_vector(index), source)
    scale = None if alpha.equals(1) else _fitting(alpha, x.dtype)
    out = start_from(p, x)
    combine(p, access, at_least_1d(out), source, "sum", scale=scale)
    return out


@op("index_reduce", "index_reduce_", "index_reduce.out", dtypes=NUMERIC)
def index_reduce(
    p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec, reduce: str, include_self: bool
) -> TensorSpec:
    valid(reduce in ("prod", "mean", "amax", "amin"), "an unknown reduction")
    valid(source.ndim == x.ndim, "the source has another number of dims")
    access = _slices(x, dim, valid_vector(index), source)
    decline_if_deterministic(p)
    out = start_from(p, x)
    combine(p, access, at_least_1d(out), source, reduce, with_table=include_self)
    return out


@op("index_copy", "index_copy_", "index_copy.out")
def index_copy(p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, source: TensorSpec) -> TensorSpec:
    access = _slices(x, dim, valid_vector(index, [torch.int64]), source)
    out = start_from(p, x)
    assign(p, access, at_least_1d(out), source)
    return out


@op("index_fill.int_Scalar", "index_fill.int_Tensor", "index_fill_.int_Scalar", "index_fill_.int_Tensor")
def index_fill(p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, value: TensorSpec | Number) -> TensorSpec:
    valid(isinstance(value, Number) or not value.shape, "value must be a 0-d tensor")
    if isinstance(value, Number) or value.on_host:
        value = _fitting(p.number(value), x.dtype)
    access = slice_access(at_least_1d(x), x.wrap_dim(dim), valid_vector(index, [torch.int64]), wraps=True)
    out = start_from(p, x, like_strides(x))
    assign(p, access, at_least_1d(out), value)
    return out


@op("put_", opinfos=[])
def put(p: PlanBuilder, x: TensorSpec, index: TensorSpec, source: TensorSpec, accumulate: bool = False) -> TensorSpec:
    valid(index.dtype is torch.int64, "the index is not int64")
    valid(source.dtype is x.dtype and source.numel == index.numel, "the source has another dtype or size")
    decline_if_deterministic(p, on_cpu_too=not accumulate)
    out = start_from(p, x, any_layout=False)
    table = out.as_strided((x.numel,), (1,))
    values = source.view(index.shape) or elementwise.contiguous(p, source).view(index.shape) or source
    access = slice_access(table, 0, index, wraps=True)
    if accumulate:
        combine(p, access, table, values, "sum")
    else:
        assign(p, access, table, values)
    return out
