"""`pixel_shuffle` and its inverse: fine[c, h * r + i, w * r + j] = coarse[(c * r + i) * r + j, h, w].

The rearrangement of sub-pixel convolution (Shi et al., 2016). A row of `fine` is made of short runs, whose elements lie
in different planes of `coarse`: r of them, or r * channels if it is a channels-last image. A program moves a tile of
runs x their elements, so that it reads and writes long stretches of both. Other layouts are a strided copy.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv, coalesce, index_type, next_power_of_2, suggested_strides
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Shape, TensorSpec

_TILE = 2048
_LONGEST_RUN = 128
_MOST_CHANNELS = 7  # of a run. With more, the copy is a tiled transpose
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def gems_pixel_shuffle(
    fine, coarse, shape, fine_strides, coarse_strides, j_stride, c_stride, runs, CHANNELS: tl.constexpr,
    RUN: tl.constexpr, INVERSE: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A run is [j, CHANNELS], with two strides in `coarse`. `shape` leaves it out, and `fine_strides` count in runs."""
    run, k = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH).to(INDEX)[None, :]
    fine += offsets(run, shape, fine_strides)[:, None] * RUN + k
    coarse += offsets(run, shape, coarse_strides)[:, None] + (k // CHANNELS * j_stride + k % CHANNELS * c_stride)
    inside = run[:, None] < runs
    if RUN < WIDTH:
        inside = inside & (k < RUN)
    if INVERSE:
        tl.store(coarse, tl.load(fine, inside), inside)
    else:
        tl.store(fine, tl.load(coarse, inside), inside)


def _as_words(x: TensorSpec) -> TensorSpec | None:
    """With the last dim as one wider element, if it is contiguous and aligned."""
    *strides, step = x.strides
    count = x.shape[-1]
    if step != 1 or not x.aligned or count * x.itemsize not in (2, 4, 8) or any(each % count for each in strides):
        return None
    word = _WORDS[count * x.itemsize]
    return TensorSpec(
        x.operand_index, x.shape[:-1], tuple(each // count for each in strides), word, True, x.on_host, x.byte_offset
    )


def _rearrange(p: PlanBuilder, fine: TensorSpec, coarse: TensorSpec, r: int, inverse: bool) -> None:
    shape = (*fine.shape[:-2], coarse.shape[-2], r, coarse.shape[-1], r)  # [..., c, h, i, w, j]
    *outer, row, column = fine.strides
    fine = fine.as_strided(shape, (*outer, r * row, row, r * column, column))
    *outer, plane, row, column = coarse.strides
    coarse = coarse.as_strided(shape, (*outer, r * r * plane, row, r * plane, column, plane))
    c = len(shape) - 5
    channels = shape[c] if fine.strides[c] == 1 and shape[c] <= _MOST_CHANNELS else 1
    run, dims = r * channels, [dim for dim in range(len(shape) - 1) if dim != c or channels == 1]
    has_runs = fine.strides[-1] == channels and column == 1 and 1 < run <= _LONGEST_RUN and fine.numel
    if not has_runs or any(fine.strides[dim] % run for dim in dims):
        pair = (coarse, fine) if inverse else (fine, coarse)
        out, source = map(_as_words, pair)
        return elementwise.copy(p, *((out, source) if out and source else pair))
    walks = [[fine.strides[dim] // run for dim in dims], [coarse.strides[dim] for dim in dims]]
    sizes, (fine_strides, coarse_strides) = coalesce([shape[dim] for dim in dims], walks, reorder=False)
    width, runs = next_power_of_2(run), fine.numel // run
    p.launch(
        gems_pixel_shuffle,
        cdiv(runs, _TILE // width),
        fine=elementwise.as_bits(fine),
        coarse=elementwise.as_bits(coarse),
        shape=(0, *sizes[1:]),
        fine_strides=fine_strides,
        coarse_strides=coarse_strides,
        j_stride=plane,
        c_stride=coarse.strides[c],
        runs=runs,
        CHANNELS=channels,
        RUN=run,
        INVERSE=inverse,
        INDEX=index_type(fine, coarse),
        BLOCK=_TILE // width,
        WIDTH=width,
    )


def _result(p: PlanBuilder, x: TensorSpec, sizes: Shape) -> TensorSpec:
    shape = (*x.shape[:-3], *sizes)
    return p.output(shape, x.dtype, suggested_strides(shape, x) if p.stock.keeps_channels_last else None)


@op("pixel_shuffle", opinfos=["nn.functional.pixel_shuffle"])
def pixel_shuffle(p: PlanBuilder, x: TensorSpec, r: int) -> TensorSpec:
    valid(x.ndim >= 3 and 0 < r < 2**31, "fewer than three dims, or the factor is out of range")
    channels, height, width = x.shape[-3:]
    valid(channels % (r * r) == 0, "the factor's square does not divide the channels")
    out = _result(p, x, (channels // (r * r), height * r, width * r))
    _rearrange(p, out, x, r, inverse=False)
    return out


@op("pixel_unshuffle", opinfos=["nn.functional.pixel_unshuffle"], declines="empty tensors")
def pixel_unshuffle(p: PlanBuilder, x: TensorSpec, r: int) -> TensorSpec:
    valid(x.ndim >= 3 and 0 < r < 2**31, "fewer than three dims, or the factor is out of range")
    channels, height, width = x.shape[-3:]
    valid(height % r == 0 and width % r == 0, "the factor does not divide the height and width")
    supported(x.numel, "an empty tensor")  # stock's CPU kernel returns it in its old shape
    out = _result(p, x, (channels * r * r, height // r, width // r))
    _rearrange(p, x, out, r, inverse=True)
    return out
