"""One warp has the copy engine fill a ring of stages, and warpgroups multiply them.

The warpgroups never wait for each other, so one keeps the tensor cores busy while another stores or promotes its sums.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.ops.products.epilogue import BY_COLUMN, BY_ROW, SINGLE, finish, store
from flag_gems.runtime import gluon
from flag_gems.runtime.gluon import (
    fence_async_shared,
    gl,
    mbarrier,
    sync_warpgroup,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M
from flag_gems.vendors.nvidia.hopper.ops.specialised import sharing
from flag_gems.vendors.nvidia.hopper.ops.specialised.work import find_window, first_cursor


class Shared(NamedTuple):
    a: Any
    b: Any
    out: Any
    turns: Any
    ring: Any


@gluon.jit
def _make_buffers(source, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [SLOTS] + source.block_type.shape, source.layout)


@gluon.jit
def _matrix(buffers, slot, TRANSPOSED: gl.constexpr):
    matrix = buffers.index(slot)
    if len(matrix.shape) == 3:
        matrix = matrix.reshape([buffers.shape[2], buffers.shape[3]])
    if TRANSPOSED:
        matrix = matrix.permute([1, 0])
    return matrix


@gluon.jit
def _corner(descriptor, plane, row, column):
    if len(descriptor.block_shape) == 3:
        return plane, row, column
    else:
        return row, column


@gluon.jit
def _fetch(source, plane, row, column, signal, buffer, TRANSPOSED: gl.constexpr):
    if TRANSPOSED:
        row, column = column, row
    tma_load(source, _corner(source, plane, row, column), signal, buffer)


@gluon.jit
def _begin(work, M, N, FIND: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr):
    """Finds the first tile, if it can while the kernel before this one still runs."""
    if T.grouped:
        BEGIN()
    tile, cursor = FIND(work, gl.program_id(0), first_cursor(), M, N, T)
    # The condition always holds. Without it the compiler moves the finder's divisions behind the wait.
    if not T.grouped and (tile.row | tile.column) >= 0:
        BEGIN()
    return tile, cursor


@gluon.jit
def _copy(shared, a, b, work, M, N, FIND: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr):
    BANDS: gl.constexpr = T.height // WGMMA_M
    number = gl.program_id(0)
    used = 0
    tile, cursor = _begin(work, M, N, FIND, T, BEGIN)
    while tile.steps >= 0:
        for step in range(tile.steps):
            plane, depth = tile.plane, tile.depth + step * T.depth
            if T.windows:
                plane, depth = find_window(depth, tile.end, T.depth)
            slot, signal = multistage.producer_acquire(
                shared.ring, used + step, BANDS * a.block_type.nbytes + b.block_type.nbytes
            )
            _fetch(b, plane, depth, tile.column, signal, shared.b.index(slot), T.b_transposed)
            for band in gl.static_range(BANDS):
                buffer = shared.a.index(slot * BANDS + band)
                _fetch(a, plane, tile.row + band * WGMMA_M, depth, signal, buffer, T.a_transposed)
        used += tile.steps
        number += gl.num_programs(0)
        tile, cursor = FIND(work, number, cursor, M, N, T)


@gluon.jit
def _start_product(shared, slot, band, into, adds, T: gl.constexpr):
    left = _matrix(shared.a, slot * (T.height // WGMMA_M) + band, T.a_transposed)
    return warpgroup_mma(left, _matrix(shared.b, slot, T.b_transposed), into, use_acc=adds, is_async=True)


@gluon.jit
def _zeros(T: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.width, T.depth // 4])
    return gl.zeros([WGMMA_M, T.width], gl.float32, layout)


@gluon.jit
def _wait_for(pending, OUTSTANDING: gl.constexpr):
    if len(pending) == 1:
        return (warpgroup_mma_wait(OUTSTANDING, deps=pending),)
    else:
        return warpgroup_mma_wait(OUTSTANDING, deps=pending)


@gluon.jit
def _sum(shared, used, steps, first_band, ME: gl.constexpr, T: gl.constexpr):
    """A tile's sums, as a tuple of this warpgroup's bands."""
    sums = (_zeros(T),) * T.bands
    previous = 0
    for step in range(steps):
        slot = multistage.consumer_wait(shared.ring, used + step)
        pending = ()
        for band in gl.static_range(T.bands):
            pending += (_start_product(shared, slot, first_band + band, sums[band], step > 0, T),)
        sums = _wait_for(pending, T.bands)
        multistage.consumer_release(shared.ring, previous, step > 0)
        previous = slot
    if T.turns:
        sync_warpgroup()  # all warps have seen this turn, also if it had no steps
        mbarrier.arrive(shared.turns.index(1 - ME))
    sums = _wait_for(sums, 0)
    multistage.consumer_release(shared.ring, previous, steps > 0)
    return sums


@gluon.jit
def _sum_promoted(shared, used, steps, first_band, T: gl.constexpr):
    """The same, but each step's sums move from the tensor cores' short accumulators to float32."""
    sums = (_zeros(T),) * T.bands
    short = _zeros(T)
    for step in range(steps):
        slot = multistage.consumer_wait(shared.ring, used + step)
        promoted = ()
        for band in gl.static_range(T.bands):
            short = warpgroup_mma_wait(0, deps=[_start_product(shared, slot, first_band + band, short, False, T)])
            if band == T.bands - 1:
                multistage.consumer_release(shared.ring, slot)
            promoted += (sums[band] + short,)
        sums = promoted
    return sums


@gluon.jit
def _store_rows(ragged, buffer, tile, row, column, N, T: gl.constexpr):
    """Those that belong to the tile's group. The copy engine stops only at a tensor's edges."""
    if T.out_transposed:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [2, 2], [0, 1])
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, layout))
    columns = gl.multiple_of(column, 64) + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))
    rows = gl.where(rows >= tile.start, rows, tile.end)
    store(ragged[0], ragged[1], buffer.load(layout), 0, rows, columns, tile.end, N)


@gluon.jit
def _write(shared, out, ragged, values, tile, row, column, N, PIECE: gl.constexpr, ME: gl.constexpr, T: gl.constexpr):
    """In pieces, which take turns with this warpgroup's buffers. `PIECE` is the number of the first within the tile."""
    WIDTH: gl.constexpr = values.shape[1]
    PIECES: gl.constexpr = WIDTH // out.block_shape[-1]
    if PIECES > 1:
        left, right = values.reshape([WGMMA_M, 2, WIDTH // 2]).permute([0, 2, 1]).split()
        _write(shared, out, ragged, left, tile, row, column, N, PIECE, ME, T)
        _write(shared, out, ragged, right, tile, row, column + WIDTH // 2, N, PIECE + PIECES // 2, ME, T)
    else:
        SLOT: gl.constexpr = ME * T.buffers + PIECE % T.buffers
        tma_store_wait(T.buffers - 1)
        sync_warpgroup()
        _matrix(shared.out, SLOT, False).store(values)
        fence_async_shared()
        sync_warpgroup()
        if ragged is False:
            tma_store(out, _corner(out, tile.plane, row, column), shared.out.index(SLOT))
        elif T.out_transposed or (row < tile.start) | (row + WGMMA_M > tile.end):
            tma_store_wait(0)  # the next piece counts on this one's being a copy
            _store_rows(ragged, _matrix(shared.out, SLOT, False), tile, row, column, N, T)
        else:
            tma_store(out, _corner(out, tile.plane, row, column), shared.out.index(SLOT))


@gluon.jit
def _prefetch_term(term, tile, M, N, T: gl.constexpr):
    """Brings a scale or a bias into the first-level cache, so that the tensor cores do not idle while it is read."""
    lines = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    if term.kind == BY_COLUMN:
        offsets = gl.minimum(tile.column + lines * T.width // 128, N - 1).to(gl.int64) * term.strides[2]
    elif term.kind == BY_ROW:
        offsets = gl.minimum(tile.row + lines * T.height // 128, M - 1).to(gl.int64) * term.strides[1]
    else:
        offsets = lines * 0
    if term.kind == BY_COLUMN or term.kind == BY_ROW or term.kind == SINGLE:
        addresses = term.data + tile.plane.to(gl.int64) * term.strides[0] + offsets
        gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [addresses], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _prefetch(epilogue, tile, M, N, T: gl.constexpr):
    if epilogue is not False:
        _prefetch_term(epilogue.row_scales, tile, M, N, T)
        _prefetch_term(epilogue.column_scales, tile, M, N, T)
        _prefetch_term(epilogue.addend, tile, M, N, T)


@gluon.jit
def _deliver(shared, out, ragged, partials, epilogue, work, tile, sums, M, N, ME: gl.constexpr, T: gl.constexpr):
    """To the result, or from a helper to the tile's owner."""
    BANDS: gl.constexpr = T.height // WGMMA_M
    PIECES: gl.constexpr = T.width // out.block_shape[-1]
    FIRST_BAND: gl.constexpr = 0 if T.turns else ME * T.bands
    for band in gl.static_range(T.bands):
        values, place = sums[band], tile.run * BANDS + FIRST_BAND + band
        if T.shares and tile.helpers < 0:
            sharing.hand_over(partials, place, values)
        else:
            if T.shares:
                values = sharing.collect(partials, place, work.shared * BANDS, tile.helpers, values)
            row = tile.row + (FIRST_BAND + band) * WGMMA_M
            if epilogue is not False:
                rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, values.type.layout))
                columns = tile.column + gl.arange(0, T.width, gl.SliceLayout(0, values.type.layout))
                values = finish(values, epilogue, tile.plane, rows, columns, M, N)
            _write(shared, out, ragged, values.to(out.dtype), tile, row, tile.column, N, band * PIECES, ME, T)


@gluon.jit
def _multiply(
    shared, out, ragged, partials, epilogue, work, M, N,
    FIND: gl.constexpr, ME: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr,
):  # fmt: skip
    number = gl.program_id(0)
    used, count = 0, 0
    tile, cursor = _begin(work, M, N, FIND, T, BEGIN)
    while tile.steps >= 0:
        if not T.turns or count & 1 == ME:
            _prefetch(epilogue, tile, M, N, T)
            if T.turns:
                # A phase tells only two laps of the ring apart, so the other warpgroup must have seen its last stage.
                mbarrier.wait(shared.turns.index(ME), (count - 1) >> 1 & 1)
            if T.promoted:
                sums = _sum_promoted(shared, used, tile.steps, ME * T.bands, T)
            else:
                sums = _sum(shared, used, tile.steps, 0 if T.turns else ME * T.bands, ME, T)
            _deliver(shared, out, ragged, partials, epilogue, work, tile, sums, M, N, ME, T)
        used += tile.steps
        count += 1
        number += gl.num_programs(0)
        tile, cursor = FIND(work, number, cursor, M, N, T)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["work", "M"])
def gems_matmul_specialised(
    out, ragged, partials, a, b, epilogue, work, M, N, FIND: gl.constexpr, T: gl.constexpr, BEGIN: gl.constexpr
):  # fmt: skip
    """`T` is a `Tiling`, and `FIND` the finder for `work`. False stands for a part that is absent.

    `ragged` is the result's pointer and strides, if groups are ranges of its rows.
    """
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for who in gl.static_range(2 * T.turns):
        mbarrier.init(turns.index(who), count=1)
    shared = Shared(
        _make_buffers(a, T.stages * T.height // WGMMA_M),
        _make_buffers(b, T.stages),
        _make_buffers(out, T.consumers * T.buffers),
        turns,
        multistage.make_barriers(T.stages, 1 if T.turns else T.consumers),
    )
    fence_async_shared()
    if T.consumers == 2:
        gl.warp_specialize(
            [
                (_multiply, (shared, out, ragged, partials, epilogue, work, M, N, FIND, 0, T, BEGIN)),
                (_multiply, (shared, out, ragged, partials, epilogue, work, M, N, FIND, 1, T, BEGIN)),
                (_copy, (shared, a, b, work, M, N, FIND, T, BEGIN)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (shared, out, ragged, partials, epilogue, work, M, N, FIND, 0, T, BEGIN)),
                (_multiply, (shared, out, ragged, partials, epilogue, work, M, N, FIND, 1, T, BEGIN)),
                (_multiply, (shared, out, ragged, partials, epilogue, work, M, N, FIND, 2, T, BEGIN)),
                (_copy, (shared, a, b, work, M, N, FIND, T, BEGIN)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
