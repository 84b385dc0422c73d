"""A butterfly network on a block in registers: the shape of a bitonic merge, and of the Walsh-Hadamard transform.

Each stage combines the items whose indices differ in one bit. Doing that between two threads costs several times as
much as within one. So the block is transposed whenever the network moves on to other bits of the index, which then
select among a thread's own registers. An item is a tuple of blocks. THREADS, the program's, affects only speed.
"""

import triton
import triton.language as tl

from flag_gems.runtime.adapters.triton_private import constexpr_function


@constexpr_function
def log2(n):
    return n.bit_length() - 1


@constexpr_function
def _register_bits(size, threads):
    return max((size // threads).bit_length() - 1, 1)


@triton.jit
def transpose(item, A: tl.constexpr, B: tl.constexpr):
    """[A, B, rest] to [B, A, rest]."""
    size: tl.constexpr = item[0].numel
    result = ()
    for i in tl.static_range(len(item)):
        result = result + (item[i].reshape(A, B, size // (A * B)).permute(1, 0, 2).reshape(size),)
    return result


@triton.jit
def pairs(item, DISTANCE: tl.constexpr):
    """The items whose index lacks the bit DISTANCE, and their partners."""
    firsts, seconds = (), ()
    for i in tl.static_range(len(item)):
        first, second = item[i].reshape(item[i].numel // (2 * DISTANCE), 2, DISTANCE).permute(0, 2, 1).split()
        firsts, seconds = firsts + (first,), seconds + (second,)
    return firsts, seconds


@triton.jit
def _stage(item, DISTANCE: tl.constexpr, BIT: tl.constexpr, EXCHANGE: tl.constexpr):
    a, b = pairs(item, DISTANCE)
    a, b = EXCHANGE(a, b, BIT)
    result = ()
    for i in tl.static_range(len(item)):
        result = result + (tl.join(a[i], b[i]).permute(0, 2, 1).reshape(item[i].numel),)
    return result


@triton.jit
def _stages(item, FIRST: tl.constexpr, END: tl.constexpr, BITS: tl.constexpr, EXCHANGE: tl.constexpr):
    """Those of bits END - 1 down to FIRST, with BITS adjacent bits that include them moved to the top."""
    size: tl.constexpr = item[0].numel
    low: tl.constexpr = min(FIRST, log2(size) - BITS)
    item = transpose(item, size >> (low + BITS), 1 << BITS)
    for bit in tl.static_range(END - 1, FIRST - 1, -1):
        item = _stage(item, size >> (low + BITS - bit), bit, EXCHANGE)
    return transpose(item, 1 << BITS, size >> (low + BITS))


@triton.jit
def butterfly(item, RUN: tl.constexpr, THREADS: tl.constexpr, EXCHANGE: tl.constexpr):
    """All stages within each run of RUN items, from the top bit down. `EXCHANGE(a, b, BIT)` gives the new pair."""
    bits: tl.constexpr = _register_bits(item[0].numel, THREADS)
    for end in tl.static_range(log2(RUN), 0, -bits):
        item = _stages(item, max(end - bits, 0), end, bits, EXCHANGE)
    return item
