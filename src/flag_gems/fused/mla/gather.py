"""Copies keys out of FP8 paged caches: the chosen latents, dequantised, and whole sequences of the indexer's keys.

    latent = cat(values * the scale of their group, rope)

A program takes a block of tokens. Each chosen latent is read by many heads, so it is dequantised once, ahead of them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.mla import reference
from flag_gems.fused.mla.attention import INTEGERS, capacity_of
from flag_gems.fused.mla.indexer import aligned_strides
from flag_gems.fused.rows import writes
from flag_gems.ops.matmul.weight_only import STRIDED
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES
from flag_gems.runtime.planning.operands import Multiple, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec
_TOKENS = 8


class _Rows(NamedTuple):
    data: Spec  # [pages, tokens, WIDTH]
    page_stride: Multiple
    token_stride: Multiple
    WIDTH: Constant
    BLOCK: Constant


def _rows(x: Spec) -> _Rows:
    supported(x.strides[2] == 1 or x.shape[2] == 1, STRIDED)
    page_stride, token_stride = aligned_strides(x)
    return _Rows(x, page_stride, token_stride, constant(x.shape[2]), constant(next_power_of_2(x.shape[2])))


@triton.jit
def _tile(rows, page, token):
    column = tl.arange(0, rows.BLOCK)[None, :]
    return rows.data + (page * rows.page_stride + token * rows.token_stride)[:, None] + column, column < rows.WIDTH


@triton.jit
def _read(rows, page, token, exists):
    pointers, inside = _tile(rows, page, token)
    return tl.load(pointers, inside & exists[:, None], 0.0)


@triton.jit
def _write(rows, page, token, exists, values):
    pointers, inside = _tile(rows, page, token)
    tl.store(pointers, values, inside & exists[:, None])


@triton.jit(do_not_specialize=["places", "indices", "lengths", "sizes"])
def gems_gather_latents(
    out, places, values, scales, ropes, indices, lengths, sizes, PAGE: tl.constexpr, TOKENS: tl.constexpr
):
    chosen, capacity, first, places_stride = sizes
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    listed = chosen if lengths is None else tl.minimum(tl.load(lengths + row), chosen)
    index = tl.load(indices + row * chosen + place, place < listed, -1).to(tl.int64)
    page, token, exists = index // PAGE, index % PAGE, (index >= 0) & (index < capacity)
    tl.store(places + row * places_stride + place, tl.where(exists, first + place, -1), place < chosen)
    factors = _read(scales, page, token, exists)
    if factors.dtype == tl.uint8:  # a biased exponent
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    groups = (
        _read(values, page, token, exists).to(tl.float32).reshape(TOKENS, scales.BLOCK, values.BLOCK // scales.BLOCK)
    )
    _write(out[0], row, place, place < chosen, (groups * factors[:, :, None]).reshape(TOKENS, values.BLOCK))
    _write(out[1], row, place, place < chosen, _read(ropes, page, token, exists))


@op(
    "flag_gems::gather_latents(Tensor(a!) out, Tensor(b!) places, Tensor values, Tensor scales, Tensor ropes,"
    " Tensor indices, Tensor? lengths, int first) -> ()",
    reference=reference.gather_latents,
    name="gather_latents",
    dtypes=(*HALVES, torch.float32),
    opinfos=[],
    declines=STRIDED,
)
def plan_latents(
    p: PlanBuilder, out: Spec, places: Spec, values: Spec, scales: Spec, ropes: Spec, indices: Spec,
    lengths: Spec | None, first: int,
) -> None:  # fmt: skip
    """`places` gets `first` plus each index's place in its row, or -1 if that is out of range."""
    valid(indices.ndim == 2 and indices.dtype in INTEGERS, "indices must be [rows, chosen], int32 or int64")
    (rows, chosen), (pages, page, width) = indices.shape, values.shape
    valid(out.shape == (rows, chosen, width + ropes.shape[2]) and places.shape == indices.shape, "a wrong output")
    valid(not lengths or (lengths.shape == (rows,) and lengths.dtype in INTEGERS), "a row lacks its integer length")
    group = width // scales.shape[2]
    valid(group * scales.shape[2] == width and group == next_power_of_2(group), "a group must be a power of two")
    supported(places.strides[1] == 1 or chosen == 1, STRIDED)
    writes(p, out, places)
    p.launch(
        gems_gather_latents,
        (rows, cdiv(chosen, _TOKENS)),
        out=(_rows(out.narrow(2, 0, width)), _rows(out.narrow(2, width, ropes.shape[2])), constant(0)),
        places=places,
        values=_rows(values),
        scales=_rows(scales),
        ropes=_rows(ropes),
        indices=contiguous(p, indices),
        lengths=lengths and contiguous(p, lengths),
        sizes=(chosen, pages * page, first, places.strides[0]),
        PAGE=page,
        TOKENS=_TOKENS,
    )


@triton.jit(do_not_specialize=["block_table", "bounds", "sizes"])
def gems_gather_sequences(out, cache, block_table, bounds, sizes, PAGE: tl.constexpr, TOKENS: tl.constexpr):
    rows, pages, pages_each = sizes
    sequence = tl.program_id(0).to(tl.int64)
    start, end = tl.load(bounds + sequence).to(tl.int64), tl.load(bounds + sequence + 1).to(tl.int64)
    length = tl.minimum(tl.minimum(end, rows) - start, pages_each * PAGE).to(tl.int32)
    for base in range(tl.program_id(1) * TOKENS, length, tl.num_programs(1) * TOKENS):
        token = (base + tl.arange(0, TOKENS)).to(tl.int64)
        page = tl.load(block_table + sequence * pages_each + token // PAGE, token < length, -1).to(tl.int64)
        exists = (page >= 0) & (page < pages) & (start >= 0)
        _write(out, 0, start + token, exists, _read(cache, page, token % PAGE, exists))


@op(
    "flag_gems::gather_sequences(Tensor(a!) out, Tensor cache, Tensor block_table, Tensor bounds) -> ()",
    reference=reference.gather_sequences,
    name="gather_sequences",
    dtypes=(torch.uint8,),
    checks_own_dtypes=True,
    opinfos=[],
    declines=STRIDED,
)
def plan_sequences(p: PlanBuilder, out: Spec, cache: Spec, block_table: Spec, bounds: Spec) -> None:
    fits = out.ndim == 2 and cache.ndim == 3 and out.shape[1] == cache.shape[2] and out.dtype is cache.dtype
    valid(fits, "the output does not fit the cache")
    valid(bounds.ndim == 1 and bounds.numel and bounds.dtype in INTEGERS, "cu_seqlen must be a vector of integers")
    batch = bounds.numel - 1
    longest = min(capacity_of(batch, cache, block_table), out.shape[0])
    writes(p, out)
    p.launch(
        gems_gather_sequences,
        (batch, min(cdiv(longest, 64), cdiv(16 * p.hardware.sm_count, max(batch, 1)))),
        out=_rows(out.unsqueeze(0)),
        cache=_rows(cache),
        block_table=contiguous(p, block_table),
        bounds=contiguous(p, bounds),
        sizes=(out.shape[0], cache.shape[0], block_table.shape[1]),
        PAGE=cache.shape[1],
        TOKENS=64,
    )


gather_latents = forward_only("gather_latents")
gather_sequences = forward_only("gather_sequences")
