"""The experts' grouped GEMM with unsigned 4-bit or 8-bit weights, as GPTQ and AWQ checkpoints are laid out in vLLM.

    out[rows of e] = x[rows of e] @ ((w[e] - zeros[e]) * scales[e]).T + bias[e]

w is uint8 (E, N, K), or (E, N, K / 2) with two weights to a byte, the low nibble first. Scales are (E, N, groups), and
so are the zero points, which in 4 bits are packed along N. Without them the zero is the middle of the range.

One program computes a BLOCK_N x BLOCK_M tile of the transposed result: as the left operand of `tl.dot`, the unpacked
weights stay in registers. They are small integers, exact in any dtype, and each K step is scaled in float32.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.gemm import as_batch, strides_of
from flag_gems.ops.matmul.grouped import Groups, find_rows, read_range
from flag_gems.ops.matmul.tiled import precision_of
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec


class _Stack(NamedTuple):
    """A kernel argument: a matrix for each expert."""

    data: Spec
    expert_stride: int | Multiple
    row_stride: int | Multiple
    col_stride: int | Multiple
    END: Constant = constant(0)  # as in `Rows`


class _Sizes(NamedTuple):
    experts: Opaque
    m: Opaque
    n: int
    k: int | Multiple
    group: Opaque


@triton.jit
def _at(stack, expert, row, col):
    return stack.data + expert * stack.expert_stride + row * stack.row_stride + col * stack.col_stride


@triton.jit
def _centred(levels, zero, dtype: tl.constexpr):
    """`levels - zero`. Below 2**23 an integer is the mantissa of a float, which saves a slow conversion."""
    return ((levels.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 8388608.0)).to(dtype)


@triton.jit
def gems_weight_only_experts(
    out, x, w, scales, zeros, bias, ends, sizes, BITS: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    PER_BYTE: tl.constexpr = 8 // BITS
    N, K = sizes.n, sizes.k
    across = tl.cdiv(N, BLOCK_N)
    starts, stops = read_range(ends, 1, tl.arange(0, LANES), sizes.experts, sizes.m)
    tiles = tl.cdiv(stops - starts, BLOCK_M) * across
    expert, first, last, part = find_rows(
        tl.program_id(0), starts, stops, tiles, tl.cumsum(tiles, 0) - tiles, across, BLOCK_M
    )
    expert = expert.to(tl.int64)
    row = (first.to(tl.int64) + tl.arange(0, BLOCK_M))[None, :]
    col = (part.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    depth, byte = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, tl.where(last > 0, K, 0), BLOCK_K):
        inputs = tl.load(x + row * K + start + depth, (row < last) & (start + depth < K), 0.0)
        at = start // PER_BYTE + byte
        levels = tl.load(_at(w, expert, col, at), (col < N) & (at < K // PER_BYTE), 0)
        if BITS == 4:
            levels = tl.reshape(tl.join(levels & 15, levels >> 4), (BLOCK_N, BLOCK_K))
        group, zero = start // sizes.group, 2.0 ** (BITS - 1)
        if zeros is not None:
            packed = tl.load(_at(zeros, expert, col // PER_BYTE, group), col < N, 0).to(tl.int32)
            zero = ((packed >> (col % PER_BYTE * BITS).to(tl.int32)) & (2**BITS - 1)).to(tl.float32)
        scale = tl.load(_at(scales, expert, col, group), col < N, 0.0).to(tl.float32)
        sums += tl.dot(_centred(levels, zero, inputs.dtype), inputs, input_precision=PRECISION) * scale
    if bias is not None:
        sums += tl.load(_at(bias, expert, col, 0), col < N, 0.0).to(tl.float32)
    tl.store(out + row * N + col, sums, (row < last) & (col < N))


def _hinted(value: int) -> int | Multiple:
    return next((Multiple(value, of) for of in (32, 16) if value % of == 0), value)


def _stack(x: Spec | None) -> _Stack | None:
    if x is None:
        return None
    by_expert, by_row, by_col = map(_hinted, strides_of(x))
    return _Stack(x, by_expert, by_row, by_col)


def weight_only_gemm(
    p: PlanBuilder, x: Spec, w: Spec, scales: Spec, zeros: Spec | None, bias: Spec | None, ends: Spec
) -> Spec:
    """`x` is contiguous. The weights' last dim says whether they have 4 bits or 8."""
    (m, k), (experts, n, stored) = x.shape, w.shape
    per_byte, count = 1 if stored == k else 2, scales.shape[-1]
    valid(scales.ndim == 3 and scales.shape[:2] == (experts, n), "the scales must be (E, N) or (E, N, groups)")
    valid(scales.dtype in FLOATS and count and k % count == 0, "the scales must be floats, for groups of equal size")
    fits = zeros is None or (zeros.shape == (experts, cdiv(n, per_byte), count) and zeros.dtype is torch.uint8)
    valid(fits, "the zero points must be uint8, one for each scale, and packed along N in 4 bits")
    valid(bias is None or bias.shape == (experts, n), "the bias does not fit the result")
    group = k // count
    supported(count == 1 or group % 16 == 0, "a group's size is not a multiple of 16")
    out, rows = p.empty((m, n), x.dtype), cdiv(m, experts)
    default = dict(BLOCK_M=16 if rows <= 16 else 64 if rows <= 64 else 128, BLOCK_N=64, num_warps=4, num_stages=3)
    config = p.config("weight_only_experts", default, dtype=x.dtype, bits=8 // per_byte, m=rows, n=n, k=k)
    groups = Groups(as_batch(out), as_batch(x), w, ends, False)
    p.launch(
        gems_weight_only_experts, groups.most_tiles(config["BLOCK_M"], config["BLOCK_N"]), out=out, x=x, w=_stack(w),
        scales=Opaque(_stack(scales)), zeros=Opaque(_stack(zeros)), bias=Opaque(_stack(bias and bias.unsqueeze(2))),
        ends=Opaque(ends), sizes=_Sizes(Opaque(experts), Opaque(m), n, _hinted(k), Opaque(max(group, 1))),
        BITS=8 // per_byte, LANES=groups.lanes,
        PRECISION=precision_of(p, x.dtype) if x.dtype is torch.float32 else None,
        BLOCK_K=math.gcd(group if count > 1 else 0, 256 // x.itemsize), **config,
    )  # fmt: skip
    return out
