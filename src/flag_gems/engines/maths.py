"""Scalar device functions that behave as stock's do where Triton's own differ. Floats are float32 or float64."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

__all__ = [
    "convert", "copysign", "divide", "divide_for", "exp_for", "libdevice", "maximum", "minimum", "negate", "round_to",
    "sigmoid_for", "signbit", "sqrt", "winner",
]  # fmt: skip


@triton.jit
def convert(x, dtype: tl.constexpr):
    """`x.to(dtype)` by way of the same intermediate types as stock, so that it rounds alike."""
    if x.dtype != dtype:
        if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32:
            x = x.to(tl.float32)
        if dtype.is_floating() and dtype.primitive_bitwidth < 32:
            x = x.to(tl.float32)
        elif dtype == tl.uint8 and x.dtype.is_floating():
            x = x.to(tl.int64)
        elif (dtype == tl.int8 or dtype == tl.int16) and x.dtype.is_floating():
            x = x.to(tl.int32)
        x = x.to(dtype)
    return x


@triton.jit
def divide(a, b):
    """Correctly rounded. Triton's float32 `/` can be off by two units in the last place."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def sqrt(x):
    """Correctly rounded, which `tl.sqrt` of float32 is not."""
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def negate(x):
    """Flips the sign of zero too. Triton's `-x` is `0 - x`."""
    if x.dtype.is_floating():
        return x * -1.0
    else:
        return -x


@triton.jit
def maximum(a, b):
    """NaN if either is."""
    if a.dtype == tl.float64:
        return tl.where((a > b) | (a != a), a, b)
    elif a.dtype.is_floating():
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.maximum(a, b)


@triton.jit
def minimum(a, b):
    """NaN if either is."""
    if a.dtype == tl.float64:
        return tl.where((a < b) | (a != a), a, b)
    elif a.dtype.is_floating():
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.minimum(a, b)


@triton.jit
def round_to(x, DTYPE: tl.constexpr):
    """The nearest value of DTYPE, still in the type of `x`."""
    return convert(convert(x, DTYPE), x.dtype)


@triton.jit
def signbit(x):
    if x.dtype == tl.float64:
        return x.to(tl.int64, bitcast=True) < 0
    else:
        return x.to(tl.int32, bitcast=True) < 0


@triton.jit
def copysign(x, sign):
    return tl.where(signbit(sign), negate(tl.abs(x)), tl.abs(x))


# The functions below are as exact as a result of DTYPE needs. For the half types the hardware's approximations do,
# at half the instructions, which is what keeps a kernel that moves two bytes an element bound by memory.


@triton.jit
def exp_for(x, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth < 32:
        return tl.exp(x)
    else:
        return libdevice.exp(x)


@triton.jit
def divide_for(a, b, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth < 32:
        return a / b
    else:
        return divide(a, b)


@triton.jit
def sigmoid_for(x, DTYPE: tl.constexpr):
    return divide_for(tl.full(x.shape, 1, x.dtype), 1 + exp_for(-x, DTYPE), DTYPE)


@triton.jit
def fast_exp(x):
    """Two instructions in a kernel that is compiled to flush denormals, where `tl.exp` takes five."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def winner(a, i, b, j, b_is_better):
    """NaN beats everything, and of two equals the later one wins."""
    is_tie = (a == b) | ((a != a) & (b != b))
    takes_b = tl.where(is_tie, j > i, b_is_better | (b != b))
    return tl.where(takes_b, b, a), tl.where(takes_b, j, i)
