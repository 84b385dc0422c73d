"""Batch norm with one program for each channel, for many channels of small images. One launch each way.

A program loops over its channel twice: once for the sums, and once, from cache, to write the result. The formulas are
those of split_forward.py and split_backward.py, which would need three launches and partial sums for every pixel.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.indexing import unravel
from flag_gems.engines.layout import index_type
from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_wide
from flag_gems.ops.normalization.split_forward import Running, update_running
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, TensorSpec
from flag_gems.runtime.planning.symbolic import gcd

_SHORTEST_IMAGE = 64  # bytes of one channel. Below that, most of each sector belongs to other programs.
_ONE_TILE = 4096  # elements
_LARGE_IMAGE = 1024  # pixels


class _Channel(NamedTuple):
    """Sizes and a stride, counted in vectors of LANES elements."""

    length: int
    pixels: int
    image_stride: int


@triton.jit
def _vectors(channel, start, VECTORS: tl.constexpr, LANES: tl.constexpr, INDEX: tl.constexpr):
    """The offsets, [VECTORS, LANES], of this program's vectors from `start` on, and which of them exist."""
    index = start + tl.arange(0, VECTORS)[:, None]
    image, pixel = unravel(index, (1, channel.pixels))
    vector = image.to(INDEX) * channel.image_stride + tl.program_id(0).to(INDEX) * channel.pixels + pixel
    return vector * LANES + tl.arange(0, LANES)[None, :], index < channel.length


@triton.jit
def _of_channel(values):
    return load_wide(values + tl.program_id(0), True)


