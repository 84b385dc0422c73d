"""Triton kernels for softmax and log_softmax, forward and backward. softmax.py chooses among them.

Every mode reduces a row to one `total`, and then maps the row with it. With m = max(x):

| Mode                 | total           | Result                |
|----------------------|-----------------|-----------------------|
| softmax              | sum(exp(x - m)) | exp(x - m) / total    |
| log_softmax          | sum(exp(x - m)) | x - m - log(total)    |
| softmax backward     | sum(dy * y)     | y * (dy - total)      |
| log_softmax backward | sum(dy)         | dy - exp(y) * total   |

In `whole_rows` and `short_rows` a program holds whole rows in registers. In `split_rows` it holds one part of a long
row, and the parts' (max, total) pairs are merged as in online softmax (Milakov and Gimelshein, 2018).

Loaded values travel as a pair `(a, b)`: `(x, x)` forward, and `(dy, y)` backward. A row that is not aligned to 16
bytes has a `body` of whole vectors, and an `edge` of the few elements before and after it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import lookback, maths
from flag_gems.engines.arguments import Integer, Integers, Pointer
from flag_gems.engines.indexing import coalesced, offsets
from flag_gems.runtime.planning.variants import Constant

SOFTMAX = tl.constexpr(0)
SAFE = tl.constexpr(1)  # a row of only -inf gives zeros
LOG = tl.constexpr(2)
SOFTMAX_BACKWARD = tl.constexpr(3)
LOG_BACKWARD = tl.constexpr(4)

INF = tl.constexpr(float("inf"))


class Operand(NamedTuple):
    data: Pointer
    strides: Integers  # over the batch of rows
    step: Integer  # along a row


class Options(NamedTuple):
    """Compile-time constants."""

    MODE: Constant
    PRECISE: Constant  # use libdevice's exp: the result's dtype would show the error of the fast one
    COMPUTE: Constant
    INDEX: Constant
    EDGE: Constant  # elements in a vector if rows have an edge, else 0
    SCALAR: Constant  # a bit for the result, and for each input: its memory runs across the rows, without vectors


@triton.jit
def _exp(x, PRECISE: tl.constexpr):
    if PRECISE:
        return maths.libdevice.exp(x)
    else:
        return tl.exp(x)


@triton.jit
def shift_of(row_max):
    """What to subtract before exponentiating: the maximum, or 0 if that is -inf, so that the sum is 0 and not NaN."""
    return tl.where(row_max == -INF, 0, row_max)


@triton.jit
def _term(values, shift, options):
    a, b = values
    if options.MODE <= LOG:
        return _exp(a - shift, options.PRECISE and options.MODE != LOG)  # errors in small terms vanish in a sum
    elif options.MODE == SOFTMAX_BACKWARD:
        return a * b
    else:
        return a


@triton.jit
def factor_of(total, MODE: tl.constexpr):
    """The per-row number that `forward_result` or `backward_result` needs."""
    if MODE == SOFTMAX:
        return 1 / total
    elif MODE == SAFE:
        return tl.where(total == 0, 0, 1 / total)
    elif MODE == LOG:
        return tl.log(total)
    else:
        return total


@triton.jit
def forward_result(x, shift, factor, MODE: tl.constexpr, PRECISE: tl.constexpr):
    if MODE == LOG:
        return (x - shift) - factor
    else:
        return _exp(x - shift, PRECISE) * factor


@triton.jit
def backward_result(grad, y, total, MODE: tl.constexpr, PRECISE: tl.constexpr):
    if MODE == SOFTMAX_BACKWARD:
        return y * (grad - total)
    else:
        return grad - _exp(y, PRECISE) * total


@triton.jit
def _locate(operand, row, batch, index, options, IS_BODY: tl.constexpr, BIT: tl.constexpr):
    start = offsets(row, batch, operand.strides)
    if IS_BODY and options.EDGE:
        start = (start + options.EDGE - 1) // options.EDGE * options.EDGE
    return coalesced(operand.data + start, index.to(options.INDEX) * operand.step, 1 if options.SCALAR & BIT else None)


@triton.jit
def _read(ins, row, batch, index, mask, options, IS_BODY: tl.constexpr):
    pointers = _locate(ins[0], row, batch, index, options, IS_BODY, 2)
    if options.MODE <= LOG:
        x = tl.load(pointers, mask, other=-INF).to(options.COMPUTE)
        return x, x
    else:
        y = tl.load(_locate(ins[1], row, batch, index, options, IS_BODY, 4), mask, other=0)
        return tl.load(pointers, mask, other=0).to(options.COMPUTE), y.to(options.COMPUTE)


@triton.jit
def _write(out, values, shift, factor, row, batch, index, mask, options, IS_BODY: tl.constexpr):
    a, b = values
    if options.MODE <= LOG:
        result = forward_result(a, shift, factor, options.MODE, options.PRECISE)
    else:
        result = backward_result(a, b, factor, options.MODE, options.PRECISE)
    tl.store(_locate(out, row, batch, index, options, IS_BODY, 1), result, mask)


@triton.jit
def _body_and_edge(out, row, batch, length, options, IS_TILE: tl.constexpr):
    """The length of the body, and the columns before and after it with their mask."""
    if options.EDGE:
        head = (options.EDGE - offsets(row, batch, out.strides) % options.EDGE) % options.EDGE
        body = (length - head) // options.EDGE * options.EDGE
        lane = tl.arange(0, 2 * options.EDGE)
        if IS_TILE:
            lane = lane[None, :]
        column = tl.where(lane < head, lane, lane + body)
        return body, column, column < length
    else:
        return length, 0, False


@triton.jit
def _reduce_rows(body, edge, options, AXIS: tl.constexpr):
    """The maximum and the total of each row in the tile. They are scalars if it has one row."""
    KEEP: tl.constexpr = len(body[0].shape) == 2
    row_max = tl.zeros((), options.COMPUTE)
    if options.MODE <= LOG:
        row_max = tl.max(body[0], AXIS, keep_dims=KEEP)
        if options.EDGE:
            row_max = tl.maximum(row_max, tl.max(edge[0], AXIS, keep_dims=KEEP))
    total = tl.sum(_term(body, shift_of(row_max), options), AXIS, keep_dims=KEEP)
    if options.EDGE:
        total += tl.sum(_term(edge, shift_of(row_max), options), AXIS, keep_dims=KEEP)
    return row_max, total


@triton.jit
def whole_rows(out, ins, batch, rows, length, options, ROWS: tl.constexpr, BLOCK: tl.constexpr, AXIS: tl.constexpr):
    """A program holds ROWS rows in registers. They lie along AXIS of its tile, and memory runs along axis 1."""
    row, index = tl.program_id(0).to(options.INDEX), tl.arange(0, BLOCK)
    if ROWS > 1:  # a single row stays a scalar, which keeps the layout of its edges apart from its body's
        row, index = tl.expand_dims(row * ROWS + tl.arange(0, ROWS), AXIS), tl.expand_dims(index, 1 - AXIS)
    inside, column, at_edge = _body_and_edge(out, row, batch, length, options, ROWS > 1)
    mask = (row < rows) & (index < inside)
    body = _read(ins, row, batch, index, mask, options, True)
    edge = _read(ins, row, batch, column, (row < rows) & at_edge, options, False) if options.EDGE else body
    row_max, total = _reduce_rows(body, edge, options, AXIS if ROWS > 1 else 0)
    shift, factor = shift_of(row_max), factor_of(total, options.MODE)
    _write(out, body, shift, factor, row, batch, index, mask, options, True)
    if options.EDGE:
        _write(out, edge, shift, factor, row, batch, column, (row < rows) & at_edge, options, False)


@triton.jit
def short_rows(out, ins, batch, rows, length, options, ROWS: tl.constexpr, LANES: tl.constexpr, PIECES: tl.constexpr):
    """A program holds ROWS rows as PIECES tiles of [ROWS, LANES], which are combined within each thread first."""
    row = tl.program_id(0).to(options.INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    pieces = ()
    for i in tl.static_range(PIECES):
        index = i * LANES + tl.arange(0, LANES)[None, :]
        pieces += (_read(ins, row, batch, index, (row < rows) & (index < length), options, False),)
    shift = tl.zeros((), options.COMPUTE)
    if options.MODE <= LOG:
        largest = pieces[0][0]
        for i in tl.static_range(1, PIECES):
            largest = tl.maximum(largest, pieces[i][0])
        shift = shift_of(tl.max(largest, 1, keep_dims=True))
    total = _term(pieces[0], shift, options)
    for i in tl.static_range(1, PIECES):
        total += _term(pieces[i], shift, options)
    factor = factor_of(tl.sum(total, 1, keep_dims=True), options.MODE)
    for i in tl.static_range(PIECES):
        index = i * LANES + tl.arange(0, LANES)[None, :]
        _write(out, pieces[i], shift, factor, row, batch, index, (row < rows) & (index < length), options, False)


@triton.jit
def _read_part(out, ins, batch, length, row, part, exists, options, BLOCK: tl.constexpr):
    """The values of the body and of the edge, and then the columns and mask of each. Part 0 takes the row's edge."""
    row, index = row.to(options.INDEX), part * BLOCK + tl.arange(0, BLOCK)
    inside, column, at_edge = _body_and_edge(out, row, batch, length, options, False)
    mask, at_edge = (index < inside) & exists, (part == 0) & exists & at_edge
    body = _read(ins, row, batch, index, mask, options, True)
    edge = _read(ins, row, batch, column, at_edge, options, False) if options.EDGE else body
    return body, edge, index, mask, column, at_edge


