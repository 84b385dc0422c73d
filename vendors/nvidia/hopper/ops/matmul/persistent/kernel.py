"""The persistent TMA matmul: out = epilogue(a @ b), after Triton's persistent matmul tutorial.

There is one program for each SM, and it computes every `num_programs`-th tile of the result. TMA loads the operands,
and `tl.dot` becomes wgmma. The tile loop and the K loop are flattened into one software pipeline, so a tile's first
loads overlap the epilogue of the tile before. With split-K, a tile covers one part of K and goes to scratch.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.ops.matmul.epilogue import finish, store
from flag_gems.ops.matmul.tiled import accumulate, locate_tile
from flag_gems.runtime.planning.operands import Opaque
from flag_gems.runtime.planning.variants import Constant


class Dims(NamedTuple):
    M: Opaque
    N: int
    planes: int | Opaque  # the matrices of `out`: the batch, or with split-K the splits
    steps: Opaque  # of BLOCK_K, in each tile
    is_split_k: Constant


@triton.jit
def load_tile(matrices, batch, row, column, TRANSPOSED: tl.constexpr):
    """A TMA load, which gives zeros out of bounds. With `TRANSPOSED`, the 2-d or 3-d descriptor is the transpose's."""
    if TRANSPOSED:
        row, column = column, row
    if len(matrices.block_shape) == 3:
        tile = matrices.load([batch, row, column]).reshape(matrices.block_shape[1], matrices.block_shape[2])
    else:
        tile = matrices.load([row, column])
    if TRANSPOSED:
        tile = tile.T
    return tile


@triton.jit
def _indices(tile, row, column):
    return row + tl.arange(0, tile.shape[0]), column + tl.arange(0, tile.shape[1])


@triton.jit
def store_tile(out, strides, tile, plane, row, column, M, N, PIECE: tl.constexpr):
    """Stores `PIECE` columns at a time: a small store buffer leaves shared memory for another pipeline stage.

    `out` is a descriptor if `strides` is None, else a pointer.
    """
    HEIGHT: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    if WIDTH > PIECE:
        left, right = tile.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        store_tile(out, strides, left, plane, row, column, M, N, PIECE)
        store_tile(out, strides, right, plane, row, column + WIDTH // 2, M, N, PIECE)
    elif strides is not None:
        rows, columns = _indices(tile, row, column)
        store(out, strides, tile, plane, rows, columns, M, N)
    elif len(out.block_shape) == 3:
        out.store([plane, row, column], tile.to(out.dtype).reshape(1, HEIGHT, WIDTH))
    else:
        out.store([row, column], tile.to(out.dtype))


@triton.jit
def gems_matmul_persistent(
    out, out_strides, a, b, epilogue, dims,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PIECE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    tiles_m, tiles_n = tl.cdiv(dims.M, BLOCK_M), tl.cdiv(dims.N, BLOCK_N)
    tiles = tiles_m * tiles_n
    tl.assume(dims.steps > 0)
    for work in tl.range(tl.program_id(0), dims.planes * tiles, tl.num_programs(0), flatten=True):
        plane = 0 if dims.planes == 1 else work // tiles
        tile_m, tile_n = locate_tile(work - plane * tiles, tiles_m, tiles_n, 16)
        row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
        first = plane * dims.steps * BLOCK_K if dims.is_split_k else 0
        acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
        for step in range(dims.steps):
            k = first + step * BLOCK_K
            left = load_tile(a, plane, row, k, A_TRANSPOSED)
            acc = accumulate(acc, left, load_tile(b, plane, k, column, B_TRANSPOSED), PRECISION)
        rows, columns = _indices(acc, row, column)
        result = finish(acc, epilogue, plane, rows, columns, dims.M, dims.N)
        store_tile(out, out_strides, result, plane, row, column, dims.M, dims.N, PIECE)
