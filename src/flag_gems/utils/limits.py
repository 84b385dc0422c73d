"""The ends of a dtype's range, which a kernel pads a minimum or a maximum with."""

import triton
import triton.language as tl


@triton.jit
def get_dtype_max(dtype: tl.constexpr):
    if dtype.is_floating():
        return float("inf")
    elif dtype.is_int_signed():
        return (1 << (dtype.primitive_bitwidth - 1)) - 1
    else:
        return (1 << dtype.primitive_bitwidth) - 1


@triton.jit
def get_dtype_min(dtype: tl.constexpr):
    if dtype.is_floating():
        return float("-inf")
    elif dtype.is_int_signed():
        return -(1 << (dtype.primitive_bitwidth - 1))
    else:
        return 0
