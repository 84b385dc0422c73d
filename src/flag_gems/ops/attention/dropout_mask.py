"""Attention dropout. Philox gives each head a key, and a hash of (key, query, key position) decides each weight.

The mask does not depend on the tiling, so the backward kernels regenerate it. So does `reference.py`, in PyTorch.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.random_kernels import seed_and_offset
from flag_gems.runtime.planning.operands import Number, Opaque, RandomState


class Dropout(NamedTuple):
    probability: Number
    state: Opaque  # two int64s, the seed and the offset, which the forward pass writes and the backward pass reads
    generator: RandomState | Literal[False]  # where the forward pass gets them


@triton.jit
def _head_key(seed, offset, flat_head):
    """Two random words: block `offset / 4` of the Philox subsequence `flat_head`."""
    block = offset >> 2
    low, high, head = block.to(tl.uint32), (block >> 32).to(tl.uint32), flat_head.to(tl.uint32)
    first, second, _, _ = tl.philox(seed, low, high, head, head * 0)
    return first, second


@triton.jit
def new_key(dropout, flat_head):
    """A head's key in the forward pass, or zeros without dropout. Program 0 saves the generator's state."""
    if dropout is False:
        return flat_head * 0, flat_head * 0
    else:
        seed, offset = seed_and_offset(dropout.generator)
        if tl.program_id(0) == 0:
            tl.store(dropout.state, seed)
            tl.store(dropout.state + 1, offset)
        return _head_key(seed, offset, flat_head)


@triton.jit
def saved_key(dropout, flat_head):
    if dropout is False:
        return flat_head * 0, flat_head * 0
    else:
        return _head_key(tl.load(dropout.state), tl.load(dropout.state + 1), flat_head)


@triton.jit
def _fmix32(x):
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def apply(values, dropout, key, rows, columns):
    """Zeroes the dropped `values`, and scales the rest by 1 / (1 - probability)."""
    row_key, column_key = key
    bits = _fmix32(_fmix32(rows.to(tl.uint32) + row_key) ^ _fmix32(columns.to(tl.uint32) ^ column_key))
    threshold = (dropout.probability * 16777216.0).to(tl.uint32)
    gain = (1 / (1 - dropout.probability)).to(values.dtype)
    return tl.where(bits >> 8 >= threshold, values * gain, 0.0)
