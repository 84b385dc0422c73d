"""Nearest-neighbour upsampling, and the checks and layouts that every upsampling mode shares. Along each axis:

    out[o] = x[floor(o * ratio)], or x[floor((o + 0.5) * ratio)] for "nearest-exact", in float32 as in stock

That is a rule for `stencil_kernels`. Enlarging by 2, 4 or 8 has its own kernel, in which a program loads a block of
the input once and stores all its copies.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, index_type, suggested_strides
from flag_gems.ops.spatial import stencil, stencil_kernels
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Int64, Multiple, Number, Shape, TensorSpec, contiguous_strides

Scale = Number | None

_NEAREST = [f"{name}{dims}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)]
_NEAREST_INFOS = [f"nn.functional.interpolate.{mode}" for mode in ("nearest", "nearest-exact")]
# The other backwards return a contiguous gradient whatever they are given.
_KEEP_FORMAT = (
    "upsample_nearest2d",
    "_upsample_nearest_exact2d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "_upsample_bilinear2d_aa",
)


@triton.jit
def nearest(axis, o, k, REAL: tl.constexpr):
    scale, half = axis.arguments
    index = ((o.to(tl.float32) + half.to(tl.float32)) * scale.to(tl.float32)).to(o.dtype)
    return tl.minimum(index, axis.size - 1), 1.0, True


@triton.jit
def _first_copy(axis, i):
    scale, half = axis.arguments
    return tl.minimum(tl.ceil(i.to(tl.float32) * scale.to(tl.float32) - half.to(tl.float32)).to(i.dtype), axis.size)


@triton.jit
def nearest_backward(axis, i, k, REAL: tl.constexpr):
    o = _first_copy(axis, i) + k
    return o, 1.0, o < _first_copy(axis, i + 1)


@triton.jit(do_not_specialize=["down"])
def gems_upsample_nearest_repeat(
    out, x, n, width, down, ACROSS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    """Each of the `n` elements becomes `down` x ACROSS. `width` is that of a row of the result."""
    start = tl.program_id(0).to(INDEX) * BLOCK
    i = start + tl.arange(0, BLOCK)
    values = tl.load(x + i, i < n)
    values = tl.reshape(tl.broadcast_to(values[:, None], (BLOCK, ACROSS)), (BLOCK * ACROSS,))
    j = start * ACROSS + tl.arange(0, BLOCK * ACROSS)
    at = j + j // width * (width * (down - 1))
    for copy in range(down):
        tl.store(out + at + copy * width, values, j < n * ACROSS)


def _scale(scale: Scale) -> float | None:
    return scale.value if scale is not None and scale.value > 0 else None


def _to_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


def _check_scales(scales: Sequence[Scale]) -> None:
    given = [each for each in scales if each is not None]
    valid(
        all(each.within(-math.inf, 1e9) and not each.within(1e-300, 1e-9) for each in given),
        "a scale factor is out of range",
    )


def result(p: PlanBuilder, x: TensorSpec, lengths: Shape, scales: Sequence[Scale]) -> TensorSpec:
    valid(len(lengths) == len(scales) == x.ndim - 2, "the wrong number of dims")
    valid(min(lengths) > 0 and 0 not in x.shape[1:], "an empty image")
    _check_scales(scales)
    shape = (*x.shape[:2], *lengths)
    return stencil.output(p, shape, x.dtype, suggested_strides(shape, x))


def gradient(p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, scales: Sequence[Scale]) -> TensorSpec:
    valid(len(lengths) == len(scales) == len(shape) - 2, "the wrong number of dims")
    valid(min(*lengths, *shape[2:]) > 0 and dy.shape == (*shape[:2], *lengths), "grad_output does not match the output")
    _check_scales(scales)
    keeps_format = p.schema.key.startswith(_KEEP_FORMAT)
    return stencil.output(
        p, shape, dy.dtype, suggested_strides(shape, dy) if keeps_format else contiguous_strides(shape)
    )


def _repeat(p: PlanBuilder, y: TensorSpec, x: TensorSpec, steps: Sequence[float]) -> bool:
    """Enlarging by powers of two, whose coordinates are exact, needs no gather."""
    factors = [length // size for size, length in zip(x.shape[2:], y.shape[2:])]
    for size, length, factor, ratio in zip(x.shape[2:], y.shape[2:], factors, steps):
        if factor not in (1, 2, 4, 8) or length != size * factor or ratio * factor != 1 or length >= 2**23:
            return False
    *deep, down, across = 1, *factors
    if math.prod(deep) > 1 or not (x.is_contiguous() and y.is_contiguous()):
        return False
    config = p.config("upsample_repeat", {"elements": 2048, "num_warps": 4}, across=across, numel=y.numel)
    block, width = config["elements"] // across, y.shape[-1]
    n = x.numel if index_type(y) is torch.int32 else Int64(x.numel)
    constants = {"ACROSS": across, "BLOCK": block, "INDEX": index_type(y), "num_warps": config["num_warps"]}
    p.launch(
        gems_upsample_nearest_repeat,
        cdiv(x.numel, block),
        out=elementwise.as_bits(y),
        x=elementwise.as_bits(x),
        n=n,
        width=Multiple(width, math.gcd(width, 8)),
        down=down,
        **constants,
    )
    return True


@op(*overloads(*_NEAREST), dtypes=(*FLOATS, torch.uint8), declines=STRIDED_RESULT, opinfos=_NEAREST_INFOS)
def upsample_nearest(p: PlanBuilder, x: TensorSpec, lengths: Shape, *scales: Scale) -> TensorSpec:
    y = result(p, x, lengths, scales)
    steps = ratios(
        x.shape[2:], lengths, False, scales_of_resized_dims(x.shape[2:], lengths, scales) if x.ndim == 4 else scales
    )
    if not _repeat(p, y, x, steps):
        half = 0.5 if "exact" in p.schema.key else 0.0
        stencil.launch(
            p, "upsample_nearest", stencil_kernels.copy_tap, nearest, [Taps(1, (each, half)) for each in steps], y, x
        )
    return y


@op(
    *overloads(*(f"{name}_backward" for name in _NEAREST)),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=_NEAREST_INFOS,
)
def upsample_nearest_backward(
    p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, *scales: Scale
) -> TensorSpec:
    dx = gradient(p, dy, lengths, shape, scales)
    taps, half = [], 0.5 if "exact" in p.schema.key else 0.0
    for size, length, scale in zip(shape[2:], lengths, map(_scale, scales)):
        ratio = 1.0 if dy.shape == shape and len(lengths) == 2 else _to_float32(scale or length / size)
        slack = 0 if ratio.is_integer() and length < 2**23 else length * 2**-22
        taps.append(Taps(min(math.ceil(ratio + slack), length), (ratio, half)))
    stencil.launch(
        p, "upsample_nearest_backward", stencil_kernels.weighted_sum, nearest_backward, taps, dx, dy, divisor=None
    )
    return dx


def ratios(sizes: Shape, lengths: Shape, corners: bool, scales: Sequence[Scale]) -> list[float]:
    """The distance in the input between neighbouring results."""
    if corners:
        return [(size - 1) / (length - 1) if length > 1 else 0.0 for size, length in zip(sizes, lengths)]
    return [1 / scale if scale else size / length for size, length, scale in zip(sizes, lengths, map(_scale, scales))]


def scales_of_resized_dims(sizes: Shape, lengths: Shape, scales: Sequence[Scale]) -> list[Scale]:
    """For those of stock's kernels that ignore the scale of a dim whose size stays."""
    valid(len(sizes) == len(lengths) == len(scales), "the wrong number of dims")
    return [None if size == length else scale for size, length, scale in zip(sizes, lengths, scales)]
