"""The gather and scatter kernels, with bounds checks.

    gather:  out[i] = table[index[i]]
    scatter: table[index[i]] = values[i], or an atomic reduction of the two

A program moves a tile of rows and columns (see `addressing`). Writes to one address land in any order, as in stock.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines.elementwise import as_bits
from flag_gems.engines.indexing import coalesced
from flag_gems.engines.maths import convert
from flag_gems.ops.indexing.addressing import IndexedAccess, Lowered, check, locate, lower, pointer, tile
from flag_gems.ops.indexing.atomics import atomic_add, compare_and_swap, store
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES, compute_type
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec

_SMALL = 16384  # elements, below which a launch takes as long whatever the kernel
_LARGE = 1 << 22
_SHORTEST_ODD_ROW = 64  # below it, rows that cannot be read in vectors fill a tile better as single elements


@triton.jit(debug=True)
def gems_index_gather(
    out, table, rows, columns, AXIS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr
):
    row, col = tile(columns, ROWS, COLS, INDEX)
    source, target, inside = locate(rows, row)
    mask = inside[:, None] & (col < columns.total)
    values = tl.load(coalesced(table + source[:, None] * columns.table_unit, col * columns.table_step, AXIS), mask)
    tl.store(out + target[:, None] * columns.plain_unit + col * columns.plain_step, values, mask)
    check(rows, row, inside)


@triton.jit
def _scaled_values(values, offsets, mask, scale, dtype: tl.constexpr, COMPUTE: tl.constexpr, AXIS: tl.constexpr):
    """`values` is a pointer or a number."""
    if values.dtype.is_ptr():
        block = tl.load(coalesced(values, offsets, AXIS), mask, 0)
    else:
        block = tl.broadcast_to(convert(values, dtype), mask.shape)
    block = convert(block, COMPUTE)
    if scale is not None:
        block *= convert(convert(scale, dtype), COMPUTE)
    return block


@triton.jit(debug=True)
def gems_index_scatter(
    table,
    values,
    scale,
    rows,
    columns,
    WRITE: tl.constexpr,
    COMBINE: tl.constexpr,
    COMPUTE: tl.constexpr,
    AXIS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INDEX: tl.constexpr,
):
    row, col = tile(columns, ROWS, COLS, INDEX)
    target, source, inside = locate(rows, row)
    mask = inside[:, None] & (col < columns.total)
    places = source[:, None] * columns.plain_unit + col * columns.plain_step
    block = _scaled_values(values, places, mask, scale, table.dtype.element_ty, COMPUTE, AXIS)
    offsets = target[:, None] * columns.table_unit + col * columns.table_step
    if COMBINE is not None:  # the swap also visits the lanes that are masked off
        offsets = tl.where(mask, offsets, 0)
    WRITE(table + offsets, block, mask, COMBINE)
    check(rows, row, inside)


@triton.jit(debug=True)
def gems_index_add_pairs(
    table, values, scale, rows, columns, span,
    AXIS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Adds contiguous rows of a half type at any alignment. `columns` counts one more than a row has.

    The hardware adds aligned pairs (half2), and emulates a single element with a slow loop. So a row's odd end takes
    its neighbour along and adds -0 to it, if that lies among the `span` elements that are known to be the table's.
    """
    row, lane = tile(columns, ROWS, COLS, INDEX)
    target, source, inside = locate(rows, row)
    start = target * columns.table_unit
    lead = (start ^ (table.to(tl.int64) >> 1).to(tl.int32)) & 1
    pairs = tl.multiple_of(table + (start - lead), 4)[:, None] + lane
    col, first, length = lane - lead[:, None], lane // 2 * 2 - lead[:, None], columns.total - 1
    mask = inside[:, None] & (col >= 0) & (col < length)
    places = source[:, None] * columns.plain_unit + col * columns.plain_step
    block = _scaled_values(values, places, mask, scale, table.dtype.element_ty, tl.float32, AXIS)
    block = tl.where(mask, block, tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True))
    offset = start[:, None] + first
    is_paired = ((first >= 0) & (first + 1 < length)) | ((offset >= 0) & (offset + 1 < span))
    atomic_add(pairs, block, inside[:, None] & (first < length) & is_paired, None)
    atomic_add(pairs, block, mask & ~is_paired, None)
    check(rows, row, inside)


def _has_vectors(lowered: Lowered, table: TensorSpec) -> bool:
    total, table_step, _, table_unit, _ = lowered.columns
    return table.aligned and table_step == 1 and total % 8 == 0 and table_unit % 8 == 0


def _axis_of_source(lowered: Lowered) -> int:
    return 0 if lowered.is_transposed else 1


