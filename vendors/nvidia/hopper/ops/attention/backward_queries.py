"""dQ of attention's backward pass on Hopper: FlashAttention-2's formulas, in FlashAttention-3's warp specialisation.

    P = exp(S - lse);  dP = dO V^T;  delta = rowsum(dO * O);  dS = P * (dP - delta);  dQ = scale * dS K

In a persistent program, two consumer warpgroups each keep 64 rows of Q and dO, and a producer warp streams K and V with
TMA loads. It also writes `stats`, a flat (batch, heads, 2, length) of lse and delta, for the dK/dV kernel.
"""

from __future__ import annotations

from flag_gems.ops.attention import online_softmax, tiles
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


@gluon.jit
def _work_item(smem, order, wave, high, keys):
    """(batch, head, first query, tiles of keys) of a work item."""
    batch, head, rank = pipeline.find_item(order, wave)
    first = (order.tiles - 1 - rank) * (CONSUMERS * WGMMA_M)
    seen = gl.maximum(gl.minimum(first + CONSUMERS * WGMMA_M + high, keys), 0)
    return batch, head, first, gl.cdiv(seen, smem.streamed.shape[3])


@gluon.jit
def _producer(smem, grad_out, q, k, v, order, sizes):
    high, keys, group = sizes.high, sizes.keys, sizes.group
    iteration = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _work_item(smem, order, wave, high, keys)
        load_resident(smem, q, grad_out, wave, batch, head, first)
        kv_head = head // group
        for step in range(count):
            n = step * smem.streamed.shape[3]
            stage, mbar = multistage.producer_acquire(smem.streamed_barriers, iteration, 2 * k.block_type.nbytes)
            tma_load(k, [batch, kv_head, n, 0], mbar, smem.streamed.index(stage))
            tma_load(v, [batch, kv_head, n, 0], mbar, smem.streamed_partner.index(stage))
            iteration += 1


@gluon.jit
def _step(
    smem, scoring, q, do, offset, delta, dq, iteration, limits, needs_mask,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    """`limits` has each query's first masked column of this tile."""
    stage = multistage.consumer_wait(smem.streamed_barriers, iteration)
    pipeline.pingpong_wait(WARPGROUP, PINGPONG)
    pending_s = issue_wgmma(q, smem.streamed, stage)
    pending_dp = issue_wgmma(do, smem.streamed_partner, stage)
    pipeline.pingpong_signal(1 - WARPGROUP, PINGPONG)
    s = warpgroup_mma_wait(1, deps=[pending_s])
    p = online_softmax.exp_scores(s, scoring, offset[:, None])
    if needs_mask:  # after the exponentials, the branch also keeps ptxas from moving the wait ahead of them
        p = gl.where(pipeline.left_of(s, limits), p, 0.0)
    dp = warpgroup_mma_wait(0, deps=[pending_dp])
    ds = pipeline.as_operand(p * (dp - delta[:, None]), smem.streamed)
    pending_dq = warpgroup_mma(ds, stage_tile(smem.streamed, stage), dq, is_async=True)
    dq, ds = warpgroup_mma_wait(0, deps=[pending_dq, ds])
    multistage.consumer_release(smem.streamed_barriers, stage)
    return dq


@gluon.jit
def _consumer(
    smem, grad_q, stats, out, lse, scoring, order, sizes,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    BLOCK_N: gl.constexpr = smem.streamed.shape[3]
    WIDTH: gl.constexpr = smem.streamed.shape[4]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    # Gives each thread the rows that it has in an accumulator, so that `delta` needs no layout conversion.
    VECTORS: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=accumulator_layout(WIDTH), k_width=8)
    high, queries, keys = sizes.high, sizes.queries, sizes.keys
    length = order.tiles * (CONSUMERS * WGMMA_M)
    pipeline.begin(WARPGROUP, CONSUMERS, PINGPONG)
    iteration = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _work_item(smem, order, wave, high, keys)
        first += WARPGROUP * WGMMA_M
        rows = first + gl.arange(0, WGMMA_M, BY_ROW)
        limits = gl.minimum(rows + high + 1, keys)
        unmasked = gl.maximum(gl.minimum(first + high + 1, keys), 0) // BLOCK_N

        out_rows = first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, VECTORS))[:, None]
        features = gl.arange(0, WIDTH, gl.SliceLayout(0, VECTORS))[None, :]
        inside = (out_rows < queries) & (features < out.width)
        o = gl.load(tiles.row_address(out, batch, head, out_rows) + features, inside, other=0.0)
        offset = online_softmax.load_lse(tiles.row_address(lse, batch, head, rows), rows < queries, True)
        resident_stage = multistage.consumer_wait(smem.resident_barriers, wave * CONSUMERS + WARPGROUP)
        delta = gl.sum(o.to(gl.float32) * stage_tile(smem.resident_partner, WARPGROUP).load(VECTORS).to(gl.float32), 1)
        delta = gl.convert_layout(delta, BY_ROW, assert_trivial=True)
        gl.store(stats + (batch * order.heads + head) * 2 * length + rows, offset)
        gl.store(stats + ((batch * order.heads + head) * 2 + 1) * length + rows, delta)

        q, do = resident_operands(smem, resident_stage, IN_REGISTERS)
        dq = gl.zeros([WGMMA_M, WIDTH], gl.float32, accumulator_layout(WIDTH))
        for step in range(count):
            shifted = limits - step * BLOCK_N
            dq = _step(
                smem,
                scoring,
                q,
                do,
                offset,
                delta,
                dq,
                iteration + step,
                shifted,
                step >= unmasked,
                WARPGROUP,
                PINGPONG,
            )
        iteration += count
        if not IN_REGISTERS:
            fence_async_shared()
            multistage.consumer_release(smem.resident_barriers, resident_stage)
        pipeline.store_tile(grad_q, smem.result, WARPGROUP, batch, head, first, dq * scoring.scale.to(gl.float32))
    pipeline.finish(WARPGROUP, PINGPONG)


@gluon.jit(do_not_specialize=["order", "sizes"])
def gems_attention_backward_queries_specialised(
    grad_q, stats, grad_out, out, lse, q, k, v, scoring, order, sizes,
    STAGES: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    smem = allocate(q, k, STAGES)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (smem, grad_q, stats, out, lse, scoring, order, sizes, 0, PINGPONG, IN_REGISTERS)),
            (_consumer, (smem, grad_q, stats, out, lse, scoring, order, sizes, 1, PINGPONG, IN_REGISTERS)),
            (_producer, (smem, grad_out, q, k, v, order, sizes)),
        ],
        [4, 1],
        [232, 40],
    )
