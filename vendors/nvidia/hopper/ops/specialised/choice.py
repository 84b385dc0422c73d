"""Chooses the tile, and how the last wave's tiles are shared, from a model of the time that each would take."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from flag_gems.engines.layout import cdiv
from flag_gems.runtime.declines import supported


class Shape(NamedTuple):
    height: int
    width: int
    turns: bool = False  # two warpgroups take whole tiles in turn, which hides their stores, and do not split the rows


class Sharing(NamedTuple):
    """Each tile of the last wave has `helpers` runs of `steps` steps taken off it, by programs that have none."""

    helpers: int = 0
    steps: int = 0


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    steps: int
    processors: int

    def tiles(self, shape: Shape) -> int:
        return self.batch * cdiv(self.m, shape.height) * cdiv(self.n, shape.width)


# Microseconds, fitted to 130 products on an H100. Those that depend on a tile's area are for 128 x 256.
_AREA = 128 * 256
_MULTIPLY = 0.574  # a step
_THROTTLING = 0.166  # the share by which that grows when all processors multiply
_LINE_IN_STEP = 0.97e-3  # to load 128 bytes in a single wave
_LINE = 1.74e-3  # and once the programs have drifted apart
_STORE, _LAST_STORE = 1.41, 1.3  # of each tile, or with turns of the last alone
_HAND_OVER, _COLLECT, _FLAG = 4.1, 0.5, 1.3
_LEAST_GAIN, _LEAST_SHARE = 1.5, 0.015  # of sharing, whose cost varies by about that plus that share of the whole
_MOST_HELPERS = 7

_SHAPES = (Shape(128, 256), Shape(192, 128, True), Shape(192, 128), Shape(128, 128, True), Shape(128, 64))
_PROMOTED_SHAPES = (Shape(256, 128), Shape(128, 128), Shape(128, 64))  # with registers for a step's sums too
_OTHER_SHAPES = (Shape(64, 256, True), Shape(64, 128, True), Shape(64, 64, True))


def shape_in(config: dict[str, Any], promoted: bool) -> Shape:
    """Tuning data may name any tile, and the kernel would hang on some."""
    shape = Shape(config["BLOCK_M"], config["BLOCK_N"], bool(config["TURNS"]))
    known = shape in _PROMOTED_SHAPES or (not promoted and shape in _SHAPES + _OTHER_SHAPES)
    supported(known, "a tile that the kernel lacks")
    return shape


def estimate(problem: Problem, shape: Shape, may_share: bool) -> tuple[float, Sharing]:
    """Tiles run in waves, and a wave takes about as long however few of the processors have a tile in it."""
    steps, processors, (height, width, turns) = problem.steps, problem.processors, shape
    area, lines = height * width / _AREA, height + width
    waves, last = divmod(problem.tiles(shape), processors)

    def step(busy: float) -> float:
        line = max(_LINE * busy, _LINE_IN_STEP) if waves and (waves > 1 or last) else _LINE_IN_STEP
        return max(area * _MULTIPLY * (1 + _THROTTLING * busy**4), lines * line)

    time = waves * steps * step(1) + area * (_LAST_STORE if turns else _STORE * (waves + bool(last)))
    tail, sharing = steps * step(last / processors) if last else 0, Sharing()
    margin = _LEAST_GAIN + _LEAST_SHARE * time
    has_registers = not (turns and height > 128)  # to collect sums with
    has_bandwidth = width > 64 or 2 * last <= processors  # half of the processors use most of it with narrow tiles
    if may_share and last and has_registers and has_bandwidth:
        for helpers in range(1, min(max(processors // last - 1, 1), _MOST_HELPERS) + 1):
            each, rounds = step(min(last * (helpers + 1) / processors, 1)), cdiv(last * helpers, processors - last)
            run = int((steps - rounds * area * _HAND_OVER / each) / (rounds + helpers))
            shared_tail = (steps - helpers * run) * each + helpers * (area * _COLLECT + _FLAG) + margin
            if run < 1 or shared_tail >= tail:
                break
            tail, sharing = shared_tail, Sharing(helpers, run)
    return time + tail, sharing


@functools.lru_cache(4096)
def choose(problem: Problem, promoted: bool) -> tuple[Shape, Sharing]:
    shapes = _PROMOTED_SHAPES if promoted else _SHAPES
    estimates = {shape: estimate(problem, shape, True) for shape in shapes if shape.width < problem.n + 64}
    shape = min(estimates, key=estimates.__getitem__)
    return shape, estimates[shape][1]
