"""Shares the keys of sequences of any lengths equally among a fixed number of workers, as Stream-K does for a matmul.

A stream is a set of query rows that read the same keys. The streams' tiles of keys are laid end to end, with a gap
between two that stands for the cost of starting one, and each worker takes an equal share of that line. A worker's part
of a stream is a piece. Only its first and its last piece can be less than a whole stream, so it has two slots for
partial results. The lengths stay on the device, so one captured launch serves every step.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.planning.operands import Opaque
from flag_gems.runtime.planning.variants import Constant

_GAP = tl.constexpr(2)  # tiles
_LEAST_SHARE = tl.constexpr(2)  # tiles. A smaller piece would write more than it reads.


class Work(NamedTuple):
    lengths: Opaque | bool  # [batch, queries], or False if all are `longest`
    table: Opaque | bool  # what `gems_mla_schedule` wrote, or False if the lengths are all equal
    length_batch_stride: Opaque
    length_query_stride: Opaque
    longest: Opaque
    streams: Opaque
    per_batch: Opaque  # streams
    workers: Opaque
    BLOCK_N: Constant  # the keys in a tile


@triton.jit
def length_of(work, stream):
    if work.lengths is False:
        return work.longest
    else:
        batch, query = stream // work.per_batch, stream % work.per_batch
        length = tl.load(work.lengths + batch * work.length_batch_stride + query * work.length_query_stride)
        return tl.minimum(tl.maximum(length, 0), work.longest).to(tl.int32)


@triton.jit
def _cost(work, stream):
    """An empty stream has a tile too, so that some worker writes its result."""
    return _GAP + tl.maximum((length_of(work, stream) + work.BLOCK_N - 1) // work.BLOCK_N, 1)


@triton.jit
def _start(work, stream):
    if work.table is False:
        return stream * _cost(work, 0) - _GAP
    else:
        return tl.load(work.table + 2 * work.workers + stream)


@triton.jit
def _share_of(work, total):
    """A few tiles more are worth it if streams of one length then stay whole."""
    each = tl.maximum((total + work.workers - 1) // work.workers, _LEAST_SHARE)
    whole = (total + _GAP + work.streams - 1) // work.streams * ((work.streams + work.workers - 1) // work.workers)
    return tl.where((whole >= each) & (whole <= each + tl.minimum(each // 8, 4)), whole, each)


@triton.jit
def share(work):
    """The tiles and gaps for each worker."""
    return _share_of(work, _start(work, work.streams))


@triton.jit
def streams_of(work, each, worker):
    """The first stream of which the worker has a piece, and the one after the last."""
    if work.table is False:
        cost = _cost(work, 0)
        return (worker * each + _GAP) // cost, tl.minimum(((worker + 1) * each + cost - 1) // cost, work.streams)
    else:
        return tl.load(work.table + worker), tl.load(work.table + work.workers + worker)


@triton.jit
def span(work, stream):
    """Where a stream's tiles begin and end on the line."""
    return _start(work, stream) + _GAP, _start(work, stream + 1)


@triton.jit
def piece(work, each, worker, stream):
    """The piece's first tile, the one after its last, and its slot: -1 if it is the whole stream."""
    begin, end = span(work, stream)
    first, last = tl.maximum(worker * each, begin), tl.minimum((worker + 1) * each, end)
    slot = tl.where(last - first == end - begin, -1, 2 * worker + (first == begin).to(tl.int32))
    return first - begin, last - begin, slot


@triton.jit
def gems_mla_schedule(work, BLOCK: tl.constexpr, BEGIN: tl.constexpr):
    """Writes each worker's first stream, each worker's end, and then where each stream starts. A program a worker."""
    BEGIN()
    worker, lane = tl.program_id(0), tl.arange(0, BLOCK)
    total = -_GAP
    for base in range(0, work.streams, BLOCK):
        total += tl.sum(tl.where(base + lane < work.streams, _cost(work, tl.minimum(base + lane, work.streams - 1)), 0))
    each = _share_of(work, total)
    passed, first, end = -_GAP, 0, 0
    for base in range(0, work.streams, BLOCK):
        stream = base + lane
        exists = stream < work.streams
        cost = tl.where(exists, _cost(work, tl.minimum(stream, work.streams - 1)), 0)
        start = passed + tl.cumsum(cost, 0) - cost
        tl.store(work.table + 2 * work.workers + stream, start, exists & (worker == 0))
        first += tl.sum((exists & (start + cost <= worker * each)).to(tl.int32))
        end += tl.sum((exists & (start + _GAP < (worker + 1) * each)).to(tl.int32))
        passed += tl.sum(cost)
    tl.store(work.table + worker, first)
    tl.store(work.table + work.workers + worker, end)
    tl.store(work.table + 2 * work.workers + work.streams, total, worker == 0)
