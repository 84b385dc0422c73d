"""Chooses the tile, and how the last wave's tiles are shared, from a model of the time that each would take."""

from __future__ import annotations

import functools
from typing import NamedTuple

from flag_gems.engines.layout import cdiv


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


# Microseconds on an H100, for a tile of 128 x 256 where they depend on its area.
_AREA = 128 * 256
_MULTIPLY = 0.585  # a step
_FULL_POWER = 1.16  # times as long when nearly all processors multiply
_LINE_IN_STEP, _LINE = 1.05e-3, 1.75e-3  # to load 128 bytes, in one wave and once the programs have drifted apart
_STORE = 1.3
_HAND_OVER, _COLLECT, _FLAG = 2.0, 1.5, 1.0
_MOST_HELPERS = 7

_SHAPES = (Shape(128, 256), Shape(192, 128, True), Shape(192, 128), Shape(128, 128, True), Shape(128, 64))
_PROMOTED_SHAPES = (Shape(256, 128), Shape(128, 128), Shape(128, 64))  # with registers for a step's sums too


def estimate(problem: Problem, shape: Shape, may_share: bool) -> tuple[float, Sharing]:
    """Tiles run in waves, and a wave takes as long however few of the processors have a tile in it."""
    _, _, _, steps, processors = problem
    tiles, area, lines = problem.tiles(shape), shape.height * shape.width / _AREA, shape.height + shape.width
    whole, last = divmod(tiles, processors)
    busy = max(area * _MULTIPLY * _FULL_POWER, lines * (_LINE if tiles > processors else _LINE_IN_STEP))
    step = busy if whole or 6 * last > 5 * processors else max(area * _MULTIPLY, lines * _LINE_IN_STEP)
    store = area * _STORE
    each, end = (steps * step, 1.5 * store) if shape.turns else (steps * step + store, 0)
    best = (whole + bool(last)) * each + end, Sharing()
    if may_share and last and not (shape.turns and shape.height > 128):  # that leaves no registers to collect with
        for helpers in range(1, min(max(processors // last - 1, 1), _MOST_HELPERS) + 1):
            rounds = cdiv(last * helpers, processors - last)
            run = int((steps - rounds * area * _HAND_OVER / busy) / (rounds + helpers))
            time = whole * each + end + each - helpers * (run * busy - area * _COLLECT - _FLAG) + steps * (busy - step)
            if run < 1 or time >= best[0]:
                break
            best = time, Sharing(helpers, run)
    return best


@functools.lru_cache(4096)
def choose(problem: Problem, promoted: bool, may_share: bool) -> tuple[Shape, Sharing]:
    estimates = {shape: estimate(problem, shape, may_share) for shape in (_PROMOTED_SHAPES if promoted else _SHAPES)}
    shape = min(estimates, key=estimates.__getitem__)
    return shape, estimates[shape][1]
