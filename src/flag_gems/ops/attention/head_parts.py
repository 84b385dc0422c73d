"""Tiles that are split along the head size, so that 80, 96 and 192 cost no more than their own columns.

Triton's shapes are powers of two, so 80 is 64 + 16 and 192 is 128 + 64. A tile is a tuple of one or two such parts.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.ops.attention import scores, tiles


@triton.jit
def load(x, batch, head, start, length, ROWS: tl.constexpr):
    main = tiles.load_tile(x, batch, head, start, length, ROWS)
    if x.tail == 0:
        return (main,)
    elif x.row_stride is False:
        return main, x.tail_data.load([batch, head, start, x.block]).reshape(ROWS, x.tail)
    else:
        pointers, inside = _tail(x, batch, head, start, length, ROWS)
        return main, tl.load(pointers, inside, other=0.0)


@triton.jit
def store(x, batch, head, start, length, parts):
    tiles.store_tile(x, batch, head, start, length, parts[0])
    if x.tail_data is not False:
        values = parts[1].to(x.data.dtype).reshape(1, 1, parts[1].shape[0], x.tail)
        x.tail_data.store([batch, head, start, x.block], values)
    elif x.tail != 0:
        pointers, inside = _tail(x, batch, head, start, length, parts[0].shape[0])
        tl.store(pointers, parts[1], inside)


@triton.jit
def _tail(x, batch, head, start, length, ROWS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], x.block + tl.arange(0, x.tail)[None, :]
    inside = rows < length - start
    if x.width < x.block + x.tail:
        inside = inside & (columns < x.width)
    return tiles.row_address(x, batch, head, start) + (rows * x.row_stride + columns * x.column_stride), inside


@triton.jit
def zeros(x, ROWS: tl.constexpr, DTYPE: tl.constexpr):
    """An accumulator for a tile of `x`."""
    if x.tail == 0:
        return (tl.zeros((ROWS, x.block), DTYPE),)
    else:
        return tl.zeros((ROWS, x.block), DTYPE), tl.zeros((ROWS, x.tail), DTYPE)


@triton.jit
def dot_rows(a, b, PRECISION: tl.constexpr, DTYPE: tl.constexpr):
    """A B^T."""
    product = tl.dot(a[0], b[0].T, input_precision=PRECISION, out_dtype=DTYPE)
    if len(a) > 1:
        product = tl.dot(a[1], b[1].T, product, input_precision=PRECISION, out_dtype=DTYPE)
    return product


@triton.jit
def accumulate(acc, weights, parts, PRECISION: tl.constexpr):
    """`acc` + `weights` times the tile `parts`, with the weights rounded to its dtype."""
    weights, result = weights.to(parts[0].dtype), ()
    for i in tl.static_range(len(acc)):
        result = result + (tl.dot(weights, parts[i], acc[i], input_precision=PRECISION, out_dtype=acc[i].dtype),)
    return result


@triton.jit
def times(parts, factor):
    result = ()
    for i in tl.static_range(len(parts)):
        result = result + (parts[i] * factor,)
    return result


@triton.jit
def zero_where(condition, parts):
    result = ()
    for i in tl.static_range(len(parts)):
        result = result + (tl.where(condition, 0.0, parts[i]),)
    return result


@triton.jit
def zero_masked_keys(parts, s):
    result = ()
    for i in tl.static_range(len(parts)):
        result = result + (scores.zero_masked_keys(parts[i], s),)
    return result


@triton.jit
def zero_unless_finite(parts):
    result = ()
    for i in tl.static_range(len(parts)):
        result = result + (tl.where(tl.abs(parts[i]) < scores.INF, parts[i], tl.zeros_like(parts[i])),)
    return result


@triton.jit
def has_nan(parts):
    found = scores.has_nan(parts[0])
    if len(parts) > 1:
        found |= scores.has_nan(parts[1])
    return found
