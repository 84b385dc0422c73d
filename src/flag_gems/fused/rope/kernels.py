"""RoPE (Su et al., "RoFormer", 2021): each pair of features (x, y) becomes (x cos - y sin, y cos + x sin).

The first `2 * half` features of a head rotate. A pair is (i, half + i) as in GPT-NeoX, or with INTERLEAVED (2i, 2i + 1)
as in GPT-J. One program rotates a block of one token's query heads, and a block of its key heads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant


class Heads(NamedTuple):
    """Queries or keys, and where their rotation goes. Strides are over (batch, token, head, feature)."""

    source: TensorSpec
    source_strides: tuple[int, ...]
    target: TensorSpec
    target_strides: tuple[int, ...]
    num_heads: Opaque
    BLOCK: Constant
    IN_PLACE: Constant


class Table(NamedTuple):
    """Cosines or sines. Strides are over (batch, position, feature)."""

    data: TensorSpec
    strides: tuple[int, ...]


class Pairing(NamedTuple):
    """Which features of a head rotate, and with which."""

    half: int  # the number of pairs
    HALF: Constant  # rounded up to a power of two
    INTERLEAVED: Constant
    INTERLEAVED_OUT: Constant  # DeepSeek reads interleaved pairs, and writes halves
    PER_FEATURE: Constant  # the tables have a column for each feature, and not for each pair
    REST: Constant  # the number of features after the pairs to copy unchanged


@triton.jit
def _at(data, strides, batch, token, head, feature):
    return data + batch * strides[0] + token * strides[1] + head * strides[2] + feature * strides[3]


@triton.jit
def _tile(data, strides, heads, where, INTERLEAVED: tl.constexpr, HALF: tl.constexpr):
    """The pointers and mask of this program's heads: all their features if INTERLEAVED, or else the first half."""
    batch, token, half = where
    head = (tl.program_id(1) * heads.BLOCK + tl.arange(0, heads.BLOCK))[:, None]
    if INTERLEAVED:
        feature = tl.arange(0, 2 * HALF)[None, :]
        inside = feature < 2 * half
    else:
        feature = tl.arange(0, HALF)[None, :]
        inside = feature < half
    return _at(data, strides, batch, token, head.to(tl.int64), feature.to(tl.int64)), (head < heads.num_heads) & inside


@triton.jit
def _load_pairs(heads, where, INTERLEAVED: tl.constexpr, HALF: tl.constexpr):
    source, mask = _tile(heads.source, heads.source_strides, heads, where, INTERLEAVED, HALF)
    if INTERLEAVED:
        first, second = tl.split(tl.reshape(tl.load(source, mask), (heads.BLOCK, HALF, 2)))
    else:
        first = tl.load(source, mask)
        second = tl.load(source + tl.cast(where[2], tl.int64) * heads.source_strides[3], mask)
    return first, second


@triton.jit
def _store_rotated(heads, pairs, where, cos, sin, INTERLEAVED: tl.constexpr, HALF: tl.constexpr):
    x, y = pairs[0].to(cos[0].dtype), pairs[1].to(cos[0].dtype)
    new_x, new_y = x * cos[0] - y * sin[0], y * cos[1] + x * sin[1]
    target, mask = _tile(heads.target, heads.target_strides, heads, where, INTERLEAVED, HALF)
    if INTERLEAVED:
        tl.store(target, tl.reshape(tl.join(new_x, new_y), (heads.BLOCK, 2 * HALF)), mask)
    else:
        tl.store(target, new_x, mask)
        tl.store(target + tl.cast(where[2], tl.int64) * heads.target_strides[3], new_y, mask)


@triton.jit
def _copy_rest(heads, where, REST: tl.constexpr):
    """In partial RoPE, copies the features that do not rotate."""
    batch, token, half = where
    head = (tl.program_id(1) * heads.BLOCK + tl.arange(0, heads.BLOCK))[:, None].to(tl.int64)
    for start in tl.static_range(0, REST, 64):
        offset = start + tl.arange(0, 64)[None, :]
        feature, mask = (2 * half + offset).to(tl.int64), (head < heads.num_heads) & (offset < REST)
        values = tl.load(_at(heads.source, heads.source_strides, batch, token, head, feature), mask)
        tl.store(_at(heads.target, heads.target_strides, batch, token, head, feature), values, mask)


