"""Chooses the persistent product's tile and its split along K from a model of the time that each would take."""

from __future__ import annotations

import functools
from typing import NamedTuple

from flag_gems.engines.layout import cdiv

# Rates are per microsecond, and those of one processor of an H100 unless they say otherwise.
_MULTIPLY_ADD_BYTES = 5.9e6  # multiply-adds times the bytes of an operand's element
_LOAD_BYTES = 80e3
_STORE_ELEMENTS = 30e3
_MEMORY_BYTES = 2.8e6  # of the whole chip
_PARTIAL_SUM_BYTES = 2.0e6  # of the whole chip, written and read back
_COMBINE_MICROSECONDS = 2.0

_TILES = ((128, 256), (128, 128), (128, 64), (64, 64))
_LEAST_SPLIT_BYTES = 512  # of a line of an operand


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    processors: int

    def tiles(self, height: int, width: int) -> int:
        return self.batch * cdiv(self.m, height) * cdiv(self.n, width)

    def microseconds(self, height: int, width: int, splits: int) -> float:
        """Tiles run in waves, and a wave takes as long however few of the processors have a tile in it."""
        batch, m, n, k, itemsize, processors = self
        lines = max(height + width, 128 if height >= 64 else 80)  # a step's barriers take as long as loading these
        per_byte = max(max(height, 64) * width / _MULTIPLY_ADD_BYTES, lines / _LOAD_BYTES)
        tile = k * itemsize / splits * per_byte + height * width / _STORE_ELEMENTS
        waves = cdiv(self.tiles(height, width) * splits, processors)
        time = max(waves * tile, batch * (m + n) * k * itemsize / _MEMORY_BYTES + 0.05 * waves * tile)
        return time if splits == 1 else time + _COMBINE_MICROSECONDS + 4 * splits * m * n / _PARTIAL_SUM_BYTES

    def best_split(self, height: int, width: int) -> tuple[float, int]:
        """The time, and the number of parts. Partial sums are only worth their traffic within one or two waves."""
        best = self.microseconds(height, width, 1), 1
        for waves in (1, 2) if self.batch == 1 else ():
            fitting = waves * self.processors // self.tiles(height, width)
            splits = min(fitting, self.k * self.itemsize // _LEAST_SPLIT_BYTES)
            if splits > 1:
                best = min(best, (self.microseconds(height, width, splits), splits))
        return best

    def best_tile(self, widest: int) -> tuple[int, int]:
        if self.m <= 64:
            tiles, tie = [(16 if self.m <= 16 else 64, width) for width in (128, 64, 32)], 1.002
        else:
            tiles, tie = [tile for tile in _TILES if tile[1] <= min(widest, self.n + 63)], 1.03
        # Larger tiles come first, and move less data, which the model does not charge for: they win a near tie.
        times = [self.best_split(*tile)[0] for tile in tiles]
        return next(tile for tile, time in zip(tiles, times) if time <= tie * min(times))

    def occupancy(self, height: int, width: int, splits: int) -> float:
        """The share of the waves' area that is part of the result."""
        waves = cdiv(self.tiles(height, width) * splits, self.processors)
        return self.batch * self.m * self.n * splits / (waves * self.processors * height * width)


class Choice(NamedTuple):
    height: int
    width: int
    splits: int
    waves: float
    occupancy: float


def modelled_rows(m: int) -> int:
    """All M that round to the same number have the same tiles, and share a choice."""
    return 16 if m <= 16 else cdiv(m, 64) * 64


@functools.lru_cache(4096)
def choose(problem: Problem, widest: int) -> Choice:
    tile = problem.best_tile(widest)
    splits = problem.best_split(*tile)[1]
    waves = problem.tiles(*tile) * splits / problem.processors
    return Choice(*tile, splits, waves, problem.occupancy(*tile, splits))
