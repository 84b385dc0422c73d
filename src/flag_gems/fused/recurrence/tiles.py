"""What the recurrence's kernels share: their arguments, finding a chunk's tokens, and loading its tiles.

Each chunk has a slot in the buffers that the kernels pass to each other. Without `cu_seqlens` every sequence has
cdiv(length, CHUNK) slots. With it, sequence n starts at slot cu_seqlens[n] // CHUNK + n. The host then knows the
number of slots without reading the lengths, and a sequence has at most one slot with no tokens.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

L2_EPS = tl.constexpr(1e-6)
LOWEST_GATE = tl.constexpr(-110.0)  # exp() of it is 0 in float32, and unlike -inf it can be summed and subtracted

# The rows of `factors`, which is [slots, heads, FACTORS, CHUNK] in float32. G is the chunk's running sum of g.
Q_READ = tl.constexpr(0)  # exp(G) * Q_SCALE
K_READ = tl.constexpr(1)  # exp(G) * K_SCALE
K_WRITE = tl.constexpr(2)  # exp(G[-1] - G) * K_SCALE * beta
DECAY = tl.constexpr(3)  # exp(G)
LOG_DECAY = tl.constexpr(4)  # G
Q_SCALE = tl.constexpr(5)  # scale / |q|
K_SCALE = tl.constexpr(6)  # 1 / |k|
BETA = tl.constexpr(7)
FACTORS = tl.constexpr(8)


class Heads(NamedTuple):
    """A [batch, tokens, heads] tensor, or a [batch, tokens, heads, dim] one whose last stride is 1."""

    data: TensorSpec
    batch_stride: int
    token_stride: int
    head_stride: int


class State(NamedTuple):
    """A [sequences, heads, K, V] tensor."""

    data: TensorSpec
    sequence_stride: int
    head_stride: int
    key_stride: int
    value_stride: int


class Sizes(NamedTuple):
    sequences: int
    length: int  # of a row of the batch
    heads: int  # of v
    group: int  # heads of v for each head of q and k


class Form(NamedTuple):
    """The compile-time constants of a call."""

    CHUNK: Constant
    K: Constant
    V: Constant
    BLOCK_K: Constant  # K, padded to a power of two
    DELTA: Constant  # False for Mamba-2, which writes v itself
    L2NORM: Constant
    PER_CHANNEL: Constant  # g has a value for each channel of k, as in KDA
    # Only token by token:
    SIGMOID_BETA: Constant = constant(False)  # beta comes as a logit
    BLOCK_V: Constant = constant(0)


@triton.jit
def dot(a, b, acc=None):
    if acc is None:  # Triton 3.3 cannot hand None on
        return tl.dot(a, b, input_precision="ieee")
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def sequence_span(sequence, cu_seqlens, sizes):
    """A sequence's row of the batch, its first token, and the token after its last."""
    if cu_seqlens is None:
        return sequence, 0, sizes.length
    else:
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), sizes.length).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1), start), sizes.length).to(tl.int32)
        return 0, start, end


@triton.jit
def sequence_slots(sequence, start, end, cu_seqlens, CHUNK: tl.constexpr):
    """A sequence's first slot, and how many it has."""
    if cu_seqlens is None:
        count = tl.cdiv(end, CHUNK)
        return sequence * count, count
    else:
        return start // CHUNK + sequence, end // CHUNK - start // CHUNK + 1


@triton.jit
def chunk_span(slot, cu_seqlens, sizes, CHUNK: tl.constexpr):
    """A slot's row of the batch, its first token, and the number of tokens from there to the end of its sequence."""
    if cu_seqlens is None:
        sequence = slot // tl.cdiv(sizes.length, CHUNK)
    else:
        sequence = 0
        above = sizes.sequences
        while above - sequence > 1:
            middle = (sequence + above) // 2
            is_before = tl.load(cu_seqlens + middle) // CHUNK + middle <= slot
            sequence = tl.where(is_before, middle, sequence)
            above = tl.where(is_before, above, middle)
    batch, start, end = sequence_span(sequence, cu_seqlens, sizes)
    first_slot, _ = sequence_slots(sequence, start, end, cu_seqlens, CHUNK)
    first = start + tl.maximum(slot - first_slot, 0) * CHUNK
    return batch, first, end - first


@triton.jit(debug=True)
def gems_recurrence_check_lengths(cu_seqlens, sizes, BLOCK: tl.constexpr):
    sequence = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), sizes.sequences - 1)
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    covers = ((sequence > 0) | (start == 0)) & ((sequence < sizes.sequences - 1) | (end == sizes.length))
    tl.device_assert(covers & (start <= end), "cu_seqlens must rise from 0 to the number of tokens")


@triton.jit
def token_pointer(x, batch, token, head):
    offset = tl.cast(batch, tl.int64) * x.batch_stride + tl.cast(token, tl.int64) * x.token_stride
    return x.data + offset + tl.cast(head, tl.int64) * x.head_stride


@triton.jit
def state_pointers(state, sequence, head, key, value):
    start = state.data + sequence.to(tl.int64) * state.sequence_stride + head.to(tl.int64) * state.head_stride
    return start + key * state.key_stride + value * state.value_stride


@triton.jit
def load_tile(x, batch, first, head, count, token, column, WIDTH: tl.constexpr):
    """`token` and `column` broadcast to the tile, either way round. Zero past `count` tokens or WIDTH columns."""
    pointers = token_pointer(x, batch, first, head) + (token * x.token_stride + column)
    return tl.load(pointers, (token < count) & (column < WIDTH), other=0.0)


@triton.jit
def store_tile(x, batch, first, head, count, token, column, WIDTH: tl.constexpr, tile):
    pointers = token_pointer(x, batch, first, head) + (token * x.token_stride + column)
    tl.store(pointers, tile, (token < count) & (column < WIDTH))


@triton.jit
def load_scalars(x, batch, first, head, count, token):
    pointers = token_pointer(x, batch, first, head) + token * x.token_stride
    return tl.load(pointers, token < count, other=0.0).to(tl.float32)


@triton.jit
def clamp_gate(g):
    return tl.where(g < LOWEST_GATE, LOWEST_GATE, g)


@triton.jit
def inverse_norms(x, L2NORM: tl.constexpr):
    """What normalises each row. It is 0 for a row of zeros, where 1 / sqrt(eps) could overflow a float16 operand."""
    if L2NORM:
        squares = tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
        return tl.where(squares == 0, 0.0, tl.rsqrt(squares + L2_EPS))
    else:
        return tl.full((x.shape[0],), 1.0, tl.float32)


@triton.jit
def l2norm_backward(grad, x):
    x = x.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x, 1) + L2_EPS)
    return (grad - x * (tl.sum(grad * x, 1) * inverse * inverse)[:, None]) * inverse[:, None]


@triton.jit
def softplus(x):
    return tl.where(x > 20, x, libdevice.log1p(libdevice.exp(x)))
