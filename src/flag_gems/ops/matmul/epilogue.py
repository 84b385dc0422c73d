"""The GEMM epilogue: out = activation(alpha * row_scales * column_scales * acc + beta * addend).

Every matmul and convolution kernel applies it to a tile's accumulator, in registers, before the store.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.maths import libdevice
from flag_gems.ops.matmul.gemm import Gemm, strides_of
from flag_gems.runtime.planning.operands import Number, Opaque, Shape, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

RELU, GELU, GELU_TANH = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
ABSENT, NUMBER, SINGLE, BY_ROW, BY_COLUMN, MATRIX = map(tl.constexpr, range(6))


class Term(NamedTuple):
    """A scale, a factor or the addend, as a kernel argument."""

    data: TensorSpec | Number | Opaque | Constant
    strides: Shape | Opaque | Constant
    # Along which dims it varies. It comes last: Triton 3.6 loses an inner tuple's constants in a call unless a
    # constant follows that tuple.
    kind: Constant


class Epilogue(NamedTuple):
    row_scales: Term
    column_scales: Term
    alpha: Term
    addend: Term
    beta: Term
    activation: Constant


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


def epilogue_of(gemm: Gemm, general: bool = False) -> Epilogue | None:
    """None if the accumulator is stored as it is. With `general`, tensors of all layouts share one variant."""
    terms = (gemm.row_scales, gemm.column_scales, gemm.alpha, gemm.addend, gemm.beta)
    if terms == (None,) * 5 and not gemm.activation:
        return None
    return Epilogue(
        row_scales=_term(gemm.row_scales, general),
        column_scales=_term(gemm.column_scales, general),
        alpha=_term(gemm.alpha, general),
        addend=_term(gemm.addend, general),
        beta=_term(gemm.beta, general),
        activation=constant(gemm.activation),
    )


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
def _apply(acc, epilogue, batch, rows, columns, M, N):
    if epilogue.row_scales.kind != ABSENT:
        acc *= _read(epilogue.row_scales, batch, rows, columns, M, N, acc.dtype)
    if epilogue.column_scales.kind != ABSENT:
        acc *= _read(epilogue.column_scales, batch, rows, columns, M, N, acc.dtype)
    if epilogue.alpha.kind != ABSENT:
        acc *= epilogue.alpha.data.to(acc.dtype)
    if epilogue.addend.kind != ABSENT:
        addend = _read(epilogue.addend, batch, rows, columns, M, N, acc.dtype)
        if epilogue.beta.kind != ABSENT:
            addend *= epilogue.beta.data.to(acc.dtype)
        acc += addend
    if epilogue.activation == RELU:
        acc = tl.where(acc <= 0, 0.0, acc)  # keeps NaN. `tl.zeros_like` would not compile inside a Gluon kernel
    elif epilogue.activation == GELU:
        acc = 0.5 * acc * (1 + libdevice.erf(acc * 0.7071067811865476))
    elif epilogue.activation == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        acc = acc / (1 + tl.exp(-1.5957691216057308 * (acc + 0.044715 * acc * acc * acc)))
    return acc


@triton.jit
def finish(acc, epilogue, batch, rows, columns, M, N):
    """Applies the epilogue. `rows` and `columns` are 1-d, so that a bias is loaded once and not for every row."""
    if epilogue is not None:
        acc = _apply(acc, epilogue, batch, rows, columns, M, N)
    return acc


@triton.jit
def store(out, strides, result, plane, rows, columns, M, N):
    """Into matrix number `plane` of `out`."""
    rows, columns = rows[:, None], columns[None, :]
    out += tl.cast(plane, tl.int64) * strides[0]
    out += rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]
    tl.store(out, result.to(out.dtype.element_ty), (rows < M) & (columns < N))


@triton.jit
def finish_and_store(out, strides, acc, epilogue, batch, plane, rows, columns, M, N):
    store(out, strides, finish(acc, epilogue, batch, rows, columns, M, N), plane, rows, columns, M, N)
