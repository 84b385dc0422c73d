"""The experts' grouped GEMM with 4-bit or 8-bit weights on Hopper. fused/moe/weight_only.py describes the formats.

One program computes a BLOCK_N x BLOCK_M tile of the transposed result, as CUTLASS's mixed-input GEMM does. TMA fills a
multistage buffer with packed weights and with x, and the warps dequantise the next step while the tensor cores work.

A thread reads a 32-bit word of weights, and takes pair j from bit `j * BITS` of both its halves. wgmma expects another
order along K. So that the weights need no repacking, x's columns are stored in theirs: see `word_order`.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from flag_gems.fused.moe.fused_experts import plan_weight_only
from flag_gems.fused.moe.gate import INTERLEAVED, Gate, apply_gate, gate_code
from flag_gems.fused.moe.steps import permute
from flag_gems.fused.moe.weight_only import Quantised, Routed, locate, portable_layers, shared_arguments, unpack_zeros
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
    w: gl.shared_memory_descriptor  # [STAGES, PARTS, BLOCK_N / PARTS, words]
    x: gl.shared_memory_descriptor  # [STAGES, BLOCK_M, BLOCK_K]
    barriers: multistage.Barriers


class Tile(NamedTuple):
    expert: gl.tensor
    token: gl.tensor  # the first
    end: gl.tensor  # of the expert's tokens
    row: gl.tensor  # the first in each part of the expert's weights
    steps: gl.tensor


@gluon.constexpr_function
def _words_layout(shape, warps, has_parts):
    """A row's words go round its four lanes. The shape is [parts, rows, words], or [rows, words / 4, 4]."""
    rows, count = (shape[0] * shape[1], shape[2]) if has_parts else (shape[0], shape[1] * 4)

    def at(row: int, word: int) -> list[int]:
        return [row // shape[1], row % shape[1], word] if has_parts else [row, word // 4, word % 4]

    along = [at(0, 4 << i) for i in range((count // 4).bit_length() - 1)]
    down = [at(16 * warps << i, 0) for i in range((rows // (16 * warps)).bit_length() - 1)]
    lanes = [at(0, 1), at(0, 2), at(1, 0), at(2, 0), at(4, 0)]
    by_warp = [at(16 << i, 0) for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout([at(8, 0), *along, *down], lanes, by_warp, [], list(shape))


@gluon.jit
def _rows_of(tile, local, n, PARTS: gl.constexpr):
    """The expert's rows for the tile's."""
    SPAN: gl.constexpr = local.shape[0] // PARTS
    return gl.minimum(tile.row + local % SPAN, n // PARTS - 1) + local // SPAN * (n // PARTS)


@gluon.jit
def _producer(buffers, x, w, tile):
    part = tile.expert.to(gl.int32) * buffers.w.shape[1]
    for step in range(tile.steps):
        stage, full = multistage.producer_acquire(buffers.barriers, step, x.block_type.nbytes + w.block_type.nbytes)
        tma_load(w, [part, tile.row, step * buffers.w.shape[3]], full, buffers.w.index(stage))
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
def _pair(words, scale, zero, DEQUANTISE: gl.constexpr):
    return gl.inline_asm_elementwise(DEQUANTISE, "=r,r,r,r", [words, scale, zero], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _dequantise(buffer, groups, row, quarter, DEQUANTISE: gl.constexpr, BITS: gl.constexpr, SHUFFLES: gl.constexpr):
    """A stage's weights, as 16-bit integers. Each of a row's lanes has loaded the groups for a quarter of the step."""
    if groups[0].dtype == gl.uint8:
        scale = gl.maximum(groups[0].to(gl.int32) * 0x00800080, 0x00400040)
    else:
        scale = groups[0].to(gl.uint16, bitcast=True).to(gl.int32) * 0x00010001
    scale = _from_lane(scale, quarter, SHUFFLES)
    zero = scale
    if len(groups) == 2:
        zero = _from_lane(unpack_zeros(groups[1], row, BITS), quarter, SHUFFLES)
    N: gl.constexpr = row.shape[0]
    QUADS: gl.constexpr = buffer.shape[2] // 4
    words = buffer.load(_words_layout(buffer.shape, gl.num_warps(), True)).reshape([N, QUADS, 4])
    words = gl.convert_layout(words, quarter.type.layout, assert_trivial=True)
    pairs = gl.join(_pair(words, scale, zero, DEQUANTISE), _pair(words >> 8, scale, zero, DEQUANTISE))
    if BITS == 4:
        odd = gl.join(_pair(words >> 4, scale, zero, DEQUANTISE), _pair(words >> 12, scale, zero, DEQUANTISE))
        pairs = gl.join(pairs, odd).reshape([N, QUADS, 4, 4])
    pairs = pairs.permute([0, 1, 3, 2])
    low, high = gl.inline_asm_elementwise(_SPLIT, "=h,=h,r", [pairs], (gl.int16,) * 2, is_pure=True, pack=1)
    return gl.join(low, high).reshape([N, QUADS * 128 // BITS])


@gluon.jit
def _consumer(buffers, scales, zeros, tile, sizes, DEQUANTISE: gl.constexpr, GROUP: gl.constexpr):
    BLOCK_M: gl.constexpr = buffers.x.shape[1]
    BLOCK_K: gl.constexpr = buffers.x.shape[2]
    BLOCK_N: gl.constexpr = buffers.w.shape[1] * buffers.w.shape[2]
    BITS: gl.constexpr = 32 * buffers.w.shape[3] // BLOCK_K
    ROUNDS: gl.constexpr = buffers.w.shape[3] // 4
    gl.static_assert(BLOCK_K <= 128, "a step may have at most four groups")
    SHUFFLES: gl.constexpr = GROUP % BLOCK_K != 0
    SPANS: gl.constexpr = 4 if GROUP % (BLOCK_K // 2) else 2 if SHUFFLES else 1  # of a step, each in one group
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    QUADS: gl.constexpr = _words_layout([BLOCK_N, ROUNDS, 4], gl.num_warps(), False)
    row = gl.arange(0, BLOCK_N, gl.SliceLayout(1, gl.SliceLayout(2, QUADS)))[:, None, None]
    row = _rows_of(tile, row, sizes.n, buffers.w.shape[1])
    k = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, QUADS)))[None, None, :] * (BLOCK_K // 4)
    quarter = gl.arange(0, ROUNDS, gl.SliceLayout(0, gl.SliceLayout(2, QUADS)))[None, :, None]
    quarter = quarter // (ROUNDS // SPANS) * (4 // SPANS)
    groups = _load_groups(scales, zeros, tile.expert, row, k, sizes.k, BITS, GROUP)
    sums, previous = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA), 0
    # Two steps a turn, as the tensor cores still read the last one's registers. If the loop might have no turn, ptxas
    # copies the sums round it, and then waits after every wgmma.
    for even in range(0, gl.maximum(tile.steps, 2), 2):
        for odd in gl.static_range(2):
            step = even + odd
            ahead = _load_groups(scales, zeros, tile.expert, row, k + (step + 1) * BLOCK_K, sizes.k, BITS, GROUP)
            stage = multistage.consumer_wait(buffers.barriers, step)
            left = _dequantise(buffers.w.index(stage), groups, row, quarter, DEQUANTISE, BITS, SHUFFLES)
            left = gl.convert_layout(left.to(buffers.x.dtype, bitcast=True), LEFT, assert_trivial=True)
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
            (_producer, (buffers, x, w, tile)),
        ],
        [1],
        [24],
    )[0]
    for stage in gl.static_range(STAGES):  # the epilogue reuses their memory
        mbarrier.invalidate(buffers.barriers.full.index(stage))
        mbarrier.invalidate(buffers.barriers.empty.index(stage))
    return sums


@gluon.jit
def _gated(both, code, layout: gl.constexpr):
    M: gl.constexpr = both.shape[0]
    N: gl.constexpr = both.shape[1] // 2
    if code.PACKING == INTERLEAVED:
        gate, up = gl.split(both.reshape([M, N, 2]))
    else:
        gate, up = gl.split(both.reshape([M, 2, N]).permute([0, 2, 1]))
    gate = gl.convert_layout(gate, layout, assert_trivial=True).to(gl.float32)
    up = gl.convert_layout(up, layout, assert_trivial=True).to(gl.float32)
    return apply_gate(gate, up, code)[0]


@gluon.jit
def _store(out, sums, tile, n, code, PARTS: gl.constexpr, PAIRS: gl.constexpr):
    """Transposes the tile through shared memory. With a gate's `code`, it is half as wide, and in `word_order`."""
    BLOCK_M: gl.constexpr = sums.shape[1]
    SHARE: gl.constexpr = 1 if code is None else 2
    WIDTH: gl.constexpr = sums.shape[0] // SHARE
    LANES: gl.constexpr = [256 // WIDTH, WIDTH // 8]
    STORE: gl.constexpr = gl.BlockedLayout([1, 8], LANES, [gl.num_warps(), 1], [1, 0])
    LOAD: gl.constexpr = gl.BlockedLayout([1, 8 * SHARE // PARTS], LANES, [gl.num_warps(), 1], [1, 0])
    STAGED: gl.constexpr = gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2)
    sums = sums.to(out.dtype.element_ty).permute([1, 0])
    values = gl.allocate_shared_memory(sums.dtype, sums.shape, STAGED, sums).load(LOAD)
    if code is not None:
        values = _gated(values, code, STORE).to(sums.dtype).reshape([BLOCK_M, WIDTH // (8 * PAIRS), 8, PAIRS])
        values = gl.convert_layout(values.permute([0, 1, 3, 2]).reshape([BLOCK_M, WIDTH]), STORE)
    token = tile.token + gl.arange(0, BLOCK_M, gl.SliceLayout(1, STORE))[:, None]
    column = gl.multiple_of(tile.row * PARTS // SHARE, WIDTH) + gl.arange(0, WIDTH, gl.SliceLayout(0, STORE))[None, :]
    gl.store(out + token.to(gl.int64) * n + column, values, (token < tile.end) & (column < n))


@gluon.jit
def _compute(
    out, x, w, scales, zeros, bias, tile, sizes, code,
    DEQUANTISE: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    PARTS: gl.constexpr = w.block_type.shape[0]
    sums = _multiply(x, w, scales, zeros, tile, sizes, DEQUANTISE, GROUP, STAGES)
    row = _rows_of(tile, gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout)), sizes.n, PARTS)
    if not GROUP:
        sums *= gl.load(locate(scales, tile.expert, row, 0)).to(gl.float32)[:, None]
    if bias is not None:
        sums += gl.load(locate(bias, tile.expert, row, 0)).to(gl.float32)[:, None]
    _store(out, sums, tile, sizes.width, code, PARTS, x.block_type.shape[1] // w.block_type.shape[2] // 2)


@gluon.jit
def gems_weight_only_experts_wgmma(
    out, x, x_tail, w, scales, zeros, bias, ends, sizes, code,
    DEQUANTISE: gl.constexpr, GROUP: gl.constexpr, LANES: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """`x`, `x_tail` and `w` are TMA descriptors. `x_tail` has fewer rows, for an expert's last few tokens.

    `w`'s elements are 32-bit words. Gates and ups that lie apart are two matrices, and two parts of a tile.
    """
    BLOCK_M: gl.constexpr = x.block_type.shape[0]
    SPAN: gl.constexpr = w.block_type.shape[1]
    experts = gl.arange(0, LANES, gl.BlockedLayout([LANES // 32], [32], [gl.num_warps()], [0]))
    tiles_n = gl.cdiv(sizes.n, w.block_type.shape[0] * SPAN)
    expert, first, last, at = find_rows(gl.program_id(0), ends, 1, experts, sizes.experts, sizes.m, tiles_n, BLOCK_M)
    tile = Tile(expert.to(gl.int64), first, last, at * SPAN, 2 * gl.cdiv(sizes.k, 2 * x.block_type.shape[1]))
    if last - first > (0 if x_tail is None else x_tail.block_type.shape[0]):
        _compute(out, x, w, scales, zeros, bias, tile, sizes, code, DEQUANTISE, GROUP, STAGES)
    elif x_tail is not None:
        if last > 0:
            _compute(out, x_tail, w, scales, zeros, bias, tile, sizes, code, DEQUANTISE, GROUP, STAGES)


def _takes(x: Spec, layer: Quantised) -> bool:
    w, (experts, n, _) = layer.w, layer.w.shape
    scale_dtype = torch.bfloat16 if layer.is_mxfp4 else layer.scales.dtype
    is_stacked = w.strides[2] == 1 and (experts == 1 or w.strides[0] == n * w.strides[1]) and has_tma_layout(w)
    return is_stacked and layer.group % 32 == layer.depth % 32 == 0 and (not layer.group or scale_dtype is x.dtype)


def _describe(x: Spec, *block: int) -> Descriptor:
    width = min(block[-1] * x.itemsize, 128)
    return Descriptor(x, block, gl.NVMMASharedLayout(width, element_bitwidth=8 * x.itemsize, rank=len(block)))


def _default_config(m: int) -> dict[str, int]:
    """For `m` tokens an expert. At least two programs fit on an SM, so one dequantises while another multiplies."""
    if m <= 24:
        block_m, registers = (16, 64) if m <= 12 else (32, 80)  # with fewer, ptxas waits after every wgmma
        return dict(BLOCK_M=block_m, TAIL=0, BLOCK_N=64, BLOCK_K=128, STAGES=4, num_warps=4, maxnreg=registers)
    if m <= 48:
        return dict(BLOCK_M=64, TAIL=0, BLOCK_N=128, BLOCK_K=64, STAGES=4, num_warps=4, maxnreg=128)
    return dict(BLOCK_M=128, TAIL=32, BLOCK_N=128, BLOCK_K=64, STAGES=4, num_warps=4, maxnreg=128)


def _layer(p: PlanBuilder, x: Spec, layer: Quantised, ends: Spec, gate: Gate | None) -> Spec:
    features, w, (experts, n, _) = layer.features(x), layer.w, layer.w.shape
    config = dict(p.config("weight_only_experts_wgmma", _default_config(features["m"]), **features))
    block_m, tail, block_n, block_k = (config.pop(name) for name in ("BLOCK_M", "TAIL", "BLOCK_N", "BLOCK_K"))
    parts, pitch = 2 if gate and gate.packing == "gate_first" else 1, w.strides[1] // 4
    shape = (experts * parts, n // parts, w.shape[2] // 4)
    words = Spec(w.operand_index, shape, (shape[1] * pitch, pitch, 1), torch.int32, byte_offset=w.byte_offset)
    out = p.empty((x.shape[0], n // 2 if gate else n), x.dtype)
    grid, arguments = shared_arguments(out, x, layer, ends, block_m, block_n)
    p.launch(
        gems_weight_only_experts_wgmma, grid,
        x=_describe(x, block_m, block_k), x_tail=_describe(x, tail, block_k) if tail else None,
        w=_describe(words, parts, block_n // parts, block_k * layer.bits // 32), code=gate and gate_code(gate),
        DEQUANTISE=dequantiser(layer, x.dtype), **arguments, **config,
    )  # fmt: skip
    return out


def _layers(p: PlanBuilder, routed: Routed, first: Quantised, second: Quantised, gate: Gate) -> Spec:
    x, places, ends, weights = routed
    is_plain = (
        p.capabilities.gluon and x.itemsize == 2 and places.numel and gate.packing in ("gate_first", "interleaved")
    )
    if not (is_plain and _takes(x, first) and _takes(x, second)):
        return portable_layers(p, routed, first, second, gate)
    rows = permute(p, x, places, weights, pairs=16 // first.bits)
    return _layer(p, _layer(p, rows, first, ends, gate), second, ends, None)


override("flag_gems::weight_only_experts", vendor="nvidia", arch="hopper")(partial(plan_weight_only, layers=_layers))
