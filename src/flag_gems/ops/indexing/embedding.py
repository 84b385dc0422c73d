"""`embedding`, a gather of rows, and its gradient, a deterministic sum by index (see `segment_reduce`)."""

from __future__ import annotations

from flag_gems.engines import elementwise
from flag_gems.ops.indexing import gather_scatter
from flag_gems.ops.indexing.addressing import slice_access
from flag_gems.ops.indexing.segment_reduce import segment_reduce
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES
from flag_gems.runtime.planning.operands import TensorSpec

_OPINFOS = ["nn.functional.embedding"]


@op("embedding", opinfos=_OPINFOS, needs=["embedding_dense_backward"])
def embedding(
    p: PlanBuilder,
    weight: TensorSpec,
    indices: TensorSpec,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> TensorSpec:
    valid(weight.ndim == 2 and indices.dtype in INDICES, "weight must be 2-d, and indices int32 or int64")
    access = slice_access(weight, 0, indices)
    out = p.output(access.shape, weight.dtype)
    gather_scatter.gather(p, access, out, weight)
    return out


def sum_into_rows(
    p: PlanBuilder, out: TensorSpec, grad: TensorSpec, indices: TensorSpec, padding: int, mean: bool
) -> None:
    """`out[r]` = the sum or mean of `grad[i]` where `indices[i] == r`, and 0 if there is no such i."""
    if grad.numel:
        access = slice_access(out, 0, indices)
        segment_reduce(p, access, out, grad, "mean" if mean else "sum", padding=padding)
    else:
        elementwise.fill(p, out, 0)


@op("embedding_dense_backward", dtypes=FLOATS, opinfos=_OPINFOS)
def embedding_backward(
    p: PlanBuilder, grad: TensorSpec, indices: TensorSpec, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> TensorSpec:
    valid(
        grad.shape and indices.dtype in INDICES and num_weights >= 0,
        "a 0-dim gradient, or indices that are not int32 or int64",
    )
    shape = (*indices.shape, grad.shape[-1])
    valid(grad.numel == indices.numel * shape[-1], "the gradient does not match the indices")
    if grad.shape != shape:
        grad = elementwise.contiguous(p, grad).view(shape) or grad
    out = p.output((num_weights, shape[-1]), grad.dtype)
    sum_into_rows(p, out, grad, indices, padding_idx, scale_grad_by_freq)
    return out
