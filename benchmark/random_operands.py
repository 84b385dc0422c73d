"""Operands of random rank, size, dtype and layout, for the suite `random`. A seed fixes them on any machine."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from flag_gems.engines.layout import strides_in_order
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.operands import Shape, contiguous_strides

FLOATS = {torch.bfloat16: 4, torch.float16: 2, torch.float32: 4}  # by their odds
NUMBERS = {**FLOATS, torch.int64: 1, torch.int32: 0.5}

_FEWEST, _MOST = 2**13, 2**25  # elements
_RANKS = {1: 1, 2: 4, 3: 3, 4: 2.5, 5: 0.3}
_LAYOUTS = {"contiguous": 11, "permuted": 5, "sliced": 3, "expanded": 1}


class Operand(NamedTuple):
    label: str
    make: Callable[[Tensors], torch.Tensor]


def strided(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = (), offset: int = 0) -> Operand:
    shape, strides = tuple(shape), tuple(strides) or contiguous_strides(shape)
    extent = offset + sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1
    layout = f" strides {list(strides)}" * (strides != contiguous_strides(shape)) + f" offset {offset}" * bool(offset)
    return Operand(f"{list(shape)}{layout}", lambda t: t.of(dtype)(extent)[offset:].as_strided(shape, strides))


def indices(below: int, *shape: int) -> Operand:
    return Operand(f"indices {list(shape)}", lambda t: t.indices(below, *shape))


def distinct_indices(below: int, count: int) -> Operand:
    return Operand(f"indices [{count}]", lambda t: torch.randperm(below, device=t.device)[:count].clone())


class Draw(random.Random):
    def dtype(self, odds: dict = FLOATS) -> torch.dtype:
        return self.choices(list(odds), list(odds.values()))[0]

    def size(self, least: float, most: float) -> int:
        """Uniform in its logarithm."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def shape(self, ranks: Sequence[int] = tuple(_RANKS), most: int = _MOST) -> Shape:
        """The dims share the logarithm of the size at random. A third of the shapes have round sizes, as models do."""
        rank = self.choices(ranks, [_RANKS[each] for each in ranks])[0]
        numel = max(self.size(_FEWEST, most), self.size(_FEWEST, most))  # a small call cannot lose 2 µs
        shares = [self.expovariate(1) + 0.1 for _ in range(rank)]
        sizes = [max(round(numel ** (share / sum(shares))), 2) for share in shares]
        if self.random() < 1 / 3:
            units = [1 << max(size.bit_length() - 2, 0) for size in sizes]
            sizes = [size // unit * unit for size, unit in zip(sizes, units)]
        return tuple(sizes)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        layout = self.choices(list(_LAYOUTS), list(_LAYOUTS.values()))[0]
        dim = self.randrange(len(shape))
        if layout == "permuted":
            return strided(shape, dtype, strides_in_order(shape, self.sample(range(len(shape)), len(shape))))
        if layout == "sliced":
            step, start = self.choice([(1, 0), (1, 1), (1, shape[dim] // 2), (2, 0)])
            strides = list(contiguous_strides([*shape[:dim], start + step * shape[dim] + 1, *shape[dim + 1 :]]))
            offset = start * strides[dim]
            strides[dim] *= step
            return strided(shape, dtype, strides, offset)
        if layout == "expanded" and len(shape) > 1:
            strides = list(contiguous_strides([*shape[:dim], 1, *shape[dim + 1 :]]))
            strides[dim] = 0
            return strided(shape, dtype, strides)
        return strided(shape, dtype)

    def beside(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        """Another operand of an elementwise op. Half of them are broadcast."""
        if self.random() < 0.5:
            shape = [size if self.random() < 0.5 else 1 for size in shape][self.randrange(len(shape)) :]
        return self.tensor(shape, dtype)

    def image(self, dtype: torch.dtype) -> tuple[Shape, Operand]:
        """A batch of images, contiguous or channels-last."""
        channels, height = self.size(3, 512), self.size(7, 224)
        channels = channels if self.random() < 0.3 else -(-channels // 8) * 8
        width = height if self.random() < 0.6 else self.size(7, 224)
        shape = (self.size(1, max(min(_MOST // (channels * height * width), 128), 1)), channels, height, width)
        return shape, strided(shape, dtype, strides_in_order(shape, (1, 3, 2, 0)) if self.random() < 0.3 else ())
