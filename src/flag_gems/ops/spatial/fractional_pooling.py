"""Fractional max pooling (Graham, 2014), and `max_unpool`.

    window start = int((o + u) * a) - int(u * a), where a = (size - kernel) / (length - 1) and u is a random sample

A program pools one block of the output. The gradient and `max_unpool` both scatter into zeroed planes, by the pooling
indices. The gradient of `max_unpool` decomposes into `gather`.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.indexing import unravel
from flag_gems.engines.layout import cdiv, index_type, suggested_strides
from flag_gems.ops.indexing import gather_scatter
from flag_gems.ops.indexing.addressing import IndexedAccess, Lookup
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.indexing.scatter_strategy import combine
from flag_gems.ops.spatial import stencil
from flag_gems.ops.spatial.stencil import STRIDED_RESULT
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, NUMERIC, compute_type
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec, contiguous_strides

_FRACTIONAL_INFOS = [f"nn.functional.fractional_max_pool{dims}d" for dims in (2, 3)]


@triton.jit
def _window_start(o, samples, live, size, kernel, length, ROUND: tl.constexpr, REAL: tl.constexpr):
    """Every step is rounded to ROUND: stock's CPU kernel computes in the input's own dtype."""
    sample = tl.load(samples, live, 0).to(REAL)
    span, steps = maths.round_to((size - kernel).to(REAL), ROUND), maths.round_to((length - 1).to(REAL), ROUND)
    pitch = maths.round_to(maths.divide(span, steps), ROUND)
    place = maths.round_to(maths.round_to(maths.round_to(o.to(REAL), ROUND) + sample, ROUND) * pitch, ROUND)
    start = place.to(o.dtype) - maths.round_to(sample * pitch, ROUND).to(o.dtype)
    # A sample outside [0, 1) must not lead outside the image.
    return tl.where(o == length - 1, size - kernel, tl.minimum(tl.maximum(start, 0), size - kernel))


@triton.jit
def gems_fractional_max_pool(
    out, indices, x, samples, strides, sample_strides, sample_of_axis, shape, sizes, kernel, n,
    ROUND: tl.constexpr, REAL: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`shape` is the result's, [images, channels, depth, height, width]. The first maximum wins, and the last NaN."""
    flat = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    at = unravel(flat, shape)
    x += at[0] * strides[0] + at[1] * strides[1]
    samples += at[0] * sample_strides[0] + at[1] * sample_strides[1]
    corner = tl.zeros_like(flat)
    for dim in tl.static_range(3):
        axis = (sizes[dim], kernel[dim], shape[dim + 2])
        start = _window_start(at[dim + 2], samples + sample_of_axis[dim], flat < n, *axis, ROUND, REAL)
        x += start * strides[dim + 2]
        corner = corner * sizes[dim] + start
    best, pixel = tl.full((BLOCK,), float("-inf"), REAL), corner
    for i in range(kernel[0].to(INDEX)):
        for j in range(kernel[1].to(INDEX)):
            for k in range(kernel[2].to(INDEX)):
                offset = (
                    tl.cast(i, INDEX) * strides[2] + tl.cast(j, INDEX) * strides[3] + tl.cast(k, INDEX) * strides[4]
                )
                value = tl.load(x + offset, flat < n, 0).to(REAL)
                wins = (value > best) | (value != value)
                best = tl.where(wins, value, best)
                pixel = tl.where(wins, corner + (i * sizes[1] + j) * sizes[2] + k, pixel)
    tl.store(out + flat, best, flat < n)
    tl.store(indices + flat, pixel, flat < n)


def _dims(p: PlanBuilder, x: TensorSpec, *geometry: Shape) -> int:
    dims = 3 if "3d" in p.schema.key else 2
    valid(x.ndim in (dims + 1, dims + 2) and 0 not in x.shape[1:], "the input has the wrong shape")
    valid(all(len(each) == dims for each in geometry), "a size has the wrong number of dims")
    return dims


