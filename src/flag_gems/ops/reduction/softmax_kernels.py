"""Device code of the softmax family.

Every mode, forward or backward, sums a term over a row and then maps the row with that sum. Forward, `a` is the input,
and terms are relative to the row's `peak`. Backward, `a` is the gradient and `b` the forward's result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import board as boards
from flag_gems.engines import maths
from flag_gems.engines.indexing import offsets

SOFTMAX = tl.constexpr(0)
SAFE = tl.constexpr(1)  # a row of only -inf gives zeros
LOG = tl.constexpr(2)
SOFTMAX_BACKWARD = tl.constexpr(3)
LOG_BACKWARD = tl.constexpr(4)

INF = tl.constexpr(float("inf"))


class Operand(NamedTuple):
    data: Any
    strides: Any  # over the batch of rows
    step: Any  # along a row


class Form(NamedTuple):
    """Compile-time constants."""

    MODE: Any
    PRECISE: Any  # the result has the bits to show the error of the fast exponential
    COMPUTE: Any
    INDEX: Any
    EDGE: Any  # if not 0, a row's body begins and ends at multiples of this, and the rest is handled one by one


@triton.jit
def _exp(x, PRECISE: tl.constexpr):
    if PRECISE:
        return maths.libdevice.exp(x)
    else:
        return tl.exp(x)


@triton.jit
def origin_of(peak):
    """What to subtract before exponentiating, such that a run of only -inf sums to 0."""
    return tl.where(peak == -INF, 0, peak)


@triton.jit
def _term(a, b, origin, form):
    if form.MODE <= LOG:
        return _exp(a - origin, form.PRECISE and form.MODE != LOG)  # errors in small terms vanish in a sum
    elif form.MODE == SOFTMAX_BACKWARD:
        return a * b
    else:
        return a


@triton.jit
def factor_of(total, MODE: tl.constexpr):
    if MODE == SOFTMAX:
        return 1 / total
    elif MODE == SAFE:
        return tl.where(total == 0, 0, 1 / total)
    elif MODE == LOG:
        return tl.log(total)
    else:
        return total


@triton.jit
def forward_result(x, origin, factor, MODE: tl.constexpr, PRECISE: tl.constexpr):
    if MODE == LOG:
        return (x - origin) - factor
    else:
        return _exp(x - origin, PRECISE) * factor


@triton.jit
def backward_result(grad, y, total, MODE: tl.constexpr, PRECISE: tl.constexpr):
    if MODE == SOFTMAX_BACKWARD:
        return y * (grad - total)
    else:
        return grad - _exp(y, PRECISE) * total


@triton.jit
def _locate(operand, row, batch, index, form, IS_BODY: tl.constexpr):
    start = offsets(row, batch, operand.strides)
    if IS_BODY and form.EDGE:
        start = (start + form.EDGE - 1) // form.EDGE * form.EDGE
    return operand.data + start + index.to(form.INDEX) * operand.step


@triton.jit
def _read(ins, row, batch, index, mask, form, IS_BODY: tl.constexpr):
    pointers = _locate(ins[0], row, batch, index, form, IS_BODY)
    if form.MODE <= LOG:
        x = tl.load(pointers, mask, other=-INF).to(form.COMPUTE)
        return x, x
    else:
        y = tl.load(_locate(ins[1], row, batch, index, form, IS_BODY), mask, other=0)
        return tl.load(pointers, mask, other=0).to(form.COMPUTE), y.to(form.COMPUTE)


@triton.jit
def _write(out, values, origin, factor, row, batch, index, mask, form, IS_BODY: tl.constexpr):
    if form.MODE <= LOG:
        result = forward_result(values[0], origin, factor, form.MODE, form.PRECISE)
    else:
        result = backward_result(values[0], values[1], factor, form.MODE, form.PRECISE)
    tl.store(_locate(out, row, batch, index, form, IS_BODY), result, mask)


@triton.jit
def _divide_row(out, row, batch, length, form, IS_TILE: tl.constexpr):
    """The length of the body, and the columns before and after it with their mask."""
    if form.EDGE:
        head = (form.EDGE - offsets(row, batch, out.strides) % form.EDGE) % form.EDGE
        body = (length - head) // form.EDGE * form.EDGE
        lane = tl.arange(0, 2 * form.EDGE)
        if IS_TILE:
            lane = lane[None, :]
        column = tl.where(lane < head, lane, lane + body)
        return body, column, column < length
    else:
        return length, 0, False


@triton.jit
def _summarise(body, edge, form, AXIS: tl.constexpr):
    """The peak and the sum of terms: scalars, or for a tile of rows one for each."""
    KEEP: tl.constexpr = len(body[0].shape) == 2
    peak = tl.zeros((), form.COMPUTE)
    if form.MODE <= LOG:
        peak = tl.max(body[0], AXIS, keep_dims=KEEP)
        if form.EDGE:
            peak = tl.maximum(peak, tl.max(edge[0], AXIS, keep_dims=KEEP))
    total = tl.sum(_term(body[0], body[1], origin_of(peak), form), AXIS, keep_dims=KEEP)
    if form.EDGE:
        total += tl.sum(_term(edge[0], edge[1], origin_of(peak), form), AXIS, keep_dims=KEEP)
    return peak, total


@triton.jit
def whole_rows(out, ins, batch, rows, length, form, ROWS: tl.constexpr, BLOCK: tl.constexpr, AXIS: tl.constexpr):
    """A program holds ROWS rows in registers. They lie along AXIS of its tile, and memory runs along axis 1."""
    row, index = tl.program_id(0).to(form.INDEX), tl.arange(0, BLOCK)
    if ROWS > 1:  # a single row stays a scalar, which keeps the layout of its edges apart from its body's
        row, index = tl.expand_dims(row * ROWS + tl.arange(0, ROWS), AXIS), tl.expand_dims(index, 1 - AXIS)
    inside, column, at_edge = _divide_row(out, row, batch, length, form, ROWS > 1)
    mask = (row < rows) & (index < inside)
    body = _read(ins, row, batch, index, mask, form, True)
    edge = _read(ins, row, batch, column, (row < rows) & at_edge, form, False) if form.EDGE else body
    peak, total = _summarise(body, edge, form, AXIS if ROWS > 1 else 0)
    origin, factor = origin_of(peak), factor_of(total, form.MODE)
    _write(out, body, origin, factor, row, batch, index, mask, form, True)
    if form.EDGE:
        _write(out, edge, origin, factor, row, batch, column, (row < rows) & at_edge, form, False)


@triton.jit
def _read_part(out, ins, batch, length, row, part, live, form, BLOCK: tl.constexpr):
    """The values of the body and of the edge, and their columns and masks. The first part has the row's edge."""
    row, index = row.to(form.INDEX), part * BLOCK + tl.arange(0, BLOCK)
    inside, column, at_edge = _divide_row(out, row, batch, length, form, False)
    mask, at_edge = (index < inside) & live, (part == 0) & live & at_edge
    body = _read(ins, row, batch, index, mask, form, True)
    edge = _read(ins, row, batch, column, at_edge, form, False) if form.EDGE else body
    return body, edge, (index, mask), (column, at_edge)


