"""Mamba-2's state space (Dao and Gu 2024, arXiv:2405.21060), with mamba-ssm's names and arguments.

    h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * x[t] B[t]^T
    y[t] = (h[t] C[t] + D * x[t]) * silu(z[t])

That is chunked.py's recurrence without the delta rule: q is C, k is B, beta is dt and g is dt * A.
The one-token update has its own kernel, since there dt and A may also vary within a head, as in Mamba-1.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only, needs_grad
from flag_gems.fused.recurrence import reference
from flag_gems.fused.recurrence.chunked import chunked_recurrence
from flag_gems.fused.recurrence.delta_rule import in_one_dtype
from flag_gems.fused.recurrence.operands import DTYPES, as_state
from flag_gems.fused.recurrence.tiles import softplus, state_pointers
from flag_gems.fused.rows import writes
from flag_gems.fused.state_pool import as_pool, state_row
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.dispatch.reference import widened
from flag_gems.runtime.dispatch.stock import run_reference
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec
Maybe = Tensor | None
LARGEST_STATE = 1024


class Strided(NamedTuple):
    """A 3-d tensor. The last stride is a constant, so that a value that is the same along it is loaded once."""

    data: TensorSpec
    outer: int
    middle: int
    INNER: Constant


class Sizes(NamedTuple):
    heads: Opaque
    group: Opaque  # heads for each group of B and C
    dim: int
    state: int


@triton.jit
def _load(x, outer, middle, inner, inside):
    start = x.data + outer.to(tl.int64) * x.outer + middle.to(tl.int64) * x.middle
    if x.INNER == 0:
        return tl.zeros(inner.shape, tl.float32) + tl.load(start).to(tl.float32)
    else:
        return tl.load(start + inner * x.INNER, inside, other=0.0).to(tl.float32)


@triton.jit(debug=True)
def gems_selective_state_update(
    out, state, x, dt, A, B, C, D, z, dt_bias, pool, sizes,
    SOFTPLUS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program takes ROWS rows of one head's [dim, state] matrix."""
    blocks = tl.cdiv(sizes.dim, ROWS)
    pair = tl.program_id(0) // blocks
    batch, head = pair // sizes.heads, pair % sizes.heads
    row, column = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    in_rows, in_columns = row < sizes.dim, column < sizes.state
    inside = in_rows[:, None] & in_columns
    own, is_kept = state_row(pool, batch, inside)
    pointers = state_pointers(state, own, head, row[:, None], column[None, :])
    before = tl.load(pointers, is_kept, other=0.0).to(tl.float32)
    value, step = _load(x, batch, head, row, in_rows), _load(dt, batch, head, row, in_rows)
    if dt_bias is not None:
        step += _load(dt_bias, batch, head, row, in_rows)
    if SOFTPLUS:
        step = softplus(step)
    rates = A.data + head.to(tl.int64) * A.outer + row.to(tl.int64) * A.middle
    if A.INNER == 0:
        decay = tl.exp(step * tl.load(rates, in_rows, other=0.0))[:, None]
    else:
        decay = tl.exp(step[:, None] * tl.load(rates[:, None] + column[None, :] * A.INNER, inside, other=0.0))
    key = _load(B, batch, head // sizes.group, column, in_columns)
    query = _load(C, batch, head // sizes.group, column, in_columns)
    after = before * decay + (step * value)[:, None] * key[None, :]
    tl.store(pointers, after, is_kept)
    result = tl.sum(tl.where(in_columns[None, :], after * query[None, :], 0.0), 1)
    if D is not None:
        result += _load(D, batch, head, row, in_rows) * value
    if z is not None:
        gate = _load(z, batch, head, row, in_rows)
        result *= gate * tl.sigmoid(gate)
    tl.store(out + pair.to(tl.int64) * sizes.dim + row, result, in_rows)


def _strided(x: Spec | None, shape: tuple[int, ...]) -> Strided | None:
    if x is None:
        return None
    x = x.expand(shape)
    supported(x.shape[2] * x.strides[2] < 2**31, "a stride is too large")
    return Strided(x, x.strides[0], x.strides[1], constant(x.strides[2]))


@op(
    "flag_gems::selective_state_update(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, "
    "Tensor? z, Tensor? dt_bias, bool dt_softplus, Tensor? indices=None) -> Tensor",
    name="selective_state_update",
    reference=reference.selective_state_update,
    dtypes=DTYPES,
    opinfos=[],
    declines=f"float64, and states above {LARGEST_STATE}",
    checks_own_dtypes=True,
)
def plan_update(
    p: PlanBuilder, state: Spec, x: Spec, dt: Spec, A: Spec, B: Spec, C: Spec, D: Spec | None, z: Spec | None,
    dt_bias: Spec | None, dt_softplus: bool, indices: Spec | None,
) -> Spec:  # fmt: skip
    valid(state.ndim == 4 and x.shape[1:] == state.shape[1:3], "the state must have x's shape, and one more dim")
    batch, (heads, dim, size) = x.shape[0], state.shape[1:]
    pool = as_pool(indices, state, batch)
    valid(
        B.ndim == 3 and B.shape == C.shape and B.shape[::2] == (batch, size), "B and C must be (batch, groups, state)"
    )
    valid(B.shape[1] and heads % B.shape[1] == 0, "the heads must be a multiple of the groups of B and C")
    valid(
        all(each.dtype in FLOATS for each in (state, x, dt, A, B, C, D, z, dt_bias) if each), "operands must be floats"
    )
    like_x = {name: _strided(each, x.shape) for name, each in dict(x=x, dt=dt, D=D, z=z, dt_bias=dt_bias).items()}
    supported(
        x.dtype in DTYPES and state.dtype in DTYPES and size <= LARGEST_STATE, "float64, or the state is too large"
    )
    writes(p, state)
    out, block = p.empty(x.shape, x.dtype), next_power_of_2(size)
    config = p.config("selective_state_update", dict(TILE=4096, num_warps=4), pairs=batch * heads)
    rows = min(max(config["TILE"] // block, 1), next_power_of_2(dim))
    p.launch(
        gems_selective_state_update, batch * heads * cdiv(dim, rows),
        out=out, state=as_state(state), A=_strided(A, state.shape[1:]), B=_strided(B, B.shape), C=_strided(C, C.shape),
        sizes=Sizes(Opaque(heads), Opaque(heads // B.shape[1]), dim, size), **like_x,
        pool=pool, SOFTPLUS=dt_softplus, ROWS=rows, BLOCK=block, num_warps=config["num_warps"],
    )  # fmt: skip
    return out


_update = forward_only("selective_state_update", lambda state, x, *others: x.new_empty(x.shape))


def selective_state_update(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Maybe = None, z: Maybe = None,
    dt_bias: Maybe = None, dt_softplus: bool = False, state_batch_indices: Maybe = None,
) -> Tensor:  # fmt: skip
    """One token. Overwrites `state`, `(B, H, P, N)`, and returns the output.

    x, dt and z are `(B, H, P)`, A is `(H, P, N)`, B and C are `(B, groups, N)`, and D and dt_bias `(H, P)`.
    For Mamba-1, leave out H and the groups everywhere. `state_batch_indices` names each token's row of `state`.
    """
    if state.ndim == 3:
        tensors: Any = [None if each is None else each.unsqueeze(1) for each in (state, x, dt, B, C, z)]
        state, x, dt, B, C, z = tensors
        return selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices).squeeze(1)
    arguments = (x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices)
    if not needs_grad(state, *arguments):
        return _update(state, *arguments)
    return run_reference("flag_gems::selective_state_update", "no kernel for the gradient", state, *arguments)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Maybe = None,
    z: Maybe = None,
    dt_bias: Maybe = None,
    initial_states: Maybe = None,
    seq_idx: Maybe = None,
    cu_seqlens: Maybe = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:
    """The output, like x. With `return_final_states`, also the states `(sequences, H, P, N)` in float32.

    Args:
        x, z: `(B, T, H, P)`.
        dt: `(B, T, H)`. It gets `dt_bias`, then softplus, and is then clamped to `dt_limit`.
        A, dt_bias: `(H,)`. D is `(H,)` or `(H, P)`.
        B, C: `(B, T, groups, N)`.
        chunk_size: ignored, since the result does not depend on it.
        seq_idx: `(B, T)`. The state is forgotten wherever it changes. States are then those of the batch's rows.
        cu_seqlens: the bounds of the sequences that are packed in a batch of 1. Each has its own states.
    """
    if x.ndim != 4 or dt.shape != x.shape[:3] or A.shape != x.shape[2:3]:
        shapes = ", ".join(str([*each.shape]) for each in (x, dt, A))
        raise ValueError(f"x, dt and A must be (B, T, H, P), (B, T, H) and (H,), not {shapes}")
    dt = widened(dt) if dt_bias is None else widened(dt) + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    g = dt * A
    if seq_idx is not None and cu_seqlens is None:
        g = g.masked_fill((seq_idx.diff(prepend=seq_idx[:, :1]) != 0)[..., None], -math.inf)
    initial = None if initial_states is None else initial_states.mT
    q, k, v = in_one_dtype(C, B, x)
    out, final = chunked_recurrence(q, k, v, g, dt, initial, cu_seqlens, 1.0, False, False)
    if D is not None:
        out = torch.addcmul(out, x, D if D.ndim == 2 else D[:, None])
    out = (out if z is None else out * F.silu(z)).to(x.dtype)
    return (out, final.mT.contiguous()) if return_final_states else out
