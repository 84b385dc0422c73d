"""How each kind of product is cut into tiles.

A finder maps the number of a tile to a `Tile`, whose `steps` are negative if there is no such tile. The numbers that a
program asks for only rise, so a finder may keep its place in a `Cursor`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.ops.products.tiled import locate_tile
from flag_gems.runtime import gluon
from flag_gems.runtime.gluon import gl


class Tile(NamedTuple):
    steps: Any
    plane: Any  # in each tensor that has several matrices
    row: Any
    column: Any
    depth: Any
    start: Any  # of its group
    end: Any
    run: Any  # the number of a helper's run: this one, or the first to add
    helpers: Any  # negative for a helper


class Cursor(NamedTuple):
    group: Any
    start: Any
    end: Any
    tiles_before: Any


class DenseWork(NamedTuple):
    """See `choice.Sharing` for the last two."""

    sweep: Any  # rows of tiles that are gone through together, column by column
    whole: Any  # tiles that one program sums alone
    shared: Any  # the others
    steps: Any
    helpers: Any
    helper_steps: Any


class GroupedWork(NamedTuple):
    sweep: Any
    ends: Any
    stride: Any
    groups: Any
    depth: Any


@gluon.jit
def first_cursor():
    zero = gl.to_tensor(0)
    return Cursor(zero - 1, zero, zero, zero)


@gluon.jit
def _place(number, M, N, sweep, T: gl.constexpr):
    """The plane, first row and first column of a tile, if all planes are M x N."""
    tiles_down, tiles_across = gl.cdiv(M, T.height), gl.cdiv(N, T.width)
    plane = number // (tiles_down * tiles_across)
    down, across = locate_tile(number - plane * tiles_down * tiles_across, tiles_down, tiles_across, sweep)
    return plane, down * T.height, across * T.width


@gluon.jit
def find_dense(work, number, cursor, M, N, T: gl.constexpr):
    steps, depth, run, helpers = gl.where(number < work.whole, work.steps, -1), 0, 0, 0
    if T.shares and number >= work.whole:
        helping = gl.num_programs(0) - work.shared  # the first programs
        turn, own_steps = (number - work.whole) // gl.num_programs(0), work.steps - work.helpers * work.helper_steps
        if gl.program_id(0) < helping:
            run, helpers = turn * helping + gl.program_id(0), -1
            steps = gl.where(run < work.helpers * work.shared, work.helper_steps, -1)
            depth = (own_steps + run // work.shared * work.helper_steps) * T.depth
        else:
            run, helpers = gl.program_id(0) - helping, work.helpers
            steps = gl.where(turn == 0, own_steps, -1)
        number = work.whole + run % work.shared
    plane, row, column = _place(number, M, N, work.sweep, T)
    return Tile(steps, plane, row, column, depth, 0, M, run, helpers), cursor


@gluon.jit
def _read_end(work, group, least, most):
    """Clamped, so that bounds that are out of order or too large reach nothing outside the tensors."""
    end = gl.load(work.ends + group * work.stride, (group >= 0) & (group < work.groups), 0)
    return gl.minimum(gl.maximum(end, least), most)


@gluon.jit
def _first_row(start, T: gl.constexpr):
    """The copy engine starts at multiples of 16 bytes along the contiguous dim."""
    return start & -8 if T.a_transposed else start


@gluon.jit
def _tiles_down(start, end, T: gl.constexpr):
    return gl.where(end > start, gl.cdiv(end - _first_row(start, T), T.height), 0)


@gluon.jit
def find_in_rows(work, number, cursor, M, N, T: gl.constexpr):
    """A group is a range of rows, and has a matrix of `b` to itself."""
    group, start, end, tiles_before = cursor
    tiles_across, tiles_down = gl.cdiv(N, T.width), _tiles_down(start, end, T)
    while (number >= tiles_before + tiles_down * tiles_across) & (group < work.groups):
        tiles_before += tiles_down * tiles_across
        group += 1
        start = end
        end = _read_end(work, group, start, M)
        tiles_down = _tiles_down(start, end, T)
    down, across = locate_tile(number - tiles_before, gl.maximum(tiles_down, 1), tiles_across, work.sweep)
    steps = gl.where(group < work.groups, gl.cdiv(work.depth, T.depth), -1)
    tile = Tile(steps, group, _first_row(start, T) + down * T.height, across * T.width, 0, start, end, 0, 0)
    return tile, Cursor(group, start, end, tiles_before)


@gluon.jit
def find_in_depths(work, number, cursor, M, N, T: gl.constexpr):
    """A group is a range of K, and has a plane of the result to itself."""
    group, row, column = _place(number, M, N, work.sweep, T)
    start = _read_end(work, group - 1, 0, work.depth)
    end = _read_end(work, group, start, work.depth)
    steps = gl.where(group < work.groups, gl.cdiv(end - start, T.depth), -1)
    return Tile(steps, group, row, column, start, start, end, 0, 0), cursor


@gluon.jit
def find_window(depth, end, DEPTH: gl.constexpr):
    """Matrix `i` of a descriptor of windows is the `DEPTH` rows from row `i` on, and beyond its edges all is zero.

    Returns the window, and the place in it, of a block that holds only the rows from `depth` that are before `end`.
    """
    missing = gl.maximum(depth + DEPTH - end, 0)
    return gl.where(depth >= missing, depth - missing, depth), gl.where(depth >= missing, missing, -missing)
