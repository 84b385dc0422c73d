"""Device functions from S = Q K^T to masked scores: the scale, softcap, ALiBi, mask tensors and sliding windows.

`rows` (queries) and `columns` (keys) are 2-d indices that broadcast to the tile, which may be transposed.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.planning.operands import Int64, Multiple, Number, Opaque, TensorSpec

LOG2E = tl.constexpr(math.log2(math.e))
INF = tl.constexpr(math.inf)


class Bias(NamedTuple):
    """A mask tensor: added to the scores, or if boolean, the scores to keep. A broadcast dim may have no stride."""

    data: TensorSpec
    batch_stride: Multiple | Opaque
    head_stride: Multiple | Opaque | Literal[False]
    row_stride: Multiple | Opaque | Literal[False]
    column_stride: int | Int64
    length: Multiple | Opaque  # of a row, rounded up to whole vectors where that much can be read


class AlibiSlopes(NamedTuple):
    data: TensorSpec
    batch_stride: int
    head_stride: int


class Scoring(NamedTuple):
    """How Q K^T becomes scores. With `plain`, it is only multiplied by a positive scale.

    The scale then folds into `exp2`, and row maxima are in base-2 units. Otherwise they are in natural units, because a
    mask of `finfo.min` times log2(e) would overflow.
    """

    scale: Number | float
    bias: Bias | Literal[False]
    softcap: Number | Literal[False]
    slopes: Opaque | Literal[False]  # of `AlibiSlopes`
    has_boolean_mask: bool
    has_additive_mask: bool
    plain: bool  # last: Triton 3.6 loses the constants of a nested tuple unless one of the outer tuple's follows


class Window(NamedTuple):
    """A sliding window: how many keys left and right of its own position a query sees. Causal is `right` = 0."""

    left: int | Literal[False]
    right: int | Literal[False]
    bottom_right: bool  # the last query lines up with the last key, and not the first with the first


@triton.jit
def score(s, scoring, batch, head, rows, columns, queries, keys):
    """The scores for `s` = Q K^T. With `scoring.plain` that is `s` itself, and the softmax applies the scale."""
    if not scoring.plain:
        s = s * tl.cast(scoring.scale, s.dtype)
        if scoring.softcap is not False:
            cap = tl.cast(scoring.softcap, s.dtype)
            s = cap - 2 * cap / (tl.exp2(s * (2 * LOG2E / cap)) + 1)  # cap * tanh(s / cap)
        if scoring.slopes is not False:
            at = batch * scoring.slopes.batch_stride + head * scoring.slopes.head_stride
            s -= tl.load(scoring.slopes.data + at) * tl.abs(rows + (keys - queries) - columns).to(s.dtype)
        if scoring.bias is not False:
            bias = _load_bias(scoring.bias, batch, head, tl.minimum(rows, queries - 1), columns)
            if scoring.has_boolean_mask:
                s = tl.where(bias, s, -INF)
            else:
                s += bias.to(s.dtype)
    return s


@triton.jit
def _load_bias(bias, batch, head, rows, columns):
    pointers = bias.data + tl.cast(batch, tl.int64) * bias.batch_stride
    if bias.head_stride is not False:
        pointers += tl.cast(head, tl.int64) * bias.head_stride
    if bias.row_stride is not False:
        pointers += rows.to(tl.int64) * bias.row_stride
    return tl.load(pointers + columns * bias.column_stride, columns < bias.length, other=0)


@triton.jit
def window_offsets(window, queries, keys):
    """(low, high): query i sees the keys from i + low to i + high, inclusive."""
    diagonal = keys * 0
    if window.bottom_right:
        diagonal = keys - queries
    low, high = -queries, keys
    if window.left is not False:
        low = diagonal - window.left
    if window.right is not False:
        high = diagonal + window.right
    return low, high


@triton.jit
def block_range(first, last, low, high, length, BLOCK: tl.constexpr):
    """[start, stop) of what positions `first` to `last` see, with `start` rounded down to a multiple of `BLOCK`."""
    return tl.maximum(first + low, 0) // BLOCK * BLOCK, tl.maximum(tl.minimum(last + high + 1, length), 0)


@triton.jit
def key_range(window, first, last, low, high, keys, BLOCK_N: tl.constexpr):
    """[start, stop) of the keys that queries `first` to `last` see.

    `start` is exactly the window's left edge. A server frees what lies before it, and a zero weight does not hide a
    NaN value, so that memory must not be loaded.
    """
    start, stop = block_range(first, last, low, high, keys, BLOCK_N)
    if window.left is not False:
        start = tl.maximum(first + low, 0)
    return start, stop


@triton.jit
def needs_masking(first, last, start, stop, low, high, keys):
    """Whether any of the queries `first` to `last` does not see one of the keys in [start, stop)."""
    return (stop > tl.minimum(first + high + 1, keys)) | (start < last + low)


@triton.jit
def mask_window(s, window, rows, columns, low, high, keys):
    """-inf outside the window and past the last key."""
    if window.right is not False:
        visible = columns < tl.minimum(rows + high + 1, keys)
    else:
        visible = columns < keys
    if window.left is not False:
        visible = visible & (columns >= rows + low)
    return tl.where(visible, s, -INF)


@triton.jit
def has_nan(acc):
    """Whether a loop over keys must be retried with the masked keys zeroed.

    Keys that a boolean mask hides may hold NaN or inf, and 0 x NaN is NaN. Zeroing them on the first try would move
    every tile through registers, so only a program whose result shows NaN pays for it.
    """
    return tl.max(tl.max((acc != acc).to(tl.int32), 1), 0) > 0


@triton.jit
def zero_masked_keys(tile, s):
    """A tile of K or V, with zeros for the keys whose scores `s` are -inf for every query."""
    return tl.where(tl.max((s != -INF).to(tl.int32), 0)[:, None] > 0, tile, tl.zeros_like(tile))
