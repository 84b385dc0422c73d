"""The forward pass on Hopper: out = softmax(scale * Q K^T) V, by FlashAttention-3 (Shah et al., 2024).

A persistent, warp-specialised program takes 64 queries for each of its two or three consumer warpgroups. A producer
warp streams K and V with TMA loads. A warpgroup computes one tile's online softmax while its wgmma of the previous
tile's P V runs, and ping-pong scheduling overlaps the warpgroups with each other.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.attention import online_softmax, scores, tiles
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_load, warpgroup_mma, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import pipeline
from flag_gems.vendors.nvidia.hopper.ops.attention.pipeline import accumulator_layout, operand_layout, stage_tile
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M, Barriers


class SharedStorage(NamedTuple):
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    out: gl.shared_memory_descriptor
    q_barriers: Barriers
    k_barriers: Barriers
    v_barriers: Barriers


@gluon.jit
def _work_item(smem, order, wave, high, keys):
    """(batch, head, first query, tiles of keys) of a work item. There is at least one tile, even if all masked."""
    BLOCK_M: gl.constexpr = smem.q.shape[0] * WGMMA_M
    batch, head, rank = pipeline.find_item(order, wave)
    first = (order.tiles - 1 - rank) * BLOCK_M
    return batch, head, first, gl.cdiv(gl.maximum(gl.minimum(first + BLOCK_M + high, keys), 1), smem.k.shape[3])


@gluon.jit
def _producer(smem, q, k, v, order, sizes):
    CONSUMERS: gl.constexpr = smem.q.shape[0]
    high, keys, group = sizes.high, sizes.keys, sizes.group
    iteration = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _work_item(smem, order, wave, high, keys)
        kv_head = head // group
        for step in range(count):
            n = (count - 1 - step) * smem.k.shape[3]  # backwards, so that the tiles with a mask come first
            stage, mbar = multistage.producer_acquire(smem.k_barriers, iteration, k.block_type.nbytes)
            tma_load(k, [batch, kv_head, n, 0], mbar, smem.k.index(stage))
            if step == 0:
                for consumer in gl.static_range(CONSUMERS):
                    stage, mbar = multistage.producer_acquire(
                        smem.q_barriers, wave * CONSUMERS + consumer, q.block_type.nbytes
                    )
                    tma_load(q, [batch, head, first + consumer * WGMMA_M, 0], mbar, smem.q.index(stage))
            stage, mbar = multistage.producer_acquire(smem.v_barriers, iteration, v.block_type.nbytes)
            tma_load(v, [batch, kv_head, n, 0], mbar, smem.v.index(stage))
            iteration += 1


@gluon.jit
def _issue_qk(smem, q, stage, into):
    """Starts the wgmma of S = Q K^T, which overwrites the registers of `into`."""
    return warpgroup_mma(q, stage_tile(smem.k, stage).permute([1, 0]), into, use_acc=False, is_async=True)


@gluon.jit
def _step(
    smem, scoring, q, p, row_max, row_sum, acc, v_stage, iteration, limits, n,
    needs_mask, WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    """Computes this iteration's P, and meanwhile adds P V to `acc` for the previous iteration's `p`."""
    p_operand = pipeline.as_operand(p, smem.v)
    k_stage = multistage.consumer_wait(smem.k_barriers, iteration)
    pipeline.pingpong_wait(WARPGROUP, PINGPONG)
    pending_s = _issue_qk(smem, q, k_stage, p)
    pending_acc = warpgroup_mma(p_operand, stage_tile(smem.v, v_stage), acc, is_async=True)
    pipeline.pingpong_signal((WARPGROUP + 1) % smem.q.shape[0], PINGPONG)
    s = warpgroup_mma_wait(1, deps=[pending_s])
    multistage.consumer_release(smem.k_barriers, k_stage)
    if needs_mask:
        s = gl.where(pipeline.left_of(s, limits - n), s, -scores.INF)
    s, rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
    # This wait is a loop, which keeps ptxas from moving the wgmma wait below ahead of the softmax.
    next_stage = multistage.consumer_wait(smem.v_barriers, iteration)
    acc, p_operand = warpgroup_mma_wait(0, deps=[pending_acc, p_operand])
    multistage.consumer_release(smem.v_barriers, v_stage)
    acc = acc * gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return s, row_max, row_sum, acc, next_stage


@gluon.jit
def _consumer(
    smem, out, lse, scoring, order, sizes, lse_format,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    CONSUMERS: gl.constexpr = smem.q.shape[0]
    BLOCK_N: gl.constexpr = smem.k.shape[3]
    WIDTH: gl.constexpr = smem.v.shape[4]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    high, queries, keys = sizes.high, sizes.queries, sizes.keys
    pipeline.begin(WARPGROUP, CONSUMERS, PINGPONG)
    iteration = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _work_item(smem, order, wave, high, keys)
        first += WARPGROUP * WGMMA_M
        rows = first + gl.arange(0, WGMMA_M, BY_ROW)
        limits = gl.minimum(rows + high + 1, keys)
        unmasked = gl.maximum(gl.minimum(first + high + 1, keys), 0) // BLOCK_N  # tiles that need no mask

        q_stage = multistage.consumer_wait(smem.q_barriers, wave * CONSUMERS + WARPGROUP)
        if IN_REGISTERS:
            q = stage_tile(smem.q, WARPGROUP).load(operand_layout(BLOCK_N))
            fence_async_shared()
            multistage.consumer_release(smem.q_barriers, q_stage)
        else:
            q = stage_tile(smem.q, WARPGROUP)
        k_stage = multistage.consumer_wait(smem.k_barriers, iteration)
        s = gl.zeros([WGMMA_M, BLOCK_N], gl.float32, accumulator_layout(BLOCK_N))
        s = warpgroup_mma_wait(0, deps=[_issue_qk(smem, q, k_stage, s)])
        multistage.consumer_release(smem.k_barriers, k_stage)
        row_max = gl.full([WGMMA_M], online_softmax.FLOAT32_MIN, gl.float32, BY_ROW)
        row_sum = gl.zeros([WGMMA_M], gl.float32, BY_ROW)
        s = gl.where(pipeline.left_of(s, limits - (count - 1) * BLOCK_N), s, -scores.INF)
        p, _, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
        v_stage = multistage.consumer_wait(smem.v_barriers, iteration)
        acc = gl.zeros([WGMMA_M, WIDTH], gl.float32, accumulator_layout(WIDTH))
        for step in range(1, count):
            tile = count - 1 - step
            p, row_max, row_sum, acc, v_stage = _step(
                smem, scoring, q, p, row_max, row_sum, acc, v_stage, iteration + step, limits, tile * BLOCK_N,
                tile >= unmasked, WARPGROUP, PINGPONG,
            )  # fmt: skip
        iteration += count
        if not IN_REGISTERS:
            multistage.consumer_release(smem.q_barriers, q_stage)

        p_operand = pipeline.as_operand(p, smem.v)
        pending_acc = warpgroup_mma(p_operand, stage_tile(smem.v, v_stage), acc, is_async=True)
        norm, logsumexp = online_softmax.finish(row_max, row_sum, lse_format, True)
        if lse is not False:
            logsumexp = gl.where(rows < queries, logsumexp, scores.INF)
            gl.store(tiles.row_address(lse, batch, head, rows), logsumexp, rows < lse.length)
        acc, p_operand = warpgroup_mma_wait(0, deps=[pending_acc, p_operand])
        multistage.consumer_release(smem.v_barriers, v_stage)
        acc = acc * gl.convert_layout(norm, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
        pipeline.store_tile(out, smem.out, WARPGROUP, batch, head, first, acc)
    pipeline.finish(WARPGROUP, PINGPONG)


@gluon.jit(do_not_specialize=["order", "sizes"])
def gems_attention_forward_specialised(
    out, lse, q, k, v, scoring, order, sizes, lse_format,
    CONSUMERS: gl.constexpr, STAGES: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    """With `IN_REGISTERS`, Q stays in registers and not in shared memory."""
    smem = SharedStorage(
        pipeline.make_buffers(q, CONSUMERS),
        pipeline.make_buffers(k, STAGES),
        pipeline.make_buffers(v, STAGES),
        pipeline.make_buffers(out, CONSUMERS),
        multistage.make_barriers(CONSUMERS, 1),
        multistage.make_barriers(STAGES, CONSUMERS),
        multistage.make_barriers(STAGES, CONSUMERS),
    )
    fence_async_shared()
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, lse, scoring, order, sizes, lse_format, 0, PINGPONG, IN_REGISTERS)),
                (_consumer, (smem, out, lse, scoring, order, sizes, lse_format, 1, PINGPONG, IN_REGISTERS)),
                (_producer, (smem, q, k, v, order, sizes)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, lse, scoring, order, sizes, lse_format, 0, PINGPONG, IN_REGISTERS)),
                (_consumer, (smem, out, lse, scoring, order, sizes, lse_format, 1, PINGPONG, IN_REGISTERS)),
                (_consumer, (smem, out, lse, scoring, order, sizes, lse_format, 2, PINGPONG, IN_REGISTERS)),
                (_producer, (smem, q, k, v, order, sizes)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
