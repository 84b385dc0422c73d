"""Skipping what a mask tensor hides. A first kernel reduces each row of the mask to a span of keys, [first, end).

Programs then loop only over their rows' spans. A span is *exact* if the mask neither hides nor changes a score within
it, as holds for padding, causal, sliding-window and packed masks. Where all of a program's spans are, it reads no mask.
FlashMask (Wang et al., 2024) describes masks in the same way.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import scores
from flag_gems.ops.attention.problem import Attention, has_aligned_rows
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec

# An entry up to HIDDEN has a weight of exactly 0 if its row also has one above SHOWN. For cuDNN, False becomes -65504.
HIDDEN = tl.constexpr(-6e4)
SHOWN = tl.constexpr(-1e4)
_MOST_COPIED_BYTES = 32 * 2**20
_BEYOND = tl.constexpr(2**30)


class Spans(NamedTuple):
    """`data` is int32 (batch or 1, 3, queries or 1), and has each row's first key, end, and whether it is exact."""

    data: TensorSpec
    batch_stride: int
    plane_stride: int
    row_stride: int


@triton.jit
def _additive(entries, inside):
    if entries.dtype == tl.int1:
        entries = tl.where(entries, 0.0, -scores.INF)
    return tl.where(inside, entries.to(tl.float32), -scores.INF)


