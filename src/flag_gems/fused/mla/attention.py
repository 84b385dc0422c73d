"""`latent_attention`: checks a call, and plans the kernels of kernels.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.decoding.linear import DECLARATION, check_operands
from flag_gems.fused.mla import reference
from flag_gems.fused.mla.kernels import Keys, Queries, Results, gems_mla, gems_mla_merge
from flag_gems.fused.mla.schedule import Work, gems_mla_schedule
from flag_gems.ops.matmul.gemm import IN_ORDER, Start, strides_of
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec
TOO_WIDE = "a latent and a RoPE part above 512 and 128, and above 256 each"
INTEGERS = (torch.int32, torch.int64)


class Choice(NamedTuple):
    """A kernel that takes `results`, `q`, `keys` and `work`, and how to launch it."""

    kernel: Callable[..., None]
    rows: int  # of a program
    keys: int  # in a tile
    programs_per_sm: int
    options: dict[str, Any]


def is_narrow(latent: int, rope: int) -> bool:
    return latent <= 512 and rope <= (256 if latent <= 256 else 128)


def choose_portable(p: PlanBuilder, q: Queries, keys: Keys) -> Choice:
    latent, rope = (max(16, next_power_of_2(each.value)) for each in (keys.LATENT, keys.ROPE))
    is_roomy = p.hardware.shared_memory >= 160 * 1024 and q.latent.itemsize == 2
    rows = 32 if q.rows.value > 16 and is_roomy else 16
    default = dict(BLOCK_M=rows, BLOCK_N=32 if is_roomy else 16, PROGRAMS_PER_SM=2, num_warps=4, num_stages=2)
    config = dict(p.config("mla", default, dtype=q.latent.dtype, rows=q.rows.value, latent=latent))
    block_n, programs = config.pop("BLOCK_N"), config.pop("PROGRAMS_PER_SM")
    return Choice(gems_mla, config["BLOCK_M"], block_n, programs, dict(config, BLOCK_LATENT=latent, BLOCK_ROPE=rope))


def with_unit_step(p: PlanBuilder, x: Spec) -> Spec:
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else contiguous(p, x)


def per_query(p: PlanBuilder, x: Spec | None) -> tuple[Opaque | bool, Opaque, Opaque]:
    x = x and with_unit_step(p, x)
    batch_stride, query_stride, _ = strides_of(x) if x else (0, 0, 0)
    return Opaque(x) if x else False, Opaque(batch_stride), Opaque(query_stride)


def capacity_of(batch: int, cache: Spec, block_table: Spec | None) -> int:
    """The tokens that a sequence can have in a cache of [pages, tokens, ...]."""
    if block_table is None:
        valid(cache.shape[0] == batch, "without a block table, the cache must have a page for each sequence")
        return cache.shape[1]
    fits = block_table.ndim == 2 and block_table.shape[0] == batch and block_table.dtype in INTEGERS
    valid(fits, "the block table must be [batch, pages], int32 or int64")
    return block_table.shape[1] * cache.shape[1]


def _plan_merge(p: PlanBuilder, results: Results, q: Queries, work: Work, start: Start) -> None:
    streams, workers, latent = work.streams.value, work.workers.value, results.out.shape[3]
    lines = q.rows.value * streams  # if they are too few to fill the GPU, programs take fewer columns and more pieces
    pieces, block = (4, 512) if lines >= 256 or workers <= 4 * streams else (32, 128) if lines >= 64 else (64, 64)
    config = dict(p.config("mla_merge", dict(PIECES=pieces, BLOCK=block, num_warps=4), lines=lines))
    block = config["BLOCK"] = min(config["BLOCK"], next_power_of_2(latent))
    p.launch(
        gems_mla_merge, (q.rows.value, cdiv(latent, block), min(streams, workers)), results=results, q=q, work=work,
        LATENT=latent, BEGIN=start.begin, **config, **start.options,
    )  # fmt: skip


@op(
    "flag_gems::latent_attention(Tensor q_latent, Tensor q_rope, Tensor latents, Tensor ropes, Tensor? block_table,"
    " Tensor? lengths, Tensor? indices, Tensor? mask, Tensor? sinks, float scale, bool causal)"
    " -> (Tensor, Tensor, Tensor)",
    reference=reference.attention,
    name="latent_attention",
    **{**DECLARATION, "declines": f"{DECLARATION['declines']}; {TOO_WIDE}"},
)
def plan_attention(
    p: PlanBuilder, q_latent: Spec, q_rope: Spec, latents: Spec, ropes: Spec, block_table: Spec | None,
    lengths: Spec | None, indices: Spec | None, mask: Spec | None, sinks: Spec | None, scale: Number, causal: bool,
    *, choose: Callable[[PlanBuilder, Queries, Keys], Choice] = choose_portable, start: Start = IN_ORDER,
) -> tuple[Spec, Spec, Spec]:  # fmt: skip
    valid(q_latent.ndim == q_rope.ndim == 4 and latents.ndim == ropes.ndim == 3, "q must be 4-d, and the cache 3-d")
    (batch, queries, heads, latent), (pages, page, rope) = q_latent.shape, ropes.shape
    fits = q_rope.shape == (batch, queries, heads, rope) and latents.shape == (pages, page, latent)
    valid(fits, "q and the cache differ in size")
    valid(q_latent.dtype is q_rope.dtype is latents.dtype is ropes.dtype, "q and the cache differ in dtype")
    capacity = capacity_of(batch, latents, block_table)
    fits = not lengths or (lengths.shape in ((batch,), (batch, queries)) and lengths.dtype in INTEGERS)
    valid(fits, "lengths must be [batch] or [batch, queries] integers")
    if indices:
        fits = indices.ndim == 3 and indices.shape[:2] == (batch, queries) and indices.dtype in INTEGERS
        valid(fits, "indices must be [batch, queries, chosen], int32 or int64")
        valid(not causal, "causal does not go with indices")
    fits = not mask or (mask.shape in ((batch, 1, capacity), (batch, queries, capacity)) and mask.dtype is torch.bool)
    valid(fits, "the mask must be [batch, queries or 1, tokens], bool")
    valid(not sinks or sinks.shape == (heads,), "there must be a sink for each head")
    check_operands(q_latent, latents, *((q_rope, ropes) if rope else ()))
    supported(is_narrow(latent, rope), TOO_WIDE)
    supported(q_latent.numel and latents.numel and capacity, "no queries, or no keys")
    q_rope, ropes = (q_rope, ropes) if rope else (q_latent, latents)

    per_batch = queries if indices or (mask and mask.shape[1] > 1) or (lengths and lengths.ndim == 2) else 1
    streams, rows, longest = batch * per_batch, queries // per_batch * heads, indices.shape[2] if indices else capacity
    supported(streams * (longest // 16 + 4) < 2**30 and capacity < 2**30, "too many keys")
    latent_batch, latent_query, latent_head, _ = strides_of(q_latent)
    rope_batch, rope_query, rope_head, _ = strides_of(q_rope)
    q = Queries(
        q_latent, q_rope, latent_batch, latent_query, latent_head, rope_batch, rope_query, rope_head, Opaque(heads),
        Opaque(rows), Opaque(queries - 1 if causal else 0), scale,
    )  # fmt: skip
    table, table_stride, _ = per_query(p, block_table and block_table.unsqueeze(1))
    (latent_page, latent_token, _), (rope_page, rope_token, _) = strides_of(latents), strides_of(ropes)
    keys = Keys(
        latents, ropes, latent_page, latent_token, rope_page, rope_token, Opaque(pages), Opaque(capacity), table,
        table_stride, *per_query(p, indices), *per_query(p, mask), constant(page if block_table else 0),
        constant(latent), constant(rope),
    )  # fmt: skip
    choice = choose(p, q, keys)
    blocks = cdiv(rows, choice.rows)
    workers = min(choice.programs_per_sm * p.hardware.sm_count // blocks, streams * (longest // (2 * choice.keys) + 2))
    workers = max(workers, 1)
    partial_rows = 2 * workers * rows if workers > 1 else 1
    length_strides = (*strides_of(lengths), 0)[:2] if lengths else (0, 0)
    is_ragged = any(length_strides)
    work = Work(
        lengths=Opaque(lengths) if lengths else False,
        table=Opaque(p.empty((2 * workers + streams + 1,), torch.int32)) if is_ragged else False,
        length_batch_stride=Opaque(length_strides[0]),
        length_query_stride=Opaque(length_strides[1]),
        longest=Opaque(longest),
        streams=Opaque(streams),
        per_batch=Opaque(per_batch),
        workers=Opaque(workers),
        BLOCK_N=constant(choice.keys),
    )
    results = Results(
        out=p.empty(q_latent.shape, q_latent.dtype),
        lse=p.empty((batch, queries, heads), torch.float32),
        max_logits=p.empty((batch, queries, heads), torch.float32),
        partial_out=p.empty((partial_rows, latent), torch.float32),
        partial_stats=p.empty((partial_rows, 2), torch.float32),
        sinks=Opaque(contiguous(p, sinks)) if sinks else False,
    )
    early = dict(start.options, BEGIN=start.begin)
    if is_ragged:
        p.launch(gems_mla_schedule, workers, work=work, BLOCK=256, **early)
    p.launch(choice.kernel, (blocks, workers), results=results, q=q, keys=keys, work=work, **choice.options, **early)
    if workers > 1:
        _plan_merge(p, results, q, work, start)
    return results.out, results.lse, results.max_logits


def _fake(q_latent: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q_latent.new_empty(q_latent.shape[:3], dtype=torch.promote_types(q_latent.dtype, torch.float32))
    return q_latent.new_empty(q_latent.shape), lse, torch.empty_like(lse)


_latent_attention = forward_only("latent_attention", _fake)


def latent_attention(
    q_latent: Tensor, q_rope: Tensor, latents: Tensor, ropes: Tensor, scale: float, *,
    block_table: Tensor | None = None, lengths: Tensor | None = None, indices: Tensor | None = None,
    mask: Tensor | None = None, sinks: Tensor | None = None, causal: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """softmax(scale * (q_latent @ latents.T + q_rope @ ropes.T)) @ latents, its logsumexp and its largest logit.

    The queries are [batch, queries, heads, size], and the cache [pages, tokens, size]. A row that sees no key gives 0,
    +inf and -inf. There is no gradient.

    Args:
        block_table: [batch, pages] lists each sequence's pages. Without it, sequence i is page i.
        lengths: [batch] or [batch, queries], how many of the tokens, or of the `indices`, are used.
        indices: [batch, queries, chosen], the tokens that each query sees. Any out of range, such as -1, is ignored.
        mask: [batch, queries or 1, tokens], false for the tokens to hide.
        sinks: [heads], a logit that joins the softmax's denominator, but not the logsumexp.
        causal: the queries are the sequence's last tokens.
    """
    return _latent_attention(
        q_latent, q_rope, latents, ropes, block_table, lengths, indices, mask, sinks, scale, causal
    )
