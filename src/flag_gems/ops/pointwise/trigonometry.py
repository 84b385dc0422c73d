"""Circular and hyperbolic functions."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from packaging.version import Version

from flag_gems.engines import maths
from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import float_function


@float_function()
@triton.jit
def sin(x):
    return libdevice.sin(x)


@float_function()
@triton.jit
def cos(x):
    return libdevice.cos(x)


@float_function()
@triton.jit
def tan(x):
    return libdevice.tan(x)


@float_function()
@triton.jit
def asin(x):
    return libdevice.asin(x)


@float_function()
@triton.jit
def acos(x):
    return libdevice.acos(x)


@float_function()
@triton.jit
def atan(x):
    return libdevice.atan(x)


@float_function()
@triton.jit
def sinh(x):
    return libdevice.sinh(x)


@float_function()
@triton.jit
def cosh(x):
    return libdevice.cosh(x)


@float_function()
@triton.jit
def tanh(x, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth < 32:
        return tl.where(tl.abs(x) < 0.04, x * (1 - x * x * (1 / 3)), 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))
    else:
        return libdevice.tanh(x)


@float_function()
@triton.jit
def asinh(x):
    return libdevice.asinh(x)


@float_function()
@triton.jit
def acosh(x):
    return libdevice.acosh(x)


@float_function()
@triton.jit
def atanh(x):
    return libdevice.atanh(x)


@float_function()
@triton.jit
def atan2(y, x):
    return libdevice.atan2(y, x)


_NEGATIVE_ZERO_HAS_ANGLE_PI = tl.constexpr(Version(torch.__version__).release >= (2, 16))


@float_function(dtypes=(torch.float32, torch.float64))
@triton.jit
def angle(x):
    is_negative = maths.signbit(x) if _NEGATIVE_ZERO_HAS_ANGLE_PI else x < 0
    return tl.where(x != x, x, tl.where(is_negative, tl.full(x.shape, 3.141592653589793, x.dtype), 0))


@float_function()
@triton.jit
def deg2rad(x):
    return x * 0.017453292519943295


@float_function()
@triton.jit
def rad2deg(x):
    return x * 57.29577951308232


@float_function()
@triton.jit
def sinc(x):
    turn = x * 3.141592653589793
    return tl.where(x == 0, 1, maths.divide(libdevice.sin(turn), turn))
