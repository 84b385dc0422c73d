"""Tensors of any layout as rows: the last dim is a row, and the others are numbered through."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import coalesce
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant


class Rows(NamedTuple):
    """A kernel argument."""

    data: TensorSpec
    shape: Opaque  # of the leading dims, merged where the strides allow
    strides: tuple[int, ...]
    step: int  # between the elements of a row
    END: Constant = constant(0)  # Triton 3.6 forgets the constants in a nested tuple unless another one follows it


class Shape(NamedTuple):
    """A kernel argument: the size of a matrix. The number of rows selects no compiled variant."""

    rows: Opaque
    cols: int


def as_rows(tensor: TensorSpec | None) -> Rows | None:
    if tensor is None:
        return None
    shape, (strides,) = coalesce(tensor.shape[:-1], [tensor.strides[:-1]], reorder=False)
    return Rows(tensor, Opaque(shape), strides, tensor.strides[-1] if tensor.shape[-1] > 1 else 1)


def one_each(tensor: TensorSpec | None) -> Rows | None:
    """A tensor with one element for each row of another. Its alignment and strides select no compiled variant."""
    return None if tensor is None else Opaque(as_rows(tensor.unsqueeze(tensor.ndim)))  # type: ignore[return-value]


def writes(p: PlanBuilder, *tensors: TensorSpec) -> None:
    """Call this for the arguments that an op overwrites."""
    valid(not any(each.is_expanded() for each in tensors), "a tensor to write to has overlapping elements")
    p.bump_versions(tensors)


@triton.jit
def row_start(rows, row):
    return rows.data + offsets(row.to(tl.int64), rows.shape, rows.strides)


@triton.jit
def tile(rows, row, col):
    """The pointers of a [len(row), len(col)] tile."""
    return row_start(rows, row)[:, None] + (col.to(tl.int64) * rows.step)[None, :]
