"""Address computation for every gather and scatter. An `IndexedAccess` pairs the elements of two tensors:

    table[dot(coordinates, strides) + sum(index[coordinates] * stride for each index)]  <->  plain[coordinates]

The table is the tensor that is indexed. The plain tensor is a gather's result, or a scatter's source. Kernels see the
coordinates as rows and columns. No index varies along the columns, so each index is loaded and checked once per row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.indexing import Divisor, divisors, dot, unravel, unravel_by
from flag_gems.engines.layout import cdiv, coalesce, index_type, next_power_of_2
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.dtypes import INDICES
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec
from flag_gems.runtime.planning.symbolic import gcd
from flag_gems.runtime.planning.variants import constant

_WIDTHS = (2048, 1024, 256, 64, 16, 8, 4)


class Lookup(NamedTuple):
    positions: TensorSpec  # broadcasts to the access's shape
    dim: int  # of the table


class IndexedAccess(NamedTuple):
    shape: Shape
    dims: Sequence[int | None]  # for each dim of `shape`, the table's dim, or None if it belongs to the indices
    lookups: Sequence[Lookup]
    wraps: bool = False  # a negative index counts from the end


def at_least_1d(x: TensorSpec) -> TensorSpec:
    return x if x.shape else x.unsqueeze(0)


def valid_vector(index: TensorSpec, dtypes: Sequence[torch.dtype] = INDICES) -> TensorSpec:
    valid(index.ndim <= 1 and index.dtype in dtypes, "index must be a 0-d or 1-d integer tensor")
    return at_least_1d(index)


def valid_elements(table: TensorSpec, dim: int | None, index: TensorSpec) -> None:
    """`index` has to fit into `table` along every dim but `dim`."""
    if index.numel:
        valid(index.dtype in INDICES and index.ndim == table.ndim, "the index has the wrong dtype or number of dims")
        fits = [each == dim or index.shape[each] <= table.shape[each] for each in range(table.ndim)]
        valid(all(fits), "the index is larger than the tensor")


def slice_access(table: TensorSpec, dim: int, index: TensorSpec, wraps: bool = False) -> IndexedAccess:
    """As in `index_select`: whole slices of `table` along `dim`. The dims of `index` take the place of `dim`."""
    after = table.ndim - dim - 1
    index_view = index.as_strided(index.shape + (1,) * after, index.strides + (0,) * after)
    dims = [*range(dim), *[None] * index.ndim, *range(dim + 1, table.ndim)]
    return IndexedAccess(
        table.shape[:dim] + index.shape + table.shape[dim + 1 :], dims, [Lookup(index_view, dim)], wraps
    )


def element_access(dim: int, index: TensorSpec) -> IndexedAccess:
    """As in `gather`: one element of the table for each element of `index`."""
    return IndexedAccess(
        index.shape, [None if each == dim else each for each in range(index.ndim)], [Lookup(index, dim)]
    )


class Index(NamedTuple):
    data: TensorSpec
    strides: Sequence[int]  # over the rows' shape
    lowest: int  # the smallest valid index: 0, or -size if negative ones wrap
    size: int
    step: int  # the table's stride along the indexed dim


class Rows(NamedTuple):
    """Strides are in multiples of `Columns.table_unit` and `Columns.plain_unit`."""

    total: int
    divisors: Sequence[Divisor]  # of their shape
    table_strides: Sequence[int]
    plain_strides: Sequence[int]
    indices: Sequence[Index]


class Columns(NamedTuple):
    """Only these fields select a variant: whether rows are contiguous and aligned follows from them alone."""

    total: int
    table_step: int
    plain_step: int
    table_unit: int  # what every row's offset is a multiple of
    plain_unit: int


class ColumnDims(NamedTuple):
    """The dims that the columns span, the innermost last. The size of the outermost is left zero."""

    sizes: Sequence[Any]
    table_strides: Sequence[int]
    plain_strides: Sequence[int]


class Lowered(NamedTuple):
    rows: Rows
    columns: Columns
    column_dims: ColumnDims
    offset_type: torch.dtype

    @property
    def is_transposed(self) -> bool:
        """Whether the plain tensor's memory runs down the rows."""
        return self.columns.plain_step > 2 and self.rows.plain_strides[-1] * self.columns.plain_unit == 1

    @property
    def width(self) -> int:
        """Columns per tile: the widest choice that wastes little of the last tile."""
        total = self.columns.total
        fitting = (each for each in _WIDTHS if cdiv(total, each) * each <= total * (1.15 if each > 64 else 1.5))
        return next(fitting, 4 if total > 2 else 2 if total > 1 else 1)

    def tiles(self, rows: int, elements: int) -> tuple[int, dict[str, Any]]:
        """The grid and the constants of a kernel that calls `tile`, for about `elements` per program."""
        width = min(self.width, elements)
        if self.is_transposed:  # as tall as the rows allow
            width = min(width, max(elements // next_power_of_2(rows), 64))
        height = elements // width
        return cdiv(rows, height) * cdiv(self.columns.total, width), dict(
            ROWS=height, COLS=width, INDEX=self.offset_type
        )


def lower(access: IndexedAccess, table: TensorSpec, plain: TensorSpec | None, columns: str, order: str) -> Lowered:
    """Split a non-empty access into rows and columns.

    Args:
        plain: None if the source is a scalar.
        columns: which dims become the columns, of those of the table along which no index varies: "none", the
            "innermost" dim if it is such a one, or "all". With several, a kernel has to use `column_dims`.
        order: rows are numbered by the dims of the "access", or along the memory of the "table" or the "plain" tensor.
    """
    shape = access.shape
    valid(table.numel, "an index into an empty dim")
    indices = [each.positions.expand(shape) for each in access.lookups]
    plain_strides = plain.expand(shape).strides if plain else (0,) * len(shape)
    table_strides = [0 if dim is None else table.strides[dim] for dim in access.dims]
    steps = [table.strides[each.dim] for each in access.lookups]
    dims = list(range(len(shape)))
    if order == "table":
        dims.sort(key=lambda d: min(steps) if access.dims[d] is None else table_strides[d], reverse=True)
    walks = [[each[d] for d in dims] for each in (plain_strides, table_strides, *[each.strides for each in indices])]
    sizes, strides = coalesce([shape[d] for d in dims], walks, order == "plain")
    candidates = range(len(sizes))[::-1][: {"none": 0, "innermost": 1, "all": None}[columns]]
    free = [d for d in candidates if sizes[d] > 1 and not any(each[d] for each in strides[2:])]
    across = [d for d in free if strides[1][d]]
    layout, column_dims = Columns(1, 1, 1, 1, 1), ColumnDims((constant(0),), (1,), (1,))
    if across:
        spanned, walked = coalesce([sizes[d] for d in across], [[strides[i][d] for d in across] for i in (1, 0)])
        column_dims = ColumnDims((constant(0), *spanned[1:]), *walked)
        down = [d for d in range(len(sizes)) if d not in across]
        sizes = tuple([sizes[d] for d in down]) or (1,)
        strides = [tuple([each[d] for d in down]) or (0,) for each in strides]
        units = gcd(*strides[1], *steps) or 8, gcd(*strides[0]) or 8
        layout = Columns(math.prod(spanned), walked[0][-1], walked[1][-1], *units)
    lowered = []
    for lookup, index, index_strides, step in zip(access.lookups, indices, strides[2:], steps):
        size = table.shape[lookup.dim]
        lowered.append(Index(index, index_strides, -size if access.wraps else 0, size, step // layout.table_unit))
    table_rows = [stride // layout.table_unit for stride in strides[1]]
    plain_rows = [stride // layout.plain_unit for stride in strides[0]]
    rows = Rows(math.prod(sizes), divisors(sizes), table_rows, plain_rows, lowered)
    return Lowered(rows, layout, column_dims, index_type(table, *indices, *([plain] if plain else [])))


def pointer(x: TensorSpec, lowered: Lowered) -> TensorSpec | Opaque:
    """Alignment matters only for vectors. On one side alone, they would spread a warp's accesses to the other."""
    total, table_step, plain_step, *_ = lowered.columns
    return x if total > 1 and table_step <= 2 and plain_step <= 2 else Opaque(x)


@triton.jit
def tile(columns, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, ENDS_FIRST: tl.constexpr = False):
    """This program's rows, [ROWS], and columns, [1, COLS]. A load of shape [ROWS, 1] would repeat for each lane."""
    program = tl.program_id(0).to(INDEX)
    if ENDS_FIRST:
        program = tl.where(program % 2 == 0, program // 2, tl.num_programs(0) - 1 - program // 2)
    if COLS == 1:
        return program * ROWS + tl.arange(0, ROWS), tl.zeros((1, 1), INDEX)
    else:
        down, across = unravel(program, (1, (columns.total + COLS - 1) // COLS))
        return down * ROWS + tl.arange(0, ROWS), across * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def locate(rows, row):
    """Each row's offset in the table and in the plain tensor, and a mask of the rows whose indices are in bounds."""
    coordinates = unravel_by(row, rows.divisors)
    inside = row < rows.total
    offset = dot(coordinates, rows.table_strides)
    for i in tl.static_range(len(rows.indices)):
        each = rows.indices[i]
        index = tl.load(each.data + dot(coordinates, each.strides), row < rows.total, 0)
        inside = inside & (index >= each.lowest) & (index < each.size)
        index = index.to(row.dtype)
        offset = offset + tl.where(index < 0, index + each.size, index) * each.step
    return offset, dot(coordinates, rows.plain_strides), inside


@triton.jit
def check(rows, row, inside):
    tl.device_assert(inside | (row >= rows.total), "index out of bounds")
