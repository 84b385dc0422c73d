"""Device functions. Program ids have 64 bits, so that the offsets computed from them do not wrap."""

import triton
import triton.language as tl

from flag_gems.engines.maths import libdevice


@triton.jit
def program_id(axis: tl.constexpr):
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def num_programs(axis: tl.constexpr):
    return tl.num_programs(axis).to(tl.int64)


# Not aliases: the compiler finds a target's libdevice only through a kernel's own globals.
@triton.jit
def div_rn(x, y):
    return libdevice.div_rn(x, y)


@triton.jit
def div_rz(x, y):
    return libdevice.div_rz(x, y)


@triton.jit
def fmod(x, y):
    return libdevice.fmod(x, y)


@triton.jit
def trunc(x):
    return libdevice.trunc(x)


@triton.jit
def _choose(a_wins, a, a_index, b, b_index):
    """NaN beats every number, and among equals the later index wins."""
    is_tie = (a == b) | ((a != a) & (b != b))
    takes_a = tl.where(is_tie, a_index > b_index, a_wins | (a != a))
    return tl.where(takes_a, a, b), tl.where(takes_a, a_index, b_index)


@triton.jit
def minimum_with_index_tie_break_right(a_value, a_index, b_value, b_index):
    return _choose(a_value < b_value, a_value, a_index, b_value, b_index)


@triton.jit
def maximum_with_index_tie_break_right(a_value, a_index, b_value, b_index):
    return _choose(a_value > b_value, a_value, a_index, b_value, b_index)
