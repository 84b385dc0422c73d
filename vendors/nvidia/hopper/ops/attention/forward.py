"""The forward kernel. A warpgroup computes one tile's softmax while the tensor cores apply the previous tile's."""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.ops.attention import scores, tiles
from flag_gems.runtime import gluon
from flag_gems.runtime.gluon import fence_async_shared, gl, tma_load, warpgroup_mma, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import pipeline
from flag_gems.vendors.nvidia.hopper.ops.attention.pipeline import matrix, operand_layout, product_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


class Shared(NamedTuple):
    q: Any
    k: Any
    v: Any
    out: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any


@gluon.jit
def _extent(shared, order, wave, high, keys):
    """(batch, head, first query, tiles of keys) of a work item. There is always a tile, if only a hidden one."""
    BLOCK_M: gl.constexpr = shared.q.shape[0] * WGMMA_M
    batch, head, rank = pipeline.find_item(order, wave)
    first = (order.tiles - 1 - rank) * BLOCK_M
    return batch, head, first, gl.cdiv(gl.maximum(gl.minimum(first + BLOCK_M + high, keys), 1), shared.k.shape[3])


@gluon.jit
def _copy(shared, q, k, v, order, high, keys, group):
    CONSUMERS: gl.constexpr = shared.q.shape[0]
    used = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _extent(shared, order, wave, high, keys)
        key_head = head // group
        for step in range(count):
            n = (count - 1 - step) * shared.k.shape[3]  # from the last, so that the tiles on the edge come first
            slot, signal = multistage.producer_acquire(shared.k_ring, used, k.block_type.nbytes)
            tma_load(k, [batch, key_head, n, 0], signal, shared.k.index(slot))
            if step == 0:
                for who in gl.static_range(CONSUMERS):
                    slot, signal = multistage.producer_acquire(
                        shared.q_ring, wave * CONSUMERS + who, q.block_type.nbytes
                    )
                    tma_load(q, [batch, head, first + who * WGMMA_M, 0], signal, shared.q.index(slot))
            slot, signal = multistage.producer_acquire(shared.v_ring, used, v.block_type.nbytes)
            tma_load(v, [batch, key_head, n, 0], signal, shared.v.index(slot))
            used += 1


@gluon.jit
def _start_scores(shared, q_tile, slot, into):
    """The scores replace `into` in its registers."""
    return warpgroup_mma(q_tile, matrix(shared.k, slot).permute([1, 0]), into, use_acc=False, is_async=True)


@gluon.jit
def _step(
    shared, scoring, q_tile, weights, peak, total, acc, v_slot, used, limits, n,
    on_edge, ME: gl.constexpr, TURNS: gl.constexpr,
):  # fmt: skip
    """The weights of use `used` of the rings. `weights` are those of the use before, and are applied meanwhile."""
    rounded = pipeline.as_operand(weights, shared.v)
    k_slot = multistage.consumer_wait(shared.k_ring, used)
    pipeline.await_turn(ME, TURNS)
    pending_s = _start_scores(shared, q_tile, k_slot, weights)
    pending_acc = warpgroup_mma(rounded, matrix(shared.v, v_slot), acc, is_async=True)
    pipeline.give_turn((ME + 1) % shared.q.shape[0], TURNS)
    s = warpgroup_mma_wait(1, deps=[pending_s])
    multistage.consumer_release(shared.k_ring, k_slot)
    if on_edge:
        s = gl.where(pipeline.left_of(s, limits - n), s, -scores.INF)
    s, decay, peak, total = scores.softmax_step(s, scoring, peak, total)
    # This wait is a loop, which keeps the assembler from moving the next one ahead of the softmax.
    next_slot = multistage.consumer_wait(shared.v_ring, used)
    acc, rounded = warpgroup_mma_wait(0, deps=[pending_acc, rounded])
    multistage.consumer_release(shared.v_ring, v_slot)
    acc = acc * gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return s, peak, total, acc, next_slot


