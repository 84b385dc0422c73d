"""The private ops behind the public attention functions. A valid call without a kernel runs `reference.py`."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.engines.layout import like_strides
from flag_gems.ops.attention import reference
from flag_gems.ops.attention.backends import Backward, Forward, check_saved, full_bias, like
from flag_gems.ops.attention.backward import plan_backward
from flag_gems.ops.attention.forward import plan_forward
from flag_gems.ops.attention.packed import plan_packed
from flag_gems.ops.attention.problem import Attention, Gradients, check_limits, check_operands
from flag_gems.ops.attention.varlen import Lengths, Varlen
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec

ATTENTION = "flag_gems::_attention"
ATTENTION_BACKWARD = "flag_gems::_attention_backward"
RAGGED_ATTENTION = "flag_gems::_ragged_attention"


def _masked_problem(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, scale: Number | None
) -> Attention:
    check_operands(q, k, v)
    valid(q.dtype in FLOATS, "query, key and value must be floating-point")
    valid(
        mask is None or mask.dtype in (torch.bool, torch.float32, q.dtype),
        "the mask must be bool, float32 or of q's dtype",
    )
    return Attention("none", q, k, v, scale, full_bias(mask, q, k))


def _add_softcap_and_alibi(a: Attention, sequences: int, softcap: Number, slopes: TensorSpec | None) -> None:
    valid(softcap.within(0, 1e30), "softcap must be zero or positive")
    a.softcap = None if softcap.equals(0) else softcap
    if slopes is not None:
        shape = (sequences, a.q.shape[1])
        fits = slopes.dtype is torch.float32 and slopes.shape in (shape, shape[1:])
        valid(fits, "alibi_slopes must be float32, of shape (heads,) or (batch, heads)")
        a.slopes = slopes.expand(shape)


def _check_lengths(name: str, lengths: TensorSpec | None, count: int) -> None:
    fits = lengths is None or (lengths.dtype is torch.int32 and lengths.shape == (count,) and lengths.is_contiguous())
    valid(fits, f"{name} must be contiguous int32, and match the number of sequences")


@op(
    f"{ATTENTION}(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, float? scale, int? before, int? after, "
    "bool from_end=False, float softcap=0., Tensor? slopes=None, Tensor? key_counts=None, bool may_split=True) "
    "-> (Tensor, Tensor, Tensor?)",
    name="scaled_dot_product_attention",
    dtypes=FLOATS,
    checks_own_dtypes=True,
    opinfos=(),
    reference=reference.attention,
)
def attention(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, dropout_p: Number,
    scale: Number | None, before: int | None, after: int | None, from_end: bool, softcap: Number,
    slopes: TensorSpec | None, key_counts: TensorSpec | None, may_split: bool, *, run: Forward = plan_forward,
) -> tuple[Any, ...]:  # fmt: skip
    """Returns the output, the logsumexp, and with dropout the generator's seed and offset."""
    a = _masked_problem(q, k, v, mask, scale)
    a.window_left, a.window_right, a.bottom_right, a.may_split = before, after, from_end, may_split
    _add_softcap_and_alibi(a, q.shape[0], softcap, slopes)
    valid(dropout_p.within(0, 1), "the dropout probability must be between 0 and 1")
    _check_lengths("seqused_k", key_counts, q.shape[0])
    check_limits(q, k, v)
    if not dropout_p.equals(0):
        a.dropout, a.random_state = dropout_p, p.empty((2,), torch.int64)
    out = p.empty((*q.shape[:3], v.shape[3]), q.dtype, like_strides(q) if q.shape[3] == v.shape[3] else None)
    lse = p.empty(q.shape[:3], compute_type(q.dtype))
    if key_counts is None:
        run(p, a, out, lse)
    else:
        supported(a.dropout is None, "dropout together with seqused_k")
        plan_packed(p, a, out, lse, Varlen(q.shape[0], q.shape[2], k.shape[2], Lengths(seqused_k=key_counts)))
    return out, lse, a.random_state


@op(
    f"{ATTENTION_BACKWARD}(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, Tensor lse, "
    "Tensor? random_state, float dropout_p, float? scale, bool causal, bool mask_grad) "
    "-> (Tensor, Tensor, Tensor, Tensor?)",
    name="scaled_dot_product_attention_backward",
    dtypes=(*HALVES, torch.float32),
    checks_own_dtypes=True,  # it also takes float64 in the interpreter, for gradient checks
    declines="float64 on a GPU",
    opinfos=(),
    reference=reference.attention_backward,
)
def attention_backward(
    p: PlanBuilder, grad: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None,
    out: TensorSpec, lse: TensorSpec, random_state: TensorSpec | None, dropout_p: Number, scale: Number | None,
    causal: bool, mask_grad: bool, *, run: Backward = plan_backward,
) -> tuple[Any, ...]:  # fmt: skip
    """The mask's gradient is that of the mask expanded to (batch, heads, queries, keys)."""
    a = _masked_problem(q, k, v, mask, scale)
    a.window_right = 0 if causal else None
    if random_state is not None:
        fits = random_state.dtype is torch.int64 and random_state.strides == (1,) and random_state.numel == 2
        valid(fits, "random_state must be two contiguous int64s")
        a.dropout, a.random_state = dropout_p, random_state
    lse = check_saved(a, grad, out, lse)
    check_limits(q, k, v)
    supported(q.dtype is not torch.float64 or p.capabilities.masked_float64_dot, "dtype float64")
    grad_mask = p.empty(a.bias.shape, a.bias.dtype) if mask_grad and a.bias else None
    into = Gradients(like(p, q), like(p, k), like(p, v), grad_mask)
    run(p, a, grad, out, lse, into)
    return into


