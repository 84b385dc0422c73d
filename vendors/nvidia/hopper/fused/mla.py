"""Latent attention on Hopper: the formula and the schedule of fused/mla/kernels.py, warp-specialised.

The sums of 64 heads take 256 registers a thread, so two warpgroups hold half of the columns each. The first also
computes the scores and the softmax, and hands the weights to the second through shared memory. A producer warpgroup
gathers the keys with `cp.async`, which suits any page size and chosen keys, and fills hidden keys with zeros.

Q and two tiles of keys fill shared memory. So each half of a tile has its own mbarriers, and is refilled as soon as its
warpgroup has read it. Prefetching into L2 was slower, and overlapping the softmax with the products gained nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.fused.mla import kernels, schedule
from flag_gems.fused.mla.attention import Choice, choose_portable, plan_attention
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import (
    cp_async,
    cp_async_arrive,
    fence_async_shared,
    gl,
    mbarrier,
    sync_warpgroup,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from flag_gems.runtime.declare import override
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention.parts import accumulator_layout, by_row, operand_layout, zero_tile
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M, Barriers

_BLOCK_N = gl.constexpr(64)
_STAGES = gl.constexpr(2)
_THREADS = gl.constexpr(128)  # of a warpgroup


class Tiles(NamedTuple):
    """Of Q, or of the keys. Each is [stages, 64, columns]."""

    left: gl.shared_memory_descriptor  # the first half of the latent part
    right: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor


class SharedStorage(NamedTuple):
    q: Tiles
    k: Tiles
    bias: gl.shared_memory_descriptor  # [stages, keys]: 0, or -inf for a hidden key
    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor  # for the rows of the sums
    q_barriers: Barriers
    left_barriers: Barriers  # also for the keys' RoPE part and bias
    right_barriers: Barriers
    handover: Barriers  # of the weights and factors


@gluon.constexpr_function
def _shared_layout(columns):
    return gl.NVMMASharedLayout(swizzle_byte_width=min(2 * columns, 128), element_bitwidth=16, rank=2)


@gluon.constexpr_function
def _copy_layout():
    """Eight threads copy 128 bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _make_tiles(DTYPE: gl.constexpr, STAGES: gl.constexpr, HALF: gl.constexpr):
    return Tiles(
        gl.allocate_shared_memory(DTYPE, [STAGES, WGMMA_M, HALF], _shared_layout(HALF)),
        gl.allocate_shared_memory(DTYPE, [STAGES, WGMMA_M, HALF], _shared_layout(HALF)),
        gl.allocate_shared_memory(DTYPE, [STAGES, WGMMA_M, 64], _shared_layout(64)),
    )


@gluon.jit
def _make_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=ARRIVALS)
        mbarrier.init(empty.index(stage), count=1)
    return Barriers(full, empty)


@gluon.jit
def _acquire(barriers, iteration):
    """Waits until a stage is empty, and returns it."""
    STAGES: gl.constexpr = barriers.full.shape[0]
    mbarrier.wait(barriers.empty.index(iteration % STAGES), (iteration // STAGES + 1) % 2)
    return iteration % STAGES


@gluon.jit
def _commit(barriers, stage):
    sync_warpgroup()
    mbarrier.arrive(barriers.full.index(stage))


@gluon.jit
def _gather(buffer, rows, inside, COLUMNS: gl.constexpr):
    column = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _copy_layout()))[None, :]
    cp_async(buffer, rows[:, None] + column, inside[:, None] & (column < COLUMNS))


