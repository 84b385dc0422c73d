"""dK and dV of attention's backward pass on Hopper: FlashAttention-2's formulas, in FlashAttention-3's style.

    P = exp(S - lse);  dP = dO V^T;  dS = P * (dP - delta);  dK = scale * dS^T Q;  dV = P^T dO

In a persistent, warp-specialised program, two consumer warpgroups each keep 64 rows of K and V. A producer warp streams
Q, dO and the dQ kernel's `stats` with TMA loads, for every head of the GQA group. Tiles are (keys, queries). Where dK
and dV together would not fit in the registers, each has a launch of its own, in which the other is False.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.attention import dropout_mask, online_softmax, scores
from flag_gems.ops.attention.sequences import stats_start
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_load, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import backward_buffers, parts, pipeline, work_items
from flag_gems.vendors.nvidia.hopper.ops.attention.backward_buffers import CONSUMERS, ITEM_ROWS
from flag_gems.vendors.nvidia.hopper.ops.attention.parts import accumulator_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


class RowStats(NamedTuple):
    offsets: gl.shared_memory_descriptor  # [STAGES, BLOCK_M]: the logsumexp, in the units of the row maxima
    deltas: gl.shared_memory_descriptor


@gluon.jit
def _query_tiles(item, BLOCK_M: gl.constexpr):
    """(the first query, the number of tiles of queries) that see an item's keys."""
    last = item.first + ITEM_ROWS - 1
    start, stop = scores.query_range(item.first, last, item.low, item.high, item.queries, item.keys, BLOCK_M)
    return start, gl.cdiv(gl.maximum(stop - start, 0), BLOCK_M)


@gluon.jit
def _producer(smem, row_stats, stats, length, grad_out, q, k, v, window, work):
    BLOCK_M: gl.constexpr = smem.streamed[0].shape[-2]
    group = work.sizes.group
    iteration, done = 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, True)
        if work_items.is_used(item, work):
            start, count = _query_tiles(item, BLOCK_M)
            kv_head = item.head // work.sizes.splits
            backward_buffers.load_resident(smem, k, v, done, item.k_origin, kv_head, item.k_row + item.first)
            own_stats = item.batch * work.order.heads * group * 2 * length
            own_stats += stats_start(work, item.sequence, item.q_start, ITEM_ROWS)
            for m in range(start, start + count * BLOCK_M, BLOCK_M):
                for head in range(item.head * group, item.head * group + group):
                    stage, mbar = backward_buffers.load_pair(
                        q, grad_out, smem.streamed, smem.streamed_partner, smem.streamed_barriers, iteration,
                        item.q_origin, head, item.q_row + m, 2 * stats.block_type.nbytes,
                    )  # fmt: skip
                    at = own_stats + head * 2 * length + m
                    tma_load(stats, [at], mbar, row_stats.offsets.index(stage))
                    tma_load(stats, [at + length], mbar, row_stats.deltas.index(stage))
                    iteration += 1
            done += 1


@gluon.jit
def _mask_queries(p, window, item, first, m):
    """Zeros where the queries from `m` on do not see the keys from `first` on."""
    needs_mask = m < first + WGMMA_M - 1 - item.high
    if window.left is not False:
        needs_mask |= m + p.shape[1] - 1 > first - item.low
    if needs_mask:
        keys = first - m + gl.arange(0, WGMMA_M, gl.SliceLayout(1, p.type.layout))
        p = gl.where(pipeline.left_of(p, keys - item.high), 0.0, p)
        if window.left is not False:
            p = gl.where(pipeline.left_of(p, keys - item.low + 1), p, 0.0)
    return p


@gluon.jit
def _step(
    smem, row_stats, scoring, window, dropout, item, held, dk, dv, iteration, m, head, heads,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, accumulator_layout(smem.streamed[0].shape[-2]))
    k, v = held
    first = item.first + WARPGROUP * WGMMA_M
    stage = multistage.consumer_wait(smem.streamed_barriers, iteration)
    pipeline.pingpong_wait(WARPGROUP, PINGPONG)
    pending_s = backward_buffers.issue_scores(k, smem.streamed, stage)
    if len(dk) > 0:
        pending_dp = backward_buffers.issue_scores(v, smem.streamed_partner, stage)
    pipeline.pingpong_signal(1 - WARPGROUP, PINGPONG)
    offset = row_stats.offsets.index(stage).load(BY_COLUMN)
    product = warpgroup_mma_wait(len(v) if len(dk) > 0 else 0, deps=[pending_s])
    keys, queries = pipeline.indices(product, first, m)
    s = scores.score(product, scoring, item.sequence, head, queries, keys, item.queries, item.keys)
    p = _mask_queries(online_softmax.exp_scores(s, scoring, offset[None, :]), window, item, first, m)
    kept = p
    if dropout is not False:
        dropout_key = dropout_mask.saved_key(dropout, item.sequence * heads + head)
        kept = dropout_mask.apply(p, dropout, dropout_key, queries, keys)
    if len(dk) > 0:
        delta = row_stats.deltas.index(stage).load(BY_COLUMN)
        dp = warpgroup_mma_wait(0, deps=[pending_dp])
        if dropout is not False:
            ds = kept * dp - p * delta[None, :]
        else:
            ds = p * (dp - delta[None, :])
        ds_operand = parts.as_operand(scores.through_softcap(ds, product, scoring), smem.streamed)
    if len(dv) > 0:
        p_operand = parts.as_operand(kept, smem.streamed_partner)
        pending_dv = parts.issue_products(p_operand, smem.streamed_partner, stage, dv)
    if len(dk) > 0:
        dk = parts.wait_products(parts.issue_products(ds_operand, smem.streamed, stage, dk), ds_operand)
    if len(dv) > 0:
        dv = parts.wait_products(pending_dv, p_operand)
    multistage.consumer_release(smem.streamed_barriers, stage)
    return dk, dv


