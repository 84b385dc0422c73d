"""A sum over more than a program holds, and a pass that applies it, in one launch that reads memory once.

Each owner, such as a row, is cut into parts. Program i sums part i and posts two float32s on the board. It then
finishes part i - lag, which is still in the cache, and whose owner's sums have most likely been posted by then.
Programs wait only for earlier ones. But no device promises to start them in order, so a program that has waited long
enough has to work out the owner's sums itself.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Opaque

_EMPTY = tl.constexpr(-1)
_PATIENCE = 4096  # looks at the board, of about half a microsecond each
_SLOTS_PER_THREAD = 4


class Board(NamedTuple):
    slots: Any
    parts: Any  # of each owner
    total: Any
    lag: Any
    patience: Any


def fits(p: PlanBuilder, owners: int, parts: int, num_warps: int) -> bool:
    most = _SLOTS_PER_THREAD * num_warps * p.hardware.warp_size
    return p.hardware.has_int64 and parts <= most and owners * parts < 2**30


def prepare(
    p: PlanBuilder, owners: int, parts: int, part_bytes: int, num_warps: int, lags: bool = True
) -> tuple[int, Opaque, int]:
    """The grid, an empty `Board`, and its SLOTS: at least one for each thread, so that no two read the same.

    Unless it `lags`, a program finishes the very part that it summed, and waits for its neighbours.
    """
    total, threads = owners * parts, num_warps * p.hardware.warp_size
    slots = p.empty((cdiv(total, 8) * 8,), torch.int64)
    elementwise.fill(p, slots, _EMPTY.value)
    # Bytes for each processor. On an H100, half of this is 2% slower, and twice as much 17%.
    distance = p.config("board", {"distance": 28672}, part_bytes=part_bytes)["distance"]
    lag = min(parts + distance * p.hardware.processors // part_bytes, total) if lags else 0
    patience = 1 if p.device_type == "cpu" else _PATIENCE  # the interpreter runs one program at a time
    board = Opaque(Board(slots, parts, total, lag, patience))
    return total + lag, board, threads if parts <= threads else _SLOTS_PER_THREAD * threads


@triton.jit
def _turn(board, index):
    live = (index >= 0) & (index < board.total)
    index = tl.where(live, index, 0)
    return index // board.parts, index % board.parts, live


@triton.jit
def turns(board):
    """The part to sum and the part to finish, each as its owner, its number within that, and whether it exists."""
    return _turn(board, tl.program_id(0)), _turn(board, tl.program_id(0) - board.lag)


@triton.jit
def post(board, turn, sums):
    """Both numbers go in one word, which therefore needs no fence."""
    high, low = sums[0].to(tl.int32, bitcast=True), sums[1].to(tl.uint32, bitcast=True)
    word = (high.to(tl.int64) << 32) | low.to(tl.int64)
    word = tl.where(word == _EMPTY, word - 1, word)  # two NaNs either way
    tl.atomic_xchg(board.slots + turn[0] * board.parts + turn[1], word, turn[2], sem="relaxed")


@triton.jit
def look(board, turn, SLOTS: tl.constexpr):
    """Call it early, so that the answer is there when `wait` needs it."""
    slot = tl.arange(0, SLOTS)
    return tl.load(board.slots + turn[0] * board.parts + slot, (slot < board.parts) & turn[2], other=0, volatile=True)


@triton.jit
def wait(board, turn, words):
    """The two numbers of each part of the owner, with zeros after the last, and whether any are still missing."""
    is_missing, looks = tl.max((words == _EMPTY).to(tl.int32)) > 0, 0
    while is_missing & (looks < board.patience):
        words = look(board, turn, words.shape[0])
        is_missing = tl.max((words == _EMPTY).to(tl.int32)) > 0
        looks += 1
    firsts, seconds = (words >> 32).to(tl.int32), words.to(tl.int32)
    return (firsts.to(tl.float32, bitcast=True), seconds.to(tl.float32, bitcast=True)), is_missing


@triton.jit
def replace(posted, part, sums):
    is_part = tl.arange(0, posted[0].shape[0]) == part
    return tl.where(is_part, sums[0], posted[0]), tl.where(is_part, sums[1], posted[1])
