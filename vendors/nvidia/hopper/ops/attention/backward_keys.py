"""dK and dV of attention's backward pass on Hopper: FlashAttention-2's formulas, in FlashAttention-3's style.

    P = exp(S - lse);  dP = dO V^T;  dS = P * (dP - delta);  dK = scale * dS^T Q;  dV = P^T dO

In a persistent, warp-specialised program, two consumer warpgroups each keep 64 rows of K and V. A producer warp streams
Q, dO and the dQ kernel's `stats` with TMA loads, for every head of the GQA group. Tiles are (keys, queries). Where dK
and dV together would not fit in the registers, each has a launch of its own, in which the other is False.
"""

from __future__ import annotations

from flag_gems.ops.attention import dropout_mask, online_softmax, scores
from flag_gems.ops.attention.sequences import stats_start
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_load, tma_store_wait, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import (
    backward_buffers,
    bias_tiles,
    dropout_tiles,
    mask_tables,
    parts,
    pipeline,
    work_items,
)
from flag_gems.vendors.nvidia.hopper.ops.attention.backward_buffers import ITEM_ROWS
from flag_gems.vendors.nvidia.hopper.ops.attention.parts import accumulator_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


@gluon.jit
def _producer(smem, row_stats, stats, length, grad_out, q, k, v, bias, window, work):
    BLOCK_M: gl.constexpr = smem.streamed[0].shape[-2]
    group = work.sizes.group
    iteration, done, reads = 0, 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, True)
        if work_items.is_used(item, work):
            start, count = work_items.query_tiles(item, work, BLOCK_M, ITEM_ROWS)
            kv_head = item.head // work.sizes.splits
            backward_buffers.load_resident(smem, k, v, done, item.k_origin, kv_head, item.k_row + item.first)
            own_stats = item.batch * work.order.heads * group * len(row_stats) * length
            own_stats += stats_start(work, item.sequence, item.q_start, ITEM_ROWS)
            for m in range(start, start + count * BLOCK_M, BLOCK_M):
                for head in range(item.head * group, item.head * group + group):
                    stage, mbar = backward_buffers.load_pair(
                        q, grad_out, smem.streamed, smem.streamed_partner, smem.streamed_barriers, iteration,
                        item.q_origin, head, item.q_row + m, len(row_stats) * stats.block_type.nbytes,
                    )  # fmt: skip
                    for plane in gl.static_range(len(row_stats)):
                        at = own_stats + (head * len(row_stats) + plane) * length + m
                        tma_load(stats, [at], mbar, row_stats[plane].index(stage))
                    reads = bias_tiles.load(bias, smem.bias, reads, item, head, m, True)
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
def _issue_scores(resident, buffers, stage, stats, FOLDS_STATS: gl.constexpr):
    """With `FOLDS_STATS`, the accumulator starts from each query's number in `stats`, which then takes no registers."""
    if not FOLDS_STATS:
        return backward_buffers.issue_scores(resident, buffers, stage)
    else:
        acc = parts.zero_tile(buffers[0].shape[-2])
        acc, _ = gl.broadcast(stats.index(stage).load(gl.SliceLayout(0, acc.type.layout))[None, :], acc)
        return parts.issue_scores(resident, buffers, stage, acc, True)


@gluon.jit
def _step(
    smem, row_stats, scoring, window, dropout, random_state, item, held, grads, iteration, reads, tile,
    WARPGROUP: gl.constexpr, FOLDS_STATS: gl.constexpr,
):  # fmt: skip
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, accumulator_layout(smem.streamed[0].shape[-2]))
    k, v = held
    dk, dv = grads
    m, head, heads = tile
    first = item.first + WARPGROUP * WGMMA_M
    stage = multistage.consumer_wait(smem.streamed_barriers, iteration)
    pending_s = _issue_scores(k, smem.streamed, stage, row_stats[0], FOLDS_STATS)
    if len(dk) > 0:
        pending_dp = _issue_scores(v, smem.streamed_partner, stage, row_stats[1], FOLDS_STATS)
    drawn = dropout_tiles.draw(dropout, random_state, item.sequence * heads + head, item.queries, first, m, True)
    if len(smem.bias) == 0 and not FOLDS_STATS:
        offset = row_stats[0].index(stage).load(BY_COLUMN)
    product = warpgroup_mma_wait(len(v) if len(dk) > 0 else 0, deps=[pending_s])
    if FOLDS_STATS:
        p = gl.exp2(product * (scoring.scale.to(gl.float32) * scores.LOG2E))
    elif len(smem.bias) == 0:
        keys, queries = pipeline.indices(product, first, m)
        s = scores.score(product, scoring, item.sequence, head, queries, keys, item.queries, item.keys)
        p = online_softmax.exp_scores(s, scoring, offset[None, :])
    elif bias_tiles.is_read(item, m, item.queries, product.shape[1]):
        s = bias_tiles.add(product, scoring, smem.bias, reads, WARPGROUP, True)
        s -= row_stats[2].index(stage).load(BY_COLUMN)[None, :]
        p, reads = gl.exp2(s * scores.LOG2E - row_stats[3].index(stage).load(BY_COLUMN)[None, :]), reads + 1
    else:
        p = bias_tiles.unbiased_exp(product, scoring, row_stats[0].index(stage).load(BY_COLUMN)[None, :])
    p = _mask_queries(p, window, item, first, m)
    if len(dk) > 0:
        if not FOLDS_STATS:
            delta = row_stats[1].index(stage).load(BY_COLUMN)[None, :]
        dp = warpgroup_mma_wait(0, deps=[pending_dp])
    kept = p
    if dropout is not False:
        kept = gl.where(dropout_tiles.is_kept(p, dropout, drawn, first, m, True), p, 0.0)
    if len(dk) > 0:
        if FOLDS_STATS:
            ds = p * dp
        elif dropout is not False:
            ds = kept * dp - p * delta
        else:
            ds = p * (dp - delta)
        ds_operand = parts.as_operand(scores.through_softcap(ds, product, scoring), smem.streamed)
    if len(dv) > 0:
        p_operand = parts.as_operand(kept, smem.streamed_partner)
        pending_dv = parts.issue_products(p_operand, smem.streamed_partner, stage, dv)
    if len(dk) > 0:
        dk = parts.wait_products(parts.issue_products(ds_operand, smem.streamed, stage, dk), ds_operand)
    if len(dv) > 0:
        dv = parts.wait_products(pending_dv, p_operand)
    multistage.consumer_release(smem.streamed_barriers, stage)
    return dk, dv, reads


