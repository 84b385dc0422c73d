"""Hopper's fp8 matmul with a scale for each 128 x 128 block of b and each 128 elements of a row of a.

    out = sum over K blocks of (a_block @ b_block.T) * a_scale * b_scale

There is one program for each SM. A producer warp fills a multistage buffer with TMA loads. Two consumer warpgroups
each multiply 64 rows of the 128 x 128 tile, so one uses the tensor cores while the other scales and adds its result.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from flag_gems.engines.layout import cdiv
from flag_gems.fused.quantization.scaled_mm import Scaled, multiply_scaled, plan_dense
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_load, warpgroup_mma, warpgroup_mma_wait
from flag_gems.runtime.declare import override
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Descriptor, Opaque, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import has_tma_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M

Spec = TensorSpec
_SPAN = gl.constexpr(128)  # of a scale, and of a tile along each dim
_BAND = gl.constexpr(8)  # rows of tiles that are visited column by column, to share operands in L2


class Problem(NamedTuple):
    out: Spec
    out_stride: int
    N: int
    M: Opaque
    steps: Opaque
    a_scales: Opaque
    a_row_stride: Opaque
    a_step_stride: Opaque
    b_scales: Opaque
    b_row_stride: Opaque
    b_step_stride: Opaque


@gluon.jit
def _tiles(problem):
    return gl.cdiv(problem.M, _SPAN) * gl.cdiv(problem.N, _SPAN)


@gluon.jit
def _corner(tile, problem):
    per_band = _BAND * gl.cdiv(problem.N, _SPAN)
    top = tile // per_band * _BAND
    height = gl.minimum(gl.cdiv(problem.M, _SPAN) - top, _BAND)
    return (top + tile % per_band % height) * _SPAN, tile % per_band // height * _SPAN


@gluon.jit
def _producer(a, b, left, right, barriers, problem):
    iteration = 0
    for tile in range(gl.program_id(0), _tiles(problem), gl.num_programs(0)):
        row, column = _corner(tile, problem)
        for step in range(problem.steps):
            stage, full = multistage.producer_acquire(barriers, iteration + step, 2 * _SPAN * _SPAN)
            tma_load(b, [column, step * _SPAN], full, right.index(stage))
            for i in gl.static_range(2):
                tma_load(a, [row + i * WGMMA_M, step * _SPAN], full, left.index(2 * stage + i))
        iteration += problem.steps


@gluon.jit
def _store(problem, sums, row, column):
    WIDE: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    values = gl.convert_layout(sums.to(problem.out.dtype.element_ty), WIDE)
    rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, WIDE))[:, None]
    columns = column + gl.arange(0, _SPAN, gl.SliceLayout(0, WIDE))[None, :]
    at = problem.out + rows.to(gl.int64) * problem.out_stride + columns
    gl.store(at, values, (rows < problem.M) & (columns < problem.N))


@gluon.jit
def _consumer(left, right, barriers, problem, CONSUMER: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    iteration = 0
    for tile in range(gl.program_id(0), _tiles(problem), gl.num_programs(0)):
        row, column = _corner(tile, problem)
        row += CONSUMER * WGMMA_M
        rows = gl.minimum(row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, MMA)), problem.M - 1)
        a_scales = problem.a_scales + rows * problem.a_row_stride
        b_scales = problem.b_scales + column // _SPAN * problem.b_row_stride
        product = gl.zeros([WGMMA_M, _SPAN], gl.float32, MMA)
        sums = product
        for step in range(problem.steps):
            a_scale = gl.load(a_scales + step * problem.a_step_stride)
            b_scale = gl.load(b_scales + step * problem.b_step_stride)
            stage = multistage.consumer_wait(barriers, iteration + step)
            operands = left.index(2 * stage + CONSUMER), right.index(stage).permute([1, 0])
            pending = warpgroup_mma(operands[0], operands[1], product, use_acc=False, is_async=True)
            scales = a_scale * b_scale
            product = warpgroup_mma_wait(0, deps=[pending])
            multistage.consumer_release(barriers, stage)
            sums += product * scales[:, None]
        iteration += problem.steps
        _store(problem, sums, row, column)


@gluon.jit
def gems_scaled_matmul_warp_specialized(a, b, problem, STAGES: gl.constexpr):
    left = gl.allocate_shared_memory(a.dtype, [2 * STAGES, WGMMA_M, _SPAN], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [STAGES, _SPAN, _SPAN], b.layout)
    barriers = multistage.make_barriers(STAGES, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (left, right, barriers, problem, 0)),
            (_consumer, (left, right, barriers, problem, 1)),
            (_producer, (a, b, left, right, barriers, problem)),
        ],
        [4, 1],
        [232, 40],
    )


def _takes(p: PlanBuilder, out: Spec, a: Scaled, b: Scaled) -> bool:
    (_, m, k), n, span = a.values.shape, b.values.shape[1], _SPAN.value
    fills_gpu = m > 64 and 3 * cdiv(m, span) * cdiv(n, span) >= 2 * p.hardware.sm_count
    if not (p.capabilities.gluon and a.scales and b.scales and b.block == (span, span) and fills_gpu):
        return False
    shapes = (out.shape, b.values.shape[2], a.scales.shape, b.scales.shape)
    return (
        shapes == ((m, n), k, (1, m, cdiv(k, span)), (1, cdiv(n, span), cdiv(k, span)))
        and a.values.dtype is b.values.dtype is torch.float8_e4m3fn
        and a.scales.dtype is b.scales.dtype is torch.float32
        and has_tma_layout(a.values)
        and has_tma_layout(b.values)
        and out.strides[1] == 1
        and out.itemsize == 2
        and max(a.scales.extent, b.scales.extent) < 2**31
    )


def _multiply(p: PlanBuilder, out: Spec, a: Scaled, b: Scaled, bias: Spec | None) -> None:
    if bias or not _takes(p, out, a, b):
        return multiply_scaled(p, out, a, b, bias)
    assert a.scales and b.scales
    (_, m, k), n, span, sm_count = a.values.shape, out.shape[1], _SPAN.value, p.hardware.sm_count
    config = p.config("scaled_matmul_warp_specialized", dict(STAGES=6), m=m, n=n, k=k)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=span, element_bitwidth=8, rank=2)
    scalars = (m, cdiv(k, span), a.scales, *a.scales.strides[1:], b.scales, *b.scales.strides[1:])
    p.launch(
        gems_scaled_matmul_warp_specialized,
        min(sm_count, cdiv(m, span) * cdiv(n, span)),
        a=Descriptor(a.values.select(0, 0), (WGMMA_M.value, span), layout),
        b=Descriptor(b.values.select(0, 0), (span, span), layout),
        problem=Problem(out, out.strides[0], n, *map(Opaque, scalars)),
        num_warps=4,
        **config,
    )


override("flag_gems::scaled_matmul", vendor="nvidia", arch="hopper")(partial(plan_dense, multiply=_multiply))
