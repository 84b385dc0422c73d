"""dQ of attention's backward pass on Hopper: FlashAttention-2's formulas, in FlashAttention-3's warp specialisation.

    P = exp(S - lse);  dP = dO V^T;  delta = rowsum(dO * O);  dS = P * (dP - delta);  dQ = scale * dS K

In a persistent program, two consumer warpgroups each keep 64 rows of Q and dO, and a producer warp streams K and V with
TMA loads. It also writes `stats`, a flat (batch, heads, 2, length) of lse and delta, for the dK/dV kernel.
"""

from __future__ import annotations

from flag_gems.ops.attention import dropout_mask, online_softmax, row_stats, scores, tiles
from flag_gems.ops.attention.sequences import stats_start
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import backward_buffers, parts, pipeline, work_items
from flag_gems.vendors.nvidia.hopper.ops.attention.backward_buffers import CONSUMERS, ITEM_ROWS
from flag_gems.vendors.nvidia.hopper.ops.attention.parts import accumulator_layout, operand_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


@gluon.jit
def _producer(smem, grad_out, q, k, v, window, work):
    BLOCK_N: gl.constexpr = smem.streamed[0].shape[-2]
    iteration, done = 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, False)
        if work_items.is_used(item, work):
            start, count = work_items.key_tiles(item, window, ITEM_ROWS, BLOCK_N)
            backward_buffers.load_resident(smem, q, grad_out, done, item.q_origin, item.head, item.q_row + item.first)
            kv_head = item.head // work.sizes.group
            for step in range(count):
                backward_buffers.load_pair(
                    k, v, smem.streamed, smem.streamed_partner, smem.streamed_barriers, iteration, item.k_origin,
                    kv_head, item.k_row + start + step * BLOCK_N, 0,
                )  # fmt: skip
                iteration += 1
            done += 1


@gluon.jit
def _load_out(out, buffers, item, first):
    """O in layouts that give each thread the rows that it has in an accumulator, so that delta needs no conversion."""
    loaded = ()
    for part in gl.static_range(len(buffers)):
        loaded += (_load_part(out, item, first, part * buffers[0].shape[-1], buffers[part].shape[-1]),)
    return loaded


@gluon.jit
def _load_part(out, item, first, FIRST_COLUMN: gl.constexpr, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = operand_layout(WIDTH, 8 if WIDTH >= 64 else 2)
    rows = first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))[:, None]
    features = FIRST_COLUMN + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = tiles.row_address(out, item.batch, item.head, item.q_start + rows) + features
    return gl.load(pointers, (rows < item.queries) & (features < out.width), other=0.0)


@gluon.jit
def _delta(o, buffers, stage, BY_ROW: gl.constexpr):
    delta = gl.zeros([WGMMA_M], gl.float32, BY_ROW)
    for part in gl.static_range(len(o)):
        do = parts.stage_tile(buffers[part], stage).load(o[part].type.layout)
        delta += gl.convert_layout(gl.sum(o[part].to(gl.float32) * do.to(gl.float32), 1), BY_ROW, assert_trivial=True)
    return delta


