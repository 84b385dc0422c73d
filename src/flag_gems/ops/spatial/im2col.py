"""im2col and col2im (`F.unfold` and `F.fold`), each of which is the other's gradient. Along each axis:

    columns[channel, k, patch] = image[channel, patch * stride - padding + k * dilation]

Both kernels gather, so col2im needs no atomics. A program writes one block of the output. The `out=` forms stay with
stock, whose GPU kernels resize the caller's tensor to a different shape from the one that they return.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.indexing import unravel
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.maths import convert
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

_DTYPES = (*FLOATS, torch.bool)


class _Axis(NamedTuple):
    size: int  # of the image
    kernel: int
    dilation: int
    padding: int
    stride: int
    patches: int


def _axes(sizes: Shape, *window: Shape) -> list[_Axis]:
    valid(all(len(each) == 2 for each in (sizes, *window)), "a window has the wrong number of dims")
    axes = []
    for size, kernel, dilation, padding, stride in zip(sizes, *window):
        valid(min(kernel, dilation, stride) > 0 and min(size, padding) >= 0, "an invalid window")
        patches = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        valid(patches > 0 and size + 2 * padding + stride < 2**30, "the window is larger than the image")
        axes.append(_Axis(size, kernel, dilation, padding, stride, patches))
    return axes


@triton.jit
def gems_im2col(out, x, strides, channels, down, across, n, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """A thread takes one of the `n` rows of patches: [images, channels, kernel rows, patches down, patches across]."""
    flat = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    patches = down.patches.to(INDEX) * across.patches
    line, patch = unravel(flat, (1, patches))
    image, channel, i = unravel(line, (1, channels, down.kernel))
    row, col = unravel(patch, (1, across.patches))
    row, col = row * down.stride - down.padding + i * down.dilation, col * across.stride - across.padding
    source = x + image * strides[0] + channel * strides[1] + row * strides[2]
    target = out + line * across.kernel * patches + patch
    has_row = (flat < n) & (row >= 0) & (row < down.size)
    for _ in range(across.kernel):
        tl.store(target, tl.load(source + col * strides[3], has_row & (col >= 0) & (col < across.size), 0), flat < n)
        target += patches
        col += across.dilation


@triton.jit
def _patch_over(axis, pixel, k):
    """The k-th last patch that covers a pixel, the pixel's position in its kernel, and whether that exists."""
    patch = (pixel + axis.padding) // axis.stride - k
    place, rest = unravel(pixel + axis.padding - patch * axis.stride, (1, axis.dilation))
    return patch, place, (patch >= 0) & (patch < axis.patches) & (rest == 0) & (place < axis.kernel)


@triton.jit
def gems_col2im(
    out, x, strides, channels, down, across, overlaps, n, WIDE: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    """Each pixel adds up its places in the patches, the first patch first, as stock does."""
    flat = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    image, channel, row, col = unravel(flat, (1, channels, down.size, across.size))
    total = tl.zeros((BLOCK,), WIDE)
    for i in range(overlaps[0] - 1, -1, -1):
        patch_row, place_row, has_row = _patch_over(down, row, i)
        line = (channel * down.kernel + place_row) * across.kernel
        source = x + image * strides[0] + line * strides[1] + patch_row * across.patches * strides[2]
        for j in range(overlaps[1] - 1, -1, -1):
            patch, place, has_col = _patch_over(across, col, j)
            value = tl.load(source + place * strides[1] + patch * strides[2], (flat < n) & has_row & has_col, 0)
            total += convert(value, WIDE)
    tl.store(out + flat, convert(total, out.dtype.element_ty), flat < n)


@op("im2col", dtypes=_DTYPES, opinfos=["nn.functional.unfold"], needs=["col2im"])
def im2col(p: PlanBuilder, x: TensorSpec, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> TensorSpec:
    valid(x.ndim in (3, 4) and 0 not in x.shape[-3:], "the input has the wrong shape")
    down, across = _axes(x.shape[-2:], kernel, dilation, padding, stride)
    shape = (*x.shape[:-3], x.shape[-3] * math.prod(kernel), down.patches * across.patches)
    out = p.output(shape, x.dtype)
    n = out.numel // across.kernel
    p.launch(
        gems_im2col,
        cdiv(n, 512),
        out=Opaque(elementwise.as_bits(out)),
        x=Opaque(elementwise.as_bits(x)),
        strides=Opaque((0, *x.strides)[-4:]),
        channels=Opaque(x.shape[-3]),
        down=Opaque(down),
        across=Opaque(across),
        n=Opaque(n),
        BLOCK=512,
        INDEX=index_type(out, x),
    )
    return out


@op("col2im", dtypes=_DTYPES, opinfos=["nn.functional.unfold"], needs=["im2col"])
def col2im(
    p: PlanBuilder, x: TensorSpec, sizes: Shape, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape
) -> TensorSpec:
    valid(x.ndim in (2, 3) and 0 not in x.shape[-2:], "the input has the wrong shape")
    axes = down, across = _axes(sizes, kernel, dilation, padding, stride)
    channels, rest = divmod(x.shape[-2], math.prod(kernel))
    valid(not rest and x.shape[-1] == down.patches * across.patches, "the columns do not match the image")
    shape = (*x.shape[:-2], channels, *sizes)
    out = p.output(shape, x.dtype)
    overlaps = tuple(cdiv((each.kernel - 1) * each.dilation + 1, each.stride) for each in axes)
    wide = torch.int32 if x.dtype is torch.bool else compute_type(x.dtype)
    p.launch(
        gems_col2im,
        cdiv(out.numel, 512),
        out=Opaque(out),
        x=Opaque(x),
        strides=Opaque((0, *x.strides)[-3:]),
        channels=Opaque(channels),
        down=Opaque(down),
        across=Opaque(across),
        overlaps=Opaque(overlaps),
        n=Opaque(out.numel),
        WIDE=wide,
        BLOCK=512,
        INDEX=index_type(out, x),
    )
    return out
