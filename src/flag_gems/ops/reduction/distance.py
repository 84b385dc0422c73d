"""Distances between the rows of matrices, as reductions over broadcast views."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.layout import broadcast_shape, cdiv, like_strides
from flag_gems.engines.reduction import Reducer, add, reduce
from flag_gems.ops.reduction.vector_norm import EXTREME, GENERAL, TWO, ZERO, Norm, powered
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

_DTYPES = (torch.float32, torch.float64)
_BAND = 2**22  # elements of scratch for a band of rows of the square matrix of distances
_BLOCK = 256


@triton.jit
def _powered_difference(a, b, order, KIND: tl.constexpr):
    """Unlike a vector's norm, stock's count of differences keeps a NaN, and its largest difference drops one."""
    difference = a - b
    term = powered(difference, order, KIND)
    if KIND == ZERO or KIND == EXTREME:
        term = tl.where(difference != difference, difference if KIND == ZERO else 0, term)
    return term


@triton.jit
def _slope(a, b, grad, distance, order, KIND: tl.constexpr):
    difference = a - b
    slope = (difference > 0).to(a.dtype) - (difference < 0).to(a.dtype)
    if KIND == TWO:
        slope = tl.where(distance == 0, 0, maths.divide(difference, distance))
    elif KIND == GENERAL:
        share = maths.libdevice.pow(maths.divide(tl.abs(difference), distance), order - 1)
        slope = tl.where((distance == 0) | (difference == 0), 0, slope * share)
    elif KIND == EXTREME:
        slope = tl.where(tl.abs(difference) == distance, slope, 0)
    return tl.zeros_like(slope) if KIND == ZERO else slope * grad


_SLOPES = Reducer(add, (0,), map=_slope, is_long=True)


def _pairs(a: TensorSpec, b: TensorSpec, order: Number) -> tuple[TensorSpec, TensorSpec]:
    """[..., P, M] and [..., R, M], both as [..., P, R, M]."""
    valid(a.ndim > 1 and b.ndim > 1 and a.shape[-1] == b.shape[-1] and a.dtype is b.dtype, "the operands do not match")
    valid(order.within(0, math.inf), "the order is negative")
    a, b = a.unsqueeze(a.ndim - 1), b.unsqueeze(b.ndim - 2)
    shape = broadcast_shape([a.shape, b.shape])
    return a.expand(shape), b.expand(shape)


def _measure(p: PlanBuilder, out: TensorSpec, pairs: tuple[TensorSpec, TensorSpec], order: Number) -> None:
    norm = Norm.of_order(order)
    norm._replace(reducer=norm.reducer._replace(map=_powered_difference)).launch(p, out, pairs, (out.ndim,), "cdist")


def _differentiate(
    p: PlanBuilder, out: TensorSpec, pairs: tuple[TensorSpec, ...], per_pair: tuple[TensorSpec, ...], order: Number
) -> None:
    """`per_pair` has the gradient and the distances."""
    shape = pairs[0].shape
    ins = (*pairs, *(each.unsqueeze(each.ndim).expand(shape) for each in per_pair))
    reduce(p, _SLOPES, (out,), ins, (len(shape) - 2,), label="cdist_backward", map_args=Norm.of_order(order).arguments)


@op("_cdist_forward", dtypes=_DTYPES)
def cdist(p: PlanBuilder, a: TensorSpec, b: TensorSpec, order: Number, mode: int | None) -> TensorSpec:
    valid(mode in (None, 0, 1, 2), "an unknown compute mode")
    pairs = _pairs(a, b, order)
    out = p.output(pairs[0].shape[:-1], a.dtype)
    _measure(p, out, pairs, order)
    return out


@op("_cdist_backward", dtypes=_DTYPES, opinfos=["cdist"])
def cdist_backward(
    p: PlanBuilder, grad: TensorSpec, a: TensorSpec, b: TensorSpec, order: Number, distances: TensorSpec
) -> TensorSpec:
    pairs = _pairs(a, b, order)
    *batch, rows, others, width = pairs[0].shape
    matches = grad.shape == distances.shape == (*batch, rows, others) and grad.dtype is distances.dtype is a.dtype
    valid(matches, "the gradient does not match the distances")
    if not pairs[0].numel:
        out = p.output(a.shape, a.dtype, like_strides(a))
        elementwise.fill(p, out, 0)
        return out
    out = p.output((*batch, rows, width), a.dtype)
    _differentiate(p, out, pairs, (grad, distances), order)
    return out


@triton.jit
def gems_pdist_band(band, condensed, stride, first_row, first_col, n, CONDENSE: tl.constexpr, BLOCK: tl.constexpr):
    """Copies between some rows of a symmetric n x n matrix, from a column on, and the list of its upper triangle."""
    row = first_row + tl.program_id(0).to(tl.int64)
    col = first_col + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    low, high = tl.minimum(row, col), tl.maximum(row, col)
    listed = condensed + (low * (2 * n - low - 1) // 2 + high - low - 1) * stride
    square = band + (row - first_row) * (n - first_col) + (col - first_col)
    if CONDENSE:
        above = (row < col) & (col < n)
        tl.store(listed, tl.load(square, above), above)
    else:
        tl.store(square, tl.load(listed, (row != col) & (col < n), other=0), col < n)


def _bands(n: int) -> list[tuple[int, int]]:
    """The first row and the height of each."""
    height = max(_BAND // max(n, 1), 1)
    return [(first, min(height, n - first)) for first in range(0, n, height)]


def _copy_band(p: PlanBuilder, band: TensorSpec, condensed: TensorSpec, first_row: int, n: int, condense: bool) -> None:
    rows, cols = band.shape
    p.launch(
        gems_pdist_band, (rows, cdiv(cols, _BLOCK)), band=Opaque(band), condensed=Opaque(condensed),
        stride=Opaque(condensed.strides[0]), first_row=Opaque(first_row), first_col=Opaque(n - cols), n=Opaque(n),
        CONDENSE=condense, BLOCK=_BLOCK,
    )  # fmt: skip


@op("_pdist_forward", dtypes=_DTYPES, opinfos=["nn.functional.pdist"])
def pdist(p: PlanBuilder, x: TensorSpec, order: Number) -> TensorSpec:
    valid(x.ndim == 2 and x.is_contiguous(), "the input must be 2-d and contiguous")
    n = x.shape[0]
    out, scratch = p.output((n * (n - 1) // 2,), x.dtype), p.empty((min(n * n, max(_BAND, n)),), x.dtype)
    for first, height in _bands(n) if out.numel else ():
        band = scratch.as_strided((height, n - first), (n - first, 1))
        _measure(p, band, _pairs(x.narrow(0, first, height), x.narrow(0, first, n - first), order), order)
        _copy_band(p, band, out, first, n, condense=True)
    return out


@op("_pdist_backward", dtypes=_DTYPES, opinfos=["nn.functional.pdist"])
def pdist_backward(p: PlanBuilder, grad: TensorSpec, x: TensorSpec, order: Number, distances: TensorSpec) -> TensorSpec:
    valid(x.ndim == 2 and x.is_contiguous() and distances.is_contiguous(), "an operand is not contiguous")
    n = x.shape[0]
    matches = grad.shape == distances.shape == (n * (n - 1) // 2,) and grad.dtype is distances.dtype is x.dtype
    valid(matches, "the gradient does not match the distances")
    out, scratch = p.output(x.shape, x.dtype), [p.empty((min(n * n, max(_BAND, n)),), x.dtype) for _ in range(2)]
    for first, height in _bands(n):
        bands = tuple(each.as_strided((height, n), (n, 1)) for each in scratch)
        for band, condensed in zip(bands, (grad, distances)):
            _copy_band(p, band, condensed, first, n, condense=False)
        _differentiate(p, out.narrow(0, first, height), _pairs(x.narrow(0, first, height), x, order), bands, order)
    return out
