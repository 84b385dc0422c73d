"""Radix select on long lines: each launch finds four more bits of the key that has a given rank.

A line is split among programs, which count the next digit among their keys that have the bits found so far. Each
program of the next launch adds up those histograms.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Pointer
from flag_gems.engines.layout import cdiv
from flag_gems.engines.lines import Lines, start_of
from flag_gems.ops.sorting import keys
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Multiple, Opaque

# Ranks that depend on the data. NaN is the greatest value.
MEDIAN = tl.constexpr(-1)
NAN_MEDIAN = tl.constexpr(-2)

MOST_PARTS = tl.constexpr(512)


class Tally(NamedTuple):
    """What the passes leave behind. Their grid is (lines, parts)."""

    counts: Pointer  # [passes, lines, parts, 16]
    nans: Pointer  # [lines, parts]
    states: Pointer  # [passes, lines, 2]: the prefix that a pass began with, and the rank among the keys that have it
    length: Integer
    span: Multiple  # of a part
    parts: Integer
    rank: Integer
    flip: Integer


@triton.jit
def unsigned_key(element, flip):
    return keys.unsigned(keys.key_of(element) ^ flip, max(element.dtype.primitive_bitwidth, 16))


@triton.jit
def rank_given(nans, rank, length):
    rank = tl.where(rank == MEDIAN, tl.where(nans > 0, length - 1, (length - 1) // 2), rank)
    return tl.where(rank == NAN_MEDIAN, tl.maximum(length - nans - 1, 0) // 2, rank)


@triton.jit
def histogram_at(tally, done, part):
    return tally.counts + ((done * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * tally.parts + part) * 16


@triton.jit
def state_after(tally, done, BITS: tl.constexpr):
    """The prefix that the passes up to number `done` found, and the answer's rank among the keys that have it."""
    line, digit = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    state = tally.states + 2 * (done * tl.num_programs(0) + line)
    prefix, rank = tl.load(state).to(tl.uint64 if BITS == 64 else tl.uint32), tl.load(state + 1)
    counts = tl.zeros((128, 16), tally.counts.dtype.element_ty)
    for first in range(0, tally.parts, 128):
        part = first + tl.arange(0, 128)[:, None]
        counts += tl.load(histogram_at(tally, done, part) + digit[None, :], part < tally.parts, 0)
    if rank < 0:
        every = tl.arange(0, MOST_PARTS)
        nans = tl.sum(tl.load(tally.nans + line * tally.parts + every, every < tally.parts, 0))
        rank = rank_given(nans, rank, tally.length)
    total = tl.sum(counts, 0)
    is_below = tl.cumsum(total, 0) <= rank
    return prefix * 16 + tl.sum(is_below.to(tl.int32)).to(prefix.dtype), rank - tl.sum(tl.where(is_below, total, 0))


@triton.jit
def _sum_nibbles(packed):
    """The totals of sixteen 4-bit counters. Every fourth has room to be summed in place, over up to 4096 words."""
    four = tl.arange(0, 4)[:, None].to(tl.uint64)
    sums = tl.sum((packed[None, :] >> (4 * four)) & 0x000F000F000F000F, 1)
    return ((sums[None, :] >> (16 * four)).to(tl.int32) & 0xFFFF).reshape(16)


@triton.jit
def gems_radix_select_pass(
    tally, x, done, FIRST: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):  # fmt: skip
    """A word holds sixteen 4-bit counters, which take fewer instructions than `tl.histogram`."""
    line, part = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX)
    source, end = start_of(x, line), tl.minimum((part + 1) * tally.span, tally.length)
    if FIRST:
        prefix, rank = tl.zeros((), tl.uint64 if BITS == 64 else tl.uint32), tally.rank
    else:
        prefix, rank = state_after(tally, done - 1, BITS)
    state = tally.states + 2 * (done * tl.num_programs(0) + line)
    tl.store(state, prefix.to(tl.int64), part == 0)
    tl.store(state + 1, rank.to(tl.int64), part == 0)
    counts, nans = tl.zeros((16,), INDEX), tl.zeros((BLOCK,), INDEX)
    for first in range(part * tally.span, end, 15 * BLOCK):
        packed = tl.zeros((BLOCK,), tl.uint64)
        ahead = tl.load(source + (first + tl.arange(0, BLOCK)) * x.step, first + tl.arange(0, BLOCK) < end)
        last = tl.minimum(first + 15 * BLOCK, end)
        for start in range(first, last, BLOCK):
            position = start + tl.arange(0, BLOCK)
            element, ahead = ahead, tl.load(source + (position + BLOCK) * x.step, position + BLOCK < last)
            digit = (unsigned_key(element, tally.flip) >> (BITS - 4 - 4 * done).to(prefix.dtype)) - prefix * 16
            packed += ((position < end) & (digit < 16)).to(tl.uint64) << (digit % 16 * 4).to(tl.uint64)
            if FIRST:
                nans += ((element != element) & (position < end)).to(INDEX)
        counts += _sum_nibbles(packed)
    tl.store(histogram_at(tally, done, part) + tl.arange(0, 16), counts)
    if FIRST:
        tl.store(tally.nans + line * tally.parts + part, tl.sum(nans))


def count_digits(
    p: PlanBuilder, x: Lines, count: int, length: int, rank: int, flip: Opaque, index: torch.dtype
) -> tuple[Tally, tuple[int, int], dict[str, Any]]:
    """Launches the passes. Returns their tally, grid and options."""
    bits = max(8 * x.data.itemsize, 16)
    # Every program reads the histograms of all parts of its line, so the longest lines get few, large programs.
    default = dict(BLOCK=4096, num_warps=16, per_sm=2) if length > 2**22 else dict(BLOCK=1024, num_warps=4, per_sm=8)
    config = dict(p.config("select_long", default, length=length, lines=count, dtype=x.data.dtype))
    wanted = min(cdiv(config.pop("per_sm") * p.hardware.sm_count, count), MOST_PARTS.value)
    span = cdiv(length, wanted * config["BLOCK"]) * config["BLOCK"]
    parts, passes = cdiv(length, span), bits // 4
    tables = p.empty((passes, count, parts, 16), index), p.empty((count, parts), index)
    states = p.empty((passes, count, 2), torch.int64)
    tally = Tally(*tables, states, length, Multiple(span, 16), Opaque(parts), Opaque(rank), flip)
    options = dict(config, BITS=bits, INDEX=index)
    for done in range(passes):
        p.launch(gems_radix_select_pass, (count, parts), tally=tally, x=x, done=Opaque(done), FIRST=not done, **options)
    return tally, (count, parts), options
