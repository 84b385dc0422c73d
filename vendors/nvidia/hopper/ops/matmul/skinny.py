"""The skinny matmul on Hopper: the portable kernels with dependent launch, and a Gluon kernel for quantised weights.

An int4 word holds just what one thread needs of two `mma` operands (see ops/matmul/skinny/formats.py). For int8, the
order along K is free, so a thread takes 16 bytes in a row. The weights then go from global memory to registers to the
tensor cores, at two instructions each and with no shuffle. They become bfloat16 as in Marlin (Frantar et al., 2024).
One program takes BLOCK_N rows, and each of its warps a slice of K. Each step loads the operands of the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from flag_gems.engines.layout import next_power_of_2
from flag_gems.ops.matmul.gemm import IN_ORDER
from flag_gems.ops.matmul.skinny.formats import Weight, row_offset
from flag_gems.ops.matmul.skinny.kernels import choose, finish, locate
from flag_gems.ops.matmul.skinny.plan import Choice, choose_portable
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl, mma_v2
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start

_MOST_ROWS = 16  # of x. With more, the registers run out
# BLOCK_N, each warp's slice of K, and the warps, for small, medium and large N, by what x and the weights are.
_TILES = {
    "int4": ((16, 256, 8), (32, 128, 8), (32, 128, 2)),
    "int8": ((16, 256, 4),) * 3,
    "several": ((16, 128, 8), (16, 128, 4), (32, 128, 4)),
}

# $8 is a word, and $9 its scale and zero. 0x4300 | q is 128 + q, and 0xC308 is -136.
_PAIR = """
    shr.u32 pair, $8, {shift}; lop3.b32 pair, pair, 0x000F000F, 0x43004300, 0xEA;
    fma.rn.bf16x2 pair, pair, one, bias; fma.rn.bf16x2 pair, pair, scale, zero; mov.b32 {{${low}, ${high}}}, pair;"""
_DEQUANTISE = gl.constexpr(
    "{ .reg .b32 pair, scale, zero, one, bias; mov.b32 one, 0x3F803F80; mov.b32 bias, 0xC308C308;"
    " prmt.b32 scale, $9, 0, 0x1010; prmt.b32 zero, $9, 0, 0x3232;"
    + "".join(_PAIR.format(shift=4 * j, low=2 * j, high=2 * j + 1) for j in range(4))
    + "}"
)
# $4 is a word. A byte is its low seven bits less its sign bit, and each of those fits a mantissa beside 128.
_BYTES = """
    prmt.b32 pair, $4, 0, {order}; lop3.b32 low, pair, 0x007F007F, 0x43004300, 0xEA;
    lop3.b32 pair, pair, 0x00800080, 0x43004300, 0xEA; sub.bf16x2 pair, low, pair; mov.b32 {{${low}, ${high}}}, pair;"""
_WIDEN = gl.constexpr(
    "{ .reg .b32 pair, low;"
    + _BYTES.format(order=0x4140, low=0, high=1)
    + _BYTES.format(order=0x4342, low=2, high=3)
    + "}"
)


class Weights(NamedTuple):
    rows: gl.tensor  # pointers, for the first step
    depth: gl.tensor  # their places along K
    word: gl.tensor  # in a chunk


class Scales(NamedTuple):
    rows: gl.tensor
    depth: gl.tensor
    stride: gl.tensor  # between groups


class Inputs(NamedTuple):
    rows: gl.tensor
    depth: gl.tensor
    is_token: gl.tensor


@gluon.constexpr_function
def _along(layout, dim):
    """The 1-d layout of `layout`'s `dim`."""
    for other in range(layout.rank - 1, -1, -1):
        layout = layout if other == dim else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def _dequantise(words, both):
    """[slices, rows, chunks, 4, WORDS] words as [slices, rows, K] weights."""
    v0, v1, v2, v3, v4, v5, v6, v7 = gl.inline_asm_elementwise(
        _DEQUANTISE, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, both], (gl.bfloat16,) * 8, is_pure=True, pack=1
    )
    tile = gl.join(gl.join(gl.join(v0, v4), gl.join(v2, v6)), gl.join(gl.join(v1, v5), gl.join(v3, v7)))
    K: gl.constexpr = 32 * words.shape[2] * words.shape[4]
    return tile.permute([0, 1, 2, 4, 5, 6, 3, 7]).reshape([words.shape[0], words.shape[1], K])


