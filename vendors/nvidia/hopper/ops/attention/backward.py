"""The two backward kernels, which divide the work as the portable ones do.

`terms` is flat, and holds (batch, heads, 2, length) numbers, as in the portable kernels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.ops.attention import scores, tiles
from flag_gems.runtime import gluon
from flag_gems.runtime.gluon import fence_async_shared, gl, tma_load, warpgroup_mma, warpgroup_mma_wait
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import pipeline
from flag_gems.vendors.nvidia.hopper.ops.attention.pipeline import matrix, operand_layout, product_layout
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M

CONSUMERS = gl.constexpr(2)


class Shared(NamedTuple):
    """The scores are a product of `own` and `passing` tiles, and the weights' gradient one of their partners."""

    own: Any
    own_partner: Any
    passing: Any
    passing_partner: Any
    result: Any
    own_ring: Any
    passing_ring: Any


@gluon.jit
def _make_shared(own, passing, STAGES: gl.constexpr):
    return Shared(
        pipeline.make_buffers(own, CONSUMERS),
        pipeline.make_buffers(own, CONSUMERS),
        pipeline.make_buffers(passing, STAGES),
        pipeline.make_buffers(passing, STAGES),
        pipeline.make_buffers(own, CONSUMERS),
        multistage.make_barriers(CONSUMERS, 1),
        multistage.make_barriers(STAGES, CONSUMERS),
    )


@gluon.jit
def _copy_own(shared, own, partner, wave, batch, head, first):
    for who in gl.static_range(CONSUMERS):
        slot, signal = multistage.producer_acquire(shared.own_ring, wave * CONSUMERS + who, 2 * own.block_type.nbytes)
        tma_load(own, [batch, head, first + who * WGMMA_M, 0], signal, shared.own.index(slot))
        tma_load(partner, [batch, head, first + who * WGMMA_M, 0], signal, shared.own_partner.index(slot))


@gluon.jit
def _own_tiles(shared, slot, HELD: gl.constexpr):
    """With `HELD` they move to registers, which frees their buffers for the next item."""
    if HELD:
        own = matrix(shared.own, slot).load(operand_layout(shared.passing.shape[3]))
        partner = matrix(shared.own_partner, slot).load(operand_layout(shared.passing.shape[3]))
        fence_async_shared()
        multistage.consumer_release(shared.own_ring, slot)
    else:
        own = matrix(shared.own, slot)
        partner = matrix(shared.own_partner, slot)
    return own, partner


