"""Chooses how values reach a table: plain stores, atomics, or in order."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.elementwise import as_bits
from flag_gems.ops.indexing import transfer
from flag_gems.ops.indexing.segments import COMBINERS, average, neutral, reduce_in_order
from flag_gems.ops.indexing.walk import Walk
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dtypes import compute_type
from flag_gems.runtime.operands import Int64, Number, Shape, TensorSpec


def start_from(p: PlanBuilder, x: TensorSpec, strides: Shape | None = None, any_layout: bool = True) -> TensorSpec:
    """The op's result, holding `x`'s values."""
    valid(not x.on_host, "an operand is on the CPU")
    out = p.output(x.shape, x.dtype, strides, any_layout=any_layout)
    if out.operand_index != x.operand_index:
        elementwise.copy(p, out, x)
    return out


def assign(p: PlanBuilder, walk: Walk, table: TensorSpec, values: TensorSpec | Number) -> None:
    """Of several values for one element, deterministic mode keeps the last, and otherwise any."""
    if isinstance(values, TensorSpec) and values.numel > 1 and 0 not in walk.shape and p.setting("deterministic"):
        reduce_in_order(p, walk, as_bits(table), as_bits(values), "last")
    else:
        transfer.write(p, walk, table, values)


def combine(
    p: PlanBuilder,
    walk: Walk,
    table: TensorSpec,
    values: TensorSpec | Number,
    reduction: str,
    *,
    with_table: bool = True,
    scale: Number | None = None,
    repeatable: bool = False,
) -> None:
    """Reduce the values into the table. `repeatable` asks for the same bits on each run whatever the mode."""
    if 0 in walk.shape:
        return
    is_float = table.dtype.is_floating_point
    order_matters = is_float and reduction not in ("amax", "amin")
    if table.itemsize == 1 or (order_matters and (repeatable or p.setting("deterministic"))):  # bytes have no atomics
        if isinstance(values, Number):
            number, values = values, p.empty((), table.dtype)
            elementwise.fill(p, values, number)
        if is_float or reduction == "mean" or scale is not None or table.numel > 4 * math.prod(walk.shape):
            return reduce_in_order(p, walk, table, values, reduction, with_table=with_table, scale=scale)
        p.config("index_widened", {}, numel=table.numel)  # a copy in int32, which is smaller than the order would be
        wide = elementwise.contiguous(p, table, torch.int32)
        combine(p, walk, wide, values, reduction, with_table=with_table)
        return elementwise.copy(p, table, wide)
    if not with_table:
        start: Any = neutral(reduction, table.dtype)
        transfer.write(p, walk, table, start if is_float else Int64(start))
    if reduction in ("sum", "mean") and table.dtype is not torch.int16:
        transfer.write(p, walk, table, values, transfer.atomic_add, scale=scale)
    elif reduction in ("amax", "amin") and table.itemsize >= 4:
        transfer.write(p, walk, table, values, transfer.atomic_max if reduction == "amax" else transfer.atomic_min)
    else:
        transfer.write(p, walk, table, values, transfer.compare_and_swap, COMBINERS[reduction], scale)
    if reduction == "mean":
        counts = p.empty(table.shape, torch.int32)
        elementwise.fill(p, counts, int(with_table))
        transfer.write(p, walk, counts, Int64(1), transfer.atomic_add)
        casts = [(None, compute_type(table.dtype)), (None, None)]
        elementwise.map_elements(p, _mean, (table,), (table, counts), label="index_mean", casts=casts)


@triton.jit
def _mean(total, count):
    return average(total, tl.maximum(count, 1))