@triton.jit
def _rotate(q, k, loaded, where, cos, sin, INTERLEAVED: tl.constexpr, HALF: tl.constexpr):
    """`cos` and `sin` are pairs: the factors for the first and for the second feature of each pair of features.

    The heads are `loaded` before the positions are checked, so that a program waits for memory once.
    """
    queries, keys = loaded
    if q.IN_PLACE:  # in a small tile, several warps read the same element
        tl.debug_barrier()
    _store_rotated(q, queries, where, cos, sin, INTERLEAVED, HALF)
    _store_rotated(k, keys, where, cos, sin, INTERLEAVED, HALF)


@triton.jit
def _factors(table, batch, position, pair, mask, half, PER_FEATURE: tl.constexpr, COMPUTE: tl.constexpr):
    start = table.data + batch * table.strides[0] + position * table.strides[1]
    first = tl.load(start + pair * table.strides[2], mask, 0.0).to(COMPUTE)
    if PER_FEATURE:
        return first, tl.load(start + (half + pair) * table.strides[2], mask, 0.0).to(COMPUTE)
    else:
        return first, first


@triton.jit(debug=True, do_not_specialize=["tokens", "table_rows"])
def gems_rotary(
    q,
    k,
    cos,
    sin,
    positions,
    position_strides,
    tokens,
    table_rows,
    pairing,
    INVERSE: tl.constexpr,
    COMPUTE: tl.constexpr,
    BEGIN: tl.constexpr,
):
    """INVERSE applies the transposed rotation, which is the backward pass."""
    HALF: tl.constexpr = pairing.HALF
    INTERLEAVED: tl.constexpr = pairing.INTERLEAVED
    half = pairing.half
    batch, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    pair = tl.arange(0, HALF)[None, :]
    position, where = token, (batch, token, half)
    BEGIN()
    loaded = _load_pairs(q, where, INTERLEAVED, HALF), _load_pairs(k, where, INTERLEAVED, HALF)
    if positions is not None:
        position = tl.load(positions + batch * position_strides[0] + token * position_strides[1]).to(tl.int64)
        tl.device_assert((position >= 0) & (position < table_rows), "a position is outside the table")
    mask = (pair < half) & (position >= 0) & (position < table_rows)
    column, gap = pair, half  # of the factors for a pair's first feature, and from there to the second's
    if pairing.PER_FEATURE and (INTERLEAVED and pairing.INTERLEAVED_OUT):
        column, gap = 2 * pair, 1
    cosines = _factors(cos, batch, position, column, mask, gap, pairing.PER_FEATURE, COMPUTE)
    sines = _factors(sin, batch, position, column, mask, gap, pairing.PER_FEATURE, COMPUTE)
    if INVERSE:
        sines = (-sines[1], -sines[0])
    _rotate(q, k, loaded, where, cosines, sines, pairing.INTERLEAVED_OUT, HALF)
    if pairing.REST > 0:
        _copy_rest(q, where, pairing.REST)
        _copy_rest(k, where, pairing.REST)


@triton.jit(debug=True, do_not_specialize=["table_rows"])
def gems_mrope(
    q,
    k,
    table,
    positions,
    position_strides,
    axis_map,
    sections,
    table_rows,
    half,
    ALTERNATES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COMPUTE: tl.constexpr,
    HALF: tl.constexpr,
    BEGIN: tl.constexpr,
):
    """M-RoPE (Qwen2-VL): each pair of features takes its position from one of three axes: time, height or width."""
    token = tl.program_id(0).to(tl.int64)
    pair, where = tl.arange(0, HALF)[None, :], (0, token, half)
    BEGIN()
    loaded = _load_pairs(q, where, INTERLEAVED, HALF), _load_pairs(k, where, INTERLEAVED, HALF)
    if axis_map is not None:
        axis = tl.load(axis_map + pair, pair < half, 0).to(tl.int32)
    elif ALTERNATES:
        axis = pair % 3
        axis = tl.where(pair < 3 * tl.where(axis == 1, sections[1], sections[2]), axis, 0)
    else:
        axis = (pair >= sections[0]).to(tl.int32) + (pair >= sections[0] + sections[1]).to(tl.int32)
    cos, sin, found = tl.zeros((1, HALF), COMPUTE), tl.zeros((1, HALF), COMPUTE), pair >= half
    for each in tl.static_range(3):  # three rows in wide loads cost less than a gather
        position = tl.load(positions + each * position_strides[0] + token * position_strides[1]).to(tl.int64)
        inside = (position >= 0) & (position < table_rows)
        row = _factors(table, 0, position, pair, inside & (pair < half), half, True, COMPUTE)
        cos, sin = tl.where(axis == each, row[0], cos), tl.where(axis == each, row[1], sin)
        found |= (axis == each) & inside
    tl.device_assert(found, "a position is outside the table")
    _rotate(q, k, loaded, where, (cos, cos), (sin, sin), INTERLEAVED, HALF)
