"""The regularised incomplete gamma functions P(a, x) and Q = 1 - P, always computed in float64."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import pointwise

_WIDE = (torch.float32, torch.float64)
_LARGE = tl.constexpr(1e4)  # a, up to which the sums below take at most a thousand steps


@triton.jit
def _excess(a, x):
    """d - log(1 + d) for d = x / a - 1, without the cancellation near 0."""
    d = (x - a) / a
    series = tl.zeros_like(d)
    for k in tl.static_range(18, 1, -1):
        series = 1 / k - d * series
    return tl.where(tl.abs(d) < 0.1, d * d * series, d - libdevice.log(x / a))


@triton.jit
def _density(a, x, excess):
    """x**a * exp(-x) / gamma(a). For a large `a` the three logarithms would cancel, so Stirling's series stands in."""
    z = 1 / (a * a)
    rest = ((((z * (1 / 1188) - 1 / 1680) * z + 1 / 1260) * z - 1 / 360) * z + 1 / 12) / a
    stirling = libdevice.exp(-a * excess - rest) * tl.sqrt(a) * 0.3989422804014327
    return tl.where(a < 20, libdevice.exp(a * libdevice.log(x) - x - libdevice.lgamma(a)), stirling)


@triton.jit
def _any(condition):
    return tl.max(condition.to(tl.int32)) > 0


@triton.jit
def _lower_series(a, x, going):
    """P over the density."""
    term = 1 / a
    total = term
    while _any(going):
        for _ in tl.static_range(4):
            a += 1
            term *= x / a
            total += tl.where(going, term, 0)
        going = going & (term > total * 1e-18)
    return total


@triton.jit
def _upper_fraction(a, x, going):
    """Q over the density: Legendre's continued fraction, summed as the differences between its convergents."""
    denominator = x + 1 - a
    ratio = 1 / denominator
    change, total, k = ratio, ratio, tl.zeros_like(a)
    while _any(going):
        for _ in tl.static_range(4):
            k += 1
            denominator += 2
            numerator = k * (a - k) * ratio
            ratio = 1 / (denominator + numerator)
            change *= -numerator * ratio
            total += tl.where(going, change, 0)
        going = going & (tl.abs(change) > total * 1e-17)
    return total


@triton.jit
def _upper_near_zero(a, x):
    """Q for a < 0.1 and x < 1.1, where 1 - P would cancel."""
    term, total = tl.full(a.shape, 1, a.dtype), tl.zeros_like(a)
    for k in range(1, 21):
        term *= -x / k
        total += term / (a + k)
    series = a * (a * (a * (a * 0.27058080842778454 - 0.40068563438653143) + 0.8224670334241132) - 0.5772156649015329)
    exponent = a * libdevice.log(x) - tl.where(a < 1e-3, series, libdevice.lgamma(1 + a))
    return -libdevice.expm1(exponent) - libdevice.exp(exponent) * a * total


@triton.jit
def _tail(a, x, excess):
    """The smaller of P and Q for a large `a`: three terms of Temme's uniform expansion."""
    d = (x - a) / a
    eta = tl.where(d < 0, -1, 1) * tl.sqrt(2 * excess)
    is_near = tl.abs(eta) < 0.01
    near = (((eta * (1 / 2835) + 1 / 864) * eta - 2 / 135) * eta + 1 / 12) * eta - 1 / 3
    first = tl.where(is_near, near, 1 / d - 1 / eta)
    near = (eta * (1 / 378) - 1 / 288) * eta - 1 / 540
    second = tl.where(is_near, near, 1 / (eta * eta * eta) - ((1 / d + 1) / d + 1 / 12) / d)
    rest = (first + (second + (25 / 6048 - 139 / 51840 * eta) / a) / a) * libdevice.rsqrt(a) * 0.3989422804014327
    return 0.5 * libdevice.erfc(tl.sqrt(a * excess)) + tl.where(d < 0, -rest, rest) * libdevice.exp(-a * excess)


@triton.jit
def _incomplete_gamma(a, x, UPPER: tl.constexpr):
    a, x = a.to(tl.float64), x.to(tl.float64)
    inf: tl.constexpr = float("inf")
    is_summed = (a > 0) & (a <= _LARGE) & (x > 0) & (x < inf)
    excess, is_lower = _excess(a, x), x < a + 1
    sums = _lower_series(a, x, is_summed & is_lower), _upper_fraction(a, x, is_summed & ~is_lower)
    value = tl.where(is_lower, sums[0], sums[1]) * _density(a, x, excess)
    is_small = is_summed & is_lower & (a < 0.1) & (x > 1e-3 * a)
    if _any(is_small):
        value, is_lower = tl.where(is_small, _upper_near_zero(a, x), value), is_lower & ~is_small
    if _any(a > _LARGE):
        value, is_lower = tl.where(a > _LARGE, _tail(a, x, excess), value), tl.where(a > _LARGE, x < a, is_lower)
    value = tl.where(excess == inf, tl.where(a < 20, value, 0), value)
    value = tl.where(is_lower == UPPER, 1 - value, value)
    # The limits, in the order in which stock tries them.
    value = tl.where(x == inf, 1 - UPPER, value)
    value = tl.where((x == 0) | (a == inf), 0 + UPPER, value)
    value = tl.where((a == 0) & (x > 0), 1 - UPPER, value)
    return tl.where((a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | ((a == inf) & (x == inf)), float("nan"), value)


@pointwise(dtypes=_WIDE)
@triton.jit
def igamma(a, x):
    return _incomplete_gamma(a, x, False)


@pointwise(dtypes=_WIDE)
@triton.jit
def igammac(a, x):
    return _incomplete_gamma(a, x, True)
