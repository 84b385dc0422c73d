"""Whether a config gives the right result, element by element and at full size."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flag_gems.benchmark.kernels import TOLERANCE, error_in_norm
from flag_gems.runtime.tuning.closeness import deviation, tolerance

Results = Sequence[torch.Tensor]

WRONG = "wrong result"

_MOST_TOLERATED = 0.25


def roughly_equal(ours: torch.Tensor, stock: torch.Tensor) -> bool:
    if ours.shape != stock.shape or not ours.is_floating_point():
        return not deviation(ours, stock)
    return error_in_norm(ours, stock) <= TOLERANCE


class Reference:
    """Stock's results, and those of the present config, which may rightly differ: in ties, or in random numbers."""

    def __init__(self, stock: Results | None, present: Results, present_again: Results) -> None:
        self._present = present
        self._stock = stock if stock is not None and len(stock) == len(present) else present
        self._allowed: dict[int, float] = {}  # by position; a result that is never written, such as a seed, has none
        for position, (first, second, theirs) in enumerate(zip(present, present_again, self._stock)):
            usual = deviation(first, theirs) if roughly_equal(first, theirs) else 0.0
            allowed = max(tolerance(first.dtype), min(2 * usual, _MOST_TOLERATED))
            if deviation(second, first) <= allowed:
                self._allowed[position] = allowed

    def objection(self, results: Results) -> str | None:
        if 0 not in self._allowed:
            return "its result cannot be checked, because it varies from run to run"
        if len(results) != len(self._present):
            return WRONG
        for position, allowed in self._allowed.items():
            if all(deviation(results[position], each[position]) > allowed for each in (self._present, self._stock)):
                return WRONG
        return None
