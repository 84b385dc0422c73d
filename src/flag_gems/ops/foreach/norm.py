"""The norm of each tensor of a list: one launch for partial results, and one that combines them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.foreach import batches, check_lists, padded
from flag_gems.engines.foreach_kernels import locate, pick
from flag_gems.engines.maths import libdevice
from flag_gems.engines.promotion import promote_types
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

# Three kinds of kernel serve every order. The smallest magnitude is found as the largest of their negatives.
_KINDS = {2: "squares", math.inf: "max", -math.inf: "max"}


@triton.jit
def _neutral(dtype: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr):
    return tl.full([BLOCK], float("-inf") if KIND == "max" else 0.0, dtype)


@triton.jit
def _term(x, order, KIND: tl.constexpr):
    size = tl.abs(x)
    if KIND == "squares":
        size = x * x
    elif KIND == "max":
        size = tl.where(order < 0, -size, size)
    elif order == 0:
        size = (x != 0).to(x.dtype)
    elif order != 1:
        size = libdevice.pow(size, order)
    return size


@triton.jit
def _join(a, b, KIND: tl.constexpr):
    if KIND == "max":
        return maths.maximum(a, b)
    else:
        return a + b


@triton.jit
def _reduce(values, KIND: tl.constexpr):
    if KIND == "max":
        return tl.reduce(values, 0, maths.maximum)
    else:
        return tl.sum(values)


@triton.jit
def gems_foreach_norm_parts(table, parts, order, KIND: tl.constexpr, BLOCK: tl.constexpr):
    row, start, tail, end = locate(table, BLOCK)
    dtype: tl.constexpr = parts.dtype.element_ty
    lanes, order = tl.arange(0, BLOCK), order.to(dtype)
    total = _neutral(dtype, KIND, BLOCK)
    for at in range(start, tail, BLOCK):
        total = _join(total, _term(tl.load(row[0] + at + lanes).to(dtype), order, KIND), KIND)
    if tail < end:
        inside = tail + lanes < end
        term = _term(tl.load(row[0] + tail + lanes, inside, 0).to(dtype), order, KIND)
        total = tl.where(inside, _join(total, term, KIND), total)
    tl.store(parts + tl.program_id(0), _reduce(total, KIND))


@triton.jit
def gems_foreach_norm_finish(outs, starts, ends, parts, order, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each tensor."""
    rows = ()
    for row in tl.static_range(len(outs)):
        rows = rows + (row,)
    end = pick(ends, rows)
    total = _neutral(parts.dtype.element_ty, KIND, BLOCK)
    for at in range(pick(starts, rows), end, BLOCK):
        index = at + tl.arange(0, BLOCK)
        total = tl.where(index < end, _join(total, tl.load(parts + index, index < end), KIND), total)
    norm = _reduce(total, KIND)
    if KIND == "squares":
        norm = maths.sqrt(norm)
    elif KIND == "max":
        norm = tl.abs(norm)
    elif (order != 0) & (order != 1):
        norm = libdevice.pow(norm, (1 / order).to(norm.dtype))
    tl.store(pick(outs, rows), norm)


@op("_foreach_norm.Scalar", name="_foreach_norm", dtypes=FLOATS)
def foreach_norm(
    p: PlanBuilder, tensors: list[TensorSpec], order: Number, dtype: torch.dtype | None
) -> list[TensorSpec]:
    check_lists(tensors)
    kind = next((kind for value, kind in _KINDS.items() if order.equals(value)), "power")
    rows = []
    for x in tensors:
        result = dtype or x.dtype
        valid(x.dtype in FLOATS and result in FLOATS and promote_types(x.dtype, result) is result, "the dtype narrows")
        valid(x.numel > 0 or order.within(0, 1e300), "an empty tensor has no such norm")
        rows.append((x if x.is_dense() else elementwise.contiguous(p, x), p.empty((), result)))
    for batch in batches(p, "foreach_norm", rows):
        outs = [out for _, out in batch.rows]
        parts = p.empty((batch.programs or 1,), compute_type(outs[0].dtype))
        shared: dict[str, Any] = dict(parts=parts, order=order.as_float(), KIND=kind)
        table = batch.table._replace(columns=batch.table.columns[:1])
        p.launch(gems_foreach_norm_parts, batch.programs, table=table, **shared, **batch.options)
        ends, size = list(itertools.accumulate(batch.counts)), len(table.lengths)
        p.launch(
            gems_foreach_norm_finish, len(outs), outs=Opaque(padded(outs, size)),
            starts=Opaque(padded([0, *ends[:-1]], size)), ends=Opaque(padded(ends, size)), BLOCK=2048, num_warps=8,
            **shared,
        )  # fmt: skip
    return [out for _, out in rows]
