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
    seed: Opaque  # an int64, which the forward pass writes and the backward pass reads
    offset: Opaque  # likewise
    generator: RandomState | Literal[False]  # where the forward pass gets them
    is_cudnns: bool  # the mask is cuDNN's and not this file's. Only an architecture's own kernels can draw it


@triton.jit
def load_state(dropout):
    """(seed, offset), or an empty tuple without dropout. In the forward pass, program 0 also saves them."""
    if dropout is False:
        return ()
    elif dropout.generator is False:
        return tl.load(dropout.seed), tl.load(dropout.offset)
    else:
        seed, offset = seed_and_offset(dropout.generator)
        if tl.program_id(0) == 0:
            tl.store(dropout.seed, seed)
            tl.store(dropout.offset, offset)
        return seed, offset


@triton.jit
def head_key(state, flat_head):
    """Two random words: block `offset / 4` of the Philox subsequence `flat_head`."""
    seed, offset = state
    block = offset >> 2
    low, high, head = block.to(tl.uint32), (block >> 32).to(tl.uint32), flat_head.to(tl.uint32)
    first, second, _, _ = tl.philox(seed, low, high, head, head * 0)
    return first, second


@triton.jit
def load_key(dropout, flat_head):
    """`head_key`, or zeros without dropout."""
    if dropout is False:
        return flat_head * 0, flat_head * 0
    else:
        return head_key(load_state(dropout), flat_head)


@triton.jit
def _fmix32(x):
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def is_kept(dropout, key, rows, columns):
    row_key, column_key = key
    bits = _fmix32(_fmix32(rows.to(tl.uint32) + row_key) ^ _fmix32(columns.to(tl.uint32) ^ column_key))
    return bits >> 8 >= (dropout.probability * 16777216.0).to(tl.uint32)


@triton.jit
def apply(values, dropout, key, rows, columns):
    """Zeroes the dropped `values`, and scales the rest by 1 / (1 - probability)."""
    gain = (1 / (1 - dropout.probability)).to(values.dtype)
    return tl.where(is_kept(dropout, key, rows, columns), values * gain, 0.0)
