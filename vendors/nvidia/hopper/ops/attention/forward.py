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
from flag_gems.vendors.nvidia.hopper.ops.attention import bias_tiles, dropout_tiles, parts, pipeline, work_items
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
    bias: bias_tiles.BiasBuffers | tuple[()]


@gluon.jit
def _load(source, buffers, barriers, iteration, origin, head, row):
    LAST: gl.constexpr = buffers[len(buffers) - 1].shape[-1]
    BYTES: gl.constexpr = parts.tile_bytes(buffers[0].shape[-2], buffers[0].shape[-1], LAST, len(buffers))
    stage, mbar = multistage.producer_acquire(barriers, iteration, BYTES)
    parts.load_tile(source, buffers, stage, mbar, origin, head, row)


@gluon.jit
def _producer(smem, q, k, v, bias, window, work):
    CONSUMERS: gl.constexpr = smem.q[0].shape[0]
    BLOCK_N: gl.constexpr = smem.k[0].shape[-2]
    iteration, done, reads = 0, 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, CONSUMERS * WGMMA_M, False)
        if work_items.is_used(item, work):
            start, count = work_items.key_tiles(item, window, work, CONSUMERS * WGMMA_M, BLOCK_N)
            count = gl.maximum(count, 1)
            kv_head = item.head // work.sizes.group
            for step in range(count):
                n = start + (count - 1 - step) * BLOCK_N
                row = item.k_row + n
                _load(k, smem.k, smem.k_barriers, iteration, item.k_origin, kv_head, row)
                if step == 0:
                    for consumer in gl.static_range(CONSUMERS):
                        q_row = item.q_row + item.first + consumer * WGMMA_M
                        _load(q, smem.q, smem.q_barriers, done * CONSUMERS + consumer, item.q_origin, item.head, q_row)
                reads = bias_tiles.load(bias, smem.bias, reads, item, item.head, n, False)
                _load(v, smem.v, smem.v_barriers, iteration, item.k_origin, kv_head, row)
                iteration += 1
            done += 1


@gluon.jit
def _softmax(s, smem, scoring, window, dropout, drawn, item, n, state, WARPGROUP: gl.constexpr):
    """(P, the factor for the earlier tiles, the new `state`), which is (row_max, row_sum, the mask's tiles read)."""
    row_max, row_sum, reads = state
    first = item.first + WARPGROUP * WGMMA_M
    if len(smem.bias) > 0 and not bias_tiles.is_read(item, n, item.keys, s.shape[1]):
        s = pipeline.mask_keys(s, window, item, first, n, -scores.INF)
        p, rescale, row_max, row_sum = bias_tiles.unbiased_step(s, scoring, row_max, row_sum)
    else:
        if len(smem.bias) > 0:
            s, reads = bias_tiles.add(s, scoring, smem.bias, reads, WARPGROUP, False), reads + 1
        else:
            s = pipeline.score(s, scoring, item, first, n)
        s = pipeline.mask_keys(s, window, item, first, n, -scores.INF)
        p, rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
    if dropout is not False:
        p = gl.where(dropout_tiles.is_kept(p, dropout, drawn, first, n, False), p, 0.0)
    return p, rescale, (row_max, row_sum, reads)


