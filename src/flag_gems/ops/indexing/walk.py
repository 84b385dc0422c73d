"""One description of every indexed access: a walk that pairs a plain tensor's elements with those of a table.

    table[coordinates . strides + sum(index[coordinates] * stride for each lookup)]  <->  plain[coordinates]

Kernels see it as rows and columns. No index varies along the columns, so each is read and checked once for a row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.indexing import dot, unravel
from flag_gems.engines.layout import cdiv, coalesce, index_type
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dtypes import INDICES
from flag_gems.runtime.operands import Opaque, Shape, TensorSpec

_WIDTHS = (2048, 1024, 256, 64, 16, 4)


class Lookup(NamedTuple):
    positions: TensorSpec  # broadcasts to the walk's shape
    dim: int  # of the table


class Walk(NamedTuple):
    shape: Shape
    dims: Sequence[int | None]  # the table's dim that each of the walk's runs along; None where only indices do
    lookups: Sequence[Lookup]
    wraps: bool = False  # a negative index counts from the end


def at_least_1d(x: TensorSpec) -> TensorSpec:
    return x if x.shape else x.unsqueeze(0)


def valid_vector(index: TensorSpec, dtypes: Sequence[torch.dtype] = INDICES) -> TensorSpec:
    valid(index.ndim <= 1 and index.dtype in dtypes, "the index is no vector of an index type")
    return at_least_1d(index)


def valid_elements(table: TensorSpec, dim: int | None, index: TensorSpec) -> None:
    """`index` has to fit into `table` along every dim but `dim`."""
    if index.numel:
        valid(index.dtype in INDICES and index.ndim == table.ndim, "the index has the wrong dtype or number of dims")
        fits = [each == dim or index.shape[each] <= table.shape[each] for each in range(table.ndim)]
        valid(all(fits), "the index is larger than the tensor")


def slices_walk(table: TensorSpec, dim: int, index: TensorSpec, wraps: bool = False) -> Walk:
    """Whole slices of `table` along `dim`, which the dims of `index` replace: `index_select`'s access."""
    after = table.ndim - dim - 1
    index_view = index.as_strided(index.shape + (1,) * after, index.strides + (0,) * after)
    dims = [*range(dim), *[None] * index.ndim, *range(dim + 1, table.ndim)]
    return Walk(table.shape[:dim] + index.shape + table.shape[dim + 1 :], dims, [Lookup(index_view, dim)], wraps)


def elements_walk(dim: int, index: TensorSpec) -> Walk:
    """One element for each of `index`: `gather`'s access."""
    return Walk(index.shape, [None if each == dim else each for each in range(index.ndim)], [Lookup(index, dim)])


class Index(NamedTuple):
    data: Any
    strides: Any
    lowest: Any
    size: Any
    step: Any


class Rows(NamedTuple):
    """Table and plain offsets count the units of `Columns`."""

    total: Any
    shape: Any
    table_strides: Any
    plain_strides: Any
    indices: Any


class Columns(NamedTuple):
    """Only these fields select a variant: whether rows are contiguous and aligned follows from them alone."""

    total: Any
    table_step: Any
    plain_step: Any
    table_unit: Any  # what every row's offset is a multiple of
    plain_unit: Any


class Lowered(NamedTuple):
    rows: Rows
    columns: Columns
    offset_type: torch.dtype

    @property
    def width(self) -> int:
        """Columns to a tile: the most that leaves little of the last tile empty."""
        total = self.columns.total
        fitting = (each for each in _WIDTHS if cdiv(total, each) * each <= total * (1.15 if each > 64 else 1.5))
        return next(fitting, 4 if total > 1 else 1)

    def tiles(self, rows: int, elements: int) -> tuple[int, dict[str, Any]]:
        """The grid and the constants of a kernel that calls `tile`, for about `elements` to a program."""
        width = min(self.width, elements)
        height = elements // width
        return cdiv(rows, height) * cdiv(self.columns.total, width), dict(
            ROWS=height, COLS=width, INDEX=self.offset_type
        )


def lower(walk: Walk, table: TensorSpec, plain: TensorSpec | None, columns: str, ordered: bool = False) -> Lowered:
    """For a walk that is not empty.

    Args:
        plain: None if there is one number in its place.
        columns: which dim they may be: "none", the "innermost", or "any". The table has to run along it.
        ordered: rows are numbered in the order of the walk's dims, not that of the plain tensor's memory.
    """
    shape = walk.shape
    valid(table.numel, "an index into an empty dim")
    indices = [each.positions.expand(shape) for each in walk.lookups]
    plain_strides = plain.expand(shape).strides if plain else (0,) * len(shape)
    table_strides = [0 if dim is None else table.strides[dim] for dim in walk.dims]
    reorder = not ordered and all(stride or size == 1 for size, stride in zip(shape, plain_strides))
    sizes, strides = coalesce(shape, [plain_strides, table_strides, *[each.strides for each in indices]], reorder)
    candidates = range(len(sizes))[::-1][: {"none": 0, "innermost": 1, "any": None}[columns]]
    free = [d for d in candidates if sizes[d] > 1 and not any(each[d] for each in strides[2:])]
    across = next((d for d in free if strides[1][d]), None)
    steps = [table.strides[each.dim] for each in walk.lookups]
    layout = Columns(1, 1, 1, 1, 1)
    if across is not None:
        total, plain_step, table_step = sizes[across], strides[0][across], strides[1][across]
        sizes = sizes[:across] + sizes[across + 1 :] or (1,)
        strides = [each[:across] + each[across + 1 :] or (0,) for each in strides]
        layout = Columns(total, table_step, plain_step, math.gcd(*strides[1], *steps) or 8, math.gcd(*strides[0]) or 8)
    lowered = []
    for lookup, index, walked, step in zip(walk.lookups, indices, strides[2:], steps):
        size = table.shape[lookup.dim]
        lowered.append(Index(index, walked, -size if walk.wraps else 0, size, step // layout.table_unit))
    table_rows = [stride // layout.table_unit for stride in strides[1]]
    plain_rows = [stride // layout.plain_unit for stride in strides[0]]
    rows = Rows(math.prod(sizes), sizes, table_rows, plain_rows, lowered)
    return Lowered(rows, layout, index_type(table, *indices, *([plain] if plain else [])))


def pointer(x: TensorSpec, lowered: Lowered) -> Any:
    """Alignment matters only where there are columns to load as vectors."""
    return x if lowered.columns.total > 1 else Opaque(x)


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
    """Where rows begin in the table and in the plain tensor, and whether they exist and their indices are in range."""
    coordinates = unravel(row, rows.shape)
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