@gluon.jit
def _accumulate(
    smem, row_stats, grad_k, grad_v, scoring, window, dropout, work, item, done, iteration,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    """One warpgroup's share of an item. Returns the number of tiles of queries, over all heads of the group."""
    BLOCK_M: gl.constexpr = smem.streamed[0].shape[-2]
    group = work.sizes.group
    m, count = _query_tiles(item, BLOCK_M)
    first = item.first + WARPGROUP * WGMMA_M
    resident_stage = multistage.consumer_wait(smem.resident_barriers, done * CONSUMERS + WARPGROUP)
    k, v = parts.stage_tiles(smem.resident, WARPGROUP), parts.stage_tiles(smem.resident_partner, WARPGROUP)
    dk, dv = (), ()
    if grad_k is not False:
        dk = parts.zeros(smem.streamed)
    if grad_v is not False:
        dv = parts.zeros(smem.streamed_partner)
    member = 0  # the head within the GQA group
    for step in range(count * group):
        dk, dv = _step(
            smem, row_stats, scoring, window, dropout, item, (k, v), dk, dv, iteration + step, m,
            item.head * group + member, work.order.heads * group, WARPGROUP, PINGPONG,
        )  # fmt: skip
        member = gl.where(member + 1 == group, 0, member + 1)
        m += gl.where(member == 0, BLOCK_M, 0)
    multistage.consumer_release(smem.resident_barriers, resident_stage)
    keys = first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, accumulator_layout(BLOCK_M)))
    factor, row = scores.is_seen(keys, item.low, item.high, item.queries, item.keys).to(gl.float32), item.k_row + first
    if grad_v is not False:
        parts.store_tile(grad_v, smem.result, WARPGROUP, item.k_origin, item.head, row, dv, factor)
    if grad_k is not False:
        factor *= scoring.scale.to(gl.float32)
        parts.store_tile(grad_k, smem.result, WARPGROUP, item.k_origin, item.head, row, dk, factor)
    return count * group


@gluon.jit
def _consumer(
    smem, row_stats, grad_k, grad_v, scoring, window, dropout, work,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    pipeline.begin(WARPGROUP, CONSUMERS, PINGPONG)
    iteration, done = 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, True)
        if work_items.is_used(item, work):
            iteration += _accumulate(
                smem, row_stats, grad_k, grad_v, scoring, window, dropout, work, item, done,
                iteration, WARPGROUP, PINGPONG,
            )  # fmt: skip
            done += 1
    pipeline.finish(WARPGROUP, PINGPONG)


@gluon.jit(do_not_specialize=["length", "work"])
def gems_attention_backward_keys_specialised(
    grad_k, grad_v, stats, length, grad_out, inputs, scoring, window, dropout, work,
    QK_PARTS: gl.constexpr, V_PARTS: gl.constexpr, STAGES: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    q, k, v = inputs
    smem = backward_buffers.allocate(k, v, q, grad_out, QK_PARTS, V_PARTS, STAGES)
    offsets = gl.allocate_shared_memory(gl.float32, [STAGES, stats.block_shape[0]], stats.layout)
    deltas = gl.allocate_shared_memory(gl.float32, [STAGES, stats.block_shape[0]], stats.layout)
    row_stats = RowStats(offsets, deltas)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (smem, row_stats, grad_k, grad_v, scoring, window, dropout, work,
                     0, PINGPONG)),
        (_consumer, (smem, row_stats, grad_k, grad_v, scoring, window, dropout, work,
                     1, PINGPONG)),
        (_producer, (smem, row_stats, stats, length, grad_out, q, k, v, window, work)),
    ], [4, 1], [240, 24])  # fmt: skip