@triton.jit
def shared_rows(out, ins, batch, length, board, form, BLOCK: tl.constexpr, SLOTS: tl.constexpr, LAGS: tl.constexpr):
    """For rows too long for one program's registers, which programs share by way of a `board`."""
    ahead, behind = boards.turns(board)
    values = _read_part(out, ins, batch, length, ahead[0], ahead[1], ahead[2], form, BLOCK)
    if LAGS:
        body, edge, of_body, of_edge = _read_part(out, ins, batch, length, behind[0], behind[1], behind[2], form, BLOCK)
        words = boards.look(board, behind, SLOTS)
    boards.post(board, ahead, _summarise(values[0], values[1], form, 0))
    if not LAGS:
        body, edge, of_body, of_edge = values
        words = boards.look(board, behind, SLOTS)
    posted, is_missing = boards.wait(board, behind, words)
    if is_missing:
        for part in range(board.parts):
            again = _read_part(out, ins, batch, length, behind[0], part, behind[2], form, BLOCK)
            posted = boards.replace(posted, part, _summarise(again[0], again[1], form, 0))
        # Reading again frees the registers for the loop above.
        body, edge = _read_part(out, ins, batch, length, behind[0], behind[1], behind[2], form, BLOCK)[:2]

    peaks, totals = posted
    origin = 0.0
    if form.MODE <= LOG:
        peaks = tl.where(tl.arange(0, SLOTS) < board.parts, peaks, -INF)
        origin = origin_of(tl.max(peaks, 0))
        totals *= tl.exp(peaks - origin)
    row, factor = behind[0].to(form.INDEX), factor_of(tl.sum(totals, 0), form.MODE)
    _write(out, body, origin, factor, row, batch, of_body[0], of_body[1], form, True)
    if form.EDGE:
        _write(out, edge, origin, factor, row, batch, of_edge[0], of_edge[1], form, False)
