"""Batcher's bitonic sort, bitonic merge and bitonic top-k, on a block of items (see `keys`) in registers.

Each merge is a `butterfly` network, which keeps compare-exchanges within threads; most of `tl.sort`'s are between
threads. THREADS is the program's number of threads; it affects only speed.
"""

import triton
import triton.language as tl

from flag_gems.engines.butterfly import butterfly, log2, pairs, transpose
from flag_gems.ops.sorting.keys import precedes


@triton.jit
def _reshape(item, SHAPE: tl.constexpr):
    result = ()
    for i in tl.static_range(len(item)):
        result = result + (item[i].reshape(SHAPE),)
    return result


@triton.jit
def _select(takes_a, a, b):
    result = ()
    for i in tl.static_range(len(a)):
        result = result + (tl.where(takes_a, a[i], b[i]),)
    return result


@triton.jit
def _compare_exchange(a, b, BIT: tl.constexpr):
    """Float64 items are exchanged by selects and by exact arithmetic in turn, which uses the ALU and FP64 pipes."""
    if a[0].dtype == tl.int32:
        low, high = (tl.minimum(a[0], b[0]),), (tl.maximum(a[0], b[0]),)
    elif a[0].dtype == tl.float64 and BIT % 2 == 0:
        gap = a[0] - b[0]
        excess = gap + tl.abs(gap)
        low, high = (a[0] - 0.5 * excess,), (b[0] + 0.5 * excess,)
    else:
        stays = precedes(a, b)
        low, high = _select(stays, a, b), _select(stays, b, a)
    return low, high


@triton.jit
def merge(item, RUN: tl.constexpr, THREADS: tl.constexpr):
    """Bitonic merge: sorts each run of RUN items, which must be a bitonic sequence."""
    return butterfly(item, RUN, THREADS, _compare_exchange)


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
    a, b = pairs(item, KEEP)
    return _reshape(_select(precedes(a, b), a, b), (a[0].numel,))


@triton.jit
def as_loaded(item, VECTOR: tl.constexpr, THREADS: tl.constexpr):
    """Renumbers one line, loaded VECTOR elements at a time, so that each thread's items are adjacent without moving."""
    size: tl.constexpr = item[0].numel
    return _reshape(transpose(item, max(size // (THREADS * VECTOR), 1), THREADS), (1, size))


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
