"""The part of the chunked recurrence that needs no state, for one gate a head. One program takes one chunk of a head.

With G the running sum of g in the chunk, and W[i, j] = exp(G[i] - G[j]) * beta[j]:

    scores  = lower(Q K^T * W)
    inverse = (I + strictly_lower(K K^T * W))^-1        the UT transform (Yang et al. 2024, arXiv:2406.06484)

The L2 norms of q and k are factors of rows and columns, so normalised copies are never written.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.fused.recurrence import tiles
from flag_gems.fused.recurrence.tiles import chunk_span, clamp_gate, dot, inverse_norms, load_scalars, load_tile


@triton.jit
def crosses_middle(row, column, half):
    """Whether `row` is in the second half, and `column` in the first, of one aligned block of 2 * `half` tokens."""
    return ((row ^ column) < 2 * half) & ((row & ~column & half) != 0)


@triton.jit
def unit_lower_inverse(lower, DTYPE: tl.constexpr):
    """(I + lower)^-1, by doubling the diagonal blocks: [[A, 0], [C, B]]^-1 = [[A^-1, 0], [-B^-1 C A^-1, B^-1]].

    No term is larger than the inverse's own entries, whereas a Neumann series overflows on repeated keys. Those
    entries are about 1 at most, so float16 operands have the range, and three more bits than bfloat16.
    """
    CHUNK: tl.constexpr = lower.shape[0]
    OPERAND: tl.constexpr = tl.float32 if DTYPE == tl.float32 else tl.float16
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(crosses_middle(row, column, 1), -lower, 0.0))
    negated = (-lower).to(OPERAND)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            blocks = inverse.to(OPERAND)
            corner = tl.where(crosses_middle(row, column, 1 << level), dot(blocks, negated), 0.0)
            inverse = dot(corner.to(OPERAND), blocks, inverse)
    return inverse


@triton.jit
def gems_recurrence_prepare(inverse, scores, factors, q, k, g, beta, scale, cu_seqlens, sizes, form):
    CHUNK: tl.constexpr = form.CHUNK
    slot, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    batch, first, count = chunk_span(slot, cu_seqlens, sizes, CHUNK)
    token, channel = tl.arange(0, CHUNK), tl.arange(0, form.BLOCK_K)[None, :]
    row, column = token[:, None], token[None, :]
    queries = load_tile(q, batch, first, head // sizes.group, count, row, channel, form.K)
    keys = load_tile(k, batch, first, head // sizes.group, count, row, channel, form.K)
    gates = clamp_gate(load_scalars(g, batch, first, head, count, token))
    strength = load_scalars(beta, batch, first, head, count, token)
    log_decay = tl.cumsum(gates, 0)
    total = tl.sum(tl.where(token == CHUNK - 1, log_decay, 0.0))
    q_scale = inverse_norms(queries, form.L2NORM) * tl.cast(scale, tl.float32)
    k_scale = inverse_norms(keys, form.L2NORM)

    index = tl.program_id(0).to(tl.int64)
    own = factors + index * (tiles.FACTORS * CHUNK) + token
    tl.store(own + tiles.Q_READ * CHUNK, tl.exp(log_decay) * q_scale)
    tl.store(own + tiles.K_READ * CHUNK, tl.exp(log_decay) * k_scale)
    tl.store(own + tiles.K_WRITE * CHUNK, tl.exp(total - log_decay) * k_scale * strength)
    tl.store(own + tiles.DECAY * CHUNK, tl.exp(log_decay))
    tl.store(own + tiles.LOG_DECAY * CHUNK, log_decay)
    tl.store(own + tiles.Q_SCALE * CHUNK, q_scale)
    tl.store(own + tiles.K_SCALE * CHUNK, k_scale)
    tl.store(own + tiles.BETA * CHUNK, strength)

    square = index * (CHUNK * CHUNK) + (row * CHUNK + column)
    weights = tl.exp(log_decay[:, None] - log_decay[None, :]) * (k_scale * strength)[None, :]
    tl.store(scores + square, tl.where(row >= column, dot(queries, keys.T) * weights * q_scale[:, None], 0.0))
    if form.DELTA:
        lower = tl.where(row > column, dot(keys, keys.T) * weights * k_scale[:, None], 0.0)
        tl.store(inverse + square, unit_lower_inverse(lower, keys.dtype))
