"""A reduction across programs and the pass that applies it, in one launch that reads global memory once.

Programs exchange partial results through status words in global memory, as in decoupled look-back (Merrill and
Garland, "Single-pass Parallel Prefix Scan with Decoupled Look-back", 2016). Each segment, such as a softmax row, is
cut into parts. Program i reduces part i and publishes two float32s. It then writes the output of part i - lag, whose
input is still in L2, and whose segment has most likely been published in full by then.

Programs wait only for earlier ones, but no device promises to start them in order. So a program that has polled
`max_polls` times reduces the whole segment itself, and there is no deadlock.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_UNPUBLISHED = tl.constexpr(-1)
_MAX_POLLS = 4096  # of about half a microsecond each
_WORDS_PER_THREAD = 4


class Exchange(NamedTuple):
    status: TensorSpec  # [segments, parts] int64 words
    parts: int  # of each segment
    total: int  # parts of all segments
    lag: int
    max_polls: int


def fits(p: PlanBuilder, segments: int, parts: int, num_warps: int) -> bool:
    most = _WORDS_PER_THREAD * num_warps * p.hardware.warp_size
    return p.hardware.has_int64 and parts <= most and segments * parts < 2**30


def prepare(
    p: PlanBuilder, segments: int, parts: int, part_bytes: int, num_warps: int, lags: bool = True
) -> tuple[int, Opaque, int]:
    """The grid, a cleared `Exchange`, and WORDS: the width of a poll, at least one status word for each thread.

    Without `lags`, a program writes the part that it reduced, and waits for its neighbours.
    """
    total, threads = segments * parts, num_warps * p.hardware.warp_size
    status = p.empty((cdiv(total, 8) * 8,), torch.int64)
    elementwise.fill(p, status, _UNPUBLISHED.value)
    # The lag in bytes per SM. On an H100, half of this is 2% slower, and twice as much 17%.
    # Stored tuning data knows this config as "board".
    distance = p.config("board", {"distance": 28672}, part_bytes=part_bytes)["distance"]
    lag = min(parts + distance * p.hardware.sm_count // part_bytes, total) if lags else 0
    max_polls = _MAX_POLLS if p.capabilities.concurrent_programs else 1
    exchange = Opaque(Exchange(status, parts, total, lag, max_polls))
    return total + lag, exchange, threads if parts <= threads else _WORDS_PER_THREAD * threads


@triton.jit
def _part_at(exchange, index):
    exists = (index >= 0) & (index < exchange.total)
    index = tl.where(exists, index, 0)
    return index // exchange.parts, index % exchange.parts, exists


@triton.jit
def part_to_reduce(exchange):
    """Its segment, its number in the segment, and whether it exists."""
    return _part_at(exchange, tl.program_id(0))


@triton.jit
def part_to_write(exchange):
    """As `part_to_reduce`, for the part whose output this program writes."""
    return _part_at(exchange, tl.program_id(0) - exchange.lag)


@triton.jit
def publish(exchange, segment, part, exists, first, second):
    """Both numbers go in one word, which therefore needs no fence."""
    high, low = first.to(tl.int32, bitcast=True), second.to(tl.uint32, bitcast=True)
    word = (high.to(tl.int64) << 32) | low.to(tl.int64)
    word = tl.where(word == _UNPUBLISHED, word - 1, word)  # two NaNs either way
    tl.atomic_xchg(exchange.status + segment * exchange.parts + part, word, exists, sem="relaxed")


@triton.jit
def poll(exchange, segment, exists, WORDS: tl.constexpr):
    """Loads the segment's status words. Call it early, so that they have arrived when `wait` needs them."""
    part = tl.arange(0, WORDS)
    pointers = exchange.status + segment * exchange.parts + part
    return tl.load(pointers, (part < exchange.parts) & exists, other=0, volatile=True)


@triton.jit
def wait(exchange, segment, exists, words):
    """Each part's first and second number, as two vectors padded with zeros, and whether the wait timed out."""
    is_missing, polls = tl.max((words == _UNPUBLISHED).to(tl.int32)) > 0, 0
    while is_missing & (polls < exchange.max_polls):
        words = poll(exchange, segment, exists, words.shape[0])
        is_missing = tl.max((words == _UNPUBLISHED).to(tl.int32)) > 0
        polls += 1
    firsts, seconds = (words >> 32).to(tl.int32), words.to(tl.int32)
    return firsts.to(tl.float32, bitcast=True), seconds.to(tl.float32, bitcast=True), is_missing


@triton.jit
def replace(firsts, seconds, part, first, second):
    """After a timeout: puts the numbers that this program computed for `part` into the vectors from `wait`."""
    is_part = tl.arange(0, firsts.shape[0]) == part
    return tl.where(is_part, first, firsts), tl.where(is_part, second, seconds)
