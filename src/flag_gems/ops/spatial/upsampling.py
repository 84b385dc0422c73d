"""Nearest, linear and cubic interpolation. Coordinates are computed in stock's precision, so they round alike."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, index_type, suggested_strides
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial import stencil
from flag_gems.ops.spatial.nonfinite_gradients import interpolation_backward
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dtypes import FLOATS
from flag_gems.runtime.operands import Int64, Multiple, Number, Shape, TensorSpec, contiguous_strides

Scale = Number | None

_NEAREST = [f"{name}{dims}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)]
_LINEAR = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
_NEAREST_INFOS = [f"nn.functional.interpolate.{mode}" for mode in ("nearest", "nearest-exact")]
_LINEAR_INFOS = [f"nn.functional.interpolate.{mode}" for mode in ("linear", "bilinear", "trilinear")]
_CUBIC_INFOS = ["nn.functional.interpolate.bicubic"]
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
def nearest_copies(axis, i, k, REAL: tl.constexpr):
    o = _first_copy(axis, i) + k
    return o, 1.0, o < _first_copy(axis, i + 1)


@triton.jit
def _position(axis, o, REAL: tl.constexpr):
    """`half` is 0.5, or 0 where corners are aligned."""
    scale, half = axis.arguments[0].to(REAL), axis.arguments[1].to(REAL)
    return scale * (o.to(REAL) + half) - half


@triton.jit
def linear(axis, o, k, REAL: tl.constexpr):
    position = tl.maximum(_position(axis, o, REAL), 0.0)
    below = tl.minimum(position.to(o.dtype), axis.size - 1)
    fraction = position - below.to(REAL)
    return tl.minimum(below + k, axis.size - 1), tl.where(k == 0, 1 - fraction, fraction), True


@triton.jit
def linear_unless_kept(axis, o, k, REAL: tl.constexpr):
    """Stock's CPU kernels put both taps on the same pixel along an axis whose size does not change."""
    index, weight, exists = linear(axis, o, k, REAL)
    return tl.where(axis.size == axis.length, o, index), weight, exists


@triton.jit
def _keys(distance):
    """Keys' cubic kernel with a = -0.75."""
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
    return tl.where(distance <= 1, near, tl.where(distance < 2, far, 0.0))


@triton.jit
def cubic(axis, o, k, REAL: tl.constexpr):
    position = _position(axis, o, REAL)
    below = tl.floor(position)
    index = tl.minimum(tl.maximum(below.to(o.dtype) + k - 1, 0), axis.size - 1)
    return index, _keys(tl.abs(position - below - (k - 1))), True


@triton.jit
def _user(axis, i, k, RADIUS: tl.constexpr, REAL: tl.constexpr):
    """The k-th result within RADIUS of pixel i. Rounding may shift the range by one, where the weight is about zero."""
    half, inverse = axis.arguments[1].to(REAL), axis.arguments[2].to(REAL)
    first = tl.floor(((i - RADIUS).to(REAL) + half) * inverse - half).to(i.dtype) + 1
    return tl.where((i < RADIUS) | (inverse == 0), 0, tl.maximum(first, 0)) + k


@triton.jit
def linear_users(axis, i, k, REAL: tl.constexpr):
    o = _user(axis, i, k, 1, REAL)
    position = tl.minimum(tl.maximum(_position(axis, o, REAL), 0.0), tl.cast(axis.length - 1, REAL))
    weight = 1 - tl.abs(position - i.to(REAL))
    return o, weight, (weight > 0) & (o < axis.size)


@triton.jit
def cubic_users(axis, i, k, REAL: tl.constexpr):
    """A pixel at an end also stands for the taps beyond it."""
    o = _user(axis, i, k, 2, REAL)
    offset = _position(axis, o, REAL) - i.to(REAL)
    inward = tl.where(i == 0, offset, -offset)
    own, other = _keys(tl.abs(offset)), _keys(1 + tl.abs(offset))
    is_end = (i == 0) | (i == axis.length - 1)
    weight = tl.where(is_end, tl.where(inward < 0, 1 - other, own + other), own)
    exists = (tl.abs(offset) < 2) | (is_end & (inward < 0)) | (axis.length == 1)
    return o, tl.where(axis.length == 1, 1.0, weight), exists & (o < axis.size)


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


