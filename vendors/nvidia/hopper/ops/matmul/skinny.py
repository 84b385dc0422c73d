"""The skinny matmul on Hopper: the portable kernels with dependent launch, and a Gluon kernel for int4 weights.

An int4 word holds just what one thread needs of two `mma` operands (see ops/matmul/skinny/formats.py). So the weights
go from global memory to registers to the tensor cores, at two instructions each and with no shuffle. One program takes
BLOCK_N rows, and each of its warps a slice of K. The nibbles become bfloat16 as in Marlin (Frantar et al., 2024).
"""

from __future__ import annotations

from collections.abc import Sequence

from flag_gems.engines.layout import next_power_of_2
from flag_gems.ops.matmul.skinny.formats import Weight, row_offset
from flag_gems.ops.matmul.skinny.kernels import choose, finish, locate
from flag_gems.ops.matmul.skinny.plan import Choice, choose_portable
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl, mma_v2
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start, prefetch_bytes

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
def gems_skinny_int4(
    out, partials, x, weights, scales, biases, counts, norm, residual, dims, gate, tiling,
    PREFETCH: gl.constexpr, BEGIN: gl.constexpr,
):  # fmt: skip
    M: gl.constexpr = tiling.BLOCK_M
    N: gl.constexpr = tiling.BLOCK_N
    K: gl.constexpr = tiling.BLOCK_K
    S: gl.constexpr = tiling.SLICES
    W: gl.constexpr = tiling.WORDS
    GROUP: gl.constexpr = tiling.GROUP
    CHUNK: gl.constexpr = 32 * W
    PADDED_M: gl.constexpr = 8 if M == 1 else M
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S, 1, 1], [1, 16, 8])
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    PACKED: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1, W], [1, 8, 1, 4, 1], [S, 1, 1, 1, 1], [4, 3, 1, 2, 0])
    LINES: gl.constexpr = gl.BlockedLayout(
        [1, 1, K // 32 if M == 1 else 8], [1, 1, 32] if M == 1 else [1, 2, 16], [S, 1, 1], [2, 1, 0]
    )
    block, first = gl.program_id(0), gl.program_id(1) * dims.span
    last = gl.minimum(first + dims.span, dims.K)

    # Eight rows are interleaved, with K words in all, and each asks for an eighth of those.
    thread = gl.arange(0, 32 * S, gl.BlockedLayout([1], [32], [S], [0]))
    part, row = locate(gl.minimum(block * N + thread, dims.N - 1), counts, gate)
    ahead = gl.minimum(dims.ahead, last - first) // 8
    prefetch_bytes(
        choose(weights, part) + row_offset(row, dims.weight_stride, W) + first + row % 8 * (ahead - 4 * W),
        (thread < N) * ahead * 4,
    )

    part, row = locate(gl.minimum(block * N + gl.arange(0, N, _along(PACKED, 1)), dims.N - 1), counts, gate)
    part, row = part[None, :, None, None, None], row[None, :, None, None, None]
    slices = gl.arange(0, S, _along(PACKED, 0))[:, None, None, None, None] * K
    chunks = slices + gl.arange(0, K // CHUNK, _along(PACKED, 2))[None, None, :, None, None] * CHUNK
    lane = gl.arange(0, 4, _along(PACKED, 3))[None, None, None, :, None]
    word = gl.arange(0, W, _along(PACKED, 4))[None, None, None, None, :]
    rows = choose(weights, part) + row_offset(row, dims.weight_stride, W) + chunks + (lane * W + word)
    scale_rows, scale_stride = choose(scales, part) + row, choose(counts, part)
    if GROUP < CHUNK:
        scaled = chunks + word * 32
    else:
        scaled = chunks
    token = gl.arange(0, M, _along(LINES, 1))[None, :, None]
    depth = gl.arange(0, S, _along(LINES, 0))[:, None, None] * K + gl.arange(0, K, _along(LINES, 2))[None, None, :]
    sums, squares = gl.zeros([S, N, PADDED_M], gl.float32, MMA), gl.zeros([S, M, K], gl.float32, LINES)
    BEGIN()
    for start in range(first, last, S * K):
        inside = start + chunks < dims.K
        words = gl.load(rows + start, inside, 0, eviction_policy="evict_first")
        both = gl.load(scale_rows + (start + scaled) // GROUP * scale_stride, inside, 0)
        k = start + depth
        lines = gl.load(x + token * dims.x_stride + k, (token < dims.M) & (k < dims.K), 0.0)
        if norm is not None:
            wide = lines.to(gl.float32)
            squares += wide * wide
            gain = gl.load(norm.weight + k, k < dims.K, 0.0).to(gl.float32) + norm.offset.to(gl.float32)
            lines = (wide * gain).to(gl.bfloat16)
        if M == 1:
            right = gl.convert_layout(lines.reshape([S, K]), gl.SliceLayout(2, RIGHT))[:, :, None]
            right = gl.broadcast(right, gl.zeros([S, K, 8], gl.bfloat16, RIGHT))[0]
        else:
            right = gl.convert_layout(lines.permute([0, 2, 1]), RIGHT)
        left = gl.convert_layout(_dequantise(words, both), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        sums = mma_v2(left, right, sums)
    # Through shared memory, each thread gets every slice's sums for two columns.
    STORE: gl.constexpr = gl.BlockedLayout([S, 1, 2], [1, 4, 8], [1, 1, S], [2, 1, 0])
    total = gl.sum(gl.convert_layout(sums.permute([0, 2, 1]), STORE), 0)
    if norm is not None:
        total *= gl.rsqrt(gl.sum(gl.sum(gl.sum(squares, 2), 1), 0) / dims.K + norm.eps.to(gl.float32))
    tokens = gl.arange(0, PADDED_M, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = block * N + gl.arange(0, N, gl.SliceLayout(0, total.type.layout))[None, :]
    finish(out, partials, total, tokens, columns, None, biases, counts, residual, dims, gate)


def choose_skinny(p: PlanBuilder, x: TensorSpec, weights: Sequence[Weight]) -> Choice:
    (m, k), start = x.shape, early_start(p)
    if not (weights[0].is_int4 and p.capabilities.gluon):
        return choose_portable(p, x, weights, start)
    n = sum(each.rows for each in weights)
    default = dict(BLOCK_N=16 if m == 1 else 32, BLOCK_K=256 if m == 1 else 128, SLICES=4, SPLITS=1, AHEAD=8192)
    config = p.config("matmul_skinny_int4", default, m=m, n=n, k=k)
    block_m = 1 if m == 1 else max(8, next_power_of_2(m))
    return Choice(gems_skinny_int4, dict(config, num_warps=config["SLICES"]), block_m, m == 1, start)