@gluon.jit
def _accumulate(
    smem, grad_q, stats, length, saved, scoring, window, dropout, work, item, done, iteration,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    """One warpgroup's share of an item. Returns the number of tiles of keys."""
    BLOCK_N: gl.constexpr = smem.streamed[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    start, count = work_items.key_tiles(item, window, ITEM_ROWS, BLOCK_N)
    first = item.first + WARPGROUP * WGMMA_M
    rows = first + gl.arange(0, WGMMA_M, BY_ROW)
    tokens, inside = item.q_start + rows, rows < item.queries
    dropout_key = dropout_mask.saved_key(dropout, item.sequence * work.order.heads + item.head)

    o = _load_out(saved.out, smem.resident_partner, item, first)
    offset = online_softmax.load_lse(tiles.row_address(saved.lse, item.batch, item.head, tokens), inside, scoring.plain)
    resident_stage = multistage.consumer_wait(smem.resident_barriers, done * CONSUMERS + WARPGROUP)
    delta = _delta(o, smem.resident_partner, WARPGROUP, BY_ROW)
    delta = row_stats.finish_delta(delta, offset, saved, item.batch, item.head, tokens, inside, scoring.plain)
    own_stats = stats + (item.batch * work.order.heads + item.head) * 2 * length + rows
    own_stats += stats_start(work, item.sequence, item.q_start, ITEM_ROWS)
    gl.store(own_stats, offset)
    gl.store(own_stats + length, delta)

    q, do = backward_buffers.resident_operands(smem, resident_stage, IN_REGISTERS)
    dq = parts.zeros(smem.streamed)
    for step in range(count):
        n = start + step * BLOCK_N
        stage = multistage.consumer_wait(smem.streamed_barriers, iteration + step)
        pipeline.pingpong_wait(WARPGROUP, PINGPONG)
        pending_s = backward_buffers.issue_scores(q, smem.streamed, stage)
        pending_dp = backward_buffers.issue_scores(do, smem.streamed_partner, stage)
        pipeline.pingpong_signal(1 - WARPGROUP, PINGPONG)
        product = warpgroup_mma_wait(len(do), deps=[pending_s])
        p = online_softmax.exp_scores(pipeline.score(product, scoring, item, first, n), scoring, offset[:, None])
        # After the exponentials, the mask's branch also keeps ptxas from moving the wait ahead of them.
        p = pipeline.mask_keys(scores.through_softcap(p, product, scoring), window, item, first, n, 0.0)
        dp = warpgroup_mma_wait(0, deps=[pending_dp])
        if dropout is not False:
            own_rows, columns = pipeline.indices(dp, first, n)
            dp = dropout_mask.apply(dp, dropout, dropout_key, own_rows, columns)
        ds = parts.as_operand(p * (dp - delta[:, None]), smem.streamed)
        dq = parts.wait_products(parts.issue_products(ds, smem.streamed, stage, dq), ds)
        multistage.consumer_release(smem.streamed_barriers, stage)
    if not IN_REGISTERS:
        fence_async_shared()
        multistage.consumer_release(smem.resident_barriers, resident_stage)
    factor = gl.zeros_like(delta) + scoring.scale.to(gl.float32)
    parts.store_tile(grad_q, smem.result, WARPGROUP, item.q_origin, item.head, item.q_row + first, dq, factor)
    return count


@gluon.jit
def _consumer(
    smem, grad_q, stats, length, saved, scoring, window, dropout, work,
    WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    pipeline.begin(WARPGROUP, CONSUMERS, PINGPONG)
    iteration, done = 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, False)
        if work_items.is_used(item, work):
            iteration += _accumulate(
                smem, grad_q, stats, length, saved, scoring, window, dropout, work, item,
                done, iteration, WARPGROUP, PINGPONG, IN_REGISTERS,
            )  # fmt: skip
            done += 1
    pipeline.finish(WARPGROUP, PINGPONG)


@gluon.jit(do_not_specialize=["length", "work"])
def gems_attention_backward_queries_specialised(
    grad_q, stats, length, grad_out, saved, inputs, scoring, window, dropout, work,
    QK_PARTS: gl.constexpr, V_PARTS: gl.constexpr, STAGES: gl.constexpr, PINGPONG: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    q, k, v = inputs
    smem = backward_buffers.allocate(q, grad_out, k, v, QK_PARTS, V_PARTS, STAGES)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (smem, grad_q, stats, length, saved, scoring, window, dropout, work,
                     0, PINGPONG, IN_REGISTERS)),
        (_consumer, (smem, grad_q, stats, length, saved, scoring, window, dropout, work,
                     1, PINGPONG, IN_REGISTERS)),
        (_producer, (smem, grad_out, q, k, v, window, work)),
    ], [4, 1], [232, 40])  # fmt: skip