@gluon.jit
def _attend(
    shared, out, lse, scoring, order, high, queries, keys,
    unseen, ME: gl.constexpr, TURNS: gl.constexpr, HELD: gl.constexpr,
):  # fmt: skip
    CONSUMERS: gl.constexpr = shared.q.shape[0]
    BLOCK_N: gl.constexpr = shared.k.shape[3]
    WIDTH: gl.constexpr = shared.v.shape[4]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(BLOCK_N))
    pipeline.begin(ME, CONSUMERS, TURNS)
    used = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _extent(shared, order, wave, high, keys)
        first += ME * WGMMA_M
        rows = first + gl.arange(0, WGMMA_M, BY_ROW)
        limits = gl.minimum(rows + high + 1, keys)
        whole = gl.maximum(gl.minimum(first + high + 1, keys), 0) // BLOCK_N  # tiles that need no mask

        q_slot = multistage.consumer_wait(shared.q_ring, wave * CONSUMERS + ME)
        if HELD:
            q_tile = matrix(shared.q, ME).load(operand_layout(BLOCK_N))
            fence_async_shared()
            multistage.consumer_release(shared.q_ring, q_slot)
        else:
            q_tile = matrix(shared.q, ME)
        k_slot = multistage.consumer_wait(shared.k_ring, used)
        s = gl.zeros([WGMMA_M, BLOCK_N], gl.float32, product_layout(BLOCK_N))
        s = warpgroup_mma_wait(0, deps=[_start_scores(shared, q_tile, k_slot, s)])
        multistage.consumer_release(shared.k_ring, k_slot)
        peak, total = gl.full([WGMMA_M], scores.LOWEST, gl.float32, BY_ROW), gl.zeros([WGMMA_M], gl.float32, BY_ROW)
        s = gl.where(pipeline.left_of(s, limits - (count - 1) * BLOCK_N), s, -scores.INF)
        weights, _, peak, total = scores.softmax_step(s, scoring, peak, total)
        v_slot = multistage.consumer_wait(shared.v_ring, used)
        acc = gl.zeros([WGMMA_M, WIDTH], gl.float32, product_layout(WIDTH))
        for step in range(1, count):
            tile = count - 1 - step
            weights, peak, total, acc, v_slot = _step(
                shared, scoring, q_tile, weights, peak, total, acc, v_slot, used + step, limits, tile * BLOCK_N,
                tile >= whole, ME, TURNS,
            )  # fmt: skip
        used += count
        if not HELD:
            multistage.consumer_release(shared.q_ring, q_slot)

        rounded = pipeline.as_operand(weights, shared.v)
        pending_acc = warpgroup_mma(rounded, matrix(shared.v, v_slot), acc, is_async=True)
        norm, logsumexp = scores.finish_softmax(peak, total, True, unseen)
        if lse is not False:
            logsumexp = gl.where(rows < queries, logsumexp, scores.INF)
            gl.store(tiles.row_address(lse, batch, head, rows), logsumexp, rows < lse.length)
        acc, rounded = warpgroup_mma_wait(0, deps=[pending_acc, rounded])
        multistage.consumer_release(shared.v_ring, v_slot)
        acc = acc * gl.convert_layout(norm, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
        pipeline.write_tile(out, shared.out, ME, batch, head, first, acc)
    pipeline.finish(ME, TURNS)


@gluon.jit(do_not_specialize=["order", "high", "queries", "keys", "group"])
def gems_attention_forward_specialised(
    out, lse, q, k, v, scoring, order, high, queries, keys, group,
    unseen, CONSUMERS: gl.constexpr, STAGES: gl.constexpr, TURNS: gl.constexpr, HELD: gl.constexpr,
):  # fmt: skip
    """Query i sees the keys up to i + `high`. With `HELD`, queries stay in registers and not in shared memory."""
    shared = Shared(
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
                (_attend, (shared, out, lse, scoring, order, high, queries, keys, unseen, 0, TURNS, HELD)),
                (_attend, (shared, out, lse, scoring, order, high, queries, keys, unseen, 1, TURNS, HELD)),
                (_copy, (shared, q, k, v, order, high, keys, group)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (shared, out, lse, scoring, order, high, queries, keys, unseen, 0, TURNS, HELD)),
                (_attend, (shared, out, lse, scoring, order, high, queries, keys, unseen, 1, TURNS, HELD)),
                (_attend, (shared, out, lse, scoring, order, high, queries, keys, unseen, 2, TURNS, HELD)),
                (_copy, (shared, q, k, v, order, high, keys, group)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
