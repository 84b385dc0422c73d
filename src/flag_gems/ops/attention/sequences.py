"""Where a program's sequence lies: a whole batch entry, a padded one, or one of many that are packed end to end.

The host does not know the lengths of packed sequences, so a first kernel writes a table with a row for each tile. It
lists the tiles with the most work under a causal mask first, which balances the SMs. The tokens before the first
sequence and after the last count as two more sequences that see nothing, so their results are zeros.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention.problem import Attention, Sizes
from flag_gems.ops.attention.schedule import Schedule, schedule
from flag_gems.ops.attention.tiles import padded
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec

_ROW = tl.constexpr(8)  # int32s in a row of the table: sequence, q_start, k_start, first, queries, keys, and padding


class Sequences(NamedTuple):
    table: TensorSpec | Literal[False]
    seqused_k: TensorSpec | Literal[False]  # for each batch entry, where its keys end
    leftpad_k: TensorSpec | Literal[False]  # and where they start


class Ranges(NamedTuple):
    """For each (batch entry, tile) under a mask tensor, four int32s: [start, stop) of the tokens that the tile meets,
    and [start, stop) of some for which the mask is all zeros."""

    data: TensorSpec
    batch_stride: int
    start: int  # negative if `data` is not filled, and every tile of the mask is read


class Work(NamedTuple):
    """All that a program needs to find its tile."""

    sequences: Sequences
    order: Schedule
    sizes: Sizes
    ranges: Ranges | Literal[False]
    is_packed: bool  # last: Triton 3.6 loses the constants of a nested tuple unless one of the outer tuple's follows


@triton.jit
def _token_range(cu_seqlens, index, count, limit):
    """(first token, length) of sequence `index` - 1. Those numbered -1 and `count` are the tokens outside of all."""
    first = tl.load(cu_seqlens + index - 1, (index > 0) & (index <= count + 1), other=0)
    end = tl.where(index == count + 1, limit, tl.load(cu_seqlens + index, index <= count, other=0))
    is_valid = (first >= 0) & (first <= end) & (end <= limit)
    tl.device_assert(is_valid, "cumulative sequence lengths out of range")
    return tl.where(is_valid, first, 0), tl.where(is_valid, end - first, 0)


@triton.jit(debug=True, do_not_specialize=["lengths", "count", "totals", "rows", "block", "by_keys"])
def gems_attention_tile_table(table, lengths, count, totals, rows, block, by_keys, CHUNK: tl.constexpr):
    """A program places one sequence's tiles: after all tiles of a higher rank, and those of its rank before it."""
    index = tl.program_id(0)
    cu_seqlens_q, cu_seqlens_k = lengths
    total_queries, total_keys = totals
    q_start, queries = _token_range(cu_seqlens_q, index, count, total_queries)
    k_start, keys = _token_range(cu_seqlens_k, index, count, total_keys)
    own_tiles = tl.cdiv(tl.where(by_keys != 0, keys, queries), block)
    is_outside = (index == 0) | (index == count + 1)
    queries, keys = tl.where(is_outside & (by_keys != 0), 0, queries), tl.where(is_outside & (by_keys == 0), 0, keys)
    is_last = index == count + 2  # this program has no sequence, and clears the unused rows
    for lowest in range(0, tl.where(is_last, 1, own_tiles), 16):
        ranks = lowest + tl.arange(0, 16)
        ahead = tl.zeros((16, CHUNK), tl.int32)
        for start in range(0, count + 2, CHUNK):
            others = start + tl.arange(0, CHUNK)
            _, other_queries = _token_range(cu_seqlens_q, others, count, total_queries)
            _, other_keys = _token_range(cu_seqlens_k, others, count, total_keys)
            tiles = tl.cdiv(tl.where(by_keys != 0, other_keys, other_queries), block)[None, :]
            ahead += tl.maximum(tiles - ranks[:, None] - (others >= index).to(tl.int32)[None, :], 0)
        places = tl.sum(ahead, 1)
        at, is_used = table + places * _ROW, (ranks < own_tiles) & (places < rows)
        tl.store(at, index, is_used)
        tl.store(at + 1, q_start, is_used)
        tl.store(at + 2, k_start, is_used)
        tl.store(at + 3, tl.where(by_keys != 0, own_tiles - 1 - ranks, ranks) * block, is_used)
        tl.store(at + 4, queries, is_used)
        tl.store(at + 5, keys, is_used)
        if is_last:
            for unused in range(tl.max(places, 0) * _ROW, rows * _ROW, 1024):
                words = unused + tl.arange(0, 1024)
                tl.store(table + words, 0, words < rows * _ROW)


