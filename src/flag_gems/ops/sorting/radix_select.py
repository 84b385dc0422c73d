"""`kthvalue`, `median` and `nanmedian`, by radix select: each pass over a line finds one digit of the result's key.

A line that fits in registers takes one program, and one bit per pass. A longer line is split among programs, which
each make a histogram of a 4-bit digit, with a launch per pass. Of equal elements the first is reported.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, index_type, next_power_of_2
from flag_gems.engines.lines import length_of, lines_of, start_of
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.sorting import keys
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec

# Ranks that depend on the data. NaN is the greatest value.
_MEDIAN = tl.constexpr(-1)
_NAN_MEDIAN = tl.constexpr(-2)

_BINS = tl.constexpr(32)  # 16 digits, a bin for NaN in the first pass, and a last bin for keys with another prefix
_NANS = tl.constexpr(16)
_MOST_PARTS = tl.constexpr(512)
_LONGEST_TILE = 16384
_MOST_DIMS = 24  # that stock's GPU kernels take


@triton.jit
def _unsigned_keys(source, step, position, end, BITS: tl.constexpr):
    x = tl.load(source + position * step, position < end)
    return keys.unsigned(keys.key_of(x), BITS), x != x


@triton.jit
def _digit_histogram(source, step, first, end, prefix, shift, BITS: tl.constexpr, BLOCK: tl.constexpr):
    """Counts the digit at `shift` among the keys whose higher bits equal `prefix`."""
    counts = tl.zeros((_BINS,), first.dtype)
    for start in range(first, end, BLOCK):
        position = start + tl.arange(0, BLOCK)
        key, is_nan = _unsigned_keys(source, step, position, end, BITS)
        key = key >> tl.cast(shift, key.dtype)
        digit = tl.where(is_nan & (shift == BITS - 4), _NANS, (key & 15).to(tl.int32))
        counts += tl.histogram(tl.where((position < end) & (key >> 4 == prefix), digit, _BINS - 1), _BINS)
    return counts


@triton.jit
def _rank_given(nans, rank, length):
    rank = tl.where(rank == _MEDIAN, tl.where(nans > 0, length - 1, (length - 1) // 2), rank)
    return tl.where(rank == _NAN_MEDIAN, tl.maximum(length - nans - 1, 0) // 2, rank)


@triton.jit
def _next_digit(counts, prefix, rank, length):
    """The longer prefix, and the answer's rank among the keys that have it."""
    digit = tl.arange(0, _BINS)
    rank = _rank_given(tl.sum(tl.where(digit == _NANS, counts, 0)), rank, length)
    is_below = (tl.cumsum(counts, 0) <= rank) & (digit < 15)
    return prefix * 16 + tl.sum(is_below.to(tl.int32)).to(prefix.dtype), rank - tl.sum(tl.where(is_below, counts, 0))


@triton.jit
def _store_first_match(value, index, source, step, first, end, answer, BITS: tl.constexpr, BLOCK: tl.constexpr):
    found = end
    while (first < end) & (found == end):
        position = first + tl.arange(0, BLOCK)
        key, _ = _unsigned_keys(source, step, position, end, BITS)
        found = tl.min(tl.where((position < end) & (key == answer), position, end))
        first += BLOCK
    tl.store(value, tl.load(source + found * step))
    tl.store(index, found.to(tl.int64))


