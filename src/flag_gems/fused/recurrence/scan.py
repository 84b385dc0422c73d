"""The sequential part of the chunked recurrence, forward and backward. One program takes BLOCK_V columns of the state
of one head through the chunks of one sequence.

With S the state before a chunk, and Qr, Kr and Kw the chunk's q and k times their decay from its start or to its end:

    E  = inverse (V - Kr S)                     dE = scores^T dO + Kw dS'
    O  = Qr S + scores E                        dV = inverse^T dE
    S' = decay * S + Kw^T E                     dS = decay * dS' + Qr^T dO - Kr^T dV

Without the delta rule, E is V. Every product is computed transposed. What depends on the state is then always the left
operand, which stays in registers, and the right operands are prefetched.

With one gate a head, Qr, Kr and Kw are q and k with a factor for each token. With a gate for each channel they come
ready, as `q`, `k` and `k_write`, and `factors` is the [slots, heads, BLOCK_K] decay.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.fused.recurrence import tiles
from flag_gems.fused.recurrence.tiles import dot, load_tile, sequence_slots, sequence_span, state_pointers, store_tile
from flag_gems.runtime.planning.operands import TensorSpec


class Prepared(NamedTuple):
    inverse: TensorSpec  # [slots, heads, CHUNK, CHUNK]
    scores: TensorSpec  # the same
    factors: TensorSpec


@triton.jit
def _scaled(tile, factors, index, ROW: tl.constexpr, form):
    """A [BLOCK_V, CHUNK] tile times each token's factor."""
    if form.PER_CHANNEL:
        return tile
    else:
        return tile * tl.load(factors + (index * tiles.FACTORS + ROW) * form.CHUNK + tl.arange(0, form.CHUNK))[None, :]


@triton.jit
def _decay(factors, index, form):
    if form.PER_CHANNEL:
        return tl.load(factors + index * form.BLOCK_K + tl.arange(0, form.BLOCK_K))[None, :]
    else:
        return tl.load(factors + (index * tiles.FACTORS + tiles.DECAY + 1) * form.CHUNK - 1)


@triton.jit
def _load_square(matrices, index, CHUNK: tl.constexpr):
    token = tl.arange(0, CHUNK)
    return tl.load(matrices + index * (CHUNK * CHUNK) + (token[:, None] * CHUNK + token[None, :]))


@triton.jit
def _program(sizes, V: tl.constexpr, BLOCK_V: tl.constexpr):
    """The sequence, the head, and a column of indices into V."""
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    pair = tl.program_id(0) // BLOCKS
    value = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    return pair // sizes.heads, pair % sizes.heads, value[:, None]


