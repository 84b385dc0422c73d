"""Puts a walk's rows in the order of the table rows that they address, stably.

Every element counts those that precede it: first within a run, by comparing all pairs, then across several runs, by
binary search. That is more work than a radix sort's, but two launches for the tokens of a training batch.
Many more rows than that go through `sorting.sort`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing.walk import Lowered, check, locate
from flag_gems.ops.sorting.sort import sort_by_merging
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declines import supported
from flag_gems.runtime.operands import Opaque, TensorSpec

_RUN = 512
_MOST_TO_COUNT = 131072  # rows, which take two merges
_PART = 16  # of a run, to a program


@triton.jit
def count_below(keys, length, needle, step):
    """How many of `length` sorted keys are below `needle`. `step` is a power of two above half of `length`."""
    found = tl.zeros(needle.shape, tl.int32)
    while step > 0:
        probe = found + step
        below = tl.load(keys + probe - 1, probe <= length, 0) < needle
        found = tl.where((probe <= length) & below, probe, found)
        step = step // 2
    return found


@triton.jit
def _keys_of(rows, row, past, skipped, CHECKS: tl.constexpr):
    key, source, inside = locate(rows, row)
    if skipped is not None:
        inside &= key != skipped
    elif CHECKS:
        check(rows, row, inside)
    return tl.where(inside, key, past), source


@triton.jit(debug=True)
def gems_order_keys(keys, rows, past, skipped, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    row = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    tl.store(keys + row, _keys_of(rows, row, past, skipped, True)[0], row < rows.total)


@triton.jit
def gems_order_sources(sources, places, rows, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    rank = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(places + rank, rank < rows.total, 0).to(INDEX)
    tl.store(sources + rank, offsets(row, rows.shape, rows.plain_strides), rank < rows.total)


@triton.jit(debug=True)
def gems_order_runs(
    keys, sources, rows, past, skipped, RUN: tl.constexpr, PART: tl.constexpr, INDEX: tl.constexpr, PACKED: tl.constexpr
):
    """PACKED holds a key and a place in the run, so that one comparison also breaks ties."""
    start = tl.program_id(0).to(INDEX) * PART
    first = start // RUN * RUN
    row, other = start + tl.arange(0, PART), first + tl.arange(0, RUN)
    key, source = _keys_of(rows, row, past, skipped, True)
    rival = _keys_of(rows, other, past, skipped, False)[0]
    own, rival = key.to(PACKED) * RUN + (row - first), rival.to(PACKED) * RUN + (other - first)
    rank = tl.sum((rival[None, :] < own[:, None]).to(tl.int32), 1)
    tl.store(keys + first + rank, key, row < rows.total)
    tl.store(sources + first + rank, source, row < rows.total)


@triton.jit(do_not_specialize=["n", "run"])
def gems_merge_runs(new_keys, new_sources, keys, sources, n, run, FAN: tl.constexpr, BLOCK: tl.constexpr):
    """Merges each FAN runs into one. BLOCK divides `run`."""
    start = tl.program_id(0) * BLOCK
    search = tl.arange(0, FAN * BLOCK)  # flat, so that neighbouring lanes search the same run and share cache lines
    needle = tl.load(keys + start + search % BLOCK, start + search % BLOCK < n, 0)
    own = start // run
    first = own // FAN * FAN
    other = first + search // BLOCK
    begin = tl.minimum(other, n // run + 1) * run
    length = tl.where(other == own, 0, tl.minimum(n - begin, run))
    before = count_below(keys + begin, length, needle + (other < own).to(needle.dtype), run)
    at = start + tl.arange(0, BLOCK)
    key, source = tl.load(keys + at, at < n, 0), tl.load(sources + at, at < n, 0)
    to = at - (own - first) * run + tl.sum(tl.reshape(before, (FAN, BLOCK)), 0)
    tl.store(new_keys + to, key, at < n)
    tl.store(new_sources + to, source, at < n)


def order(p: PlanBuilder, lowered: Lowered, past: int, skipped: int | None) -> tuple[TensorSpec, TensorSpec]:
    """The rows' offsets in the table, sorted, and with each its offset in the plain tensor. Both are in units.

    Rows that are out of range get the key `past`, and trip an assert. With `skipped` they do not, and rows with that
    key are dropped like them.
    """
    n, index = lowered.rows.total, lowered.offset_type
    supported(n < 2**30, "an ordered write of a billion rows")

    def buffers() -> tuple[TensorSpec, TensorSpec]:
        return p.empty((n,), index), p.empty((n,), index)

    current = buffers()
    skip = None if skipped is None else Opaque(skipped)
    if n > _MOST_TO_COUNT:
        (keys, sources), rows, places = current, Opaque(lowered.rows), p.empty((n,), torch.int64)
        p.launch(gems_order_keys, cdiv(n, 512), sources, rows, Opaque(past), skip, 512, index)  # as scratch
        sort_by_merging(p, keys, places, sources, 0, Opaque(0), "index_sort")
        p.launch(gems_order_sources, cdiv(n, 512), sources, places, rows, 512, index)
        return current
    packed = index if (past + 1) * _RUN < 2**31 else torch.int64
    arguments = (Opaque(lowered.rows), Opaque(past), skip, _RUN, _PART, index, packed)
    p.launch(gems_order_runs, cdiv(n, _PART), *current, *arguments, num_warps=2)  # each warp locates all of the part
    run, fan = _RUN, 32 if 16 * _RUN < n <= 32 * _RUN else 16
    spare = buffers() if n > run else current
    while run < n:
        p.launch(gems_merge_runs, cdiv(n, 32), *spare, *current, n, run, fan, 32, num_warps=fan // 4)
        current, spare, run = spare, current, run * fan
    return current
