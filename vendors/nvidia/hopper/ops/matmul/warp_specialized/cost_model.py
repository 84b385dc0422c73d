"""Chooses the tile, and the last wave's stream-K split, by a model of the time that each choice would take."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from flag_gems.engines.layout import cdiv
from flag_gems.runtime.declines import supported


class TileShape(NamedTuple):
    block_m: int
    block_n: int
    pingpong: bool = False  # two consumers take whole tiles in turn, which hides their stores


class StreamK(NamedTuple):
    """For each tile of the last wave, `peers` otherwise idle programs take over `steps` steps of K each."""

    peers: int = 0
    steps: int = 0


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    steps: int
    sm_count: int

    def tiles(self, shape: TileShape) -> int:
        return self.batch * cdiv(self.m, shape.block_m) * cdiv(self.n, shape.block_n)


# Microseconds, fitted to 130 GEMMs on an H100. Those that depend on a tile's area are for 128 x 256.
_AREA = 128 * 256
_WGMMA = 0.574  # for one step of K
_THROTTLING = 0.166  # the fraction by which that grows when all SMs are busy
_ROW_LOAD_IN_STEP = 0.97e-3  # to load 128 bytes in a single wave
_ROW_LOAD = 1.74e-3  # and once the programs have drifted apart
_STORE, _LAST_STORE = 1.41, 1.3  # of each tile, or with ping-pong of the last alone
_STORE_PARTIALS, _FIX_UP, _FLAG = 4.1, 0.5, 1.3
_MIN_GAIN, _MIN_FRACTION = 1.5, 0.015  # stream-K's cost varies by this much, plus this fraction of the total
_MAX_PEERS = 7

_SHAPES = (
    TileShape(128, 256),
    TileShape(192, 128, True),
    TileShape(192, 128),
    TileShape(128, 128, True),
    TileShape(128, 64),
)
# These leave registers for a second accumulator.
_PROMOTED_SHAPES = (TileShape(256, 128), TileShape(128, 128), TileShape(128, 64))
# Only tuning data can choose these.
_OTHER_SHAPES = (TileShape(64, 256, True), TileShape(64, 128, True), TileShape(64, 64, True))


def shape_in(config: dict[str, Any], promoted: bool) -> TileShape:
    """The config's tile, where `TURNS` means ping-pong. Tuning data may name any, and the kernel would hang on some."""
    shape = TileShape(config["BLOCK_M"], config["BLOCK_N"], bool(config["TURNS"]))
    known = shape in _PROMOTED_SHAPES or (not promoted and shape in _SHAPES + _OTHER_SHAPES)
    supported(known, "the warp-specialized kernel has no such tile")
    return shape


def estimate(problem: Problem, shape: TileShape, allow_stream_k: bool) -> tuple[float, StreamK]:
    """Tiles run in waves, and a wave takes about as long however few SMs it fills."""
    steps, sm_count, (block_m, block_n, pingpong) = problem.steps, problem.sm_count, shape
    area, rows_loaded = block_m * block_n / _AREA, block_m + block_n
    waves, last = divmod(problem.tiles(shape), sm_count)

    def step(busy: float) -> float:
        row_load = max(_ROW_LOAD * busy, _ROW_LOAD_IN_STEP) if waves and (waves > 1 or last) else _ROW_LOAD_IN_STEP
        return max(area * _WGMMA * (1 + _THROTTLING * busy**4), rows_loaded * row_load)

    time = waves * steps * step(1) + area * (_LAST_STORE if pingpong else _STORE * (waves + bool(last)))
    tail, split = steps * step(last / sm_count) if last else 0, StreamK()
    margin = _MIN_GAIN + _MIN_FRACTION * time
    has_registers = not (pingpong and block_m > 128)  # for the fix-up
    has_bandwidth = block_n > 64 or 2 * last <= sm_count  # with narrow tiles, half of the SMs use most of it
    if allow_stream_k and last and has_registers and has_bandwidth:
        for peers in range(1, min(max(sm_count // last - 1, 1), _MAX_PEERS) + 1):
            each, rounds = step(min(last * (peers + 1) / sm_count, 1)), cdiv(last * peers, sm_count - last)
            run = int((steps - rounds * area * _STORE_PARTIALS / each) / (rounds + peers))
            split_tail = (steps - peers * run) * each + peers * (area * _FIX_UP + _FLAG) + margin
            if run < 1 or split_tail >= tail:
                break
            tail, split = split_tail, StreamK(peers, run)
    return time + tail, split


@functools.lru_cache(4096)
def choose(problem: Problem, promoted: bool) -> tuple[TileShape, StreamK]:
    shapes = _PROMOTED_SHAPES if promoted else _SHAPES
    estimates = {shape: estimate(problem, shape, True) for shape in shapes if shape.block_n < problem.n + 64}
    shape = min(estimates, key=estimates.__getitem__)
    return shape, estimates[shape][1]