@op(
    *overloads("fractional_max_pool2d", "fractional_max_pool3d"),
    dtypes=FLOATS,
    opinfos=_FRACTIONAL_INFOS,
    declines=STRIDED_RESULT,
)
def fractional_max_pool(
    p: PlanBuilder, x: TensorSpec, kernel: Shape, lengths: Shape, samples: TensorSpec
) -> tuple[TensorSpec, TensorSpec]:
    dims = _dims(p, x, kernel, lengths)
    sizes, batched = x.shape[-dims:], x if x.ndim == dims + 2 else x.unsqueeze(0)
    fits = [
        k > 0 and length > 0 and length + k - 1 + (dims == 3) <= size for size, k, length in zip(sizes, kernel, lengths)
    ]
    valid(all(fits) and batched.shape[1], "the windows do not fit")
    valid(samples.dtype is x.dtype and samples.shape[1:] == (batched.shape[1], dims), "random_samples do not match")
    valid(samples.shape[0] >= batched.shape[0], "too few samples")
    shape = (*x.shape[:-dims], *lengths)
    y, indices = (stencil.output(p, shape, each, contiguous_strides(shape)) for each in (x.dtype, torch.int64))
    flat = (1,) * (3 - dims)
    volume = batched if dims == 3 else batched.unsqueeze(2)
    order = [each * samples.strides[2] for each in ((0, 1, 2) if dims == 3 else (0, 1, 0))]
    real = compute_type(x.dtype)
    p.launch(
        gems_fractional_max_pool,
        cdiv(y.numel, 256),
        out=Opaque(y),
        indices=Opaque(indices),
        x=Opaque(x),
        samples=Opaque(samples),
        strides=Opaque(volume.strides),
        sample_strides=Opaque(samples.strides[:2]),
        sample_of_axis=Opaque(order),
        shape=Opaque((*volume.shape[:2], *flat, *lengths)),
        sizes=Opaque(flat + sizes),
        kernel=Opaque(flat + kernel),
        n=Opaque(y.numel),
        ROUND=real if p.stock.widens_halves else x.dtype,
        REAL=real,
        BLOCK=256,
        INDEX=index_type(x, y, samples),
    )
    return y, indices


def _zeroed_planes(p: PlanBuilder, out: TensorSpec, indices: TensorSpec, dims: int) -> tuple[IndexedAccess, TensorSpec]:
    """Zeroes `out`. Returns it with each plane flattened, and the access from the elements of `indices` into that."""
    lead = out.ndim - dims
    elementwise.fill(p, elementwise.as_bits(out), 0)
    table = out.as_strided((*out.shape[:lead], math.prod(out.shape[lead:])), (*out.strides[:lead], out.strides[-1]))
    return IndexedAccess(indices.shape, [*range(lead), *[None] * dims], [Lookup(indices, lead)]), table


@op(
    *overloads("fractional_max_pool2d_backward", "fractional_max_pool3d_backward"),
    dtypes=FLOATS,
    opinfos=_FRACTIONAL_INFOS,
    declines=STRIDED_RESULT,
)
def fractional_max_pool_backward(
    p: PlanBuilder, dy: TensorSpec, x: TensorSpec, kernel: Shape, lengths: Shape, indices: TensorSpec
) -> TensorSpec:
    dims = _dims(p, x, kernel, lengths)
    valid(dy.shape == indices.shape == (*x.shape[:-dims], *lengths), "grad or indices have the wrong shape")
    valid(dy.dtype is x.dtype and indices.dtype is torch.int64, "the gradient or the indices have the wrong dtype")
    decline_if_deterministic(p)
    dx = stencil.output(p, x.shape, x.dtype, contiguous_strides(x.shape))
    combine(p, *_zeroed_planes(p, dx, indices, dims), dy, "sum")
    return dx


@op(
    *overloads("max_unpool2d", "max_unpool3d"),
    dtypes=NUMERIC,
    opinfos=[f"nn.functional.max_unpool{dims}d" for dims in (1, 2, 3)],
    declines=STRIDED_RESULT,
)
def max_unpool(p: PlanBuilder, x: TensorSpec, indices: TensorSpec, sizes: Shape, *window: Shape) -> TensorSpec:
    """`window`, the 3-d op's stride and padding, is only checked."""
    dims = _dims(p, x, sizes, *window)
    valid(indices.shape == x.shape and indices.dtype is torch.int64, "the indices must be int64, of the input's shape")
    valid(min(sizes) >= 0 and (not window or min(window[0]) > 0), "a negative size, or a stride that is not positive")
    shape = (*x.shape[:-dims], *sizes)
    keeps_format = p.stock.keeps_channels_last and (dims, x.ndim) == (2, 4)
    out = stencil.output(p, shape, x.dtype, suggested_strides(shape, x) if keeps_format else contiguous_strides(shape))
    decline_if_deterministic(p, on_cpu_too=True)
    gather_scatter.scatter(p, *_zeroed_planes(p, out, indices, dims), x)
    return out
