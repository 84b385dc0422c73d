"""The kernels of mHC. A token's residual is S streams of H features, and `streams` has a row for each (token, stream).

    logits = scale * (flat streams @ weight.T) / rms(flat streams) + bias, split as pre (S), post (S) and mix (S, S)
    before a layer:  input = sum_s (sigmoid(pre[s]) + eps) * streams[s]
    after it:        streams[i] = factor * sigmoid(post[i]) * output + sum_j sinkhorn(mix)[j, i] * streams[j]

The projection is a split-K matmul that also sums the squares. The next kernel adds its parts up.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.fused.rows import row_start, tile
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec


class Sizes(NamedTuple):
    tokens: Opaque
    hidden: int
    logits: Opaque  # for each token
    splits: Opaque  # of the projection, over all streams


class Mixes(NamedTuple):
    """The results and the settings that only a layer's mHC has, and not the head's."""

    post: TensorSpec
    mix: TensorSpec
    eps: Number
    factor: Number
    steps: Opaque


@triton.jit
def _dot_in_float32(x, weight, sums):
    """Three bfloat16 numbers hold a float32 weight, so tensor cores serve bfloat16 streams at full precision."""
    if x.dtype == tl.bfloat16:
        product = tl.zeros_like(sums)
        for _ in tl.static_range(3):
            piece = weight.to(tl.bfloat16)
            product = tl.dot(x, piece, product)
            weight -= piece.to(tl.float32)
        sums += product
    else:
        sums = tl.dot(x.to(tl.float32), weight, sums, input_precision="ieee")
    return sums


@triton.jit
def gems_mhc_project(
    parts, streams, weight, sizes, span,
    STREAMS: tl.constexpr, TOKENS: tl.constexpr, LOGITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """parts: [splits, tokens, logits + 1], with the sum of squares last. A split is `span` features of one stream."""
    token, split = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    stream, first = split % STREAMS, split // STREAMS * span
    logit, exists = tl.arange(0, LOGITS), token < sizes.tokens
    sums, squares = tl.zeros((TOKENS, LOGITS), tl.float32), tl.zeros((TOKENS, BLOCK), tl.float32)
    for start in range(first, tl.minimum(first + span, sizes.hidden), BLOCK):
        col = start + tl.arange(0, BLOCK)
        inside = (col < sizes.hidden)[None, :]
        x = tl.load(tile(streams, token * STREAMS + stream, col), exists[:, None] & inside, 0.0)
        w = tl.load(tile(weight, logit, stream * sizes.hidden + col), (logit < sizes.logits)[:, None] & inside, 0.0)
        sums = _dot_in_float32(x, tl.trans(w.to(tl.float32)), sums)
        squares += x.to(tl.float32) * x.to(tl.float32)
    row = parts + (split.to(tl.int64) * sizes.tokens + token) * (sizes.logits + 1)
    tl.store(row[:, None] + logit[None, :], sums, exists[:, None] & (logit < sizes.logits)[None, :])
    tl.store(row + sizes.logits, tl.sum(squares, 1), exists)


@triton.jit
def _logits(rows, is_split, at, mask, scale, bias):
    sums = tl.sum(tl.load(rows[:, None] + at[None, :], is_split[:, None] & mask[None, :], 0.0), 0)
    return sums * scale + tl.load(bias + at, mask, 0.0).to(tl.float32)


@triton.jit
def _normalised(matrix, inside, eps, AXIS: tl.constexpr):
    return tl.where(inside, matrix / (tl.sum(matrix, AXIS, keep_dims=True) + eps), 0.0)


@triton.jit
def gems_mhc_pre(
    out, streams, parts, scales, bias, mixes, rms_eps, pre_eps, sizes,
    STREAMS: tl.constexpr, LANES: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program merges BLOCK features of a token's streams. One more for each token computes `mixes`."""
    programs = tl.cdiv(sizes.hidden, BLOCK) + (0 if mixes is None else 1)
    token, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs * BLOCK
    split, lane = tl.arange(0, SPLITS), tl.arange(0, LANES)
    rows, is_split = parts + (split.to(tl.int64) * sizes.tokens + token) * (sizes.logits + 1), split < sizes.splits
    mean_square = tl.sum(tl.load(rows + sizes.logits, is_split, 0.0)) / (STREAMS * sizes.hidden)
    inverse_rms, is_stream = 1 / tl.sqrt(mean_square + tl.cast(rms_eps, tl.float32)), lane < STREAMS
    if first < sizes.hidden:
        col = first + tl.arange(0, BLOCK)
        x = tl.load(tile(streams, token * STREAMS + lane, col), is_stream[:, None] & (col < sizes.hidden)[None, :], 0.0)
        pre = _logits(rows, is_split, lane, is_stream, inverse_rms * tl.load(scales).to(tl.float32), bias)
        merged = tl.sum((tl.sigmoid(pre) + tl.cast(pre_eps, tl.float32))[:, None] * x.to(tl.float32), 0)
        tl.store(row_start(out, token) + col.to(tl.int64) * out.step, merged, col < sizes.hidden)
    elif mixes is not None:
        scale = inverse_rms * tl.load(scales + 1).to(tl.float32)
        post = tl.sigmoid(_logits(rows, is_split, STREAMS + lane, is_stream, scale, bias))
        tl.store(mixes.post + token * STREAMS + lane, post * tl.cast(mixes.factor, tl.float32), is_stream)
        pair, eps = tl.arange(0, LANES * LANES), tl.cast(mixes.eps, tl.float32)
        at, is_pair = pair // LANES * STREAMS + pair % LANES, (pair // LANES < STREAMS) & (pair % LANES < STREAMS)
        scale = inverse_rms * tl.load(scales + 2).to(tl.float32)
        inside = is_stream[:, None] & is_stream[None, :]
        mix = tl.reshape(_logits(rows, is_split, 2 * STREAMS + at, is_pair, scale, bias), (LANES, LANES))
        mix = tl.where(is_stream[None, :], mix, float("-inf"))
        mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
        mix = _normalised(tl.where(inside, _normalised(mix, inside, 0.0, 1) + eps, 0.0), inside, eps, 0)
        for _ in range(mixes.steps - 1):
            mix = _normalised(_normalised(mix, inside, eps, 1), inside, eps, 0)
        tl.store(mixes.mix + (token * STREAMS + lane[:, None]) * STREAMS + lane[None, :], mix, inside)


@triton.jit
def gems_mhc_post(out, streams, x, post, mix, hidden, STREAMS: tl.constexpr, BLOCK: tl.constexpr):
    """A program writes BLOCK features of all the streams of a token."""
    blocks = tl.cdiv(hidden, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first, col = token * STREAMS, (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    output, sources = tl.load(row_start(x, token) + col * x.step, col < hidden).to(tl.float32), ()
    for source in tl.static_range(STREAMS):
        sources += (tl.load(row_start(streams, first + source) + col * streams.step, col < hidden).to(tl.float32),)
    for target in tl.static_range(STREAMS):
        sums = tl.load(row_start(post, token) + target * post.step).to(tl.float32) * output
        for source in tl.static_range(STREAMS):
            sums += tl.load(row_start(mix, first + source) + target * mix.step).to(tl.float32) * sources[source]
        tl.store(out + (first + target) * hidden + col, sums, col < hidden)
