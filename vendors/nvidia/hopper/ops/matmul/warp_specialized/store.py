"""How a consumer warpgroup finishes a tile: the stream-K fix-up, the epilogue, and TMA stores through shared memory."""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.matmul.epilogue import BY_COLUMN, BY_ROW, SINGLE, finish, store
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, sync_warpgroup, tma_store, tma_store_wait
from flag_gems.runtime.planning.operands import Shape, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized import stream_k
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.blocks import as_matrix, coordinates
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


class RaggedOut(NamedTuple):
    """The result of a GEMM that is grouped along M, for the tiles that cross a group's boundary."""

    pointer: TensorSpec
    strides: Shape


@gluon.jit
def _store_rows(ragged, buffer, tile, row, column, N, T: gl.constexpr):
    """A masked store of the rows that belong to the tile's group. TMA can mask only at a tensor's edges."""
    if T.out_transposed:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [2, 2], [0, 1])
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, layout))
    columns = gl.multiple_of(column, 64) + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))
    rows = gl.where(rows >= tile.start, rows, tile.end)
    store(ragged.pointer, ragged.strides, buffer.load(layout), 0, rows, columns, tile.end, N)


@gluon.jit
def _write(
    smem, out, ragged, values, tile, row, column, N, PIECE: gl.constexpr, CONSUMER: gl.constexpr, T: gl.constexpr
):
    """Stores a subtile in 128-byte-wide pieces, through this consumer's buffers. `PIECE` numbers the first."""
    WIDTH: gl.constexpr = values.shape[1]
    PIECES: gl.constexpr = WIDTH // out.block_shape[-1]
    if PIECES > 1:
        left, right = values.reshape([WGMMA_M, 2, WIDTH // 2]).permute([0, 2, 1]).split()
        _write(smem, out, ragged, left, tile, row, column, N, PIECE, CONSUMER, T)
        _write(smem, out, ragged, right, tile, row, column + WIDTH // 2, N, PIECE + PIECES // 2, CONSUMER, T)
    else:
        BUFFER: gl.constexpr = CONSUMER * T.buffers + PIECE % T.buffers
        tma_store_wait(T.buffers - 1)
        sync_warpgroup()
        as_matrix(smem.out, BUFFER, False).store(values)
        fence_async_shared()
        sync_warpgroup()
        if ragged is False:
            tma_store(out, coordinates(out, tile.plane, row, column), smem.out.index(BUFFER))
        elif T.out_transposed or (row < tile.start) | (row + WGMMA_M > tile.end):
            tma_store_wait(0)  # this piece issues no TMA store, so the next piece's wait would be one short
            _store_rows(ragged, as_matrix(smem.out, BUFFER, False), tile, row, column, N, T)
        else:
            tma_store(out, coordinates(out, tile.plane, row, column), smem.out.index(BUFFER))


@gluon.jit
def _prefetch_term(term, tile, M, N, T: gl.constexpr):
    """Brings a scale or a bias into L1, so that the tensor cores do not idle while it is read."""
    lines = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    if term.kind == BY_COLUMN:
        offsets = gl.minimum(tile.column + lines * T.block_n // 128, N - 1).to(gl.int64) * term.strides[2]
    elif term.kind == BY_ROW:
        offsets = gl.minimum(tile.row + lines * T.block_m // 128, M - 1).to(gl.int64) * term.strides[1]
    else:
        offsets = lines * 0
    if term.kind == BY_COLUMN or term.kind == BY_ROW or term.kind == SINGLE:
        addresses = term.data + tile.plane.to(gl.int64) * term.strides[0] + offsets
        gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [addresses], gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_epilogue(epilogue, tile, M, N, T: gl.constexpr):
    if epilogue is not False:
        _prefetch_term(epilogue.row_scales, tile, M, N, T)
        _prefetch_term(epilogue.column_scales, tile, M, N, T)
        _prefetch_term(epilogue.addend, tile, M, N, T)


@gluon.jit
def finish_tile(smem, out, ragged, partials, epilogue, work, tile, acc, M, N, CONSUMER: gl.constexpr, T: gl.constexpr):
    """Applies the epilogue and stores the tile. A stream-K peer stores its partial accumulator instead."""
    SUBTILES: gl.constexpr = T.block_m // WGMMA_M
    PIECES: gl.constexpr = T.block_n // out.block_shape[-1]
    FIRST_SUBTILE: gl.constexpr = 0 if T.pingpong else CONSUMER * T.subtiles
    for subtile in gl.static_range(T.subtiles):
        values, place = acc[subtile], tile.run * SUBTILES + FIRST_SUBTILE + subtile
        if T.stream_k and tile.peers < 0:
            stream_k.store_partials(partials, place, values)
        else:
            if T.stream_k:
                values = stream_k.fix_up(partials, place, work.split_tiles * SUBTILES, tile.peers, values)
            row = tile.row + (FIRST_SUBTILE + subtile) * WGMMA_M
            if epilogue is not False:
                rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, values.type.layout))
                columns = tile.column + gl.arange(0, T.block_n, gl.SliceLayout(0, values.type.layout))
                values = finish(values, epilogue, tile.plane, rows, columns, M, N)
            _write(smem, out, ragged, values.to(out.dtype), tile, row, tile.column, N, subtile * PIECES, CONSUMER, T)
