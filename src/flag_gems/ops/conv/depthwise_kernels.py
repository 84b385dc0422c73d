"""Depthwise convolution: out[n, c, i, j] = sum over u, v of source[n, c, i * stride + u, j * stride + v] * w[c, u, v].

There is no sum over channels for tensor cores to do, so this is direct convolution with register tiling. A thread
keeps a channel's filter in registers and slides down a strip of rows, a few columns wide. It loads each source row
once, and adds it to every output row that it reaches: a transposed-form FIR filter. The data gradient is the same
kernel with the filter flipped and the stride as an upsampling factor, in polyphase form. A dilated convolution is
`dilation` interleaved dense ones. The filter gradient slides likewise, with an accumulator for each tap.

A row of a tile is a tuple of tensors, one for each column, so that shifting it by a tap costs no data movement.
Compile time grows with the number of loads and stores in the source, so those outside the main loop are loops too.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Pointer
from flag_gems.runtime.planning.variants import Constant


class Axis(NamedTuple):
    """Output `i` takes tap `t` from source element `j` where `i * stride + t + phase == j * upsampling`."""

    size: Integer  # of the source
    outputs: Integer
    source_stride: Integer
    out_stride: Integer
    source_origin: Integer  # where the first tile starts
    out_origin: Integer
    dilation: Integer
    tiles: Integer
    tile: Integer  # its outputs. A constant across the rows
    span: Constant  # across: source columns that a tile reads. Down: output rows that a source row reaches
    taps: Constant
    stride: Constant
    upsampling: Constant
    phase: Constant


class Filters(NamedTuple):
    """Flipping and the bias are decided at run time, so that the forward pass and the data gradient share a variant."""

    weights: Pointer
    first: Integer  # the offset of tap 0
    tap_stride: Integer  # negative if flipped
    bias: Pointer
    bias_stride: Integer
    has_bias: Integer
    channel_stride: Integer


class Planes(NamedTuple):
    images: Integer
    channels: Integer
    source_image: Integer  # strides
    source_channel: Integer
    out_image: Integer
    out_channel: Integer
    channels_last: Constant


@triton.jit
def _tile_start(tile, axis):
    """Its first source element and first output."""
    offset, first = tile % axis.dilation, tile // axis.dilation * axis.dilation
    source = offset + first * (axis.tile * axis.stride // axis.upsampling) + axis.source_origin
    return source, offset + first * axis.tile + axis.out_origin


@triton.jit
def _load_row(pointers, wanted, column, size, stride, dilation, COLUMNS: tl.constexpr):
    row = ()
    for j in tl.static_range(COLUMNS):
        inside = wanted & (column + j * dilation >= 0) & (column + j * dilation < size)
        row = row + (tl.load(pointers + j * dilation * stride, inside, 0.0),)
    return row


@triton.jit
def _load_source(source, live, wanted, y, x, down, across, ROWS: tl.constexpr):
    rows = ()
    for i in tl.static_range(ROWS):
        line = y + i * down.dilation
        inside = live & (wanted & (line >= 0) & (line < down.size))
        pointers = source + line * down.source_stride
        rows = rows + _load_row(pointers, inside, x, across.size, across.source_stride, across.dilation, across.span)
    return rows


@triton.jit
def _slice(values, START: tl.constexpr, COUNT: tl.constexpr, DTYPE: tl.constexpr):
    part = ()
    for i in tl.static_range(COUNT):
        part = part + (values[START + i].to(DTYPE),)
    return part


@triton.jit
def _repeat(value, COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values = values + (value,)
    return values


@triton.jit
def _stack(values, COUNT: tl.constexpr):
    """A tuple of up to 16 tensors as one with a new last dim. COUNT is a power of two."""
    first = values[0]
    for level in tl.static_range(1, 5):
        if COUNT >> level:
            joined = ()
            for j in tl.static_range(COUNT >> level):
                joined = joined + (tl.join(values[j], values[j + (COUNT >> level)]),)
            values = joined
    if len(first.shape) == 1:
        return tl.reshape(values[0], (first.shape[0], COUNT))
    else:
        return tl.reshape(values[0], (first.shape[0], first.shape[1], COUNT))


@triton.jit
def _store_row(out, wanted, row, x, across, CHANNELS_LAST: tl.constexpr):
    step = across.dilation * across.out_stride
    if CHANNELS_LAST or across.tile == 1 or across.tile & (across.tile - 1):
        for j in tl.static_range(across.tile):
            tl.store(out + j * step, row[j], wanted & (x + j * across.dilation < across.outputs))
    else:
        columns = tl.arange(0, across.tile)[None, :]
        inside = wanted[:, None] & (x[:, None] + columns * across.dilation < across.outputs)
        tl.store(out[:, None] + columns * step, _stack(row, across.tile), inside)


@triton.jit
def _retire_rows(out, live, acc, start, y, x, top, bottom, down, across, CHANNELS_LAST: tl.constexpr):
    """Stores the oldest rows of `acc`, and returns it with fresh ones."""
    for i in tl.static_range(down.upsampling):
        line = y + i * down.dilation
        row = _slice(acc, i * across.tile, across.tile, out.dtype.element_ty)
        _store_row(
            out + line * down.out_stride, live & ((line >= top) & (line < bottom)), row, x, across, CHANNELS_LAST
        )
    acc = acc + _repeat(start, down.upsampling * across.tile)
    return _slice(acc, down.upsampling * across.tile, down.span * across.tile, start.dtype)


@triton.jit
def _load_filter(filters, stride, zero, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    weights = _repeat(zero, HEIGHT * WIDTH)
    for u in range(HEIGHT):
        row = ()
        for v in tl.static_range(WIDTH):
            row = row + (tl.load(filters + (u * WIDTH + v) * stride),)
        weights = _slice(weights + row, WIDTH, HEIGHT * WIDTH, zero.dtype)
    return weights


@triton.jit
def _add_rows(acc, rows, weights, down, across):
    """`acc` is [down.span, across.tile], the oldest row first. `rows` is [down.stride, across.span]."""
    result = ()
    for m in tl.static_range(down.span):
        for j in tl.static_range(across.tile):
            total = acc[m * across.tile + j]
            for i in tl.static_range(down.stride):
                if (down.span - 1 - m) * down.stride + i < down.taps:
                    for v in tl.static_range(across.taps):
                        if (j * across.stride + v + across.phase) % across.upsampling == 0:
                            total += (
                                rows[i * across.span + (j * across.stride + v + across.phase) // across.upsampling]
                                * weights[((down.span - 1 - m) * down.stride + i) * across.taps + v]
                            )
            result = result + (total,)
    return result


@triton.jit
def gems_depthwise_conv(
    out, source, filters, planes, down, across,
    ACCUMULATOR: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """A program takes one strip of rows, and BLOCK of (image, channel, column tile)."""
    program = tl.program_id(0).to(INDEX)
    lanes = program // down.tiles * BLOCK + tl.arange(0, BLOCK)
    if planes.channels_last:
        channel, rest = lanes % planes.channels, lanes // planes.channels
        tile, image = rest % across.tiles, rest // across.tiles
    else:
        tile, rest = lanes % across.tiles, lanes // across.tiles
        channel, image = rest % planes.channels, rest // planes.channels
    live = image < planes.images
    x, out_x = _tile_start(tile, across)
    y, out_y = _tile_start(program % down.tiles, down)
    source += image * planes.source_image + channel * planes.source_channel + x * across.source_stride
    out += image * planes.out_image + channel * planes.out_channel + out_x * across.out_stride

    top = out_y - down.out_origin
    bottom = tl.minimum(top + down.tile * down.dilation, down.outputs)
    step, out_step = down.stride * down.dilation, down.upsampling * down.dilation
    # Steps that would read only padding are skipped, as long as `acc` still holds every row of the strip.
    skipped = tl.minimum(tl.maximum(-y, 0) // step, (top - out_y) // out_step)
    y, out_y = y + skipped * step, out_y + skipped * out_step
    least = tl.cdiv(bottom - out_y - (down.span - down.upsampling) * down.dilation, out_step)
    steps = tl.minimum(tl.cdiv(bottom - out_y, out_step), tl.maximum(tl.cdiv(down.size - y, step), least))
    ahead = _load_source(source, live, True, y, x, down, across, UNROLL * down.stride)

    start = tl.load(filters.bias + channel * filters.bias_stride, filters.has_bias != 0, 0.0).to(ACCUMULATOR)
    first_tap = filters.weights + (channel * filters.channel_stride + filters.first)
    weights = _load_filter(first_tap, filters.tap_stride, start, down.taps, across.taps)
    acc = _repeat(start, down.span * across.tile)

    for done in range(0, steps, UNROLL):
        loaded = ahead
        y += UNROLL * step
        ahead = _load_source(source, live, done + UNROLL < steps, y, x, down, across, UNROLL * down.stride)
        for k in tl.static_range(UNROLL):
            rows = _slice(loaded, k * down.stride * across.span, down.stride * across.span, ACCUMULATOR)
            acc = _add_rows(acc, rows, weights, down, across)
            acc = _retire_rows(out, live, acc, start, out_y, out_x, top, bottom, down, across, planes.channels_last)
            out_y += out_step
    for line in range(out_y, bottom, out_step):
        acc = _retire_rows(out, live, acc, start, line, out_x, top, bottom, down, across, planes.channels_last)


@triton.jit
def _load_grad(grad, live, wanted, y, x, down, across):
    inside = live & (wanted & (y >= 0) & (y < down.outputs))
    pointers = grad + y * down.out_stride
    return _load_row(pointers, inside, x, across.outputs, across.out_stride, across.dilation, across.tile)


@triton.jit
def _correlate(acc, rows, grads, down, across):
    """`acc` is [down.taps, across.taps], and `grads` is [down.span, across.tile] with the newest row first."""
    result = ()
    for u in tl.static_range(down.taps):
        for v in tl.static_range(across.taps):
            total = acc[u * across.taps + v]
            for j in tl.static_range(across.tile):
                total += (
                    rows[u % down.stride * across.span + j * across.stride + v]
                    * grads[u // down.stride * across.tile + j]
                )
            result = result + (total,)
    return result


@triton.jit
def gems_depthwise_filter_grad(
    partials, grad, source, planes, down, across, splits,
    INDEX: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """`partials` is [splits * strips, channels, taps and then the bias gradient, padded to a multiple of GROUP].

    A program takes BLOCK_C channels, one strip of rows, and every `splits`-th block of (image, column tile).
    """
    ACCUMULATOR: tl.constexpr = partials.dtype.element_ty
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(planes.channels, BLOCK_C)
    channels, part = program % blocks * BLOCK_C + tl.arange(0, BLOCK_C), program // blocks
    strip = part % down.tiles
    top, grad_top = _tile_start(strip, down)
    bias_grad = tl.zeros((BLOCK_P, BLOCK_C), ACCUMULATOR)
    acc = _repeat(bias_grad, down.taps * across.taps)
    for first in range(part // down.tiles * BLOCK_P, planes.images * across.tiles, splits * BLOCK_P):
        places = first + tl.arange(0, BLOCK_P)[:, None]
        image = places // across.tiles
        live = (image < planes.images) & (channels[None, :] < planes.channels)
        x, grad_x = _tile_start(places % across.tiles, across)
        sources = source + (
            image * planes.source_image + x * across.source_stride + channels[None, :] * planes.source_channel
        )
        grads = grad + (image * planes.out_image + grad_x * across.out_stride + channels[None, :] * planes.out_channel)
        rows_ahead = _load_source(sources, live, True, top, x, down, across, down.stride)
        grad_ahead = _load_grad(grads, live, True, grad_top, grad_x, down, across)
        window = _repeat(tl.zeros_like(bias_grad), (down.span - 1) * across.tile)
        for back in range(down.span - 1):
            earlier = _load_grad(
                grads, live, True, grad_top + (back + 1 - down.span) * down.dilation, grad_x, down, across
            )
            window = _slice(earlier + window, 0, (down.span - 1) * across.tile, ACCUMULATOR)
        if strip < down.dilation:  # no strip lies above, to count these
            for i in tl.static_range((down.span - 1) * across.tile):
                bias_grad += window[i]
        for done in range(1, down.tile + 1):
            rows = _slice(rows_ahead, 0, down.stride * across.span, ACCUMULATOR)
            reached = _slice(grad_ahead, 0, across.tile, ACCUMULATOR) + window
            y, more = top + done * down.stride * down.dilation, done < down.tile
            rows_ahead = _load_source(sources, live, more, y, x, down, across, down.stride)
            grad_ahead = _load_grad(grads, live, more, grad_top + done * down.dilation, grad_x, down, across)
            acc = _correlate(acc, rows, reached, down, across)
            for j in tl.static_range(across.tile):
                bias_grad += reached[j]
            window = _slice(reached, 0, (down.span - 1) * across.tile, ACCUMULATOR)
    totals = acc + _repeat(bias_grad, GROUP)
    groups: tl.constexpr = down.taps * across.taps // GROUP + 1
    partials += (part * planes.channels + channels[:, None]) * (groups * GROUP) + tl.arange(0, GROUP)[None, :]
    for group in tl.static_range(groups):
        stacked = _stack(_slice(totals, group * GROUP, GROUP, ACCUMULATOR), GROUP)
        tl.store(partials + group * GROUP, tl.sum(stacked, 0), channels[:, None] < planes.channels)


@triton.jit
def gems_depthwise_combine(
    filter_grad, bias_grad, partials, parts, taps, pitch, length, PARTS: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Adds up `partials` in a fixed order. `filter_grad` is [channels, taps], and `length` is channels * pitch."""
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((PARTS, BLOCK), partials.dtype.element_ty)
    for first in range(0, parts, PARTS):
        rows = first + tl.arange(0, PARTS).to(tl.int64)[:, None]
        acc += tl.load(partials + rows * length + columns[None, :], (rows < parts) & (columns[None, :] < length), 0.0)
    total = tl.sum(acc, 0).to(filter_grad.dtype.element_ty)
    channel, tap = columns // pitch, columns % pitch
    tl.store(filter_grad + channel * taps + tap, total, (columns < length) & (tap < taps))
    if bias_grad is not None:
        tl.store(bias_grad + channel, total, (columns < length) & (tap == taps))
