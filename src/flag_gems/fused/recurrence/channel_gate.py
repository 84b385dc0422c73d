"""What a gate for each channel of k changes (KDA: Kimi Linear, arXiv:2510.26692). A program takes a chunk of a head.

The decay now sits inside the sum over channels:

    scores[i, j] = beta[j] * sum_c q[i, c] * k[j, c] * exp(G[i, c] - G[j, c])

Splitting it as exp(G[i]) * exp(-G[j]) overflows. So the pairs j < i are grouped by the smallest aligned block of 2, 4,
... CHUNK tokens that holds both. The block's middle lies between them, and the decay is split there, into two factors
of at most 1. Each block size is then one masked matmul, and so are the sums of g from each token to its middle.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.fused.recurrence.gradients import load_state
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


@triton.jit
def _spans(token, other, half):
    """Whether the gate of `other` is between `token` and the middle of its block of 2 * `half` tokens."""
    return ((token ^ other) < half) & ((other <= token) == ((token & half) != 0))


@triton.jit
def _as_operand(gates, DTYPE: tl.constexpr):
    """Rounding an exponent x to float16 moves exp(x) by less than 2^-12."""
    return gates if DTYPE == tl.float32 else gates.to(tl.float16)


@triton.jit
def _decay(mask, gates):
    return tl.exp(dot(tl.where(mask, 1.0, 0.0).to(gates.dtype), gates))


@triton.jit
def _scales(q, k, scale, place, sizes, form):
    """What normalises and scales each row of q and k."""
    batch, first, head, count = place
    row, channel = tl.arange(0, form.CHUNK)[:, None], tl.arange(0, form.BLOCK_K)[None, :]
    queries = load_tile(q, batch, first, head // sizes.group, count, row, channel, form.K)
    keys = load_tile(k, batch, first, head // sizes.group, count, row, channel, form.K)
    return inverse_norms(queries, form.L2NORM) * tl.cast(scale, tl.float32), inverse_norms(keys, form.L2NORM)


@triton.jit
def gems_recurrence_channel_prepare(
    prepared, q_read, k_read, k_write, q, k, g, beta, scale, cu_seqlens, sizes, form, BLOCK: tl.constexpr
):
    """Takes BLOCK channels at a time."""
    CHUNK: tl.constexpr = form.CHUNK
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    slot, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    batch, first, count = chunk_span(slot, cu_seqlens, sizes, CHUNK)
    index = tl.program_id(0).to(tl.int64)
    token = tl.arange(0, CHUNK)
    row, column = token[:, None], token[None, :]
    q_scale, k_scale = _scales(q, k, scale, (batch, first, head, count), sizes, form)
    written = k_scale * load_scalars(beta, batch, first, head, count, token)
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    lower = tl.zeros((CHUNK, CHUNK), tl.float32)
    for block in range(0, form.BLOCK_K, BLOCK):
        channel = block + tl.arange(0, BLOCK)[None, :]
        queries = load_tile(q, batch, first, head // sizes.group, count, row, channel, form.K)
        keys = load_tile(k, batch, first, head // sizes.group, count, row, channel, form.K)
        gates = clamp_gate(load_tile(g, batch, first, head, count, row, channel, form.K).to(tl.float32))
        tl.store(prepared.factors + index * form.BLOCK_K + channel, tl.exp(tl.sum(gates, 0))[None, :])
        gates = _as_operand(gates, DTYPE)
        decay = _decay(column <= row, gates)
        store_tile(q_read, batch, first, head, count, row, channel, form.K, queries * decay * q_scale[:, None])
        store_tile(k_read, batch, first, head, count, row, channel, form.K, keys * decay * k_scale[:, None])
        decay = _decay(column > row, gates)
        store_tile(k_write, batch, first, head, count, row, channel, form.K, keys * decay * written[:, None])
        scores += tl.where(row == column, tl.sum(queries.to(tl.float32) * keys.to(tl.float32), 1)[:, None], 0.0)
        half = 1
        while half < CHUNK:
            decay = _decay(_spans(row, column, half), gates)
            decayed = (keys * decay).to(DTYPE)
            pairs = crosses_middle(row, column, half)
            scores += tl.where(pairs, dot((queries * decay).to(DTYPE), decayed.T), 0.0)
            lower += tl.where(pairs, dot(decayed, decayed.T), 0.0)
            half *= 2
    square = index * (CHUNK * CHUNK) + (row * CHUNK + column)
    tl.store(prepared.scores + square, scores * q_scale[:, None] * written[None, :])
    tl.store(prepared.inverse + square, unit_lower_inverse(lower * k_scale[:, None] * written[None, :], DTYPE))


@triton.jit
def _pair_gradients(grad, errors, place, sign, read_scale, write_scale, form, BLOCK_V: tl.constexpr):
    """The gradient of each pair's score, and apart from it the diagonal. Below the diagonal a row is the token that
    reads, and above it the one that writes. Each entry has the scale of its column's token."""
    batch, first, head, count = place
    row, column = tl.arange(0, form.CHUNK)[:, None], tl.arange(0, form.CHUNK)[None, :]
    below = tl.zeros((form.CHUNK, form.CHUNK), tl.float32)
    above = tl.zeros((form.CHUNK, form.CHUNK), tl.float32)
    for block in range(0, form.V, BLOCK_V):
        value = block + tl.arange(0, BLOCK_V)[None, :]
        upstream = load_tile(grad, batch, first, head, count, row, value, form.V)
        error = load_tile(errors, batch, first, head, count, row, value, form.V)
        below = dot(upstream, error.T, below)
        above = dot(error, upstream.T, above)
    pairs = sign * tl.where(row > column, below * write_scale[None, :], above * read_scale[None, :])
    return pairs.to(grad.data.dtype.element_ty), tl.sum(tl.where(row == column, below, 0.0), 1)


