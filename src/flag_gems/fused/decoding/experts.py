"""The experts of a decoding step, where few tokens share an expert and sorting them would gain nothing.

    out = sum over a token's choices of share * down(activation(gate(x)) * up(x))

Both kernels are GEMVs. In the first, one program takes one choice and BLOCK_N rows of its gate and up. Choices vary
fastest in the grid, so tokens that share an expert meet in L2. In the second, one program takes BLOCK_N columns of a
token's result, from all of its choices at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.activation.gated import activate, activation_code
from flag_gems.fused.binding import forward_only
from flag_gems.fused.decoding import reference
from flag_gems.fused.decoding.linear import DECLARATION, check_operands
from flag_gems.ops.matmul.gemm import IN_ORDER, Start, strides_of
from flag_gems.ops.matmul.skinny.kernels import matvec
from flag_gems.ops.matmul.weight_only import STRIDED
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec
MOST_CHOICES = 16


class Sizes(NamedTuple):
    experts: Opaque
    hidden: int
    inner: int


class Experts(NamedTuple):
    data: Spec  # [experts, rows, K]
    expert_stride: int
    row_stride: int


@triton.jit
def gems_decode_experts_up(
    out, x, x_stride, weights, chosen, sizes,
    TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    choice, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    expert = tl.load(chosen + choice).to(tl.int64)
    if (expert >= 0) & (expert < sizes.experts):
        both = tl.arange(0, 2 * BLOCK_N)
        row = tl.minimum(block * BLOCK_N + both // 2, sizes.inner - 1) + both % 2 * sizes.inner
        rows = weights.data + expert * weights.expert_stride + row.to(tl.int64) * weights.row_stride
        sums = matvec(x + choice // TOP_K * x_stride, rows, None, 0, sizes.hidden, BLOCK_K)
        gate, up = tl.split(sums.to(out.dtype.element_ty).to(tl.float32).reshape(BLOCK_N, 2))
        column = block * BLOCK_N + tl.arange(0, BLOCK_N)
        tl.store(out + choice * sizes.inner + column, activate(gate, ACTIVATION)[0] * up, column < sizes.inner)


@triton.jit
def gems_decode_experts_down(
    out, x, weights, chosen, shares, sizes,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rank = tl.arange(0, CHOICES)[:, None, None]
    choice = token * TOP_K + rank
    expert = tl.load(chosen + choice, rank < TOP_K, -1).to(tl.int64)
    ranks = tl.arange(0, CHOICES)[:, None]
    share = tl.load(shares + token * TOP_K + ranks, ranks < TOP_K, 0.0).to(tl.float32)
    is_used = (expert >= 0) & (expert < sizes.experts)
    row = tl.minimum(column, sizes.hidden - 1).to(tl.int64)[None, :, None]
    rows = weights.data + expert * weights.expert_stride + row * weights.row_stride
    sums = tl.zeros((CHOICES, BLOCK_N, BLOCK_K), tl.float32)
    for start in range(0, sizes.inner, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, None, :]
        inside = is_used & (k < sizes.inner)
        tile = tl.load(rows + k, inside, 0.0, eviction_policy="evict_first")
        sums += tile.to(tl.float32) * tl.load(x + choice * sizes.inner + k, inside, 0.0).to(tl.float32)
    total = tl.sum(tl.sum(sums, 2) * share, 0)
    tl.store(out + token * sizes.hidden + column, total, column < sizes.hidden)


@op(
    "flag_gems::decode_experts(Tensor x, Tensor gate_up, Tensor down, Tensor shares, Tensor chosen, str activation)"
    " -> Tensor",
    reference=reference.experts,
    name="decode_experts",
    **DECLARATION,
)
def plan_experts(
    p: PlanBuilder, x: Spec, gate_up: Spec, down: Spec, shares: Spec, chosen: Spec, activation: str,
    *, start: Start = IN_ORDER,
) -> Spec:  # fmt: skip
    valid(x.ndim == chosen.ndim == 2 and down.ndim == 3, "x and the choices must be 2-d, and the weights 3-d")
    (tokens, hidden), (experts, _, inner), top_k = x.shape, down.shape, chosen.shape[1]
    valid(gate_up.shape == (experts, 2 * inner, hidden) and down.shape[1] == hidden, "the weights do not fit x")
    valid(shares.shape == chosen.shape == (tokens, top_k), "the shares and the choices must be [tokens, k]")
    valid(x.dtype is gate_up.dtype is down.dtype and chosen.dtype in (torch.int32, torch.int64), "a wrong dtype")
    supported(0 < top_k <= MOST_CHOICES and down.numel, f"empty experts, or not 1 to {MOST_CHOICES} choices")
    supported(all(each.is_contiguous() for each in (shares, chosen)), STRIDED)
    check_operands(x, gate_up, down)
    middle, out = p.empty((tokens * top_k, inner), x.dtype), p.empty(x.shape, x.dtype)
    features = dict(dtype=x.dtype, choices=tokens * top_k, hidden=hidden, inner=inner)
    shared: dict[str, Any] = dict(
        chosen=Opaque(chosen), sizes=Sizes(Opaque(experts), hidden, inner), TOP_K=top_k, BEGIN=start.begin
    )
    default = dict(BLOCK_N=2, BLOCK_K=min(max(16, next_power_of_2(hidden)), 1024), num_warps=4)
    config = p.config("matvec_experts_up", default, **features)
    p.launch(
        gems_decode_experts_up,
        (tokens * top_k, cdiv(inner, config["BLOCK_N"])),
        out=middle,
        x=x,
        x_stride=strides_of(x)[0],
        weights=Experts(gate_up, *strides_of(gate_up)[:2]),
        ACTIVATION=activation_code(activation).value,
        **shared,
        **config,
        **start.options,
    )
    choices = next_power_of_2(top_k)
    default = dict(BLOCK_N=4, BLOCK_K=min(next_power_of_2(inner), 2048 // choices), num_warps=4)
    config = p.config("matvec_experts_down", default, **features)
    p.launch(
        gems_decode_experts_down,
        (tokens, cdiv(hidden, config["BLOCK_N"])),
        out=out,
        x=middle,
        weights=Experts(down, *strides_of(down)[:2]),
        shares=Opaque(shares),
        CHOICES=choices,
        **shared,
        **config,
        **start.options,
    )
    return out


decode_experts = forward_only("decode_experts", lambda x, *others: x.new_empty(x.shape))
