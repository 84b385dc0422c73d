"""The private ops behind the public attention functions. A valid call without a kernel runs `reference.py`."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.ops.attention import reference
from flag_gems.ops.attention.backends import Backward, Forward, check_saved, full_bias, heads_first, like, tokens_first
from flag_gems.ops.attention.backward import plan_backward
from flag_gems.ops.attention.forward import plan_forward
from flag_gems.ops.attention.packed import plan_packed
from flag_gems.ops.attention.problem import Attention, Gradients, check_limits, check_operands
from flag_gems.ops.attention.varlen import Lengths, Varlen
from flag_gems.runtime.declare import op, schema_for
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec

ATTENTION = "flag_gems::_attention"
ATTENTION_BACKWARD = "flag_gems::_attention_backward"
RAGGED_ATTENTION = "flag_gems::_ragged_attention"


def _problem(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, scale: Number | None, before: int | None,
    after: int | None, from_end: bool, softcap: Number, slopes: TensorSpec | None, sinks: TensorSpec | None,
    lengths: Lengths,
) -> Attention:  # fmt: skip
    check_operands(q, k, v)
    valid(q.dtype in FLOATS, "query, key and value must be floating-point")
    valid(
        mask is None or mask.dtype in (torch.bool, torch.float32, q.dtype),
        "the mask must be bool, float32 or of q's dtype",
    )
    a = Attention("none", q, k, v, scale, full_bias(mask, q, k), before, after, from_end, lengths=lengths)
    _add_softcap_alibi_and_sinks(a, count_sequences(a), softcap, slopes, sinks)
    valid(mask is None or not (lengths.leftpad_k or lengths.cu_seqlens_q), "a mask with leftpad_k or cu_seqlens")
    return a


def _add_softcap_alibi_and_sinks(
    a: Attention, sequences: int, softcap: Number, slopes: TensorSpec | None, sinks: TensorSpec | None
) -> None:
    valid(softcap.within(0, 1e30), "softcap must be zero or positive")
    a.softcap = None if softcap.equals(0) else softcap
    if slopes is not None:
        shape = (sequences, a.q.shape[1])
        fits = slopes.dtype is torch.float32 and slopes.shape in (shape, shape[1:])
        valid(fits, "alibi_slopes must be float32, of shape (heads,) or (batch, heads)")
        a.slopes = slopes.expand(shape) if sequences else None
    if sinks is not None:
        fits = sinks.dtype in FLOATS and sinks.shape == a.q.shape[1:2] and sinks.is_contiguous()
        valid(fits, "s_aux must be (heads,)")
        a.sinks = sinks


def _add_dropout(a: Attention, probability: Number, state: TensorSpec | None) -> None:
    if state is not None:
        a.dropout, a.random_state = probability, (state.select(0, 0), state.select(0, 1))


def count_sequences(a: Attention) -> int:
    """The number of sequences, after checking that `a.lengths` agree on it."""
    query_starts, key_starts, key_counts, leftpad = (each or None for each in a.lengths)
    valid((query_starts is None) == (key_starts is None), "give both cu_seqlens_q and cu_seqlens_k, or neither")
    if query_starts is None:
        _check_lengths("seqused_k", key_counts, a.q.shape[0])
        _check_lengths("leftpad_k", leftpad, a.q.shape[0])
        return a.q.shape[0]
    valid(a.q.shape[0] == 1 and a.bottom_right, "packed sequences lie in one batch entry, and align bottom-right")
    valid(key_counts is None and leftpad is None, "give seqused_k and leftpad_k without cu_seqlens_k, and not with it")
    valid(query_starts.numel, "cu_seqlens_q is empty")
    _check_lengths("cu_seqlens_q", query_starts, query_starts.numel)
    _check_lengths("cu_seqlens_k", key_starts, query_starts.numel)
    return query_starts.numel - 1


def _check_lengths(name: str, lengths: TensorSpec | None, count: int) -> None:
    fits = lengths is None or (lengths.dtype is torch.int32 and lengths.shape == (count,) and lengths.is_contiguous())
    valid(fits, f"{name} must be contiguous int32, and match the number of sequences")


_SEQUENCES = "Tensor? sinks=None, Tensor? leftpad=None, Tensor? query_starts=None, Tensor? key_starts=None"


@op(
    f"{ATTENTION}(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, float? scale, int? before, int? after, "
    "bool from_end=False, float softcap=0., Tensor? slopes=None, Tensor? key_counts=None, bool may_split=True, "
    f"{_SEQUENCES}) -> (Tensor, Tensor, Tensor?)",
    name="scaled_dot_product_attention",
    dtypes=FLOATS,
    checks_own_dtypes=True,
    opinfos=(),
    reference=reference.attention,
)
def attention(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, dropout_p: Number,
    scale: Number | None, before: int | None, after: int | None, from_end: bool, softcap: Number,
    slopes: TensorSpec | None, key_counts: TensorSpec | None, may_split: bool, sinks: TensorSpec | None,
    leftpad: TensorSpec | None, query_starts: TensorSpec | None, key_starts: TensorSpec | None,
    *, run: Forward = plan_forward,
) -> tuple[Any, ...]:  # fmt: skip
    """Returns the output, the logsumexp, and with dropout the generator's seed and offset.

    A batch entry's keys are those from `leftpad` to `key_counts`. With `query_starts` and `key_starts`, which are
    cumulative lengths, the one batch entry holds many sequences.
    """
    lengths = Lengths(query_starts or False, key_starts or False, key_counts or False, leftpad or False)
    a = _problem(q, k, v, mask, scale, before, after, from_end, softcap, slopes, sinks, lengths)
    a.may_split = may_split
    valid(dropout_p.within(0, 1), "the dropout probability must be between 0 and 1")
    check_limits(q, k, v)
    random_state = None if dropout_p.equals(0) else p.empty((2,), torch.int64)
    _add_dropout(a, dropout_p, random_state)
    out = like(p, q) if q.shape[3] == v.shape[3] else tokens_first(p, (*q.shape[:3], v.shape[3]), q.dtype)
    lse = p.empty(q.shape[:3], compute_type(q.dtype))
    run(p, a, out, lse)
    return out, lse, random_state


@op(
    f"{ATTENTION_BACKWARD}(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, Tensor lse, "
    "Tensor? random_state, float dropout_p, float? scale, bool causal, bool mask_grad, int? before=None, "
    "int? after=None, bool from_end=False, float softcap=0., Tensor? slopes=None, Tensor? key_counts=None, "
    f"{_SEQUENCES}, Tensor? grad_lse=None) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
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
    causal: bool, mask_grad: bool, before: int | None, after: int | None, from_end: bool, softcap: Number,
    slopes: TensorSpec | None, key_counts: TensorSpec | None, sinks: TensorSpec | None, leftpad: TensorSpec | None,
    query_starts: TensorSpec | None, key_starts: TensorSpec | None, grad_lse: TensorSpec | None,
    *, run: Backward = plan_backward,
) -> tuple[Any, ...]:  # fmt: skip
    """The gradients of q, k, v, the mask expanded to (batch, heads, queries, keys), and the sinks for each query."""
    lengths = Lengths(query_starts or False, key_starts or False, key_counts or False, leftpad or False)
    a = _problem(q, k, v, mask, scale, before, 0 if causal else after, from_end, softcap, slopes, sinks, lengths)
    if random_state is not None:
        fits = random_state.dtype is torch.int64 and random_state.strides == (1,) and random_state.numel == 2
        valid(fits, "random_state must be two contiguous int64s")
    _add_dropout(a, dropout_p, random_state)
    lse, a.grad_lse = check_saved(a, grad, out, lse), grad_lse and check_saved(a, grad, out, grad_lse)
    check_limits(q, k, v)
    supported(q.dtype is not torch.float64 or p.capabilities.masked_float64_dot, "dtype float64")
    supported(not mask_grad or key_counts is None, "the gradient of a mask together with seqused_k")
    grad_mask = p.empty(a.bias.shape, a.bias.dtype) if mask_grad and a.bias else None
    into = Gradients(like(p, q), like(p, k), like(p, v), grad_mask, sinks and p.empty(q.shape[:3], lse.dtype))
    run(p, a, grad, out, lse, into)
    return into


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
    q, k, v = map(heads_first, (q, k, v))
    check_operands(q, k, v, paged=True)
    a = Attention("none", q, k, v, scale, None, before, after, bottom_right=True)
    _add_softcap_alibi_and_sinks(a, sequences, softcap, slopes, sinks)
    check_limits(q, k, v)
    lse = p.empty(q.shape[1:3], compute_type(q.dtype))
    lengths = Lengths(query_starts, key_starts or False, key_counts or False)
    batch = Varlen(sequences, min(most_queries, q.shape[2]), most_keys, lengths, table)
    plan_packed(p, a, heads_first(out), lse.unsqueeze(0), batch)
    p.bump_versions([out])
    return lse


@torch.library.register_fake(ATTENTION)
def _trace_attention(q: Any, k: Any, v: Any, mask: Any, dropout_p: float, *rest: Any) -> Any:
    (batch, heads, queries, _), size = q.shape, v.shape[3]
    out = torch.empty_like(q) if q.shape[3] == size else q.new_empty((batch, queries, heads, size)).transpose(1, 2)
    lse = q.new_empty(q.shape[:3], dtype=compute_type(q.dtype))
    return out, lse, q.new_empty(2, dtype=torch.int64) if dropout_p else None


@torch.library.register_fake(ATTENTION_BACKWARD)
def _trace_attention_backward(*given: Any) -> Any:
    named = dict(zip(schema_for(ATTENTION_BACKWARD).names, given))
    q, k, v, mask = given[1:5]
    grad_mask = mask.new_empty((*q.shape[:3], k.shape[2])) if named["mask_grad"] and mask is not None else None
    grad_sinks = None if named.get("sinks") is None else named["lse"].new_empty(q.shape[:3])
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), grad_mask, grad_sinks


@torch.library.register_fake(RAGGED_ATTENTION)
def _trace_varlen_attention(q: Any, *rest: Any) -> Any:
    return q.new_empty((q.shape[1], q.shape[0]), dtype=compute_type(q.dtype))