@triton.jit
def split_rows(
    out, ins, batch, length, exchange, options, BLOCK: tl.constexpr, WORDS: tl.constexpr, LAGS: tl.constexpr
):
    """For rows too long for one program's registers. A program reduces one part, and writes one: see `lookback`."""
    next_row, next_part, next_exists = lookback.part_to_reduce(exchange)
    row, part, exists = lookback.part_to_write(exchange)
    loaded = _read_part(out, ins, batch, length, next_row, next_part, next_exists, options, BLOCK)
    next_body, next_edge = loaded[:2]
    if LAGS:
        body, edge, index, mask, column, at_edge = _read_part(
            out, ins, batch, length, row, part, exists, options, BLOCK
        )
        words = lookback.poll(exchange, row, exists, WORDS)
    next_max, next_total = _reduce_rows(next_body, next_edge, options, 0)
    lookback.publish(exchange, next_row, next_part, next_exists, next_max, next_total)
    if not LAGS:
        body, edge, index, mask, column, at_edge = loaded
        words = lookback.poll(exchange, row, exists, WORDS)
    maxima, totals, timed_out = lookback.wait(exchange, row, exists, words)
    if timed_out:
        for other in range(exchange.parts):
            its_body, its_edge = _read_part(out, ins, batch, length, row, other, exists, options, BLOCK)[:2]
            its_max, its_total = _reduce_rows(its_body, its_edge, options, 0)
            maxima, totals = lookback.replace(maxima, totals, other, its_max, its_total)
        # Reading again frees the registers for the loop above.
        body, edge = _read_part(out, ins, batch, length, row, part, exists, options, BLOCK)[:2]

    shift = 0.0
    if options.MODE <= LOG:
        maxima = tl.where(tl.arange(0, WORDS) < exchange.parts, maxima, -INF)
        shift = shift_of(tl.max(maxima, 0))
        totals *= tl.exp(maxima - shift)
    factor = factor_of(tl.sum(totals, 0), options.MODE)
    _write(out, body, shift, factor, row.to(options.INDEX), batch, index, mask, options, True)
    if options.EDGE:
        _write(out, edge, shift, factor, row.to(options.INDEX), batch, column, at_edge, options, False)