def _lower(access: IndexedAccess, table: TensorSpec, plain: TensorSpec | None, order: str) -> Lowered:
    """`order` is the tensor that is written, since scattered stores cost more than scattered loads."""
    if math.prod(access.shape) > _SMALL:
        lowered = lower(access, table, plain, "innermost", order)
        if lowered.columns.total == 1 or lowered.columns.total >= _SHORTEST_ODD_ROW or _has_vectors(lowered, table):
            return lowered
    return lower(access, table, plain, "none", order)


def _config(p: PlanBuilder, name: str, lowered: Lowered, table: TensorSpec) -> dict[str, Any]:
    numel, width = lowered.rows.total * lowered.columns.total, lowered.columns.total
    if numel <= _SMALL:
        return {"TILE": 256, "num_warps": 4}
    is_gathered = name == "index_read" and lowered.columns.table_step > 8  # every element has a sector of its own
    default = {"TILE": 4096 // table.itemsize if width > 4 and not is_gathered else 512, "num_warps": 4}
    if name == "index_read" and width == 1 and numel >= _LARGE:  # more of a program's reads then share cache lines
        default = {"TILE": 2048, "num_warps": 8}
    return p.config(name, default, numel=numel, columns=width, itemsize=table.itemsize)


def gather(p: PlanBuilder, access: IndexedAccess, out: TensorSpec, table: TensorSpec) -> None:
    """`out = table[access]`."""
    if out.numel:
        lowered = _lower(access, table, out, "plain")
        config = _config(p, "index_read", lowered, table)
        grid, constants = lowered.tiles(lowered.rows.total, config["TILE"])
        target, source = pointer(as_bits(out), lowered), pointer(as_bits(table), lowered)
        p.launch(
            gems_index_gather,
            grid,
            out=target,
            table=source,
            rows=Opaque(lowered.rows),
            columns=lowered.columns,
            AXIS=1 if 1 < lowered.columns.table_step <= 8 else None,
            num_warps=config["num_warps"],
            **constants,
        )


def scatter(
    p: PlanBuilder,
    access: IndexedAccess,
    table: TensorSpec,
    values: TensorSpec | Number | Int64 | float,
    how: Any = store,
    combine: Any = None,
    scale: Number | None = None,
) -> None:
    """`table[access] = values`, written by `how`, a function of `atomics`. Only `compare_and_swap` takes `combine`."""
    if 0 in access.shape:
        return
    plain = values if isinstance(values, TensorSpec) else None
    if plain and how is store and plain.dtype is table.dtype:
        table, plain = as_bits(table), as_bits(plain)
    lowered = _lower(access, table, plain, "table")
    adds_halves = how is atomic_add and table.dtype in HALVES
    if adds_halves and not _has_vectors(lowered, table):
        return _add_pairs(p, access, table, values, scale)
    name = "index_write" if how is store else "index_swap" if how is compare_and_swap else "index_atomic"
    config = _config(p, name, lowered, table)
    grid, constants = lowered.tiles(lowered.rows.total, config["TILE"])
    source = pointer(plain, lowered) if plain else values
    compute: torch.dtype = compute_type(table.dtype)
    p.launch(
        gems_index_scatter,
        grid,
        table=table if adds_halves else pointer(table, lowered),  # a single half would be added by a slow loop
        values=source,
        scale=scale,
        rows=Opaque(lowered.rows),
        columns=lowered.columns,
        WRITE=how,
        COMBINE=combine,
        COMPUTE=compute,
        AXIS=None if lowered.columns.plain_step == 1 else _axis_of_source(lowered),
        num_warps=config["num_warps"],
        **constants,
    )


def _add_pairs(p: PlanBuilder, access: IndexedAccess, table: TensorSpec, values: Any, scale: Number | None) -> None:
    plain, numel = values if isinstance(values, TensorSpec) else None, math.prod(access.shape)
    lowered = lower(access, table, plain, "innermost" if numel > _SMALL else "none", "table")
    if lowered.columns.table_step != 1:
        lowered = lower(access, table, plain, "none", "table")
    width, is_dense = lowered.columns.total, table.is_dense()
    config = {"TILE": 512, "num_warps": 4}
    if numel > _SMALL:
        config = p.config("index_pairs", {"TILE": 1024, "num_warps": 4}, numel=numel, columns=width, dense=is_dense)
    lowered = lowered._replace(columns=lowered.columns._replace(total=width + 1))
    grid, constants = lowered.tiles(lowered.rows.total, config["TILE"])
    p.launch(
        gems_index_add_pairs, grid, table=Opaque(table), values=Opaque(values), scale=scale, rows=Opaque(lowered.rows),
        columns=Opaque(lowered.columns), span=Opaque(table.numel if is_dense else 0), num_warps=config["num_warps"],
        AXIS=_axis_of_source(lowered), **constants,
    )  # fmt: skip
