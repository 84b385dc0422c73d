"""Implicit GEMM convolution: out[pixel, output] = sum over (tap, channel) of source[pixel at tap, channel] * filter.

The im2col matrix has a row for each output pixel, and a column for each filter tap and channel, channels innermost.
It is never stored, as in cuDNN (Chetlur et al., 2014). One program of `gems_conv` computes a tile of pixels x output
channels. One of `gems_conv_filter_grad` computes a tile of output channels x columns, with split-K over the pixels.

Images are [batch, groups * channels, *space], and filters [groups, outputs, channels, *taps], in two or three dims.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.ops.matmul.epilogue import finish, store
from flag_gems.ops.matmul.tiled import accumulate
from flag_gems.runtime.planning.operands import Opaque
from flag_gems.runtime.planning.variants import Constant


class Axis(NamedTuple):
    """Along one spatial dim, tap `t` of output `i` reads the source at `origin + i * stride + t * dilation`."""

    outputs: int
    taps: int
    origin: int
    stride: int
    dilation: int
    size: int  # of the source


class ConvDims(NamedTuple):
    pixels: int | Opaque  # the GEMM's M
    plane: int  # pixels in one image, if `planar`
    groups: Opaque
    outputs: int  # channels of one group's result: the GEMM's N
    channels: int  # of one group's source
    depth: int  # taps * channels: the GEMM's K
    planar: Constant  # whether the pixels of each channel of `out` are contiguous


class FilterGradDims(NamedTuple):
    pixels: Opaque  # the GEMM's K
    outputs: int  # its M
    channels: int
    depth: int  # taps * channels: its N
    splits: Opaque
    steps: Opaque  # of BLOCK_K pixels, in each split


@triton.jit
def _split_pixels(pixels, axes):
    """The image, and the position along each axis."""
    position = ()
    for dim in tl.static_range(len(axes) - 1, -1, -1):
        position, pixels = (pixels % axes[dim].outputs,) + position, pixels // axes[dim].outputs
    return pixels, position


@triton.jit
def _split_k_index(ks, channels, axes):
    """The tap along each axis, and the channel."""
    rest, tap = ks // channels, ()
    for dim in tl.static_range(len(axes) - 1, 0, -1):
        tap, rest = (rest % axes[dim].taps,) + tap, rest // axes[dim].taps
    return (rest,) + tap, ks % channels


@triton.jit
def _spatial_offsets(position, strides):
    """By the last of `strides`."""
    total = 0
    for dim in tl.static_range(len(position)):
        total = total + position[dim] * strides[len(strides) - len(position) + dim]
    return total


@triton.jit
def _gather(source, strides, axes, image, position, tap, channel, wanted):
    """A tile of the im2col matrix. Rows are given by `image` and `position`, and columns by `tap` and `channel`."""
    pixels, taps = image * strides[0], channel * strides[1]
    for dim in tl.static_range(len(axes)):
        first, shift = axes[dim].origin + position[dim] * axes[dim].stride, tap[dim] * axes[dim].dilation
        pixels, taps = pixels + first * strides[2 + dim], taps + shift * strides[2 + dim]
        reached = first[:, None] + shift[None, :]
        wanted = wanted & (reached >= 0) & (reached < axes[dim].size)
    return tl.load(source + (pixels[:, None] + taps[None, :]), wanted, 0.0)


@triton.jit
def gems_conv(
    out, source, filters, out_strides, source_strides, filter_strides, epilogue, axes, dims,
    ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles_n = tl.cdiv(dims.outputs, BLOCK_N)
    tile = tl.program_id(0).to(INDEX)
    group = tile // tiles_n % dims.groups
    rows = tile // tiles_n // dims.groups * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    image, position = _split_pixels(rows, axes)
    source += group * dims.channels * source_strides[1]
    filters += group * filter_strides[0] + columns[None, :] * filter_strides[1]
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for step in range(tl.cdiv(dims.depth, BLOCK_K)):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K).to(INDEX)
        tap, channel = _split_k_index(ks, dims.channels, axes)
        wanted = (rows[:, None] < dims.pixels) & (ks[None, :] < dims.depth)
        left = _gather(source, source_strides, axes, image, position, tap, channel, wanted)
        taps = _spatial_offsets(tap, filter_strides) + channel * filter_strides[2]
        right = tl.load(filters + taps[:, None], (ks[:, None] < dims.depth) & (columns[None, :] < dims.outputs), 0.0)
        acc = accumulate(acc, left, right, PRECISION)
    result = finish(acc, epilogue, group, rows, columns, dims.pixels, dims.outputs).to(out.dtype.element_ty)
    maps = (group * dims.outputs + columns) * out_strides[1]
    if dims.planar:  # stored transposed, so that the writes coalesce even where they cannot be vectorised
        places = rows // dims.plane * out_strides[0] + rows % dims.plane
        tl.store(
            out + maps[:, None] + places[None, :],
            result.T,
            (columns[:, None] < dims.outputs) & (rows[None, :] < dims.pixels),
        )
    else:
        places = image * out_strides[0] + _spatial_offsets(position, out_strides)
        tl.store(
            out + places[:, None] + maps[None, :],
            result,
            (rows[:, None] < dims.pixels) & (columns[None, :] < dims.outputs),
        )


@triton.jit
def gems_conv_filter_grad(
    out, grad, source, out_strides, grad_strides, source_strides, axes, dims,
    ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`out` is [groups * splits, outputs, depth]."""
    tiles_m, tiles_n = tl.cdiv(dims.outputs, BLOCK_M), tl.cdiv(dims.depth, BLOCK_N)
    tile = tl.program_id(0).to(INDEX)
    matrix = tile // (tiles_m * tiles_n)
    group = matrix // dims.splits
    rows = tile // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    ks = tile % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    tap, channel = _split_k_index(ks, dims.channels, axes)
    source += group * dims.channels * source_strides[1]
    grad += (group * dims.outputs + rows[None, :]) * grad_strides[1]
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for step in range(dims.steps):
        block = (matrix % dims.splits * dims.steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        image, position = _split_pixels(block, axes)
        places = image * grad_strides[0] + _spatial_offsets(position, grad_strides)
        left = tl.load(grad + places[:, None], (block[:, None] < dims.pixels) & (rows[None, :] < dims.outputs), 0.0)
        wanted = (block[:, None] < dims.pixels) & (ks[None, :] < dims.depth)
        right = _gather(source, source_strides, axes, image, position, tap, channel, wanted)
        acc = accumulate(acc, left.T, right, PRECISION)
    store(out, out_strides, acc, matrix, rows, ks, dims.outputs, dims.depth)
