"""histc and bincount. Both may have to look at the data's range first, as stock does, so they are composed."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv, coalesce, index_type
from flag_gems.engines.reduction import SUM, reduce
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.composed import apply_routing
from flag_gems.runtime.planning.dtypes import INTEGERS, REAL
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec

_BINNED = (torch.float32, torch.float64, *INTEGERS)
_BLOCK = 1024
_MOST_COUNTERS = 1 << 18
_MOST_PRIVATE_BINS = 512  # up to here each program counts by itself: few addresses would serialise atomics


@triton.jit
def _bins_of(x, shape, strides, index, n, bounds):
    """Each element's bin, and whether it has one. `bounds` is (bins,) if elements are bins, else (bins, low, high)."""
    value = tl.load(x + offsets(index, shape, strides), index < n)
    if len(bounds) == 1:
        return value.to(tl.int64), (index < n) & (value.to(tl.int64) >= 0) & (value.to(tl.int64) < bounds[0])
    else:
        if value.dtype.is_floating():
            low, high = bounds[1].to(value.dtype), bounds[2].to(value.dtype)
            place = maths.divide((value - low) * bounds[0].to(value.dtype), high - low).to(tl.int64)
        else:
            low, high = bounds[1], bounds[2]
            place = (value.to(tl.int64) - low) * bounds[0] // (high - low)
        return tl.maximum(tl.minimum(place, bounds[0] - 1), 0), (index < n) & (value >= low) & (value <= high)


@triton.jit
def gems_histogram_private(out, x, shape, strides, n, bounds, BINS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program stores a row of counts."""
    counts = tl.zeros((BINS,), tl.int32)
    for block in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        place, counted = _bins_of(x, shape, strides, block * BLOCK + tl.arange(0, BLOCK), n, bounds)
        counts += tl.histogram(place.to(tl.int32), BINS, counted)
    bins = tl.arange(0, BINS)
    tl.store(out + tl.program_id(0) * bounds[0] + bins, counts, bins < bounds[0])


@triton.jit
def gems_histogram_atomic(out, x, shape, strides, n, bounds, weights, weight_stride, copies, BLOCK: tl.constexpr):
    """Programs spread their atomics over `copies` rows of counts, because atomics on one address are serialised."""
    out += tl.program_id(0) % copies * bounds[0]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place, counted = _bins_of(x, shape, strides, index, n, bounds)
    if weights is None:
        amount = tl.full((BLOCK,), 1, out.dtype.element_ty)
    else:
        amount = tl.load(weights + index * weight_stride, counted).to(out.dtype.element_ty)
    tl.atomic_add(out + place, amount, counted, sem="relaxed")


def _count(p: PlanBuilder, out: TensorSpec, x: TensorSpec, limits: tuple[Any, ...], weights: TensorSpec | None) -> None:
    bins = out.numel
    shape, (strides,) = coalesce(x.shape, [x.strides])
    shared: dict[str, Any] = dict(x=Opaque(x), shape=Opaque(shape), strides=Opaque(strides), n=Opaque(x.numel))
    shared.update(bounds=(Int64(bins), *limits), BLOCK=_BLOCK, num_warps=8)
    if weights is None and bins <= _MOST_PRIVATE_BINS and index_type(x) is torch.int32:
        programs = 1 if x.numel <= 4 * _BLOCK else min(cdiv(x.numel, _BLOCK), 8 * p.hardware.sm_count)
        rows = out if programs == 1 else p.empty((programs, bins), torch.int32)
        width = 32 if bins <= 32 else 128 if bins <= 128 else _MOST_PRIVATE_BINS
        p.launch(gems_histogram_private, programs, out=Opaque(rows), BINS=width, **shared)
        if programs > 1:
            reduce(p, SUM, (out,), (rows,), (0,), label="sum")
        return
    programs, counter = cdiv(x.numel, _BLOCK), out.dtype if weights else index_type(x)
    copies = max(min(_MOST_COUNTERS // max(bins, 1), programs // 16), 1)
    totals = (
        out.unsqueeze(0) if copies == 1 and (weights or out.dtype is torch.int64) else p.empty((copies, bins), counter)
    )
    elementwise.fill(p, totals, 0)
    p.launch(
        gems_histogram_atomic, programs, out=Opaque(totals), weights=Opaque(weights),
        weight_stride=Opaque(weights.strides[0] if weights else 0), copies=Opaque(copies), **shared,
    )  # fmt: skip
    if totals.operand_index != out.operand_index:
        reduce(p, SUM, (out,), (totals,), (0,), label="sum")


@op("flag_gems::_histogram(Tensor x, int bins, Scalar low, Scalar high) -> Tensor", name="histc", dtypes=_BINNED)
def histogram(p: PlanBuilder, x: TensorSpec, bins: int, low: Number, high: Number) -> TensorSpec:
    out = p.output((bins,), x.dtype)
    _count(p, out, x, (low, high), None)
    return out


@op("flag_gems::_tally(Tensor x, Tensor? weights, int bins) -> Tensor", name="bincount", dtypes=INTEGERS)
def tally(p: PlanBuilder, x: TensorSpec, weights: TensorSpec | None, bins: int) -> TensorSpec:
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    out = p.output((bins,), dtype)
    _count(p, out, x, (), weights)
    return out


def _range_of(x: torch.Tensor) -> list[Any]:
    return torch.stack(torch.aminmax(x)).tolist()


@op("histc", "histc.out", dtypes=_BINNED, composed=True)
def histc(x: torch.Tensor, bins: int, low: Any, high: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    valid(x.dtype in _BINNED and bins > 0, "the dtype or the number of bins")
    valid(out is None or (out.dtype is x.dtype and out.device == x.device), "the output does not match the input")
    valid(out is None or out.shape == (bins,) or not out.numel(), "the output has the wrong shape")
    valid(all(not isinstance(each, complex) and math.isfinite(each) for each in (low, high)), "the range is not finite")
    low, high = map(float if x.is_floating_point() else int, (low, high))
    if low == high and x.numel():
        low, high = _range_of(x)
    if low == high:
        low, high = low - 1, high + 1
    largest = torch.finfo(x.dtype).max if x.is_floating_point() else 2**63 - 1
    valid(-largest <= low < high <= largest, "the range is empty or not finite")
    counts = torch.ops.flag_gems._histogram(x, bins, low, high)
    return counts if out is None else out.resize_(bins).copy_(counts)


@op("bincount", dtypes=INTEGERS, composed=True, declines="weights in deterministic mode, for which stock raises")
def bincount(x: torch.Tensor, weights: torch.Tensor | None, least_bins: int) -> torch.Tensor:
    valid(x.dtype in INTEGERS and x.ndim == 1 and least_bins >= 0, "the input must be a 1-d integer tensor")
    if not x.numel():
        return torch.ops.flag_gems._tally(x, None, least_bins)
    if weights is not None:
        valid(weights.shape == x.shape and weights.device == x.device, "the weights do not match the input")
        supported(weights.dtype in REAL, "weights of an unusual dtype")
        valid(not torch.are_deterministic_algorithms_enabled(), "weights are added in no fixed order")
    features = dict(weighted=weights is not None, numel=x.numel())
    apply_routing("histogram", bins=least_bins, **features)  # before the wait for the range, if that settles it
    low, high = _range_of(x)
    valid(low >= 0 and high < 2**63 - 1, "an element is out of range")
    bins = max(high + 1, least_bins)
    apply_routing("histogram", bins=bins, **features)
    return torch.ops.flag_gems._tally(x, weights, bins)
