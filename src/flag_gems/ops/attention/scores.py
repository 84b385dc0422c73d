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
    sequences: int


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
    bottom_right: int  # 1 if the last query lines up with the last key, and not the first with the first


@triton.jit
def _capped_tanh(s, scoring):
    """tanh(s / softcap)."""
    return 1 - 2 / (tl.exp2(s * (2 * LOG2E / tl.cast(scoring.softcap, s.dtype))) + 1)


@triton.jit
def through_softcap(ds, product, scoring):
    """The gradient `ds` of the scores, as that of the scaled `product` = Q K^T."""
    if scoring.softcap is not False:
        tanh = _capped_tanh(product * tl.cast(scoring.scale, product.dtype), scoring)
        ds = ds * (1 - tanh * tanh)
    return ds


@triton.jit
def score(s, scoring, batch, head, rows, columns, queries, keys):
    """The scores for `s` = Q K^T. With `scoring.plain` that is `s` itself, and the softmax applies the scale."""
    if not scoring.plain:
        s = s * tl.cast(scoring.scale, s.dtype)
        if scoring.softcap is not False:
            s = tl.cast(scoring.softcap, s.dtype) * _capped_tanh(s, scoring)
        if scoring.slopes is not False:
            own = tl.maximum(tl.minimum(batch, scoring.slopes.sequences - 1), 0)  # padding tokens have no slopes
            at = own * scoring.slopes.batch_stride + head * scoring.slopes.head_stride
            s -= tl.load(scoring.slopes.data + at) * tl.abs(rows + (keys - queries) - columns).to(s.dtype)
        if scoring.bias is not False:
            bias = load_bias(scoring.bias, batch, head, tl.minimum(rows, queries - 1), columns)
            if scoring.has_boolean_mask:
                s = tl.where(bias, s, -INF)
            else:
                s += bias.to(s.dtype)
    return s


@triton.jit
def load_bias(bias, batch, head, rows, columns):
    pointers = bias.data + tl.cast(batch, tl.int64) * bias.batch_stride
    if bias.head_stride is not False:
        pointers += tl.cast(head, tl.int64) * bias.head_stride
    if bias.row_stride is not False:
        pointers += rows.to(tl.int64) * bias.row_stride
    return tl.load(pointers + columns * bias.column_stride, columns < bias.length, other=0)


@triton.jit
def window_offsets(window, queries, keys, leftpad=0):
    """(low, high): query i sees the keys from i + low to i + high, inclusive. Keys count from the end of `leftpad`."""
    diagonal = tl.where(window.bottom_right != 0, keys - queries, -leftpad)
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
def query_range(first, last, low, high, queries, keys, BLOCK_M: tl.constexpr):
    """[start, stop) of the queries that see any of the keys `first` to `last`, some of which may be padding."""
    start, stop = block_range(first, last, -high, -low, queries, BLOCK_M)
    return start, tl.where((last >= 0) & (first < keys), stop, 0)


@triton.jit
def is_seen(columns, low, high, queries, keys):
    """Whether any query sees these keys. The others may hold NaN, and their gradients are zeros."""
    return (columns >= tl.maximum(low, 0)) & (columns < tl.minimum(queries + high, keys))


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
    """A tile of K or V, with zeros for the keys whose scores `s` are -inf for every query.

    It masks bits, because Triton 3.9 fails to move the condition of a `tl.where` through shared memory.
    """
    WIDTH: tl.constexpr = tile.dtype.primitive_bitwidth
    BITS: tl.constexpr = tl.int16 if WIDTH == 16 else tl.int32 if WIDTH == 32 else tl.int64
    kept = tl.min(tl.where(s != -INF, -1, 0), 0).to(BITS)
    return (tile.to(BITS, bitcast=True) & kept[:, None]).to(tile.dtype, bitcast=True)
