"""Writes along a walk without atomics, so that the result has the same bits on every run.

Once the rows are ordered, those for one table row form a segment, which one program reduces and stores. A frequent
index would make that a long loop, so aligned stretches of 16, 256, ... rows within a segment are reduced beforehand.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing.ordering import count_below, order
from flag_gems.ops.indexing.walk import Walk, lower, tile
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.dtypes import compute_type
from flag_gems.runtime.operands import Int64, Number, TensorSpec
from flag_gems.runtime.variants import constant

FAN = tl.constexpr(16)
_LONGEST_LOOP = 128  # over the top level


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def average(total, count):
    """Integers round down."""
    count = count.to(total.dtype)
    if total.dtype.is_floating():
        return maths.divide(total, count)
    else:
        return total // count - (total % count < 0).to(total.dtype)


COMBINERS = {"sum": add, "mean": add, "last": add, "prod": multiply, "amax": maths.maximum, "amin": maths.minimum}


def neutral(reduction: str, dtype: torch.dtype) -> float:
    """The value that `reduction` starts from."""
    if reduction not in ("amax", "amin"):
        return (float if dtype.is_floating_point else int)(reduction == "prod")
    if dtype.is_floating_point:
        return -math.inf if reduction == "amax" else math.inf
    lowest, highest = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return lowest if reduction == "amax" else highest


class _Level(NamedTuple):
    """Rows to reduce: the values, by way of their sorted offsets, or one level of partial results."""

    data: Any
    sources: Any
    unit: Any
    step: Any
    SORTED: Any


class _Task(NamedTuple):
    """What stays the same while a program reduces."""

    col: Any
    in_row: Any
    initial: Any


@triton.jit
def _fold_some(total, level, task, span, first, COMBINE: tl.constexpr, COUNT: tl.constexpr):
    """All the loads come before the first use, so that they are in flight together."""
    start, count, head, gap = span
    rows, blocks = (), ()
    for i in tl.static_range(COUNT):
        row = (start + first + i + tl.where(first + i < head, 0, gap)).to(task.col.dtype)
        if level.SORTED:
            row = tl.load(level.sources + row, first + i < count)
        rows = rows + (row,)
    initial = maths.convert(task.initial, level.data.dtype.element_ty)
    for i in tl.static_range(COUNT):
        addresses = level.data + rows[i][:, None] * level.unit + task.col * level.step
        blocks = blocks + (tl.load(addresses, (first + i < count)[:, None] & task.in_row, initial),)
    for i in tl.static_range(COUNT):
        total = COMBINE(total, maths.convert(blocks[i], total.dtype))
    return total


@triton.jit
def _fold_edges(total, level, task, base, start, end, is_top, COMBINE: tl.constexpr, UNROLL: tl.constexpr):
    """Takes the rows from `start` to `end` that the next level does not cover, and returns the range that it does."""
    low, high = (start + FAN - 1) // FAN, end // FAN
    high = tl.where(is_top, low, tl.maximum(high, low))
    gap = (high - low) * FAN
    span = (base + start, end - start - gap, low * FAN - start, gap)  # the first row, how many, and which to skip
    longest = tl.max(span[1])
    if longest == 1:  # the usual case, in a fraction of the instructions
        total = _fold_some(total, level, task, span, 0, COMBINE, 1)
    else:
        for first in range(0, longest, UNROLL):
            total = _fold_some(total, level, task, span, first, COMBINE, UNROLL)
    return total, low, high


@triton.jit(do_not_specialize=["n", "span", "past"])
def gems_reduce_stretches(
    partials,
    level,
    keys,
    columns,
    n,
    span,
    past,
    initial,
    COMBINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Each of `n` stretches of `span` sorted rows is FAN rows of `level`. Those with several keys are left alone."""
    row, col = tile(columns, ROWS, COLS, INDEX)
    key = tl.load(keys + row * span, row < n, past)
    alike = (key < past) & (key == tl.load(keys + row * span + span - 1, row < n, 0))
    if tl.max(alike.to(tl.int32)) > 0:
        task = _Task(col, col < columns.total, initial.to(partials.dtype.element_ty))
        total = tl.broadcast_to(task.initial, (ROWS, COLS))
        total = _fold_some(total, level, task, (row * FAN, tl.where(alike, FAN, 0), FAN, 0), 0, COMBINE, FAN)
        tl.store(partials + row[:, None] * columns.total + col, total, alike[:, None] & task.in_row)


@triton.jit(do_not_specialize=["n", "slots", "past", "step"])
def gems_find_segments(ends, keys, n, slots, past, step, EVERY_ROW: tl.constexpr, BLOCK: tl.constexpr):
    """A slot is a table row, or else a sorted row, whose segment is empty unless it begins one."""
    slot = tl.program_id(0).to(keys.dtype.element_ty) * BLOCK + tl.arange(0, BLOCK)
    if EVERY_ROW:
        end = count_below(keys, n, slot + 1, step)
    else:
        key = tl.load(keys + slot, slot < n, past)
        begins = (key < past) & (key != tl.load(keys + slot - 1, (slot > 0) & (slot < n), -1))
        end = tl.where(begins, count_below(keys, n, key + 1, step), slot.to(tl.int32))
    tl.store(ends + slot, end, slot < slots)


