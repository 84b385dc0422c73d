"""The gradients of q, k, g and beta, for one gate a head, once both scans have run. A program takes a chunk of a head.

q reads the state, and k both reads it and writes to it. With D[i, j] = exp(G[i] - G[j]), and scan.py's names:

    dQ       = exp(G) * dO S^T + lower(dO E^T * D * beta) K
    dK_read  = -exp(G) * dV S^T - strictly_lower(dV E^T * D * beta) K
    dK_write = exp(G[-1] - G) * E dS'^T + lower(dO E^T * D)^T Q - strictly_lower(dV E^T * D)^T K
    dK       = dK_read + beta * dK_write,    dbeta = rowsum(K * dK_write)

dg[t] adds up every path from a write before t to a read from t on. The shorter rowsum(Q * dQ - ...) cancels rounded
terms against each other, which under strong decay leaves mostly noise.

The transposed [CHUNK, CHUNK] matrices are computed anew: Triton 3.4 to 3.7.0 miscompiles the transpose of one dot's
result as the operand of another on Hopper.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.fused.recurrence import tiles
from flag_gems.fused.recurrence.tiles import chunk_span, dot, l2norm_backward, load_tile, token_pointer
from flag_gems.runtime.planning.operands import TensorSpec


class Gradients(NamedTuple):
    """Contiguous, with a head for each head of v."""

    q: TensorSpec
    k: TensorSpec
    g: TensorSpec
    beta: TensorSpec


@triton.jit
def load_state(states, value, channel, form):
    """A [len(value), len(channel)] tile of the transposed state at `states`."""
    inside = (value[:, None] < form.V) & (channel < form.K)
    return tl.load(states + (value[:, None] * form.K + channel), inside, other=0.0)


@triton.jit
def _load_keys(x, place, sizes, form):
    """The chunk's q or k. Loading it anew for each phase takes fewer registers than keeping it."""
    batch, first, head, count = place
    row, channel = tl.arange(0, form.CHUNK)[:, None], tl.arange(0, form.BLOCK_K)[None, :]
    return load_tile(x, batch, first, head // sizes.group, count, row, channel, form.K)


@triton.jit
def load_values(x, place, value, form):
    batch, first, head, count = place
    return load_tile(x, batch, first, head, count, tl.arange(0, form.CHUNK)[:, None], value[None, :], form.V)


@triton.jit
def _read_products(grad, errors, state, own, place, form, BLOCK_V: tl.constexpr, LAG: tl.constexpr):
    """Given `grad` of what was read: the reader's gradient from the state, and the matrix that gives the rest from k.
    A token sees the writes that are at least LAG tokens old."""
    CHUNK: tl.constexpr = form.CHUNK
    token, channel = tl.arange(0, CHUNK), tl.arange(0, form.BLOCK_K)[None, :]
    result = tl.zeros((CHUNK, form.BLOCK_K), tl.float32)
    pairs = tl.zeros((CHUNK, CHUNK), tl.float32)
    for block in range(0, form.V, BLOCK_V):
        value = block + tl.arange(0, BLOCK_V)
        upstream = load_values(grad, place, value, form)
        result = dot(upstream, load_state(state, value, channel, form), result)
        pairs = dot(upstream, load_values(errors, place, value, form).T, pairs)
    log_decay = tl.load(own + tiles.LOG_DECAY * CHUNK)
    written = tl.load(own + tiles.K_SCALE * CHUNK) * tl.load(own + tiles.BETA * CHUNK)
    pairs *= tl.exp(log_decay[:, None] - log_decay[None, :]) * written[None, :]
    pairs = tl.where(token[:, None] >= token[None, :] + LAG, pairs, 0.0)
    return result * tl.exp(log_decay)[:, None], pairs.to(grad.data.dtype.element_ty)


@triton.jit
def _write_pairs(grad, errors, scales, own, place, form, BLOCK_V: tl.constexpr, LAG: tl.constexpr):
    """The transpose of that matrix, with the reader's `scales`: a row is now the token that writes."""
    token = tl.arange(0, form.CHUNK)
    pairs = tl.zeros((form.CHUNK, form.CHUNK), tl.float32)
    for block in range(0, form.V, BLOCK_V):
        value = block + tl.arange(0, BLOCK_V)
        pairs = dot(load_values(errors, place, value, form), load_values(grad, place, value, form).T, pairs)
    log_decay = tl.load(own + tiles.LOG_DECAY * form.CHUNK)
    pairs *= tl.exp(log_decay[None, :] - log_decay[:, None]) * scales[None, :]
    return tl.where(token[None, :] >= token[:, None] + LAG, pairs, 0.0)


@triton.jit
def gems_recurrence_gradients(
    grads, grad_out, grad_v, errors, states, grad_states, q, k, factors, scale, cu_seqlens, sizes, form,
    BLOCK_V: tl.constexpr,
):  # fmt: skip
    CHUNK: tl.constexpr = form.CHUNK
    DTYPE: tl.constexpr = k.data.dtype.element_ty
    slot, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    batch, first, count = chunk_span(slot, cu_seqlens, sizes, CHUNK)
    token, channel = tl.arange(0, CHUNK), tl.arange(0, form.BLOCK_K)[None, :]
    row, column = token[:, None], token[None, :]
    index = tl.program_id(0).to(tl.int64)
    own = factors + index * (tiles.FACTORS * CHUNK) + token
    state, grad_state = states + index * (form.V * form.K), grad_states + index * (form.V * form.K)
    origin = (tl.cast(batch, tl.int64) * sizes.length + first) * sizes.heads + head
    tile, in_tile = row * sizes.heads * form.K + channel, (row < count) & (channel < form.K)
    place = (batch, first, head, count)

    # dK_write
    grad_k = tl.zeros((CHUNK, form.BLOCK_K), tl.float32)
    carried = tl.zeros((BLOCK_V,), tl.float32)
    for block in range(0, form.V, BLOCK_V):
        value = block + tl.arange(0, BLOCK_V)
        after = load_state(grad_state, value, channel, form)
        carried += tl.sum(after.to(tl.float32) * load_state(state, value, channel, form).to(tl.float32), 1)
        grad_k = dot(load_values(errors, place, value, form), after, grad_k)
    total = tl.load(factors + (index * tiles.FACTORS + tiles.LOG_DECAY + 1) * CHUNK - 1)
    through_state = tl.exp(total) * tl.sum(carried)
    grad_k *= tl.exp(total - tl.load(own + tiles.LOG_DECAY * CHUNK))[:, None]
    keys = _load_keys(k, place, sizes, form)
    k_scale, strength = tl.load(own + tiles.K_SCALE * CHUNK), tl.load(own + tiles.BETA * CHUNK)
    writes = tl.sum(grad_k * keys, 1) * k_scale
    pairs = _write_pairs(grad_out, errors, tl.load(own + tiles.Q_SCALE * CHUNK), own, place, form, BLOCK_V, 0)
    queries = _load_keys(q, place, sizes, form)
    grad_k = dot(pairs.to(DTYPE), queries, grad_k)
    paths = pairs * dot(keys, queries.T)
    if form.DELTA:
        pairs = _write_pairs(grad_v, errors, -k_scale, own, place, form, BLOCK_V, 1)
        grad_k = dot(pairs.to(DTYPE), keys, grad_k)
        paths += pairs * dot(keys, keys.T)
    tl.store(grads.beta + origin + token * sizes.heads, tl.sum(paths, 1) * k_scale + writes, token < count)
    paths = tl.where(column > row, paths * (k_scale * strength)[:, None], 0.0)
    reads = tl.sum(paths, 0) - tl.sum(paths, 1)
    grad_k *= strength[:, None]

    # dK_read
    if form.DELTA:
        kept = grad_k.to(DTYPE)  # in half the registers
        grad_read, scores = _read_products(grad_v, errors, state, own, place, form, BLOCK_V, 1)
        keys = _load_keys(k, place, sizes, form)
        reads -= tl.sum(grad_read * keys, 1) * k_scale
        grad_k = kept - dot(scores, keys, grad_read)
    if form.L2NORM:
        grad_k = l2norm_backward(grad_k, keys)
    tl.store(grads.k + origin * form.K + tile, grad_k, in_tile)

    # dQ
    grad_q, scores = _read_products(grad_out, errors, state, own, place, form, BLOCK_V, 0)
    queries = _load_keys(q, place, sizes, form)
    reads += tl.sum(grad_q * queries, 1) * tl.load(own + tiles.Q_SCALE * CHUNK)
    grad_q = dot(scores, _load_keys(k, place, sizes, form), grad_q) * tl.cast(scale, tl.float32)
    if form.L2NORM:
        grad_q = l2norm_backward(grad_q, queries)
    tl.store(grads.q + origin * form.K + tile, grad_q, in_tile)
    grad_g = tl.sum(tl.where(row >= column, reads[:, None], (writes * strength)[:, None]), 0) + through_state
    tl.store(grads.g + origin + token * sizes.heads, grad_g, token < count)


@triton.jit
def gems_recurrence_sum_heads(out, parts, x, rows, sizes, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds up the gradients from the heads of v that share a head of q or k. Given `x`, also undoes its L2 norm."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (channel < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for member in range(sizes.group):
        total += tl.load(parts + (row * sizes.group + member) * WIDTH + channel, inside, other=0.0)
    if x is not None:
        key_heads = sizes.heads // sizes.group
        token = row // key_heads
        start = token_pointer(x, token // sizes.length, token % sizes.length, row % key_heads)
        total = l2norm_backward(total, tl.load(start + channel, inside, other=0.0))
    tl.store(out + row * WIDTH + channel, total, inside)
