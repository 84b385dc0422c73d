"""Antialiased bilinear and bicubic resizing, as in Pillow: the filter widens as the image shrinks. Along each axis:

    out[o] = sum(w(i) * x[i]) / sum(w(i)), where w(i) = filter((i + 0.5 - ratio * (o + 0.5)) / max(ratio, 1))

These are rules for `stencil_kernels`. The backward pass first computes each output's 1 / sum(w) in a small kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial import stencil, stencil_kernels, upsampling
from flag_gems.ops.spatial.nonfinite_gradients import interpolation_backward
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.ops.spatial.upsampling import Scale
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

SIZES_KEPT = "scale factors that change no size"
_NAMES = ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
_INFOS = ["_upsample_bilinear2d_aa"]


class _Filter(NamedTuple):
    ratio: float  # input pixels per output pixel
    support: float  # the half width, in input pixels
    squeeze: float  # 1 / max(ratio, 1)
    radius: Constant  # the half width before stretching: 1 for bilinear, 2 for bicubic


class _BackwardFilter(NamedTuple):
    ratio: float
    support: float
    squeeze: float
    radius: Constant
    inverse: float  # 1 / ratio
    reciprocals: TensorSpec  # of each output's total weight


@triton.jit
def _filter(arguments, i, o, REAL: tl.constexpr):
    """The unnormalised weight of pixel i in result o: a triangle, or Keys' kernel with a = -0.5."""
    # Fused, as in stock: a center rounded to float32 is off by several millionths of a pixel in a small image.
    distance = tl.abs(tl.fma(-arguments.ratio.to(REAL), o.to(REAL) + 0.5, i.to(REAL) + 0.5)) * arguments.squeeze.to(
        REAL
    )
    if arguments.radius == 1:
        return tl.maximum(1 - distance, 0.0)
    else:
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
        return tl.where(distance < 1, near, tl.where(distance < 2, far, 0.0))


@triton.jit
def _tap_range(arguments, o, size, REAL: tl.constexpr):
    center, support = arguments.ratio.to(REAL) * (o.to(REAL) + 0.5), arguments.support.to(REAL)
    return tl.maximum((center - support + 0.5).to(o.dtype), 0), tl.minimum((center + support + 0.5).to(o.dtype), size)


@triton.jit
def _total(arguments, o, size, REAL: tl.constexpr):
    start, end = _tap_range(arguments, o, size, REAL)
    total = tl.zeros(o.shape, REAL)
    for k in range(tl.max(end - start)):
        total += tl.where(start + k < end, _filter(arguments, start + k, o, REAL), 0.0)
    return tl.where(total == 0, 1.0, total)


@triton.jit
def filtered(axis, o, k, REAL: tl.constexpr):
    start, end = _tap_range(axis.arguments, o, axis.size, REAL)
    return start + k, _filter(axis.arguments, start + k, o, REAL), start + k < end


@triton.jit
def filter_total(axis, o, REAL: tl.constexpr):
    return _total(axis.arguments, o, axis.size, REAL)


@triton.jit
def filtered_backward(axis, i, k, REAL: tl.constexpr):
    support, inverse, reciprocals = (
        axis.arguments.support.to(REAL),
        axis.arguments.inverse.to(REAL),
        axis.arguments.reciprocals,
    )
    o = tl.maximum(tl.floor((i.to(REAL) + 0.5 - support) * inverse - 0.5).to(i.dtype) + 1, 0) + k
    start, end = _tap_range(axis.arguments, o, axis.length, REAL)
    weight = _filter(axis.arguments, i, o, REAL) * tl.load(reciprocals + o, o < axis.size, other=0.0)
    return o, weight, (o < axis.size) & (i >= start) & (i < end)


@triton.jit(do_not_specialize=["arguments", "size", "length"])
def gems_antialiasing_totals(reciprocals, arguments, size, length, BLOCK: tl.constexpr):
    o = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(reciprocals + o, 1 / _total(arguments, o, size, reciprocals.dtype.element_ty), o < length)


def _filters(p: PlanBuilder, sizes: Shape, lengths: Shape, corners: bool, scales: Sequence[Scale]) -> list[_Filter]:
    radius = 2 if "cubic" in p.schema.key else 1
    ratios = upsampling.ratios(sizes, lengths, corners, scales)
    return [_Filter(each, radius * max(each, 1.0), 1 / max(each, 1.0), constant(radius)) for each in ratios]


@op(*overloads(*_NAMES), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_INFOS)
def upsample_antialiased(p: PlanBuilder, x: TensorSpec, lengths: Shape, corners: bool, *scales: Scale) -> TensorSpec:
    y = upsampling.result(p, x, lengths, scales)
    filters = _filters(p, x.shape[2:], lengths, corners, scales)
    taps = [Taps(min(math.ceil(2 * each.support), size), each) for each, size in zip(filters, x.shape[2:])]
    stencil.launch(
        p, "upsample_antialiased", stencil_kernels.weighted_sum, filtered, taps, y, x, divisor=None, EXTENT=filter_total
    )
    return y


@op(
    *overloads(*(f"{name}_backward" for name in _NAMES)),
    dtypes=FLOATS,
    declines=f"{STRIDED_RESULT}; {SIZES_KEPT}",
    opinfos=_INFOS,
)
def upsample_antialiased_backward(
    p: PlanBuilder, dy: TensorSpec, lengths: Shape, shape: Shape, corners: bool, *scales: Scale
) -> TensorSpec:
    dx, taps = upsampling.gradient(p, dy, lengths, shape, scales), []
    # Stock's GPU kernel then copies the gradient, although its forward filters.
    supported(dx.shape != dy.shape or all(each is None for each in scales), SIZES_KEPT)
    decline_if_deterministic(p)
    if dx.shape == dy.shape and p.stock.upsample_copies_kept_shape:
        elementwise.copy(p, dx, dy)
        return dx
    filters = _filters(p, shape[2:], lengths, corners, scales)
    for each, size, length in zip(filters, shape[2:], lengths):
        reciprocals, inverse = p.empty((length,), compute_type(dy.dtype)), 1 / each.ratio if each.ratio else 0.0
        p.launch(
            gems_antialiasing_totals,
            cdiv(length, 128),
            reciprocals=reciprocals,
            arguments=Opaque(each),
            size=size,
            length=length,
            BLOCK=128,
        )
        count = min(math.ceil(2 * each.support * inverse), length) or length
        taps.append(Taps(count, _BackwardFilter(*each, inverse, reciprocals)))
    forward_taps = [Taps(math.ceil(2 * each.support) + 1, each) for each in filters]
    label = "upsample_antialiased_backward"
    interpolation_backward(
        p, label, dx, dy, rule=filtered_backward, taps=taps, forward_rule=filtered, forward_taps=forward_taps
    )
    return dx
