"""Online softmax (Milakov and Gimelshein, 2018), as FlashAttention applies it to one tile of scores at a time.

    new_max = max(row_max, max(s));  p = exp(s - new_max);  rescale = exp(row_max - new_max)
    row_sum = rescale * row_sum + sum(p);  acc = rescale * acc + p V

At the end, out = acc / row_sum and lse = row_max + log(row_sum). `Scoring` gives the units of `row_max`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.ops.attention.scores import INF, LOG2E
from flag_gems.ops.attention.tiles import row_address

LN2 = tl.constexpr(math.log(2))
FLOAT32_MIN = tl.constexpr(-3.4028234663852886e38)


class LseFormat(NamedTuple):
    """What the reader of a saved logsumexp, which may be stock's backward kernel, needs at the extremes."""

    empty_row: float  # the logsumexp of a query that sees no key
    lowest: float  # lower values are raised to this


@triton.jit
def initial_state(ROWS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    """(row_max, row_sum, acc). The maximum is finite, so that a tile of only -inf gives zeros and no NaN."""
    MIN: tl.constexpr = -1.7976931348623157e308 if DTYPE == tl.float64 else FLOAT32_MIN
    return tl.full((ROWS,), MIN, DTYPE), tl.zeros((ROWS,), DTYPE), tl.zeros((ROWS, WIDTH), DTYPE)


@triton.jit
def reset_if(condition, row_max, row_sum, acc):
    first_max, first_sum, zeros = initial_state(acc.shape[0], acc.shape[1], acc.dtype)
    row_max, row_sum = tl.where(condition, first_max, row_max), tl.where(condition, first_sum, row_sum)
    return row_max, row_sum, tl.where(condition, zeros, acc)


@triton.jit
def rescale_factor(difference, PLAIN: tl.constexpr):
    """exp of a difference of row maxima."""
    if not PLAIN:
        difference = difference * LOG2E
    return tl.exp2(difference)


@triton.jit
def exp_scores(s, scoring, offset):
    """exp(score - offset), with `offset` in the units of the row maxima."""
    if scoring.plain:
        return tl.exp2(s * (tl.cast(scoring.scale, s.dtype) * LOG2E) - offset)
    else:
        return tl.exp2((s - offset) * LOG2E)


@triton.jit
def step(s, scoring, row_max, row_sum):
    """(p, rescale, the new row_max, the new row_sum)."""
    new_max = tl.max(s, 1)
    if scoring.plain:
        new_max = new_max * (tl.cast(scoring.scale, s.dtype) * LOG2E)
    new_max = tl.maximum(row_max, new_max)
    p = exp_scores(s, scoring, new_max[:, None])
    rescale = rescale_factor(row_max - new_max, scoring.plain)
    return p, rescale, new_max, row_sum * rescale + tl.sum(p, 1)


@triton.jit
def finish(row_max, row_sum, lse_format, PLAIN: tl.constexpr):
    """(1 / row_sum, the logsumexp). A query that saw no key gets 0 and `lse_format.empty_row`."""
    if PLAIN:
        row_max = row_max * LN2
    norm = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    lse = tl.where(row_sum == 0, tl.cast(lse_format.empty_row, row_sum.dtype), row_max + tl.log(row_sum))
    if not PLAIN:
        # If a mask such as -1e9 covers a whole row, rounding drops log(row_sum), and stock's backward would give each
        # key the weight exp(s - lse) = 1. A few ulps more make that 0. Our backward recomputes such rows exactly.
        ULPS: tl.constexpr = 2.0**-51 if lse.dtype == tl.float64 else 2.0**-22
        is_too_low = (lse < 0) & (tl.log(row_sum) - (lse - row_max) > 0.5)
        lse = tl.where(is_too_low, lse - lse * ULPS, lse)
        lowest = tl.cast(lse_format.lowest, lse.dtype)
        lse = tl.where(lse < lowest, lowest, lse)
    return norm, lse


@triton.jit
def load_sink(sinks, head, DTYPE: tl.constexpr, PLAIN: tl.constexpr):
    """An attention sink is one more score, whose value is zero. This has it in the units of the row maxima."""
    return tl.load(sinks + head).to(DTYPE) * (LOG2E if PLAIN else 1.0)


@triton.jit
def add_sink(row_max, row_sum, sink, PLAIN: tl.constexpr):
    """(the new row_max, the new row_sum, rescale)."""
    new_max = tl.maximum(row_max, sink)
    rescale = rescale_factor(row_max - new_max, PLAIN)
    return new_max, row_sum * rescale + rescale_factor(sink - new_max, PLAIN), rescale


@triton.jit
def finish_with_sink(row_max, row_sum, sinks, head, lse_format, PLAIN: tl.constexpr):
    """As `finish`, after counting the head's sink if there are `sinks`."""
    if sinks is False:
        return finish(row_max, row_sum, lse_format, PLAIN)
    else:
        row_max, row_sum, rescale = add_sink(row_max, row_sum, load_sink(sinks, head, row_max.dtype, PLAIN), PLAIN)
        norm, lse = finish(row_max, row_sum, lse_format, PLAIN)
        return norm * rescale, lse


@triton.jit
def store_lse(lse, work, batch, head, q_start, rows, queries, values):
    """The memory-efficient backward kernel counts on +inf in the padding after the last query."""
    length = lse.length
    if work.is_packed:
        length = queries
    tl.store(row_address(lse, batch, head, q_start + rows), tl.where(rows < queries, values, INF), rows < length)


@triton.jit
def load_lse(pointers, inside, PLAIN: tl.constexpr):
    """A saved logsumexp as the offset for `exp_scores`. A query that saw no key gets +inf, and so zero weights."""
    lse = tl.load(pointers, inside, other=INF)
    lse = tl.where(lse == -INF, INF, lse)
    if PLAIN:
        lse = lse * LOG2E
    return lse
