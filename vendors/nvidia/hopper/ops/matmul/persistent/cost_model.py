"""Chooses the persistent kernel's tile and split-K by a model of the time that each choice would take."""

from __future__ import annotations

import functools
from typing import NamedTuple

from flag_gems.engines.layout import cdiv

# Rates are per microsecond, and those of one SM of an H100 unless they say otherwise.
_MULTIPLY_ADD_BYTES = 5.9e6  # multiply-adds times the bytes of an operand's element
_LOAD_BYTES = 80e3
_STORE_ELEMENTS = 30e3
_MEMORY_BYTES = 2.8e6  # of the whole chip
_PARTIAL_SUM_BYTES = 2.0e6  # of the whole chip, written and read back
_COMBINE_MICROSECONDS = 2.0

_TILES = ((128, 256), (128, 128), (128, 64), (64, 64))
_MIN_SPLIT_BYTES = 512  # of K, in each split


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    sm_count: int

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batch * cdiv(self.m, block_m) * cdiv(self.n, block_n)

    def microseconds(self, block_m: int, block_n: int, splits: int) -> float:
        """Tiles run in waves, and a wave takes as long however few SMs it fills."""
        batch, m, n, k, itemsize, sm_count = self
        rows_loaded = max(block_m + block_n, 128 if block_m >= 64 else 80)  # the floor is a step's barriers
        per_byte = max(max(block_m, 64) * block_n / _MULTIPLY_ADD_BYTES, rows_loaded / _LOAD_BYTES)
        tile = k * itemsize / splits * per_byte + block_m * block_n / _STORE_ELEMENTS
        waves = cdiv(self.tiles(block_m, block_n) * splits, sm_count)
        time = max(waves * tile, batch * (m + n) * k * itemsize / _MEMORY_BYTES + 0.05 * waves * tile)
        return time if splits == 1 else time + _COMBINE_MICROSECONDS + 4 * splits * m * n / _PARTIAL_SUM_BYTES

    def best_split(self, block_m: int, block_n: int) -> tuple[float, int]:
        """The time, and the number of splits. Split-K is worth its traffic only within one or two waves."""
        best = self.microseconds(block_m, block_n, 1), 1
        for waves in (1, 2) if self.batch == 1 else ():
            fitting = waves * self.sm_count // self.tiles(block_m, block_n)
            splits = min(fitting, self.k * self.itemsize // _MIN_SPLIT_BYTES)
            if splits > 1:
                best = min(best, (self.microseconds(block_m, block_n, splits), splits))
        return best

    def best_tile(self, max_block_n: int) -> tuple[int, int]:
        if self.m <= 64:
            tiles, tie = [(16 if self.m <= 16 else 64, block_n) for block_n in (128, 64, 32)], 1.002
        else:
            tiles, tie = [tile for tile in _TILES if tile[1] <= min(max_block_n, self.n + 63)], 1.03
        # Larger tiles come first, and move less data, which the model does not charge for: they win a near tie.
        times = [self.best_split(*tile)[0] for tile in tiles]
        return next(tile for tile, time in zip(tiles, times) if time <= tie * min(times))

    def occupancy(self, block_m: int, block_n: int, splits: int) -> float:
        """The useful fraction of the waves' work, after tile and wave quantization."""
        waves = cdiv(self.tiles(block_m, block_n) * splits, self.sm_count)
        return self.batch * self.m * self.n * splits / (waves * self.sm_count * block_m * block_n)


class Choice(NamedTuple):
    block_m: int
    block_n: int
    splits: int
    waves: float
    occupancy: float


def modelled_rows(m: int) -> int:
    """All M that round to the same number have the same tiles, and share a choice."""
    return 16 if m <= 16 else cdiv(m, 64) * 64


def modelled(size: int, step: int) -> int:
    """N or K. Neighbouring sizes share a choice too, once rounding them changes the estimate little."""
    return size if size < 2 * step else cdiv(size, step) * step


@functools.lru_cache(4096)
def choose(problem: Problem, max_block_n: int) -> Choice:
    tile = problem.best_tile(max_block_n)
    splits = problem.best_split(*tile)[1]
    waves = problem.tiles(*tile) * splits / problem.sm_count
    return Choice(*tile, splits, waves, problem.occupancy(*tile, splits))