def plan_work(
    p: PlanBuilder, a: Attention, block: int, by_keys: bool = False, splits: int = 1, least_items: int = 1
) -> Work:
    """A work item for each head and each tile of `block` queries, or of keys and each split of a GQA group."""
    count, sequences = _plan_tiles(p, a, block, by_keys)
    token_bytes = (padded(a.q.shape[3]) + padded(a.v.shape[3])) * a.q.itemsize
    if by_keys:
        heads, head_bytes = a.k.shape[1] * splits, a.q.shape[2] * token_bytes * a.group // splits
    else:
        heads, head_bytes = a.q.shape[1], a.k.shape[2] * token_bytes // max(a.group, 1)
    order = schedule(count, a.q.shape[0], heads, head_bytes, least_items)
    return Work(sequences, order, a.sizes(splits), False, sequences.table is not False)


def _plan_tiles(p: PlanBuilder, a: Attention, block: int, by_keys: bool) -> tuple[int, Sequences]:
    lengths, tokens = a.lengths, (a.k if by_keys else a.q).shape[2]
    if lengths.cu_seqlens_q is False:
        return cdiv(tokens, block), Sequences(False, lengths.seqused_k, lengths.leftpad_k)
    count = lengths.cu_seqlens_q.numel - 1
    rows = (tokens + (count + 2) * (block - 1)) // block
    table = p.empty((rows, _ROW.value), torch.int32)
    p.launch(
        gems_attention_tile_table,
        count + 3,
        table=table,
        lengths=(lengths.cu_seqlens_q, lengths.cu_seqlens_k),
        count=count,
        totals=(a.q.shape[2], a.k.shape[2]),
        rows=rows,
        block=block,
        by_keys=int(by_keys),
        CHUNK=128,
        num_warps=4,
    )
    return rows, Sequences(table, False, False)


def stats_length(a: Attention, block: int) -> int:
    """The length of a buffer with a number for each query, in which every sequence starts at a multiple of `block`."""
    starts = a.lengths.cu_seqlens_q
    return (cdiv(a.q.shape[2], block) + (0 if starts is False else starts.numel + 1)) * block


@triton.jit
def stats_start(work, sequence, q_start, BLOCK: tl.constexpr):
    """Where a sequence starts in a buffer of `stats_length`."""
    if not work.is_packed:
        return 0
    else:
        return (q_start // BLOCK + sequence + 1) * BLOCK


@triton.jit
def place(work, batch, rank, BLOCK: tl.constexpr, BY_KEYS: tl.constexpr):
    """(sequence, q_start, k_start, first, queries, keys) for the tile `rank`, where 0 has the most work if causal.

    The sequence's queries and keys start at the tokens `q_start` and `k_start` of its batch entry, and the tile at
    `first` within the sequence. Tiles of keys cover the padding too, so there `first` may be negative.
    """
    if work.is_packed:
        at = work.sequences.table + rank * _ROW
        return tl.load(at) - 1, tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
    else:
        keys = work.sizes.keys
        k_start = keys * 0
        if work.sequences.seqused_k is not False:
            keys = tl.minimum(tl.maximum(tl.load(work.sequences.seqused_k + batch), 0), keys)
        if work.sequences.leftpad_k is not False:
            k_start = tl.minimum(tl.maximum(tl.load(work.sequences.leftpad_k + batch), 0), keys)
        if BY_KEYS:
            first = rank * BLOCK - k_start
        else:
            first = (work.order.tiles - 1 - rank) * BLOCK
        return batch, keys * 0, k_start, first, work.sizes.queries, keys - k_start
