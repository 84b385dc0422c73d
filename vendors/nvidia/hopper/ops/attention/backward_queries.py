"""dQ of attention's backward pass on Hopper: FlashAttention-2's formulas, in FlashAttention-3's warp specialisation.

    P = exp(S - lse);  dP = dO V^T;  delta = rowsum(dO * O);  dS = P * (dP - delta);  dQ = scale * dS K

In a persistent program, two consumer warpgroups each keep 64 rows of Q and dO, and a producer warp streams K and V with
TMA loads. It also writes `stats`, a flat (batch, heads, planes, length) of lse and delta, for the dK/dV kernel.
"""

from __future__ import annotations

from flag_gems.ops.attention import dropout_mask, online_softmax, row_stats, scores, tiles
from flag_gems.ops.attention.sequences import stats_start
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_store_wait, warpgroup_mma_wait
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
from flag_gems.vendors.nvidia.hopper.ops.attention.parts import accumulator_layout, operand_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


@gluon.jit
def _touch(pointers):
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _prefetch(saved, item):
    """Brings an item's O and lse into L2. The consumers read them before anything else, and not through TMA."""
    rows = item.first + gl.arange(0, ITEM_ROWS, gl.BlockedLayout([1], [32], [1], [0]))
    tokens = item.q_start + gl.maximum(gl.minimum(rows, item.queries - 1), 0)
    _touch(tiles.row_address(saved.lse, item.batch, item.head, tokens))
    for column in gl.static_range(0, saved.out.width, 64):
        _touch(tiles.row_address(saved.out, item.batch, item.head, tokens) + column)


@gluon.jit
def _producer(smem, grad_out, saved, q, k, v, bias, window, work):
    BLOCK_N: gl.constexpr = smem.streamed[0].shape[-2]
    iteration, done, reads = 0, 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, False)
        if work_items.is_used(item, work):
            start, count = work_items.key_tiles(item, window, work, ITEM_ROWS, BLOCK_N)
            _prefetch(saved, item)
            backward_buffers.load_resident(smem, q, grad_out, done, item.q_origin, item.head, item.q_row + item.first)
            kv_head = item.head // work.sizes.group
            for step in range(count):
                backward_buffers.load_pair(
                    k, v, smem.streamed, smem.streamed_partner, smem.streamed_barriers, iteration, item.k_origin,
                    kv_head, item.k_row + start + step * BLOCK_N, 0,
                )  # fmt: skip
                reads = bias_tiles.load(bias, smem.bias, reads, item, item.head, start + step * BLOCK_N, False)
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
def _delta(o, grad_out, BY_ROW: gl.constexpr):
    delta = gl.zeros([WGMMA_M], gl.float32, BY_ROW)
    for part in gl.static_range(len(o)):
        do = grad_out[part].load(o[part].type.layout)
        delta += gl.convert_layout(gl.sum(o[part].to(gl.float32) * do.to(gl.float32), 1), BY_ROW, assert_trivial=True)
    return delta


@gluon.jit
def _step(
    smem, scoring, window, dropout, random_state, work, item, held, rowwise, dq, previous, iteration, reads, n,
    WARPGROUP: gl.constexpr,
):  # fmt: skip
    """Computes dS for the keys from `n` on, and meanwhile adds dS K for any `previous` tile, a (dS, stage)."""
    q, do = held
    offset, exact_offset, log2_sum, delta = rowwise
    first = item.first + WARPGROUP * WGMMA_M
    stage = multistage.consumer_wait(smem.streamed_barriers, iteration)
    pending_s = backward_buffers.issue_scores(q, smem.streamed, stage)
    if len(previous) > 0:
        pending_dq = parts.issue_products(previous[0], smem.streamed, previous[1], dq)
    pending_dp = backward_buffers.issue_scores(do, smem.streamed_partner, stage)
    flat_head = item.sequence * work.order.heads + item.head
    drawn = dropout_tiles.draw(dropout, random_state, flat_head, item.queries, first, n, False)
    product = warpgroup_mma_wait(len(do) + (len(dq) if len(previous) > 0 else 0), deps=[pending_s])
    if len(smem.bias) == 0:
        p = online_softmax.exp_scores(pipeline.score(product, scoring, item, first, n), scoring, offset[:, None])
    elif bias_tiles.is_read(item, n, item.keys, product.shape[1]):
        s = bias_tiles.add(product, scoring, smem.bias, reads, WARPGROUP, False)
        p, reads = gl.exp2((s - exact_offset[:, None]) * scores.LOG2E - log2_sum[:, None]), reads + 1
    else:
        p = bias_tiles.unbiased_exp(product, scoring, offset[:, None])
    # After the exponentials, the mask's branch also keeps ptxas from moving the wait ahead of them.
    p = pipeline.mask_keys(scores.through_softcap(p, product, scoring), window, item, first, n, 0.0)
    dp = warpgroup_mma_wait(0, deps=[pending_dp])
    if len(previous) > 0:
        dq = parts.wait_products(pending_dq, previous[0])
        multistage.consumer_release(smem.streamed_barriers, previous[1])
    if dropout is not False:
        dp = gl.where(dropout_tiles.is_kept(dp, dropout, drawn, first, n, False), dp, 0.0)
    return dq, parts.as_operand(p * (dp - delta[:, None]), smem.streamed), stage, reads


@gluon.jit
def _add_term(smem, dq, ds, stage):
    dq = parts.wait_products(parts.issue_products(ds, smem.streamed, stage, dq), ds)
    multistage.consumer_release(smem.streamed_barriers, stage)
    return dq