@gluon.jit
def _producer(smem, q, keys, work):
    HALF: gl.constexpr = smem.k.left.shape[2]
    ROPE: gl.constexpr = keys.ROPE
    lane, worker = gl.arange(0, _BLOCK_N, gl.SliceLayout(1, _copy_layout())), gl.program_id(1)
    row, each, iteration = gl.program_id(0) * WGMMA_M + lane, schedule.share(work), 0
    first_stream, end_stream = schedule.streams_of(work, each, worker)
    for stream in range(first_stream, end_stream):
        first, last, _ = schedule.piece(work, each, worker, stream)
        length = schedule.length_of(work, stream)
        q_latent, q_rope = kernels.query_rows(q, work, stream, row)
        _acquire(smem.q_barriers, stream - first_stream)
        _gather(smem.q.left.index(0), q_latent, row < q.rows, HALF)
        _gather(smem.q.right.index(0), q_latent + HALF, row < q.rows, HALF)
        if ROPE > 0:
            _gather(smem.q.rope.index(0), q_rope, row < q.rows, ROPE)
        cp_async_arrive(smem.q_barriers.full.index(0), increment_count=False)
        for tile in range(first, last):
            latents, ropes, visible = kernels.key_rows(keys, work, stream, length, tile * _BLOCK_N + lane)
            stage = _acquire(smem.left_barriers, iteration)
            _gather(smem.k.left.index(stage), latents, visible, HALF)
            if ROPE > 0:
                _gather(smem.k.rope.index(stage), ropes, visible, ROPE)
            cp_async_arrive(smem.left_barriers.full.index(stage), increment_count=False)
            smem.bias.index(stage).store(gl.where(visible, 0.0, float("-inf")))
            _commit(smem.left_barriers, stage)
            _acquire(smem.right_barriers, iteration)
            _gather(smem.k.right.index(stage), latents + HALF, visible, HALF)
            cp_async_arrive(smem.right_barriers.full.index(stage), increment_count=False)
            iteration += 1
    gluon.cp_async_wait(0)


@gluon.jit
def _issue_scores(smem, iteration, ROPE: gl.constexpr):
    stage = multistage.consumer_wait(smem.left_barriers, iteration)
    fence_async_shared()
    left = smem.k.left.index(stage).permute([1, 0])
    scores = warpgroup_mma(smem.q.left.index(0), left, zero_tile(_BLOCK_N), use_acc=False, is_async=True)
    if ROPE > 0:
        scores = warpgroup_mma(smem.q.rope.index(0), smem.k.rope.index(stage).permute([1, 0]), scores, is_async=True)
    multistage.consumer_wait(smem.right_barriers, iteration)
    fence_async_shared()
    return stage, warpgroup_mma(smem.q.right.index(0), smem.k.right.index(stage).permute([1, 0]), scores, is_async=True)


