"""Orthogonal polynomials."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import (
    Pointwise,
    float_function,
)


def polynomial(fn: Any) -> Pointwise:
    name = fn.__name__
    return float_function(f"special_{name}", dtypes=(torch.float32, torch.float64), opinfos=[f"special.{name}"])(fn)


@triton.jit
def _recur(x, degree, first, NEXT: tl.constexpr):
    """From the polynomials of degree 0, which is 1, and of degree 1. `NEXT(x, k, before, value)` gives degree k + 1."""
    before, value = tl.full(x.shape, 1, x.dtype), first
    k = tl.full([], 1, tl.int32)
    going = degree > 1
    while tl.max(going.to(tl.int32)) > 0:
        for _ in tl.static_range(4):  # the test above costs a reduction
            following = NEXT(x, k.to(x.dtype), before, value)
            before = value
            value = tl.where(going, following, value)
            k += 1
            going = going & (degree > k) & (value == value)
    return tl.where(degree < 0, 0, tl.where(degree == 0, 1, value))


@triton.jit
def _next_chebyshev(x, k, before, value):
    return 2 * x * value - before


@triton.jit
def _chebyshev(x, n, KIND: tl.constexpr):
    """Within [-1, 1] a high degree has a closed form."""
    degree = libdevice.trunc(n)
    first = x if KIND == "t" else 2 * x if KIND == "u" else 2 * x - 1 if KIND == "v" else 2 * x + 1
    is_closed = (tl.abs(x) <= 1) & (degree > 8)
    result = _recur(x, tl.where(is_closed, 0, degree), first, _next_chebyshev)
    if tl.max(is_closed.to(tl.int32)) > 0:
        angle = libdevice.acos(x)
        if KIND == "t":
            inside = libdevice.cos(degree * angle)
        elif KIND == "u":
            inside = libdevice.sin((degree + 1) * angle) / libdevice.sin(angle)
        elif KIND == "v":
            inside = libdevice.cos((degree + 0.5) * angle) / libdevice.cos(0.5 * angle)
        else:
            inside = libdevice.sin((degree + 0.5) * angle) / libdevice.sin(0.5 * angle)
        at_end = tl.where(libdevice.fmod(degree, tl.full(x.shape, 2, x.dtype)) == 0, 1, x) * (
            1 + degree * (x * first - 1)
        )
        result = tl.where(is_closed, tl.where(tl.abs(x) == 1, at_end, inside), result)
    return result


@polynomial
@triton.jit
def chebyshev_polynomial_t(x, n):
    return _chebyshev(x, n, "t")


@polynomial
@triton.jit
def chebyshev_polynomial_u(x, n):
    return _chebyshev(x, n, "u")


@polynomial
@triton.jit
def chebyshev_polynomial_v(x, n):
    return _chebyshev(x, n, "v")


@polynomial
@triton.jit
def chebyshev_polynomial_w(x, n):
    return _chebyshev(x, n, "w")


@polynomial
@triton.jit
def shifted_chebyshev_polynomial_t(x, n):
    return _chebyshev(2 * x - 1, n, "t")


@polynomial
@triton.jit
def shifted_chebyshev_polynomial_u(x, n):
    return _chebyshev(2 * x - 1, n, "u")


@polynomial
@triton.jit
def shifted_chebyshev_polynomial_v(x, n):
    return _chebyshev(2 * x - 1, n, "v")


@polynomial
@triton.jit
def shifted_chebyshev_polynomial_w(x, n):
    return _chebyshev(2 * x - 1, n, "w")


@triton.jit
def _next_hermite(x, k, before, value):
    return 2 * x * value - 2 * k * before


@triton.jit
def _next_hermite_e(x, k, before, value):
    return x * value - k * before


@triton.jit
def _hermite(x, n, first, NEXT: tl.constexpr):
    degree = libdevice.trunc(n)
    overflows = degree > (512 if x.dtype == tl.float64 else 128)  # where stock gives up
    return tl.where(overflows, float("nan"), _recur(x, tl.where(overflows, 0, degree), first, NEXT))


@polynomial
@triton.jit
def hermite_polynomial_h(x, n):
    return _hermite(x, n, 2 * x, _next_hermite)


@polynomial
@triton.jit
def hermite_polynomial_he(x, n):
    return _hermite(x, n, x, _next_hermite_e)


@triton.jit
def _next_laguerre(x, k, before, value):
    return ((2 * k + (1 - x)) * value - k * before) / (k + 1)


@polynomial
@triton.jit
def laguerre_polynomial_l(x, n):
    return _recur(x, libdevice.trunc(n), 1 - x, _next_laguerre)


@triton.jit
def _next_legendre(x, k, before, value):
    return ((2 * k + 1) * x * value - k * before) / (k + 1)


@polynomial
@triton.jit
def legendre_polynomial_p(x, n):
    return _recur(x, libdevice.trunc(n), x, _next_legendre)
