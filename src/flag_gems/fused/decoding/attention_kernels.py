"""Attention of one new token to a KV cache, split along the keys (Dao et al., "Flash-Decoding", 2023).

    q, k = rope(norm(q)), rope(norm(k));  cache[position] = k, v;  out = softmax(softcap(scale * q @ K.T)) @ V

The cache is [batch, KV heads, capacity, D], and token i lies in slot i % capacity. `position` is on the device, so one
launch serves every step: the grid depends on the capacity, and the splits divide only the live tokens. One program
takes all the query heads of a KV head. The first split also writes the new token, and attends to it from registers.
A second launch merges the splits.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3e38)  # as the running maximum, it keeps -inf - -inf from being computed


class Heads(NamedTuple):
    data: TensorSpec  # [batch, heads, D]
    batch_stride: int
    head_stride: int


class Cache(NamedTuple):
    key_data: TensorSpec
    value_data: TensorSpec
    key_batch_stride: int
    key_head_stride: int
    key_slot_stride: int
    value_batch_stride: int
    value_head_stride: int
    value_slot_stride: int
    position: Opaque


class Rope(NamedTuple):
    cos: TensorSpec  # [batch, TABLE]
    sin: TensorSpec
    cos_stride: int
    sin_stride: int


class Options(NamedTuple):
    scale: Number
    softcap: Number
    kv_heads: Opaque
    capacity: Opaque
    window: Opaque  # at most the capacity
    mask_stride: Opaque
    mask_length: Opaque
    ahead: Opaque  # how many tokens each program prefetches


class Tiles(NamedTuple):
    GROUP: Constant  # query heads for each KV head
    D: Constant
    BLOCK_M: Constant
    BLOCK_N: Constant
    BLOCK_D: Constant
    ROTATED: Constant  # the leading dims that RoPE turns
    TABLE: Constant  # the entries of cos and sin: one for each of those dims, or for each pair
    INTERLEAVED: Constant
    CAPS: Constant
    PREFETCH: Constant
    BEGIN: Constant


@triton.jit
def _prepare(heads, inside, batch, norm, rope, tiles):
    """Loads the heads at the pointers `heads` [rows, 1], and applies their norm and RoPE."""
    dtype: tl.constexpr = heads.dtype.element_ty
    HALF: tl.constexpr = tiles.ROTATED // 2
    d = tl.arange(0, tiles.BLOCK_D)[None, :]
    x = tl.load(heads + d, inside & (d < tiles.D), 0.0).to(tl.float32)
    if norm is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / tiles.D + tl.cast(norm.eps, tl.float32))
        offset = tl.cast(norm.offset, tl.float32)
        x = (x * rstd * (tl.load(norm.weight + d, d < tiles.D, 0.0).to(tl.float32) + offset)).to(dtype).to(tl.float32)
    if rope is not None:
        turns = d < tiles.ROTATED
        if tiles.INTERLEAVED:
            is_first, partner, pair = d % 2 == 0, d ^ 1, d // 2
        else:
            is_first, partner, pair = d < HALF, (d + HALF) % (2 * HALF), d % HALF
        other = tl.load(heads + partner, inside & turns, 0.0).to(tl.float32)
        if norm is not None:
            gain = tl.load(norm.weight + partner, turns, 0.0).to(tl.float32) + offset
            other = (other * rstd * gain).to(dtype).to(tl.float32)
        entry = d if tiles.TABLE == tiles.ROTATED else pair
        cos = tl.load(rope.cos + batch * rope.cos_stride + entry, turns, 1.0).to(tl.float32)
        sin = tl.load(rope.sin + batch * rope.sin_stride + entry, turns, 0.0).to(tl.float32)
        x = x * cos + tl.where(is_first, -other, other) * sin
    return x.to(dtype)


@triton.jit
def _logits(products, scale, softcap, CAPS: tl.constexpr):
    """In base 2."""
    if CAPS:
        x = products * (scale / softcap)
        series = x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0)))  # the other form cancels near 0
        return tl.where(tl.abs(x) < 0.1, series, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x))) * (softcap * _LOG2_E)
    else:
        return products * (scale * _LOG2_E)


@triton.jit
def _share(position, window, BLOCK_N: tl.constexpr, APPENDS: tl.constexpr):
    """The first cached token of this program's split, and the one after its last."""
    oldest, end = tl.maximum(position + 1 - window, 0), position + (0 if APPENDS else 1)
    each = tl.cdiv(tl.cdiv(end - oldest, tl.num_programs(1)), BLOCK_N) * BLOCK_N
    first = oldest + tl.program_id(1) * each
    return first, tl.minimum(first + each, end)