def _single(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


def _check_scales(scales: Sequence[Scale]) -> None:
    given = [each for each in scales if each is not None]
    valid(all(each.within(-math.inf, 1e9) and not each.within(1e-300, 1e-9) for each in given), "a scale")


def result(p: PlanBuilder, x: TensorSpec, lengths: Shape, scales: Sequence[Scale]) -> TensorSpec:
    valid(len(lengths) == len(scales) == x.ndim - 2, "the wrong number of dims")
    valid(min(lengths) > 0 and 0 not in x.shape[1:], "an empty image")
    _check_scales(scales)
    shape = (*x.shape[:2], *lengths)
    return stencil.output(p, shape, x.dtype, suggested_strides(shape, x))


def gradient(p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, scales: Sequence[Scale]) -> TensorSpec:
    valid(len(lengths) == len(scales) == len(shape) - 2, "the wrong number of dims")
    valid(min(*lengths, *shape[2:]) > 0 and dy.shape == (*shape[:2], *lengths), "the gradient is unlike the result")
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
    operands = elementwise.as_bits(y), elementwise.as_bits(x), n, Multiple(width, math.gcd(width, 8)), down
    constants = {"ACROSS": across, "BLOCK": block, "INDEX": index_type(y), "num_warps": config["num_warps"]}
    p.launch(gems_upsample_nearest_repeat, cdiv(x.numel, block), *operands, **constants)
    return True


@op(*overloads(*_NEAREST), dtypes=(*FLOATS, torch.uint8), declines=STRIDED_RESULT, opinfos=_NEAREST_INFOS)
def upsample_nearest(p: PlanBuilder, x: TensorSpec, lengths: Shape, *scales: Scale) -> TensorSpec:
    y = result(p, x, lengths, scales)
    steps = ratios(x.shape[2:], lengths, False, _unless_kept(x.shape[2:], lengths, scales) if x.ndim == 4 else scales)
    if not _repeat(p, y, x, steps):
        half = 0.5 if "exact" in p.schema.key else 0.0
        stencil.launch(p, "upsample_nearest", stencil.pick, nearest, [Taps(1, (each, half)) for each in steps], y, x)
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
        ratio = 1.0 if dy.shape == shape and len(lengths) == 2 else _single(scale or length / size)
        slack = 0 if ratio.is_integer() and length < 2**23 else length * 2**-22
        taps.append(Taps(min(math.ceil(ratio + slack), length), (ratio, half)))
    stencil.launch(p, "upsample_nearest_backward", stencil.weigh, nearest_copies, taps, dx, dy, divisor=None)
    return dx


def ratios(sizes: Shape, lengths: Shape, corners: bool, scales: Sequence[Scale]) -> list[float]:
    """The distance in the input between neighbouring results."""
    if corners:
        return [(size - 1) / (length - 1) if length > 1 else 0.0 for size, length in zip(sizes, lengths)]
    return [1 / scale if scale else size / length for size, length, scale in zip(sizes, lengths, map(_scale, scales))]


def _unless_kept(sizes: Shape, lengths: Shape, scales: Sequence[Scale]) -> list[Scale]:
    """For those of stock's kernels that ignore the scale of a dim whose size stays."""
    valid(len(sizes) == len(lengths) == len(scales), "the wrong number of dims")
    return [None if size == length else scale for size, length, scale in zip(sizes, lengths, scales)]


def _interpolate(
    p: PlanBuilder,
    label: str,
    rule: Any,
    radius: int,
    x: TensorSpec,
    lengths: Shape,
    corners: bool,
    scales: Sequence[Scale],
) -> TensorSpec:
    y = result(p, x, lengths, scales)
    if y.shape == x.shape and p.stock.upsample_copies_kept_shape:
        elementwise.copy(p, y, x)
    else:
        steps = ratios(x.shape[2:], lengths, corners, scales)
        taps = [Taps(2 * radius, (each, 0.0 if corners else 0.5)) for each in steps]
        stencil.launch(p, label, stencil.weigh, rule, taps, y, x, divisor=None)
    return y


def _distribute(
    p: PlanBuilder,
    label: str,
    rule: Any,
    forward_rule: Any,
    radius: int,
    dx: TensorSpec,
    dy: TensorSpec,
    corners: bool,
    scales: Sequence[Scale],
) -> TensorSpec:
    decline_if_deterministic(p)
    if dx.shape == dy.shape and (p.stock.upsample_copies_kept_shape or rule is cubic_users):
        elementwise.copy(p, dx, dy)
        return dx
    taps, half, sizes, lengths = [], 0.0 if corners else 0.5, dx.shape[2:], dy.shape[2:]
    for size, length, ratio in zip(sizes, lengths, ratios(sizes, lengths, corners, scales)):
        inverse = 1 / ratio if ratio else 0.0
        # With `ratio` 0 all results are at pixel 0. With a scale that is too small, all the late ones are at the end.
        beyond = length - math.floor((size - 1 - radius + half) * inverse - half) - 1
        count = max(math.ceil(2 * radius * inverse), beyond + (not inverse.is_integer())) if ratio else length
        taps.append(Taps(min(count, length), (ratio, half, inverse)))
    forward_taps = [Taps(2 * radius, each.arguments[:2]) for each in taps]
    interpolation_backward(p, label, dx, dy, rule=rule, taps=taps, forward_rule=forward_rule, forward_taps=forward_taps)
    return dx


def _linear_rule(p: PlanBuilder) -> Any:
    return linear_unless_kept if p.stock.upsample_ignores_scale_of_kept_size else linear


@op(*overloads(*_LINEAR), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_LINEAR_INFOS)
def upsample_linear(p: PlanBuilder, x: TensorSpec, lengths: Shape, corners: bool, *scales: Scale) -> TensorSpec:
    used = _unless_kept(x.shape[2:], lengths, scales) if p.stock.upsample_ignores_scale_of_kept_size else scales
    return _interpolate(p, "upsample_linear", _linear_rule(p), 1, x, lengths, corners, used)


@op(
    *overloads(*(f"{name}_backward" for name in _LINEAR)), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_LINEAR_INFOS
)
def upsample_linear_backward(
    p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, corners: bool, *scales: Scale
) -> TensorSpec:
    dx = gradient(p, dy, lengths, shape, scales)
    used = _unless_kept(shape[2:], lengths, scales) if p.stock.upsample_ignores_scale_of_kept_size else scales
    return _distribute(p, "upsample_linear_backward", linear_users, _linear_rule(p), 1, dx, dy, corners, used)


@op(*overloads("upsample_bicubic2d"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_CUBIC_INFOS)
def upsample_bicubic(p: PlanBuilder, x: TensorSpec, lengths: Shape, corners: bool, *scales: Scale) -> TensorSpec:
    return _interpolate(p, "upsample_bicubic", cubic, 2, x, lengths, corners, scales)


@op(*overloads("upsample_bicubic2d_backward"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_CUBIC_INFOS)
def upsample_bicubic_backward(
    p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, corners: bool, *scales: Scale
) -> TensorSpec:
    dx = gradient(p, dy, lengths, shape, scales)
    return _distribute(p, "upsample_bicubic_backward", cubic_users, cubic, 2, dx, dy, corners, scales)
