"""Vector norms of any order, and rescaling by them."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.promotion import promote_types
from flag_gems.engines.reduction import Reducer, Start, add, reduce, reduced_dims, reduced_length, reduced_shape
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Shape, TensorSpec
from flag_gems.runtime.planning.variants import constant

# The kinds of order that need no `pow`, and the rest.
ZERO = tl.constexpr(0)
ONE = tl.constexpr(1)
TWO = tl.constexpr(2)
EXTREME = tl.constexpr(3)
GENERAL = tl.constexpr(4)


@triton.jit
def powered(x, order, KIND: tl.constexpr):
    if KIND == ZERO:
        return (x != 0).to(x.dtype)
    elif KIND == TWO:
        return x * x
    elif KIND == GENERAL:
        return maths.libdevice.pow(tl.abs(x), order)
    else:
        return tl.abs(x)


@triton.jit
def _root(total, order, KIND: tl.constexpr):
    if KIND == TWO:
        return maths.sqrt(total)
    elif KIND == GENERAL:
        return maths.libdevice.pow(total, maths.divide(tl.full((), 1, order.dtype), order))
    else:
        return total


_SUMMED = Reducer(add, (0,), map=powered, finish=_root)
_SPECIAL = (
    (2, TWO, _SUMMED),
    (1, ONE, _SUMMED),
    (math.inf, EXTREME, _SUMMED._replace(combine=maths.maximum)),
    (0, ZERO, _SUMMED),
    (-math.inf, EXTREME, _SUMMED._replace(combine=maths.minimum, start=(Start.HIGHEST,))),
)


class Norm(NamedTuple):
    reducer: Reducer
    arguments: tuple[Any, ...]  # the order and its kind, for the reducer's `map` and `finish`

    @staticmethod
    def of_order(order: Number | float) -> Norm:
        for value, kind, reducer in _SPECIAL:
            if order.equals(value) if isinstance(order, Number) else order == value:
                return Norm(reducer, (float(value), constant(kind.value)))
        order = order.as_float() if isinstance(order, Number) else order
        return Norm(_SUMMED._replace(is_long=True), (order, constant(GENERAL.value)))

    def launch(self, p: PlanBuilder, out: TensorSpec, ins: tuple[TensorSpec, ...], dims: Shape, label: str) -> None:
        """The inputs are converted to the dtype of `out`."""
        arguments: dict[str, Any] = dict(map_args=self.arguments, finish_args=self.arguments)
        reduce(p, self.reducer, (out,), ins, dims, label=label, dtype=out.dtype, **arguments)


@op("linalg_vector_norm", "linalg_vector_norm.out", dtypes=FLOATS, opinfos=["linalg.vector_norm"])
def linalg_vector_norm(
    p: PlanBuilder, x: TensorSpec, order: Number | None, dim: Shape | None, keepdim: bool, dtype: torch.dtype | None
) -> TensorSpec:
    dims, dtype = reduced_dims(x, dim), dtype or x.dtype
    valid(dtype in FLOATS and promote_types(x.dtype, dtype) is dtype, "the dtype narrows the input")
    length = reduced_length(x, dims)
    valid(length or order is None or order.within(0, sys.float_info.max), "the order has no identity")
    out = p.output(reduced_shape(x.shape, dims, keepdim), dtype, any_layout=True)
    is_magnitude = length == 1 and (order is None or not order.equals(0))  # which must not overflow on the way
    norm = Norm.of_order(1 if is_magnitude else 2 if order is None else order)
    if norm.reducer.is_long:
        p.config("norm_of_any_order", {}, numel=x.numel, dtype=x.dtype)  # only for its routing
    norm.launch(p, out, (x,), dims, "norm")
    return out


@op("norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", "norm.out", "norm.dtype_out", dtypes=FLOATS)
def norm(
    p: PlanBuilder, x: TensorSpec, order: Number | None, dim: Shape, keepdim: bool, dtype: torch.dtype | None = None
) -> TensorSpec:
    return linalg_vector_norm(p, x, order, dim, keepdim, dtype)


@op("norm.Scalar", "norm.ScalarOpt_dtype", name="norm", dtypes=FLOATS)
def norm_all(p: PlanBuilder, x: TensorSpec, order: Number | None, dtype: torch.dtype | None = None) -> TensorSpec:
    return norm(p, x, order, (), False, dtype)


@triton.jit
def _shrink(x, size, limit):
    return tl.where(size > limit, x * maths.divide(limit, size + tl.full((), 1e-7, size.dtype)), x)


@op("renorm", "renorm_", "renorm.out", dtypes=FLOATS)
def renorm(p: PlanBuilder, x: TensorSpec, order: Number, dim: int, limit: Number) -> TensorSpec:
    valid(x.ndim > 1, "the input has too few dims")
    valid(order.within(math.ulp(0), math.inf) and limit.within(0, math.inf), "the order or the limit is negative")
    dims, compute = tuple(each for each in range(x.ndim) if each != x.wrap_dim(dim)), compute_type(x.dtype)
    p.elementwise = True
    out = p.output(x.shape, x.dtype, any_layout=True)
    sizes = p.empty(reduced_shape(x.shape, dims, True), compute)
    Norm.of_order(order).launch(p, sizes, (x,), dims, "norm")
    map_elements(p, _shrink, (out,), (x, sizes, limit.as_float()), label="renorm", casts=[(None, compute)] * 3)
    return out
