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
from flag_gems.engines.maths import convert
from flag_gems.ops.indexing.addressing import IndexedAccess, Lowered, check, locate, lower, pointer, tile
from flag_gems.ops.indexing.atomics import atomic_add, atomic_add_packed, compare_and_swap, store
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES, compute_type
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec

_SMALL = 16384  # elements, below which a launch takes as long whatever the kernel
_LARGE = 1 << 22


@triton.jit(debug=True)
def gems_index_gather(out, table, rows, columns, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr):
    row, col = tile(columns, ROWS, COLS, INDEX)
    source, target, inside = locate(rows, row)
    mask = inside[:, None] & (col < columns.total)
    values = tl.load(table + source[:, None] * columns.table_unit + col * columns.table_step, mask)
    tl.store(out + target[:, None] * columns.plain_unit + col * columns.plain_step, values, mask)
    check(rows, row, inside)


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
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """`values` is a pointer or a number."""
    row, col = tile(columns, ROWS, COLS, INDEX)
    target, source, inside = locate(rows, row)
    mask = inside[:, None] & (col < columns.total)
    if values.dtype.is_ptr():
        block = tl.load(values + source[:, None] * columns.plain_unit + col * columns.plain_step, mask, 0)
    else:
        block = tl.broadcast_to(convert(values, table.dtype.element_ty), mask.shape)
    block = convert(block, COMPUTE)
    if scale is not None:
        block *= convert(convert(scale, table.dtype.element_ty), COMPUTE)
    offsets = target[:, None] * columns.table_unit + col * columns.table_step
    if COMBINE is not None:  # the swap also visits the lanes that are masked off
        offsets = tl.where(mask, offsets, 0)
    WRITE(table + offsets, block, mask, COMBINE)
    check(rows, row, inside)


def _tiling(
    p: PlanBuilder, name: str, access: IndexedAccess, table: TensorSpec, plain: TensorSpec | None, **features: Any
) -> tuple[Lowered, int, dict[str, Any]]:
    numel = math.prod(access.shape)
    lowered = lower(access, table, plain, "innermost" if numel > _SMALL else "none")
    config = {"TILE": 256, "num_warps": 4}
    if numel > _SMALL:
        width = lowered.columns.total
        default = {"TILE": 4096 // table.itemsize if width > 4 else 512, "num_warps": 4}
        if name == "index_read" and width == 1 and numel >= _LARGE:  # more of a program's reads then share cache lines
            default = {"TILE": 2048, "num_warps": 8}
        config = p.config(name, default, numel=numel, columns=width, itemsize=table.itemsize, **features)
    grid, constants = lowered.tiles(lowered.rows.total, config["TILE"])
    return lowered, grid, {**constants, "num_warps": config["num_warps"]}


def gather(p: PlanBuilder, access: IndexedAccess, out: TensorSpec, table: TensorSpec) -> None:
    """`out = table[access]`."""
    if out.numel:
        lowered, grid, constants = _tiling(p, "index_read", access, table, out)
        target, source = pointer(as_bits(out), lowered), pointer(as_bits(table), lowered)
        p.launch(
            gems_index_gather,
            grid,
            out=target,
            table=source,
            rows=Opaque(lowered.rows),
            columns=lowered.columns,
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
    name = "index_write" if how is store else "index_swap" if how is compare_and_swap else "index_atomic"
    is_pairs = table.dtype in HALVES and table.aligned and table.numel % 2 == 0 and table.is_dense()
    lowered, grid, constants = _tiling(p, name, access, table, plain, pairs=is_pairs)
    if how is atomic_add and is_pairs and constants["COLS"] == 1:
        how = atomic_add_packed
    source = pointer(plain, lowered) if plain else values
    compute: torch.dtype = compute_type(table.dtype)
    p.launch(
        gems_index_scatter,
        grid,
        table=pointer(table, lowered),
        values=source,
        scale=scale,
        rows=Opaque(lowered.rows),
        columns=lowered.columns,
        WRITE=how,
        COMBINE=combine,
        COMPUTE=compute,
        **constants,
    )
