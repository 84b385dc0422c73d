"""Attention of one new token to a KV cache, split along the keys (Dao et al., "Flash-Decoding", 2023).

    q, k = rope(norm(q)), rope(norm(k));  cache[position] = k, v;  out = softmax(softcap(scale * q @ K.T)) @ V

The cache is [batch, KV heads, capacity, D], and token i lies in slot i % capacity. `position` is on the device, so one
launch serves every step: the grid depends on the capacity, and the splits divide only the live tokens. One program
takes all the query heads of a KV head. The first split also writes the new token, and attends to it from registers.
It sees the last `window` tokens if that is not 0, and of the cached ones only those that `mask` [batch, tokens] is true
for. A second launch merges the splits.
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
    position: Opaque
    key_data: TensorSpec
    value_data: TensorSpec
    key_batch_stride: int
    key_head_stride: int
    key_slot_stride: int
    value_batch_stride: int
    value_head_stride: int
    value_slot_stride: int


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
    BEGIN: Constant


@triton.jit
def _read(heads, inside, tiles):
    """The elements at the pointers `heads` [rows, 1], and the element that RoPE pairs each with."""
    d = tl.arange(0, tiles.BLOCK_D)[None, :]
    x = tl.load(heads + d, inside & (d < tiles.D), 0.0)
    if tiles.ROTATED == 0:
        return x, x
    else:
        half = tiles.ROTATED // 2
        partner = d ^ 1 if tiles.INTERLEAVED else tl.where(d < half, d + half, d - half)
        return x, tl.load(heads + partner, inside & (d < tiles.ROTATED), 0.0)


@triton.jit
def _read_gains(norm, tiles):
    if norm is None:
        return 0.0, 0.0
    else:
        return _read(norm.weight + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1), tiles)


@triton.jit
def _read_angles(rope, batch, tiles):
    """cos, and sin with the sign that a partner takes."""
    if rope is None:
        return 1.0, 0.0
    else:
        d, half = tl.arange(0, tiles.BLOCK_D)[None, :], tiles.ROTATED // 2
        is_first, pair = (d % 2 == 0, d // 2) if tiles.INTERLEAVED else (d < half, tl.where(d < half, d, d - half))
        entry = d if tiles.TABLE == tiles.ROTATED else pair
        cos = tl.load(rope.cos + batch * rope.cos_stride + entry, d < tiles.ROTATED, 1.0).to(tl.float32)
        sin = tl.load(rope.sin + batch * rope.sin_stride + entry, d < tiles.ROTATED, 0.0).to(tl.float32)
        return cos, tl.where(is_first, -sin, sin)


@triton.jit
def _norm_and_rotate(heads, gains, angles, norm, tiles):
    dtype: tl.constexpr = heads[0].dtype
    x, other = heads[0].to(tl.float32), heads[1].to(tl.float32)
    if norm is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / tiles.D + tl.cast(norm.eps, tl.float32))
        offset = tl.cast(norm.offset, tl.float32)
        x = (x * rstd * (gains[0].to(tl.float32) + offset)).to(dtype).to(tl.float32)
        other = (other * rstd * (gains[1].to(tl.float32) + offset)).to(dtype).to(tl.float32)
    if tiles.ROTATED > 0:
        x = x * angles[0] + other * angles[1]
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
def _share(position, window, BLOCK_N: tl.constexpr):
    """The first cached token of this program's split, and the one after its last."""
    oldest = tl.maximum(position + 1 - window, 0)
    each = tl.cdiv(tl.cdiv(position - oldest, tl.num_programs(1)), BLOCK_N) * BLOCK_N
    first = oldest + tl.program_id(1) * each
    return first, tl.minimum(first + each, position)


@triton.jit
def gems_decode_attention(out, partials, q, k, v, cache, mask, sinks, rope, q_norm, k_norm, options, tiles):
    GROUP: tl.constexpr = tiles.GROUP
    D: tl.constexpr = tiles.D
    M: tl.constexpr = tiles.BLOCK_M
    N: tl.constexpr = tiles.BLOCK_N
    BLOCK_D: tl.constexpr = tiles.BLOCK_D
    CAPS: tl.constexpr = tiles.CAPS
    BEGIN: tl.constexpr = tiles.BEGIN
    stream, split, capacity = tl.program_id(0), tl.program_id(1), options.capacity
    batch, kv_head = (stream // options.kv_heads).to(tl.int64), (stream % options.kv_heads).to(tl.int64)
    keys = cache.key_data + batch * cache.key_batch_stride + kv_head * cache.key_head_stride
    values = cache.value_data + batch * cache.value_batch_stride + kv_head * cache.value_head_stride
    BEGIN()
    position = tl.load(cache.position).to(tl.int32)
    row, d = tl.arange(0, M), tl.arange(0, BLOCK_D)[None, :]
    head, is_head = kv_head * GROUP + row, row < GROUP
    # A short context's time is latency, so all the small loads are issued before any is used.
    query_heads = _read(q.data + batch * q.batch_stride + head[:, None] * q.head_stride, is_head[:, None], tiles)
    angles, query_gains = _read_angles(rope, batch, tiles), _read_gains(q_norm, tiles)
    is_mine = (d < D) & (split == 0)
    key_head = k.data + batch * k.batch_stride + kv_head * k.head_stride + tl.zeros((1, 1), tl.int32)
    key_heads, key_gains = _read(key_head, tl.full((1, 1), True, tl.int1), tiles), _read_gains(k_norm, tiles)
    value = tl.load(v.data + batch * v.batch_stride + kv_head * v.head_stride + d, is_mine, 0.0)
    query = _norm_and_rotate(query_heads, query_gains, angles, q_norm, tiles)
    scale, softcap = tl.cast(options.scale, tl.float32), tl.cast(options.softcap, tl.float32)
    peak, total = tl.full((M,), _LOWEST, tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, BLOCK_D), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, is_head & (split == 0), float("-inf")).to(tl.float32) * _LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    key = _norm_and_rotate(key_heads, key_gains, angles, k_norm, tiles)
    newest = (position % capacity).to(tl.int64)
    tl.store(keys + newest * cache.key_slot_stride + d, key, is_mine)
    tl.store(values + newest * cache.value_slot_stride + d, value, is_mine)
    logit = _logits(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), scale, softcap, CAPS)
    logit = tl.where(split == 0, logit, float("-inf"))
    higher = tl.maximum(peak, logit)
    weight = tl.exp2(logit - higher)
    peak, total, sums = higher, total * tl.exp2(peak - higher) + weight, weight[:, None] * value.to(tl.float32)
    first, last = _share(position, options.window, N)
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