@triton.jit(do_not_specialize=["spans", "copy", "copy_stride", "rows", "keys", "has_window"])
def gems_attention_spans(
    spans, copy, copy_stride, bias, rows, keys, has_window, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """A program takes BLOCK_M rows, which it also writes to `copy` unless `copy_stride` is 0.

    With a window, only -inf hides a key: the entries above SHOWN may all lie outside the window.
    """
    batch, block = tl.program_id(0) // tl.cdiv(rows, BLOCK_M), tl.program_id(0) % tl.cdiv(rows, BLOCK_M)
    row = tl.minimum(block * BLOCK_M + tl.arange(0, BLOCK_M), rows - 1)
    limit, zeros = tl.where(has_window != 0, -scores.INF, HIDDEN), tl.zeros((BLOCK_M,), tl.int32)
    first, end, unchanged, level = zeros + keys, zeros, zeros, zeros  # level: 1 for a finite entry, 2 above SHOWN
    for n in range(0, keys, BLOCK_N):
        columns = n + tl.arange(0, BLOCK_N)[None, :]
        given = scores.load_bias(bias, batch, 0, row[:, None], columns)
        entries = _additive(given, columns < keys)
        tl.store(copy + (batch * rows + row[:, None]) * copy_stride + columns, given, columns < copy_stride)
        first = tl.minimum(first, tl.min(tl.where(entries <= limit, keys, columns), 1))
        end = tl.maximum(end, tl.max(tl.where(entries <= limit, 0, columns + 1), 1))
        unchanged += tl.sum((entries == 0).to(tl.int32), 1)
        level = tl.maximum(level, tl.max((entries != -scores.INF).to(tl.int32) + (entries > SHOWN).to(tl.int32), 1))
    averages = level == 1  # a row of only large finite numbers still has weights that sum to 1
    first, end = tl.where(averages, 0, tl.minimum(first, end)), tl.where(averages, keys, end)
    at = _address(spans, batch, row)
    tl.store(at, first)
    tl.store(at + spans.plane_stride, end)
    tl.store(at + 2 * spans.plane_stride, (unchanged == end - first).to(tl.int32))


def _copy_shape(bias: TensorSpec) -> tuple[int, int, int, int]:
    batch_stride, _, row_stride, _ = strides_of(bias)
    return bias.shape[0] if batch_stride else 1, 1, bias.shape[2] if row_stride else 1, cdiv(bias.shape[3], 16) * 16


def is_copied(bias: TensorSpec) -> bool:
    """Whether `plan_spans` aligns the mask's rows."""
    is_small = math.prod(_copy_shape(bias)) * bias.itemsize <= _MOST_COPIED_BYTES
    return not has_aligned_rows(bias) and not strides_of(bias)[1] and is_small


def plan_spans(p: PlanBuilder, a: Attention) -> tuple[Spans | Literal[False], Attention]:
    """The spans, and the call with its mask's rows aligned, so that every length gets one variant and wide loads.

    A mask that differs between heads gets neither: it would be read twice, and is seldom more than a position bias.
    """
    bias = a.bias
    if bias is None or not bias.numel or bias.dtype is torch.float64 or not a.without_bias().is_plain:
        return False, a
    if strides_of(bias)[1]:
        return False, a
    (batch, _, rows, width), keys, copies = _copy_shape(bias), bias.shape[3], is_copied(bias)
    spans = Spans(p.empty((batch, 3, rows), torch.int32), 3 * rows * (batch > 1), rows, int(rows > 1))
    copy = p.empty((batch, 1, rows, width), bias.dtype) if copies else bias
    config = p.config("attention_spans", dict(BLOCK_M=32, BLOCK_N=128, num_warps=8), keys=keys)
    p.launch(
        gems_attention_spans,
        batch * cdiv(rows, config["BLOCK_M"]),
        spans=spans,
        copy=copy,
        copy_stride=width * copies,
        bias=a.scoring(vector_bias=False).bias,
        rows=rows,
        keys=keys,
        has_window=int(a.window_left is not None or a.window_right is not None),
        **config,
    )
    return spans, replace(a, bias=copy.narrow(3, 0, keys).expand(bias.shape))


@triton.jit
def _address(spans, batch, rows):
    return spans.data + tl.cast(batch, tl.int64) * spans.batch_stride + rows * spans.row_stride


@triton.jit
def _load(spans, batch, rows, queries):
    at = _address(spans, batch, tl.minimum(rows, queries - 1))
    return tl.load(at), tl.load(at + spans.plane_stride), tl.load(at + 2 * spans.plane_stride)


@triton.jit
def narrow_keys(spans, batch, rows, queries, start, stop, BLOCK_N: tl.constexpr):
    """(start, stop, whether each span is exact, the argument of `mask_keys`) for a program that holds `rows`."""
    first, end, is_exact = _load(spans, batch, rows, queries)
    earliest = tl.min(tl.where(first < end, first, _BEYOND), 0)
    stop = tl.minimum(stop, tl.max(end, 0))
    start += tl.maximum(earliest - start, 0) // BLOCK_N * BLOCK_N
    return start, stop, is_exact != 0, (first, end, tl.max(first, 0), tl.min(end, 0))


@triton.jit
def trim_keys(scoring, batch, start, stop, BLOCK_N: tl.constexpr):
    """[start, stop) without the hidden keys at its ends, for a mask of one row. Decoding does this itself.

    A short range stays whole: waiting for the mask would cost more than it can save.
    """
    if stop - start >= 1024:
        first, end = tl.full((1024,), _BEYOND, tl.int32), tl.zeros((1024,), tl.int32)
        for n in range(start, stop, 1024):
            columns = n + tl.arange(0, 1024)
            entries = _additive(scores.load_bias(scoring.bias, batch, 0, 0, columns), columns < stop)
            first = tl.minimum(first, tl.where(entries == -scores.INF, _BEYOND, columns))
            end = tl.where(entries == -scores.INF, end, columns + 1)
        start, stop = start + (tl.min(first, 0) - start) // BLOCK_N * BLOCK_N, tl.max(end, 0)
    return start, stop


@triton.jit
def mask_keys(s, own_spans, n):
    """-inf outside the spans, for a tile of scores whose first key is `n`."""
    first, end, latest_first, earliest_end = own_spans
    if (n < latest_first) | (n + s.shape[1] > earliest_end):
        columns = n + tl.arange(0, s.shape[1])[None, :]
        s = tl.where((columns >= first[:, None]) & (columns < end[:, None]), s, -scores.INF)
    return s


@triton.jit
def narrow_queries(spans, batch, first_key, end_key, queries, start, stop, BLOCK_M: tl.constexpr):
    """For a program that holds the keys [first_key, end_key): (start, stop) of the queries that see any of them,
    whether those queries' spans are exact, and a range of exact ones that see them all."""
    zeros = tl.zeros((512,), tl.int32)
    any_start, any_stop, inexact = zeros + _BEYOND, zeros, zeros
    all_start, all_stop, all_count = zeros + _BEYOND, zeros, zeros
    for m in range(start, stop, 512):
        rows = m + tl.arange(0, 512)
        first, end, is_exact = _load(spans, batch, rows, queries)
        sees_any = (rows < stop) & (first < end_key) & (end > first_key)
        sees_all = sees_any & (is_exact != 0) & (first <= first_key) & (end >= end_key)
        any_start = tl.minimum(any_start, tl.where(sees_any, rows, _BEYOND))
        any_stop = tl.where(sees_any, rows + 1, any_stop)
        inexact |= (sees_any & (is_exact == 0)).to(tl.int32)
        all_start = tl.minimum(all_start, tl.where(sees_all, rows, _BEYOND))
        all_stop = tl.where(sees_all, rows + 1, all_stop)
        all_count += sees_all.to(tl.int32)
    clear_start, clear_stop = tl.min(all_start, 0), tl.max(all_stop, 0)
    clear_stop = tl.where(tl.sum(all_count, 0) == clear_stop - clear_start, clear_stop, 0)
    start = tl.min(any_start, 0) // BLOCK_M * BLOCK_M
    return start, tl.max(any_stop, 0), tl.max(inexact, 0) == 0, (clear_start, clear_stop)


@triton.jit
def mask_queries(s, dp, spans, clear, batch, m, columns, queries):
    """(s, dp) with -inf and 0 outside the spans, for (keys, queries) tiles whose first query is `m`."""
    clear_start, clear_stop = clear
    if (m < clear_start) | (tl.minimum(m + s.shape[1], queries) > clear_stop):
        first, end, _ = _load(spans, batch, m + tl.arange(0, s.shape[1]), queries)
        is_visible = (columns >= first[None, :]) & (columns < end[None, :])
        s, dp = tl.where(is_visible, s, -scores.INF), tl.where(is_visible, dp, 0.0)
    return s, dp