@triton.jit
def gems_recurrence_scan(
    out, final, states, errors, q, k, k_write, v, prepared, initial, cu_seqlens, sizes, form,
    BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`states` is [slots, heads, V, K]: the transposed state before each chunk. It and `errors` serve the backward."""
    CHUNK: tl.constexpr = form.CHUNK
    DTYPE: tl.constexpr = v.data.dtype.element_ty
    sequence, head, value = _program(sizes, form.V, BLOCK_V)
    batch, start, end = sequence_span(sequence, cu_seqlens, sizes)
    first_slot, slots = sequence_slots(sequence, start, end, cu_seqlens, CHUNK)
    key_head = head // sizes.group
    token, channel = tl.arange(0, CHUNK), tl.arange(0, form.BLOCK_K)[None, :]
    in_state = (value < form.V) & (channel < form.K)
    state = tl.zeros((BLOCK_V, form.BLOCK_K), tl.float32)
    if initial is not None:
        state = tl.load(state_pointers(initial, sequence, head, channel, value), in_state, other=0.0).to(tl.float32)
    for chunk in tl.range(0, slots, num_stages=STAGES):
        first = start + chunk * CHUNK
        count = end - first
        index = (first_slot + chunk).to(tl.int64) * sizes.heads + head
        decay = _decay(prepared.factors, index, form)
        keys = load_tile(k, batch, first, key_head, count, token[:, None], channel, form.K)
        queries = load_tile(q, batch, first, key_head, count, token[:, None], channel, form.K)
        error = load_tile(v, batch, first, head, count, token[None, :], value, form.V)
        before = state.to(DTYPE)
        if states is not None:
            tl.store(states + index * (form.V * form.K) + (value * form.K + channel), before, in_state)
        if form.DELTA:  # v has its own dot, so that it is prefetched to shared memory and not to registers
            inverse = _load_square(prepared.inverse, index, CHUNK).T
            predicted = _scaled(dot(before, keys.T), prepared.factors, index, tiles.K_READ, form)
            error = dot((-predicted).to(DTYPE), inverse, dot(error, inverse))
        if errors is not None:
            store_tile(errors, batch, first, head, count, token[None, :], value, form.V, error.to(DTYPE))
        result = _scaled(dot(before, queries.T), prepared.factors, index, tiles.Q_READ, form)
        result = dot(error.to(DTYPE), _load_square(prepared.scores, index, CHUNK).T, result)
        store_tile(out, batch, first, head, count, token[None, :], value, form.V, result.to(DTYPE))
        if form.PER_CHANNEL:
            keys = load_tile(k_write, batch, first, key_head, count, token[:, None], channel, form.K)
        state = dot(_scaled(error, prepared.factors, index, tiles.K_WRITE, form).to(DTYPE), keys, state * decay)
    tl.store(state_pointers(final, sequence, head, channel, value), state, in_state)


@triton.jit
def gems_recurrence_scan_backward(
    grad_v, grad_initial, grad_states, grad_out, q, k, k_write, prepared, grad_final, cu_seqlens, sizes, form,
    BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`grad_states` is [slots, heads, V, K]: the transposed gradient of the state after each chunk."""
    CHUNK: tl.constexpr = form.CHUNK
    DTYPE: tl.constexpr = grad_v.data.dtype.element_ty
    sequence, head, value = _program(sizes, form.V, BLOCK_V)
    batch, start, end = sequence_span(sequence, cu_seqlens, sizes)
    first_slot, slots = sequence_slots(sequence, start, end, cu_seqlens, CHUNK)
    key_head = head // sizes.group
    token, channel = tl.arange(0, CHUNK), tl.arange(0, form.BLOCK_K)[None, :]
    in_state = (value < form.V) & (channel < form.K)
    grad = tl.zeros((BLOCK_V, form.BLOCK_K), tl.float32)
    if grad_final is not None:
        grad = tl.load(state_pointers(grad_final, sequence, head, channel, value), in_state, other=0.0).to(tl.float32)
    for step in tl.range(0, slots, num_stages=STAGES):
        chunk = slots - 1 - step
        first = start + chunk * CHUNK
        count = end - first
        index = (first_slot + chunk).to(tl.int64) * sizes.heads + head
        decay = _decay(prepared.factors, index, form)
        keys = load_tile(k, batch, first, key_head, count, token[:, None], channel, form.K)
        written = keys
        if form.PER_CHANNEL:
            written = load_tile(k_write, batch, first, key_head, count, token[:, None], channel, form.K)
        queries = load_tile(q, batch, first, key_head, count, token[:, None], channel, form.K)
        upstream = load_tile(grad_out, batch, first, head, count, token[None, :], value, form.V)
        after = grad.to(DTYPE)
        tl.store(grad_states + index * (form.V * form.K) + (value * form.K + channel), after, in_state)
        grad_value = _scaled(dot(after, written.T), prepared.factors, index, tiles.K_WRITE, form)
        grad_value = dot(upstream, _load_square(prepared.scores, index, CHUNK), grad_value)
        if form.DELTA:
            grad_value = dot(grad_value.to(DTYPE), _load_square(prepared.inverse, index, CHUNK))
        store_tile(grad_v, batch, first, head, count, token[None, :], value, form.V, grad_value.to(DTYPE))
        grad = dot(_scaled(upstream, prepared.factors, index, tiles.Q_READ, form).to(DTYPE), queries, grad * decay)
        if form.DELTA:
            grad = dot(_scaled(-grad_value, prepared.factors, index, tiles.K_READ, form).to(DTYPE), keys, grad)
    if grad_initial is not None:
        tl.store(state_pointers(grad_initial, sequence, head, channel, value), grad, in_state)