@triton.jit
def gems_radix_select(
    values,
    indices,
    x,
    count,
    length,
    rank,
    BITS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """For lines that fit in registers: the answer is the greatest key that has at most `rank` keys below it."""
    line = tl.program_id(0).to(INDEX) * LINES + tl.arange(0, LINES)[:, None]
    position = tl.arange(0, BLOCK)[None, :].to(INDEX)
    value, index, source = start_of(values, line), start_of(indices, line), start_of(x, line)
    end = tl.where(line < count, length, 0)
    key, is_nan = _unsigned_keys(source, x.step, position, end, BITS)
    key = tl.where(position < end, key, 2**BITS - 1)
    rank = _rank_given(tl.sum((is_nan & (position < end)).to(tl.int32), 1, keep_dims=True), rank, length)
    answer, bit = tl.zeros((LINES, 1), key.dtype), tl.full((), 2 ** (BITS - 1), key.dtype)
    for _ in range(BITS):
        below = tl.sum((key < (answer | bit)).to(tl.int32), 1, keep_dims=True)
        answer, bit = tl.where(below <= rank, answer | bit, answer), bit >> 1
    found = tl.min(tl.where(key == answer, position, BLOCK), 1, keep_dims=True)
    tl.store(value, tl.load(source + found * x.step, line < count), line < count)
    tl.store(index, found.to(tl.int64), line < count)


@triton.jit
def gems_radix_select_pass(
    values,
    indices,
    x,
    counts,
    states,
    length,
    span,
    parts,
    rank,
    done,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Pass number `done`. One more launch after the last pass stores the result.

    counts: [passes, lines, parts, _BINS]. states: [passes, lines, 2], the prefix and the rank that a pass began with.
    """
    line, part = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX)
    value, index, source = start_of(values, line), start_of(indices, line), start_of(x, line)
    record = done * tl.num_programs(0) + line
    before = record - tl.num_programs(0)
    prefix, rank, length = tl.zeros((), tl.uint64 if BITS == 64 else tl.uint32), rank.to(INDEX), tl.cast(length, INDEX)
    if done > 0:
        total = tl.zeros((64, _BINS), INDEX)
        for start in range(0, parts, 64):
            each = start + tl.arange(0, 64)[:, None]
            total += tl.load(counts + (before * parts + each) * _BINS + tl.arange(0, _BINS)[None, :], each < parts, 0)
        prefix, rank = tl.load(states + 2 * before).to(prefix.dtype), tl.load(states + 2 * before + 1).to(INDEX)
        prefix, rank = _next_digit(tl.sum(total, 0), prefix, rank, length)
    if done < BITS // 4:
        tl.store(states + 2 * record, prefix.to(tl.int64), part == 0)
        tl.store(states + 2 * record + 1, rank.to(tl.int64), part == 0)
        end = tl.minimum(part * span + span, length)
        found = _digit_histogram(source, x.step, part * span, end, prefix, BITS - 4 - 4 * done, BITS, BLOCK)
        tl.store(counts + (record * parts + part) * _BINS + tl.arange(0, _BINS), found)
    else:
        other = tl.arange(0, _MOST_PARTS)
        matches = tl.load(counts + (before * parts + other) * _BINS + (prefix & 15).to(tl.int32), other < parts, 0)
        first = tl.min(tl.where(matches > 0, other, parts)).to(INDEX) * span
        _store_first_match(value, index, source, x.step, first, length, prefix, BITS, BLOCK)


def reduced_outputs(p: PlanBuilder, x: TensorSpec, dim: int, keepdim: bool) -> tuple[TensorSpec, ...]:
    """One value and one index for each line: the op's results, and then their views with `dim` kept."""
    valid(length_of(x, dim), "the dim is empty")
    valid(x.ndim <= _MOST_DIMS or not p.stock.has_gpu_limits, "too many dims")
    shape = x.shape[:dim] + (1,) * (keepdim and x.ndim > 0) + x.shape[dim + 1 :]
    results = [p.output(shape, each, any_layout=True) for each in (x.dtype, torch.int64)]
    return *results, *(each.unsqueeze(dim) if each.ndim < x.ndim else each for each in results)


def _select(p: PlanBuilder, values: TensorSpec, indices: TensorSpec, x: TensorSpec, dim: int, rank: int) -> None:
    if not x.numel:
        return
    count, (source, value_lines, index_lines) = lines_of(dim, x, values, indices)
    length, bits, index = length_of(x, dim), max(8 * x.itemsize, 16), index_type(x, values, indices)
    features: dict[str, Any] = dict(length=length, lines=count, dtype=x.dtype)
    if length <= _LONGEST_TILE:
        block = max(next_power_of_2(length), 16)
        config = p.config("select", dict(LINES=max(512 // block, 1), num_warps=max(block // 1024, 1)), **features)
        p.launch(
            gems_radix_select,
            cdiv(count, config["LINES"]),
            values=value_lines,
            indices=index_lines,
            x=source,
            count=Opaque(count),
            length=length,
            rank=Opaque(rank),
            BITS=bits,
            BLOCK=block,
            INDEX=index,
            **config,
        )
        return
    config = p.config("select_long", dict(BLOCK=1024, num_warps=4), **features)
    sm_count = p.hardware.sm_count
    span = cdiv(length, min(cdiv(8 * sm_count, count), _MOST_PARTS.value) * config["BLOCK"]) * config["BLOCK"]
    parts, passes = cdiv(length, span), bits // 4
    counts, states = p.empty((passes, count, parts, _BINS.value), index), p.empty((passes, count, 2), torch.int64)
    for done in range(passes + 1):
        grid = (count, parts if done < passes else 1)
        p.launch(
            gems_radix_select_pass,
            grid,
            values=value_lines,
            indices=index_lines,
            x=source,
            counts=counts,
            states=states,
            length=length,
            span=Multiple(span, 16),
            parts=Opaque(parts),
            rank=Opaque(rank),
            done=Opaque(done),
            BITS=bits,
            INDEX=index,
            **config,
        )


def _along(p: PlanBuilder, x: TensorSpec, dim: int, keepdim: bool, rank: int) -> tuple[TensorSpec, TensorSpec]:
    dim = x.wrap_dim(dim)
    values, indices, *kept = reduced_outputs(p, x, dim, keepdim)
    _select(p, kept[0], kept[1], x, dim, rank)
    return values, indices


def _overall(p: PlanBuilder, x: TensorSpec, rank: int) -> TensorSpec:
    out = p.output((), x.dtype)
    if x.numel:
        flat = (x if x.is_dense() else elementwise.contiguous(p, x)).as_strided((x.numel,), (1,))
        _select(p, out.unsqueeze(0), p.empty((1,), torch.int64), flat, 0, rank)
    else:
        valid(x.dtype.is_floating_point, "an empty integer tensor has no median")
        elementwise.fill(p, out, float("nan"))
    return out


@op("kthvalue", "kthvalue.values", dtypes=NUMERIC)
def kthvalue(p: PlanBuilder, x: TensorSpec, k: int, dim: int, keepdim: bool) -> tuple[TensorSpec, TensorSpec]:
    valid(1 <= k <= length_of(x, x.wrap_dim(dim)), "k is out of range")
    return _along(p, x, dim, keepdim, k - 1)


@op("median.dim", "median.dim_values", dtypes=NUMERIC)
def median(p: PlanBuilder, x: TensorSpec, dim: int, keepdim: bool) -> tuple[TensorSpec, TensorSpec]:
    decline_if_deterministic(p)
    return _along(p, x, dim, keepdim, _MEDIAN.value)


@op("nanmedian.dim", "nanmedian.dim_values", dtypes=NUMERIC)
def nanmedian(p: PlanBuilder, x: TensorSpec, dim: int, keepdim: bool) -> tuple[TensorSpec, TensorSpec]:
    decline_if_deterministic(p)
    return _along(p, x, dim, keepdim, _NAN_MEDIAN.value)


@op("median", name="median", dtypes=NUMERIC)
def median_of_all(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    return _overall(p, x, _MEDIAN.value)


@op("nanmedian", name="nanmedian", dtypes=NUMERIC)
def nanmedian_of_all(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    return _overall(p, x, _NAN_MEDIAN.value)
