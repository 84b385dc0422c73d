"""out[t] = silu(bias + sum_lag weight[WIDTH - 1 - lag] * x[t - lag]), for each channel.

Where channels are contiguous, a thread walks along the tokens with the last few in its registers. A digit in a name is
then a lag. For other layouts the forward pass loads a tile once for each lag, which the L1 cache serves.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.maths import sigmoid_for
from flag_gems.fused.state_pool import state_row
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant

WIDEST = 4


class Signal(NamedTuple):
    """A [batch, channels, tokens] tensor."""

    data: TensorSpec
    batch_stride: int
    channel_stride: int
    token_stride: int


class Sizes(NamedTuple):
    channels: int
    length: Opaque | Constant


@triton.jit
def _pointers(x, batch, channel, token):
    offsets = tl.cast(channel, tl.int64) * x.channel_stride + tl.cast(token, tl.int64) * x.token_stride
    return x.data + batch.to(tl.int64) * x.batch_stride + offsets


@triton.jit
def _program(sizes, TOKENS: tl.constexpr, CHANNELS: tl.constexpr):
    """The row of the batch, the first token and the channels."""
    across, along = tl.cdiv(sizes.channels, CHANNELS), tl.cdiv(sizes.length, TOKENS)
    segment = tl.program_id(0) // across
    return segment // along, segment % along * TOKENS, tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def _sigmoid(x, DTYPE: tl.constexpr):
    """For half types. A division would take as many instructions as all of this, to serve denormals."""
    if DTYPE.primitive_bitwidth < 32:
        root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
        return root * root
    else:
        return sigmoid_for(x, DTYPE)


@triton.jit
def _tap(weight, channel, inside, LAG: tl.constexpr, WIDTH: tl.constexpr):
    if LAG < WIDTH:
        return tl.load(weight + channel * WIDTH + (WIDTH - 1 - LAG), inside, other=0.0).to(tl.float32)
    else:
        return tl.zeros(channel.shape, tl.float32)


@triton.jit
def _bias(bias, channel, inside):
    if bias is None:
        return tl.zeros(channel.shape, tl.float32)
    else:
        return tl.load(bias + channel, inside, other=0.0).to(tl.float32)


@triton.jit
def _sequence(seq_idx, batch, token, sizes):
    if seq_idx is None:
        return 0
    else:
        return tl.load(seq_idx + batch.to(tl.int64) * sizes.length + token, (token >= 0) & (token < sizes.length), 0)


@triton.jit
def gems_causal_conv1d_tiled(
    out, x, weight, bias, seq_idx, sizes,
    WIDTH: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    batch, first, channel = _program(sizes, TOKENS, CHANNELS)
    token, channel = first + tl.arange(0, TOKENS)[:, None], channel[None, :]
    in_channels = channel < sizes.channels
    inside = (token < sizes.length) & in_channels
    total = tl.zeros((TOKENS, CHANNELS), tl.float32) + _bias(bias, channel, in_channels)
    for lag in tl.static_range(WIDTH):
        is_seen = inside & (token >= lag)
        if seq_idx is not None:
            is_seen &= _sequence(seq_idx, batch, token - lag, sizes) == _sequence(seq_idx, batch, token, sizes)
        earlier = tl.load(_pointers(x, batch, channel, token - lag), is_seen, other=0.0)
        total += earlier.to(tl.float32) * _tap(weight, channel, in_channels, lag, WIDTH)
    if SILU:
        total *= _sigmoid(total, out.data.dtype.element_ty)
    tl.store(_pointers(out, batch, channel, token), total, inside)


@triton.jit
def _load_token(x, batch, channel, token, sizes):
    inside = (channel < sizes.channels) & (token >= 0) & (token < sizes.length)
    return tl.load(_pointers(x, batch, channel, token), inside, other=0.0).to(tl.float32)


@triton.jit
def _load_four(x, batch, channel, token, sizes):
    """Together, since the compiler moves no load above a store."""
    a, b = _load_token(x, batch, channel, token, sizes), _load_token(x, batch, channel, token + 1, sizes)
    return a, b, _load_token(x, batch, channel, token + 2, sizes), _load_token(x, batch, channel, token + 3, sizes)


@triton.jit
def _if_seen(value, seq_idx, earlier, current, LAG: tl.constexpr, WIDTH: tl.constexpr):
    """`value` if a token of sequence `current` sees the one LAG before it, which is of sequence `earlier`. Else 0."""
    if LAG >= WIDTH:
        return tl.zeros_like(value)
    elif seq_idx is None:
        return value
    else:
        return tl.where(earlier == current, value, 0.0)


@triton.jit
def _history(x, seq_idx, batch, channel, first, sizes):
    """The three tokens before `first`, and their sequences."""
    x1, id1 = _load_token(x, batch, channel, first - 1, sizes), _sequence(seq_idx, batch, first - 1, sizes)
    x2, id2 = _load_token(x, batch, channel, first - 2, sizes), _sequence(seq_idx, batch, first - 2, sizes)
    x3, id3 = _load_token(x, batch, channel, first - 3, sizes), _sequence(seq_idx, batch, first - 3, sizes)
    return x1, x2, x3, id1, id2, id3


@triton.jit
def _taps(weight, channel, inside, WIDTH: tl.constexpr):
    w0, w1 = _tap(weight, channel, inside, 0, WIDTH), _tap(weight, channel, inside, 1, WIDTH)
    return w0, w1, _tap(weight, channel, inside, 2, WIDTH), _tap(weight, channel, inside, 3, WIDTH)


@triton.jit
def gems_causal_conv1d(
    out, x, weight, bias, seq_idx, sizes,
    WIDTH: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    batch, first, channel = _program(sizes, TOKENS, CHANNELS)
    inside, end = channel < sizes.channels, tl.minimum(first + TOKENS, sizes.length)
    w0, w1, w2, w3 = _taps(weight, channel, inside, WIDTH)
    offset = _bias(bias, channel, inside)
    x1, x2, x3, id1, id2, id3 = _history(x, seq_idx, batch, channel, first, sizes)
    for start in tl.range(first, end, 4, num_stages=STAGES):
        inputs = _load_four(x, batch, channel, start, sizes)
        for i in tl.static_range(4):
            x0, id0 = inputs[i], _sequence(seq_idx, batch, start + i, sizes)
            total = offset + w0 * x0 + w1 * _if_seen(x1, seq_idx, id1, id0, 1, WIDTH)
            total += w2 * _if_seen(x2, seq_idx, id2, id0, 2, WIDTH)
            total += w3 * _if_seen(x3, seq_idx, id3, id0, 3, WIDTH)
            if SILU:
                total *= _sigmoid(total, out.data.dtype.element_ty)
            tl.store(_pointers(out, batch, channel, start + i), total, inside & (start + i < end))
            x1, x2, x3, id1, id2, id3 = x0, x1, x2, id0, id1, id2


@triton.jit
def gems_causal_conv1d_backward(
    grad_x, weight_parts, bias_parts, grad, x, weight, bias, seq_idx, sizes,
    WIDTH: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A token's gradient is complete three tokens later, so the walk goes that far on."""
    batch, first, channel = _program(sizes, TOKENS, CHANNELS)
    inside, end = channel < sizes.channels, tl.minimum(first + TOKENS, sizes.length)
    w0, w1, w2, w3 = _taps(weight, channel, inside, WIDTH)
    offset = _bias(bias, channel, inside)
    x1, x2, x3, id1, id2, id3 = _history(x, seq_idx, batch, channel, first, sizes)
    zero = tl.zeros((CHANNELS,), tl.float32)
    dx1, dx2, dx3, dw0, dw1, dw2, dw3, db = zero, zero, zero, zero, zero, zero, zero, zero
    for start in tl.range(first, end + 3, 4, num_stages=STAGES):
        inputs, upstreams = _load_four(x, batch, channel, start, sizes), _load_four(grad, batch, channel, start, sizes)
        for i in tl.static_range(4):
            token, x0, upstream = start + i, inputs[i], upstreams[i]
            id0 = _sequence(seq_idx, batch, token, sizes)
            seen1, seen2 = _if_seen(x1, seq_idx, id1, id0, 1, WIDTH), _if_seen(x2, seq_idx, id2, id0, 2, WIDTH)
            seen3 = _if_seen(x3, seq_idx, id3, id0, 3, WIDTH)
            if SILU:
                total = offset + w0 * x0 + w1 * seen1 + w2 * seen2 + w3 * seen3
                sigmoid = _sigmoid(total, grad_x.data.dtype.element_ty)
                upstream *= sigmoid * (1 + total * (1 - sigmoid))
            done = dx3 + w3 * _if_seen(upstream, seq_idx, id3, id0, 3, WIDTH)
            tl.store(
                _pointers(grad_x, batch, channel, token - 3), done, inside & (token - 3 >= first) & (token - 3 < end)
            )
            dx3 = dx2 + w2 * _if_seen(upstream, seq_idx, id2, id0, 2, WIDTH)
            dx2 = dx1 + w1 * _if_seen(upstream, seq_idx, id1, id0, 1, WIDTH)
            dx1 = w0 * upstream
            own = tl.where(token < end, upstream, 0.0)
            dw0, dw1, dw2, dw3, db = dw0 + own * x0, dw1 + own * seen1, dw2 + own * seen2, dw3 + own * seen3, db + own
            x1, x2, x3, id1, id2, id3 = x0, x1, x2, id0, id1, id2
    part = (tl.program_id(0) // tl.cdiv(sizes.channels, CHANNELS)).to(tl.int64) * sizes.channels + channel
    lag = WIDTH - 1 - tl.arange(0, 4)[None, :]
    taps = tl.where(
        lag < 2, tl.where(lag == 0, dw0[:, None], dw1[:, None]), tl.where(lag == 2, dw2[:, None], dw3[:, None])
    )
    tl.store(weight_parts + part[:, None] * WIDTH + tl.arange(0, 4)[None, :], taps, inside[:, None] & (lag >= 0))
    if bias is not None:
        tl.store(bias_parts + part, db, inside)


@triton.jit(debug=True)
def gems_causal_conv1d_update(
    out, state, x, weight, bias, pool, sizes,
    WIDTH: tl.constexpr, SILU: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """`state` holds the last KEPT tokens, and BLOCK is that as a power of two. They are shifted in registers."""
    across = tl.cdiv(sizes.channels, CHANNELS)
    batch, channel = tl.program_id(0) // across, tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    inside, place = channel < sizes.channels, tl.arange(0, BLOCK)[None, :]
    own, in_state = state_row(pool, batch, inside[:, None] & (place < KEPT))
    pointers = _pointers(state, own, channel[:, None], place)
    window = tl.load(pointers, in_state, other=0.0).to(tl.float32)
    tap = tl.arange(0, 4)[None, :]
    taps = tl.load(weight + channel[:, None] * WIDTH + tap, inside[:, None] & (tap < WIDTH), other=0.0).to(tl.float32)
    offset = _bias(bias, channel, inside)
    for token in range(sizes.length):
        newest = _load_token(x, batch, channel, token, sizes)
        total = offset + newest * tl.sum(tl.where(tap == WIDTH - 1, taps, 0.0), 1)
        shifted = tl.broadcast_to(newest[:, None], window.shape)
        for lag in tl.static_range(1, KEPT + 1):
            earlier = tl.sum(tl.where(place == KEPT - lag, window, 0.0), 1)
            shifted = tl.where(place == KEPT - lag - 1, earlier[:, None], shifted)
            if lag < WIDTH:
                total += earlier * tl.sum(tl.where(tap == WIDTH - 1 - lag, taps, 0.0), 1)
        window = shifted
        if SILU:
            total *= _sigmoid(total, out.data.dtype.element_ty)
        tl.store(_pointers(out, batch, channel, token), total, inside)
    tl.store(pointers, window, in_state)
