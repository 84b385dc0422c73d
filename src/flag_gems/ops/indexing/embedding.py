"""`embedding`, a gather of rows, and its gradient, a deterministic sum by index (see `segment_reduce`)."""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing import gather_scatter
from flag_gems.ops.indexing.addressing import locate, lower, slice_access
from flag_gems.ops.indexing.reductions import average
from flag_gems.ops.indexing.segment_reduce import segment_reduce
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_OPINFOS = ["nn.functional.embedding"]
_FEW = 1024  # indices, up to which comparing each with all the others costs less than sorting them
_COST_OF_SORTING = 5000  # in tiles that `gems_embedding_backward_few` loads for a frequent index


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


@triton.jit
def _load_rows(grad, columns, source, is_wanted, col, COMPUTE: tl.constexpr):
    pointers = grad + source[:, None] * columns.plain_unit + col[None, :] * columns.plain_step
    return tl.load(pointers, is_wanted[:, None] & (col < columns.total)[None, :], 0).to(COMPUTE)


@triton.jit
def _store_sum(target, columns, tile, count, col, MEAN: tl.constexpr):
    tl.store(target + col, average(tl.sum(tile, 0), count) if MEAN else tl.sum(tile, 0), col < columns.total)


@triton.jit
def gems_embedding_backward_few(
    out, grad, rows, columns, padding,
    MEAN: tl.constexpr, COMPUTE: tl.constexpr, MOST: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program takes one index, and COLS columns. Of up to 8 equal indices, the first one's program adds up the rows.

    The programs of a more frequent index divide the columns among them, and each goes through all the rows.
    """
    position, first = tl.arange(0, MOST).to(INDEX), tl.program_id(1).to(INDEX) * COLS
    key, source, inside = locate(rows, position)
    own = tl.max(tl.where(inside & (key != padding) & (position == tl.program_id(0)), key, -1))
    is_equal = (inside & (key == own)).to(tl.int32)
    counts = tl.sum(tl.where(position < tl.program_id(0), is_equal * 0x10001, is_equal))
    count, earlier, target = counts & 0xFFFF, counts >> 16, out + own * columns.table_unit
    if count > 8:
        for start in range(32 * earlier, tl.minimum(columns.total - first, COLS), 32 * count):
            part, totals = first + start + tl.arange(0, 32), tl.zeros((128, 32), COMPUTE)
            for row in range(0, rows.total, 128):
                its_key, its_source, exists = locate(rows, row + tl.arange(0, 128).to(INDEX))
                totals += _load_rows(grad, columns, its_source, exists & (its_key == own), part, COMPUTE)
            _store_sum(target, columns, totals, count, part, MEAN)
    elif (count > 0) & (earlier == 0):
        rank, wanted, col = is_equal * tl.cumsum(is_equal, 0), 1 + tl.arange(0, 8), first + tl.arange(0, COLS)
        chosen = tl.sum(tl.where(rank[None, :] == wanted[:, None], source[None, :], 0), 1)
        _store_sum(target, columns, _load_rows(grad, columns, chosen, wanted <= count, col, COMPUTE), count, col, MEAN)


def _is_cheaper_to_sort(count: int, height: int, width: int, cols: int) -> bool:
    """Without a sort, each block of columns compares the indices anew, and each frequent index scans all the rows."""
    if count > _FEW:
        return True
    frequent = min(max(count - 5 * height, 0) // 8, height)  # about so many of uniform indices occur over 8 times
    return 2 * count * cdiv(width, cols) + frequent * cdiv(count, 128) * cdiv(width, 32) > _COST_OF_SORTING


def sum_into_rows(
    p: PlanBuilder, out: TensorSpec, grad: TensorSpec, indices: TensorSpec, padding: int, mean: bool
) -> None:
    """`out[r]` = the sum or mean of `grad[i]` where `indices[i] == r`, and 0 if there is no such i."""
    if not grad.numel:
        return elementwise.fill(p, out, 0)
    access = slice_access(out, 0, indices)
    height, width = out.shape
    cols = 512 if width > 256 else 128
    if _is_cheaper_to_sort(indices.numel, height, width, cols):
        return segment_reduce(p, access, out, grad, "mean" if mean else "sum", padding=padding)
    lowered = lower(access, out, grad, "all", "access")
    elementwise.fill(p, out, 0)
    p.launch(
        gems_embedding_backward_few, (indices.numel, cdiv(width, cols)), out=out, grad=grad,
        rows=Opaque(lowered.rows), columns=lowered.columns, padding=Opaque(padding), MEAN=mean,
        COMPUTE=compute_type(out.dtype), MOST=256 if indices.numel <= 256 else _FEW, COLS=cols,
        INDEX=lowered.offset_type,
    )  # fmt: skip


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
