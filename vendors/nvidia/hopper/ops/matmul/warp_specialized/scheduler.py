"""The tile schedulers: for a dense GEMM with stream-K, and for a GEMM grouped along M or along K.

A scheduler maps a tile's number to a `Tile`. A program asks for rising numbers, so a scheduler may keep its place among
the groups in a `Cursor`.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.matmul.tiled import locate_tile
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl
from flag_gems.runtime.planning.operands import TensorSpec


class Tile(NamedTuple):
    steps: gl.tensor  # of block_k. Negative if there is no such tile
    plane: gl.tensor  # which matrix, in each tensor that has several
    row: gl.tensor
    column: gl.tensor
    k: gl.tensor  # where its K loop starts
    start: gl.tensor  # of its group
    end: gl.tensor
    run: gl.tensor  # stream-K: the partial that a peer writes, or the first that an owner adds
    peers: gl.tensor  # stream-K: how many partials an owner adds. Negative for a peer


class Cursor(NamedTuple):
    group: gl.tensor
    start: gl.tensor
    end: gl.tensor
    tiles_before: gl.tensor  # in all earlier groups


class DenseWork(NamedTuple):
    group_m: int  # see `locate_tile`
    whole_tiles: int  # those that one program computes alone
    split_tiles: int  # those of the last wave, with stream-K
    steps: int
    peers: int  # for each split tile
    peer_steps: int


class GroupedWork(NamedTuple):
    group_m: int
    ends: TensorSpec
    stride: int  # of `ends`
    groups: int
    K: int


@gluon.jit
def first_cursor():
    zero = gl.to_tensor(0)
    return Cursor(zero - 1, zero, zero, zero)


@gluon.jit
def _place(number, M, N, group_m, T: gl.constexpr):
    """The plane, first row and first column of a tile, if all planes are M x N."""
    tiles_m, tiles_n = gl.cdiv(M, T.block_m), gl.cdiv(N, T.block_n)
    plane = number // (tiles_m * tiles_n)
    tile_m, tile_n = locate_tile(number - plane * tiles_m * tiles_n, tiles_m, tiles_n, group_m)
    return plane, tile_m * T.block_m, tile_n * T.block_n


@gluon.jit
def schedule_dense(work, number, cursor, M, N, T: gl.constexpr):
    steps, k, run, peers = gl.where(number < work.whole_tiles, work.steps, -1), 0, 0, 0
    if T.stream_k and number >= work.whole_tiles:
        peer_programs = gl.num_programs(0) - work.split_tiles  # peers are the first programs
        turn, own_steps = (number - work.whole_tiles) // gl.num_programs(0), work.steps - work.peers * work.peer_steps
        if gl.program_id(0) < peer_programs:
            run, peers = turn * peer_programs + gl.program_id(0), -1
            steps = gl.where(run < work.peers * work.split_tiles, work.peer_steps, -1)
            k = (own_steps + run // work.split_tiles * work.peer_steps) * T.block_k
        else:
            run, peers = gl.program_id(0) - peer_programs, work.peers
            steps = gl.where(turn == 0, own_steps, -1)
        number = work.whole_tiles + run % work.split_tiles
    plane, row, column = _place(number, M, N, work.group_m, T)
    return Tile(steps, plane, row, column, k, 0, M, run, peers), cursor


@gluon.jit
def _read_end(work, group, least, most):
    """Clamped, so that bad offsets cannot cause an out-of-bounds access."""
    end = gl.load(work.ends + group * work.stride, (group >= 0) & (group < work.groups), 0)
    return gl.minimum(gl.maximum(end, least), most)


@gluon.jit
def _first_row(start, T: gl.constexpr):
    """TMA starts at multiples of 16 bytes along the contiguous dim."""
    return start & -8 if T.a_transposed else start


@gluon.jit
def _tiles_down(start, end, T: gl.constexpr):
    return gl.where(end > start, gl.cdiv(end - _first_row(start, T), T.block_m), 0)


@gluon.jit
def schedule_grouped_m(work, number, cursor, M, N, T: gl.constexpr):
    """A group is a range of rows, and has a matrix of `b` to itself."""
    group, start, end, tiles_before = cursor
    tiles_n, tiles_m = gl.cdiv(N, T.block_n), _tiles_down(start, end, T)
    while (number >= tiles_before + tiles_m * tiles_n) & (group < work.groups):
        tiles_before += tiles_m * tiles_n
        group += 1
        start = end
        end = _read_end(work, group, start, M)
        tiles_m = _tiles_down(start, end, T)
    tile_m, tile_n = locate_tile(number - tiles_before, gl.maximum(tiles_m, 1), tiles_n, work.group_m)
    steps = gl.where(group < work.groups, gl.cdiv(work.K, T.block_k), -1)
    tile = Tile(steps, group, _first_row(start, T) + tile_m * T.block_m, tile_n * T.block_n, 0, start, end, 0, 0)
    return tile, Cursor(group, start, end, tiles_before)


@gluon.jit
def schedule_grouped_k(work, number, cursor, M, N, T: gl.constexpr):
    """A group is a range of K, and has a plane of the result to itself."""
    group, row, column = _place(number, M, N, work.group_m, T)
    start = _read_end(work, group - 1, 0, work.K)
    end = _read_end(work, group, start, work.K)
    steps = gl.where(group < work.groups, gl.cdiv(end - start, T.block_k), -1)
    return Tile(steps, group, row, column, start, start, end, 0, 0), cursor


@gluon.jit
def find_window(k, end, BLOCK_K: gl.constexpr):
    """Masks the end of a group along K by TMA's zero fill. Returns a window, and a row in it, to load a block from.

    The descriptor's matrix `i` is the window of `BLOCK_K` rows from row `i` on. The block hangs over its window's edge,
    so that it holds the rows from `k` to `end`, and zeros for the rest.
    """
    missing = gl.maximum(k + BLOCK_K - end, 0)
    return gl.where(k >= missing, k - missing, k), gl.where(k >= missing, missing, -missing)