@gluon.jit
def _accumulate(
    smem, row_stats, grad_k, grad_v, scoring, window, dropout, work, item, done, iteration, reads,
    WARPGROUP: gl.constexpr, FOLDS_STATS: gl.constexpr,
):  # fmt: skip
    """One warpgroup's share of an item. Returns the new `iteration` and `reads`."""
    BLOCK_M: gl.constexpr = smem.streamed[0].shape[-2]
    group = work.sizes.group
    m, count = work_items.query_tiles(item, work, BLOCK_M, ITEM_ROWS)
    first = item.first + WARPGROUP * WGMMA_M
    random_state = dropout_mask.load_state(dropout)
    resident_stage, held = backward_buffers.wait_resident(smem, done, WARPGROUP)
    dk, dv = (), ()
    if grad_k is not False:
        dk = parts.zeros(smem.streamed)
    if grad_v is not False:
        dv = parts.zeros(smem.streamed_partner)
    member = 0  # the head within the GQA group
    for step in range(count * group):
        dk, dv, reads = _step(
            smem, row_stats, scoring, window, dropout, random_state, item, held, (dk, dv), iteration + step, reads,
            (m, item.head * group + member, work.order.heads * group), WARPGROUP, FOLDS_STATS,
        )  # fmt: skip
        member = gl.where(member + 1 == group, 0, member + 1)
        m += gl.where(member == 0, BLOCK_M, 0)
    multistage.consumer_release(smem.resident_barriers, resident_stage)
    keys = first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, accumulator_layout(BLOCK_M)))
    factor, row = scores.is_seen(keys, item.low, item.high, item.queries, item.keys).to(gl.float32), item.k_row + first
    factor /= dropout_tiles.kept_share(dropout)
    if grad_v is not False:
        parts.store_tile(grad_v, smem.result, WARPGROUP, item.k_origin, item.head, row, dv, factor)
    if grad_k is not False:
        factor *= scoring.scale.to(gl.float32)
        parts.store_tile(grad_k, smem.result, WARPGROUP, item.k_origin, item.head, row, dk, factor)
    return iteration + count * group, reads


@gluon.jit
def _consumer(
    smem, row_stats, grad_k, grad_v, scoring, window, dropout, work,
    WARPGROUP: gl.constexpr, FOLDS_STATS: gl.constexpr,
):  # fmt: skip
    iteration, done, reads = 0, 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, True)
        if work_items.is_used(item, work):
            iteration, reads = _accumulate(
                smem, row_stats, grad_k, grad_v, scoring, window, dropout, work, item, done,
                iteration, reads, WARPGROUP, FOLDS_STATS,
            )  # fmt: skip
            done += 1
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["length", "work"])
def gems_attention_backward_keys_specialised(
    grad_k, grad_v, stats, length, inputs, bias, scoring, window, dropout, work,
    QK_PARTS: gl.constexpr, V_PARTS: gl.constexpr, STAGES: gl.constexpr,
    RESIDENT_STAGES: gl.constexpr, FOLDS_STATS: gl.constexpr,
):  # fmt: skip
    q, k, v, grad_out = inputs
    smem = backward_buffers.allocate(k, v, q, grad_out, bias, QK_PARTS, V_PARTS, STAGES, RESIDENT_STAGES)
    row_stats = ()  # a buffer for each plane of `stats`
    for _ in gl.static_range(2 if bias is False else mask_tables.PLANES):
        row_stats += (gl.allocate_shared_memory(gl.float32, [STAGES, stats.block_shape[0]], stats.layout),)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (smem, row_stats, grad_k, grad_v, scoring, window, dropout, work,
                     0, FOLDS_STATS)),
        (_consumer, (smem, row_stats, grad_k, grad_v, scoring, window, dropout, work,
                     1, FOLDS_STATS)),
        (_producer, (smem, row_stats, stats, length, grad_out, q, k, v, bias, window, work)),
    ], [4, 1], [240, 24])  # fmt: skip
