"""`searchsorted`, `bucketize` and `isin`, by binary search.

    out[i] = count(table[j] < query[i]), or with `right` count(table[j] <= query[i])

A program takes a block of queries. `isin` compares with each of a few test elements in turn, and sorts many first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv, coalesce, index_type
from flag_gems.engines.maths import convert
from flag_gems.engines.promotion import Operand, result_type
from flag_gems.ops.sorting.sort import sort_into
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC, REAL
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

_BLOCK = 512
_MOST_TO_TRY_IN_TURN = 64
CHECKED_ON_HOST = "stock checks the values on the host, and raises an error that can be caught"


class _Table(NamedTuple):
    """The sorted sequences, or their `sorter`."""

    data: TensorSpec
    strides: Opaque  # over the queries' `sizes`, to the start of each query's sequence
    step: int  # within a sequence


@triton.jit
def _queries(queries, index, sizes, live, COMMON: tl.constexpr):
    """`queries` is a (pointer, strides) pair, or a number alone."""
    if len(queries) == 2:
        return convert(tl.load(queries[0] + offsets(index, sizes, queries[1]), live), COMMON)
    else:
        return tl.broadcast_to(convert(queries[0], COMMON), index.shape)


@triton.jit(debug=True)
def gems_search(
    out,
    queries,
    table,
    sorter,
    sizes,
    n,
    length,
    steps,
    right,
    MEMBERSHIP: tl.constexpr,
    COMMON: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """`sorter` is a `_Table`, or an empty tuple. With MEMBERSHIP, `right` inverts the answer."""
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    query = _queries(queries, index, sizes, index < n, COMMON)
    row = table.data + offsets(index, sizes, table.strides)
    low, high = tl.zeros_like(index), tl.where(index < n, length, 0).to(INDEX)
    is_found = index < 0
    for _ in range(steps):
        live = low < high
        middle = low + ((high - low) >> 1)
        place = middle
        if len(sorter) > 0:
            place = tl.load(sorter.data + offsets(index, sizes, sorter.strides) + middle * sorter.step, live, 0)
            tl.device_assert((place >= 0) & (place < length) | ~live, "a sorter index is out of range")
            live &= (place >= 0) & (place < length)
        entry = convert(tl.load(row + place * table.step, live), COMMON)
        if MEMBERSHIP:
            is_found |= live & (entry == query)
            goes_left = ~(entry < query)  # NaNs come last
        else:
            goes_left = tl.where(right != 0, entry > query, entry >= query)
        low, high = tl.where(live & ~goes_left, middle + 1, low), tl.where(live & goes_left, middle, high)
    tl.store(out + index, is_found != (right != 0) if MEMBERSHIP else low, index < n)


@triton.jit
def gems_isin(
    out, queries, table, sizes, n, length, invert, COMMON: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    query = _queries(queries, index, sizes, index < n, COMMON)
    is_found = index < 0
    for i in range(length):
        is_found |= query == convert(tl.load(table + i), COMMON)
    tl.store(out + index, is_found != (invert != 0), index < n)


def _coalesced(out: TensorSpec, queries: Operand, *tables: TensorSpec) -> tuple[Any, ...]:
    """The kernels' `queries`, their `sizes`, and each table's strides over those."""
    rows = [(*each.strides[:-1], 0) if each.ndim > 1 else (0,) * out.ndim for each in tables]
    is_tensor = isinstance(queries, TensorSpec)
    sizes, strides = coalesce(out.shape, [(queries if is_tensor else out).strides, *rows], reorder=False)  # type: ignore[union-attr]
    return (queries, strides[0]) if is_tensor else (queries,), Opaque((0, *sizes[1:])), *map(Opaque, strides[1:])


def search_into(
    p: PlanBuilder,
    out: TensorSpec,
    table: TensorSpec,
    queries: Operand,
    common: torch.dtype,
    right: bool,
    sorter: TensorSpec | None = None,
) -> None:
    """Fills the contiguous `out` with insertion points, or if it is bool with whether each query is in the table.

    For a bool `out`, `right` inverts the answer.
    """
    tables = [table] if sorter is None else [table, sorter]
    passed, sizes, *strides = _coalesced(out, queries, *tables)
    rows = [_Table(each, outer, each.strides[-1]) for each, outer in zip(tables, strides)]
    length = table.shape[-1]
    default = dict(BLOCK=_BLOCK if length <= 4096 else 128, num_warps=4)
    config = p.config("search", default, length=length, numel=out.numel)
    index = index_type(out, *tables, *([queries] if isinstance(queries, TensorSpec) else []))
    p.launch(
        gems_search,
        cdiv(out.numel, config["BLOCK"]),
        out=out,
        queries=passed,
        table=rows[0],
        sorter=rows[1] if sorter else (),
        sizes=sizes,
        n=Opaque(out.numel),
        length=Opaque(length),
        steps=Opaque(length.bit_length()),
        right=Opaque(int(right)),
        MEMBERSHIP=out.dtype is torch.bool,
        COMMON=common,
        INDEX=index,
        **config,
    )


def _common_type(p: PlanBuilder, a: Operand, b: Operand) -> torch.dtype:
    supported(a.dtype in REAL and b.dtype in REAL, "an unusual dtype")
    common = result_type(p, (a, b))
    valid(common is not torch.bool, "dtype bool")
    return common


@op(
    *(f"searchsorted.{each}" for each in ("Tensor", "Tensor_out", "Scalar", "Scalar_out")),
    dtypes=NUMERIC,
    checks_own_dtypes=True,
    declines="under the default policy, calls with a `sorter`, whose range stock checks on the host",
)
def searchsorted(
    p: PlanBuilder,
    table: TensorSpec,
    queries: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: TensorSpec | None = None,
) -> TensorSpec:
    shape = queries.shape if isinstance(queries, TensorSpec) else ()
    valid(side in (None, "right") or (side == "left" and not right), "side is unknown, or contradicts right")
    valid(table.ndim == 1 or (table.ndim > 1 and shape and shape[:-1] == table.shape[:-1]), "the shapes do not match")
    valid(not out_int32 or table.shape[-1] < 2**31 - 1, "the indices do not fit int32")
    if sorter is not None:
        valid(sorter.dtype is torch.int64 and sorter.shape == table.shape, "the sorter does not match")
        p.prefer_stock(CHECKED_ON_HOST)
    common = _common_type(p, table, queries)
    out = p.output(shape, torch.int32 if out_int32 else torch.int64)
    search_into(p, out, table, queries, common, right or side == "right", sorter)
    return out


@op("bucketize.Tensor", "bucketize.Tensor_out", "bucketize.Scalar", dtypes=NUMERIC, checks_own_dtypes=True)
def bucketize(p: PlanBuilder, queries: Operand, boundaries: TensorSpec, out_int32: bool, right: bool) -> TensorSpec:
    valid(boundaries.ndim == 1, "boundaries must be 1-d")
    return searchsorted(p, boundaries, queries, out_int32, right)


@op(
    *(f"isin.{each}{form}" for each in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor") for form in ("", "_out")),
    dtypes=NUMERIC,
    checks_own_dtypes=True,
)
def isin(p: PlanBuilder, elements: Operand, tests: Operand, assume_unique: bool, invert: bool) -> TensorSpec:
    valid(torch.bool not in (elements.dtype, tests.dtype), "dtype bool")
    out = p.output(elements.shape if isinstance(elements, TensorSpec) else (), torch.bool)
    if isinstance(tests, Number):
        common = _common_type(p, elements, tests)
        casts = [(common, common)] * 2 + [(None, None)]
        elementwise.map_elements(p, _is_equal, (out,), (elements, tests, int(invert)), label="isin", casts=casts)
        return out
    flat = (tests if tests.is_dense() else elementwise.contiguous(p, tests)).as_strided((tests.numel,), (1,))
    common = _common_type(p, elements.unsqueeze(0) if isinstance(elements, TensorSpec) else elements, flat)
    if isinstance(elements, Number) and (flat.numel >= 10 or p.stock.isin_promotes_scalar):  # stock makes it a vector
        common = torch.promote_types(elements.dtype, flat.dtype)
    if flat.numel > _MOST_TO_TRY_IN_TURN:
        ordered = p.empty(flat.shape, flat.dtype)
        sort_into(p, ordered, p.empty(flat.shape, torch.int64), flat, 0, False)
        search_into(p, out, ordered, elements, common, invert)
    else:
        passed, sizes = _coalesced(out, elements)
        index = index_type(out, *([elements] if isinstance(elements, TensorSpec) else []))
        p.launch(
            gems_isin,
            cdiv(out.numel, _BLOCK),
            out=out,
            queries=passed,
            table=Opaque(flat),
            sizes=sizes,
            n=Opaque(out.numel),
            length=Opaque(flat.numel),
            invert=Opaque(int(invert)),
            COMMON=common,
            BLOCK=_BLOCK,
            INDEX=index,
        )
    return out


@triton.jit
def _is_equal(a, b, invert):
    return (a == b) != (invert != 0)
