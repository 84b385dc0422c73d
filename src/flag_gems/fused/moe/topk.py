"""MoE routers for serving: top-k of a softmax, and DeepSeek-V3's group-limited top-k.

A program holds its tokens' scores in registers, and takes the argmax k times. Among equal scores, the first wins.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.moe import reference
from flag_gems.fused.moe.sort import ID_DTYPES
from flag_gems.fused.rows import as_rows, tile, writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Spec = TensorSpec
_LOWEST = tl.constexpr(float("-inf"))
_MOST_EXPERTS = 8192


@triton.jit
def _argmax(scores, free):
    """The first largest of the free scores in each row. NaN counts as lowest, so that the choices always differ."""
    scores = tl.where(free & (scores == scores), scores, _LOWEST)
    lane = tl.arange(0, scores.shape[1])[None, :]
    return tl.min(tl.where(free & (scores == tl.max(scores, 1, keep_dims=True)), lane, scores.shape[1]), 1)[:, None]


@triton.jit
def top_k(scores, values, free, k, CHOICES: tl.constexpr):
    """The lanes of each row's k best scores, best first, and the values in those lanes."""
    lane, choice = tl.arange(0, scores.shape[1])[None, :], tl.arange(0, CHOICES)[None, :]
    lanes = tl.zeros((scores.shape[0], CHOICES), tl.int32)
    picked = tl.zeros((scores.shape[0], CHOICES), values.dtype)
    free = tl.broadcast_to(free, scores.shape)
    for step in range(k):
        best = _argmax(scores, free)
        lanes = tl.where(choice == step, best, lanes)
        picked = tl.where(choice == step, tl.sum(tl.where(lane == best, values, 0.0), 1)[:, None], picked)
        free &= lane != best
    return lanes, picked


@triton.jit(do_not_specialize=["tokens", "k"])
def gems_topk_softmax(
    weights, ids, sources, logits, tokens, experts, k,
    RENORMALISE: tl.constexpr, COMPUTE: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    token, lane, choice = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES), tl.arange(0, CHOICES)
    exists, free = (token < tokens)[:, None], (lane < experts)[None, :]
    scores = tl.load(tile(logits, token, lane), exists & free, _LOWEST).to(COMPUTE)
    exps = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    chosen, picked = top_k(scores, exps, free, k, CHOICES)
    mask = exists & (choice < k)[None, :]
    tl.store(tile(weights, token, choice), picked / tl.sum(picked if RENORMALISE else exps, 1)[:, None], mask)
    tl.store(tile(ids, token, choice), chosen, mask)
    tl.store(tile(sources, token, choice), choice[None, :] * tokens + token[:, None], mask)