@triton.jit(do_not_specialize=["mean", "rstd", "running", "weight", "bias", "channel"])
def gems_batch_norm_channels(
    y, mean, rstd, running, x, weight, bias, channel, eps,
    VECTORS: tl.constexpr, LANES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Sums are taken about the first tile's mean, so little cancels."""
    at, inside = _vectors(channel, 0, VECTORS, LANES, INDEX)
    first = load_wide(x + at, inside)
    # Relative to the first element, so that the pivot of constant data is exactly that constant.
    pivot = load_wide(x + tl.program_id(0).to(INDEX) * channel.pixels * LANES, True)
    count = (tl.minimum(channel.length, VECTORS) * LANES).to(first.dtype)
    pivot += tl.sum(tl.where(inside, first - pivot, 0.0)) / count
    deviation = tl.where(inside, first - pivot, 0.0)
    sums, squares = tl.sum(deviation, 1), tl.sum(deviation * deviation, 1)
    for start in range(VECTORS, channel.length, VECTORS):
        at, inside = _vectors(channel, start, VECTORS, LANES, INDEX)
        deviation = tl.where(inside, load_wide(x + at, inside) - pivot, 0.0)
        sums += tl.sum(deviation, 1)
        squares += tl.sum(deviation * deviation, 1)
    n, total = (channel.length * LANES).to(first.dtype), tl.sum(sums)
    shift = maths.divide(total, n)
    average, m2 = pivot + shift, maths.maximum(tl.sum(squares) - total * shift, tl.zeros_like(total))
    scale = inverse_deviation(maths.divide(m2, n), eps)
    tl.store(mean + tl.program_id(0), average)
    tl.store(rstd + tl.program_id(0), scale)
    if running is not None:
        update_running(running, tl.program_id(0), True, average, maths.divide(m2, n - 1))
    if weight is not None:
        scale *= _of_channel(weight)
    offset = tl.zeros_like(scale) if bias is None else _of_channel(bias)
    for tile in range(tl.cdiv(channel.length, VECTORS) - 1, -1, -1):  # the last tile is the likeliest to be cached
        at, inside = _vectors(channel, tile * VECTORS, VECTORS, LANES, INDEX)
        tl.store(y + at, (load_wide(x + at, inside) - average) * scale + offset, inside)


@triton.jit(do_not_specialize=["dweight", "dbias", "mean", "rstd", "weight", "channel"])
def gems_batch_norm_channels_backward(
    dx, dweight, dbias, dy, x, mean, rstd, weight, channel,
    VECTORS: tl.constexpr, LANES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    average, scale = _of_channel(mean), _of_channel(rstd)
    sums = tl.zeros((VECTORS,), scale.dtype)
    projections = sums
    for start in range(0, channel.length, VECTORS):
        at, inside = _vectors(channel, start, VECTORS, LANES, INDEX)
        g = load_wide(dy + at, inside)
        projections += tl.sum(g * (load_wide(x + at, inside) - average), 1)
        sums += tl.sum(g, 1)
    sum_dy, sum_dy_xhat = tl.sum(sums), tl.sum(projections) * scale
    if dweight is not None:
        tl.store(dweight + tl.program_id(0), sum_dy_xhat)
    if dbias is not None:
        tl.store(dbias + tl.program_id(0), sum_dy)
    if dx is not None:
        gain = scale if weight is None else scale * _of_channel(weight)
        share = maths.divide(gain, (channel.length * LANES).to(scale.dtype))
        for tile in range(tl.cdiv(channel.length, VECTORS) - 1, -1, -1):
            at, inside = _vectors(channel, tile * VECTORS, VECTORS, LANES, INDEX)
            correction = (load_wide(x + at, inside) - average) * (sum_dy_xhat * scale * share) + sum_dy * share
            tl.store(dx + at, load_wide(dy + at, inside) * gain - correction, inside)


def suits(p: PlanBuilder, dense: TensorSpec) -> bool:
    """`dense` is [images, channels, pixels] in memory."""
    channels, size = dense.shape[1], dense.numel // dense.shape[1]
    if channels == 1 or dense.strides[1] * dense.itemsize < _SHORTEST_IMAGE:
        return False
    if size > _ONE_TILE and dense.strides[1] >= _LARGE_IMAGE and dense.strides[1] * dense.itemsize % 8:
        return False  # `single_pass` has vector loads for these
    return size <= _ONE_TILE or (3 * channels >= 2 * p.hardware.sm_count and size * dense.itemsize <= 131072)


def _tiling(p: PlanBuilder, name: str, dense: TensorSpec) -> dict[str, Any]:
    """The arguments that both kernels share."""
    channels, pixels = dense.shape[1], dense.strides[1]
    size, lanes = dense.numel // channels, gcd(pixels, 16 // dense.itemsize)
    is_roomy = size > 4 * _ONE_TILE or (size > _ONE_TILE and channels < 3 * p.hardware.sm_count)
    threads = 256 if not is_roomy else 1024 if lanes > 1 else 512
    default = {"per_thread": 16 if lanes > 2 else 8, "num_warps": threads // p.hardware.warp_size}
    config = p.config(name, default, size=size, channels=channels, lanes=lanes, dtype=dense.dtype)
    vectors = config["per_thread"] * config["num_warps"] * p.hardware.warp_size // lanes
    channel = _Channel(size // lanes, pixels // lanes, channels * pixels // lanes)
    return dict(channel=channel, VECTORS=vectors, LANES=lanes, INDEX=index_type(dense), num_warps=config["num_warps"])


def normalize(
    p: PlanBuilder,
    results: tuple[TensorSpec, TensorSpec, TensorSpec],
    x: TensorSpec,
    affine: tuple[Parameter, Parameter],
    eps: Number,
    running: Running | None,
) -> None:
    """Fill y, which is laid out as `x` is, the mean and rstd."""
    (y, mean, rstd), (weight, bias) = results, affine
    p.launch(
        gems_batch_norm_channels, y.shape[1], y=y, mean=mean, rstd=rstd, running=running, x=x, weight=weight, bias=bias,
        eps=eps, **_tiling(p, "batch_norm_channels", y),
    )  # fmt: skip


def differentiate(
    p: PlanBuilder,
    gradients: tuple[Parameter, Parameter, Parameter],
    dy: TensorSpec,
    x: TensorSpec,
    saved: tuple[TensorSpec, TensorSpec],
    weight: Parameter,
) -> None:
    """Fill those of dx, dweight and dbias that are given. The large operands are dense, and laid out alike."""
    (dx, dweight, dbias), (mean, rstd) = gradients, saved
    p.launch(
        gems_batch_norm_channels_backward, x.shape[1], dx=dx, dweight=dweight, dbias=dbias, dy=dy, x=x, mean=mean,
        rstd=rstd, weight=weight, **_tiling(p, "batch_norm_channels_backward", x),
    )  # fmt: skip