@gluon.jit
def _widen(words):
    """As `_dequantise`, for int8."""
    v0, v1, v2, v3 = gl.inline_asm_elementwise(
        _WIDEN, "=h,=h,=h,=h,r", [words], (gl.bfloat16,) * 4, is_pure=True, pack=1
    )
    return gl.join(gl.join(v0, v2), gl.join(v1, v3)).reshape([words.shape[0], words.shape[1], 64 * words.shape[2]])


@gluon.jit
def _point_to_weights(weights, scales, counts, dims, gate, tiling):
    """A tile is [slices, rows, chunks, 4 lanes, W words]. Int8 has four words, and no scales for groups."""
    S: gl.constexpr = gl.num_warps()
    N: gl.constexpr = tiling.BLOCK_N
    K: gl.constexpr = tiling.BLOCK_K // S
    WORDS: gl.constexpr = tiling.WORDS
    W: gl.constexpr = WORDS if WORDS else 4
    CHUNK: gl.constexpr = 32 * W if WORDS else 64
    PACKED: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1, W], [1, 8, 1, 4, 1], [S, 1, 1, 1, 1], [4, 3, 1, 2, 0])
    column = gl.program_id(0) * N + gl.arange(0, N, _along(PACKED, 1))[None, :, None, None, None]
    part, row = locate(gl.minimum(column, dims.N - 1), counts, gate)
    slices = gl.arange(0, S, _along(PACKED, 0))[:, None, None, None, None] * K
    chunks = slices + gl.arange(0, K // CHUNK, _along(PACKED, 2))[None, None, :, None, None] * CHUNK
    lane = gl.arange(0, 4, _along(PACKED, 3))[None, None, None, :, None]
    word = gl.arange(0, W, _along(PACKED, 4))[None, None, None, None, :]
    rows = choose(weights, part) + row_offset(row, dims.weight_stride, WORDS) + chunks
    values = Weights(rows, chunks, lane * W + word)
    if WORDS:
        scaled = chunks + word * 32 if tiling.GROUP < CHUNK else chunks
        return values, Scales(choose(scales, part) + row, scaled, choose(counts, part))
    else:
        return values, 0


@gluon.jit
def _load_weights(weights, start, last):
    words = (weights.rows + start).to(gl.pointer_type(gl.int32)) + weights.word
    return gl.load(words, start + weights.depth < last, 0, eviction_policy="evict_first")


@gluon.jit
def _load_scales(scales, start, last, GROUP: gl.constexpr):
    k = start + scales.depth
    return gl.load(scales.rows + k // GROUP * scales.stride, k < last, 0)


@gluon.jit
def _load_inputs(x, norm, start, last):
    """And the norm's weight."""
    k = start + x.depth
    lines = gl.load(x.rows + k, x.is_token & (k < last), 0.0)
    return lines, lines if norm is None else gl.load(norm.weight + k, k < last, 0.0)


@gluon.jit
def gems_skinny_quantised(
    out, partials, x, weights, scales, biases, counts, norm, residual, dims, gate, tiling,
    BEGIN: gl.constexpr,
):  # fmt: skip
    M: gl.constexpr = tiling.BLOCK_M
    N: gl.constexpr = tiling.BLOCK_N
    S: gl.constexpr = gl.num_warps()
    K: gl.constexpr = tiling.BLOCK_K // S
    GROUP: gl.constexpr = tiling.GROUP  # 0 for int8
    PADDED_M: gl.constexpr = 8 if M == 1 else M
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2 if GROUP else 16)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2 if GROUP else 16)
    WIDTH: gl.constexpr = K // 32 if M == 1 else 8
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, WIDTH], [1, 32 * WIDTH // K, K // WIDTH], [S, 1, 1], [2, 1, 0])
    first = gl.program_id(1) * dims.span
    last = gl.minimum(first + dims.span, dims.K)
    values, groups = _point_to_weights(weights, scales, counts, dims, gate, tiling)
    # No kernel that lets its successor start early writes quantised weights, so these may be read before the wait.
    next_values = _load_weights(values, first, last)
    token = gl.arange(0, M, _along(LINES, 1))[None, :, None]
    depth = gl.arange(0, S, _along(LINES, 0))[:, None, None] * K + gl.arange(0, K, _along(LINES, 2))[None, None, :]
    inputs = Inputs(x + token * dims.x_stride, depth, token < dims.M)
    sums, squares = gl.zeros([S, N, PADDED_M], gl.float32, MMA), gl.zeros([S, M, K], gl.float32, LINES)
    BEGIN()
    next_inputs = _load_inputs(inputs, norm, first, last)
    if GROUP:
        next_scales = _load_scales(groups, first, last, GROUP)
    for start in range(first + S * K, last + S * K, S * K):  # of the step after this one
        tile, next_values = next_values, _load_weights(values, start, last)
        lines, gains = next_inputs
        next_inputs = _load_inputs(inputs, norm, start, last)
        if GROUP:
            pairs, next_scales = next_scales, _load_scales(groups, start, last, GROUP)
        if norm is not None:
            wide = lines.to(gl.float32)
            squares += wide * wide
            lines = (wide * (gains.to(gl.float32) + norm.offset.to(gl.float32))).to(lines.dtype)
        if M == 1:
            right = gl.convert_layout(lines.reshape([S, K]), gl.SliceLayout(2, RIGHT))[:, :, None]
            right = gl.broadcast(right, gl.zeros([S, K, 8], lines.dtype, RIGHT))[0]
        else:
            right = gl.convert_layout(lines.permute([0, 2, 1]), RIGHT)
        if GROUP:
            left = gl.convert_layout(_dequantise(tile, pairs), LEFT, assert_trivial=True)
        else:
            left = gl.convert_layout(_widen(tile), LEFT, assert_trivial=True)
        sums = mma_v2(left, right, sums)
    # Through shared memory, each thread gets every slice's sums for two columns.
    STORE: gl.constexpr = gl.BlockedLayout([S, 1, 2], [1, 4, 8], [1, 1, S], [2, 1, 0])
    total = gl.sum(gl.convert_layout(sums.permute([0, 2, 1]), STORE), 0)
    if norm is not None:
        total *= gl.rsqrt(gl.sum(gl.sum(gl.sum(squares, 2), 1), 0) / dims.K + norm.eps.to(gl.float32))
    tokens = gl.arange(0, PADDED_M, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.program_id(0) * N + gl.arange(0, N, gl.SliceLayout(0, total.type.layout))[None, :]
    if GROUP:
        finish(out, partials, total, tokens, columns, None, biases, counts, residual, dims, gate)
    else:
        finish(out, partials, total, tokens, columns, scales, biases, counts, residual, dims, gate)


def _default_config(p: PlanBuilder, m: int, n: int, is_int4: bool) -> dict[str, int]:
    """With few rows of weights, more warps share each of them, to keep enough loads in flight."""
    size = 0 if n <= 32 * p.hardware.sm_count else 1 if n <= 64 * p.hardware.sm_count else 2
    block_n, slice_k, warps = _TILES["several" if m > 1 else "int4" if is_int4 else "int8"][size]
    return dict(BLOCK_N=block_n, BLOCK_K=slice_k * warps, SPLITS=1, num_warps=warps)


def choose_skinny(p: PlanBuilder, x: TensorSpec, weights: Sequence[Weight]) -> Choice:
    (m, k), start, first = x.shape, early_start(p), weights[0]
    has_whole_chunks = first.is_int4 or not (k % 64 or first.values.strides[0] % 16)
    fits = m <= _MOST_ROWS and x.dtype is torch.bfloat16 and all(each.values.aligned for each in weights)
    if not (first.scales and has_whole_chunks and fits and p.capabilities.gluon):
        # Starting early costs the dense GEMV about 0.4 us a launch on an H100 and an H200. The others gain.
        return choose_portable(p, x, weights, IN_ORDER if m == 1 and not first.scales else start)
    n = sum(each.rows for each in weights)
    default = _default_config(p, m, n, first.is_int4)
    config = p.config("matmul_projection_quantised", default, dtype=first.values.dtype, m=m, n=n, k=k)
    return Choice(gems_skinny_quantised, config, 1 if m == 1 else max(8, next_power_of_2(m)), m == 1, start)