@triton.jit
def _sum_where(mask, terms, acc, DTYPE: tl.constexpr):
    return dot(tl.where(mask, 1.0, 0.0).to(DTYPE), terms.to(DTYPE), acc)


@triton.jit
def gems_recurrence_channel_gradients(
    grads, grad_out, grad_v, errors, states, grad_states, q, k, g, beta, scale, cu_seqlens, sizes, form,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """As gradients.py, BLOCK channels at a time. The gradients of q and k are those after the L2 norm.

    At one block size a token either reads or writes, so one matmul serves both directions.
    """
    CHUNK: tl.constexpr = form.CHUNK
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    slot, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    batch, first, count = chunk_span(slot, cu_seqlens, sizes, CHUNK)
    place = (batch, first, head, count)
    token = tl.arange(0, CHUNK)
    row, column = token[:, None], token[None, :]
    state = tl.program_id(0).to(tl.int64) * (form.V * form.K)
    origin = (tl.cast(batch, tl.int64) * sizes.length + first) * sizes.heads + head
    q_scale, k_scale = _scales(q, k, scale, place, sizes, form)
    strength = load_scalars(beta, batch, first, head, count, token)
    q_pairs, diagonal = _pair_gradients(grad_out, errors, place, 1.0, q_scale, k_scale * strength, form, CHUNK)
    k_pairs, _ = _pair_gradients(grad_v, errors, place, -1.0, k_scale, k_scale * strength, form, CHUNK)
    q_scale, k_scale, strength, diagonal = q_scale[:, None], k_scale[:, None], strength[:, None], diagonal[:, None]
    grad_beta = tl.zeros((CHUNK,), tl.float32)
    for block in range(0, form.BLOCK_K, BLOCK):
        channel = block + tl.arange(0, BLOCK)[None, :]
        grad_q = tl.zeros((CHUNK, BLOCK), tl.float32)
        grad_k = tl.zeros((CHUNK, BLOCK), tl.float32)
        grad_write = tl.zeros((CHUNK, BLOCK), tl.float32)
        carried = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, form.V, CHUNK):
            value = start + token
            before = load_state(states + state, value, channel, form)
            after = load_state(grad_states + state, value, channel, form)
            carried += tl.sum(before.to(tl.float32) * after.to(tl.float32), 0)
            grad_q = dot(load_tile(grad_out, batch, first, head, count, row, value[None, :], form.V), before, grad_q)
            grad_k = dot(load_tile(grad_v, batch, first, head, count, row, value[None, :], form.V), before, grad_k)
            error = load_tile(errors, batch, first, head, count, row, value[None, :], form.V)
            grad_write = dot(error, after, grad_write)
        queries = load_tile(q, batch, first, head // sizes.group, count, row, channel, form.K)
        keys = load_tile(k, batch, first, head // sizes.group, count, row, channel, form.K)
        gates = clamp_gate(load_tile(g, batch, first, head, count, row, channel, form.K).to(tl.float32))
        grad_g = tl.zeros((CHUNK, BLOCK), tl.float32) + (carried * tl.exp(tl.sum(gates, 0)))[None, :]
        gates = _as_operand(gates, DTYPE)
        decay = _decay(column <= row, gates)
        grad_q *= decay
        grad_k *= -decay
        grad_g = _sum_where(column >= row, grad_q * queries * q_scale + grad_k * keys * k_scale, grad_g, DTYPE)
        grad_write *= _decay(column > row, gates)
        grad_g = _sum_where(column < row, grad_write * keys * (k_scale * strength), grad_g, DTYPE)
        grad_q += keys * (diagonal * k_scale * strength)
        grad_write += queries * (diagonal * q_scale)
        grad_beta += tl.sum(grad_write * keys, 1)
        grad_k += grad_write * strength
        half = 1
        while half < CHUNK:
            decay = _decay(_spans(row, column, half), gates)
            reads = (row & half) != 0
            pairs = ((row ^ column) & -half) == half
            partners = (tl.where(reads, queries, keys) * decay).to(DTYPE)
            by_queries = dot(tl.where(pairs, q_pairs, 0.0).to(DTYPE), partners) * decay
            by_keys = dot(tl.where(pairs, k_pairs, 0.0).to(DTYPE), (keys * decay).to(DTYPE)) * decay
            as_query = tl.where(reads, by_queries, 0.0)
            as_key = tl.where(reads, by_keys, by_keys + by_queries)
            grad_beta += tl.where((token & half) != 0, 0.0, tl.sum(as_key * keys, 1))
            as_key *= tl.where(reads, 1.0, strength)
            grad_q += as_query
            grad_k += as_key
            terms = as_query * queries * q_scale + as_key * keys * k_scale
            grad_g = _sum_where(_spans(column, row, half), terms, grad_g, DTYPE)
            half *= 2
        tile, inside = origin * form.K + (row * sizes.heads * form.K + channel), (row < count) & (channel < form.K)
        tl.store(grads.q + tile, grad_q * tl.cast(scale, tl.float32), inside)
        tl.store(grads.k + tile, grad_k, inside)
        tl.store(grads.g + tile, grad_g, inside)
    tl.store(grads.beta + origin + row * sizes.heads, grad_beta[:, None] * k_scale, row < count)