@gluon.jit
def _start_product(own, buffers, slot):
    COLUMNS: gl.constexpr = buffers.shape[3]
    unused = gl.zeros([WGMMA_M, COLUMNS], gl.float32, product_layout(COLUMNS))
    return warpgroup_mma(own, matrix(buffers, slot).permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _queries_extent(shared, order, wave, high, keys):
    """(batch, head, first query, tiles of keys) of a work item."""
    batch, head, rank = pipeline.find_item(order, wave)
    first = (order.tiles - 1 - rank) * (CONSUMERS * WGMMA_M)
    seen = gl.maximum(gl.minimum(first + CONSUMERS * WGMMA_M + high, keys), 0)
    return batch, head, first, gl.cdiv(seen, shared.passing.shape[3])


@gluon.jit
def _copy_for_queries(shared, grad, q, k, v, order, high, keys, group):
    used = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _queries_extent(shared, order, wave, high, keys)
        _copy_own(shared, q, grad, wave, batch, head, first)
        key_head = head // group
        for step in range(count):
            n = step * shared.passing.shape[3]
            slot, signal = multistage.producer_acquire(shared.passing_ring, used, 2 * k.block_type.nbytes)
            tma_load(k, [batch, key_head, n, 0], signal, shared.passing.index(slot))
            tma_load(v, [batch, key_head, n, 0], signal, shared.passing_partner.index(slot))
            used += 1


@gluon.jit
def _queries_step(
    shared,
    scoring,
    q_tile,
    grad_tile,
    offset,
    mean,
    acc,
    use,
    limits,
    on_edge,
    ME: gl.constexpr,
    TURNS: gl.constexpr,
):
    """`limits` has each query's first hidden column of this tile."""
    slot = multistage.consumer_wait(shared.passing_ring, use)
    pipeline.await_turn(ME, TURNS)
    pending_s = _start_product(q_tile, shared.passing, slot)
    pending_grad = _start_product(grad_tile, shared.passing_partner, slot)
    pipeline.give_turn(1 - ME, TURNS)
    s = warpgroup_mma_wait(1, deps=[pending_s])
    weights = scores.weigh(s, scoring, offset[:, None])
    if on_edge:  # after the exponentials, the branch also keeps the assembler from moving the wait ahead of them
        weights = gl.where(pipeline.left_of(s, limits), weights, 0.0)
    grad_weights = warpgroup_mma_wait(0, deps=[pending_grad])
    grad_s = pipeline.as_operand(weights * (grad_weights - mean[:, None]), shared.passing)
    pending_acc = warpgroup_mma(grad_s, matrix(shared.passing, slot), acc, is_async=True)
    acc, grad_s = warpgroup_mma_wait(0, deps=[pending_acc, grad_s])
    multistage.consumer_release(shared.passing_ring, slot)
    return acc


@gluon.jit
def _sum_for_queries(
    shared,
    grad_q,
    terms,
    out,
    lse,
    scoring,
    order,
    high,
    queries,
    keys,
    ME: gl.constexpr,
    TURNS: gl.constexpr,
    HELD: gl.constexpr,
):
    BLOCK_N: gl.constexpr = shared.passing.shape[3]
    WIDTH: gl.constexpr = shared.passing.shape[4]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(BLOCK_N))
    # The rows of a warp and of a thread are those of a product, so that the row sums need no exchange.
    VECTORS: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=product_layout(WIDTH), k_width=8)
    length = order.tiles * (CONSUMERS * WGMMA_M)
    pipeline.begin(ME, CONSUMERS, TURNS)
    used = 0
    for wave in range(pipeline.count_items(order)):
        batch, head, first, count = _queries_extent(shared, order, wave, high, keys)
        first += ME * WGMMA_M
        rows = first + gl.arange(0, WGMMA_M, BY_ROW)
        limits = gl.minimum(rows + high + 1, keys)
        whole = gl.maximum(gl.minimum(first + high + 1, keys), 0) // BLOCK_N

        out_rows = first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, VECTORS))[:, None]
        features = gl.arange(0, WIDTH, gl.SliceLayout(0, VECTORS))[None, :]
        inside = (out_rows < queries) & (features < out.width)
        out_tile = gl.load(tiles.row_address(out, batch, head, out_rows) + features, inside, other=0.0)
        offset = scores.saved_offset(tiles.row_address(lse, batch, head, rows), rows < queries, True)
        own_slot = multistage.consumer_wait(shared.own_ring, wave * CONSUMERS + ME)
        mean = gl.sum(out_tile.to(gl.float32) * matrix(shared.own_partner, ME).load(VECTORS).to(gl.float32), 1)
        mean = gl.convert_layout(mean, BY_ROW, assert_trivial=True)
        gl.store(terms + (batch * order.heads + head) * 2 * length + rows, offset)
        gl.store(terms + ((batch * order.heads + head) * 2 + 1) * length + rows, mean)

        q_tile, grad_tile = _own_tiles(shared, own_slot, HELD)
        acc = gl.zeros([WGMMA_M, WIDTH], gl.float32, product_layout(WIDTH))
        for step in range(count):
            shifted = limits - step * BLOCK_N
            acc = _queries_step(
                shared, scoring, q_tile, grad_tile, offset, mean, acc, used + step, shifted, step >= whole, ME, TURNS
            )
        used += count
        if not HELD:
            fence_async_shared()
            multistage.consumer_release(shared.own_ring, own_slot)
        pipeline.write_tile(grad_q, shared.result, ME, batch, head, first, acc * scoring.scale.to(gl.float32))
    pipeline.finish(ME, TURNS)


