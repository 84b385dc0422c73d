"""Checks the recurrence's operands, and describes them to its kernels."""

from __future__ import annotations

import torch

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.recurrence.tiles import Form, Heads, Sizes, State, gems_recurrence_check_lengths
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LARGEST_KEY = 256  # a program holds whole rows of k
DECLINES = f"float64, and heads of q and k above {LARGEST_KEY}"
OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta"
_LARGEST_STRIDE = 2**31 // 512  # offsets within a tile are int32


def checked_sizes(
    q: Spec,
    k: Spec,
    v: Spec,
    g: Spec,
    beta: Spec,
    states: list[Spec | None],
    cu_seqlens: Spec | None,
    is_pool: bool = False,
) -> Sizes:
    valid(q.ndim == v.ndim == 4 and q.shape == k.shape, "q, k and v must be (batch, tokens, heads, dim), and q like k")
    valid(q.shape[:2] == v.shape[:2], "q and v differ in batch size or length")
    valid(q.shape[2] and v.shape[2] % q.shape[2] == 0, "the heads of v must be a multiple of those of q and k")
    valid(q.dtype is k.dtype is v.dtype, "q, k and v differ in dtype")
    valid(beta.shape == v.shape[:3], "beta must be (batch, tokens, heads of v)")
    valid(g.shape in (beta.shape, (*beta.shape, k.shape[3])), "g must be like beta, or that with k's last dim")
    valid(all(each.dtype in FLOATS for each in (v, g, beta, *states) if each), "operands must be floating point")
    sequences, length, heads, _ = v.shape
    if cu_seqlens:
        valid(cu_seqlens.dtype in (torch.int32, torch.int64), "cu_seqlens must be int32 or int64")
        valid(cu_seqlens.ndim == 1 and cu_seqlens.numel > 1, "cu_seqlens must be 1-d, with at least two entries")
        valid(sequences == 1, "with cu_seqlens the batch size must be 1")
        sequences = cu_seqlens.numel - 1
    shape = (sequences, heads, k.shape[3], v.shape[3])
    valid(
        all(x.shape[is_pool:] == shape[is_pool:] for x in states if x),
        "the state must be (sequences, heads of v, dim of k, dim of v)",
    )
    supported(v.dtype in DTYPES, "float64")
    supported(0 < k.shape[3] <= LARGEST_KEY and v.shape[3] and heads, "the head size is 0 or too large")
    supported(length < 2**30, "the sequence is too long")
    return Sizes(sequences, length, heads, heads // q.shape[2])


def checked_lengths(p: PlanBuilder, cu_seqlens: Spec | None, sizes: Sizes) -> Opaque | None:
    if cu_seqlens is None:
        return None
    lengths = Opaque(contiguous(p, cu_seqlens))
    p.launch(
        gems_recurrence_check_lengths, cdiv(sizes.sequences, 128),
        cu_seqlens=lengths, sizes=Opaque(sizes), BLOCK=128,
    )  # fmt: skip
    return lengths


def form_of(k: Spec, v: Spec, g: Spec, chunk: int, l2norm: bool, delta: bool) -> Form:
    block = max(next_power_of_2(k.shape[3]), chunk, 16)
    return Form(*map(constant, (chunk, k.shape[3], v.shape[3], block, delta, l2norm, g.ndim == 4)))


def as_heads(p: PlanBuilder, x: Spec) -> Heads | Opaque:
    """The strides of dims of size 1 select no compiled variant, and neither do those of a 3-d tensor."""
    if (x.ndim == 4 and x.shape[3] > 1 and x.strides[3] != 1) or (x.shape[1] > 1 and x.strides[1] > _LARGEST_STRIDE):
        x = contiguous(p, x)
    heads = Heads(x, *(stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.strides)))
    return heads if x.ndim == 4 else Opaque(heads)


def as_state(state: Spec | None) -> State | None:
    if state is None:
        return None
    supported(
        state.shape[2] * state.strides[2] + state.shape[3] * state.strides[3] < 2**31,
        "the state's strides are too large",
    )
    return State(state, *(stride if size > 1 else 0 for size, stride in zip(state.shape, state.strides)))
