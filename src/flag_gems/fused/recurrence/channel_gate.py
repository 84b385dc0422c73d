"""What a gate for each channel of k changes (KDA: Kimi Linear, arXiv:2510.26692). A program takes a chunk of a head.

The decay now sits inside the sum over channels:

    scores[i, j] = beta[j] * sum_c q[i, c] * k[j, c] * exp(G[i, c] - G[j, c])

Splitting it as exp(G[i]) * exp(-G[j]) overflows. So the pairs j < i are grouped by the smallest aligned block of 2, 4,
... CHUNK tokens that holds both. The block's middle lies between them, and the decay is split there, into two factors
of at most 1. Each block size is then one masked matmul, and so are the sums of g from each token to its middle.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.fused.recurrence.gradients import load_state, load_values
from flag_gems.fused.recurrence.prepare import crosses_middle, unit_lower_inverse
from flag_gems.fused.recurrence.tiles import (
    chunk_span,
    clamp_gate,
    dot,
    inverse_norms,
    load_scalars,
    load_tile,
    store_tile,
)
from flag_gems.runtime.planning.operands import Number, TensorSpec

LOG2_E = tl.constexpr(1.4426950408889634)


class Scaling(NamedTuple):
    rows: TensorSpec  # the `scales` of gems_recurrence_channel_prepare
    scale: Number


@triton.jit
def _spans(token, other, half):
    """Whether the gate of `other` is between `token` and the middle of its block of 2 * `half` tokens."""
    return ((token ^ other) < half) & ((other <= token) == ((token & half) != 0))


@triton.jit
def _as_operand(gates, DTYPE: tl.constexpr):
    """Rounding an exponent x to float16 moves exp(x) by less than 2^-12."""
    return gates if DTYPE == tl.float32 else gates.to(tl.float16)


@triton.jit
def _sum_where(mask, terms, acc=None):
    return dot(tl.where(mask, 1.0, 0.0).to(terms.dtype), terms, acc)


@triton.jit
def _decay(mask, gates):
    return tl.exp2(_sum_where(mask, gates) * LOG2_E)


@triton.jit
def _load_channels(x, place, channel, group, form):
    batch, first, head, count = place
    return load_tile(x, batch, first, head // group, count, tl.arange(0, form.CHUNK)[:, None], channel, form.K)


@triton.jit
def _normalised(x, scales, place, channel, sizes, form):
    tile = _load_channels(x, place, channel, sizes.group, form)
    return (tile * scales[:, None]).to(tile.dtype)


@triton.jit
def gems_recurrence_channel_prepare(
    prepared, scales, q_read, k_read, k_write, q, k, g, beta, scale, cu_seqlens, sizes, form, BLOCK: tl.constexpr
):
    """Takes BLOCK channels at a time. `scales` is [slots, heads, 2, CHUNK]: what normalises each row of q and of k."""
    CHUNK: tl.constexpr = form.CHUNK
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    slot, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    batch, first, count = chunk_span(slot, cu_seqlens, sizes, CHUNK)
    place, index = (batch, first, head, count), tl.program_id(0).to(tl.int64)
    token, every = tl.arange(0, CHUNK), tl.arange(0, form.BLOCK_K)[None, :]
    row, column = token[:, None], token[None, :]
    q_scale = inverse_norms(_load_channels(q, place, every, sizes.group, form), form.L2NORM) * tl.cast(
        scale, tl.float32
    )
    k_scale = inverse_norms(_load_channels(k, place, every, sizes.group, form), form.L2NORM)
    tl.store(scales + index * 2 * CHUNK + token, q_scale)
    tl.store(scales + (index * 2 + 1) * CHUNK + token, k_scale)
    strength = load_scalars(beta, batch, first, head, count, token)
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    lower = tl.zeros((CHUNK, CHUNK), tl.float32)
    for block in range(0, form.BLOCK_K, BLOCK):
        channel = block + tl.arange(0, BLOCK)[None, :]
        queries = _normalised(q, q_scale, place, channel, sizes, form)
        keys = _normalised(k, k_scale, place, channel, sizes, form)
        gates = clamp_gate(_load_channels(g, place, channel, 1, form).to(tl.float32))
        tl.store(prepared.factors + index * form.BLOCK_K + channel, tl.exp(tl.sum(gates, 0))[None, :])
        gates = _as_operand(gates, DTYPE)
        decay = _decay(column <= row, gates)
        store_tile(q_read, batch, first, head, count, row, channel, form.K, queries * decay)
        store_tile(k_read, batch, first, head, count, row, channel, form.K, keys * decay)
        decay = _decay(column > row, gates) * strength[:, None]
        store_tile(k_write, batch, first, head, count, row, channel, form.K, keys * decay)
        scores = tl.where(row == column, dot(queries, keys.T, scores), scores)
        for level in range(5 if CHUNK == 32 else 4):
            decay = _decay(_spans(row, column, 1 << level), gates)
            decayed, pairs = (keys * decay).to(DTYPE), crosses_middle(row, column, 1 << level)
            scores = tl.where(pairs, dot((queries * decay).to(DTYPE), decayed.T, scores), scores)
            lower = tl.where(pairs, dot(decayed, decayed.T, lower), lower)
    square = index * (CHUNK * CHUNK) + (row * CHUNK + column)
    tl.store(prepared.scores + square, scores * strength[None, :])
    tl.store(prepared.inverse + square, unit_lower_inverse(lower * strength[None, :], DTYPE))


@triton.jit
def gems_recurrence_channel_gradients(
    grads, grad_out, grad_v, errors, states, grad_states, q, k, g, beta, scaling, cu_seqlens, sizes, form,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """As gradients.py, for BLOCK channels. The gradients of q and k are those after the L2 norm, and `grads.beta` has
    a last dim with each block of channels' part.

    At one block size a token either reads or writes, so one matmul serves both directions.
    """
    CHUNK: tl.constexpr = form.CHUNK
    BLOCKS: tl.constexpr = (form.K + BLOCK - 1) // BLOCK
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    pair, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    head, index = pair % sizes.heads, pair.to(tl.int64)
    batch, first, count = chunk_span(pair // sizes.heads, cu_seqlens, sizes, CHUNK)
    place, token = (batch, first, head, count), tl.arange(0, CHUNK)
    row, column = token[:, None], token[None, :]
    channel = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    strength = load_scalars(beta, batch, first, head, count, token)

    grad_q = tl.zeros((CHUNK, BLOCK), tl.float32)
    grad_read = tl.zeros((CHUNK, BLOCK), tl.float32)  # negated
    grad_write = tl.zeros((CHUNK, BLOCK), tl.float32)
    carried = tl.zeros((CHUNK, BLOCK), tl.float32)
    q_below, k_below = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    q_above, k_above = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, form.V, CHUNK):
        before = load_state(states + index * (form.V * form.K), start + token, channel, form)
        after = load_state(grad_states + index * (form.V * form.K), start + token, channel, form)
        of_out, of_v = (
            load_values(grad_out, place, start + token, form),
            load_values(grad_v, place, start + token, form),
        )
        error = load_values(errors, place, start + token, form)
        carried += before.to(tl.float32) * after.to(tl.float32)
        grad_q, grad_read = dot(of_out, before, grad_q), dot(of_v, before, grad_read)
        grad_write = dot(error, after, grad_write)
        q_below, k_below = dot(of_out, error.T, q_below), dot(of_v, error.T, k_below)
        q_above, k_above = dot(error, of_out.T, q_above), dot(error, of_v.T, k_above)
    # The gradient of each pair's product. Below the diagonal a row is the token that reads, and from the diagonal on
    # the one that writes, whose beta is left out.
    q_pairs = tl.where(row > column, q_below * strength[None, :], q_above)
    k_pairs = tl.where(row > column, k_below * strength[None, :], k_above)
    gates = clamp_gate(_load_channels(g, place, channel, 1, form).to(tl.float32))
    queries = _normalised(q, tl.load(scaling.rows + index * 2 * CHUNK + token), place, channel, sizes, form)
    keys = _normalised(k, tl.load(scaling.rows + (index * 2 + 1) * CHUNK + token), place, channel, sizes, form)
    through_state, gates = tl.sum(carried, 0) * tl.exp(tl.sum(gates, 0)), _as_operand(gates, DTYPE)
    diagonal, strength = tl.sum(tl.where(row == column, q_pairs, 0.0), 1)[:, None], strength[:, None]

    decay = _decay(column <= row, gates)
    grad_q *= decay
    grad_read *= decay
    grad_write *= _decay(column > row, gates)
    grad_g = _sum_where(column >= row, (grad_q * queries - grad_read * keys).to(DTYPE))
    grad_g = _sum_where(column < row, (grad_write * keys * strength).to(DTYPE), grad_g)
    grad_g += through_state[None, :]
    grad_q += diagonal * strength * keys
    grad_write += diagonal * queries
    for level in range(5 if CHUNK == 32 else 4):
        decay = _decay(_spans(row, column, 1 << level), gates)
        reads, pairs = (row >> level & 1) == 1, (row ^ column) >> level == 1
        partners, decayed = tl.where(reads, queries, keys) * decay, keys * decay
        by_queries = dot(tl.where(pairs, q_pairs, 0.0).to(DTYPE), partners.to(DTYPE))
        by_keys = dot(tl.where(pairs, k_pairs, 0.0).to(DTYPE), decayed.to(DTYPE))
        terms = (by_queries * partners - by_keys * decayed) * tl.where(reads, 1.0, strength)
        grad_g = _sum_where(_spans(column, row, 1 << level), terms.to(DTYPE), grad_g)
        read_decay = tl.where(reads, decay, 0.0)
        grad_q += by_queries * read_decay
        grad_read += by_keys * read_decay
        grad_write += (by_queries - by_keys) * (decay - read_decay)

    origin = (tl.cast(batch, tl.int64) * sizes.length + first) * sizes.heads + head
    tile, inside = row * sizes.heads * form.K + channel, (row < count) & (channel < form.K)
    tl.store(grads.g + origin * form.K + tile, grad_g, inside)
    tl.store(grads.q + origin * form.K + tile, grad_q * tl.cast(scaling.scale, tl.float32), inside)
    tl.store(grads.k + origin * form.K + tile, grad_write * strength - grad_read, inside)
    tl.store(grads.beta + (origin + token * sizes.heads) * BLOCKS + block, tl.sum(grad_write * keys, 1), token < count)