@gluon.jit(do_not_specialize=["order", "high", "queries", "keys", "group"])
def gems_attention_backward_queries_specialised(
    grad_q, terms, grad, out, lse, q, k, v, scoring, order, high, queries, keys, group,
    STAGES: gl.constexpr, TURNS: gl.constexpr, HELD: gl.constexpr,
):  # fmt: skip
    shared = _make_shared(q, k, STAGES)
    fence_async_shared()
    gl.warp_specialize(
        [
            (
                _sum_for_queries,
                (shared, grad_q, terms, out, lse, scoring, order, high, queries, keys, 0, TURNS, HELD),
            ),
            (
                _sum_for_queries,
                (shared, grad_q, terms, out, lse, scoring, order, high, queries, keys, 1, TURNS, HELD),
            ),
            (_copy_for_queries, (shared, grad, q, k, v, order, high, keys, group)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _keys_extent(shared, order, wave, high, queries):
    """(batch, key head, first key, first tile of queries, tile after the last) of a work item."""
    BLOCK_M: gl.constexpr = shared.passing.shape[3]
    batch, key_head, rank = pipeline.find_item(order, wave)
    first = rank * (CONSUMERS * WGMMA_M)
    stop = gl.cdiv(queries, BLOCK_M)
    return batch, key_head, first, gl.minimum(gl.maximum(first - high, 0) // BLOCK_M, stop), stop


@gluon.jit
def _copy_for_keys(shared, vectors, terms, grad, q, k, v, order, high, queries, group, length):
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + 2 * terms.block_type.nbytes
    used = 0
    for wave in range(pipeline.count_items(order)):
        batch, key_head, first, start, stop = _keys_extent(shared, order, wave, high, queries)
        _copy_own(shared, k, v, wave, batch, key_head, first)
        for tile in range(start, stop):
            m = tile * shared.passing.shape[3]
            for head in range(key_head * group, key_head * group + group):
                slot, signal = multistage.producer_acquire(shared.passing_ring, used, BYTES)
                tma_load(q, [batch, head, m, 0], signal, shared.passing.index(slot))
                tma_load(grad, [batch, head, m, 0], signal, shared.passing_partner.index(slot))
                at = (batch * order.heads * group + head) * 2 * length + m
                tma_load(terms, [at], signal, vectors[0].index(slot))
                tma_load(terms, [at + length], signal, vectors[1].index(slot))
                used += 1


@gluon.jit
def _keys_step(
    shared,
    vectors,
    scoring,
    k_tile,
    v_tile,
    k_acc,
    v_acc,
    use,
    limits,
    on_edge,
    ME: gl.constexpr,
    TURNS: gl.constexpr,
):
    """Tiles are (keys, queries). `limits` has each key's first column that sees it."""
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, product_layout(shared.passing.shape[3]))
    slot = multistage.consumer_wait(shared.passing_ring, use)
    pipeline.await_turn(ME, TURNS)
    pending_s = _start_product(k_tile, shared.passing, slot)
    pending_grad = _start_product(v_tile, shared.passing_partner, slot)
    pipeline.give_turn(1 - ME, TURNS)
    offset = vectors[0].index(slot).load(BY_COLUMN)
    s = warpgroup_mma_wait(1, deps=[pending_s])
    weights = scores.weigh(s, scoring, offset[None, :])
    if on_edge:
        weights = gl.where(pipeline.left_of(s, limits), 0.0, weights)
    mean = vectors[1].index(slot).load(BY_COLUMN)
    grad_weights = warpgroup_mma_wait(0, deps=[pending_grad])
    grad_s = pipeline.as_operand(weights * (grad_weights - mean[None, :]), shared.passing)
    rounded = pipeline.as_operand(weights, shared.passing)
    pending_v = warpgroup_mma(rounded, matrix(shared.passing_partner, slot), v_acc, is_async=True)
    pending_k = warpgroup_mma(grad_s, matrix(shared.passing, slot), k_acc, is_async=True)
    k_acc, v_acc, rounded, grad_s = warpgroup_mma_wait(0, deps=[pending_k, pending_v, rounded, grad_s])
    multistage.consumer_release(shared.passing_ring, slot)
    return k_acc, v_acc


@gluon.jit
def _sum_for_keys(
    shared,
    vectors,
    grad_k,
    grad_v,
    scoring,
    order,
    high,
    queries,
    group,
    ME: gl.constexpr,
    TURNS: gl.constexpr,
    HELD: gl.constexpr,
):
    BLOCK_M: gl.constexpr = shared.passing.shape[3]
    WIDTH: gl.constexpr = shared.passing.shape[4]
    pipeline.begin(ME, CONSUMERS, TURNS)
    used = 0
    for wave in range(pipeline.count_items(order)):
        batch, key_head, first, start, stop = _keys_extent(shared, order, wave, high, queries)
        first += ME * WGMMA_M
        limits = first - high + gl.arange(0, WGMMA_M, gl.SliceLayout(1, product_layout(BLOCK_M)))
        on_edge = (gl.minimum(gl.cdiv(gl.maximum(first + WGMMA_M - 1 - high, 0), BLOCK_M), stop) - start) * group
        count = (stop - start) * group

        own_slot = multistage.consumer_wait(shared.own_ring, wave * CONSUMERS + ME)
        k_tile, v_tile = _own_tiles(shared, own_slot, HELD)
        k_acc = gl.zeros([WGMMA_M, WIDTH], gl.float32, product_layout(WIDTH))
        v_acc = gl.zeros([WGMMA_M, WIDTH], gl.float32, product_layout(WIDTH))
        member, limits = 0, limits - start * BLOCK_M
        for step in range(count):
            k_acc, v_acc = _keys_step(
                shared, vectors, scoring, k_tile, v_tile, k_acc, v_acc, used + step, limits, step < on_edge, ME, TURNS
            )
            member = gl.where(member + 1 == group, 0, member + 1)
            limits -= gl.where(member == 0, BLOCK_M, 0)
        used += count
        if not HELD:
            multistage.consumer_release(shared.own_ring, own_slot)
        pipeline.write_tile(grad_v, shared.result, ME, batch, key_head, first, v_acc)
        pipeline.write_tile(grad_k, shared.result, ME, batch, key_head, first, k_acc * scoring.scale.to(gl.float32))
    pipeline.finish(ME, TURNS)


@gluon.jit(do_not_specialize=["order", "high", "queries", "group", "length"])
def gems_attention_backward_keys_specialised(
    grad_k, grad_v, terms, grad, q, k, v, scoring, order, high, queries, group, length,
    STAGES: gl.constexpr, TURNS: gl.constexpr, HELD: gl.constexpr,
):  # fmt: skip
    shared = _make_shared(k, q, STAGES)
    offsets = gl.allocate_shared_memory(gl.float32, [STAGES, terms.block_shape[0]], terms.layout)
    means = gl.allocate_shared_memory(gl.float32, [STAGES, terms.block_shape[0]], terms.layout)
    vectors = offsets, means
    fence_async_shared()
    gl.warp_specialize(
        [
            (_sum_for_keys, (shared, vectors, grad_k, grad_v, scoring, order, high, queries, group, 0, TURNS, HELD)),
            (_sum_for_keys, (shared, vectors, grad_k, grad_v, scoring, order, high, queries, group, 1, TURNS, HELD)),
            (_copy_for_keys, (shared, vectors, terms, grad, q, k, v, order, high, queries, group, length)),
        ],
        [4, 1],
        [240, 24],
    )
