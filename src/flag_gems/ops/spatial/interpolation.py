"""Linear, bilinear, trilinear and bicubic upsampling, as rules for `stencil_kernels`. Along each axis:

    position = ratio * (o + 0.5) - 0.5, or ratio * o with `align_corners`
    out[o]   = sum(w(position - i) * x[clamp(i)] for the 2 or 4 nearest i)

w is a triangle, or Keys' cubic convolution kernel. Positions are computed in stock's precision, so they round alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial import stencil, stencil_kernels
from flag_gems.ops.spatial.nonfinite_gradients import interpolation_backward
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.ops.spatial.upsampling import Scale, gradient, ratios, result, scales_of_resized_dims
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Shape, TensorSpec

_LINEAR = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
_LINEAR_INFOS = [f"nn.functional.interpolate.{mode}" for mode in ("linear", "bilinear", "trilinear")]
_CUBIC_INFOS = ["nn.functional.interpolate.bicubic"]


@triton.jit
def _position(axis, o, REAL: tl.constexpr):
    """`half` is 0.5, or 0 where corners are aligned."""
    scale, half = axis.arguments[:2]
    scale, half = scale.to(REAL), half.to(REAL)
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
def _cubic_weight(distance):
    """Keys' cubic kernel with a = -0.75."""
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
    return tl.where(distance <= 1, near, tl.where(distance < 2, far, 0.0))


@triton.jit
def cubic(axis, o, k, REAL: tl.constexpr):
    position = _position(axis, o, REAL)
    below = tl.floor(position)
    index = tl.minimum(tl.maximum(below.to(o.dtype) + k - 1, 0), axis.size - 1)
    return index, _cubic_weight(tl.abs(position - below - (k - 1))), True


@triton.jit
def _output_near(axis, i, k, RADIUS: tl.constexpr, REAL: tl.constexpr):
    """The k-th output within RADIUS of pixel i. Rounding may shift the range by one, where the weight is about zero."""
    _, half, inverse = axis.arguments
    half, inverse = half.to(REAL), inverse.to(REAL)
    first = tl.floor(((i - RADIUS).to(REAL) + half) * inverse - half).to(i.dtype) + 1
    return tl.where((i < RADIUS) | (inverse == 0), 0, tl.maximum(first, 0)) + k


@triton.jit
def linear_backward(axis, i, k, REAL: tl.constexpr):
    o = _output_near(axis, i, k, 1, REAL)
    position = tl.minimum(tl.maximum(_position(axis, o, REAL), 0.0), tl.cast(axis.length - 1, REAL))
    weight = 1 - tl.abs(position - i.to(REAL))
    return o, weight, (weight > 0) & (o < axis.size)


@triton.jit
def cubic_backward(axis, i, k, REAL: tl.constexpr):
    """A border pixel also gets the weights of the taps that were clamped to it."""
    o = _output_near(axis, i, k, 2, REAL)
    offset = _position(axis, o, REAL) - i.to(REAL)
    inward = tl.where(i == 0, offset, -offset)
    own, other = _cubic_weight(tl.abs(offset)), _cubic_weight(1 + tl.abs(offset))
    is_end = (i == 0) | (i == axis.length - 1)
    weight = tl.where(is_end, tl.where(inward < 0, 1 - other, own + other), own)
    exists = (tl.abs(offset) < 2) | (is_end & (inward < 0)) | (axis.length == 1)
    return o, tl.where(axis.length == 1, 1.0, weight), exists & (o < axis.size)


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
        stencil.launch(p, label, stencil_kernels.weighted_sum, rule, taps, y, x, divisor=None)
    return y


def _interpolate_backward(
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
    if dx.shape == dy.shape and (p.stock.upsample_copies_kept_shape or rule is cubic_backward):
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
    used = (
        scales_of_resized_dims(x.shape[2:], lengths, scales) if p.stock.upsample_ignores_scale_of_kept_size else scales
    )
    return _interpolate(p, "upsample_linear", _linear_rule(p), 1, x, lengths, corners, used)


@op(
    *overloads(*(f"{name}_backward" for name in _LINEAR)), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_LINEAR_INFOS
)
def upsample_linear_backward(
    p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, corners: bool, *scales: Scale
) -> TensorSpec:
    dx = gradient(p, dy, lengths, shape, scales)
    used = scales_of_resized_dims(shape[2:], lengths, scales) if p.stock.upsample_ignores_scale_of_kept_size else scales
    return _interpolate_backward(
        p, "upsample_linear_backward", linear_backward, _linear_rule(p), 1, dx, dy, corners, used
    )


@op(*overloads("upsample_bicubic2d"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_CUBIC_INFOS)
def upsample_bicubic(p: PlanBuilder, x: TensorSpec, lengths: Shape, corners: bool, *scales: Scale) -> TensorSpec:
    return _interpolate(p, "upsample_bicubic", cubic, 2, x, lengths, corners, scales)


@op(*overloads("upsample_bicubic2d_backward"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_CUBIC_INFOS)
def upsample_bicubic_backward(
    p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, corners: bool, *scales: Scale
) -> TensorSpec:
    dx = gradient(p, dy, lengths, shape, scales)
    return _interpolate_backward(p, "upsample_bicubic_backward", cubic_backward, cubic, 2, dx, dy, corners, scales)
