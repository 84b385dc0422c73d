"""The lightning indexer of DeepSeek's sparse attention (DeepSeek-V3.2, 2025), which scores each key for each query.

    logits[s, t] = sum over heads h of weights[s, h] * relu(q[s, h] . k[t]) * scales[t]

A program holds the heads of a few queries as the columns of one matmul, and streams a run of keys past them. So the sum
over heads is mostly within a thread, and the [queries, heads, keys] scores never reach memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.mla import reference
from flag_gems.fused.mla.attention import INTEGERS, capacity_of, per_query, with_unit_step
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.ops.matmul.weight_only import STRIDED
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES, dtype_name
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec
_DTYPES = (*HALVES, torch.float32, torch.float8_e4m3fn)
LARGEST = 128
TOO_LARGE = f"more than {LARGEST} heads, or a larger head size"


class _Queries(NamedTuple):
    data: Spec  # [batch, queries, HEADS, D]
    batch_stride: Multiple
    query_stride: Multiple
    head_stride: Multiple
    weights: Opaque  # [batch, queries, HEADS], contiguous
    starts: Opaque | bool  # [batch, queries], contiguous
    ends: Opaque | bool
    queries: Opaque
    HEADS: Constant


class _Keys(NamedTuple):
    data: Spec  # [pages, tokens, D]
    page_stride: Multiple
    token_stride: Multiple
    scales: Opaque | bool  # [pages, tokens]
    scale_page_stride: Opaque
    scale_token_stride: Opaque
    block_table: Opaque | bool
    table_stride: Opaque
    pages: Opaque
    capacity: Opaque
    PAGE: Constant
    D: Constant


@triton.jit
def _ranges(q, keys, line, exists):
    starts, ends = tl.zeros(line.shape, tl.int32), tl.where(exists, keys.capacity, 0)
    if q.starts is not False:
        starts = tl.minimum(tl.maximum(tl.load(q.starts + line, exists, keys.capacity), 0), keys.capacity).to(tl.int32)
    if q.ends is not False:
        ends = tl.minimum(tl.maximum(tl.load(q.ends + line, exists, 0), 0), keys.capacity).to(tl.int32)
    return starts, ends


@triton.jit(do_not_specialize=["width", "run"])
def gems_indexer_logits(
    out, q, keys, width, run, QUERIES: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr
):
    HEADS: tl.constexpr = q.HEADS
    D: tl.constexpr = keys.D
    PAGE: tl.constexpr = keys.PAGE
    groups = tl.cdiv(q.queries, QUERIES)
    batch, first = (tl.program_id(0) // groups).to(tl.int64), (tl.program_id(0) % groups * QUERIES).to(tl.int64)
    line, exists = batch * q.queries + first + tl.arange(0, QUERIES), first + tl.arange(0, QUERIES) < q.queries
    starts, ends = _ranges(q, keys, line, exists)
    begin, end = tl.program_id(1) * run, tl.minimum((tl.program_id(1) + 1) * run, width)
    low = tl.minimum(tl.maximum(tl.min(starts) // BLOCK_N * BLOCK_N, begin), end)
    high = tl.maximum(tl.minimum(tl.cdiv(tl.max(ends), BLOCK_N) * BLOCK_N, end), low)
    lane, d, column = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, QUERIES * BLOCK_H)
    rows = out + line[None, :] * width
    for base in range(begin, low, BLOCK_N):
        tl.store(rows + (base + lane)[:, None], float("-inf"), (base + lane < low)[:, None] & exists[None, :])
    for base in range(high, end, BLOCK_N):
        tl.store(rows + (base + lane)[:, None], float("-inf"), (base + lane < end)[:, None] & exists[None, :])

    query, head = first + column // BLOCK_H, column % BLOCK_H
    is_head = (query < q.queries) & (head < HEADS) & (low < high)
    heads = q.data + (batch * q.batch_stride + query * q.query_stride + head.to(tl.int64) * q.head_stride)
    queries = tl.load(heads[:, None] + d, is_head[:, None] & (d < D), 0.0)
    weights = tl.load(q.weights + (batch * q.queries + query) * HEADS + head, is_head, 0.0).to(tl.float32)
    last = tl.minimum(tl.max(ends), end)
    for base in range(low, high, BLOCK_N):
        token = base + lane
        page, within, visible = batch, token.to(tl.int64), token < last
        if keys.block_table is not False:
            page = tl.load(keys.block_table + batch * keys.table_stride + token // PAGE, visible, -1).to(tl.int64)
            within, visible = (token % PAGE).to(tl.int64), (page >= 0) & (page < keys.pages)
        key_rows = keys.data + (page * keys.page_stride + within * keys.token_stride)
        tile = tl.load(key_rows[:, None] + d, visible[:, None] & (d < D), 0.0)
        scores = tl.maximum(tl.dot(tile, queries.trans(), input_precision="ieee"), 0.0, tl.PropagateNan.ALL)
        logits = tl.sum((scores * weights[None, :]).reshape(BLOCK_N, QUERIES, BLOCK_H), 2)
        if keys.scales is not False:
            scales = keys.scales + page * keys.scale_page_stride + within * keys.scale_token_stride
            logits *= tl.load(scales, visible, 0.0).to(tl.float32)[:, None]
        is_seen = visible[:, None] & (token[:, None] >= starts[None, :]) & (token[:, None] < ends[None, :])
        tl.store(
            rows + token[:, None], tl.where(is_seen, logits, float("-inf")), (token < end)[:, None] & exists[None, :]
        )


def aligned_strides(x: Spec) -> list[Multiple]:
    """All but the last, with the largest alignment that they share, as one-byte elements need for wide loads."""
    strides = strides_of(x)[:-1]
    unit = next(each for each in (16, 8, 4, 1) if not any(stride % each for stride in strides))
    return [Multiple(stride, unit) for stride in strides]


@op(
    "flag_gems::indexer_logits(Tensor q, Tensor keys, Tensor weights, Tensor? scales, Tensor? block_table,"
    " Tensor? starts, Tensor? ends, SymInt width) -> Tensor",
    reference=reference.indexer_logits,
    name="indexer_logits",
    dtypes=_DTYPES,
    checks_own_dtypes=True,
    opinfos=[],
    declines=f"{STRIDED}; {TOO_LARGE}",
)
def plan_logits(
    p: PlanBuilder, q: Spec, keys: Spec, weights: Spec, scales: Spec | None, block_table: Spec | None,
    starts: Spec | None, ends: Spec | None, width: int,
) -> Spec:  # fmt: skip
    valid(
        q.ndim == 4 and keys.ndim == 3 and q.shape[3] == keys.shape[2], "q must be 4-d, and the keys 3-d, of one size"
    )
    valid(q.dtype is keys.dtype and q.dtype.is_floating_point, "q and the keys must have one floating-point dtype")
    valid(weights.shape == q.shape[:3], "there must be a weight for each query and head")
    valid(not scales or scales.shape == keys.shape[:2], "there must be a scale for each key")
    fits = all(each.shape == q.shape[:2] and each.dtype in INTEGERS for each in (starts, ends) if each)
    valid(fits and width >= 0, "each query needs an integer start and end, and the width must not be negative")
    (batch, queries, heads, d), capacity = q.shape, capacity_of(q.shape[0], keys, block_table)
    supported(q.dtype in (*_DTYPES, torch.float8_e4m3fnuz), f"dtype {dtype_name(q.dtype)}")
    supported(keys.strides[2] == 1 or d == 1, STRIDED)
    supported(heads <= LARGEST and d <= LARGEST, TOO_LARGE)
    supported(q.numel and keys.numel and capacity and max(capacity, width) < 2**30, "no keys, or too many")
    block_h = max(16, next_power_of_2(heads))
    is_roomy = p.hardware.shared_memory >= 160 * 1024 and q.itemsize <= 2
    group, block = (1, 32) if not is_roomy else (1, 128) if queries == 1 else (128 // block_h, 64)
    default = dict(QUERIES=group, BLOCK_N=block, RUN=4096, num_warps=4, num_stages=3 if is_roomy else 1)
    config = dict(p.config("indexer_logits", default, dtype=q.dtype, queries=queries, paged=bool(block_table)))
    groups, block = batch * cdiv(queries, config["QUERIES"]), config["BLOCK_N"]
    runs = min(max(cdiv(width, config.pop("RUN")), cdiv(8 * p.hardware.sm_count, groups)), 2**15)
    run = max(cdiv(width, runs * block), 2) * block
    out, q = p.empty((batch, queries, width), torch.float32), with_unit_step(p, q)
    first, last = (Opaque(contiguous(p, each)) if each else False for each in (starts, ends))
    table, table_stride, _ = per_query(p, block_table and block_table.unsqueeze(1))
    (batch_stride, query_stride, head_stride), (page_stride, token_stride) = aligned_strides(q), aligned_strides(keys)
    scale_page_stride, scale_token_stride = map(Opaque, strides_of(scales) if scales else (0, 0))
    p.launch(
        gems_indexer_logits,
        (groups, cdiv(width, run)),
        out=out,
        q=_Queries(
            q, batch_stride, query_stride, head_stride, Opaque(contiguous(p, weights)), first, last, Opaque(queries),
            constant(heads),
        ),
        keys=_Keys(
            keys, page_stride, token_stride, Opaque(scales) if scales else False,
            scale_page_stride, scale_token_stride, table, table_stride, Opaque(keys.shape[0]),
            Opaque(capacity), constant(keys.shape[1] if block_table else 0), constant(d),
        ),
        width=width,
        run=run,
        BLOCK_H=block_h,
        BLOCK_D=max(32, next_power_of_2(d)),
        **config,
    )  # fmt: skip
    return out


def _fake(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], others[-1]), dtype=torch.float64 if q.dtype is torch.float64 else torch.float32)


_indexer_logits = forward_only("indexer_logits", _fake)


def indexer_logits(
    q: Tensor, keys: Tensor, weights: Tensor, *, scales: Tensor | None = None, block_table: Tensor | None = None,
    starts: Tensor | None = None, ends: Tensor | None = None, width: int | None = None,
) -> Tensor:  # fmt: skip
    """The sum over heads of `weights * relu(q @ keys.T) * scales`, as float32 [batch, queries, width].

    q is [batch, queries, heads, size], and the keys [pages, tokens, size]. There is no gradient.

    Args:
        weights: [batch, queries, heads].
        scales: [pages, tokens], for quantised keys.
        block_table: [batch, pages] lists each sequence's pages. Without it, sequence i is page i.
        starts, ends: [batch, queries]. Outside its range a query gets -inf.
        width: by default, the tokens that a sequence can have.
    """
    if width is None:
        width = keys.shape[1] * (1 if block_table is None else block_table.shape[-1])
    return _indexer_logits(q, keys, weights, scales, block_table, starts, ends, width)
