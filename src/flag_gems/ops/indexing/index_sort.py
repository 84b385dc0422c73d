"""A stable sort of a scatter's rows by the table row that they write to, for `segment_reduce`.

    rank[i] = count(key[j] < key[i]) + count(key[j] == key[i] and j < i)

This is a rank sort within runs of 512, by comparing all pairs, and then a multiway merge by binary search. A program
ranks 16 or 32 rows. It does more work than a radix sort, but takes two launches for the tokens of a training batch.
Larger inputs use the merge sort in `sorting.sort`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.indexing import dot, unravel_by
from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing.addressing import Lowered, check, locate
from flag_gems.ops.sorting.sort import sort_long_lines
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_RUN = 512
_MOST_TO_COUNT = 131072  # rows, which take two merges
_PER_PROGRAM = 16  # rows that a program ranks


@triton.jit
def lower_bound(keys, length, needle, step):
    """Binary search: how many of `length` sorted keys are below `needle`. `step` is a power of two > length / 2."""
    found = tl.zeros(needle.shape, tl.int32)
    while step > 0:
        probe = found + step
        below = tl.load(keys + probe - 1, probe <= length, 0) < needle
        found = tl.where((probe <= length) & below, probe, found)
        step = step // 2
    return found


@triton.jit
def _keys_of(rows, row, sentinel, skipped, CHECKS: tl.constexpr):
    key, source, inside = locate(rows, row)
    if skipped is not None:
        inside &= key != skipped
    elif CHECKS:
        check(rows, row, inside)
    return tl.where(inside, key, sentinel), source


@triton.jit(debug=True)
def gems_index_sort_keys(keys, rows, sentinel, skipped, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    row = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    tl.store(keys + row, _keys_of(rows, row, sentinel, skipped, True)[0], row < rows.total)


@triton.jit
def gems_index_sort_sources(sources, places, rows, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    rank = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(places + rank, rank < rows.total, 0).to(INDEX)
    tl.store(sources + rank, dot(unravel_by(row, rows.divisors), rows.plain_strides), rank < rows.total)


@triton.jit(debug=True)
def gems_index_sort_runs(
    keys,
    sources,
    rows,
    sentinel,
    skipped,
    RUN: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
    INDEX: tl.constexpr,
    PACKED: tl.constexpr,
):
    """PACKED holds a key and a place in the run, so that one comparison also breaks ties."""
    start = tl.program_id(0).to(INDEX) * PER_PROGRAM
    first = start // RUN * RUN
    row, other = start + tl.arange(0, PER_PROGRAM), first + tl.arange(0, RUN)
    key, source = _keys_of(rows, row, sentinel, skipped, True)
    rival = _keys_of(rows, other, sentinel, skipped, False)[0]
    own, rival = key.to(PACKED) * RUN + (row - first), rival.to(PACKED) * RUN + (other - first)
    rank = tl.sum((rival[None, :] < own[:, None]).to(tl.int32), 1)
    tl.store(keys + first + rank, key, row < rows.total)
    tl.store(sources + first + rank, source, row < rows.total)


@triton.jit(do_not_specialize=["n", "run"])
def gems_index_sort_merge(new_keys, new_sources, keys, sources, n, run, WAYS: tl.constexpr, BLOCK: tl.constexpr):
    """Merges each WAYS runs into one. BLOCK divides `run`."""
    start = tl.program_id(0) * BLOCK
    search = tl.arange(0, WAYS * BLOCK)  # flat, so that neighbouring lanes search the same run and share cache lines
    needle = tl.load(keys + start + search % BLOCK, start + search % BLOCK < n, 0)
    own = start // run
    first = own // WAYS * WAYS
    other = first + search // BLOCK
    begin = tl.minimum(other, n // run + 1) * run
    length = tl.where(other == own, 0, tl.minimum(n - begin, run))
    before = lower_bound(keys + begin, length, needle + (other < own).to(needle.dtype), run)
    at = start + tl.arange(0, BLOCK)
    key, source = tl.load(keys + at, at < n, 0), tl.load(sources + at, at < n, 0)
    to = at - (own - first) * run + tl.sum(tl.reshape(before, (WAYS, BLOCK)), 0)
    tl.store(new_keys + to, key, at < n)
    tl.store(new_sources + to, source, at < n)


def sort_rows(p: PlanBuilder, lowered: Lowered, sentinel: int, skipped: int | None) -> tuple[TensorSpec, TensorSpec]:
    """The rows' offsets in the table, sorted, and with each its offset in the plain tensor. Both count `Columns` units.

    Rows that are out of range get the key `sentinel`, and trip an assert. With `skipped` they do not, and rows with
    that key are dropped too.
    """
    n, index = lowered.rows.total, lowered.offset_type
    supported(n < 2**30, "a deterministic scatter of 2**30 rows or more")

    def buffers() -> tuple[TensorSpec, TensorSpec]:
        return p.empty((n,), index), p.empty((n,), index)

    current = buffers()
    skip = None if skipped is None else Opaque(skipped)
    if n > _MOST_TO_COUNT:
        (keys, sources), rows, places = current, Opaque(lowered.rows), p.empty((n,), torch.int64)
        # `sources` holds the unsorted keys at first.
        p.launch(
            gems_index_sort_keys,
            cdiv(n, 512),
            keys=sources,
            rows=rows,
            sentinel=Opaque(sentinel),
            skipped=skip,
            BLOCK=512,
            INDEX=index,
        )
        sort_long_lines(p, keys, places, sources, 0, Opaque(0), "index_sort")
        p.launch(
            gems_index_sort_sources, cdiv(n, 512), sources=sources, places=places, rows=rows, BLOCK=512, INDEX=index
        )
        return current
    packed = index if (sentinel + 1) * _RUN < 2**31 else torch.int64
    keys, sources = current
    # Few warps, because each one computes the keys of all the program's rows.
    p.launch(
        gems_index_sort_runs,
        cdiv(n, _PER_PROGRAM),
        keys=keys,
        sources=sources,
        rows=Opaque(lowered.rows),
        sentinel=Opaque(sentinel),
        skipped=skip,
        RUN=_RUN,
        PER_PROGRAM=_PER_PROGRAM,
        INDEX=index,
        PACKED=packed,
        num_warps=2,
    )
    run, ways = _RUN, 32 if 16 * _RUN < n <= 32 * _RUN else 16
    spare = buffers() if n > run else current
    while run < n:
        (new_keys, new_sources), (keys, sources) = spare, current
        p.launch(
            gems_index_sort_merge,
            cdiv(n, 32),
            new_keys=new_keys,
            new_sources=new_sources,
            keys=keys,
            sources=sources,
            n=n,
            run=run,
            WAYS=ways,
            BLOCK=32,
            num_warps=ways // 4,
        )
        current, spare, run = spare, current, run * ways
    return current