@gluon.jit
def _store(results, q, stream, slot, sums, FIRST_COLUMN: gl.constexpr):
    row = gl.program_id(0) * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, sums.type.layout))
    column = gl.arange(FIRST_COLUMN, FIRST_COLUMN + sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    kernels.store_sums(results, q, stream, slot, row[:, None], column[None, :], sums, 2 * sums.shape[1])


@gluon.jit
def _first_consumer(smem, results, q, work, ROPE: gl.constexpr):
    HALF: gl.constexpr = smem.k.left.shape[2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(_BLOCK_N))
    BY_KEY: gl.constexpr = gl.SliceLayout(0, accumulator_layout(_BLOCK_N))
    row, worker = gl.program_id(0) * WGMMA_M + gl.arange(0, WGMMA_M, BY_ROW), gl.program_id(1)
    each, scale, iteration = schedule.share(work), gl.cast(q.scale, gl.float32) * kernels.LOG2_E, 0
    first_stream, end_stream = schedule.streams_of(work, each, worker)
    for stream in range(first_stream, end_stream):
        first, last, slot = schedule.piece(work, each, worker, stream)
        length, done = schedule.length_of(work, stream), stream - first_stream
        peak, total = gl.full([WGMMA_M], kernels.LOWEST, gl.float32, BY_ROW), gl.zeros([WGMMA_M], gl.float32, BY_ROW)
        sums = zero_tile(HALF)
        multistage.consumer_wait(smem.q_barriers, done)
        for tile in range(first, last):
            stage, pending = _issue_scores(smem, iteration, ROPE)
            bias = smem.bias.index(stage).load(BY_KEY)
            logits = warpgroup_mma_wait(0, deps=[pending]) * scale + bias[None, :]
            if (q.last_query > 0) & ((tile + 1) * _BLOCK_N > length - q.last_query):
                limits = kernels.causal_limits(q, work, stream, row, length) - tile * _BLOCK_N
                logits = gl.where(gl.arange(0, _BLOCK_N, BY_KEY)[None, :] < limits[:, None], logits, float("-inf"))
            weights, decay, peak, total = kernels.softmax_step(logits, peak, total)
            rounded = weights.to(smem.weights.dtype)
            operand = gl.convert_layout(rounded, operand_layout(HALF))
            product = warpgroup_mma(operand, smem.k.left.index(stage), sums * by_row(decay, sums), is_async=True)
            _acquire(smem.handover, iteration + done)
            smem.weights.store(rounded)
            smem.factors.store(decay)
            fence_async_shared()
            _commit(smem.handover, 0)
            mbarrier.arrive(smem.q_barriers.empty.index(0), pred=tile == last - 1)
            sums, operand = warpgroup_mma_wait(0, deps=[product, operand])
            multistage.consumer_release(smem.left_barriers, stage)
            iteration += 1
        factor = kernels.store_stats(results, q, stream, slot, row, peak, total)
        _acquire(smem.handover, iteration + done)
        smem.factors.store(factor)
        _commit(smem.handover, 0)
        _store(results, q, stream, slot, sums * by_row(factor, sums), 0)


@gluon.jit
def _second_consumer(smem, results, q, work):
    HALF: gl.constexpr = smem.k.left.shape[2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(HALF))
    worker, each, iteration = gl.program_id(1), schedule.share(work), 0
    first_stream, end_stream = schedule.streams_of(work, each, worker)
    for stream in range(first_stream, end_stream):
        first, last, slot = schedule.piece(work, each, worker, stream)
        sums, done = zero_tile(HALF), stream - first_stream
        for _ in range(first, last):
            stage = multistage.consumer_wait(smem.right_barriers, iteration)
            fence_async_shared()
            multistage.consumer_wait(smem.handover, iteration + done)
            sums *= smem.factors.load(BY_ROW)[:, None]
            product = warpgroup_mma(smem.weights, smem.k.right.index(stage), sums, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[product])
            multistage.consumer_release(smem.right_barriers, stage)
            mbarrier.arrive(smem.handover.empty.index(0))
            iteration += 1
        multistage.consumer_wait(smem.handover, iteration + done)
        sums *= smem.factors.load(BY_ROW)[:, None]
        multistage.consumer_release(smem.handover, 0)
        _store(results, q, stream, slot, sums, HALF)


@gluon.jit
def gems_mla_specialised(results, q, keys, work, BEGIN: gl.constexpr):
    DTYPE: gl.constexpr = q.latent.dtype.element_ty
    HALF: gl.constexpr = keys.LATENT // 2
    ROPE: gl.constexpr = keys.ROPE
    VECTOR: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    smem = SharedStorage(
        _make_tiles(DTYPE, 1, HALF),
        _make_tiles(DTYPE, _STAGES, HALF),
        gl.allocate_shared_memory(gl.float32, [_STAGES, _BLOCK_N], VECTOR),
        gl.allocate_shared_memory(DTYPE, [WGMMA_M, _BLOCK_N], _shared_layout(_BLOCK_N)),
        gl.allocate_shared_memory(gl.float32, [WGMMA_M], VECTOR),
        _make_barriers(1, _THREADS),
        _make_barriers(_STAGES, _THREADS + 1),  # each thread's copies, and then the bias
        _make_barriers(_STAGES, _THREADS),
        _make_barriers(1, 1),
    )
    BEGIN()
    # fmt: off
    gl.warp_specialize([
        (_first_consumer, (smem, results, q, work, ROPE)),
        (_second_consumer, (smem, results, q, work)),
        (_producer, (smem, q, keys, work)),
    ], [4, 4], [176, 88])
    # fmt: on


def _fits(p: PlanBuilder, q: kernels.Queries, keys: kernels.Keys) -> bool:
    tensors = q.latent, q.rope, keys.latents, keys.ropes
    strides = [stride for each in tensors for size, stride in zip(each.shape[:-1], each.strides) if size > 1]
    is_aligned = all(each.aligned for each in tensors) and not any(stride % 8 for stride in strides)
    is_wide = keys.LATENT.value in (256, 512) and keys.ROPE.value in (0, 32, 64)
    return p.capabilities.gluon and q.latent.itemsize == 2 and is_wide and is_aligned


def _choose(p: PlanBuilder, q: kernels.Queries, keys: kernels.Keys) -> Choice:
    config = p.config("mla_specialised", dict(SPECIALISED=True), rows=q.rows.value)
    if not (config["SPECIALISED"] and _fits(p, q, keys)):
        return choose_portable(p, q, keys)
    options = dict(num_warps=4, enable_reflect_ftz=True)  # keeping denormal weights would slow `exp2`
    return Choice(gems_mla_specialised, WGMMA_M.value, _BLOCK_N.value, 1, options)


@override("flag_gems::latent_attention", vendor="nvidia", arch="hopper")
def plan(p: PlanBuilder, *arguments: Any) -> Any:
    return plan_attention(p, *arguments, choose=_choose, start=early_start(p))
