"""DeepSeek-V4's router: an expert's weight is sqrt(softplus(logit)), and the choice is a top-k or a table's entry.

A program holds its tokens' scores in registers, as in topk.py.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import maths
from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.engines.maths import libdevice
from flag_gems.fused.binding import forward_only
from flag_gems.fused.moe import reference
from flag_gems.fused.moe.sort import ID_DTYPES
from flag_gems.fused.moe.topk import check_router, top_k
from flag_gems.fused.rows import Shape, as_rows, row_start, tile
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Spec = TensorSpec


@triton.jit
def _weight_of(logit):
    return maths.sqrt(tl.where(logit > 20, logit, libdevice.log1p(tl.exp(logit))))


@triton.jit(debug=True)
def gems_topk_softplus_sqrt(
    outs, logits, bias, words, table, vocabulary, factor, shape, k,
    RENORMALISE: tl.constexpr, COMPUTE: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    token, choice = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHOICES)
    exists = token < shape.rows
    mask = exists[:, None] & (choice < k)[None, :]
    if table is None:
        lane = tl.arange(0, LANES)
        free = (lane < shape.cols)[None, :]
        values = _weight_of(tl.load(tile(logits, token, lane), exists[:, None] & free, 0.0).to(COMPUTE))
        scores = values if bias is None else values + tl.load(bias + lane[None, :], free, 0.0).to(COMPUTE)
        chosen, picked = top_k(scores, values, free, k, CHOICES)
    else:
        word = tl.load(words + token, exists, 0).to(tl.int64)
        is_known = ((word >= 0) & (word < vocabulary))[:, None]
        chosen = tl.load(tile(table, word, choice), mask & is_known, 0).to(tl.int64)
        is_expert = mask & is_known & (chosen >= 0) & (chosen < shape.cols)
        tl.device_assert(is_expert | ~mask, "a token id or an expert of the table is out of range")
        found = tl.load(row_start(logits, token)[:, None] + chosen * logits.step, is_expert, 0.0)
        picked = tl.where(is_expert, _weight_of(found.to(COMPUTE)), 0.0)
    if RENORMALISE:
        total = tl.sum(picked, 1, keep_dims=True)
        picked /= tl.where(total > 0, total, 1.0)
    tl.store(tile(outs[0], token, choice), picked * tl.cast(factor, COMPUTE), mask)
    tl.store(tile(outs[1], token, choice), chosen, mask)
    tl.store(tile(outs[2], token, choice), token[:, None] * k + choice[None, :], mask)


@op(
    "flag_gems::topk_softplus_sqrt(Tensor logits, bool renormalise, float factor, Tensor? bias, Tensor? words,"
    " Tensor? table, Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) sources) -> ()",
    reference=reference.topk_softplus_sqrt,
    name="topk_softplus_sqrt",
    dtypes=FLOATS,
    opinfos=[],
)
def plan(
    p: PlanBuilder, logits: Spec, renormalise: bool, factor: Number, bias: Spec | None, words: Spec | None,
    table: Spec | None, weights: Spec, ids: Spec, sources: Spec,
) -> None:  # fmt: skip
    valid(bias is None or bias.shape == logits.shape[1:], "the bias needs an entry for each expert")
    valid((words is None) == (table is None), "token ids and their table go together")
    if words and table:
        valid(words.shape == logits.shape[:1] and table.shape[1:] == ids.shape[1:], "the table must be (vocabulary, k)")
        valid(words.dtype in ID_DTYPES and table.dtype in ID_DTYPES, "token ids and their table must be integers")
    tokens, experts, k = check_router(p, logits, weights, ids, sources)
    lanes = next_power_of_2(experts)
    height = max(256 // lanes, 1)
    p.launch(
        gems_topk_softplus_sqrt, cdiv(tokens, height),
        outs=Opaque(tuple(map(as_rows, (weights, ids, sources)))), logits=as_rows(logits),
        bias=bias and contiguous(p, bias), words=Opaque(words and contiguous(p, words)), table=Opaque(as_rows(table)),
        vocabulary=Opaque(table.shape[0] if table else 0), factor=factor.as_float(),
        shape=Shape(Opaque(tokens), experts), k=Opaque(k), RENORMALISE=renormalise, COMPUTE=compute_type(logits.dtype),
        ROWS=height, LANES=lanes, CHOICES=max(next_power_of_2(k), 8), num_warps=cdiv(lanes, 1024),
    )  # fmt: skip


_route = forward_only("topk_softplus_sqrt")


def topk_softplus_sqrt(
    topk_weights: Tensor, topk_indices: Tensor, token_expert_indices: Tensor, gating_output: Tensor, renormalize: bool,
    routed_scaling_factor: float, correction_bias: Tensor | None = None, input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill three (T, k) tensors from (T, E) logits: the weights, their experts, and `t * k + j`.

    `correction_bias` steers the choice, and is no part of the weights. With a table `tid2eid` (vocabulary, k), a
    token's experts are `tid2eid[input_ids[t]]` instead.
    """
    lookup = (None if tid2eid is None else input_ids, tid2eid)
    outs = (topk_weights, topk_indices, token_expert_indices)
    _route(gating_output, renormalize, routed_scaling_factor, correction_bias, *lookup, *outs)
