"""Bessel and Airy functions."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import (
    float_function,
)
from flag_gems.runtime.adapters.triton_private import constexpr_function

_WIDE = (torch.float32, torch.float64)


@triton.jit
def _of_finite(x, value):
    """At an infinity stock gives NaN, and libdevice the limit."""
    return tl.where(tl.abs(x) == float("inf"), float("nan"), value)


@float_function(dtypes=_WIDE, opinfos=["special.bessel_j0"])
@triton.jit
def special_bessel_j0(x):
    return _of_finite(x, libdevice.j0(x))


@float_function(dtypes=_WIDE, opinfos=["special.bessel_j1"])
@triton.jit
def special_bessel_j1(x):
    return _of_finite(x, libdevice.j1(x))


@float_function(dtypes=_WIDE, opinfos=["special.bessel_y0"])
@triton.jit
def special_bessel_y0(x):
    return _of_finite(x, libdevice.y0(x))


@float_function(dtypes=_WIDE, opinfos=["special.bessel_y1"])
@triton.jit
def special_bessel_y1(x):
    return _of_finite(x, libdevice.y1(x))


@float_function()
@triton.jit
def i0(x):
    return _of_finite(x, libdevice.cyl_bessel_i0(x))


@float_function(opinfos=["special.i1"])
@triton.jit
def special_i1(x):
    return _of_finite(x, libdevice.cyl_bessel_i1(x))


@triton.jit
def _scaled(size, unscaled, ORDER: tl.constexpr):
    """exp(-size) * I(size). Well before the second factor overflows, the asymptotic series takes over."""
    terms: tl.constexpr = 12 if size.dtype == tl.float64 else 4
    step = 0.125 / size
    series = tl.full(size.shape, 1, size.dtype)
    for k in tl.static_range(terms, 0, -1):
        series = 1 + series * step * (((2 * k - 1) * (2 * k - 1) - 4 * ORDER * ORDER) / k)
    return tl.where(size < 50, unscaled * libdevice.exp(-size), series * libdevice.rsqrt(size) * 0.3989422804014327)


@float_function(opinfos=["special.i0e"])
@triton.jit
def special_i0e(x):
    return _scaled(tl.abs(x), libdevice.cyl_bessel_i0(x), 0)


@float_function(opinfos=["special.i1e"])
@triton.jit
def special_i1e(x):
    return maths.copysign(_scaled(tl.abs(x), libdevice.cyl_bessel_i1(tl.abs(x)), 1), x)


@float_function(dtypes=_WIDE, opinfos=["special.modified_bessel_i0"])
@triton.jit
def special_modified_bessel_i0(x):
    return _of_finite(x, libdevice.cyl_bessel_i0(x))


@float_function(dtypes=_WIDE, opinfos=["special.modified_bessel_i1"])
@triton.jit
def special_modified_bessel_i1(x):
    return _of_finite(x, libdevice.cyl_bessel_i1(x))


@float_function(dtypes=_WIDE, opinfos=["special.spherical_bessel_j0"])
@triton.jit
def special_spherical_bessel_j0(x):
    return tl.where(x == 0, 1, tl.where(tl.abs(x) == float("inf"), 0, maths.divide(libdevice.sin(x), x)))


@constexpr_function
def _harmonic(n):
    return sum(1 / k for k in range(1, n + 1))


@constexpr_function
def _gaussian(u):
    return math.exp(-u * u)


@triton.jit
def _bessel_k(x, ORDER: tl.constexpr, SCALED: tl.constexpr):
    """Up to 1, the power series. Above, the trapezoid rule, whose error falls exponentially with the step, on

    exp(x) K(x) = the integral over all u of exp(-u**2) (1 + ORDER * u**2 / x) / sqrt(2x + u**2).
    """
    is_double: tl.constexpr = x.dtype == tl.float64
    logarithm = libdevice.log(x) - 0.11593151565841245  # log(x / 2) plus Euler's constant
    series = tl.zeros_like(x)
    for k in tl.static_range(10 if is_double else 5, -1, -1):
        series *= x * x * (0.25 / ((k + 1) * (k + 1 + ORDER)))
        series += logarithm - 0.5 * (_harmonic(k) + _harmonic(k + ORDER))
    near = maths.divide(tl.full(x.shape, 1, x.dtype), x) + 0.5 * x * series if ORDER else -series

    step: tl.constexpr = 0.21875 if is_double else 0.421875
    plain, weighted = tl.zeros_like(x), tl.zeros_like(x)
    for k in tl.static_range(28 if is_double else 10, -1, -1):
        term = libdevice.rsqrt(x + 0.5 * (k * step) ** 2) * (_gaussian(k * step) * step * (2 if k else 1) / 2**0.5)
        plain += term
        weighted += term * (k * step) ** 2
    far = plain + weighted / x if ORDER else plain
    if SCALED:
        value = tl.where(x <= 1, near * libdevice.exp(x), far)
    else:
        value = tl.where(x <= 1, near, far * libdevice.exp(-x))
    return tl.where(x == 0, float("inf"), value)


@float_function(dtypes=_WIDE, opinfos=["special.modified_bessel_k0"])
@triton.jit
def special_modified_bessel_k0(x):
    return _bessel_k(x, 0, False)


@float_function(dtypes=_WIDE, opinfos=["special.modified_bessel_k1"])
@triton.jit
def special_modified_bessel_k1(x):
    return _bessel_k(x, 1, False)


@float_function(dtypes=_WIDE, opinfos=["special.scaled_modified_bessel_k0"])
@triton.jit
def special_scaled_modified_bessel_k0(x):
    return _bessel_k(x, 0, True)


@float_function(dtypes=_WIDE, opinfos=["special.scaled_modified_bessel_k1"])
@triton.jit
def special_scaled_modified_bessel_k1(x):
    return _bessel_k(x, 1, True)


@triton.jit
def _airy_far(x):
    """The asymptotic series, for a magnitude of 9 or more. Its terms alternate singly above 0, and in pairs below."""
    root = maths.sqrt(tl.abs(x))
    phase = tl.abs(x) * root * (2 / 3)
    ratio = 1 / phase
    square = tl.where(x < 0, -ratio * ratio, ratio * ratio)
    even, odd = tl.full(x.shape, 1, x.dtype), tl.full(x.shape, 1, x.dtype)
    for k in tl.static_range(12 if x.dtype == tl.float64 else 3, 0, -1):
        even = 1 + even * square * (_airy_ratio(2 * k - 1) * _airy_ratio(2 * k))
        odd = 1 + odd * square * (_airy_ratio(2 * k) * _airy_ratio(2 * k + 1))
    odd *= ratio * _airy_ratio(1)
    waves = (libdevice.cos(phase) * (even - odd) + libdevice.sin(phase) * (even + odd)) * 0.7071067811865476
    decay = 0.5 * libdevice.exp(-phase) * (even - odd)
    return tl.where(x < 0, waves, decay) * libdevice.rsqrt(root) * 0.5641895835477563


@constexpr_function
def _airy_ratio(k):
    return (6 * k - 5) * (6 * k - 1) / (72 * k)


@triton.jit
def _airy_near(x):
    """Steps along y'' = x * y by Taylor series, to the left, which is the stable direction: from 9, or from 0."""
    zeros = tl.zeros_like(x)
    at = tl.where(x > 1, zeros + 9, zeros)
    value = tl.where(x > 1, zeros + 2.47116843087249e-09, zeros + 0.3550280538878172)
    slope = tl.where(x > 1, zeros - 7.480641389658946e-09, zeros - 0.2588194037928068)
    stride = tl.where(x > 1, x - 9, x) * 0.125
    for left in range(7, -1, -1):
        step = x - left * stride - at  # so that the rounding of the places does not add up
        older, old, new = zeros, value, slope * step
        value, rise = old + new, zeros
        for n in tl.static_range(2, 30 if x.dtype == tl.float64 else 18):
            term = (at * old + step * older) * (step * (1 / (n * (n - 1))))  # over the step, which may be 0
            older, old, new = old, new, term * step
            value += new
            rise += n * term
        at, slope = at + step, slope + rise
    return value


@float_function(dtypes=_WIDE, opinfos=["special.airy_ai"])
@triton.jit
def special_airy_ai(x):
    return _of_finite(x, tl.where(tl.abs(x) < 9, _airy_near(x), _airy_far(x)))
