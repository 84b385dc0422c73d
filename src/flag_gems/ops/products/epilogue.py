"""What happens to a tile of sums before it is stored: scales, the addend and the activation."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.maths import libdevice
from flag_gems.ops.products.gemm import Product, strides_of
from flag_gems.runtime.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.variants import constant

RELU, GELU, GELU_TANH = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
ABSENT, NUMBER, SINGLE, BY_ROW, BY_COLUMN, MATRIX = map(tl.constexpr, range(6))


class Term(NamedTuple):
    """A factor or a summand as a kernel argument. `kind` says along which dims it varies."""

    data: Any
    strides: Any
    # Last, because Triton 3.6 loses an inner tuple's constants in a call unless a constant follows that tuple.
    kind: Any


class Epilogue(NamedTuple):
    row_scales: Term
    column_scales: Term
    alpha: Term
    addend: Term
    beta: Term
    activation: Any


_UNUSED = constant(0)
_NO_TERM = Term(_UNUSED, _UNUSED, constant(ABSENT.value))


def _term(x: TensorSpec | Number | None, general: bool) -> Term:
    if x is None:
        return _NO_TERM
    if isinstance(x, Number):
        return Term(x.as_float(), _UNUSED, constant(NUMBER.value))
    strides = strides_of(x)
    if general:
        return Term(Opaque(x), Opaque(strides), constant(MATRIX.value))
    kind = ((SINGLE, BY_COLUMN), (BY_ROW, MATRIX))[strides[1] != 0][strides[2] != 0]
    return Term(x, strides, constant(kind.value))


def epilogue_of(product: Product, general: bool = False) -> Epilogue | None:
    """With `general`, tensors of all layouts share a variant."""
    terms = (product.row_scales, product.column_scales, product.alpha, product.addend, product.beta)
    if terms == (None,) * 5 and not product.activation:
        return None
    return Epilogue._make([*(_term(each, general) for each in terms), constant(product.activation)])


@triton.jit
def _read(term, batch, rows, columns, M, N, dtype: tl.constexpr):
    if term.kind == NUMBER:
        value = term.data
    else:
        start = term.data + tl.cast(batch, tl.int64) * term.strides[0]
        if term.kind == SINGLE:
            value = tl.load(start)
        elif term.kind == BY_ROW:
            value = tl.load(start + rows.to(tl.int64) * term.strides[1], rows < M, 0.0)[:, None]
        elif term.kind == BY_COLUMN:
            value = tl.load(start + columns.to(tl.int64) * term.strides[2], columns < N, 0.0)[None, :]
        else:
            rows, columns = rows[:, None], columns[None, :]
            offsets = rows.to(tl.int64) * term.strides[1] + columns.to(tl.int64) * term.strides[2]
            value = tl.load(start + offsets, (rows < M) & (columns < N), 0.0)
    return value.to(dtype)


@triton.jit
def _apply(sums, epilogue, batch, rows, columns, M, N):
    if epilogue.row_scales.kind != ABSENT:
        sums *= _read(epilogue.row_scales, batch, rows, columns, M, N, sums.dtype)
    if epilogue.column_scales.kind != ABSENT:
        sums *= _read(epilogue.column_scales, batch, rows, columns, M, N, sums.dtype)
    if epilogue.alpha.kind != ABSENT:
        sums *= epilogue.alpha.data.to(sums.dtype)
    if epilogue.addend.kind != ABSENT:
        addend = _read(epilogue.addend, batch, rows, columns, M, N, sums.dtype)
        if epilogue.beta.kind != ABSENT:
            addend *= epilogue.beta.data.to(sums.dtype)
        sums += addend
    if epilogue.activation == RELU:
        sums = maths.maximum(sums, tl.zeros_like(sums))
    elif epilogue.activation == GELU:
        sums = 0.5 * sums * (1 + libdevice.erf(sums * 0.7071067811865476))
    elif epilogue.activation == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        sums = sums / (1 + tl.exp(-1.5957691216057308 * (sums + 0.044715 * sums * sums * sums)))
    return sums


@triton.jit
def finish(sums, epilogue, batch, rows, columns, M, N):
    """`rows` and `columns` are 1-d. Loads through 2-d indices would be repeated for each element of a vector."""
    if epilogue is not None:
        sums = _apply(sums, epilogue, batch, rows, columns, M, N)
    return sums


@triton.jit
def store(out, strides, result, plane, rows, columns, M, N):
    """Into matrix number `plane` of `out`."""
    rows, columns = rows[:, None], columns[None, :]
    out += tl.cast(plane, tl.int64) * strides[0]
    out += rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]
    tl.store(out, result.to(out.dtype.element_ty), (rows < M) & (columns < N))


@triton.jit
def finish_and_store(out, strides, sums, epilogue, batch, plane, rows, columns, M, N):
    store(out, strides, finish(sums, epilogue, batch, rows, columns, M, N), plane, rows, columns, M, N)
