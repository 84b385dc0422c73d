"""`repeat`, `narrow_copy`, `_chunk_cat`, and the gradient of `Tensor.unfold`."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.indexing import dot, unravel
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.maths import convert
from flag_gems.ops.movement.cat import join
from flag_gems.ops.movement.shift import embed
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec, contiguous_strides


@op("repeat", opinfos=["repeat", "tile"])
def repeat(p: PlanBuilder, x: TensorSpec, repeats: Shape) -> TensorSpec:
    valid(len(repeats) >= x.ndim and min(repeats, default=0) >= 0, "too few repeats, or a negative one")
    x = x.expand((1,) * (len(repeats) - x.ndim) + x.shape)
    out = p.output([times * size for times, size in zip(repeats, x.shape)], x.dtype)
    shape = [each for pair in zip(repeats, x.shape) for each in pair]
    strides = [each for stride in x.strides for each in (0, stride)]
    elementwise.copy(p, out.as_strided(shape, contiguous_strides(shape)), x.as_strided(shape, strides))
    return out


@op("narrow_copy")
def narrow_copy(p: PlanBuilder, x: TensorSpec, dim: int, start: int, length: int) -> TensorSpec:
    valid(x.shape, "a 0-dim tensor")
    dim = x.wrap_dim(dim)
    start += x.shape[dim] if start < 0 else 0
    valid(0 <= start <= start + length <= x.shape[dim], "the range is outside the tensor")
    part = x.narrow(dim, start, length)
    out = p.output(part.shape, x.dtype)
    elementwise.copy(p, out, part)
    return out


@op("_chunk_cat", "_chunk_cat.out", opinfos=["_chunk_cat"])
def chunk_cat(p: PlanBuilder, tensors: list[TensorSpec], dim: int, chunks: int) -> TensorSpec:
    """Each tensor is padded to a multiple of `chunks` along `dim`, and its chunks are joined with the others'."""
    valid(tensors and chunks > 0, "no tensors, or no chunks")
    if len({each.ndim for each in tensors}) == 1:
        dim = tensors[0].wrap_dim(dim)
    lead = tensors[0].shape[:dim]
    pieces = []
    for x in tensors:
        valid(x.numel and x.dtype is tensors[0].dtype, "an empty tensor, or dtypes differ")
        valid(0 <= dim < x.ndim and x.shape[:dim] == lead, "dim out of range, or leading sizes differ")
        padded = (*lead, cdiv(x.shape[dim], chunks) * chunks, *x.shape[dim + 1 :])
        shape = (*lead, chunks, math.prod(padded[dim:]) // chunks)
        piece = x.view(shape) if padded == x.shape else None
        pieces.append(
            piece or embed(p, p.empty(padded, x.dtype), x, [0] * x.ndim).as_strided(shape, contiguous_strides(shape))
        )
    shape = (*lead, chunks, sum(each.shape[-1] for each in pieces))
    out = p.output(shape, tensors[0].dtype, any_layout=True, casts=True)
    join(p, out, pieces, dim + 1)
    return out


@triton.jit
def gems_unfold_backward(
    out,
    grad,
    shape,
    strides,
    windows,
    n,
    AXIS: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Each element adds up the windows that hold it, the last one first."""
    count, size, step, window_stride, inner_stride = windows
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    coordinates = unravel(index, shape)
    source = grad + dot(coordinates, strides)
    window = tl.minimum(coordinates[AXIS] // step, count - 1)
    total = tl.zeros((BLOCK,), WIDE)
    for _ in range(tl.minimum((size + step - 1) // step, count)):
        within = coordinates[AXIS] - window * step
        holds = (index < n) & (window >= 0) & (within < size)
        total += convert(tl.load(source + window * window_stride + within * inner_stride, holds, 0), WIDE)
        window -= 1
    tl.store(out + index, convert(total, out.dtype.element_ty), index < n)


@op("unfold_backward", opinfos=["unfold"])
def unfold_backward(p: PlanBuilder, grad: TensorSpec, shape: Shape, dim: int, size: int, step: int) -> TensorSpec:
    valid(step > 0 and min(shape, default=0) >= 0, "the step is not positive, or a size is negative")
    out = p.output(shape, grad.dtype)
    dim = out.wrap_dim(dim)
    if not shape:
        shape, grad = (1,), grad.unsqueeze(0)
    count = (shape[dim] - size) // step + 1
    valid(grad.shape == (*shape[:dim], count, *shape[dim + 1 :], size), "the gradient has the wrong shape")
    strides = [0 if each == dim else stride for each, stride in enumerate(grad.strides[:-1])]
    windows = count, size, step, grad.strides[dim], grad.strides[-1]
    wide = torch.int32 if grad.dtype is torch.bool else compute_type(grad.dtype)
    p.launch(
        gems_unfold_backward,
        cdiv(out.numel, 1024),
        out=out,
        grad=grad,
        shape=Opaque(shape),
        strides=Opaque(strides),
        windows=Opaque(windows),
        n=Opaque(out.numel),
        AXIS=dim,
        WIDE=wide,
        BLOCK=1024,
        INDEX=index_type(out, grad),
    )
    return out
