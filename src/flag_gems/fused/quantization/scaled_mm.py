"""Matmul of fp8 or int8 matrices with block scales, as in DeepSeek-V3, dense or grouped by expert.

    out = sum over K blocks of (a_block @ b_block.T) * a_scale * b_scale + bias

One program computes a BLOCK_M x BLOCK_N tile, and accumulates in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv, index_type, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.quantization import reference
from flag_gems.fused.quantization.formats import QUANTISED
from flag_gems.fused.rows import writes
from flag_gems.ops.matmul.gemm import as_batch, length, strides_of
from flag_gems.ops.matmul.grouped import Groups, find_rows
from flag_gems.ops.matmul.tiled import locate_tile, precision_of
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import ANY_FP8, FLOATS, FP8, HALVES
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec


class Scaled(NamedTuple):
    """Matrices (E, rows, K), and their scales (E, rows / block[0], K / block[1]). A scale's dim may also be 1."""

    values: Spec
    scales: Spec | None = None
    block: tuple[int, ...] = (1, 0)  # a length of 0 spans the dim


class Matrices(NamedTuple):
    """A kernel argument: a matrix for each expert, or just one."""

    data: Spec
    expert_stride: int | Multiple
    row_stride: int | Multiple
    col_stride: int | Multiple


class Sizes(NamedTuple):
    experts: Opaque
    m: Opaque
    n: int | Opaque
    k: int | Multiple
    SPAN_M: Constant  # the block that one scale covers
    SPAN_N: Constant
    SPAN_K: Constant


