"""Chooses how a scatter runs: with plain stores, with atomics, or by sorting its indices and reducing segments."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.elementwise import as_bits
from flag_gems.ops.indexing import atomics, gather_scatter
from flag_gems.ops.indexing.addressing import IndexedAccess
from flag_gems.ops.indexing.reductions import COMBINERS, average, identity_of
from flag_gems.ops.indexing.segment_reduce import segment_reduce
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Int64, Number, Shape, TensorSpec


def start_from(p: PlanBuilder, x: TensorSpec, strides: Shape | None = None, any_layout: bool = True) -> TensorSpec:
    """The op's result, holding `x`'s values."""
    valid(not x.on_host, "an operand is on the CPU")
    out = p.output(x.shape, x.dtype, strides, any_layout=any_layout)
    if out.operand_index != x.operand_index:
        elementwise.copy(p, out, x)
    return out


def assign(p: PlanBuilder, access: IndexedAccess, table: TensorSpec, values: TensorSpec | Number) -> None:
    """Where indices repeat, the last value wins in deterministic mode, and otherwise any of them."""
    if isinstance(values, TensorSpec) and values.numel > 1 and 0 not in access.shape and p.setting("deterministic"):
        segment_reduce(p, access, as_bits(table), as_bits(values), "last")
    else:
        gather_scatter.scatter(p, access, table, values)


def combine(
    p: PlanBuilder,
    access: IndexedAccess,
    table: TensorSpec,
    values: TensorSpec | Number,
    reduction: str,
    *,
    with_table: bool = True,
    scale: Number | None = None,
    repeatable: bool = False,
) -> None:
    """Reduce the values into the table. `repeatable` asks for the same bits on each run whatever the mode."""
    if 0 in access.shape:
        return
    is_float = table.dtype.is_floating_point
    order_matters = is_float and reduction not in ("amax", "amin")
    if table.itemsize == 1 or (order_matters and (repeatable or p.setting("deterministic"))):  # bytes have no atomics
        if isinstance(values, Number):
            number, values = values, p.empty((), table.dtype)
            elementwise.fill(p, values, number)
        if is_float or reduction == "mean" or scale is not None or table.numel > 4 * math.prod(access.shape):
            return segment_reduce(p, access, table, values, reduction, with_table=with_table, scale=scale)
        p.config("index_widened", {}, numel=table.numel)  # an int32 copy costs less than sorting the indices
        wide = elementwise.contiguous(p, table, torch.int32)
        combine(p, access, wide, values, reduction, with_table=with_table)
        return elementwise.copy(p, table, wide)
    if not with_table:
        start: Any = identity_of(reduction, table.dtype)
        gather_scatter.scatter(p, access, table, start if is_float else Int64(start))
    if reduction in ("sum", "mean") and table.dtype is not torch.int16:
        gather_scatter.scatter(p, access, table, values, atomics.atomic_add, scale=scale)
    elif reduction in ("amax", "amin") and table.itemsize >= 4:
        gather_scatter.scatter(
            p, access, table, values, atomics.atomic_max if reduction == "amax" else atomics.atomic_min
        )
    else:
        gather_scatter.scatter(p, access, table, values, atomics.compare_and_swap, COMBINERS[reduction], scale)
    if reduction == "mean":
        counts = p.empty(table.shape, torch.int32)
        elementwise.fill(p, counts, int(with_table))
        gather_scatter.scatter(p, access, counts, Int64(1), atomics.atomic_add)
        casts = [(None, compute_type(table.dtype)), (None, None)]
        elementwise.map_elements(p, _mean, (table,), (table, counts), label="index_mean", casts=casts)


@triton.jit
def _mean(total, count):
    return average(total, tl.maximum(count, 1))
