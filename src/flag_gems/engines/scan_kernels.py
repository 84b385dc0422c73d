"""The Triton kernels of `scan.scan`: out[i] = x[0] . x[1] . ... . x[i] along each line, for an associative `.`.

A program takes LANES lines and loops over them in tiles of [LANES, BLOCK], carrying each tile's last result into the
next. A few long lines are split among programs by reduce-then-scan: `scan_totals` reduces each part, and `scan` starts
from the totals before its part. Unlike decoupled look-back, that fixes the order of the additions.

An item is a tuple: a value, and for cummax and cummin its position too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.indexing import dot, unravel
from flag_gems.engines.maths import convert
from flag_gems.runtime.adapters.triton_private import function_in
from flag_gems.runtime.planning.variants import Constant


class Tile(NamedTuple):
    LANES: Constant  # lines
    BLOCK: Constant
    DEPTH: Constant  # consecutive elements that one thread scans serially
    LOOP: Constant  # whether a line can take more than one tile


@triton.jit
def _locate(sizes, width, LANES: tl.constexpr, ACROSS: tl.constexpr, INDEX: tl.constexpr):
    """The coordinates of the program's lines, and which exist. ACROSS keeps them within one run of `width` lines."""
    program = tl.program_id(0).to(INDEX)
    if ACROSS:
        outer = ()
        for dim in tl.static_range(len(sizes) - 1):
            outer = outer + (sizes[dim],)
        tile = unravel(program, outer + (tl.cdiv(width, LANES),))
        lane = tile[len(outer)] * LANES + tl.arange(0, LANES)[:, None]
        coordinates = ()
        for dim in tl.static_range(len(outer)):
            coordinates = coordinates + (tile[dim],)
        coordinates = coordinates + (lane,)
    else:
        lane = program * LANES + tl.arange(0, LANES)[:, None]
        coordinates = unravel(lane, sizes)
    return coordinates, lane < width


@triton.jit
def _combine(a, b, COMBINE: tl.constexpr):
    if len(a) == 1:
        return (COMBINE(a[0], b[0]),)
    else:
        return COMBINE(a[0], a[1], b[0], b[1])


@triton.jit
def _reduce(item, COMBINE: tl.constexpr):
    if len(item) == 1:
        return (tl.reduce(item[0], 1, function_in(COMBINE), keep_dims=True),)
    else:
        value, position = tl.reduce(item, 1, function_in(COMBINE))
        return value[:, None], position[:, None]


@triton.jit
def _last(item):
    is_last = tl.arange(0, item[0].shape[1])[None, :] == item[0].shape[1] - 1
    last = ()
    for i in tl.static_range(len(item)):
        bits = item[i].to(tl.int64 if item[i].dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)
        last = last + (tl.sum(tl.where(is_last, bits, 0), 1, keep_dims=True).to(item[i].dtype, bitcast=True),)
    return last


@triton.jit
def _neutral(outs, identity, like, COMPUTE: tl.constexpr):
    value = tl.broadcast_to(identity.to(COMPUTE), like.shape)
    if len(outs) == 1:
        return (value,)
    else:
        return value, tl.full(like.shape, -1, like.dtype)


@triton.jit
def _item(loaded, position, inside, neutral, ROUND: tl.constexpr):
    value = tl.where(inside, convert(convert(loaded, ROUND), neutral[0].dtype), neutral[0])
    if len(neutral) == 1:
        return (value,)
    else:
        return value, tl.where(inside, position, neutral[1])


@triton.jit
def _window(origin, last, ALIGN: tl.constexpr):
    """How far each line begins after an aligned address, and where, counted from that, the loads up to `last` end."""
    if ALIGN > 1:
        shift = origin % ALIGN
        return shift, (last + shift + ALIGN - 1) // ALIGN * ALIGN
    else:
        return 0, last


@triton.jit
def _load(base, step, at, live, end, DEPTH: tl.constexpr):
    loaded = ()
    for i in tl.static_range(DEPTH):
        loaded = loaded + (tl.load(base + (at + i) * step, live & (at + i < end)),)
    return loaded


@triton.jit
def _store(outs, starts, item, at, mask):
    for i in tl.static_range(len(outs)):
        tl.store(outs[i].data + starts[i] + at * outs[i].step, convert(item[i], outs[i].data.dtype.element_ty), mask)


@triton.jit
def _totals_of(totals, i: tl.constexpr, part, LANES: tl.constexpr):
    tile = tl.program_id(0) * tl.num_programs(1) + part
    return totals[i] + tile * LANES + tl.arange(0, LANES)[:, None]


