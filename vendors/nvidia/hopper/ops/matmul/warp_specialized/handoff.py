"""The warp-specialized matmul for a `FusedGemm`, whose epilogue has a warpgroup of its own.

Two consumers cooperate on a 128 x 256 tile, as in `kernel`. With two `bs`, each of those fills half of its columns.
A consumer rounds its 64 rows into one hand-off buffer in shared memory, and starts its next tile at once. The epilogue
warpgroup takes those rows into registers, which frees the buffer for the other consumer, and works through them while
the tensor cores run. So an epilogue costs little time if it takes no longer than a tile's K loop.

There is no producer warp: ptxas refuses a wgmma of this width in a kernel of four warpgroups. The second consumer
issues the TMA loads, while its wgmma runs. It is the later of the two, so the stage that it has just released is free.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.fused.matmul.fused_gemm import Block, Matrix, load_blocks
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import (
    fence_async_shared,
    gl,
    mbarrier,
    reinterpret,
    sync_warpgroup,
    warpgroup_mma_wait,
)
from flag_gems.runtime.planning.operands import Descriptor, Opaque
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.kernel import (
    issue_wgmma,
    load_block,
    make_buffers,
    zero_accumulator,
)
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.scheduler import first_cursor, schedule_dense
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


class SharedMemory(NamedTuple):
    a: gl.shared_memory_descriptor  # a buffer for each consumer of each stage
    b: gl.shared_memory_descriptor  # one for each stage
    b_parts: gl.shared_memory_descriptor  # the same, with a buffer for each of the `bs`
    handoff: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor  # an mbarrier: a consumer has written the hand-off buffer
    turns: gl.shared_memory_descriptor  # an mbarrier for each consumer: it may write that buffer
    barriers: multistage.Barriers  # of the stages


class Later(NamedTuple):
    """One of `FusedGemm.terms`, which follow each other along K, or of its `siblings`, which do so along N."""

    a: Descriptor
    b: Descriptor
    out: Matrix | bool  # of a sibling
    N: int
    offset: Opaque  # from the one before, in whole blocks


@gluon.jit
def _locate(work, number, M, N, PARTS: gl.constexpr, T: gl.constexpr):
    """The first row of a tile, and its first column in each of the `bs`."""
    tile = schedule_dense(work, number, first_cursor(), M, N * PARTS, T)[0]
    return tile.row, gl.multiple_of(tile.column // PARTS, T.block_n // PARTS)


@gluon.jit
def _load_blocks(smem, a, bs, later, NEXT: gl.constexpr, stage, full, row, column, k, T: gl.constexpr):
    """From `a` and `bs`, unless the place is in number `NEXT` of `later`, or beyond it."""
    if later is not False and NEXT < len(later) and (column if T.siblings else k) >= later[NEXT].offset:
        then = later[NEXT]
        at = (column - then.offset, k) if T.siblings else (column, k - then.offset)
        _load_blocks(smem, then.a, (then.b,), later, NEXT + 1, stage, full, row, at[0], at[1], T)
    else:
        for i in gl.static_range(len(bs)):
            load_block(bs[i], 0, k, column, full, smem.b_parts.index(stage * len(bs) + i), T.b_transposed)
        for i in gl.static_range(2):
            load_block(a, 0, row + i * WGMMA_M, k, full, smem.a.index(stage * 2 + i), T.a_transposed)


@gluon.jit
def _load_stage(smem, a, bs, later, iteration, row, column, k, T: gl.constexpr):
    BYTES: gl.constexpr = 2 * a.block_type.nbytes + len(bs) * bs[0].block_type.nbytes
    stage, full = multistage.producer_acquire(smem.barriers, iteration, BYTES)
    _load_blocks(smem, a, bs, later, 0, stage, full, row, column, k, T)


@gluon.jit
def _consumer(smem, a, bs, later, work, M, N, CONSUMER: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr):
    """The loads are `AHEAD` steps ahead, and a tile has at least so many."""
    AHEAD: gl.constexpr = T.stages - 1
    number = gl.program_id(0)
    next_row, next_column = _locate(work, number, M, N, len(bs), T)
    if CONSUMER == 1:
        BEGIN()
        for step in range(AHEAD):
            _load_stage(smem, a, bs, later, step, next_row, next_column, step * T.block_k, T)
    for count in range(gl.cdiv(work.whole_tiles - number, gl.num_programs(0))):
        row, column = next_row, next_column
        number += gl.num_programs(0)
        next_row, next_column = _locate(work, number, M, N, len(bs), T)
        acc, previous = zero_accumulator(T), 0
        for step in range(work.steps):
            iteration = count * work.steps + step
            stage = multistage.consumer_wait(smem.barriers, iteration)
            acc = warpgroup_mma_wait(1, deps=[issue_wgmma(smem, stage, CONSUMER, acc, step > 0, T)])
            multistage.consumer_release(smem.barriers, previous, step > 0)
            previous = stage
            if CONSUMER == 1:
                is_own = step + AHEAD < work.steps
                if is_own | (number < work.whole_tiles):
                    k = gl.where(is_own, step + AHEAD, step + AHEAD - work.steps) * T.block_k
                    at = gl.where(is_own, row, next_row), gl.where(is_own, column, next_column)
                    _load_stage(smem, a, bs, later, iteration + AHEAD, at[0], at[1], k, T)
        acc = warpgroup_mma_wait(0, deps=[acc])
        multistage.consumer_release(smem.barriers, previous)
        values = acc.to(smem.handoff.dtype)
        mbarrier.wait(smem.turns.index(CONSUMER), (count + 1 - CONSUMER) & 1)
        smem.handoff.store(values)
        sync_warpgroup()
        mbarrier.arrive(smem.filled)


@gluon.jit
def _prefetch(inputs, row, column, M, N, WIDTH: gl.constexpr):
    """Brings a consumer's rows of the inputs into L2, 64 bytes at a time."""
    if inputs is not False:
        piece = gl.arange(0, WGMMA_M * WIDTH // 32, gl.BlockedLayout([1], [32], [4], [0]))
        rows = gl.minimum(row + piece // (WIDTH // 32), M - 1).to(gl.int64)
        columns = gl.minimum(column + piece % (WIDTH // 32) * 32, N - 1)
        for i in gl.static_range(len(inputs)):
            addresses = inputs[i].data + rows * inputs[i].pitch + columns
            gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _take_rows(smem, half, PARTS: gl.constexpr, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    """The rows of consumer number `half`, as a tuple of the epilogue's `results`."""
    WIDTH: gl.constexpr = smem.handoff.shape[1] // PARTS
    mbarrier.wait(smem.filled, half)
    blocks = ()
    for i in gl.static_range(WGMMA_M // ROWS):
        results = ()
        for part in gl.static_range(PARTS):
            results += (smem.handoff.slice(i * ROWS, ROWS).slice(part * WIDTH, WIDTH, 1).load(LAYOUT),)
        blocks += (results,)
    sync_warpgroup()
    mbarrier.arrive(smem.turns.index(1 - half))
    return blocks


@gluon.jit
def _find_sibling(out, N, later, column):
    """The `Matrix` that a tile belongs in, its width, and the tile's first column there."""
    data, pitch, start, offset = out.data, out.pitch, 0, 0
    for i in gl.static_range(len(later)):
        offset += later[i].offset
        is_past = column >= offset
        data, pitch = gl.where(is_past, later[i].out.data, data), gl.where(is_past, later[i].out.pitch, pitch)
        N, start = gl.where(is_past, later[i].N, N), gl.where(is_past, offset, start)
    return Matrix(data, pitch), N, gl.multiple_of(column - start, 8)


@gluon.jit
def _epilogue(
    smem, inputs, operands, later, work, M, first_N, all_columns,
    PARTS: gl.constexpr, EPILOGUE: gl.constexpr, ROWS: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr,
):  # fmt: skip
    WIDTH: gl.constexpr = T.block_n // PARTS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [ROWS // 4, 128 // ROWS], [4, 1], [1, 0])  # a row to a thread
    BEGIN()
    for number in range(gl.program_id(0), work.whole_tiles, gl.num_programs(0)):
        first_row, column = _locate(work, number, M, all_columns, PARTS, T)
        N = first_N
        if T.siblings:
            out, N, column = _find_sibling(operands, N, later, column)
        columns = column + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        _prefetch(inputs, first_row, column, M, N, WIDTH)
        for half in range(2):
            rows = first_row + half * WGMMA_M + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
            place = column // WIDTH
            loaded = (load_blocks(inputs, Block(rows, columns, place, M, N)),)
            blocks = _take_rows(smem, half, PARTS, ROWS, LAYOUT)
            if half == 0:
                _prefetch(inputs, first_row + WGMMA_M, column, M, N, WIDTH)
            for i in gl.static_range(len(blocks)):
                if i + 1 < len(blocks):  # a block ahead, as the compiler moves no load above a store
                    loaded += (load_blocks(inputs, Block(rows + (i + 1) * ROWS, columns, place, M, N)),)
                block = Block(rows + i * ROWS, columns, place, M, N)
                EPILOGUE(blocks[i], loaded[i], out if T.siblings else operands, block)


@gluon.jit(do_not_specialize=["work", "M", "all_columns"])
def gems_matmul_handoff(
    a, b, second_b, later, inputs, operands, work, M, N, all_columns,
    EPILOGUE: gl.constexpr, ROWS: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr,
):  # fmt: skip
    """`a`, `b` and `second_b` are TMA descriptors. `second_b`, `later` and `inputs` may be False.

    `all_columns` counts those of the siblings too. The epilogue gets blocks of `ROWS` rows.
    """
    PARTS: gl.constexpr = 1 if second_b is False else 2
    b_parts = make_buffers(b, T.stages * PARTS)
    if second_b is False:
        bs, b_stages = (b,), b_parts
    else:
        bs, b_stages = (b, second_b), reinterpret(b_parts, b.dtype, [T.stages, T.block_n, T.block_k], b.layout)
    smem = SharedMemory(
        make_buffers(a, T.stages * 2),
        b_stages,
        b_parts,
        gl.allocate_shared_memory(a.dtype, [WGMMA_M, T.block_n], a.layout),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        multistage.make_barriers(T.stages, 2),
    )
    mbarrier.init(smem.filled, count=1)
    for consumer in gl.static_range(2):
        mbarrier.init(smem.turns.index(consumer), count=1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (smem, a, bs, later, work, M, all_columns, 0, T, BEGIN)),
            (_consumer, (smem, a, bs, later, work, M, all_columns, 1, T, BEGIN)),
            (_epilogue, (smem, inputs, operands, later, work, M, N, all_columns, PARTS, EPILOGUE, ROWS, T, BEGIN)),
        ],
        [4, 4],  # the warps of each partition after the first
        [168, 168],  # and their registers per thread
    )
