"""The gated delta rule token by token, for decoding. chunked.py has the formula.

One program keeps BLOCK_V columns of one head's state in registers: the state is read once and written once.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import forward_only
from flag_gems.fused.recurrence import reference
from flag_gems.fused.recurrence.operands import (
    DECLINES,
    DTYPES,
    OPERANDS,
    as_heads,
    as_state,
    checked_lengths,
    checked_sizes,
    form_of,
)
from flag_gems.fused.recurrence.tiles import L2_EPS, sequence_span, softplus, state_pointers, token_pointer
from flag_gems.fused.rows import writes
from flag_gems.fused.state_pool import as_pool, state_row
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec


@triton.jit
def _load_key(x, batch, token, head, channel, form):
    key = tl.load(token_pointer(x, batch, token, head) + channel, channel < form.K, other=0.0).to(tl.float32)
    return key * tl.rsqrt(tl.sum(key * key) + L2_EPS) if form.L2NORM else key


@triton.jit
def _load_gate(g, A_log, dt_bias, batch, token, head, channel, form):
    if form.PER_CHANNEL:
        gate = tl.load(token_pointer(g, batch, token, head) + channel, channel < form.K, other=0.0).to(tl.float32)
        if dt_bias is not None:
            gate += tl.load(dt_bias + head * form.K + channel, channel < form.K, other=0.0).to(tl.float32)
    else:
        gate = tl.load(token_pointer(g, batch, token, head)).to(tl.float32)
        if dt_bias is not None:
            gate += tl.load(dt_bias + head).to(tl.float32)
    if A_log is not None:
        gate = -tl.exp(tl.load(A_log + head).to(tl.float32)) * softplus(gate)
    return gate


@triton.jit(debug=True)
def gems_recurrence_steps(out, final, q, k, v, g, beta, initial, A_log, dt_bias, scale, cu_seqlens, pool, sizes, form):
    BLOCK_V: tl.constexpr = form.BLOCK_V
    BLOCKS: tl.constexpr = (form.V + BLOCK_V - 1) // BLOCK_V
    pair = tl.program_id(0) // BLOCKS
    sequence, head = pair // sizes.heads, pair % sizes.heads
    value, channel = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, form.BLOCK_K)
    row, column = channel[:, None], value[None, :]
    own, in_state = state_row(pool, sequence, (row < form.K) & (column < form.V))
    state = tl.zeros((form.BLOCK_K, BLOCK_V), tl.float32)
    if initial is not None:
        state = tl.load(state_pointers(initial, own, head, row, column), in_state, other=0.0).to(tl.float32)
    batch, start, end = sequence_span(sequence, cu_seqlens, sizes)
    for token in range(start, end):
        query = _load_key(q, batch, token, head // sizes.group, channel, form)
        key = _load_key(k, batch, token, head // sizes.group, channel, form)
        target = tl.load(token_pointer(v, batch, token, head) + value, value < form.V, other=0.0).to(tl.float32)
        strength = tl.load(token_pointer(beta, batch, token, head)).to(tl.float32)
        if form.SIGMOID_BETA:
            strength = tl.sigmoid(strength)
        decay = tl.exp(_load_gate(g, A_log, dt_bias, batch, token, head, channel, form))
        state *= decay[:, None] if form.PER_CHANNEL else decay
        state += key[:, None] * (strength * (target - tl.sum(state * key[:, None], 0)))[None, :]
        result = tl.sum(state * query[:, None], 0) * tl.cast(scale, tl.float32)
        tl.store(token_pointer(out, batch, token, head) + value, result, value < form.V)
    tl.store(state_pointers(final, own, head, row, column), state, in_state)


@op(
    f"flag_gems::stepwise_recurrence({OPERANDS}, Tensor? initial, Tensor? cu_seqlens, float scale, bool l2norm, "
    "Tensor? A_log, Tensor? dt_bias, bool sigmoid_beta, Tensor(a!) final, Tensor? indices=None) -> Tensor",
    name="stepwise_recurrence",
    reference=reference.stepwise_into,
    dtypes=DTYPES,
    opinfos=[],
    declines=DECLINES,
    checks_own_dtypes=True,
)
def plan_steps(
    p: PlanBuilder, q: Spec, k: Spec, v: Spec, g: Spec, beta: Spec, initial: Spec | None, cu_seqlens: Spec | None,
    scale: Number, l2norm: bool, A_log: Spec | None, dt_bias: Spec | None, sigmoid_beta: bool, final: Spec,
    indices: Spec | None,
) -> Spec:  # fmt: skip
    """`final` may be `initial` itself. With `indices` it must be, and they name each sequence's row of it.

    With `A_log`, the gate is -exp(A_log) * softplus(g + dt_bias).
    """
    valid(not indices or (initial and initial.shape == final.shape), "indices need the states as `initial` too")
    valid(not A_log or A_log.numel == v.shape[-2], "A_log must have one value for each head of v")
    valid(not dt_bias or (A_log and dt_bias.numel * v.shape[0] * v.shape[1] == g.numel), "dt_bias must fit a token's g")
    sizes = checked_sizes(q, k, v, g, beta, [initial, final], cu_seqlens, is_pool=indices is not None)
    pool = as_pool(indices, final, sizes.sequences)
    writes(p, final)
    p.elementwise = True
    out = p.empty(v.shape, v.dtype)
    config = p.config("recurrence_steps", dict(BLOCK_V=16, num_warps=1), pairs=sizes.sequences * sizes.heads)
    form = form_of(k, v, g, 1, l2norm, True)
    form = form._replace(SIGMOID_BETA=constant(sigmoid_beta), BLOCK_V=constant(config["BLOCK_V"]))
    p.launch(
        gems_recurrence_steps, sizes.sequences * sizes.heads * cdiv(v.shape[3], config["BLOCK_V"]),
        out=as_heads(p, out), final=as_state(final), q=as_heads(p, q), k=as_heads(p, k), v=as_heads(p, v),
        g=as_heads(p, g), beta=as_heads(p, beta), initial=as_state(initial), A_log=A_log and contiguous(p, A_log),
        dt_bias=dt_bias and contiguous(p, dt_bias), scale=scale.as_float(),
        cu_seqlens=checked_lengths(p, cu_seqlens, sizes), sizes=Opaque(sizes),
        pool=pool, form=form, num_warps=config["num_warps"],
    )  # fmt: skip
    return out


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return v.new_empty(v.shape)


stepwise_recurrence = forward_only("stepwise_recurrence", _fake)
