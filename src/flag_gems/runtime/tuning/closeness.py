"""How far one config's result is from another's. For tuning, which cannot afford a float64 reference for each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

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


def poison_free_memory(like: Iterable[torch.Tensor]) -> None:
    """An allocator hands out the blocks that were freed last, which may still hold an earlier run's right answer."""
    sizes = [(each.untyped_storage().nbytes(), each.device) for each in like]
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size, device in sizes]
    del blocks
