"""`index_select`, `gather` and `take`. The kernel is in `gather_scatter`."""

from __future__ import annotations

import torch

from flag_gems.engines import elementwise
from flag_gems.ops.indexing import gather_scatter
from flag_gems.ops.indexing.addressing import at_least_1d, element_access, slice_access, valid_elements, valid_vector
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FP8, REAL
from flag_gems.runtime.planning.operands import TensorSpec


@op("index_select", "index_select.out", dtypes=(*REAL, *FP8))
def index_select(p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec) -> TensorSpec:
    dim = x.wrap_dim(dim)
    valid(x.shape or index.numel == 1, "several indices into a 0-dim tensor")
    table = at_least_1d(x)
    valid(table.shape[dim] or not index.numel, "an index into an empty dim")
    access = slice_access(table, dim, valid_vector(index))
    out = p.output(access.shape if x.shape else (), x.dtype, any_layout=True)
    gather_scatter.gather(p, access, at_least_1d(out), table)
    return out


@op("gather", "gather.out", opinfos=["gather", "take_along_dim"])
def gather(p: PlanBuilder, x: TensorSpec, dim: int, index: TensorSpec, sparse_grad: bool = False) -> TensorSpec:
    dim = x.wrap_dim(dim)
    valid_elements(at_least_1d(x), dim, at_least_1d(index))
    out = p.output(index.shape, x.dtype, any_layout=True)
    gather_scatter.gather(p, element_access(dim, at_least_1d(index)), at_least_1d(out), at_least_1d(x))
    return out


@op("take", "take.out")
def take(p: PlanBuilder, x: TensorSpec, index: TensorSpec) -> TensorSpec:
    valid(index.dtype is torch.int64, "the index is not int64")
    table = x.view((x.numel,)) or elementwise.contiguous(p, x).as_strided((x.numel,), (1,))
    out = p.output(index.shape, x.dtype, any_layout=True)
    gather_scatter.gather(p, slice_access(table, 0, index, wraps=True), out, table)
    return out