@gluon.jit
def _accumulate(
    smem, grad_q, stats, saved, scoring, window, dropout, work, item, done, iteration, reads,
    WARPGROUP: gl.constexpr, PIPELINED: gl.constexpr, FOLDS_STATS: gl.constexpr,
):  # fmt: skip
    """One warpgroup's share of an item. Returns the new `iteration` and `reads`."""
    BLOCK_N: gl.constexpr = smem.streamed[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    start, count = work_items.key_tiles(item, window, work, ITEM_ROWS, BLOCK_N)
    first = item.first + WARPGROUP * WGMMA_M
    rows = first + gl.arange(0, WGMMA_M, BY_ROW)
    tokens, inside = item.q_start + rows, rows < item.queries

    o = _load_out(saved.out, smem.resident_partner, item, first)
    PLANES: gl.constexpr = mask_tables.PLANES if len(smem.bias) > 0 else 2
    buffer, length = stats
    own_stats = buffer + (item.batch * work.order.heads + item.head) * PLANES * length + rows
    own_stats += stats_start(work, item.sequence, item.q_start, ITEM_ROWS)
    if len(smem.bias) > 0:
        exact_offset, log2_sum = gl.load(own_stats + 2 * length), gl.load(own_stats + 3 * length)
        offset = gl.maximum(exact_offset, -2e38) * scores.LOG2E + log2_sum
    else:
        lse = tiles.row_address(saved.lse, item.batch, item.head, tokens)
        offset = online_softmax.load_lse(lse, inside, scoring.plain)
        exact_offset, log2_sum = offset, offset
    resident_stage, held = backward_buffers.wait_resident(smem, done, WARPGROUP)
    delta = _delta(o, held[1], BY_ROW)
    IN_BASE_2: gl.constexpr = scoring.plain or len(smem.bias) > 0
    delta = row_stats.finish_delta(delta, offset, saved, item.batch, item.head, tokens, inside, IN_BASE_2)
    delta *= dropout_tiles.kept_share(dropout)
    gl.store(own_stats, offset / (-scoring.scale.to(gl.float32) * scores.LOG2E) if FOLDS_STATS else offset)
    gl.store(own_stats + length, -delta if FOLDS_STATS else delta)

    rowwise, random_state = (offset, exact_offset, log2_sum, delta), dropout_mask.load_state(dropout)
    dq = parts.zeros(smem.streamed)
    if not PIPELINED:
        for step in range(count):
            dq, ds, stage, reads = _step(
                smem, scoring, window, dropout, random_state, work, item, held, rowwise, dq, (), iteration + step,
                reads, start + step * BLOCK_N, WARPGROUP,
            )  # fmt: skip
            dq = _add_term(smem, dq, ds, stage)
    elif count > 0:
        dq, ds, stage, reads = _step(
            smem, scoring, window, dropout, random_state, work, item, held, rowwise, dq, (), iteration, reads, start,
            WARPGROUP,
        )  # fmt: skip
        for step in range(1, count):
            dq, ds, stage, reads = _step(
                smem, scoring, window, dropout, random_state, work, item, held, rowwise, dq, (ds, stage),
                iteration + step, reads, start + step * BLOCK_N, WARPGROUP,
            )  # fmt: skip
        dq = _add_term(smem, dq, ds, stage)
    fence_async_shared()
    multistage.consumer_release(smem.resident_barriers, resident_stage)
    factor = gl.zeros_like(delta) + scoring.scale.to(gl.float32) / dropout_tiles.kept_share(dropout)
    parts.store_tile(grad_q, smem.result, WARPGROUP, item.q_origin, item.head, item.q_row + first, dq, factor)
    return iteration + count, reads


@gluon.jit
def _consumer(
    smem, grad_q, stats, saved, scoring, window, dropout, work,
    WARPGROUP: gl.constexpr, PIPELINED: gl.constexpr, FOLDS_STATS: gl.constexpr,
):  # fmt: skip
    iteration, done, reads = 0, 0, 0
    for wave in range(work_items.count_items(work.order)):
        item = work_items.find_item(window, work, wave, ITEM_ROWS, False)
        if work_items.is_used(item, work):
            iteration, reads = _accumulate(
                smem, grad_q, stats, saved, scoring, window, dropout, work, item,
                done, iteration, reads, WARPGROUP, PIPELINED, FOLDS_STATS,
            )  # fmt: skip
            done += 1
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["work"])
def gems_attention_backward_queries_specialised(
    grad_q, stats, saved, inputs, bias, scoring, window, dropout, work,
    QK_PARTS: gl.constexpr, V_PARTS: gl.constexpr, STAGES: gl.constexpr,
    RESIDENT_STAGES: gl.constexpr, PIPELINED: gl.constexpr, FOLDS_STATS: gl.constexpr,
):  # fmt: skip
    """With `PIPELINED`, a tile's exponentials overlap the previous tile's dS K, which takes more registers.

    With `FOLDS_STATS`, `stats` gets what the dK/dV kernel's accumulators start from: -lse / scale and -delta.
    """
    q, k, v, grad_out = inputs
    smem = backward_buffers.allocate(q, grad_out, k, v, bias, QK_PARTS, V_PARTS, STAGES, RESIDENT_STAGES)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (smem, grad_q, stats, saved, scoring, window, dropout, work,
                     0, PIPELINED, FOLDS_STATS)),
        (_consumer, (smem, grad_q, stats, saved, scoring, window, dropout, work,
                     1, PIPELINED, FOLDS_STATS)),
        (_producer, (smem, grad_out, saved, q, k, v, bias, window, work)),
    ], [4, 1], [232, 40])  # fmt: skip