def _heads_first(x: TensorSpec) -> TensorSpec:
    return (x.unsqueeze(0) if x.ndim == 3 else x).transpose(1, 2)


@op(
    f"{RAGGED_ATTENTION}(Tensor q, Tensor k, Tensor v, Tensor(a!) result, Tensor query_starts, Tensor? key_starts, "
    "Tensor? key_counts, Tensor? table, int most_queries, int most_keys, float? scale, int? before, int? after, "
    "float softcap=0., Tensor? slopes=None, Tensor? sinks=None) -> Tensor",
    name="flash_attn_varlen_func",
    dtypes=HALVES,
    checks_own_dtypes=True,
    opinfos=(),
    reference=reference.varlen_attention,
)
def varlen_attention(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, out: TensorSpec, query_starts: TensorSpec,
    key_starts: TensorSpec | None, key_counts: TensorSpec | None, table: TensorSpec | None, most_queries: int,
    most_keys: int, scale: Number | None, before: int | None, after: int | None, softcap: Number,
    slopes: TensorSpec | None, sinks: TensorSpec | None,
) -> TensorSpec:  # fmt: skip
    """Fills `out`, and returns the logsumexp of shape (heads, tokens). `most_keys` only guides split-KV."""
    valid(q.dtype in FLOATS, "q, k and v must be floating-point")
    valid(q.ndim == 3 and k.ndim == v.ndim == (3 if table is None else 4), "q, k or v has the wrong number of dims")
    valid((key_starts is None) == (table is not None), "give cu_seqlens_k without block_table, and not with it")
    valid((key_counts is None) == (table is None), "give seqused_k with block_table, and not without it")
    valid(out.shape == (*q.shape[:2], v.shape[-1]) and out.dtype is q.dtype, "out has the wrong shape or dtype")
    valid(not out.is_expanded(), "the elements of out overlap")
    sequences = query_starts.numel - 1
    valid(sequences >= 0 and most_queries >= 0, "cu_seqlens_q is empty or max_seqlen_q is negative")
    _check_lengths("cu_seqlens_q", query_starts, sequences + 1)
    _check_lengths("cu_seqlens_k", key_starts, sequences + 1)
    _check_lengths("seqused_k", key_counts, sequences)
    if table is not None:
        fits = table.dtype is torch.int32 and table.ndim == 2 and table.shape[0] == sequences
        valid(fits and (table.strides[1] == 1 or table.shape[1] == 1), "block_table must be int32 (sequences, blocks)")
        valid(0 < k.shape[1] and k.shape[1] * table.shape[1] < 2**29, "the block size is zero or too large")
    if sinks is not None:
        valid(sinks.dtype in FLOATS and sinks.shape == q.shape[1:2] and sinks.is_contiguous(), "s_aux must be (heads,)")
    q, k, v = map(_heads_first, (q, k, v))
    check_operands(q, k, v, paged=True)
    a = Attention("none", q, k, v, scale, None, before, after, bottom_right=True)
    _add_softcap_and_alibi(a, sequences, softcap, slopes)
    check_limits(q, k, v)
    lse = p.empty(q.shape[1:3], compute_type(q.dtype))
    lengths = Lengths(query_starts, key_starts or False, key_counts or False)
    batch = Varlen(sequences, min(most_queries, q.shape[2]), most_keys, lengths, table)
    plan_packed(p, a, _heads_first(out), lse.unsqueeze(0), batch, sinks)
    p.bump_versions([out])
    return lse


@torch.library.register_fake(ATTENTION)
def _trace_attention(q: Any, k: Any, v: Any, mask: Any, dropout_p: float, *rest: Any) -> Any:
    out = torch.empty_like(q) if q.shape[3] == v.shape[3] else q.new_empty((*q.shape[:3], v.shape[3]))
    lse = q.new_empty(q.shape[:3], dtype=compute_type(q.dtype))
    return out, lse, q.new_empty(2, dtype=torch.int64) if dropout_p else None


@torch.library.register_fake(ATTENTION_BACKWARD)
def _trace_attention_backward(grad: Any, q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> Any:
    grad_mask = mask.new_empty((*q.shape[:3], k.shape[2])) if rest[-1] and mask is not None else None
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), grad_mask


@torch.library.register_fake(RAGGED_ATTENTION)
def _trace_varlen_attention(q: Any, *rest: Any) -> Any:
    return q.new_empty((q.shape[1], q.shape[0]), dtype=compute_type(q.dtype))
