"""dK and dV of attention's backward pass on Hopper: FlashAttention-2's formulas, in FlashAttention-3's style.

    P = exp(S - lse);  dP = dO V^T;  dS = P * (dP - delta);  dK = scale * dS^T Q;  dV = P^T dO

In a persistent, warp-specialised program, two consumer warpgroups each keep 64 rows of K and V. A producer warp streams
Q, dO and the dQ kernel's `stats` with TMA loads, for every head of the GQA group.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.attention import online_softmax
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_load, warpgroup_mma, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import pipeline
from flag_gems.vendors.nvidia.hopper.ops.attention.backward_buffers import (
    CONSUMERS,
    allocate,
    issue_wgmma,
    load_resident,
    resident_operands,
)
from flag_gems.vendors.nvidia.hopper.ops.attention.pipeline import accumulator_layout, stage_tile
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


class KeySizes(NamedTuple):
    high: int  # as in `pipeline.Sizes`
    queries: int
    group: int
    length: int  # of each row of `stats`


class RowStats(NamedTuple):
    offsets: gl.shared_memory_descriptor  # [STAGES, BLOCK_M]: the logsumexp, in base-2 units
    deltas: gl.shared_memory_descriptor


@gluon.jit
def _work_item(smem, order, wave, high, queries):
    """(batch, KV head, first key, first tile of queries, tile after the last) of a work item."""
    BLOCK_M: gl.constexpr = smem.streamed.shape[3]
    batch, kv_head, rank = pipeline.find_item(order, wave)
    first = rank * (CONSUMERS * WGMMA_M)
    stop = gl.cdiv(queries, BLOCK_M)
    return batch, kv_head, first, gl.minimum(gl.maximum(first - high, 0) // BLOCK_M, stop), stop


@gluon.jit
def _producer(smem, row_stats, stats, grad_out, q, k, v, order, sizes):
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + 2 * stats.block_type.nbytes
    high, queries, group, length = sizes.high, sizes.queries, sizes.group, sizes.length
    iteration = 0
    for wave in range(pipeline.count_items(order)):
        batch, kv_head, first, start, stop = _work_item(smem, order, wave, high, queries)
        load_resident(smem, k, v, wave, batch, kv_head, first)
        for tile in range(start, stop):
            m = tile * smem.streamed.shape[3]
            for head in range(kv_head * group, kv_head * group + group):
                stage, mbar = multistage.producer_acquire(smem.streamed_barriers, iteration, BYTES)
                tma_load(q, [batch, head, m, 0], mbar, smem.streamed.index(stage))
                tma_load(grad_out, [batch, head, m, 0], mbar, smem.streamed_partner.index(stage))
                at = (batch * order.heads * group + head) * 2 * length + m
                tma_load(stats, [at], mbar, row_stats.offsets.index(stage))
                tma_load(stats, [at + length], mbar, row_stats.deltas.index(stage))
                iteration += 1


@gluon.jit
def _step(
    smem, row_stats, scoring, k, v, dk, dv, iteration, limits, needs_mask,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    """Tiles are (keys, queries). `limits` has, for each key, the first column (query) that sees it."""
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, accumulator_layout(smem.streamed.shape[3]))
    stage = multistage.consumer_wait(smem.streamed_barriers, iteration)
    pipeline.pingpong_wait(WARPGROUP, PINGPONG)
    pending_s = issue_wgmma(k, smem.streamed, stage)
    pending_dp = issue_wgmma(v, smem.streamed_partner, stage)
    pipeline.pingpong_signal(1 - WARPGROUP, PINGPONG)
    offset = row_stats.offsets.index(stage).load(BY_COLUMN)
    s = warpgroup_mma_wait(1, deps=[pending_s])
    p = online_softmax.exp_scores(s, scoring, offset[None, :])
    if needs_mask:
        p = gl.where(pipeline.left_of(s, limits), 0.0, p)
    delta = row_stats.deltas.index(stage).load(BY_COLUMN)
    dp = warpgroup_mma_wait(0, deps=[pending_dp])
    ds = pipeline.as_operand(p * (dp - delta[None, :]), smem.streamed)
    p_operand = pipeline.as_operand(p, smem.streamed)
    pending_dv = warpgroup_mma(p_operand, stage_tile(smem.streamed_partner, stage), dv, is_async=True)
    pending_dk = warpgroup_mma(ds, stage_tile(smem.streamed, stage), dk, is_async=True)
    dk, dv, p_operand, ds = warpgroup_mma_wait(0, deps=[pending_dk, pending_dv, p_operand, ds])
    multistage.consumer_release(smem.streamed_barriers, stage)
    return dk, dv


@gluon.jit
def _consumer(
    smem, row_stats, grad_k, grad_v, scoring, order, sizes,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    BLOCK_M: gl.constexpr = smem.streamed.shape[3]
    WIDTH: gl.constexpr = smem.streamed.shape[4]
    high, queries, group = sizes.high, sizes.queries, sizes.group
    pipeline.begin(WARPGROUP, CONSUMERS, PINGPONG)
    iteration = 0
    for wave in range(pipeline.count_items(order)):
        batch, kv_head, first, start, stop = _work_item(smem, order, wave, high, queries)
        first += WARPGROUP * WGMMA_M
        limits = first - high + gl.arange(0, WGMMA_M, gl.SliceLayout(1, accumulator_layout(BLOCK_M)))
        masked = (gl.minimum(gl.cdiv(gl.maximum(first + WGMMA_M - 1 - high, 0), BLOCK_M), stop) - start) * group
        count = (stop - start) * group  # steps, of which the first `masked` cross the causal diagonal

        resident_stage = multistage.consumer_wait(smem.resident_barriers, wave * CONSUMERS + WARPGROUP)
        k, v = resident_operands(smem, resident_stage, IN_REGISTERS)
        dk = gl.zeros([WGMMA_M, WIDTH], gl.float32, accumulator_layout(WIDTH))
        dv = gl.zeros([WGMMA_M, WIDTH], gl.float32, accumulator_layout(WIDTH))
        member, limits = 0, limits - start * BLOCK_M  # `member`: the head within the GQA group
        for step in range(count):
            dk, dv = _step(
                smem, row_stats, scoring, k, v, dk, dv, iteration + step, limits, step < masked, WARPGROUP, PINGPONG
            )
            member = gl.where(member + 1 == group, 0, member + 1)
            limits -= gl.where(member == 0, BLOCK_M, 0)
        iteration += count
        if not IN_REGISTERS:
            multistage.consumer_release(smem.resident_barriers, resident_stage)
        pipeline.store_tile(grad_v, smem.result, WARPGROUP, batch, kv_head, first, dv)
        pipeline.store_tile(grad_k, smem.result, WARPGROUP, batch, kv_head, first, dk * scoring.scale.to(gl.float32))
    pipeline.finish(WARPGROUP, PINGPONG)


@gluon.jit(do_not_specialize=["order", "sizes"])
def gems_attention_backward_keys_specialised(
    grad_k, grad_v, stats, grad_out, q, k, v, scoring, order, sizes,
    STAGES: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    smem = allocate(k, q, STAGES)
    offsets = gl.allocate_shared_memory(gl.float32, [STAGES, stats.block_shape[0]], stats.layout)
    deltas = gl.allocate_shared_memory(gl.float32, [STAGES, stats.block_shape[0]], stats.layout)
    row_stats = RowStats(offsets, deltas)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (smem, row_stats, grad_k, grad_v, scoring, order, sizes, 0, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, row_stats, grad_k, grad_v, scoring, order, sizes, 1, PINGPONG, IN_REGISTERS)),
            (_producer, (smem, row_stats, stats, grad_out, q, k, v, order, sizes)),
        ],
        [4, 1],
        [240, 24],
    )
