"""Whether any or all elements are true."""

from __future__ import annotations

import torch
import triton

from flag_gems.engines.reduction import Reducer, reduce, reduced_dims, reduced_shape
from flag_gems.ops.reduction.sums import ANY
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Shape, TensorSpec


@triton.jit
def _both(a, b):
    return a & b


ALL = Reducer(_both, (1,))


def _test(
    p: PlanBuilder, label: str, reducer: Reducer, x: TensorSpec, dim: int | Shape | None, keepdim: bool
) -> TensorSpec:
    dims = () if dim == () else reduced_dims(x, dim)  # unlike in other reductions, no dims means none
    given = p.destination()
    dtype = given.dtype if given else torch.uint8 if x.dtype is torch.uint8 else torch.bool
    valid(dtype in (torch.bool, torch.uint8), "the output is not boolean")
    out = p.output(reduced_shape(x.shape, dims, keepdim), dtype, any_layout=True)
    reduce(p, reducer, (out,), (x,), dims, label=label, dtype=torch.bool)
    return out


@op("any", "any.all_out", "any.dim", "any.out", "any.dims", "any.dims_out")
def any_(p: PlanBuilder, x: TensorSpec, dim: int | Shape | None = None, keepdim: bool = False) -> TensorSpec:
    return _test(p, "any", ANY, x, dim, keepdim)


@op("all", "all.all_out", "all.dim", "all.out", "all.dims", "all.dims_out")
def all_(p: PlanBuilder, x: TensorSpec, dim: int | Shape | None = None, keepdim: bool = False) -> TensorSpec:
    return _test(p, "all", ALL, x, dim, keepdim)
