"""The persistent tile scheduler: which work items a program takes, and where their tokens lie.

A packed sequence must not read or write its neighbours' tokens, so TMA has to clip at its end. Its descriptors have
FAR rows, and step one token for each batch entry. A fifth dim moves back by FAR tokens, through an address that wraps
round. Batch entry `end` is then a window that closes at token `end`, and the sequence is its last rows. Triton's ragged
descriptors work the same way. A base address before the tensor would save that dim, but it faults.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.attention import scores
from flag_gems.ops.attention.schedule import locate
from flag_gems.ops.attention.sequences import place
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl

FAR = gl.constexpr(2**30)


class Item(NamedTuple):
    """One tile of one head. `first` and the window count tokens from the start of the sequence."""

    sequence: gl.tensor
    batch: gl.tensor
    head: gl.tensor
    q_start: gl.tensor
    first: gl.tensor
    queries: gl.tensor
    keys: gl.tensor
    low: gl.tensor  # query i sees the keys from i + low to i + high, inclusive
    high: gl.tensor
    q_origin: tuple[gl.tensor, gl.tensor]  # the TMA coordinates of the sequence's first query
    q_row: gl.tensor
    k_origin: tuple[gl.tensor, gl.tensor]  # and of its first key
    k_row: gl.tensor
    start: gl.tensor  # these four as in `sequences.Ranges`
    stop: gl.tensor
    clear_start: gl.tensor
    clear_stop: gl.tensor


@gluon.jit
def _place_in_wave(wave):
    return gl.where(wave & 1 == 1, gl.num_programs(0) - 1 - gl.program_id(0), gl.program_id(0))


@gluon.jit
def count_items(order):
    """The number of work items of this program."""
    items = order.tiles * order.total
    full_waves = items // gl.num_programs(0)
    return full_waves + (_place_in_wave(full_waves) < items % gl.num_programs(0)).to(gl.int32)


@gluon.jit
def find_item(window, work, wave, BLOCK: gl.constexpr, BY_KEYS: gl.constexpr):
    """This program's item number `wave`, a tile of `BLOCK` queries or keys.

    To balance the programs, sections alternate between longest-first and shortest-first order, and the last is
    longest-first. Odd waves are handed to the programs in reverse.
    """
    order = work.order
    batch, head, rank, section = locate(wave * gl.num_programs(0) + _place_in_wave(wave), order)
    rank = gl.where((order.last_section - section) & 1 == 1, order.tiles - 1 - rank, rank)
    sequence, q_start, k_start, first, queries, keys = place(work, batch, rank, BLOCK, BY_KEYS)
    low, high = scores.window_offsets(window, queries, keys, k_start)
    if not work.is_packed:
        q_origin, q_row, k_origin, k_row = (batch * 0, batch), q_start, (batch * 0, batch), k_start
    else:
        far = batch * 0 + FAR
        q_origin, q_row, k_origin, k_row = (far, q_start + queries), far - queries, (far, k_start + keys), far - keys
    start, stop, clear_start, clear_stop = batch * 0, batch * 0 + FAR, batch * 0, batch * 0
    if work.ranges is not False:
        at = work.ranges.data + work.ranges.start + batch * work.ranges.batch_stride + first // BLOCK * 4
        is_filled = work.ranges.start >= 0
        start, stop = gl.load(at, is_filled, 0), gl.load(at + 1, is_filled, FAR)
        clear_start, clear_stop = gl.load(at + 2, is_filled, 0), gl.load(at + 3, is_filled, 0)
    return Item(
        sequence, batch, head, q_start, first, queries, keys, low, high, q_origin, q_row, k_origin, k_row,
        start, stop, clear_start, clear_stop,
    )  # fmt: skip


@gluon.jit
def is_used(item, work):
    """Whether the item is not one of the empty rows that end a table of tiles."""
    if not work.is_packed:
        return True
    else:
        return item.queries + item.keys > 0


@gluon.jit
def key_tiles(item, window, work, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr):
    """(the first key, the number of tiles of keys) that an item of `BLOCK_M` queries sees."""
    last = gl.minimum(item.first + BLOCK_M, item.queries) - 1
    start, stop = scores.key_range(window, item.first, last, item.low, item.high, item.keys, BLOCK_N)
    if window.left is False:
        start = 0
    return _tiles(item, work, start, stop, BLOCK_N)


@gluon.jit
def query_tiles(item, work, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr):
    """(the first query, the number of tiles of queries) that see an item of `BLOCK_N` keys."""
    last = item.first + BLOCK_N - 1
    start, stop = scores.query_range(item.first, last, item.low, item.high, item.queries, item.keys, BLOCK_M)
    return _tiles(item, work, start, stop, BLOCK_M)


@gluon.jit
def _tiles(item, work, start, stop, BLOCK: gl.constexpr):
    if work.ranges is not False:
        start, stop = gl.maximum(start, item.start // BLOCK * BLOCK), gl.minimum(stop, item.stop)
    return start, gl.cdiv(gl.maximum(stop - start, 0), BLOCK)
