"""Whether a result on real data is wrong, or differs from stock's only as rounding may.

The suite's tolerances suit its well-scaled random inputs. A model's tensors are sparse, have outliers and may be 1e-8
throughout, so here nothing is absolute: the error allowed is measured, from answers that are known to be right.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

PIECE = 2**21  # elements; a comparison holds about ten float64 tensors of this size
_MARGIN = 4  # times the error of a right answer
_MASK = 6e4  # magnitudes from here on are as likely a mask's as data


@dataclass(frozen=True)
class Allowance:
    """For each element."""

    relative: float
    absolute: float


def pieces(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that cut a tensor into parts of at most `PIECE` elements."""
    dim = next((dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= PIECE), None)
    if dim is None:
        yield ()
    elif math.prod(shape):
        step = PIECE // math.prod(shape[dim + 1 :])
        for *outer, start in itertools.product(*map(range, shape[:dim]), range(0, shape[dim], step)):
            yield (*(slice(each, each + 1) for each in outer), slice(start, start + step))


def _parts(*tensors: torch.Tensor) -> Iterator[tuple[tuple[slice, ...], list[torch.Tensor]]]:
    for index in pieces(tensors[0].shape):
        yield index, [each[index].to(tensors[0].device) for each in tensors]


def _excess(values: torch.Tensor, standard: torch.Tensor, allowed: Allowance, times: float = 1) -> torch.Tensor:
    error = (values.double() - standard.double()).abs_().mul_(times)
    return error.sub_(standard.double().abs(), alpha=allowed.relative).sub_(allowed.absolute).clamp_min_(0)


def _errors(ours: torch.Tensor, standard: torch.Tensor, allowed: Allowance) -> torch.Tensor:
    """Beyond the allowance. Infinite for a wrong integer, and where only one of the two is finite."""
    if not ours.is_floating_point():
        return torch.zeros_like(ours, dtype=torch.float64).masked_fill_(ours != standard, math.inf)
    wide, rounded = ours.double(), standard.to(ours.dtype).double()
    same = (wide == rounded) | (wide.isnan() & rounded.isnan())
    return _excess(wide, standard, allowed).nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def is_close(ours: torch.Tensor, stock: torch.Tensor, allowed: Allowance) -> bool:
    return not any(_errors(a, b, allowed).any() for _, (a, b) in _parts(ours, stock))


def typical_size(values: torch.Tensor, share: float) -> float:
    """That quantile of the magnitudes in a sample, without zeros and masks."""
    middle = list(pieces(values.shape))
    sample = values[middle[len(middle) // 2]].flatten()
    sample = sample[:: len(sample) // 4096 | 1].double().abs()
    sample = sample[(sample > 0) & (sample < _MASK)]
    return sample.quantile(share).item() if len(sample) else 0.0


def disagreement(
    ours: torch.Tensor,
    stock: torch.Tensor,
    exact: torch.Tensor,
    perturbed: torch.Tensor,
    allowed: Allowance,
    jump: float = math.inf,
) -> str | None:
    """What is wrong with `ours`, if its errors exceed those of right answers in their maximum or in their norm.

    Args:
        exact: the float64 result, or else stock's.
        perturbed: the same from inputs that were moved by a rounding error. It shows where terms cancel.
        jump: a larger change in `perturbed` is a step of the function, as `floor` has, and no measure of rounding.
    """
    worst, squares, noise_worst, noise_squares = 0.0, 0.0, 0.0, 0.0
    count, place = 0, [0] * ours.ndim
    for index, (a, b, c, d) in _parts(ours, stock, exact, perturbed):
        errors = torch.minimum(_errors(a, b, allowed), _errors(a, c, allowed))
        count += int(errors.count_nonzero())
        squares += errors.square().sum().item()
        if (largest := errors.max().item()) > worst:
            starts: Sequence[int] = [each.start for each in index] + [0] * ours.ndim
            worst, within = largest, _unravel(int(errors.argmax()), errors.shape)
            place = [start + each for start, each in zip(starts, within)]
        if ours.is_floating_point():
            moved = _excess(d, c, allowed, _MARGIN)
            noise = torch.maximum(_excess(b, c, allowed, _MARGIN), moved.masked_fill_(moved > jump, 0))
            noise_worst = max(noise_worst, noise.nan_to_num_(0, 0).max().item())
            noise_squares += noise.square().sum().item()
    if worst <= noise_worst and squares <= noise_squares:
        return None
    values = {"ours": ours, "stock": stock, **({} if exact is stock else {"float64": exact})}
    shown = ", ".join(f"{name} {_number(each[tuple(place)].item())}" for name, each in values.items())
    return f"{count} of {ours.numel()} elements are off; at {place}: {shown}"


def _unravel(position: int, shape: Sequence[int]) -> list[int]:
    return [position // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]


def _number(value: float) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