@triton.jit(do_not_specialize=["groups", "kept", "k"])
def gems_grouped_topk(
    weights, ids, logits, bias, factor, groups, size, kept, k,
    SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr, COMPUTE: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """One token a program. Its scores are a [group, member] tile, and then one row."""
    token, lane = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, GROUPS * SIZE)
    expert, exists = lane // SIZE * size + lane % SIZE, (lane // SIZE < groups) & (lane % SIZE < size)
    values = tl.load(tile(logits, token, expert), exists[None, :], 0.0).to(COMPUTE)
    if SIGMOID:
        values = 1.0 / (1.0 + tl.exp(-values))
    scores = values + tl.load(bias + expert, exists, 0.0).to(COMPUTE)[None, :]
    by_group, members = tl.reshape(scores, (GROUPS, SIZE)), tl.reshape(exists, (GROUPS, SIZE))
    group_scores = tl.sum(top_k(by_group, by_group, members, tl.minimum(size, 2), 2)[1], 1)[None, :]
    group = tl.arange(0, GROUPS)
    winners = top_k(group_scores, group_scores, (group < groups)[None, :], kept, GROUPS)[0]
    is_kept = tl.max(((winners == group[:, None]) & (group < kept)[None, :]).to(tl.int32), 1)
    free = tl.reshape(members & (is_kept > 0)[:, None], (1, GROUPS * SIZE))
    chosen, picked = top_k(scores, values, free, k, CHOICES)
    if RENORMALISE:
        picked /= tl.sum(picked) + 1e-20
    choice = tl.arange(0, CHOICES)
    tl.store(tile(weights, token, choice), picked * tl.cast(factor, COMPUTE), (choice < k)[None, :])
    tl.store(tile(ids, token, choice), chosen // SIZE * size + chosen % SIZE, (choice < k)[None, :])


def _check_logits(logits: Spec) -> tuple[int, ...]:
    valid(logits.ndim == 2, "the scores must be (tokens, experts)")
    return logits.shape


def check_router(p: PlanBuilder, logits: Spec, weights: Spec, ids: Spec, sources: Spec) -> tuple[int, int, int]:
    """For a router that fills three outputs. Returns the numbers of tokens, experts and choices."""
    tokens, experts = _check_logits(logits)
    valid(ids.ndim == 2 and weights.shape == sources.shape == (tokens, ids.shape[1]) == ids.shape, "outputs are (T, k)")
    valid(
        weights.dtype in FLOATS and ids.dtype in ID_DTYPES and sources.dtype in ID_DTYPES,
        "weights are floats, and indices integers",
    )
    k = ids.shape[1]
    valid(0 < k <= experts, "k must be between 1 and the number of experts")
    writes(p, weights, ids, sources)
    supported(experts <= _MOST_EXPERTS, "too many experts")
    return tokens, experts, k


@op(
    "flag_gems::topk_softmax(Tensor logits, bool renormalise, Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) sources)"
    " -> ()",
    reference=reference.topk_softmax,
    name="topk_softmax",
    dtypes=FLOATS,
    opinfos=[],
)
def plan_softmax(p: PlanBuilder, logits: Spec, renormalise: bool, weights: Spec, ids: Spec, sources: Spec) -> None:
    tokens, experts, k = check_router(p, logits, weights, ids, sources)
    lanes = next_power_of_2(experts)
    height = max(256 // lanes, 1)  # one warp a program keeps the many reductions free of barriers
    p.launch(
        gems_topk_softmax, cdiv(tokens, height),
        weights=Opaque(as_rows(weights)), ids=Opaque(as_rows(ids)), sources=Opaque(as_rows(sources)),
        logits=as_rows(logits), tokens=tokens, experts=experts, k=k, RENORMALISE=renormalise,
        COMPUTE=compute_type(logits.dtype), ROWS=height, LANES=lanes, CHOICES=max(next_power_of_2(k), 8),
        num_warps=cdiv(lanes, 1024),
    )  # fmt: skip


@op(
    "flag_gems::grouped_topk(Tensor logits, Tensor bias, int groups, int kept, int k, bool sigmoid, bool renormalise,"
    " float factor) -> (Tensor, Tensor)",
    reference=reference.grouped_topk,
    name="grouped_topk",
    dtypes=FLOATS,
    opinfos=[],
)
def plan_grouped(
    p: PlanBuilder, logits: Spec, bias: Spec, groups: int, kept: int, k: int, sigmoid: bool, renormalise: bool,
    factor: Number,
) -> tuple[Spec, Spec]:  # fmt: skip
    tokens, experts = _check_logits(logits)
    valid(bias.shape == (experts,), "the bias needs an entry for each expert")
    valid(0 < kept <= groups and experts % groups == 0, "n_group must divide the experts, and be at least topk_group")
    size = experts // groups
    valid(0 < k <= kept * size, "topk must be between 1 and the number of experts in the groups that are kept")
    supported(experts <= _MOST_EXPERTS, "too many experts")
    weights, ids = p.empty((tokens, k), torch.float32), p.empty((tokens, k), torch.int32)
    padded_groups, padded_size = next_power_of_2(groups), next_power_of_2(size)
    p.launch(
        gems_grouped_topk, tokens,
        weights=as_rows(weights), ids=as_rows(ids), logits=as_rows(logits), bias=contiguous(p, bias),
        factor=factor.as_float(), groups=groups, size=size, kept=kept, k=k, SIGMOID=sigmoid, RENORMALISE=renormalise,
        COMPUTE=compute_type(logits.dtype), GROUPS=padded_groups, SIZE=padded_size, CHOICES=next_power_of_2(max(k, 8)),
        num_warps=cdiv(padded_groups * padded_size, 1024),
    )  # fmt: skip
    return weights, ids


def _fake_grouped(logits: Tensor, bias: Tensor, groups: int, kept: int, k: int, *options: object) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty((logits.shape[0], k), dtype=dtype) for dtype in (torch.float32, torch.int32))


_topk_softmax = forward_only("topk_softmax")
_grouped_topk = forward_only("grouped_topk", _fake_grouped)


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """Fill three (T, k) tensors: the k largest of the softmax of (T, E) logits, their experts, and `j * T + t`."""
    _topk_softmax(gating_output, renormalize, topk_weights, topk_indices, token_expert_indices)


def grouped_topk(
    scores: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int = 0,
) -> tuple[Tensor, Tensor]:
    """The float32 weights and int32 ids of the best experts in the best groups. A group scores its two best.

    `scoring_func` 1 takes the sigmoid of the scores first. `bias` steers the choice, and is no part of the weights.
    """
    if scoring_func not in (0, 1):
        raise ValueError(f"scoring_func must be 0 (none) or 1 (sigmoid), not {scoring_func!r}")
    return _grouped_topk(scores, bias, n_group, topk_group, topk, scoring_func == 1, renormalize, routed_scaling_factor)