@triton.jit
def gems_decode_attention(out, partials, q, k, v, cache, mask, sinks, rope, q_norm, k_norm, options, tiles):
    GROUP: tl.constexpr = tiles.GROUP
    D: tl.constexpr = tiles.D
    M: tl.constexpr = tiles.BLOCK_M
    N: tl.constexpr = tiles.BLOCK_N
    BLOCK_D: tl.constexpr = tiles.BLOCK_D
    CAPS: tl.constexpr = tiles.CAPS
    PREFETCH: tl.constexpr = tiles.PREFETCH
    BEGIN: tl.constexpr = tiles.BEGIN
    stream, split, capacity = tl.program_id(0), tl.program_id(1), options.capacity
    batch, kv_head = (stream // options.kv_heads).to(tl.int64), (stream % options.kv_heads).to(tl.int64)
    keys = cache.key_data + batch * cache.key_batch_stride + kv_head * cache.key_head_stride
    values = cache.value_data + batch * cache.value_batch_stride + kv_head * cache.value_head_stride
    # An earlier kernel may still change the position, so this reading only guides the prefetch.
    guess = tl.maximum(tl.load(cache.position, volatile=True).to(tl.int32), 0)
    early, late = _share(guess, options.window, N, k is not None)
    ahead = tl.minimum(tl.minimum(late - early, options.ahead), capacity - early % capacity)
    PREFETCH(tl.where(tl.arange(0, 2) == 0, keys, values) + (early % capacity).to(tl.int64) * D, ahead * D)
    BEGIN()
    position = tl.load(cache.position).to(tl.int32)
    row, d = tl.arange(0, M), tl.arange(0, BLOCK_D)[None, :]
    head, is_head = kv_head * GROUP + row, row < GROUP
    query_heads = q.data + batch * q.batch_stride + head[:, None] * q.head_stride
    query = _prepare(query_heads, is_head[:, None], batch, q_norm, rope, tiles)
    scale, softcap = tl.cast(options.scale, tl.float32), tl.cast(options.softcap, tl.float32)
    peak, total = tl.full((M,), _LOWEST, tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, BLOCK_D), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, is_head & (split == 0), float("-inf")).to(tl.float32) * _LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    if k is not None:
        key_head = k.data + batch * k.batch_stride + kv_head * k.head_stride + tl.zeros((1, 1), tl.int32)
        key = _prepare(key_head, tl.full((1, 1), True, tl.int1), batch, k_norm, rope, tiles)
        is_mine = (d < D) & (split == 0)
        value = tl.load(v.data + batch * v.batch_stride + kv_head * v.head_stride + d, is_mine, 0.0)
        newest = (position % capacity).to(tl.int64)
        tl.store(keys + newest * cache.key_slot_stride + d, key, is_mine)
        tl.store(values + newest * cache.value_slot_stride + d, value, is_mine)
        logit = _logits(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), scale, softcap, CAPS)
        logit = tl.where(split == 0, logit, float("-inf"))
        higher = tl.maximum(peak, logit)
        weight = tl.exp2(logit - higher)
        peak, total, sums = higher, total * tl.exp2(peak - higher) + weight, weight[:, None] * value.to(tl.float32)
    first, last = _share(position, options.window, N, k is not None)
    shift = first % capacity - first
    for start in range(first, last, N):
        token = start + tl.arange(0, N)
        slot, is_seen = token + shift, token < last
        slot = tl.where(slot < capacity, slot, slot - capacity).to(tl.int64)[:, None]
        inside = is_seen[:, None] & (d < D)
        key_tile = tl.load(keys + slot * cache.key_slot_stride + d, inside, 0.0)
        value_tile = tl.load(values + slot * cache.value_slot_stride + d, inside, 0.0)
        if mask is not None:
            is_listed = is_seen & (token < options.mask_length)
            is_seen = tl.load(mask + batch * options.mask_stride + token, is_listed, 0) != 0
        logits = _logits(tl.dot(query, key_tile.trans(), input_precision="ieee"), scale, softcap, CAPS)
        logits = tl.where(is_seen[None, :], logits, float("-inf"))
        highest = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - highest[:, None]), tl.exp2(peak - highest)
        sums = tl.dot(weights.to(query.dtype), value_tile, sums * decay[:, None], input_precision="ieee")
        peak, total = highest, total * decay + tl.sum(weights, 1)
    line = stream.to(tl.int64) * GROUP + row
    if partials is None:
        result = sums / tl.where(total == 0, 1.0, total)[:, None]
        tl.store(out + line[:, None] * D + d, result, is_head[:, None] & (d < D))
    else:  # [batch * heads, splits, BLOCK_D + 8]: the sums, then the maximum and the denominator
        partial = partials + (line * tl.num_programs(1) + split) * (BLOCK_D + 8)
        tl.store(partial[:, None] + d, sums, is_head[:, None])
        tl.store(partial + BLOCK_D, peak, is_head)
        tl.store(partial + BLOCK_D + 1, total, is_head)


@triton.jit
def gems_decode_merge(
    out, partials, splits, D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, BEGIN: tl.constexpr
):
    BEGIN()
    line, split, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S)[:, None], tl.arange(0, BLOCK_D)
    partial = partials + (line * splits + split) * (BLOCK_D + 8)
    sums = tl.load(partial + d[None, :], split < splits, 0.0)
    peaks = tl.load(partial + BLOCK_D, split < splits, _LOWEST)
    totals = tl.load(partial + BLOCK_D + 1, split < splits, 0.0)
    weights = tl.exp2(peaks - tl.max(peaks))
    total = tl.sum(totals * weights)
    tl.store(out + line * D + d, tl.sum(sums * weights, 0) / tl.where(total == 0, 1.0, total), d < D)
