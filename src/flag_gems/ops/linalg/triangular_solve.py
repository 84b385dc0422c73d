"""Solves A X = B for a triangular A, by blocked forward or back substitution.

    X[i] = inverse(A[i, i]) (B[i] - sum over the earlier blocks j of A[i, j] X[j])

A program takes some columns of some matrices, and goes through their blocks of ROWS rows in order. It reads the
earlier blocks back from X, and solves a diagonal block row by row, so nothing is inverted. The work on one column is
not shared among programs, which suits batches of small matrices.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.arguments import Integer, Integers, Pointer
from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import broadcast_shape, cdiv, coalesce, index_type, strides_in_order
from flag_gems.engines.maths import divide
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

_DTYPES = (torch.float32, torch.float64)
_MOST_ROWS = 256  # beyond it, a BLAS library spreads one column's work over the device


class Matrices(NamedTuple):
    data: Pointer
    batch_strides: Integers
    row_stride: Integer
    column_stride: Integer


@triton.jit
def _subtract_product(acc, left, right):
    if acc.dtype == tl.float32 and left.shape[2] >= 16 and right.shape[2] >= 16:
        return tl.dot(-left, right, acc, input_precision="ieee")
    else:
        return acc - tl.sum(left[:, :, :, None] * right[:, None, :, :], 2)


@triton.jit
def gems_triangular_solve(
    x, a, b, batch_shape, count, n, k, has_diagonal,
    UPPER: tl.constexpr, INDEX: tl.constexpr, MATRICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`a` is [n, n], and `b` and `x` are [n, k]. Tiles are [matrix, row, column]."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(k, COLUMNS)
    matrix = tl.minimum(program // tiles * MATRICES + tl.arange(0, MATRICES), count - 1)[:, None, None]
    column = program % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    wanted = (program // tiles * MATRICES + tl.arange(0, MATRICES) < count)[:, None, None] & (column < k)
    xs = x.data + offsets(matrix, batch_shape, x.batch_strides) + column * x.column_stride
    bs = b.data + offsets(matrix, batch_shape, b.batch_strides) + column * b.column_stride
    coefficients = a.data + offsets(matrix, batch_shape, a.batch_strides)
    down, across = tl.arange(0, ROWS)[None, :, None].to(INDEX), tl.arange(0, ROWS)[None, None, :].to(INDEX)
    blocks = tl.cdiv(n, ROWS)
    for block in range(blocks):
        top = (blocks - 1 - block if UPPER else block) * ROWS
        row = top + down
        rows = coefficients + row * a.row_stride
        acc = tl.load(bs + row * b.row_stride, wanted & (row < n), 0.0)
        for earlier in range(block):
            first = (blocks - 1 - earlier if UPPER else earlier) * ROWS
            left = tl.load(rows + (first + across) * a.column_stride, (row < n) & (first + across < n), 0.0)
            solved = tl.load(xs + (first + down) * x.row_stride, wanted & (first + down < n), 0.0)
            acc = _subtract_product(acc, left, solved)
        height = tl.minimum(n - top, ROWS)
        for step in range(height):
            j = tl.cast(top + (height - 1 - step if UPPER else step), INDEX)
            is_later = row < j if UPPER else (row > j) & (row < n)
            factors = tl.load(rows + j * a.column_stride, is_later, 0.0)
            pivot = tl.load(coefficients + j * a.row_stride + j * a.column_stride, has_diagonal != 0, 1.0)
            value = divide(*tl.broadcast(tl.sum(tl.where(row == j, acc, 0.0), 1, keep_dims=True), pivot))
            acc = tl.where(is_later, acc - factors * value, tl.where(row == j, value, acc))
        tl.store(xs + row * x.row_stride, acc, wanted & (row < n))
        tl.debug_barrier()


def _tile(p: PlanBuilder, count: int, n: int, k: int, dtype: torch.dtype) -> dict[str, Any]:
    """A program's steps depend on one another, so wide tiles are only for more columns than fill the device."""
    rows = 4 if n <= 4 else 8 if n <= 8 else 16
    columns = 1 if k == 1 else 4
    widest = 4 if rows < 16 or k <= 8 else 8 if dtype is torch.float64 else 16 if k <= 16 else 32
    while columns < min(widest, k) and count * k > 8 * columns * p.hardware.sm_count:
        columns *= 2
    matrices = max(128 // (rows * columns), 1) if rows < 16 else 1
    return dict(MATRICES=matrices, ROWS=rows, COLUMNS=columns, num_warps=1, num_stages=1)


def _solve(p: PlanBuilder, x: TensorSpec, a: TensorSpec, b: TensorSpec, upper: bool, unitriangular: bool) -> None:
    """The three have one batch shape."""
    if not x.numel:
        return
    *batch, n, k = x.shape
    count = math.prod(batch)
    if n > _MOST_ROWS:
        p.prefer_stock("a large matrix")
    config = p.config("triangular_solve_tile", _tile(p, count, n, k, x.dtype), n=n, k=k, batch=count, dtype=x.dtype)
    batch_shape, walks = coalesce(batch, [each.strides[:-2] for each in (x, a, b)])
    matrices = {
        name: Matrices(each, Opaque(walk), *each.strides[-2:]) for name, each, walk in zip("xab", (x, a, b), walks)
    }
    p.launch(
        gems_triangular_solve,
        cdiv(count, config["MATRICES"]) * cdiv(k, config["COLUMNS"]),
        batch_shape=Opaque(batch_shape),
        count=Opaque(count),
        n=Opaque(n),
        k=Opaque(k),
        has_diagonal=Opaque(int(not unitriangular)),
        UPPER=upper,
        INDEX=index_type(x, a, b),
        **matrices,
        **config,
    )


def _broadcast(a: TensorSpec, b: TensorSpec, left: bool) -> tuple[TensorSpec, TensorSpec]:
    valid(a.ndim >= 2 and b.ndim >= 2 and a.dtype is b.dtype, "an operand is no matrix, or the dtypes differ")
    valid(a.shape[-1] == a.shape[-2] == b.shape[-2 if left else -1], "A is not square, or does not match B")
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    return a.expand((*batch, *a.shape[-2:])), b.expand((*batch, *b.shape[-2:]))


def _column_major(p: PlanBuilder, shape: Shape, dtype: torch.dtype) -> TensorSpec:
    last = len(shape) - 1
    return p.output(shape, dtype, strides_in_order(shape, (last - 1, last, *range(last - 2, -1, -1))), any_layout=True)


def _transposed(x: TensorSpec) -> TensorSpec:
    return x.transpose(x.ndim - 2, x.ndim - 1)


@op("linalg_solve_triangular", "linalg_solve_triangular.out", dtypes=_DTYPES, opinfos=["linalg.solve_triangular"])
def linalg_solve_triangular(
    p: PlanBuilder, a: TensorSpec, b: TensorSpec, upper: bool, left: bool, unitriangular: bool
) -> TensorSpec:
    a, b = _broadcast(a, b, left)
    x = _column_major(p, b.shape, b.dtype)
    if left:
        _solve(p, x, a, b, upper, unitriangular)
    else:
        _solve(p, _transposed(x), _transposed(a), _transposed(b), not upper, unitriangular)
    return x


@op("triangular_solve", "triangular_solve.X", dtypes=_DTYPES)
def triangular_solve(
    p: PlanBuilder, b: TensorSpec, a: TensorSpec, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[TensorSpec, TensorSpec]:
    a, b = _broadcast(a, b, left=True)
    x, copy_of_a = _column_major(p, b.shape, b.dtype), _column_major(p, a.shape, a.dtype)
    _solve(p, x, _transposed(a) if transpose else a, b, upper != transpose, unitriangular)
    with p.without_routing():
        elementwise.copy(p, copy_of_a, a)
    return x, copy_of_a
