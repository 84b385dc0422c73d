"""Hopper's warp-specialized matmul: out = epilogue(a @ b), for `mm`, `addmm`, `bmm`, `_scaled_mm` and `_grouped_mm`.

It follows CUTLASS's persistent warp-specialized GEMMs. There is one program for each SM, and it takes tiles of the
result from `scheduler`. Within a program:

- A producer warp fills a multistage buffer in shared memory with TMA loads, one step of K to a stage.
- Two or three consumer warpgroups multiply each stage with asynchronous wgmma, and release it through an mbarrier.
  They either cooperate, each on its own 64-row subtiles of one tile, or play ping-pong with a whole tile each. So one
  can keep the tensor cores busy while another stores its tile or promotes its fp8 accumulator.
- A consumer applies the epilogue, and writes its rows with TMA stores: see `store`.

A last wave that would leave SMs idle is split along K among them: see `stream_k`.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import (
    fence_async_shared,
    gl,
    mbarrier,
    sync_warpgroup,
    tma_load,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from flag_gems.runtime.planning.operands import Descriptor, Opaque
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.blocks import as_matrix, coordinates
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.scheduler import find_window, first_cursor
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.store import finish_tile, prefetch_epilogue
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


class SharedMemory(NamedTuple):
    a: gl.shared_memory_descriptor  # a buffer for each subtile of each stage
    b: gl.shared_memory_descriptor  # one for each stage
    out: gl.shared_memory_descriptor  # `T.buffers` for each consumer
    pingpong: gl.shared_memory_descriptor  # an mbarrier for each consumer, which says that it is its turn
    barriers: multistage.Barriers  # of the stages


class Product(NamedTuple):
    """It continues the K loop of the product before it, whose layouts it shares."""

    a: Descriptor
    b: Descriptor
    offset: Opaque  # the K of that product, in whole steps


@gluon.jit
def make_buffers(source, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)


@gluon.jit
def load_block(source, plane, row, column, full, buffer, TRANSPOSED: gl.constexpr):
    if TRANSPOSED:
        row, column = column, row
    tma_load(source, coordinates(source, plane, row, column), full, buffer)


@gluon.jit
def _begin(work, M, N, SCHEDULE: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr):
    """Schedules the first tile, and waits for the previous kernel. Group offsets must be read after that wait."""
    if T.grouped:
        BEGIN()
    tile, cursor = SCHEDULE(work, gl.program_id(0), first_cursor(), M, N, T)
    # The condition always holds. Without it the compiler moves the scheduler's divisions behind the wait.
    if not T.grouped and (tile.row | tile.column) >= 0:
        BEGIN()
    return tile, cursor


@gluon.jit
def _load_step(smem, a, b, later, NEXT: gl.constexpr, tile, plane, k, stage, full, T: gl.constexpr):
    """From `a` and `b`, unless `k` lies beyond them, in product number `NEXT` of `later` or after it."""
    SUBTILES: gl.constexpr = T.block_m // WGMMA_M
    if later is not False and NEXT < len(later) and k >= later[NEXT].offset:
        product = later[NEXT]
        _load_step(smem, product.a, product.b, later, NEXT + 1, tile, plane, k - product.offset, stage, full, T)
    else:
        load_block(b, plane, k, tile.column, full, smem.b.index(stage), T.b_transposed)
        for subtile in gl.static_range(SUBTILES):
            buffer = smem.a.index(stage * SUBTILES + subtile)
            load_block(a, plane, tile.row + subtile * WGMMA_M, k, full, buffer, T.a_transposed)


@gluon.jit
def _producer(smem, a, b, later, work, M, N, SCHEDULE: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr):
    SUBTILES: gl.constexpr = T.block_m // WGMMA_M
    number = gl.program_id(0)
    iteration = 0
    tile, cursor = _begin(work, M, N, SCHEDULE, T, BEGIN)
    while tile.steps >= 0:
        for step in range(tile.steps):
            plane, k = tile.plane, tile.k + step * T.block_k
            if T.windows:
                plane, k = find_window(k, tile.end, T.block_k)
            stage, full = multistage.producer_acquire(
                smem.barriers, iteration + step, SUBTILES * a.block_type.nbytes + b.block_type.nbytes
            )
            _load_step(smem, a, b, later, 0, tile, plane, k, stage, full, T)
        iteration += tile.steps
        number += gl.num_programs(0)
        tile, cursor = SCHEDULE(work, number, cursor, M, N, T)


@gluon.jit
def issue_wgmma(smem, stage, subtile, into, use_acc, T: gl.constexpr):
    left = as_matrix(smem.a, stage * (T.block_m // WGMMA_M) + subtile, T.a_transposed)
    return warpgroup_mma(left, as_matrix(smem.b, stage, T.b_transposed), into, use_acc=use_acc, is_async=True)


@gluon.jit
def zero_accumulator(T: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.block_n, T.block_k // 4])
    return gl.zeros([WGMMA_M, T.block_n], gl.float32, layout)


@gluon.jit
def _wait_for(pending, OUTSTANDING: gl.constexpr):
    if len(pending) == 1:
        return (warpgroup_mma_wait(OUTSTANDING, deps=pending),)
    else:
        return warpgroup_mma_wait(OUTSTANDING, deps=pending)


@gluon.jit
def _main_loop(smem, iteration, steps, first_subtile, CONSUMER: gl.constexpr, T: gl.constexpr):
    """A tile's K loop, with one step's wgmma kept in flight. Returns an accumulator for each subtile."""
    acc = (zero_accumulator(T),) * T.subtiles
    previous = 0
    for step in range(steps):
        stage = multistage.consumer_wait(smem.barriers, iteration + step)
        pending = ()
        for subtile in gl.static_range(T.subtiles):
            pending += (issue_wgmma(smem, stage, first_subtile + subtile, acc[subtile], step > 0, T),)
        acc = _wait_for(pending, T.subtiles)
        multistage.consumer_release(smem.barriers, previous, step > 0)
        previous = stage
    if T.pingpong:
        sync_warpgroup()  # all warps have seen this turn, even if it had no steps
        mbarrier.arrive(smem.pingpong.index(1 - CONSUMER))
    acc = _wait_for(acc, 0)
    multistage.consumer_release(smem.barriers, previous, steps > 0)
    return acc


@gluon.jit
def _main_loop_promoted(smem, iteration, steps, first_subtile, T: gl.constexpr):
    """For fp8: adds each step's result to float32 registers, as the tensor cores' accumulator keeps fewer bits."""
    acc = (zero_accumulator(T),) * T.subtiles
    step_acc = zero_accumulator(T)
    for step in range(steps):
        stage = multistage.consumer_wait(smem.barriers, iteration + step)
        promoted = ()
        for subtile in gl.static_range(T.subtiles):
            step_acc = warpgroup_mma_wait(
                0, deps=[issue_wgmma(smem, stage, first_subtile + subtile, step_acc, False, T)]
            )
            if subtile == T.subtiles - 1:
                multistage.consumer_release(smem.barriers, stage)
            promoted += (acc[subtile] + step_acc,)
        acc = promoted
    return acc


@gluon.jit
def _consumer(
    smem, out, ragged, partials, epilogue, work, M, N,
    SCHEDULE: gl.constexpr, CONSUMER: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr,
):  # fmt: skip
    number = gl.program_id(0)
    iteration, count = 0, 0
    tile, cursor = _begin(work, M, N, SCHEDULE, T, BEGIN)
    while tile.steps >= 0:
        if not T.pingpong or count & 1 == CONSUMER:
            prefetch_epilogue(epilogue, tile, M, N, T)
            if T.pingpong:
                # An mbarrier's phase is one bit, so wait until the other consumer has seen its last stage.
                mbarrier.wait(smem.pingpong.index(CONSUMER), (count - 1) >> 1 & 1)
            if T.promoted:
                acc = _main_loop_promoted(smem, iteration, tile.steps, CONSUMER * T.subtiles, T)
            else:
                acc = _main_loop(smem, iteration, tile.steps, 0 if T.pingpong else CONSUMER * T.subtiles, CONSUMER, T)
            finish_tile(smem, out, ragged, partials, epilogue, work, tile, acc, M, N, CONSUMER, T)
        iteration += tile.steps
        count += 1
        number += gl.num_programs(0)
        tile, cursor = SCHEDULE(work, number, cursor, M, N, T)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["work", "M"])
def gems_matmul_warp_specialized(
    out, ragged, partials, a, b, later, epilogue, work, M, N,
    SCHEDULE: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr,
):  # fmt: skip
    """`out`, `a` and `b` are TMA descriptors. `T` is a `launch.Tiling`, and `SCHEDULE` the scheduler for `work`.

    `later` are `Product`s to add. It, `ragged`, `partials` and `epilogue` are False where they do not apply.
    """
    pingpong = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for consumer in gl.static_range(2 * T.pingpong):
        mbarrier.init(pingpong.index(consumer), count=1)
    smem = SharedMemory(
        make_buffers(a, T.stages * T.block_m // WGMMA_M),
        make_buffers(b, T.stages),
        make_buffers(out, T.consumers * T.buffers),
        pingpong,
        multistage.make_barriers(T.stages, 1 if T.pingpong else T.consumers),
    )
    fence_async_shared()
    if T.consumers == 2:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, ragged, partials, epilogue, work, M, N, SCHEDULE, 0, T, BEGIN)),
                (_consumer, (smem, out, ragged, partials, epilogue, work, M, N, SCHEDULE, 1, T, BEGIN)),
                (_producer, (smem, a, b, later, work, M, N, SCHEDULE, T, BEGIN)),
            ],
            [4, 1],  # the warps of each partition after the first
            [232, 40],  # and their registers per thread
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, ragged, partials, epilogue, work, M, N, SCHEDULE, 0, T, BEGIN)),
                (_consumer, (smem, out, ragged, partials, epilogue, work, M, N, SCHEDULE, 1, T, BEGIN)),
                (_consumer, (smem, out, ragged, partials, epilogue, work, M, N, SCHEDULE, 2, T, BEGIN)),
                (_producer, (smem, a, b, later, work, M, N, SCHEDULE, T, BEGIN)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
