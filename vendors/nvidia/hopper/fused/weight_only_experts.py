"""The experts' grouped GEMM with 4-bit or 8-bit weights on Hopper. fused/moe/weight_only.py describes the formats.

One program computes a BLOCK_N x BLOCK_M tile of the transposed result, as CUTLASS's mixed-input GEMM does. TMA fills a
multistage buffer with packed weights and with x. A thread's register of wgmma's left operand holds two neighbours along
K, so it reads one such pair at a time from shared memory, and the weights need no repacking. It dequantises the next
step while the tensor cores work on this one. Several programs share an SM, and hide each other's first and last steps.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from flag_gems.fused.moe.fused_experts import plan_weight_only
from flag_gems.fused.moe.weight_only import Quantised, locate, multiply_portable, shared_arguments, unpack_zeros
from flag_gems.ops.matmul.gemm import as_batch
from flag_gems.ops.matmul.grouped import find_rows
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import (
    fence_async_shared,
    gl,
    mbarrier,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from flag_gems.runtime.declare import override
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Descriptor, TensorSpec
from flag_gems.vendors.nvidia.hopper.fused.dequantise import dequantiser
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import has_tma_layout

Spec = TensorSpec
_SPLIT = gl.constexpr("mov.b32 {$0, $1}, $2;")
_FROM_QUAD = gl.constexpr("shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;")  # from that one of a row's four lanes


class Buffers(NamedTuple):
    w: gl.shared_memory_descriptor  # [STAGES, BLOCK_N, BLOCK_K / 2] pairs
    x: gl.shared_memory_descriptor  # [STAGES, BLOCK_M, BLOCK_K]
    barriers: multistage.Barriers


class Tile(NamedTuple):
    expert: gl.tensor
    token: gl.tensor  # the first
    row: gl.tensor  # the first of the expert's weights
    steps: gl.tensor


@gluon.constexpr_function
def _pairs_layout(shape, warps):
    """wgmma's left operand, with a pair of weights for each element. The last of three dims is a row's lanes."""
    rows, count = shape[0], shape[1] * (shape[2] if len(shape) == 3 else 1)

    def at(row: int, pair: int) -> list[int]:
        return [row, pair // 4, pair % 4] if len(shape) == 3 else [row, pair]

    along = [at(0, 4 << i) for i in range((count // 4).bit_length() - 1)]
    down = [at(16 * warps << i, 0) for i in range((rows // (16 * warps)).bit_length() - 1)]
    lanes = [at(0, 1), at(0, 2), at(1, 0), at(2, 0), at(4, 0)]
    by_warp = [at(16 << i, 0) for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout([at(8, 0), *along, *down], lanes, by_warp, [], list(shape))


@gluon.jit
def _producer(buffers, x, w, tile, N):
    row = tile.expert.to(gl.int32) * N + tile.row
    for step in range(tile.steps):
        stage, full = multistage.producer_acquire(buffers.barriers, step, x.block_type.nbytes + w.block_type.nbytes)
        tma_load(w, [row, step * buffers.w.shape[2]], full, buffers.w.index(stage))
        tma_load(x, [tile.token, step * buffers.x.shape[2]], full, buffers.x.index(stage))


@gluon.jit
def _load_groups(scales, zeros, expert, row, k, K, BITS: gl.constexpr, GROUP: gl.constexpr):
    """The scales and zero points at `k`, as they are stored, so that nothing waits for them yet."""
    group = gl.minimum(k, K - 1).to(gl.uint32) // GROUP if GROUP else k * 0
    loaded = (gl.load(locate(scales, expert, row, group)) if GROUP else row.to(gl.uint16),)
    if zeros is not None:
        loaded += (gl.load(locate(zeros, expert, row // (8 // BITS), group)),)
    return loaded


@gluon.jit
def _from_lane(values, quarter, SHUFFLES: gl.constexpr):
    if SHUFFLES:
        values = gl.inline_asm_elementwise(_FROM_QUAD, "=r,r,r", [values, quarter], gl.int32, is_pure=True, pack=1)
    return values


@gluon.jit
def _dequantise(buffer, groups, row, quarter, DEQUANTISE: gl.constexpr, SHUFFLES: gl.constexpr):
    """A stage's weights as pairs in int32. Each of a row's lanes has loaded the groups for one quarter of the step."""
    if groups[0].dtype == gl.uint8:
        scale = gl.maximum(groups[0].to(gl.int32) * 0x00800080, 0x00400040)
    else:
        scale = groups[0].to(gl.uint16, bitcast=True).to(gl.int32) * 0x00010001
    scale = _from_lane(scale, quarter, SHUFFLES)
    zero = scale
    if len(groups) == 2:
        zero = _from_lane(unpack_zeros(groups[1], row, buffer.dtype.primitive_bitwidth // 2), quarter, SHUFFLES)
    N: gl.constexpr = buffer.shape[0]
    PAIRS: gl.constexpr = buffer.shape[1]
    pairs = buffer.load(_pairs_layout([N, PAIRS], gl.num_warps())).reshape([N, PAIRS // 4, 4])
    pairs = gl.convert_layout(pairs, quarter.type.layout, assert_trivial=True).to(gl.uint32)
    return gl.inline_asm_elementwise(DEQUANTISE, "=r,r,r,r", [pairs, scale, zero], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(pairs, dtype: gl.constexpr, layout: gl.constexpr):
    low, high = gl.inline_asm_elementwise(_SPLIT, "=h,=h,r", [pairs], (gl.int16,) * 2, is_pure=True, pack=1)
    weights = gl.join(low, high).to(dtype, bitcast=True).reshape([pairs.shape[0], 8 * pairs.shape[1]])
    return gl.convert_layout(weights, layout, assert_trivial=True)


@gluon.jit
def _consumer(buffers, scales, zeros, tile, sizes, DEQUANTISE: gl.constexpr, GROUP: gl.constexpr):
    BLOCK_M: gl.constexpr = buffers.x.shape[1]
    BLOCK_K: gl.constexpr = buffers.x.shape[2]
    BLOCK_N: gl.constexpr = buffers.w.shape[1]
    BITS: gl.constexpr = buffers.w.dtype.primitive_bitwidth // 2
    SHUFFLES: gl.constexpr = GROUP % BLOCK_K != 0
    SPANS: gl.constexpr = 4 if GROUP % (BLOCK_K // 2) else 2 if SHUFFLES else 1  # of a step, each in one group
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M, 16])
    QUADS: gl.constexpr = _pairs_layout([BLOCK_N, BLOCK_K // 8, 4], gl.num_warps())
    row = tile.row + gl.arange(0, BLOCK_N, gl.SliceLayout(1, gl.SliceLayout(2, QUADS)))[:, None, None]
    row = gl.minimum(row, sizes.n - 1)
    k = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, QUADS)))[None, None, :] * (BLOCK_K // 4)
    quarter = gl.arange(0, BLOCK_K // 8, gl.SliceLayout(0, gl.SliceLayout(2, QUADS)))[None, :, None]
    quarter = quarter // (BLOCK_K // 8 // SPANS) * (4 // SPANS)
    groups = _load_groups(scales, zeros, tile.expert, row, k, sizes.k, BITS, GROUP)
    sums, previous = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA), 0
    for even in range(0, tile.steps, 2):  # two steps, as the tensor cores still read the last one's registers
        for odd in gl.static_range(2):
            step = even + odd
            ahead = _load_groups(scales, zeros, tile.expert, row, k + (step + 1) * BLOCK_K, sizes.k, BITS, GROUP)
            stage = multistage.consumer_wait(buffers.barriers, step)
            pairs = _dequantise(buffers.w.index(stage), groups, row, quarter, DEQUANTISE, SHUFFLES)
            left = _as_operand(pairs, buffers.x.dtype, gl.DotOperandLayout(0, MMA, 2))
            pending = warpgroup_mma(left, buffers.x.index(stage).permute([1, 0]), sums, is_async=True)
            sums = warpgroup_mma_wait(1, deps=[pending])
            multistage.consumer_release(buffers.barriers, previous, step > 0)
            groups, previous = ahead, stage
    return (warpgroup_mma_wait(0, deps=[sums]),)


@gluon.jit
def _multiply(x, w, scales, zeros, tile, sizes, DEQUANTISE: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr):
    buffers = Buffers(
        gl.allocate_shared_memory(w.dtype, [STAGES] + w.block_type.shape, w.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES] + x.block_type.shape, x.layout),
        multistage.make_barriers(STAGES, 1),
    )
    fence_async_shared()
    sums = gl.warp_specialize(
        [
            (_consumer, (buffers, scales, zeros, tile, sizes, DEQUANTISE, GROUP)),
            (_producer, (buffers, x, w, tile, sizes.n)),
        ],
        [1],
        [24],
    )[0]
    for stage in gl.static_range(STAGES):  # the epilogue reuses their memory
        mbarrier.invalidate(buffers.barriers.full.index(stage))
        mbarrier.invalidate(buffers.barriers.empty.index(stage))
    return sums


@gluon.jit
def gems_weight_only_experts_wgmma(
    out, x, w, scales, zeros, bias, ends, sizes,
    DEQUANTISE: gl.constexpr, BITS: gl.constexpr, GROUP: gl.constexpr, LANES: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """`x` and `w` are TMA descriptors. `w` has the rows of all experts, and a pair of weights for each element."""
    BLOCK_M: gl.constexpr = x.block_type.shape[0]
    BLOCK_N: gl.constexpr = w.block_type.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    experts = gl.arange(0, LANES, gl.BlockedLayout([LANES // 32], [32], [WARPS], [0]))
    expert, first, last, part = find_rows(
        gl.program_id(0), ends, 1, experts, sizes.experts, sizes.m, gl.cdiv(sizes.n, BLOCK_N), BLOCK_M
    )
    if last > 0:
        tile = Tile(expert.to(gl.int64), first, part * BLOCK_N, 2 * gl.cdiv(sizes.k, 2 * x.block_type.shape[1]))
        sums = _multiply(x, w, scales, zeros, tile, sizes, DEQUANTISE, GROUP, STAGES)
        row = gl.minimum(tile.row + gl.arange(0, BLOCK_N, gl.SliceLayout(1, sums.type.layout)), sizes.n - 1)
        if not GROUP:
            sums *= gl.load(locate(scales, tile.expert, row, 0)).to(gl.float32)[:, None]
        if bias is not None:
            sums += gl.load(locate(bias, tile.expert, row, 0)).to(gl.float32)[:, None]
        STAGED: gl.constexpr = gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2)
        STORE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
        staged = gl.allocate_shared_memory(x.dtype, [BLOCK_M, BLOCK_N], STAGED, sums.to(x.dtype).permute([1, 0]))
        token = first + gl.arange(0, BLOCK_M, gl.SliceLayout(1, STORE))[:, None]
        column = tile.row + gl.arange(0, BLOCK_N, gl.SliceLayout(0, STORE))[None, :]
        gl.store(out + token.to(gl.int64) * sizes.n + column, staged.load(STORE), (token < last) & (column < sizes.n))


def _takes(p: PlanBuilder, x: Spec, layer: Quantised) -> bool:
    w, scales, (experts, n, _) = layer.w, layer.scales, layer.w.shape
    if not (p.capabilities.gluon and x.itemsize == 2 and has_tma_layout(as_batch(x)) and has_tma_layout(w)):
        return False
    scale_dtype = torch.bfloat16 if layer.is_mxfp4 else scales.dtype
    is_stacked = experts == 1 or w.strides[0] == n * w.strides[1]
    return is_stacked and layer.group % 32 == 0 and (not layer.group or scale_dtype is x.dtype)


def _describe(x: Spec, rows: int, columns: int) -> Descriptor:
    width = min(columns * x.itemsize, 128)
    return Descriptor(x, (rows, columns), gl.NVMMASharedLayout(width, element_bitwidth=8 * x.itemsize, rank=2))


def _default_config(m: int) -> dict[str, int]:
    if m <= 32:
        return dict(BLOCK_M=16 if m <= 12 else 32, BLOCK_N=64, BLOCK_K=128, STAGES=4, num_warps=4, maxnreg=80)
    return dict(BLOCK_M=64 if m <= 96 else 128, BLOCK_N=128, BLOCK_K=64, STAGES=4, num_warps=4, maxnreg=128)


def _multiply_quantised(p: PlanBuilder, out: Spec, x: Spec, layer: Quantised, ends: Spec) -> None:
    if not _takes(p, x, layer):
        return multiply_portable(p, out, x, layer, ends)
    features, w = layer.features(x), layer.w
    config = p.config("weight_only_experts_wgmma", _default_config(features["m"]), **features)
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    size = layer.bits // 4  # of a pair, in bytes
    shape, strides = (w.shape[0] * w.shape[1], layer.depth // 2), (w.strides[1] // size, 1)
    pairs = Spec(w.operand_index, shape, strides, torch.uint8 if size == 1 else torch.int16, byte_offset=w.byte_offset)
    grid, arguments = shared_arguments(out, x, layer, ends, block_m, block_n)
    p.launch(
        gems_weight_only_experts_wgmma, grid,
        x=_describe(x, block_m, block_k), w=_describe(pairs, block_n, block_k // 2),
        DEQUANTISE=dequantiser(layer, x.dtype), STAGES=config["STAGES"], num_warps=config["num_warps"],
        maxnreg=config["maxnreg"], **arguments,
    )  # fmt: skip


override("flag_gems::weight_only_experts", vendor="nvidia", arch="hopper")(
    partial(plan_weight_only, multiply=_multiply_quantised)
)
