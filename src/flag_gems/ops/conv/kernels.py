"""Implicit GEMM convolution: out[pixel, output] = sum over (tap, channel) of source[pixel at tap, channel] * filter.

The im2col matrix has a row for each output pixel, and a column for each filter tap and channel, channels innermost.
It is never stored, as in cuDNN (Chetlur et al., 2014). One program of `gems_conv` computes a tile of pixels x output
channels. One of `gems_conv_filter_grad` computes a tile of output channels x columns, with split-K over the pixels.

Images are [batch, groups * channels, height, width], and filters [groups, outputs, channels, height, width].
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
    """Along height or width, tap `t` of output `i` reads the source at `origin + i * stride + t * dilation`."""

    outputs: int
    taps: int
    origin: int
    stride: int
    dilation: int
    size: int  # of the source


class Axes(NamedTuple):
    down: Axis
    across: Axis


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
def _split_pixels(pixels, down, across):
    line = pixels // across.outputs
    return line // down.outputs, line % down.outputs, pixels % across.outputs


@triton.jit
def _split_k_index(ks, channels, across):
    tap = ks // channels
    return tap // across.taps, tap % across.taps, ks % channels


@triton.jit
def _gather(source, strides, down, across, image, i, j, tap_i, tap_j, channel, wanted):
    """A tile of the im2col matrix. Rows are given by `image`, `i` and `j`, and columns by the taps and `channel`."""
    y, x = down.origin + i * down.stride, across.origin + j * across.stride
    dy, dx = tap_i * down.dilation, tap_j * across.dilation
    pixels = image * strides[0] + y * strides[2] + x * strides[3]
    taps = dy * strides[2] + dx * strides[3] + channel * strides[1]
    y, x = y[:, None] + dy[None, :], x[:, None] + dx[None, :]
    inside = wanted & (y >= 0) & (y < down.size) & (x >= 0) & (x < across.size)
    return tl.load(source + (pixels[:, None] + taps[None, :]), inside, 0.0)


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
    image, i, j = _split_pixels(rows, axes.down, axes.across)
    source += group * dims.channels * source_strides[1]
    filters += group * filter_strides[0] + columns[None, :] * filter_strides[1]
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for step in range(tl.cdiv(dims.depth, BLOCK_K)):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K).to(INDEX)
        tap_i, tap_j, channel = _split_k_index(ks, dims.channels, axes.across)
        wanted = (rows[:, None] < dims.pixels) & (ks[None, :] < dims.depth)
        left = _gather(source, source_strides, axes.down, axes.across, image, i, j, tap_i, tap_j, channel, wanted)
        taps = tap_i * filter_strides[3] + tap_j * filter_strides[4] + channel * filter_strides[2]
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
        places = image * out_strides[0] + i * out_strides[2] + j * out_strides[3]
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
    tap_i, tap_j, channel = _split_k_index(ks, dims.channels, axes.across)
    source += group * dims.channels * source_strides[1]
    grad += (group * dims.outputs + rows[None, :]) * grad_strides[1]
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for step in range(dims.steps):
        block = (matrix % dims.splits * dims.steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        image, i, j = _split_pixels(block, axes.down, axes.across)
        places = image * grad_strides[0] + i * grad_strides[2] + j * grad_strides[3]
        left = tl.load(grad + places[:, None], (block[:, None] < dims.pixels) & (rows[None, :] < dims.outputs), 0.0)
        wanted = (block[:, None] < dims.pixels) & (ks[None, :] < dims.depth)
        right = _gather(source, source_strides, axes.down, axes.across, image, i, j, tap_i, tap_j, channel, wanted)
        acc = accumulate(acc, left.T, right, PRECISION)
    store(out, out_strides, acc, matrix, rows, ks, dims.outputs, dims.depth)
