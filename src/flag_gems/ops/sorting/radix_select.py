"""`kthvalue`, `median` and `nanmedian`, by radix select: each pass over a line finds one digit of the result's key.

A line that fits in registers takes one program, and one bit per pass; the keys of a short one are sorted instead. A
longer line takes a launch per pass (see `counting`). Of equal elements the first is reported.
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
from flag_gems.ops.sorting import bitonic, counting, keys
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_LONGEST_SORTED = tl.constexpr(512)
_LONGEST_TILE = 16384
_MOST_DIMS = 24  # that stock's GPU kernels take


@triton.jit
def _unsigned_keys(source, step, position, end, BITS: tl.constexpr):
    x = tl.load(source + position * step, position < end)
    return keys.unsigned(keys.key_of(x), BITS), x != x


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
    THREADS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """For lines that fit in registers."""
    line = tl.program_id(0).to(INDEX) * LINES + tl.arange(0, LINES)[:, None]
    position = tl.arange(0, BLOCK)[None, :].to(INDEX)
    value, index, source = start_of(values, line), start_of(indices, line), start_of(x, line)
    end = tl.where(line < count, length, 0)
    key, is_nan = _unsigned_keys(source, x.step, position, end, BITS)
    key = tl.where(position < end, key, 2**BITS - 1)
    nans = tl.sum((is_nan & (position < end)).to(tl.int32), 1, keep_dims=True)
    rank = counting.rank_given(nans, rank, length)
    if BLOCK <= _LONGEST_SORTED:
        width: tl.constexpr = key.dtype.primitive_bitwidth
        key = (key + 2 ** (width - 1)).to(keys.signed_type(width), bitcast=True)
        answer = tl.sum(tl.where(position == rank, bitonic.sort((key,), BLOCK, THREADS)[0], 0), 1, keep_dims=True)
    else:  # the greatest key that has at most `rank` keys below it
        answer, bit = tl.zeros((LINES, 1), key.dtype), tl.full((), 2 ** (BITS - 1), key.dtype)
        for _ in range(BITS):
            below = tl.sum((key < (answer | bit)).to(tl.int32), 1, keep_dims=True)
            answer, bit = tl.where(below <= rank, answer | bit, answer), bit >> 1
    found = tl.min(tl.where(key == answer, position, BLOCK), 1, keep_dims=True)
    tl.store(value, tl.load(source + found * x.step, line < count), line < count)
    tl.store(index, found.to(tl.int64), line < count)


@triton.jit
def gems_radix_select_find(values, indices, tally, x, BITS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """Searches the first part that has counted the answer."""
    line = tl.program_id(0).to(INDEX)
    value, index, source = start_of(values, line), start_of(indices, line), start_of(x, line)
    last, part = BITS // 4 - 1, tl.arange(0, counting.MOST_PARTS)
    answer, end = counting.state_after(tally, last, BITS)[0], tl.cast(tally.length, INDEX)
    matches = tl.load(counting.histogram_at(tally, last, part) + (answer & 15).to(tl.int32), part < tally.parts, 0)
    first, found = tl.min(tl.where(matches > 0, part, tally.parts)).to(INDEX) * tally.span, end
    while (first < end) & (found == end):
        position = first + tl.arange(0, BLOCK)
        key, _ = _unsigned_keys(source, x.step, position, end, BITS)
        found = tl.min(tl.where((position < end) & (key == answer), position, end))
        first += BLOCK
    tl.store(value, tl.load(source + found * x.step))
    tl.store(index, found.to(tl.int64))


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
        block, warp_size = max(next_power_of_2(length), 4), p.hardware.warp_size
        per_thread, few = (16, 2**18) if block <= _LONGEST_SORTED.value else (32, 2**21)
        if x.numel <= few:  # too few lines to hide a thread's latency
            per_thread = max(per_thread // 4, block // 1024)
        tile = max(per_thread * warp_size, block)
        default = dict(LINES=tile // block, num_warps=tile // (per_thread * warp_size))
        config = p.config("select", default, **features)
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
            THREADS=config["num_warps"] * warp_size,
            INDEX=index,
            **config,
        )
        return
    tally, _, options = counting.count_digits(p, source, count, length, rank, keys.flip_for(False), index)
    options.update(BLOCK=4096, num_warps=8)
    p.launch(gems_radix_select_find, count, values=value_lines, indices=index_lines, tally=tally, x=source, **options)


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
    return _along(p, x, dim, keepdim, counting.MEDIAN.value)


@op("nanmedian.dim", "nanmedian.dim_values", dtypes=NUMERIC)
def nanmedian(p: PlanBuilder, x: TensorSpec, dim: int, keepdim: bool) -> tuple[TensorSpec, TensorSpec]:
    decline_if_deterministic(p)
    return _along(p, x, dim, keepdim, counting.NAN_MEDIAN.value)


@op("median", name="median", dtypes=NUMERIC)
def median_of_all(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    return _overall(p, x, counting.MEDIAN.value)


@op("nanmedian", name="nanmedian", dtypes=NUMERIC)
def nanmedian_of_all(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    return _overall(p, x, counting.NAN_MEDIAN.value)
