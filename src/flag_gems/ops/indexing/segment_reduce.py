"""A deterministic scatter-reduce, and so the gradient of `embedding`: sort by index, then a segmented reduction.

    table[r] = reduce(values[i] for i where index[i] == r)

After `index_sort`, the rows for one table row are adjacent and form a segment. A program reduces a tile of segments by
columns, without atomics. A frequent index would make that a long loop, so aligned chunks of 16, 256, ... rows within a
segment are reduced first, into a tree of partial results.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.indexing import coalesced, offsets
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.indexing.addressing import IndexedAccess, lower, tile
from flag_gems.ops.indexing.index_sort import lower_bound, sort_rows
from flag_gems.ops.indexing.reductions import COMBINERS, average, identity_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

FAN = tl.constexpr(16)
_LONGEST_LOOP = 128  # over the top level


class _Level(NamedTuple):
    """Rows to reduce: either the values, reached through their sorted offsets, or one level of partial results."""

    data: TensorSpec
    sources: TensorSpec | Constant  # the sorted offsets, if SORTED
    unit: int  # between rows
    SORTED: bool
    SCALAR: bool  # the columns span several dims, and have no vectors


class _Task(NamedTuple):
    """What stays the same while a program reduces."""

    col: tl.tensor
    in_values: tl.tensor  # the columns' offsets
    in_row: tl.tensor
    initial: tl.tensor


@triton.jit
def _task(col, columns, dims, initial):
    return _Task(col, offsets(col, dims.sizes, dims.plain_strides), col < columns.total, initial)


@triton.jit
def _reduce_rows(total, level, task, span, first, COMBINE: tl.constexpr, COUNT: tl.constexpr):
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
        origin, column = level.data + rows[i][:, None] * level.unit, task.in_values if level.SORTED else task.col
        addresses = coalesced(origin, column, 1 if level.SCALAR else None)
        blocks = blocks + (tl.load(addresses, (first + i < count)[:, None] & task.in_row, initial),)
    for i in tl.static_range(COUNT):
        total = COMBINE(total, maths.convert(blocks[i], total.dtype))
    return total


@triton.jit
def _reduce_edges(total, level, task, base, start, end, is_top, COMBINE: tl.constexpr, UNROLL: tl.constexpr):
    """Reduces the rows in [start, end) that no whole chunk covers. Returns the range of chunks for the next level."""
    low, high = (start + FAN - 1) // FAN, end // FAN
    high = tl.where(is_top, low, tl.maximum(high, low))
    gap = (high - low) * FAN
    count = end - start - gap
    span = (base + start, count, low * FAN - start, gap)  # the first row, how many, and which to skip
    longest = tl.max(count)
    if longest == 1:  # the usual case, in a fraction of the instructions
        total = _reduce_rows(total, level, task, span, 0, COMBINE, 1)
    else:
        for first in range(0, longest, UNROLL):
            total = _reduce_rows(total, level, task, span, first, COMBINE, UNROLL)
    return total, low, high


@triton.jit(do_not_specialize=["n", "span", "sentinel"])
def gems_segment_reduce_chunks(
    partials,
    level,
    keys,
    columns,
    dims,
    n,
    span,
    sentinel,
    initial,
    COMBINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Each of `n` chunks of `span` sorted rows is FAN rows of `level`. Chunks with several keys are skipped."""
    row, col = tile(columns, ROWS, COLS, INDEX)
    key = tl.load(keys + row * span, row < n, sentinel)
    alike = (key < sentinel) & (key == tl.load(keys + row * span + span - 1, row < n, 0))
    if tl.max(alike.to(tl.int32)) > 0:
        task = _task(col, columns, dims, initial.to(partials.dtype.element_ty))
        total = tl.broadcast_to(task.initial, (ROWS, COLS))
        total = _reduce_rows(total, level, task, (row * FAN, tl.where(alike, FAN, 0), FAN, 0), 0, COMBINE, FAN)
        targets = coalesced(partials + row[:, None] * columns.total, col, 1 if level.SCALAR else None)
        tl.store(targets, total, alike[:, None] & task.in_row)


@triton.jit(do_not_specialize=["n", "segment_count", "sentinel", "step"])
def gems_segment_ends(ends, keys, n, segment_count, sentinel, step, EVERY_ROW: tl.constexpr, BLOCK: tl.constexpr):
    """With EVERY_ROW, a segment per table row. Otherwise one per sorted row, empty unless a key starts there."""
    segment = tl.program_id(0).to(keys.dtype.element_ty) * BLOCK + tl.arange(0, BLOCK)
    if EVERY_ROW:
        end = lower_bound(keys, n, segment + 1, step)
    else:
        key = tl.load(keys + segment, segment < n, sentinel)
        begins = (key < sentinel) & (key != tl.load(keys + segment - 1, (segment > 0) & (segment < n), -1))
        end = tl.where(begins, lower_bound(keys, n, key + 1, step), segment.to(tl.int32))
    tl.store(ends + segment, end, segment < segment_count)


class _Options(NamedTuple):
    EVERY_ROW: bool
    WITH_TABLE: bool
    MEAN: bool
    LAST: bool


class _Segments(NamedTuple):
    keys: TensorSpec  # sorted
    ends: TensorSpec  # of each segment, among the sorted rows
    rows: Opaque
    total: Opaque
    levels: Opaque  # of partial results


