"""Batcher's bitonic sort, bitonic merge and bitonic top-k, on a block of items (see `keys`) in registers.

A compare-exchange between two threads costs several times one within a thread, and most of `tl.sort`'s are between
threads. Here the block is transposed whenever the network moves on to other bits of the index, so that those bits
select among a thread's own registers. THREADS is the program's number of threads; it affects only speed.
"""

import triton
import triton.language as tl

from flag_gems.ops.sorting.keys import precedes
from flag_gems.runtime.adapters.triton_private import constexpr_function


@constexpr_function
def log2(n):
    return n.bit_length() - 1


@constexpr_function
def _register_bits(size, threads):
    return max((size // threads).bit_length() - 1, 1)


@triton.jit
def _reshape(item, SHAPE: tl.constexpr):
    result = ()
    for i in tl.static_range(len(item)):
        result = result + (item[i].reshape(SHAPE),)
    return result


@triton.jit
def _transpose(item, A: tl.constexpr, B: tl.constexpr):
    """[A, B, rest] to [B, A, rest]."""
    size: tl.constexpr = item[0].numel
    result = ()
    for i in tl.static_range(len(item)):
        result = result + (item[i].reshape(A, B, size // (A * B)).permute(1, 0, 2).reshape(size),)
    return result


@triton.jit
def _pairs(item, DISTANCE: tl.constexpr):
    """The items whose index lacks the bit DISTANCE, and their partners."""
    firsts, seconds = (), ()
    for i in tl.static_range(len(item)):
        first, second = item[i].reshape(item[i].numel // (2 * DISTANCE), 2, DISTANCE).permute(0, 2, 1).split()
        firsts, seconds = firsts + (first,), seconds + (second,)
    return firsts, seconds


@triton.jit
def _select(takes_a, a, b):
    result = ()
    for i in tl.static_range(len(a)):
        result = result + (tl.where(takes_a, a[i], b[i]),)
    return result


@triton.jit
def _exchange(item, DISTANCE: tl.constexpr, BY_ARITHMETIC: tl.constexpr):
    """Float64 items are exchanged by selects and by exact arithmetic in turn, which uses the ALU and FP64 pipes."""
    a, b = _pairs(item, DISTANCE)
    if item[0].dtype == tl.int32:
        low, high = (tl.minimum(a[0], b[0]),), (tl.maximum(a[0], b[0]),)
    elif item[0].dtype == tl.float64 and BY_ARITHMETIC:
        gap = a[0] - b[0]
        excess = gap + tl.abs(gap)
        low, high = (a[0] - 0.5 * excess,), (b[0] + 0.5 * excess,)
    else:
        stays = precedes(a, b)
        low, high = _select(stays, a, b), _select(stays, b, a)
    result = ()
    for i in tl.static_range(len(item)):
        result = result + (tl.join(low[i], high[i]).permute(0, 2, 1).reshape(item[i].numel),)
    return result


@triton.jit
def _exchange_bits(item, FIRST: tl.constexpr, END: tl.constexpr, BITS: tl.constexpr):
    """The exchanges on bits END - 1 down to FIRST, with BITS adjacent bits that include them moved to the top."""
    size: tl.constexpr = item[0].numel
    low: tl.constexpr = min(FIRST, log2(size) - BITS)
    item = _transpose(item, size >> (low + BITS), 1 << BITS)
    for bit in tl.static_range(END - 1, FIRST - 1, -1):
        item = _exchange(item, size >> (low + BITS - bit), bit % 2 == 0)
    return _transpose(item, 1 << BITS, size >> (low + BITS))


@triton.jit
def merge(item, RUN: tl.constexpr, THREADS: tl.constexpr):
    """Bitonic merge: sorts each run of RUN items, which must be a bitonic sequence."""
    bits: tl.constexpr = _register_bits(item[0].numel, THREADS)
    for end in tl.static_range(log2(RUN), 0, -bits):
        item = _exchange_bits(item, max(end - bits, 0), end, bits)
    return item


@triton.jit
def _invert(item, A: tl.constexpr, B: tl.constexpr):
    """Reverses the order of the items that have just one of the bits A and B in their index."""
    index = tl.arange(0, item[0].numel)
    mask = tl.where(((index & A) != 0) != ((index & B) != 0), -1, 0)
    result = ()
    for i in tl.static_range(len(item)):
        if item[i].dtype == tl.float64:
            sign = (mask & -(2**31)).to(tl.int64) << 32
            result = result + ((item[i].to(tl.int64, bitcast=True) ^ sign).to(tl.float64, bitcast=True),)
        else:
            result = result + (item[i] ^ mask,)
    return result


@triton.jit
def _better_half(item, KEEP: tl.constexpr):
    """The KEEP smallest of an ascending and a descending run of KEEP items, as a bitonic sequence."""
    a, b = _pairs(item, KEEP)
    return _reshape(_select(precedes(a, b), a, b), (a[0].numel,))


@triton.jit
def as_loaded(item, VECTOR: tl.constexpr, THREADS: tl.constexpr):
    """Renumbers one line, loaded VECTOR elements at a time, so that each thread's items are adjacent without moving."""
    size: tl.constexpr = item[0].numel
    return _reshape(_transpose(item, max(size // (THREADS * VECTOR), 1), THREADS), (1, size))


@triton.jit
def sort(item, KEEP: tl.constexpr, THREADS: tl.constexpr):
    """[lines, n] to [lines, KEEP]: the first KEEP items of each line, in order. KEEP is at least 2."""
    lines: tl.constexpr = item[0].shape[0]
    n: tl.constexpr = item[0].shape[1]
    flat = _reshape(item, (lines * n,))
    for level in tl.static_range(1, log2(KEEP) + 1):  # inverting every second run makes it descend
        flat = merge(_invert(flat, (1 << (level - 1)) & ~1, 1 << level if level < log2(n) else 0), 1 << level, THREADS)
    for left in tl.static_range(log2(n // KEEP) - 1, -1, -1):
        flat = _better_half(_invert(flat, KEEP, 0), KEEP)
        flat = merge(_invert(flat, KEEP if left > 0 else 0, 0), KEEP, THREADS)
    return _reshape(flat, (lines, KEEP))
