"""Products of quantised matrices that have a scale for each block, dense or grouped by expert."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.fused.binding import forward_only
from flag_gems.fused.rows import writes
from flag_gems.ops.products.gemm import as_batch, length, strides_of
from flag_gems.ops.products.grouped import Groups, find_rows, read_range
from flag_gems.ops.products.tiled import locate_tile, precision_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.dtypes import FLOATS, FP8, HALVES
from flag_gems.runtime.operands import Multiple, Opaque, TensorSpec

Spec = TensorSpec
QUANTISED = (*FP8, torch.int8)


class Scaled(NamedTuple):
    """Matrices (E, rows, K), and their scales (E, rows / block[0], K / block[1]). A scale's dim may also be 1."""

    values: Spec
    scales: Spec | None = None
    block: tuple[int, ...] = (1, 0)  # a length of 0 spans the dim


@triton.jit
def gems_scaled_matmul(
    out, a, b, a_scales, b_scales, bias, ends, out_strides, a_strides, b_strides, a_scale_strides, b_scale_strides,
    bias_strides, experts, M, N, K,
    SPAN_N: tl.constexpr, SPAN_K: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`a @ b.T`. Each step's product is scaled as it is added up, so a step lies within one scale's SPAN_K."""
    tiles_across = tl.cdiv(N, BLOCK_N)
    if ends is None:
        down, across = locate_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tiles_across, 16)
        expert, first, last = 0, down * BLOCK_M, M
    else:
        starts, stops = read_range(ends, 1, tl.arange(0, LANES), experts, M)
        tiles = tl.cdiv(stops - starts, BLOCK_M) * tiles_across
        before = tl.cumsum(tiles, 0) - tiles
        expert, first, last, across = find_rows(tl.program_id(0), starts, stops, tiles, before, tiles_across, BLOCK_M)
    expert = tl.cast(expert, tl.int64)
    row, col = first.to(INDEX) + tl.arange(0, BLOCK_M), across.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K).to(INDEX)
    row_inside, col_inside = (row < last)[:, None], (col < N)[None, :]
    a += row[:, None] * a_strides[0] + depth[None, :] * a_strides[1]
    b += expert * b_strides[0] + col[None, :] * b_strides[1] + depth[:, None] * b_strides[2]
    if b_scales is not None:  # a tile within one block has one scale, which saves a multiplication for each element
        scaled_col = across * BLOCK_N if SPAN_N % BLOCK_N == 0 else tl.minimum(col, N - 1)[None, :]
        b_scales += expert * b_scale_strides[0] + scaled_col // SPAN_N * b_scale_strides[1]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, tl.where(last > 0, K, 0), BLOCK_K):
        left = tl.load(a, row_inside & (depth < K - start)[None, :], 0.0)
        right = tl.load(b, col_inside & (depth < K - start)[:, None], 0.0)
        scale = 1.0
        if a_scales is not None:
            at = row * a_scale_strides[0] + start // SPAN_K * a_scale_strides[1]
            scale = tl.load(a_scales + at, row < last, 0.0).to(tl.float32)[:, None]
        if b_scales is not None:
            scale = scale * tl.load(b_scales + start // SPAN_K * b_scale_strides[2]).to(tl.float32)
        if left.dtype.primitive_bitwidth > 8:
            product = tl.dot(left, right.to(left.dtype), input_precision=PRECISION)
        else:
            product = tl.dot(left, right).to(tl.float32)
        sums += product * scale
        a += BLOCK_K * a_strides[1]
        b += BLOCK_K * b_strides[2]
    if bias is not None:
        sums += tl.load(bias + expert * bias_strides[0] + col[None, :] * bias_strides[1], col_inside).to(tl.float32)
    tl.store(out + row[:, None] * out_strides[0] + col[None, :] * out_strides[1], sums, row_inside & col_inside)


def _hinted(values: Sequence[int]) -> tuple[Any, ...]:
    """Wide loads of one-byte elements need multiples of 16, and integers are specialised on 8 only."""
    return tuple([each if each % 16 else Multiple(each, 16) for each in values])


def _scale_strides(operand: Scaled) -> tuple[int, ...]:
    if operand.scales is None:
        return 0, 0, 0
    count, *sizes = operand.values.shape
    blocks = [cdiv(size, span) if span else 1 for size, span in zip(sizes, operand.block)]
    fits = all(have in (1, want) for have, want in zip(operand.scales.shape, (count, *blocks)))
    valid(operand.scales.ndim == 3 and fits and operand.scales.dtype in FLOATS, "the scales do not fit their matrix")
    return strides_of(operand.scales)


def multiply_scaled(
    p: PlanBuilder, out: Spec, a: Scaled, b: Scaled, bias: Spec | None, ends: Spec | None = None
) -> None:
    """`out = a @ b.T + bias`, with the (E, N) bias and the matrix of the expert whose run holds the row."""
    (_, m, k), (experts, n, _) = a.values.shape, b.values.shape
    valid(b.values.shape[2] == k and out.shape == (m, n), "the shapes cannot be multiplied")
    valid(bias is None or bias.shape == (experts, n), "the bias does not fit the result")
    dtype, (span_n, span_k) = a.values.dtype, b.block
    is_weight_only = dtype in (*HALVES, torch.float32) and b.values.dtype in (dtype, *QUANTISED)
    is_8_bit = {dtype, b.values.dtype} <= set(FP8) or dtype is b.values.dtype is torch.int8
    valid(is_weight_only or is_8_bit, "the matrices' dtypes do not go together")
    valid(span_n > 0 and span_k >= 0, "a block's sizes must be positive")
    supported(span_k % 32 == 0, "a block's length along K is no multiple of 32")
    rows = cdiv(m, experts)
    height = 16 if rows <= 16 else 64
    default = dict(BLOCK_M=height, BLOCK_N=128 if rows > 16 else 32, num_warps=4, num_stages=4 if rows <= 16 else 3)
    config = p.config("scaled_matmul", default, dtype=dtype, experts=experts, m=rows, n=n, k=k)
    step = math.gcd(span_k, 128 // dtype.itemsize)
    groups = Groups(as_batch(out), a.values, b.values, ends, False) if ends else None
    tile = config["BLOCK_M"], config["BLOCK_N"]
    strides = strides_of(out), strides_of(a.values)[1:], strides_of(b.values)
    p.launch(
        gems_scaled_matmul,
        groups.most_tiles(*tile) if groups else cdiv(m, tile[0]) * cdiv(n, tile[1]),
        *(out, a.values, b.values, *map(Opaque, (a.scales, b.scales, bias, ends)), *map(_hinted, strides)),
        *map(Opaque, (_scale_strides(a)[1:], _scale_strides(b), strides_of(bias) if bias else 0, experts, m)),
        *(
            length(n, strides[0][1], strides[2][1]),
            *_hinted([k]),
            span_n,
            span_k or 2**30,
            groups.lanes if groups else 0,
        ),
        PRECISION=precision_of(p, dtype) if dtype is torch.float32 else None,
        INDEX=index_type(out, a.values, b.values.select(0, 0)),
        BLOCK_K=step,
        **config,
    )


@op(
    "flag_gems::scaled_matmul(Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias, int[] block,"
    " Tensor(a!) result) -> ()",
    name="w8a8_block_fp8_matmul",
    dtypes=QUANTISED,
    opinfos=[],
)
def plan_dense(
    p: PlanBuilder, a: Spec, b: Spec, a_scales: Spec, b_scales: Spec, bias: Spec | None, block: tuple[int, ...],
    result: Spec,
) -> None:  # fmt: skip
    valid(a.ndim == b.ndim == a_scales.ndim == b_scales.ndim == len(block) == 2, "an operand is no matrix")
    valid(result.dtype in FLOATS, "the result is no float")
    writes(p, result)
    left, right = Scaled(as_batch(a), as_batch(a_scales), (1, block[1])), Scaled(as_batch(b), as_batch(b_scales), block)
    multiply_scaled(p, result, left, right, bias and bias.unsqueeze(0))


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