@triton.jit
def scan_totals(
    totals,
    x,
    width,
    length,
    span,
    identity,
    COMBINE: tl.constexpr,
    ROUND: tl.constexpr,
    COMPUTE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Reduces each part of `span` elements. totals: [programs, parts, LANES]."""
    coordinates, live = _locate(x.sizes, width, LANES, ACROSS, INDEX)
    origin = dot(coordinates, x.strides)
    base = x.data + origin // ALIGN * ALIGN
    neutral = _neutral(totals, identity, tl.zeros((LANES, BLOCK), INDEX), COMPUTE)
    total = neutral
    first = tl.program_id(1).to(INDEX) * span
    last = tl.minimum(first + span, length)
    shift, end = _window(origin, last, ALIGN)
    loaded = _load(base, x.step, first + tl.arange(0, BLOCK)[None, :], live, end, 1)
    for start in range(first, last + ALIGN - 1, BLOCK):
        at = tl.cast(start, INDEX) + tl.arange(0, BLOCK)[None, :]
        position = at - shift
        inside = live & (position >= first) & (position < last)
        total = _combine(total, _item(loaded[0], position, inside, neutral, ROUND), COMBINE)
        loaded = _load(base, x.step, at + BLOCK, live, end, 1)  # a step ahead, or ptxas waits for each scalar load
    total = _reduce(total, COMBINE)
    for i in tl.static_range(len(totals)):
        tl.store(_totals_of(totals, i, tl.program_id(1), LANES), total[i])


@triton.jit
def _carry_in(totals, neutral, COMBINE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr):
    """The parts before this program's, combined in an order that does not depend on timing."""
    total = ()
    for i in tl.static_range(len(totals)):
        total = total + (tl.broadcast_to(neutral[i], (LANES, BLOCK)),)
    for start in range(0, tl.program_id(1), BLOCK):
        part = start + tl.arange(0, BLOCK)[None, :]
        item = ()
        for i in tl.static_range(len(totals)):
            item = item + (tl.load(_totals_of(totals, i, part, LANES), part < tl.program_id(1), neutral[i]),)
        total = _combine(total, item, COMBINE)
    return _reduce(total, COMBINE)


@triton.jit
def _scan_tile(items, carry, neutral, COMBINE: tl.constexpr, PAIRED: tl.constexpr):
    """`items` follow each other along the line within a column of the tile. Only their totals cross threads."""
    if items[0][0].shape[1] == 1:
        results = ()
        for i in tl.static_range(len(items)):
            carry = _combine(carry, items[i], COMBINE)
            results = results + (carry,)
        return results
    elif len(items) == 1:
        if len(carry) == 1:
            scanned = (tl.associative_scan(items[0][0], 1, function_in(COMBINE)),)
        else:
            scanned = tl.associative_scan(items[0], 1, function_in(COMBINE))
        return (_combine(carry, scanned, COMBINE),)
    else:
        running = (items[0][0],)
        for i in tl.static_range(1, len(items)):
            running = running + (COMBINE(running[i - 1], items[i][0]),)
        total = running[len(items) - 1]
        _, before = tl.associative_scan((total, tl.broadcast_to(neutral[0], total.shape)), 1, function_in(PAIRED))
        before = COMBINE(carry[0], before)
        results = ()
        for i in tl.static_range(len(items)):
            results = results + ((COMBINE(before, running[i]),),)
        return results


@triton.jit
def scan(
    outs,
    totals,
    x,
    width,
    length,
    span,
    identity,
    shape,
    COMBINE: tl.constexpr,
    PAIRED: tl.constexpr,
    ROUND: tl.constexpr,
    COMPUTE: tl.constexpr,
    ACROSS: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
):
    """With ALIGN > 1, lines of odd length begin at the aligned address before them, to keep their wide accesses."""
    LANES: tl.constexpr = shape.LANES
    BLOCK: tl.constexpr = shape.BLOCK
    DEPTH: tl.constexpr = shape.DEPTH
    LOOP: tl.constexpr = shape.LOOP
    coordinates, live = _locate(x.sizes, width, LANES, ACROSS, INDEX)
    origin = dot(coordinates, x.strides)
    starts = ()
    for i in tl.static_range(len(outs)):
        starts = starts + (dot(coordinates, outs[i].strides) // ALIGN * ALIGN,)
    base = x.data + origin // ALIGN * ALIGN
    neutral = _neutral(outs, identity, tl.zeros((LANES, 1), INDEX), COMPUTE)
    if len(totals) > 0:
        carry = _carry_in(totals, neutral, COMBINE, LANES, 64 if ACROSS else 512)
    else:
        carry = neutral
    first = tl.program_id(1).to(INDEX) * span
    last = tl.minimum(first + span, length)
    shift, end = _window(origin, last, ALIGN)
    column = tl.arange(0, BLOCK)[None, :] * DEPTH if DEPTH > 1 else tl.arange(0, BLOCK)[None, :]
    loaded = _load(base, x.step, first + column, live, end, DEPTH)
    for tile in range(tl.cdiv(last - first + ALIGN - 1, BLOCK * DEPTH) if LOOP else 1):
        at = first + tl.cast(tile, INDEX) * (BLOCK * DEPTH) + column
        items = ()
        for i in tl.static_range(DEPTH):
            position = at + i - shift
            items = items + (_item(loaded[i], position, (position >= first) & (position < last), neutral, ROUND),)
        if LOOP:  # a program may be alone on its SM, so the next tile is fetched while this one is scanned
            loaded = _load(base, x.step, at + BLOCK * DEPTH, live, end, DEPTH)
        results = _scan_tile(items, carry, neutral, COMBINE, PAIRED)
        for i in tl.static_range(DEPTH):
            if ALIGN > 1:
                whole = (at >= (first + shift + ALIGN - 1) // ALIGN * ALIGN) & (at < (last + shift) // ALIGN * ALIGN)
                _store(outs, starts, results[i], at, live & whole)
                _store(outs, starts, results[i], at, live & ~whole & (at >= first + shift) & (at < last + shift))
            else:
                _store(outs, starts, results[i], at + i, live & (at + i < last))
        if LOOP:
            carry = _last(results[DEPTH - 1])
