"""The gradients of `embedding_bag`.

    d weight[r]             = sum(grad[bag[i]] * scale[i] for i where indices[i] == r)
    d per_sample_weights[i] = dot(grad[bag[i]], weight[indices[i]])

The first is a gather and a `segment_reduce`. In the second, a program computes the dot products of a block of indices.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing import gather_scatter
from flag_gems.ops.indexing.addressing import element_access, slice_access
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.indexing.embedding import sum_into_rows
from flag_gems.ops.indexing.scatter_strategy import combine
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_SUM, _MEAN, _MAX = range(3)
_WITHOUT_BFLOAT16 = (torch.float16, torch.float32, torch.float64)

NO_BAGS = "offset2bag does not have an entry for each index"


def _valid_bags(grad: TensorSpec, indices: TensorSpec, bags: TensorSpec) -> None:
    valid(
        grad.ndim == 2 and indices.ndim == 1 and indices.dtype in INDICES,
        "grad must be 2-d, and indices a 1-d integer tensor",
    )
    supported(bags.shape == indices.shape and bags.dtype in INDICES, NO_BAGS)


@triton.jit
def _divide_by_bag_size(grad, size):
    return maths.divide(grad, tl.maximum(size, 1).to(grad.dtype))


@triton.jit
def _scale(grad, weight):
    return grad * weight


@triton.jit
def _drop_empty(grad, max_index, size, padding):
    counts = (size > 0) & (max_index >= 0) & (max_index != padding)
    return tl.where(counts, grad, 0), tl.where(counts, max_index, 0)


@op("_embedding_bag_dense_backward", name="embedding_bag_backward", dtypes=FLOATS, opinfos=[])
def embedding_bag_dense_backward(
    p: PlanBuilder,
    grad: TensorSpec,
    indices: TensorSpec,
    bags: TensorSpec,
    bag_sizes: TensorSpec,
    max_indices: TensorSpec,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sample_weights: TensorSpec | None,
    padding_idx: int = -1,
) -> TensorSpec:
    _valid_bags(grad, indices, bags)
    valid(num_weights >= 0, "a negative number of weights")
    valid(mode == _SUM or (mode in (_MEAN, _MAX) and sample_weights is None), "per_sample_weights need mode='sum'")
    valid(mode == _SUM or (bag_sizes.ndim == 1 and bag_sizes.numel >= grad.shape[0]), "too few bag sizes")
    out, wide = p.output((num_weights, grad.shape[1]), grad.dtype), compute_type(grad.dtype)
    sizes = bag_sizes.as_strided((grad.shape[0], 1), (*bag_sizes.strides[:1], 0))
    casts = [(None, wide), *[(None, None)] * 3]
    if mode == _MAX:
        decline_if_deterministic(p)
        valid(grad.dtype in _WITHOUT_BFLOAT16 or not p.stock.has_gpu_limits, "dtype bfloat16")
        valid(
            max_indices.shape == grad.shape and max_indices.dtype in INDICES,
            "maximum_indices must be integers of grad's shape",
        )
        kept = p.empty(grad.shape, grad.dtype), p.empty(grad.shape, max_indices.dtype)
        inputs = grad, max_indices, sizes, padding_idx
        elementwise.map_elements(p, _drop_empty, kept, inputs, label="embedding_bag_max", casts=casts)
        elementwise.fill(p, out, 0)
        combine(p, element_access(0, kept[1]), out, kept[0], "sum")
        return out
    valid(bags.dtype is bag_sizes.dtype is indices.dtype, "offset2bag and bag_size must have the dtype of indices")
    if mode == _MEAN:
        shares = p.empty(grad.shape, grad.dtype)
        elementwise.map_elements(
            p, _divide_by_bag_size, (shares,), (grad, sizes), label="embedding_bag_mean", casts=casts[:2]
        )
        grad = shares
    rows = p.empty((indices.numel, grad.shape[1]), grad.dtype)
    gather_scatter.gather(p, slice_access(grad, 0, bags), rows, grad)
    if sample_weights is not None:
        valid(
            sample_weights.shape == indices.shape and sample_weights.dtype is grad.dtype,
            "per_sample_weights do not match",
        )
        weighed = rows, sample_weights.unsqueeze(1)
        elementwise.map_elements(p, _scale, (rows,), weighed, label="embedding_bag_sum", casts=casts[:1] * 2)
    sum_into_rows(p, out, rows, indices, padding_idx, scale_grad_by_freq)
    return out


class _IndexedMatrix(NamedTuple):
    data: TensorSpec
    row_stride: int
    col_stride: int
    height: Opaque
    indices: TensorSpec
    index_stride: int


@triton.jit
def _rows_of(matrix, row, live):
    """Pointers to the rows `matrix.indices[row]`, those indices, and whether they are in bounds."""
    number = tl.load(matrix.indices + row * matrix.index_stride, live, 0).to(tl.int64)
    return matrix.data + number[:, None] * matrix.row_stride, number, (number >= 0) & (number < matrix.height)


@triton.jit(debug=True, do_not_specialize=["n", "padding"])
def gems_embedding_bag_weights_backward(
    out, grad, weight, n, width, padding, WIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    left, _, has_bag = _rows_of(grad, row, row < n)
    right, index, has_row = _rows_of(weight, row, row < n)
    live = (row < n) & has_bag & has_row & (index != padding)
    total = tl.zeros((ROWS, COLS), WIDE)
    for first in range(0, width, COLS):
        col = first + tl.arange(0, COLS)[None, :].to(tl.int64)
        mask = live[:, None] & (col < width)
        gradient = tl.load(left + col * grad.col_stride, mask, 0).to(WIDE)
        total += gradient * tl.load(right + col * weight.col_stride, mask, 0).to(WIDE)
    tl.store(out + row, tl.sum(total, 1), row < n)
    tl.device_assert((has_bag & has_row) | (row >= n), "index out of bounds")


@op("_embedding_bag_per_sample_weights_backward", name="embedding_bag_backward", dtypes=_WITHOUT_BFLOAT16, opinfos=[])
def embedding_bag_weights_backward(
    p: PlanBuilder,
    grad: TensorSpec,
    weight: TensorSpec,
    indices: TensorSpec,
    offsets: TensorSpec,
    bags: TensorSpec,
    mode: int,
    padding_idx: int = -1,
) -> TensorSpec:
    _valid_bags(grad, indices, bags)
    valid(not p.stock.needs_unit_strides or (indices.is_contiguous() and bags.is_contiguous()), "strided indices")
    valid(bags.dtype is indices.dtype, "offset2bag must have the dtype of indices")
    valid(mode == _SUM, "per_sample_weights need mode='sum'")
    valid(weight.shape[1:] == grad.shape[1:] and weight.dtype is grad.dtype, "the weight does not match the gradient")
    out, width = p.output(indices.shape, grad.dtype), grad.shape[1]
    by_bag, by_index = (
        _IndexedMatrix(x, x.strides[0], x.strides[1], Opaque(x.shape[0]), at, at.strides[0])
        for x, at in ((grad, bags), (weight, indices))
    )
    rows, cols = (32, 64) if width <= 192 else (8, 256)
    p.launch(
        gems_embedding_bag_weights_backward,
        cdiv(out.numel, rows),
        out=out,
        grad=by_bag,
        weight=by_index,
        n=out.numel,
        width=width,
        padding=padding_idx,
        WIDE=compute_type(grad.dtype),
        ROWS=rows,
        COLS=cols,
    )
    return out
