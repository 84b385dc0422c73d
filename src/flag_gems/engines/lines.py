"""Tensors seen as lines along one dim, which is how scans and sorts work on them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton

from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import coalesce, strides_in_order
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

SMALL = 16384  # elements. Up to here a launch takes as long with or without wide accesses.
_LANES = {4: 1, 8: 2, 16: 4, 64: 8, 128: 16, 256: 32}  # that share a row of up to so many elements


class Lines(NamedTuple):
    """A kernel argument: one tensor's lines."""

    data: TensorSpec
    sizes: tuple[
        Constant | Opaque, ...
    ]  # of the other dims, merged. The first is not needed to find a line, and is left zero.
    strides: Shape
    step: int  # between the elements of a line


def length_of(x: TensorSpec, dim: int) -> int:
    return x.shape[dim] if x.shape else 1


def lines_of(dim: int, *tensors: TensorSpec) -> tuple[int, list[Lines]]:
    """The number of lines, and each tensor's, numbered alike. The tensors may differ in size along `dim`."""
    shape = tensors[0].shape
    others = [each.strides[:dim] + each.strides[dim + 1 :] for each in tensors]
    merged, walks = coalesce(shape[:dim] + shape[dim + 1 :], others)
    sizes: tuple[Constant | Opaque, ...] = (constant(0), *[Opaque(size) for size in merged[1:]])
    steps = [each.strides[dim] if length_of(each, dim) > 1 else 1 for each in tensors]
    return math.prod(merged), [Lines(each, sizes, walk, step) for each, walk, step in zip(tensors, walks, steps)]


def empty_lines(p: PlanBuilder, like: TensorSpec, dim: int, length: int, dtype: torch.dtype) -> TensorSpec:
    """Scratch with a contiguous line of `length` elements for each line of `like`. They lie in the order of theirs."""
    shape = (*like.shape[:dim], length, *like.shape[dim + 1 :])
    others = sorted([each for each in range(like.ndim) if each != dim], key=like.strides.__getitem__)
    return p.empty(shape, dtype, strides_in_order(shape, [dim, *others]))


def in_pieces(length: int) -> tuple[int, int]:
    """How many lanes share a row of up to 256 elements that has no vector loads, and how many elements each takes.

    Every lane of a row repeats the work that is done once for it: its address, the shuffles, and a division or a
    logarithm. With a warp for each row that would be most of the instructions.
    """
    lanes = next(lanes for longest, lanes in _LANES.items() if length <= longest)
    return lanes, next(each for each in (2, 3, 4, 6, 8) if each * lanes >= length)


def loosely(lines: Lines) -> Lines:
    """The same lines without hints of alignment, so that calls that differ only in that share a compiled kernel."""
    return Lines._make((Opaque(lines.data), lines.sizes, Opaque(lines.strides), lines.step))


@triton.jit
def start_of(lines, line):
    """Call it before any loop: after one, Triton 3.6 may lose the constants within nested tuples."""
    return lines.data + offsets(line, lines.sizes, lines.strides)
