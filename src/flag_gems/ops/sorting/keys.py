"""Sort keys: values mapped to integers with the same order, as in a radix sort, and packed with their positions.

An item is a key and a tag, which holds the position. Items are distinct, so any sort of them is stable. An item is a
tuple of words that compare lexicographically: one word if the tag fits below the key's bits, and otherwise two. The
word may be a float64 that holds an integer, on GPUs whose FP64 pipeline is as fast as the integer one beside it.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.lines import start_of
from flag_gems.runtime.adapters.triton_private import constexpr_function
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec


def check_length(length: int) -> None:
    supported(length <= 2**30, "a dim of more than 2**30 elements")


def word_types(p: PlanBuilder, x: TensorSpec, length: int) -> tuple[torch.dtype, ...]:
    check_length(length)
    if x.itemsize == 8:
        return torch.int64, torch.int32
    if x.itemsize <= 2 and length <= 2**15:
        return (torch.int32,)
    return (torch.float64 if length <= 2**19 and p.config("sort_items", dict(DOUBLES=0))["DOUBLES"] else torch.int64,)


def flip_for(descending: bool) -> Opaque:
    """What keys are xor-ed with. It is a run-time value, so that both directions share a compiled kernel."""
    return Opaque(-1 if descending else 0)


@constexpr_function
def signed_type(bits):
    return {16: tl.int16, 32: tl.int32, 64: tl.int64}[bits]


@triton.jit
def key_of(x):
    """int32 or int64. Every NaN is the greatest, and the two zeros are equal."""
    width: tl.constexpr = x.dtype.primitive_bitwidth
    if x.dtype.is_floating():
        largest: tl.constexpr = 2 ** (width - 1) - 1
        bits = x.to(signed_type(width), bitcast=True).to(tl.int64 if width == 64 else tl.int32)
        return tl.where(x != x, largest, tl.where(bits < 0, -(bits & largest), bits))
    else:
        return x.to(tl.int64 if width == 64 else tl.int32)


@triton.jit
def unsigned(key, BITS: tl.constexpr):
    """A key of BITS bits, counted from the lowest."""
    return key.to(tl.uint64 if BITS == 64 else tl.uint32, bitcast=True) + 2 ** (BITS - 1)


@triton.jit
def tag_of(x, position):
    """`2 * position + sign bit`. The sign restores -0.0, which has the same key as 0.0."""
    tag = tl.broadcast_to(position.to(tl.int32) * 2, x.shape)
    if x.dtype.is_floating():
        tag |= (x.to(signed_type(x.dtype.primitive_bitwidth), bitcast=True) < 0).to(tl.int32)
    return tag


@triton.jit
def _value_of(key, tag, dtype: tl.constexpr):
    if dtype.is_floating():
        bits = tl.abs(key) | (tag.to(key.dtype) << (dtype.primitive_bitwidth - 1))
        return bits.to(signed_type(dtype.primitive_bitwidth)).to(dtype, bitcast=True)
    else:
        return key.to(dtype)


@triton.jit
def worst_key(key, WORD: tl.constexpr):
    """The key for padding. Padding has the highest positions, so it also loses ties."""
    return tl.full((), 2**63 - 1 if key.dtype == tl.int64 else 2**15 - 1 if WORD == tl.int32 else 2**31 - 1, key.dtype)


@triton.jit
def pack(key, tag, inside, WORD: tl.constexpr):
    """WORD is the type of the item's first word."""
    key = tl.where(inside, key, worst_key(key, WORD))
    if key.dtype == tl.int64:
        return key, tag
    elif WORD == tl.float64:  # 2**52 + (key + 2**31) * 2**20 + tag
        high = (key >> 12) + 0x43380000
        low = (key << 20) | tag
        return (((high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)).to(tl.float64, bitcast=True),)
    elif WORD == tl.int64:
        return ((key.to(tl.int64) << 32) | tag.to(tl.uint32).to(tl.int64),)
    else:
        return ((key << 16) | tag,)


@triton.jit
def load(x, line, position, inside, flip, WORD: tl.constexpr):
    element = tl.load(start_of(x, line) + position * x.step, inside)
    return pack(key_of(element) ^ flip, tag_of(element, position), inside, WORD)


@triton.jit
def unpack(item):
    if len(item) == 2:
        return item[0], item[1]
    elif item[0].dtype == tl.float64:
        bits = item[0].to(tl.int64, bitcast=True)
        return (bits >> 20).to(tl.int32) ^ -(2**31), bits.to(tl.int32) & 0xFFFFF
    elif item[0].dtype == tl.int64:
        return (item[0] >> 32).to(tl.int32), item[0].to(tl.int32)
    else:
        return item[0] >> 16, item[0] & 0xFFFF


@triton.jit
def precedes(a, b):
    if len(a) == 1:
        return a[0] < b[0]
    else:
        return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


@triton.jit
def targets(values, indices, line, rank):
    return start_of(values, line) + rank * values.step, start_of(indices, line) + rank * indices.step


@triton.jit
def value_and_index(item, flip, dtype: tl.constexpr):
    """A NaN keeps its sign, but not its payload."""
    key, tag = unpack(item)
    return _value_of(key ^ flip.to(key.dtype), tag, dtype), (tag >> 1).to(tl.int64)


@triton.jit
def write(pointers, item, flip, mask):
    """Stores items at their `targets`."""
    values, indices = pointers
    value, index = value_and_index(item, flip, values.dtype.element_ty)
    tl.store(values, value, mask)
    tl.store(indices, index, mask)
