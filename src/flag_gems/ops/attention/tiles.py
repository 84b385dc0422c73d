"""Tiles of (batch, head, token, feature) tensors, loaded and stored by pointer or by tensor descriptor (TMA)."""

from __future__ import annotations

from typing import Literal, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.layout import next_power_of_2
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.runtime.planning.operands import Descriptor, Int64, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

_WIDE_STRIDE = 2**21  # from here on, offsets within a tile may not fit in 32 bits


class Matrices(NamedTuple):
    """A 4-d tensor as a kernel argument. `data` is a pointer, or a descriptor and then it has no strides."""

    data: TensorSpec | Descriptor
    tail_data: Descriptor | Literal[False]  # for a second part, if `data` is a descriptor
    batch_stride: int | Literal[False]
    head_stride: int | Literal[False]
    row_stride: int | Int64 | Literal[False]
    column_stride: int | Int64 | Literal[False]
    width: Constant  # the head size
    block: Constant  # the head size padded to a power of two, or its first part: see `head_parts.py`
    tail: Constant  # the columns of a second part, or 0


class RowValues(NamedTuple):
    """One number for each (batch, head, query), such as the logsumexp. `length` includes any padding."""

    data: TensorSpec
    batch_stride: int | Opaque
    head_stride: int | Opaque
    row_stride: int
    length: int | Opaque


def row_values(x: TensorSpec | None) -> RowValues | Literal[False]:
    """A (batch, heads, queries) tensor as a kernel argument. Only its last stride selects a variant."""
    return x is not None and RowValues(x, Opaque(x.strides[0]), Opaque(x.strides[1]), x.strides[2], Opaque(x.shape[2]))


def padded(width: int) -> int:
    return max(16, next_power_of_2(width))


def suits_tma(x: TensorSpec) -> bool:
    lanes = 16 // x.itemsize
    aligned_strides = all(size == 1 or (stride and not stride % lanes) for size, stride in zip(x.shape[:3], x.strides))
    return bool(aligned_strides and x.aligned and x.numel and x.strides[3] == 1 and not x.shape[3] % lanes)


def descriptor(x: TensorSpec, rows: int, columns: int) -> Descriptor:
    strides = [stride or x.shape[3] for stride in strides_of(x)]
    return Descriptor(x.as_strided(x.shape, strides), (1, 1, rows, columns))


def _part_widths(size: int) -> tuple[int, int]:
    half = padded(size) // 2
    return (half, padded(size - half)) if padded(size - half) < half else (padded(size), 0)


def matrices(x: TensorSpec, tma_rows: int = 0, in_parts: bool = False) -> Matrices:
    """With `tma_rows`, tiles of that many rows go through a tensor descriptor, if they are whole and aligned."""
    block, tail = _part_widths(x.shape[3]) if in_parts else (padded(x.shape[3]), 0)
    sizes = constant(x.shape[3]), constant(block), constant(tail)
    if tma_rows and suits_tma(x):
        descriptors = descriptor(x, tma_rows, block), tail > 0 and descriptor(x, tma_rows, tail)
        return Matrices(*descriptors, False, False, False, False, *sizes)
    batch, head, row, column = strides_of(x)
    if row >= _WIDE_STRIDE or column >= _WIDE_STRIDE:
        return Matrices(x, False, batch, head, Int64(row), Int64(column), *sizes)
    return Matrices(x, False, batch, head, row, column, *sizes)


@triton.jit
def _mask_padding(x, inside):
    if x.width < x.block:
        inside = inside & (tl.arange(0, x.block) < x.width)[None, :]
    return inside


@triton.jit
def row_address(x, batch, head, row):
    offset = tl.cast(batch, tl.int64) * x.batch_stride + tl.cast(head, tl.int64) * x.head_stride
    return x.data + (offset + tl.cast(row, tl.int64) * x.row_stride)


@triton.jit
def _tile(x, batch, head, start, ROWS: tl.constexpr):
    within = tl.arange(0, ROWS)[:, None] * x.row_stride + tl.arange(0, x.block)[None, :] * x.column_stride
    return row_address(x, batch, head, start) + within


@triton.jit
def load_tile(x, batch, head, start, length, ROWS: tl.constexpr):
    """Rows from `start` on, with zeros from `length` on and in the padding."""
    if x.row_stride is False:
        return x.data.load([batch, head, start, 0]).reshape(ROWS, x.block)
    else:
        inside = _mask_padding(x, tl.arange(0, ROWS)[:, None] < length - start)
        return tl.load(_tile(x, batch, head, start, ROWS), inside, other=0.0)


@triton.jit
def store_tile(x, batch, head, start, length, values):
    ROWS: tl.constexpr = values.shape[0]
    if x.row_stride is False:
        x.data.store([batch, head, start, 0], values.to(x.data.dtype).reshape(1, 1, ROWS, x.block))
    else:
        inside = _mask_padding(x, tl.arange(0, ROWS)[:, None] < length - start)
        tl.store(_tile(x, batch, head, start, ROWS), values, inside)


@triton.jit
def gather_rows(x, batch, head, row, inside):
    """One row for each entry of `inside`. The coordinates are scalars or vectors of that length."""
    pointers = row_address(x, batch, head, row)[:, None] + tl.arange(0, x.block)[None, :] * x.column_stride
    return tl.load(pointers, _mask_padding(x, inside[:, None]), other=0.0)


@triton.jit
def scatter_rows(x, batch, head, row, inside, values):
    pointers = row_address(x, batch, head, row)[:, None] + tl.arange(0, x.block)[None, :] * x.column_stride
    tl.store(pointers, values, _mask_padding(x, inside[:, None]))
