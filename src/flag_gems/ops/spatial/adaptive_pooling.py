"""Adaptive max and average pooling, as rules for `stencil_kernels`.

the window of output o is [floor(o * size / length), ceil((o + 1) * size / length))
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial import stencil, stencil_kernels
from flag_gems.ops.spatial.pooling import (
    Ints,
    check_gradient,
    launch_max_backward,
    opinfos_of,
    pooled_dims,
    result_strides,
)
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Int64, Shape, TensorSpec

_MOST_TAPS = 48  # of an average in one pass. Larger windows go down the columns first, which keeps more threads busy.


@triton.jit
def _window_bounds(o, whole, parts):
    """Where part `o` of `whole` starts and ends, rounded outwards."""
    return (o * whole // parts).to(o.dtype), (((o + 1) * whole + parts - 1) // parts).to(o.dtype)


@triton.jit
def adaptive(axis, o, k, REAL: tl.constexpr):
    """With the two sizes swapped, this rule is its own transpose."""
    start, end = _window_bounds(o, axis.arguments[0], axis.arguments[1])
    return start + k, 1.0, start + k < end


@triton.jit
def adaptive_extent(axis, o, REAL: tl.constexpr):
    start, end = _window_bounds(o, axis.arguments[0], axis.arguments[1])
    return (end - start).to(REAL)


@triton.jit
def adaptive_average_backward(axis, i, k, REAL: tl.constexpr):
    o, _, exists = adaptive(axis, i, k, REAL)
    start, end = _window_bounds(o, axis.arguments[1], axis.arguments[0])
    return o, 1 / (end - start).to(REAL), exists


def _adaptive_shape(p: PlanBuilder, x: TensorSpec, lengths: Ints) -> Shape:
    dims = pooled_dims(p, x)
    valid(len(lengths) == dims and min(lengths) >= 0, "an invalid output size")
    return (*x.shape[:-dims], *lengths)


def _adaptive_taps(source: TensorSpec, out: TensorSpec, dims: int) -> list[Taps]:
    taps = []
    for size, length in zip(source.shape[-dims:], out.shape[-dims:]):
        straddles = bool(length and size and size % length and length % size)
        is_narrow = size * (length + 1) < 2**30
        taps.append(Taps(cdiv(size, length or 1) + straddles, (size, length) if is_narrow else (Int64(size), length)))
    return taps


def _average(p: PlanBuilder, y: TensorSpec, x: TensorSpec, dims: int) -> TensorSpec:
    taps = _adaptive_taps(x, y, dims)
    stencil.launch(
        p, "adaptive_avg_pool", stencil_kernels.weighted_sum, adaptive, taps, y, x, divisor=None, EXTENT=adaptive_extent
    )
    return y


@op(
    *overloads("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    "adaptive_avg_pool2d.out",
    "adaptive_avg_pool3d.out",
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=opinfos_of("adaptive_avg_pool"),
)
def adaptive_avg_pool(p: PlanBuilder, x: TensorSpec, lengths: Ints) -> TensorSpec:
    shape = _adaptive_shape(p, x, lengths)
    y = stencil.output(p, shape, x.dtype, result_strides(shape, x, len(lengths)))
    dims = len(lengths)
    *slow, last = (each.most for each in _adaptive_taps(x, y, dims))
    if y.numel and math.prod(slow) >= 4 and last > 1 and math.prod(slow) * last > _MOST_TAPS:
        wide = (*shape[:-1], x.shape[-1])
        columns = _average(p, p.empty(wide, compute_type(x.dtype), result_strides(wide, x, dims)), x, dims)
        with p.without_routing():
            return _average(p, y, columns, dims)
    return _average(p, y, x, dims)


def _adaptive_gradient_dims(p: PlanBuilder, dy: TensorSpec, x: TensorSpec) -> int:
    dims = pooled_dims(p, x)
    valid(dy.ndim == x.ndim and 0 not in dy.shape[1:], "the gradient has the wrong shape")
    check_gradient(dy, x, (*x.shape[:-dims], *dy.shape[-dims:]))
    return dims


@op(
    *overloads("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    "adaptive_avg_pool3d_backward.grad_input",
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=opinfos_of("adaptive_avg_pool"),
)
def adaptive_avg_pool_backward(p: PlanBuilder, dy: TensorSpec, x: TensorSpec) -> TensorSpec:
    dims = _adaptive_gradient_dims(p, dy, x)
    dx = stencil.output(p, x.shape, x.dtype, result_strides(x.shape, x, dims))
    decline_if_deterministic(p)
    taps = _adaptive_taps(dy, dx, dims)
    stencil.launch(
        p,
        "adaptive_avg_pool_backward",
        stencil_kernels.weighted_sum,
        adaptive_average_backward,
        taps,
        dx,
        dy,
        divisor=None,
    )
    return dx


@op(
    *overloads("adaptive_max_pool2d", "adaptive_max_pool3d"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=opinfos_of("adaptive_max_pool"),
)
def adaptive_max_pool(p: PlanBuilder, x: TensorSpec, lengths: Ints) -> tuple[TensorSpec, TensorSpec]:
    shape = _adaptive_shape(p, x, lengths)
    strides = result_strides(shape, x, len(lengths))
    y, indices = stencil.output(p, shape, x.dtype, strides), stencil.output(p, shape, torch.int64, strides)
    taps = _adaptive_taps(x, y, len(lengths))
    stencil.launch(
        p, "adaptive_max_pool", stencil_kernels.max_with_indices, adaptive, taps, y, x, indices=indices, FIRST=adaptive
    )
    return y, indices


@op(
    *overloads("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=opinfos_of("adaptive_max_pool"),
)
def adaptive_max_pool_backward(p: PlanBuilder, dy: TensorSpec, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
    dims = _adaptive_gradient_dims(p, dy, x)
    dx = stencil.output(p, x.shape, x.dtype, result_strides(x.shape, x, dims))
    if dims == 2:
        decline_if_deterministic(p)
    supported(dims == 2 or indices.is_contiguous(), STRIDED_RESULT)
    return launch_max_backward(p, "adaptive_max_pool_backward", adaptive, _adaptive_taps(dy, dx, dims), dx, dy, indices)