@triton.jit
def gems_scaled_matmul(
    out, a, b, a_scales, b_scales, bias, ends, sizes,
    LANES: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each K step is scaled before it is accumulated, so BLOCK_K must divide SPAN_K."""
    SPAN_M: tl.constexpr = sizes.SPAN_M
    SPAN_N: tl.constexpr = sizes.SPAN_N
    SPAN_K: tl.constexpr = sizes.SPAN_K
    M, N, K = sizes.m, sizes.n, sizes.k
    tiles_across = tl.cdiv(N, BLOCK_N)
    if ends is None:
        down, across = locate_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tiles_across, 16)
        expert, first, last = 0, down * BLOCK_M, M
    else:
        expert, first, last, across = find_rows(
            tl.program_id(0), ends, 1, tl.arange(0, LANES), sizes.experts, M, tiles_across, BLOCK_M
        )
    expert = tl.cast(expert, tl.int64)
    row, col = first.to(INDEX) + tl.arange(0, BLOCK_M), across.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K).to(INDEX)
    row_inside, col_inside = (row < last)[:, None], (col < N)[None, :]
    a_tile = a.data + row[:, None] * a.row_stride + depth[None, :] * a.col_stride
    b_tile = b.data + expert * b.expert_stride + col[None, :] * b.row_stride + depth[:, None] * b.col_stride
    if b_scales is not None:  # a tile within one block has one scale, which saves a multiplication for each element
        scaled_col = across * BLOCK_N if SPAN_N % BLOCK_N == 0 else tl.minimum(col, N - 1)[None, :]
        b_scale = b_scales.data + expert * b_scales.expert_stride + scaled_col // SPAN_N * b_scales.row_stride
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, tl.where(last > 0, K, 0), BLOCK_K):
        left = tl.load(a_tile, row_inside & (depth < K - start)[None, :], 0.0)
        right = tl.load(b_tile, col_inside & (depth < K - start)[:, None], 0.0)
        scale = 1.0
        if a_scales is not None:
            at = row // SPAN_M * a_scales.row_stride + start // SPAN_K * a_scales.col_stride
            scale = tl.load(a_scales.data + at, row < last, 0.0).to(tl.float32)[:, None]
        if b_scales is not None:
            scale = scale * tl.load(b_scale + start // SPAN_K * b_scales.col_stride).to(tl.float32)
        if left.dtype.primitive_bitwidth > 8:
            product = tl.dot(left, right.to(left.dtype), input_precision=PRECISION)
        else:
            product = tl.dot(left, right).to(tl.float32)
        sums += product * scale
        a_tile += BLOCK_K * a.col_stride
        b_tile += BLOCK_K * b.col_stride
    if bias is not None:
        bias_row = bias.data + expert * bias.row_stride
        sums += tl.load(bias_row + col[None, :] * bias.col_stride, col_inside).to(tl.float32)
    tl.store(out.data + row[:, None] * out.row_stride + col[None, :] * out.col_stride, sums, row_inside & col_inside)


def _hinted(value: int) -> int | Multiple:
    """Wide loads of one-byte elements need multiples of 16, and integers are specialised on 8 only."""
    return value if value % 16 else Multiple(value, 16)


def _matrices(x: Spec) -> Matrices:
    return Matrices(x, *map(_hinted, strides_of(as_batch(x))))


def _scales(operand: Scaled) -> Opaque | None:
    if operand.scales is None:
        return None
    count, *sizes = operand.values.shape
    blocks = [cdiv(size, span) if span else 1 for size, span in zip(sizes, operand.block)]
    fits = all(have in (1, want) for have, want in zip(operand.scales.shape, (count, *blocks)))
    valid(operand.scales.ndim == 3 and fits and operand.scales.dtype in FLOATS, "the scales do not fit their matrix")
    return Opaque(Matrices(operand.scales, *strides_of(operand.scales)))


def multiply_scaled(
    p: PlanBuilder, out: Spec, a: Scaled, b: Scaled, bias: Spec | None, ends: Spec | None = None
) -> None:
    """`out = a @ b.T + bias`, with the (E, N) bias and the matrix of the expert that the row belongs to."""
    (_, m, k), (experts, n, _) = a.values.shape, b.values.shape
    valid(b.values.shape[2] == k and out.shape == (m, n), "the shapes cannot be multiplied")
    valid(bias is None or bias.shape == (experts, n), "the bias does not fit the result")
    dtype, (span_n, span_k) = a.values.dtype, b.block
    is_weight_only = dtype in (*HALVES, torch.float32) and b.values.dtype in (dtype, *QUANTISED)
    is_8_bit = {dtype, b.values.dtype} <= set(ANY_FP8) or dtype is b.values.dtype is torch.int8
    valid(is_weight_only or is_8_bit, "the matrices' dtypes do not go together")
    valid(span_n > 0 and span_k >= 0, "a block's sizes must be positive")
    a_scales, b_scales = _scales(a), _scales(b)
    supported(span_k % 32 == 0, "a block's length along K is not a multiple of 32")
    rows = cdiv(m, experts)
    height = 16 if rows <= 16 else 64
    default = dict(BLOCK_M=height, BLOCK_N=128 if rows > 16 else 32, num_warps=4, num_stages=4 if rows <= 16 else 3)
    name = "scaled_matmul"
    if is_8_bit and m <= 64 < n and not (ends or bias):
        # The tensor cores take 64 rows of the left operand, and as few as 16 of the right.
        a, b, out, (m, n), span_n, name = b, a, out.transpose(0, 1), (n, m), a.block[0], "scaled_matmul_skinny"
        a_scales, b_scales = b_scales, a_scales
        default = dict(BLOCK_M=64, BLOCK_N=max(16, next_power_of_2(n)), num_warps=4, num_stages=4)
    config = p.config(name, default, dtype=dtype, experts=experts, m=cdiv(m, experts), n=n, k=k)
    step = math.gcd(span_k, 128 // dtype.itemsize)
    groups = Groups(as_batch(out), a.values, b.values, ends, False) if ends else None
    tile = config["BLOCK_M"], config["BLOCK_N"]
    spans = map(constant, (a.block[0], span_n, span_k or 2**30))
    columns = length(n, strides_of(out)[1], strides_of(b.values)[1])
    p.launch(
        gems_scaled_matmul, groups.most_tiles(*tile) if groups else cdiv(m, tile[0]) * cdiv(n, tile[1]),
        out=_matrices(out), a=_matrices(a.values), b=_matrices(b.values), a_scales=a_scales, b_scales=b_scales,
        bias=bias and Opaque(Matrices(bias, 0, *strides_of(bias))), ends=Opaque(ends),
        sizes=Sizes(Opaque(experts), Opaque(m), columns, _hinted(k), *spans),
        LANES=groups.lanes if groups else 0, PRECISION=precision_of(p, dtype) if dtype is torch.float32 else None,
        INDEX=index_type(out, a.values, b.values.select(0, 0)), BLOCK_K=step, **config,
    )  # fmt: skip


@op(
    "flag_gems::scaled_matmul(Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias, int[] block,"
    " Tensor(a!) result) -> ()",
    reference=reference.scaled_matmul,
    name="w8a8_block_fp8_matmul",
    dtypes=(*FP8, torch.int8),
    checks_own_dtypes=True,
    opinfos=[],
)
def plan_dense(
    p: PlanBuilder, a: Spec, b: Spec, a_scales: Spec, b_scales: Spec, bias: Spec | None, block: tuple[int, ...],
    result: Spec, *, multiply: Callable[..., None] = multiply_scaled,
) -> None:  # fmt: skip
    valid(
        a.ndim == b.ndim == a_scales.ndim == b_scales.ndim == len(block) == 2,
        "the operands and their scales must be 2-d",
    )
    valid(a.dtype in QUANTISED, "the left matrix must be fp8 or int8")
    valid(result.dtype in FLOATS, "the result must be floating point")
    writes(p, result)
    left, right = Scaled(as_batch(a), as_batch(a_scales), (1, block[1])), Scaled(as_batch(b), as_batch(b_scales), block)
    multiply(p, result, left, right, bias and bias.unsqueeze(0))


_scaled_matmul = forward_only("scaled_matmul")


def w8a8_block_fp8_matmul(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: Sequence[int], output_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """A (..., K) times B (N, K) transposed. With `block_size` [bn, bk], As is (..., K / bk) and Bs (N / bn, K / bk)."""
    rows = math.prod(A.shape[:-1])
    out = A.new_empty((rows, B.shape[0]), dtype=output_dtype)
    _scaled_matmul(A.reshape(rows, A.shape[-1]), B, As.reshape(rows, As.shape[-1]), Bs, None, block_size, out)
    return out if A.ndim == 2 else out.view(*A.shape[:-1], B.shape[0])


def fp8_matmul(a: Tensor, a_s: Tensor, b: Tensor, b_s: Tensor, scale_dtype: Any = torch.float32) -> Tensor:
    """`w8a8_block_fp8_matmul` with blocks of 128 and a bfloat16 result. The scales are read in the dtype they have."""
    a_s, b_s = (each if each.dtype in FLOATS else each.float() for each in (a_s, b_s))
    return w8a8_block_fp8_matmul(a, b, a_s, b_s, (128, 128))


def cutlass_scaled_mm(
    c: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Write `(a * a_scale) @ (b * b_scale) + bias` into `c`, in fp8 or int8. a is (M, K), and b (K, N).

    There is one scale, one for each row of a or column of b, or (M, K / 128) and (K / 128, N / 128) of them.
    """
    a_scale = a_scale if a_scale.ndim == 2 else a_scale.reshape(-1, 1)
    b_scale = b_scale.t() if b_scale.ndim == 2 and b_scale.shape != (b.shape[1], 1) else b_scale.reshape(-1, 1)
    by_column = b_scale.shape[0] == b.shape[1]
    block = (1 if by_column else 128, 0 if a_scale.shape[1] == b_scale.shape[1] == 1 else 128)
    _scaled_matmul(a, b.t(), a_scale, b_scale, None if bias is None else bias.flatten(), block, c)
    return c
