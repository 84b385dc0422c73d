"""The forward pass on Hopper: out = softmax(scale * Q K^T) V, by FlashAttention-3 (Shah et al., 2024).

A persistent, warp-specialised program takes 64 queries for each of its two or three consumer warpgroups. A producer
warp streams K and V with TMA loads. A warpgroup computes one tile's online softmax while its wgmma of the previous
tile's P V runs, and ping-pong scheduling overlaps the warpgroups with each other.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.attention import dropout_mask, online_softmax, scores
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import parts, pipeline, work_items
from flag_gems.vendors.nvidia.hopper.ops.attention.parts import accumulator_layout, operand_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M, Barriers


class SharedStorage(NamedTuple):
    q: tuple[gl.shared_memory_descriptor, ...]
    k: tuple[gl.shared_memory_descriptor, ...]
    v: tuple[gl.shared_memory_descriptor, ...]
    out: tuple[gl.shared_memory_descriptor, ...]
    q_barriers: Barriers
    k_barriers: Barriers
    v_barriers: Barriers


@gluon.jit
def _load(source, buffers, barriers, iteration, origin, head, row):
    LAST: gl.constexpr = buffers[len(buffers) - 1].shape[-1]
    BYTES: gl.constexpr = parts.tile_bytes(buffers[0].shape[-2], buffers[0].shape[-1], LAST, len(buffers))
    stage, mbar = multistage.producer_acquire(barriers, iteration, BYTES)
    parts.load_tile(source, buffers, stage, mbar, origin, head, row)


@gluon.jit
def _producer(smem, q, k, v, window, work):
    CONSUMERS: gl.constexpr = smem.q[0].shape[0]
    BLOCK_N: gl.constexpr = smem.k[0].shape[-2]
    iteration, done = 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, CONSUMERS * WGMMA_M, False)
        if work_items.is_used(item, work):
            start, count = work_items.key_tiles(item, window, CONSUMERS * WGMMA_M, BLOCK_N)
            count = gl.maximum(count, 1)
            kv_head = item.head // work.sizes.group
            for step in range(count):
                row = item.k_row + start + (count - 1 - step) * BLOCK_N
                _load(k, smem.k, smem.k_barriers, iteration, item.k_origin, kv_head, row)
                if step == 0:
                    for consumer in gl.static_range(CONSUMERS):
                        q_row = item.q_row + item.first + consumer * WGMMA_M
                        _load(q, smem.q, smem.q_barriers, done * CONSUMERS + consumer, item.q_origin, item.head, q_row)
                _load(v, smem.v, smem.v_barriers, iteration, item.k_origin, kv_head, row)
                iteration += 1
            done += 1


@gluon.jit
def _softmax(s, scoring, window, dropout, dropout_key, item, first, n, row_max, row_sum):
    s = pipeline.mask_keys(pipeline.score(s, scoring, item, first, n), window, item, first, n, -scores.INF)
    p, rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
    if dropout is not False:
        rows, columns = pipeline.indices(p, first, n)
        p = dropout_mask.apply(p, dropout, dropout_key, rows, columns)
    return p, rescale, row_max, row_sum


@gluon.jit
def _attend(
    smem, out, lse, scoring, window, dropout, sinks, work, lse_format, item, done, iteration,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    """One warpgroup's share of an item. Returns the number of tiles of keys, at least one even if all are masked."""
    CONSUMERS: gl.constexpr = smem.q[0].shape[0]
    BLOCK_N: gl.constexpr = smem.k[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    start, count = work_items.key_tiles(item, window, CONSUMERS * WGMMA_M, BLOCK_N)
    count = gl.maximum(count, 1)
    first = item.first + WARPGROUP * WGMMA_M
    dropout_key = dropout_mask.new_key(dropout, item.sequence * work.order.heads + item.head)

    q_stage = multistage.consumer_wait(smem.q_barriers, done * CONSUMERS + WARPGROUP)
    if IN_REGISTERS:
        q = (parts.stage_tile(smem.q[0], WARPGROUP).load(operand_layout(BLOCK_N)),)
        fence_async_shared()
        multistage.consumer_release(smem.q_barriers, q_stage)
    else:
        q = parts.stage_tiles(smem.q, WARPGROUP)
    k_stage = multistage.consumer_wait(smem.k_barriers, iteration)
    s = warpgroup_mma_wait(0, deps=[parts.issue_scores(q, smem.k, k_stage, parts.zero_tile(BLOCK_N))])
    multistage.consumer_release(smem.k_barriers, k_stage)
    row_max = gl.full([WGMMA_M], online_softmax.FLOAT32_MIN, gl.float32, BY_ROW)
    row_sum = gl.zeros([WGMMA_M], gl.float32, BY_ROW)
    n = start + (count - 1) * BLOCK_N  # backwards, so that the tiles under a causal mask come first
    p, _, row_max, row_sum = _softmax(s, scoring, window, dropout, dropout_key, item, first, n, row_max, row_sum)
    v_stage = multistage.consumer_wait(smem.v_barriers, iteration)
    acc = parts.zeros(smem.v)
    for step in range(1, count):  # computes this tile's P, and meanwhile adds P V for the one before
        n -= BLOCK_N
        p_operand = parts.as_operand(p, smem.v)
        k_stage = multistage.consumer_wait(smem.k_barriers, iteration + step)
        pipeline.pingpong_wait(WARPGROUP, PINGPONG)
        pending_s = parts.issue_scores(q, smem.k, k_stage, p)
        pending_acc = parts.issue_products(p_operand, smem.v, v_stage, acc)
        pipeline.pingpong_signal((WARPGROUP + 1) % CONSUMERS, PINGPONG)
        p = warpgroup_mma_wait(len(smem.v), deps=[pending_s])
        multistage.consumer_release(smem.k_barriers, k_stage)
        p, rescale, row_max, row_sum = _softmax(
            p, scoring, window, dropout, dropout_key, item, first, n, row_max, row_sum
        )
        # This wait is a loop, which keeps ptxas from moving the wgmma wait below ahead of the softmax.
        next_stage = multistage.consumer_wait(smem.v_barriers, iteration + step)
        acc = parts.wait_products(pending_acc, p_operand)
        multistage.consumer_release(smem.v_barriers, v_stage)
        acc, v_stage = parts.scale_rows(acc, rescale), next_stage
    if not IN_REGISTERS:
        multistage.consumer_release(smem.q_barriers, q_stage)

    last_operand = parts.as_operand(p, smem.v)
    last_pending = parts.issue_products(last_operand, smem.v, v_stage, acc)
    norm, logsumexp = online_softmax.finish_with_sink(row_max, row_sum, sinks, item.head, lse_format, scoring.plain)
    if lse is not False:
        rows = first + gl.arange(0, WGMMA_M, BY_ROW)
        online_softmax.store_lse(lse, work, item.batch, item.head, item.q_start, rows, item.queries, logsumexp)
    acc = parts.wait_products(last_pending, last_operand)
    multistage.consumer_release(smem.v_barriers, v_stage)
    parts.store_tile(out, smem.out, WARPGROUP, item.q_origin, item.head, item.q_row + first, acc, norm)
    return count


@gluon.jit
def _consumer(
    smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    CONSUMERS: gl.constexpr = smem.q[0].shape[0]
    pipeline.begin(WARPGROUP, CONSUMERS, PINGPONG)
    iteration, done = 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, CONSUMERS * WGMMA_M, False)
        if work_items.is_used(item, work):
            iteration += _attend(
                smem, out, lse, scoring, window, dropout, sinks, work, lse_format, item, done,
                iteration, WARPGROUP, PINGPONG, IN_REGISTERS,
            )  # fmt: skip
            done += 1
    pipeline.finish(WARPGROUP, PINGPONG)


@gluon.jit(do_not_specialize=["sinks", "work"])
def gems_attention_forward_specialised(
    out, lse, inputs, scoring, window, dropout, sinks, work, lse_format,
    QK_PARTS: gl.constexpr, V_PARTS: gl.constexpr, CONSUMERS: gl.constexpr, STAGES: gl.constexpr,
    PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    """With `IN_REGISTERS`, Q stays in registers and not in shared memory."""
    q, k, v = inputs
    smem = SharedStorage(
        parts.make_buffers(q, QK_PARTS, CONSUMERS),
        parts.make_buffers(k, QK_PARTS, STAGES),
        parts.make_buffers(v, V_PARTS, STAGES),
        parts.make_buffers(out, len(out), CONSUMERS),
        multistage.make_barriers(CONSUMERS, 1),
        multistage.make_barriers(STAGES, CONSUMERS),
        multistage.make_barriers(STAGES, CONSUMERS),
    )
    fence_async_shared()
    # fmt: off
    if CONSUMERS == 2:
        gl.warp_specialize([
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         0, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         1, PINGPONG, IN_REGISTERS)),
            (_producer, (smem, q, k, v, window, work)),
        ], [4, 1], [232, 40])
    else:
        gl.warp_specialize([
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         0, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         1, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         2, PINGPONG, IN_REGISTERS)),
            (_producer, (smem, q, k, v, window, work)),
        ], [4, 4, 1], [160, 160, 32])
    # fmt: on
