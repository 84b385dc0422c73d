"""Segmented reduction: out[outer, s, inner] = reduce(data[outer, start[s]:end[s], inner]), and its gradient.

A program takes SEGMENTS segments side by side, ROWS rows of each at a time, and COLUMNS of the inner elements. That
suits segments of about the mean length. One that is much longer is left out, and afterwards gets the whole tile.
Tiles are [segment, row, column].
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Pointer
from flag_gems.engines.maths import convert, divide, maximum, minimum
from flag_gems.runtime.planning.operands import Number
from flag_gems.runtime.planning.variants import Constant

_LONG = tl.constexpr(8)  # steps of ROWS rows


class Rows(NamedTuple):
    """[outer, rows, inner]"""

    data: Pointer
    outer_stride: Integer
    row_stride: Integer
    inner_stride: Integer


class Segments(NamedTuple):
    """Segment `s` ends at `ends[outer, s]`. The first one starts at `ends[outer, -1]` if `has_start`, or else at 0."""

    bounds: Pointer
    first_end: Integer  # the offset of `ends[0, 0]`
    outer_stride: Integer
    stride: Integer
    has_start: Integer
    count: Integer  # type: ignore[assignment]  # it hides tuple.count
    rows: Integer  # of the data


class Forward(NamedTuple):
    out: Rows
    data: Rows
    initial: Number | float
    of_empty_mean: Number | float
    COMPUTE: Constant  # last, since Triton 3.6 loses the constants of a nested tuple unless one follows it


class Backward(NamedTuple):
    data_grad: Rows
    data: Rows
    grad: Rows
    out: Rows
    initial: Number | float
    COMPUTE: Constant


@triton.jit
def _at(rows, outer, row, column):
    return rows.data + (outer * rows.outer_stride + row * rows.row_stride + column * rows.inner_stride)


@triton.jit
def _load(rows, outer, row, column, wanted, OTHER: tl.constexpr):
    value = tl.load(_at(rows, outer, row, column), wanted, OTHER)
    return convert(value, tl.float64 if value.dtype == tl.float64 else tl.float32)


@triton.jit
def _bounds(segments, outer, segment):
    """The first row and the end of each segment, which are 0 past the last one."""
    ends = segments.bounds + (segments.first_end + outer * segments.outer_stride + segment * segments.stride)
    exists = segment < segments.count
    start = tl.load(ends - segments.stride, exists & ((segment > 0) | (segments.has_start != 0)), 0)
    return start, tl.load(ends, exists, 0)


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _combine(a, b, REDUCE: tl.constexpr):
    if REDUCE == "max":
        return maximum(a, b)
    elif REDUCE == "min":
        return minimum(a, b)
    elif REDUCE == "prod":
        return a * b
    else:
        return a + b


@triton.jit
def _fold(tile, REDUCE: tl.constexpr):
    """Over the rows."""
    if tile.shape[1] == 1:
        return tile
    elif REDUCE == "max" or REDUCE == "min":
        extreme = tl.max(tile, 1, keep_dims=True) if REDUCE == "max" else tl.min(tile, 1, keep_dims=True)
        return tl.where(tl.max((tile != tile).to(tl.int32), 1, keep_dims=True) > 0, float("nan"), extreme)
    elif REDUCE == "prod":
        return tl.reduce(tile, 1, _multiply, keep_dims=True)
    else:
        return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def reduce_segments(tensors, outer, segment, start, length, column, wanted, REDUCE: tl.constexpr, ROWS: tl.constexpr):
    dtype: tl.constexpr = tensors.out.data.dtype.element_ty
    compute: tl.constexpr = tensors.COMPUTE
    identity: tl.constexpr = (
        float("-inf") if REDUCE == "max" else float("inf") if REDUCE == "min" else 1.0 if REDUCE == "prod" else 0.0
    )
    acc = tl.full((wanted.shape[0], ROWS, wanted.shape[2]), identity, compute)
    for first in range(0, tl.max(length), ROWS):
        row = first + tl.arange(0, ROWS)[None, :, None]
        acc = _combine(acc, _load(tensors.data, outer, start + row, column, wanted & (row < length), identity), REDUCE)
    total = _fold(acc, REDUCE)
    total = _combine(total, tl.zeros_like(total) + convert(convert(tensors.initial, dtype), compute), REDUCE)
    if REDUCE == "mean":
        total = tl.where(
            length > 0, divide(total, tl.zeros_like(total) + length.to(compute)), tensors.of_empty_mean.to(compute)
        )
    tl.store(_at(tensors.out, outer, segment, column), convert(total, dtype), wanted)


@triton.jit
def spread_gradients(tensors, outer, segment, start, length, column, wanted, REDUCE: tl.constexpr, ROWS: tl.constexpr):
    dtype: tl.constexpr = tensors.data_grad.data.dtype.element_ty
    share, longest = _load(tensors.grad, outer, segment, column, wanted, 0.0), tl.max(length)
    if REDUCE == "mean":
        share = divide(share, tl.zeros_like(share) + length.to(share.dtype))
    elif REDUCE != "sum":
        result = _load(tensors.out, outer, segment, column, wanted, 0.0)
        marked = tl.zeros((wanted.shape[0], ROWS, wanted.shape[2]), tl.int32)  # extremes, or zeros of a product
        nans, others = marked, tl.full(marked.shape, 1, share.dtype)
        for first in range(0, longest, ROWS):
            row = first + tl.arange(0, ROWS)[None, :, None]
            inside = wanted & (row < length)
            value = _load(tensors.data, outer, start + row, column, inside, 1.0)
            nans += (value != value).to(tl.int32)
            marked += (inside & (value == (0.0 if REDUCE == "prod" else result))).to(tl.int32)
            others *= tl.where((value == 0) | (value != value), 1.0, value)
        marked, nans = _fold(marked, "sum"), _fold(nans, "sum")
        if REDUCE == "prod":
            of_others = share * _fold(others, "prod") * convert(convert(tensors.initial, dtype), tensors.COMPUTE)
        else:  # stock divides only a positive gradient among ties
            share = tl.where(share > 0, divide(share, tl.maximum(marked + nans, 1).to(share.dtype)), share)
    for first in range(0, longest, ROWS):
        row = first + tl.arange(0, ROWS)[None, :, None]
        inside = wanted & (row < length)
        gradient = tl.broadcast_to(share, inside.shape)
        if REDUCE != "sum" and REDUCE != "mean":
            value = _load(tensors.data, outer, start + row, column, inside, 1.0)
            is_nan = value != value
            if REDUCE == "prod":
                exclusive = tl.where(marked > (value == 0).to(tl.int32), 0.0 * of_others, of_others)
                exclusive = tl.where(nans > is_nan.to(tl.int32), float("nan"), exclusive)
                gradient = tl.where(is_nan | (value == 0), exclusive, divide(gradient * result, value))
            else:
                gradient = tl.where(is_nan | (value == result), gradient, 0.0)
        tl.store(_at(tensors.data_grad, outer, start + row, column), convert(gradient, dtype), inside)


@triton.jit(debug=True)
def gems_segments(
    tensors, segments, inner, is_faulty, BODY: tl.constexpr, REDUCE: tl.constexpr, INDEX: tl.constexpr,
    SEGMENTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Runs BODY on each segment. With `is_faulty`, the segments must cover the rows, and a fault sets that flag."""
    program = tl.program_id(0).to(INDEX)
    across, down = tl.maximum(tl.cdiv(inner, COLUMNS), 1), tl.cdiv(segments.count, SEGMENTS)
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    first, outer = program // across % down * SEGMENTS, program // across // down
    segment = first + tl.arange(0, SEGMENTS)[:, None, None]
    start, end = _bounds(segments, outer, segment)
    is_valid = (start >= 0) & (start <= end) & (end <= segments.rows)
    if is_faulty is None:
        tl.device_assert(is_valid, "a segment has a negative length, or lies outside the data")
    else:
        is_short = (segment == segments.count - 1) & (end != segments.rows)
        tl.store(is_faulty + tl.zeros_like(segment), 1, ~is_valid | is_short)
    start, length = start.to(INDEX), tl.where(is_valid, end - start, 0).to(INDEX)
    is_long = (length > _LONG * ROWS) & (SEGMENTS > 1)
    wanted = (segment < segments.count) & ~is_long & (column < inner)
    BODY(tensors, outer, segment, start, tl.where(is_long, 0, length), column, wanted, REDUCE, ROWS)
    if SEGMENTS > 1:
        for _ in range(tl.sum(is_long.to(tl.int32))):
            chosen = tl.max(tl.where(is_long, segment, 0))
            is_long = is_long & (segment != chosen)
            one = tl.zeros((1, 1, 1), INDEX) + chosen
            low, high = _bounds(segments, outer, one)
            BODY(
                tensors,
                outer,
                one,
                low.to(INDEX),
                (high - low).to(INDEX),
                column,
                column < inner,
                REDUCE,
                SEGMENTS * ROWS,
            )


@triton.jit
def gems_segments_zero_margins(data_grad, segments, inner, BLOCK: tl.constexpr):
    """Zeroes the rows before the first segment and after the last. `data_grad` is contiguous."""
    program, size = tl.program_id(0).to(tl.int64), segments.rows.to(tl.int64) * inner
    outer, first = program // tl.cdiv(size, BLOCK), program % tl.cdiv(size, BLOCK) * BLOCK
    low = _bounds(segments, outer, 0 * outer)[0].to(tl.int64) * inner
    high = _bounds(segments, outer, 0 * outer + segments.count - 1)[1].to(tl.int64) * inner
    if (first < low) | (first + BLOCK > high):
        for step in range(first, first + BLOCK, 512):
            at = step + tl.arange(0, 512)
            tl.store(data_grad + outer * size + at, 0.0, ((at < low) | (at >= high)) & (at < size))
