"""Error, gamma and zeta functions, and the entropy."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import (
    float_function,
    pointwise_planner,
    rule,
)
from flag_gems.engines.promotion import Promotion
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import TensorSpec


@float_function()
@triton.jit
def erf(x):
    return libdevice.erf(x)


@float_function()
@triton.jit
def erfc(x):
    return libdevice.erfc(x)


@float_function()
@triton.jit
def erfinv(x):
    return libdevice.erfinv(x)


@float_function()
@triton.jit
def lgamma(x):
    return libdevice.lgamma(x)


_WIDE = (torch.float32, torch.float64)


@float_function(dtypes=_WIDE, opinfos=["special.erfcx"])
@triton.jit
def special_erfcx(x):
    return libdevice.erfcx(x)


@float_function(dtypes=_WIDE, opinfos=["special.ndtri"])
@triton.jit
def special_ndtri(x):
    return libdevice.normcdfinv(x)


@float_function(dtypes=_WIDE, opinfos=["special.log_ndtr"])
@triton.jit
def special_log_ndtr(x):
    t = x * 0.7071067811865476
    return tl.where(x < -1, libdevice.log(0.5 * libdevice.erfcx(-t)) - t * t, libdevice.log1p(-0.5 * libdevice.erfc(t)))


@float_function(opinfos=["special.entr"])
@triton.jit
def special_entr(x):
    return tl.where(x < 0, float("-inf"), tl.where(x == 0, 0, -x * libdevice.log(x)))


@float_function()
@triton.jit
def digamma(x):
    """Reflected to the right half, stepped up by 10, and there by the asymptotic series."""
    y = tl.where(x < 0, 1 - x, x)
    steps = tl.zeros_like(x)
    for k in tl.static_range(5):  # 1 / (y + k) + 1 / (y + 9 - k) has the numerator 2y + 9
        steps += 1 / ((y + k) * (y + (9 - k)))
    steps = tl.where(y > 1e15, 0, steps * (2 * y + 9))
    y += 10
    z = 1 / (y * y)
    series = (((z * (1 / 12) - 691 / 32760) * z + 1 / 132) * z - 1 / 240) * z + 1 / 252
    result = libdevice.log(y) - 0.5 / y - ((series * z - 1 / 120) * z + 1 / 12) * z - steps
    turn = x - libdevice.rint(x)
    reflected = result - 3.141592653589793 / libdevice.tan(3.141592653589793 * turn)
    result = tl.where(x < 0, tl.where(turn == 0, float("nan"), reflected), result)
    return tl.where(x == 0, maths.copysign(x + float("inf"), maths.negate(x)), result)


@rule(promotion=Promotion.TO_FLOAT, dtypes=FLOATS)
@triton.jit
def _trigamma(x):
    y = tl.where(x < 0.5, 1 - x, x)
    total = tl.zeros_like(x)
    for k in tl.static_range(6):
        total += 1 / ((y + k) * (y + k))
    r = 1 / (y + 6)
    total += r * (1 + r * (0.5 + r * (1 / 6 - r * r * (1 / 30 - r * r * (1 / 42)))))
    sine = libdevice.sin(3.141592653589793 * x)
    return tl.where(x < 0.5, 9.869604401089358 / (sine * sine) - total, total)


# (2k)! over the Bernoulli number B(2k)
_EULER_MACLAURIN = tl.constexpr(
    (12.0, -720.0, 30240.0, -1209600.0, 47900160.0, -1.8924375803183792e9, 7.47242496e10, -2.950130727918164e12)
)


@triton.jit
def _hurwitz_zeta(s, q):
    """Terms are summed until q is past 9, at least 9 of them. The Euler-Maclaurin formula gives the rest."""
    is_pole = (q <= 0) & (q == tl.floor(q))
    total = tl.zeros_like(q)
    count = tl.where(is_pole, 0, tl.maximum(tl.ceil(9 - q), 9)).to(tl.int32)
    for k in range(tl.max(count)):
        total += tl.where(k < count, libdevice.pow(q + k, -s), 0)
    start = q + count
    term = libdevice.pow(start, -s)
    rest, vanishes = libdevice.pow(start, 1 - s) / (s - 1) + 0.5 * term, term == 0
    term *= s / start
    tail = tl.zeros_like(q)
    for j in tl.static_range(8):
        tail += term * (1 / _EULER_MACLAURIN[j])
        term *= (s + (2 * j + 1)) * (s + (2 * j + 2)) / (start * start)
    total += rest + tl.where(vanishes, 0, tail)  # not 0 * inf
    return tl.where(is_pole, float("inf"), tl.where(q == float("inf"), float("nan"), total))


@float_function(dtypes=_WIDE, opinfos=["special.zeta"])
@triton.jit
def special_zeta(s, q):
    is_defined = (s > 1) & ((q > 0) | (q == tl.floor(q)) | (s == tl.floor(s)))
    is_defined &= (s != float("inf")) | (q <= 1)  # as in Cephes, and so in stock: NaN, although the limit is 0
    value = _hurwitz_zeta(s, tl.where(is_defined, q, 1))
    is_pole = (s == 1) | ((s != s) & (q <= 0) & (q == tl.floor(q)))
    return tl.where(is_pole, float("inf"), tl.where(is_defined, value, float("nan")))


@rule(promotion=Promotion.TO_FLOAT, dtypes=FLOATS, parameters=["order", "factor"])
@triton.jit
def _polygamma(x, order, factor):
    return factor * _hurwitz_zeta(order + 1, x)


@pointwise_planner(digamma, opinfos=["polygamma"], declines="orders above 30")
def polygamma(p: PlanBuilder, *args: Any) -> TensorSpec:
    x, order = args if p.schema.in_place else args[::-1]
    valid(order >= 0, "a negative order")
    supported(order <= 30, "the order's factorial overflows")
    if order < 2:
        return (_trigamma if order else digamma)(p, x)
    return _polygamma(p, x, float(order), float(math.factorial(order) * (1 if order % 2 else -1)))
