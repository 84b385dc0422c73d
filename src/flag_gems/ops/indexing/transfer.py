"""Reads and writes along a walk in one launch. Writes to one address land in any order, as stock's do."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines.elementwise import as_bits
from flag_gems.engines.maths import convert
from flag_gems.ops.indexing.walk import Lowered, Walk, check, locate, lower, pointer, tile
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.dtypes import HALVES, compute_type
from flag_gems.runtime.operands import Number, Opaque, TensorSpec

_SMALL = 16384  # elements, below which a launch takes as long whatever the kernel
_LARGE = 1 << 22


@triton.jit(debug=True)
def gems_index_read(out, table, rows, columns, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr):
    row, col = tile(columns, ROWS, COLS, INDEX)
    source, target, inside = locate(rows, row)
    mask = inside[:, None] & (col < columns.total)
    values = tl.load(table + source[:, None] * columns.table_unit + col * columns.table_step, mask)
    tl.store(out + target[:, None] * columns.plain_unit + col * columns.plain_step, values, mask)
    check(rows, row, inside)


@triton.jit
def store(targets, values, mask, COMBINE: tl.constexpr):
    tl.store(targets, convert(values, targets.dtype.element_ty), mask)


@triton.jit
def atomic_add(targets, values, mask, COMBINE: tl.constexpr):
    tl.atomic_add(targets, convert(values, targets.dtype.element_ty), mask, sem="relaxed")


@triton.jit
def _add_in_pairs(targets, values, mask, COMBINE: tl.constexpr):
    """One column of a half type. Only aligned pairs are added in hardware, so the neighbour gets -0 added to it."""
    is_second = ((targets.to(tl.int64) >> 1) & 1).to(tl.int32)
    lane = tl.arange(0, 2)[None, :]
    pairs = tl.where(lane == is_second, values, tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True))
    atomic_add(tl.multiple_of(targets - is_second, (4, 4)) + lane, pairs, mask, COMBINE)


@triton.jit
def _atomic_extreme(targets, values, mask, LARGEST: tl.constexpr):
    """For types of four bytes or more. Floats order as signed integers above 0, and in reverse as unsigned below."""
    seen = tl.load(targets, mask, 0)  # it may be stale, but only ever too modest
    mask &= (seen == seen) & ~(values <= seen if LARGEST else values >= seen)
    if values.dtype.is_floating():
        width: tl.constexpr = values.dtype.primitive_bitwidth
        signed: tl.constexpr = tl.int32 if width == 32 else tl.int64
        unsigned: tl.constexpr = tl.uint32 if width == 32 else tl.uint64
        # A NaN gets the bits that beat every other value.
        values = tl.where(values != values, 2 ** (width - 1) - 1 if LARGEST else -1, values.to(signed, bitcast=True))
        below = targets.to(tl.pointer_type(unsigned)), values.to(unsigned, bitcast=True), mask & (values < 0)
        if LARGEST:
            tl.atomic_min(*below, sem="relaxed")
        else:
            tl.atomic_max(*below, sem="relaxed")
        targets, mask = targets.to(tl.pointer_type(signed)), mask & (values >= 0)
    if LARGEST:
        tl.atomic_max(targets, values, mask, sem="relaxed")
    else:
        tl.atomic_min(targets, values, mask, sem="relaxed")


@triton.jit
def atomic_max(targets, values, mask, COMBINE: tl.constexpr):
    _atomic_extreme(targets, values, mask, True)


@triton.jit
def atomic_min(targets, values, mask, COMBINE: tl.constexpr):
    _atomic_extreme(targets, values, mask, False)


@triton.jit
def compare_and_swap(targets, values, mask, COMBINE: tl.constexpr):
    """Any combination, for types of two bytes or more. There is no masked swap: idle lanes swap a value for itself."""
    dtype: tl.constexpr = targets.dtype.element_ty
    width: tl.constexpr = dtype.primitive_bitwidth
    bits: tl.constexpr = tl.int16 if width == 16 else tl.int32 if width == 32 else tl.int64
    words = targets.to(tl.pointer_type(bits))
    seen = tl.load(words, mask, 0, volatile=True)
    wanted = convert(COMBINE(convert(seen.to(dtype, bitcast=True), values.dtype), values), dtype).to(bits, bitcast=True)
    pending = mask & (wanted != seen)
    while tl.max(pending.to(tl.int32)) > 0:
        found = tl.atomic_cas(words, seen, tl.where(pending, wanted, seen), sem="relaxed")
        pending = pending & (found != seen)
        seen = found
        combined = COMBINE(convert(seen.to(dtype, bitcast=True), values.dtype), values)
        wanted = convert(combined, dtype).to(bits, bitcast=True)
        pending = pending & (wanted != seen)


@triton.jit(debug=True)
def gems_index_write(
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


def _arrange(
    p: PlanBuilder, name: str, walk: Walk, table: TensorSpec, plain: TensorSpec | None, **features: Any
) -> tuple[Lowered, int, dict[str, Any]]:
    numel = math.prod(walk.shape)
    lowered = lower(walk, table, plain, "innermost" if numel > _SMALL else "none")
    config = {"TILE": 256, "num_warps": 4}
    if numel > _SMALL:
        width = lowered.columns.total
        default = {"TILE": 4096 // table.itemsize if width > 4 else 512, "num_warps": 4}
        if name == "index_read" and width == 1 and numel >= _LARGE:  # more of a program's reads then share cache lines
            default = {"TILE": 2048, "num_warps": 8}
        config = p.config(name, default, numel=numel, columns=width, itemsize=table.itemsize, **features)
    grid, constants = lowered.tiles(lowered.rows.total, config["TILE"])
    return lowered, grid, {**constants, "num_warps": config["num_warps"]}


def read(p: PlanBuilder, walk: Walk, out: TensorSpec, table: TensorSpec) -> None:
    """`out = table[walk]`."""
    if out.numel:
        lowered, grid, constants = _arrange(p, "index_read", walk, table, out)
        tensors = pointer(as_bits(out), lowered), pointer(as_bits(table), lowered)
        p.launch(gems_index_read, grid, *tensors, Opaque(lowered.rows), lowered.columns, **constants)


def write(
    p: PlanBuilder,
    walk: Walk,
    table: TensorSpec,
    values: TensorSpec | Number | Any,
    how: Any = store,
    combine: Any = None,
    scale: Number | None = None,
) -> None:
    """`table[walk] = values`, or else by an atomic above, or by `compare_and_swap` with `combine`."""
    if 0 in walk.shape:
        return
    plain = values if isinstance(values, TensorSpec) else None
    if plain and how is store and plain.dtype is table.dtype:
        table, plain = as_bits(table), as_bits(plain)
    name = "index_write" if how is store else "index_swap" if how is compare_and_swap else "index_atomic"
    is_pairs = table.dtype in HALVES and table.aligned and table.numel % 2 == 0 and table.is_dense()
    lowered, grid, constants = _arrange(p, name, walk, table, plain, pairs=is_pairs)
    if how is atomic_add and is_pairs and constants["COLS"] == 1:
        how = _add_in_pairs
    operands = pointer(table, lowered), pointer(plain, lowered) if plain else values, scale
    compute: torch.dtype = compute_type(table.dtype)
    p.launch(
        gems_index_write, grid, *operands, Opaque(lowered.rows), lowered.columns, how, combine, compute, **constants
    )
