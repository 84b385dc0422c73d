"""Whether a config gives the right result. For tuning, which cannot afford a float64 reference for each config."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from flag_gems.accuracy.in_norm import TOLERANCE, error_in_norm

Results = Sequence[torch.Tensor]

WRONG = "wrong result"

_MOST_TOLERATED = 0.25
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}


def tolerance(dtype: torch.dtype) -> float:
    """What summing in another order may do to `deviation`."""
    return _TOLERANCES.get(dtype, 4 * torch.finfo(dtype).eps) if dtype.is_floating_point else 0.0


def deviation(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error, relative to the element's magnitude plus the mean magnitude. Integers are equal or not."""
    if result.shape != expected.shape or result.dtype != expected.dtype or result.device != expected.device:
        return math.inf
    if result.is_floating_point() and result.itemsize == 1:
        result, expected = result.half(), expected.half()
    if torch.equal(result, expected):
        return 0.0
    if not result.is_floating_point() and not result.is_complex():
        return math.inf
    wide = torch.promote_types(result.dtype, torch.float32)
    a, b = result.detach().to(wide), expected.detach().to(wide)
    size = b.abs().nan_to_num_(0, 0)
    errors = ((a - b).abs() / (size + size.mean())).nan_to_num_(math.inf, math.inf)
    return errors.masked_fill_((a == b) | (a.isnan() & b.isnan()), 0).max().item()


def all_close(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    pairs = zip(results, expected)
    return len(results) == len(expected) and all(deviation(a, b) <= tolerance(b.dtype) for a, b in pairs)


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


def poison_free_memory(like: Iterable[torch.Tensor]) -> None:
    """An allocator hands out the blocks that were freed last, which may still hold an earlier run's right answer."""
    sizes = [(each.untyped_storage().nbytes(), each.device) for each in like]
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size, device in sizes]
    del blocks