class _Rule(NamedTuple):
    EVERY_ROW: Any
    WITH_TABLE: Any
    MEAN: Any
    LAST: Any


@triton.jit(do_not_specialize=["n", "slots", "levels"])
def gems_reduce_segments(
    table,
    values,
    partials,
    keys,
    ends,
    columns,
    n,
    slots,
    levels,
    initial,
    scale,
    rule,
    COMBINE: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INDEX: tl.constexpr,
):
    # The longest segments should start early, and a vocabulary has its most frequent tokens at either end.
    slot, col = tile(columns, ROWS, COLS, INDEX, rule.EVERY_ROW)
    task = _Task(col, col < columns.total, initial.to(partials.data.dtype.element_ty))
    end = tl.load(ends + slot, slot < slots, 0)
    if rule.EVERY_ROW:
        key, start, stored = slot, tl.load(ends + slot - 1, (slot > 0) & (slot < slots), 0), slot < slots
    else:
        key, start, stored = tl.load(keys + slot, slot < slots, 0), tl.minimum(slot, end).to(tl.int32), end > slot
    if rule.LAST:
        start = tl.maximum(start, end - 1)
    count = end - start

    total = tl.broadcast_to(task.initial, (ROWS, COLS))
    if tl.max(count) > 0:
        total, start, end = _fold_edges(total, values, task, 0, start, end, levels == 0, COMBINE, UNROLL)
        level, base = 1, 0
        while tl.max(end - start) > 0:
            total, start, end = _fold_edges(total, partials, task, base, start, end, level == levels, COMBINE, UNROLL)
            level += 1
            n = n // FAN
            base += n

    dtype: tl.constexpr = table.dtype.element_ty
    targets = table + key[:, None] * columns.table_unit + col * columns.table_step
    mask = stored[:, None] & task.in_row
    if scale is not None:
        total *= maths.convert(maths.convert(scale, dtype), total.dtype)
    if rule.WITH_TABLE:
        total = COMBINE(total, maths.convert(tl.load(targets, mask, 0), total.dtype))
        count += 1
    if rule.MEAN:
        if not dtype.is_floating():  # the sum wraps before it is divided
            total = total.to(dtype).to(total.dtype)
        total = average(total, tl.maximum(count, 1)[:, None])
    tl.store(targets, maths.convert(total, dtype), mask)


def reduce_in_order(
    p: PlanBuilder,
    walk: Walk,
    table: TensorSpec,
    values: TensorSpec,
    reduction: str,
    *,
    with_table: bool = False,
    scale: Number | None = None,
    padding: int | None = None,
) -> None:
    """Store in each addressed element of `table` the `reduction`, a key of `COMBINERS`, of the values that go there.

    Args:
        with_table: what the element held takes part.
        padding: for a new, contiguous matrix whose rows one index selects. All of it is written, with zeros where no
            value goes. The values for this row are dropped, and so are those whose index is out of range.
    """
    every_row = padding is not None
    lowered = lower(walk, table, values, "any", ordered=True)
    columns, n = lowered.columns, lowered.rows.total
    past = (table.extent - 1) // columns.table_unit + 1
    keys, sources = order(p, lowered, past, padding)
    slots = table.shape[0] if every_row else n
    ends = p.empty((slots,), torch.int32)
    p.launch(gems_find_segments, cdiv(slots, 256), ends, keys, n, slots, past, 1 << n.bit_length() - 1, every_row, 256)

    is_float = table.dtype.is_floating_point
    accumulator = compute_type(table.dtype) if is_float or table.itemsize == 8 else torch.int32
    start = neutral(reduction, table.dtype)
    combine, initial = COMBINERS[reduction], start if is_float else Int64(int(start))
    lengths = [n]
    while lengths[-1] > _LONGEST_LOOP and reduction != "last":
        lengths.append(lengths[-1] // FAN.value)
    partials = p.empty((max(sum(lengths[1:]), 1), columns.total), accumulator)

    def level_at(row: int) -> _Level:
        return _Level(partials.narrow(0, row, partials.shape[0] - row), constant(0), columns.total, 1, False)

    default = {"TILE": 8192 // accumulator.itemsize if columns.total > 4 else 256, "UNROLL": 4, "num_warps": 4}
    config = p.config("index_segments", default, rows=n, columns=columns.total, slots=slots, dtype=table.dtype)
    level = sorted_values = _Level(values, sources, columns.plain_unit, columns.plain_step, True)
    for height, length in enumerate(lengths[1:], 1):
        above = level_at(sum(lengths[1:height]))
        grid, constants = lowered.tiles(length, default["TILE"] // 2)
        span = FAN.value**height
        p.launch(
            gems_reduce_stretches,
            grid,
            above.data,
            level,
            keys,
            columns,
            length,
            span,
            past,
            initial,
            combine,
            **constants,
        )
        level = above
    grid, constants = lowered.tiles(slots, config["TILE"])
    rule = _Rule(every_row, with_table, reduction == "mean", reduction == "last")
    operands = (
        table,
        sorted_values,
        level_at(0),
        keys,
        ends,
        columns,
        n,
        slots,
        len(lengths) - 1,
        initial,
        scale,
        rule,
    )
    p.launch(
        gems_reduce_segments, grid, *operands, combine, config["UNROLL"], **constants, num_warps=config["num_warps"]
    )
