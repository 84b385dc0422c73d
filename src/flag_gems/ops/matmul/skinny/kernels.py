"""out = epilogue(x @ cat(weights).T) for at most 64 rows of x, from up to three weights that stay where they are.

    epilogue(y) = y * scales + biases, then either activation(y_0) * y_1 of two weights, or y + residual

One program reads BLOCK_N rows of the weights. One row of x is multiplied without tensor cores, and an RMSNorm folds in:
norm(x) @ W.T = rstd * ((x * gain) @ W.T). For several rows, the weights are the dot's left operand. With split-K, a
second launch adds the float32 partial sums. Prefetching the weights to L2 during the previous kernel gained nothing
on an H100 for the first wave of programs, and cost up to 9% for all of them.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.ops.matmul.skinny.formats import int4_tile, row_offset
from flag_gems.runtime.planning.operands import Multiple, Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant


class Dims(NamedTuple):
    M: Opaque
    N: Opaque  # of all the weights together
    K: int | Multiple
    span: int | Multiple  # of K, in each split
    x_stride: int
    weight_stride: int | Multiple
    residual_stride: Opaque


class Tiling(NamedTuple):
    BLOCK_M: Constant  # 1 without tensor cores
    BLOCK_N: Constant
    BLOCK_K: Constant
    WORDS: Constant  # of the int4 format, else 0
    GROUP: Constant
    PRECISION: Constant


class Gate(NamedTuple):
    ACTIVATE: Constant  # ACTIVATE(x, CODE)[0] is the activation
    CODE: Constant


class Norm(NamedTuple):
    """x * rsqrt(mean(x ** 2) + eps) * (weight + offset)"""

    weight: TensorSpec
    eps: Number
    offset: Number


@triton.jit
def locate(column, counts, gate):
    """The weight that each column of the product comes from, and its row there. A gate and its `up` alternate."""
    if gate is not None:
        part, row = column % 2, column // 2
    else:
        part, row = column * 0, column
        for i in tl.static_range(len(counts) - 1):
            is_later = (part == i) & (row >= counts[i])
            part, row = tl.where(is_later, i + 1, part), tl.where(is_later, row - counts[i], row)
    return part, row


@triton.jit
def choose(options, part):
    chosen = options[0] + part * 0
    for i in tl.static_range(1, len(options)):
        chosen = tl.where(part == i, options[i], chosen)
    return chosen


@triton.jit
def _even_and_odd(x):
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def finish(out, partials, sums, token, column, scales, biases, counts, residual, dims, gate):
    """Stores `sums` as partial sums, or else applies the epilogue, which rounds where separate ops would."""
    if partials is not None:
        at = (tl.program_id(1) * dims.M + token) * (tl.num_programs(0) * sums.shape[1]) + column
        tl.store(partials + at, sums, token < dims.M)
    else:
        part, row = locate(tl.minimum(column, dims.N - 1), counts, gate)
        if scales is not None:
            sums *= tl.load(choose(scales, part) + row).to(tl.float32)
        if biases is not None:
            sums += tl.load(choose(biases, part) + row).to(tl.float32)
        sums, width = sums.to(out.dtype.element_ty).to(tl.float32), dims.N
        if gate is not None:
            ACTIVATE: tl.constexpr = gate.ACTIVATE
            first, up = _even_and_odd(sums)
            token, column = tl.broadcast(token, column)
            token, column = _even_and_odd(token)[0], _even_and_odd(column)[0] // 2
            sums, width = ACTIVATE(first, gate.CODE)[0] * up, width // 2
        inside = (token < dims.M) & (column < width)
        if residual is not None:
            sums += tl.load(residual + token * dims.residual_stride + column, inside).to(tl.float32)
        tl.store(out + token * width + column, sums.to(out.dtype.element_ty), inside)


@triton.jit
def _tile(rows, start, last, BLOCK_K: tl.constexpr):
    k = start + tl.arange(0, BLOCK_K)[None, :]
    return tl.load(rows[:, None] + k, k < last, 0, eviction_policy="evict_first")


@triton.jit
def matvec(x, rows, norm, first, last, BLOCK_K: tl.constexpr):
    """The dot product of `x` with each of the dense `rows`, over K from `first` to `last`."""
    N: tl.constexpr = rows.shape[0]
    RUN: tl.constexpr = 128 // rows.dtype.element_ty.primitive_bitwidth  # one thread's load, which it sums by itself
    sums, squares = tl.zeros((N, BLOCK_K // RUN), tl.float32), tl.zeros((1, BLOCK_K // RUN), tl.float32)
    for start in range(first, last, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        tile = _tile(rows, start, last, BLOCK_K)
        vector = tl.load(x + k, k < last, 0.0).to(tl.float32)
        if norm is not None:
            squares += tl.sum((vector * vector).reshape(1, BLOCK_K // RUN, RUN), 2)
            vector *= tl.load(norm.weight + k, k < last, 0.0).to(tl.float32) + tl.cast(norm.offset, tl.float32)
        sums += tl.sum((tile.to(x.dtype.element_ty).to(tl.float32) * vector).reshape(N, BLOCK_K // RUN, RUN), 2)
    total = tl.sum(sums, 1)
    if norm is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / last + tl.cast(norm.eps, tl.float32))
    return total


@triton.jit
def _matmul(x, rows, scales, scale_stride, first, last, dims, tiling):
    """[BLOCK_M, BLOCK_N]"""
    BLOCK_K: tl.constexpr = tiling.BLOCK_K
    WORDS: tl.constexpr = tiling.WORDS
    GROUP: tl.constexpr = tiling.GROUP
    PRECISION: tl.constexpr = tiling.PRECISION
    token, depth = tl.arange(0, tiling.BLOCK_M)[None, :], tl.arange(0, BLOCK_K)[:, None]
    sums = tl.zeros((rows.shape[0], token.shape[1]), tl.float32)
    for start in range(first, last, BLOCK_K):
        if WORDS:
            tile = int4_tile(rows, scales, scale_stride, start, dims.K, BLOCK_K, WORDS, GROUP)
        else:
            tile = _tile(rows, start, dims.K, BLOCK_K)
        right = tl.load(x + token * dims.x_stride + (start + depth), (token < dims.M) & (start + depth < dims.K), 0.0)
        sums = tl.dot(tile.to(right.dtype), right, sums, input_precision=PRECISION)
    return sums.trans()


@triton.jit
def gems_skinny_matmul(
    out, partials, x, weights, scales, biases, counts, norm, residual, dims, gate, tiling,
    BEGIN: tl.constexpr,
):  # fmt: skip
    M: tl.constexpr = tiling.BLOCK_M
    N: tl.constexpr = tiling.BLOCK_N
    BLOCK_K: tl.constexpr = tiling.BLOCK_K
    WORDS: tl.constexpr = tiling.WORDS
    column = tl.program_id(0) * N + tl.arange(0, N)
    part, row = locate(tl.minimum(column, dims.N - 1), counts, gate)
    rows = choose(weights, part) + row_offset(row, dims.weight_stride, WORDS)
    first = tl.program_id(1) * dims.span
    last = tl.minimum(first + dims.span, dims.K)
    BEGIN()
    if M == 1:
        sums = matvec(x, rows, norm, first, last, BLOCK_K)[None, :]
    elif WORDS:
        sums = _matmul(x, rows, choose(scales, part) + row, choose(counts, part), first, last, dims, tiling)
    else:
        sums = _matmul(x, rows, None, None, first, last, dims, tiling)
    token = tl.arange(0, M)[:, None]
    if WORDS:
        finish(out, partials, sums, token, column[None, :], None, biases, counts, residual, dims, gate)
    else:
        finish(out, partials, sums, token, column[None, :], scales, biases, counts, residual, dims, gate)


@triton.jit
def gems_skinny_combine(
    out, partials, pitch, scales, biases, counts, residual, dims, gate,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    token, column = tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + (split * dims.M + token) * pitch + column, (token < dims.M) & (column < pitch), 0.0)
    finish(out, None, sums, token, column, scales, biases, counts, residual, dims, gate)