@gluon.jit
def _attend(
    smem, out, lse, scoring, window, dropout, sinks, work, lse_format, item, counts,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    """One warpgroup's share of an item. Returns the new `iteration` and `reads`. It takes at least one tile."""
    CONSUMERS: gl.constexpr = smem.q[0].shape[0]
    BLOCK_N: gl.constexpr = smem.k[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    done, iteration, reads = counts
    start, count = work_items.key_tiles(item, window, work, CONSUMERS * WGMMA_M, BLOCK_N)
    count = gl.maximum(count, 1)
    first = item.first + WARPGROUP * WGMMA_M
    random_state, flat_head = dropout_mask.load_state(dropout), item.sequence * work.order.heads + item.head

    q_stage = multistage.consumer_wait(smem.q_barriers, done * CONSUMERS + WARPGROUP)
    if IN_REGISTERS:
        q = (parts.stage_tile(smem.q[0], WARPGROUP).load(operand_layout(BLOCK_N)),)
        fence_async_shared()
        multistage.consumer_release(smem.q_barriers, q_stage)
    else:
        q = parts.stage_tiles(smem.q, WARPGROUP)
    k_stage = multistage.consumer_wait(smem.k_barriers, iteration)
    first_pending = parts.issue_scores(q, smem.k, k_stage, parts.zero_tile(BLOCK_N))
    n = start + (count - 1) * BLOCK_N  # backwards, so that the tiles under a causal mask come first
    drawn = dropout_tiles.draw(dropout, random_state, flat_head, item.queries, first, n, False)
    s = warpgroup_mma_wait(0, deps=[first_pending])
    multistage.consumer_release(smem.k_barriers, k_stage)
    row_max = gl.full([WGMMA_M], online_softmax.FLOAT32_MIN, gl.float32, BY_ROW)
    state = row_max, gl.zeros([WGMMA_M], gl.float32, BY_ROW), reads
    p, _, state = _softmax(s, smem, scoring, window, dropout, drawn, item, n, state, WARPGROUP)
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
        drawn = dropout_tiles.draw(dropout, random_state, flat_head, item.queries, first, n, False)
        p = warpgroup_mma_wait(len(smem.v), deps=[pending_s])
        multistage.consumer_release(smem.k_barriers, k_stage)
        p, rescale, state = _softmax(p, smem, scoring, window, dropout, drawn, item, n, state, WARPGROUP)
        # This wait is a loop, which keeps ptxas from moving the wgmma wait below ahead of the softmax.
        next_stage = multistage.consumer_wait(smem.v_barriers, iteration + step)
        acc = parts.wait_products(pending_acc, p_operand)
        multistage.consumer_release(smem.v_barriers, v_stage)
        acc, v_stage = parts.scale_rows(acc, rescale), next_stage
    if not IN_REGISTERS:
        multistage.consumer_release(smem.q_barriers, q_stage)

    last_operand = parts.as_operand(p, smem.v)
    last_pending = parts.issue_products(last_operand, smem.v, v_stage, acc)
    row_max, row_sum, reads = state
    norm, logsumexp = online_softmax.finish_with_sink(row_max, row_sum, sinks, item.head, lse_format, scoring.plain)
    norm /= dropout_tiles.kept_share(dropout)
    if lse is not False:
        rows = first + gl.arange(0, WGMMA_M, BY_ROW)
        online_softmax.store_lse(lse, work, item.batch, item.head, item.q_start, rows, item.queries, logsumexp)
    acc = parts.wait_products(last_pending, last_operand)
    multistage.consumer_release(smem.v_barriers, v_stage)
    parts.store_tile(out, smem.out, WARPGROUP, item.q_origin, item.head, item.q_row + first, acc, norm)
    return iteration + count, reads


@gluon.jit
def _consumer(
    smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    CONSUMERS: gl.constexpr = smem.q[0].shape[0]
    pipeline.begin(WARPGROUP, CONSUMERS, PINGPONG)
    iteration, done, reads = 0, 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, CONSUMERS * WGMMA_M, False)
        if work_items.is_used(item, work):
            iteration, reads = _attend(
                smem, out, lse, scoring, window, dropout, sinks, work, lse_format, item,
                (done, iteration, reads), WARPGROUP, PINGPONG, IN_REGISTERS,
            )  # fmt: skip
            done += 1
    pipeline.finish(WARPGROUP, PINGPONG)


@gluon.jit(do_not_specialize=["sinks", "work"])
def gems_attention_forward_specialised(
    out, lse, inputs, bias, scoring, window, dropout, sinks, work, lse_format,
    QK_PARTS: gl.constexpr, V_PARTS: gl.constexpr, CONSUMERS: gl.constexpr, STAGES: gl.constexpr,
    PINGPONG: gl.constexpr,
):  # fmt: skip
    q, k, v = inputs
    IS_NARROW: gl.constexpr = QK_PARTS + V_PARTS == 2 and q[0].block_shape[4] == 64
    # Q stays in registers only over tiles of 128 keys. With 64, P has the same shape, and ptxas 12.8 and 12.9 may
    # overwrite Q with it.
    IN_REGISTERS: gl.constexpr = IS_NARROW and CONSUMERS == 2 and k[0].block_shape[3] == 128
    smem = SharedStorage(
        parts.make_buffers(q, QK_PARTS, CONSUMERS),
        parts.make_buffers(k, QK_PARTS, STAGES),
        parts.make_buffers(v, V_PARTS, STAGES),
        parts.make_buffers(out, len(out), CONSUMERS),
        multistage.make_barriers(CONSUMERS, 1),
        multistage.make_barriers(STAGES, CONSUMERS),
        multistage.make_barriers(STAGES, CONSUMERS),
        bias_tiles.allocate(bias),
    )
    fence_async_shared()
    # fmt: off
    if CONSUMERS == 2:
        gl.warp_specialize([
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         0, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         1, PINGPONG, IN_REGISTERS)),
            (_producer, (smem, q, k, v, bias, window, work)),
        ], [4, 1], [232, 40])
    else:
        gl.warp_specialize([
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         0, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         1, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, out, lse, scoring, window, dropout, sinks, work, lse_format,
                         2, PINGPONG, IN_REGISTERS)),
            (_producer, (smem, q, k, v, bias, window, work)),
        ], [4, 4, 1], [160, 160, 32])
    # fmt: on