@triton.jit
def gems_segment_reduce(
    table,
    values,
    partials,
    segments,
    columns,
    dims,
    initial,
    scale,
    options,
    COMBINE: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INDEX: tl.constexpr,
):
    keys, ends, n, segment_count, levels = segments
    # The longest segments should start early, and a vocabulary has its most frequent tokens at either end.
    segment, col = tile(columns, ROWS, COLS, INDEX, options.EVERY_ROW)
    task = _task(col, columns, dims, initial.to(partials.data.dtype.element_ty))
    in_table = offsets(col, dims.sizes, dims.table_strides)
    end = tl.load(ends + segment, segment < segment_count, 0)
    if options.EVERY_ROW:
        key, start, stored = (
            segment,
            tl.load(ends + segment - 1, (segment > 0) & (segment < segment_count), 0),
            segment < segment_count,
        )
    else:
        key, start, stored = (
            tl.load(keys + segment, segment < segment_count, 0),
            tl.minimum(segment, end).to(tl.int32),
            end > segment,
        )
    if options.LAST:
        start = tl.maximum(start, end - 1)
    count = end - start

    total = tl.broadcast_to(task.initial, (ROWS, COLS))
    if tl.max(count) > 0:
        total, start, end = _reduce_edges(total, values, task, 0, start, end, levels == 0, COMBINE, UNROLL)
        level, base = 1, 0
        while tl.max(end - start) > 0:
            total, start, end = _reduce_edges(total, partials, task, base, start, end, level == levels, COMBINE, UNROLL)
            level += 1
            n = n // FAN
            base += n

    dtype: tl.constexpr = table.dtype.element_ty
    targets = coalesced(table + key[:, None] * columns.table_unit, in_table, 1 if values.SCALAR else None)
    mask = stored[:, None] & task.in_row
    if scale is not None:
        total *= maths.convert(maths.convert(scale, dtype), total.dtype)
    if options.WITH_TABLE:
        total = COMBINE(total, maths.convert(tl.load(targets, mask, 0), total.dtype))
        count += 1
    if options.MEAN:
        if not dtype.is_floating():  # the sum wraps before it is divided
            total = total.to(dtype).to(total.dtype)
        total = average(total, tl.maximum(count, 1)[:, None])
    tl.store(targets, maths.convert(total, dtype), mask)


def segment_reduce(
    p: PlanBuilder,
    access: IndexedAccess,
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
        with_table: the element's old value is part of the reduction (`include_self`).
        padding: for a new, contiguous matrix whose rows one index selects. All of it is written, with zeros where no
            value goes. The values for this row are dropped, and so are those whose index is out of range.
    """
    every_row = padding is not None
    lowered = lower(access, table, values, "all", "access")
    columns, n = lowered.columns, lowered.rows.total
    sentinel = (table.extent - 1) // columns.table_unit + 1
    keys, sources = sort_rows(p, lowered, sentinel, padding)
    segment_count = table.shape[0] if every_row else n
    ends = p.empty((segment_count,), torch.int32)
    p.launch(
        gems_segment_ends,
        cdiv(segment_count, 256),
        ends=ends,
        keys=keys,
        n=n,
        segment_count=segment_count,
        sentinel=sentinel,
        step=1 << n.bit_length() - 1,
        EVERY_ROW=every_row,
        BLOCK=256,
    )

    is_float = table.dtype.is_floating_point
    accumulator = compute_type(table.dtype) if is_float or table.itemsize == 8 else torch.int32
    start = identity_of(reduction, table.dtype)
    combine, initial = COMBINERS[reduction], start if is_float else Int64(int(start))
    lengths = [n]
    while lengths[-1] > _LONGEST_LOOP and reduction != "last":
        lengths.append(lengths[-1] // FAN.value)
    partials = p.empty((max(sum(lengths[1:]), 1), columns.total), accumulator)
    if index_type(partials) is torch.int64:  # as they can be when the values are broadcast
        lowered = lowered._replace(offset_type=torch.int64)

    _, *inner = lowered.column_dims.sizes
    is_scalar = bool(inner) and (inner[-1] % 8 != 0 or columns.table_step != 1 or columns.plain_step > 1)

    def level_at(row: int) -> _Level:
        return _Level(partials.narrow(0, row, partials.shape[0] - row), constant(0), columns.total, False, is_scalar)

    elements = 256 if columns.total <= 4 else (4096 if is_scalar else 8192) // accumulator.itemsize
    default = {"TILE": elements, "UNROLL": 4, "num_warps": 4}
    if n > 4 * segment_count and segment_count * columns.total < 2048 * p.hardware.sm_count:
        default.update(TILE=128, UNROLL=8, num_warps=1)  # few and long segments are bound by latency
    config = p.config("index_segments", default, rows=n, columns=columns.total, slots=segment_count, dtype=table.dtype)
    level = sorted_values = _Level(values, sources, columns.plain_unit, True, is_scalar)
    for height, length in enumerate(lengths[1:], 1):
        above = level_at(sum(lengths[1:height]))
        grid, constants = lowered.tiles(length, elements // 2)
        span = FAN.value**height
        p.launch(
            gems_segment_reduce_chunks,
            grid,
            partials=above.data,
            level=level,
            keys=keys,
            columns=columns,
            dims=lowered.column_dims,
            n=length,
            span=span,
            sentinel=sentinel,
            initial=initial,
            COMBINE=combine,
            **constants,
        )
        level = above
    grid, constants = lowered.tiles(segment_count, config["TILE"])
    options = _Options(every_row, with_table, reduction == "mean", reduction == "last")
    segments = _Segments(keys, ends, Opaque(n), Opaque(segment_count), Opaque(len(lengths) - 1))
    p.launch(
        gems_segment_reduce,
        grid,
        table=table,
        values=sorted_values,
        partials=level_at(0),
        segments=segments,
        columns=columns,
        dims=lowered.column_dims,
        initial=initial,
        scale=scale,
        options=options,
        COMBINE=combine,
        UNROLL=config["UNROLL"],
        **constants,
        num_warps=config["num_warps"],
    )
