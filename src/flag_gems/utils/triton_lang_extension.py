"""Device functions. Program ids have 64 bits, so that the offsets computed from them do not wrap."""

import triton
import triton.language as tl

from flag_gems.engines.maths import libdevice, winner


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
def minimum_with_index_tie_break_right(a_value, a_index, b_value, b_index):
    return winner(b_value, b_index, a_value, a_index, a_value < b_value)


@triton.jit
def maximum_with_index_tie_break_right(a_value, a_index, b_value, b_index):
    return winner(b_value, b_index, a_value, a_index, a_value > b_value)
