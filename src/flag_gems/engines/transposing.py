"""The tile of an elementwise op that has a transposed input, so that both its loads and its stores are coalesced.

The tile's rows run along that input's memory, and its columns along the output's. Where the innermost dim of either is
short, that side of the tile spans the next dims too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Shape
from flag_gems.runtime.planning.variants import constant

_FULL_SIDE = 32  # elements
_NARROWEST = 8  # columns. Below that, a block of consecutive outputs reads whole sectors anyway
_ELEMENTS = 4096
_ZERO = constant(0)


class Transposition(NamedTuple):
    sizes: Shape
    batch_dims: list[int]
    row_dims: list[int]  # the innermost comes last
    col_dims: list[int]

    def sizes_of(self, dims: Sequence[int]) -> Shape:
        return tuple([self.sizes[dim] for dim in dims])

    @property
    def rows(self) -> int:
        return math.prod(self.sizes_of(self.row_dims))

    @property
    def cols(self) -> int:
        return math.prod(self.sizes_of(self.col_dims))

    @property
    def tile(self) -> tuple[int, int]:
        rows, cols = self.rows, self.cols
        height = next_power_of_2(rows) if rows <= 16 else 256 if cols <= 16 else 64
        height = 32 if 16 < rows <= 32 and cols > 64 else 128 if 16 < cols <= 32 and rows > 64 else height
        return height, _ELEMENTS // height

    def strides_of(self, walk: Shape) -> tuple[Any, ...]:
        """An operand's strides over the coordinates of the kernel `tiled`."""
        batch = [walk[dim] for dim in self.batch_dims]
        return *batch, *self._along(self.row_dims, walk), *self._along(self.col_dims, walk)

    def axis_of(self, walk: Shape) -> int | None:
        """The axis of the tile along which an operand's memory runs, unless the compiler can see that by itself."""
        sides = self.row_dims, self.col_dims
        if any(self._along(dims, walk)[-1] == 1 for dims in sides):
            return None
        if not any(walk[dim] for dims in sides for dim in dims):  # Triton 3.6 aborts on a hint about a single address
            return None
        down, across = (walk[dims[-1]] for dims in sides)
        return 0 if down and (down < across or not across) else 1

    def _along(self, dims: list[int], walk: Shape) -> tuple[Any, ...]:
        """Where the operand's dims merge, it takes the side's flat index, which shows the compiler its contiguity."""
        if all(walk[outer] == walk[inner] * self.sizes[inner] for outer, inner in zip(dims, dims[1:])):
            return *[_ZERO] * (len(dims) if len(dims) > 1 else 0), walk[dims[-1]] or _ZERO
        return *[walk[dim] for dim in dims], _ZERO


def is_worth_tiling(p: PlanBuilder, numel: int) -> bool:
    """Fewer elements leave most SMs without a tile, and their scattered accesses cost less than another launch."""
    return numel > _ELEMENTS * max(p.hardware.sm_count // 2, 4)


def is_scattered(shape: Shape, strides: Shape) -> bool:
    """Whether a warp that takes consecutive elements of `shape` would touch a sector for nearly each."""
    return 1 in strides and math.prod(shape[strides.index(1) + 1 :]) >= 8


def find_transposition(sizes: Shape, walks: Sequence[Shape]) -> Transposition | None:
    """None if no input is contiguous along another dim than the output's innermost, or a tile would be mostly empty."""

    def distinct(walk: Shape) -> int:
        return math.prod([size for size, stride in zip(sizes, walk) if stride])

    walk = max((each for each in walks if each[-1] > 1 and 1 in each), key=distinct, default=None)
    if walk is None:
        return None
    row_dims, col_dims = [walk.index(1)], [len(sizes) - 1]
    rows, cols = sizes[row_dims[0]], sizes[-1]
    while cols < _FULL_SIDE and col_dims[0] - 1 not in row_dims:
        col_dims.insert(0, col_dims[0] - 1)
        cols *= sizes[col_dims[0]]
    while rows < _FULL_SIDE and rows in walk and walk.index(rows) not in col_dims:
        row_dims.insert(0, walk.index(rows))
        rows *= sizes[row_dims[0]]
    while rows <= 16 and rows * cols < _ELEMENTS // 2 and col_dims[0] - 1 not in (*row_dims, -1):  # a flat tile is wide
        col_dims.insert(0, col_dims[0] - 1)
        cols *= sizes[col_dims[0]]
    batch_dims = [dim for dim in range(len(sizes)) if dim not in row_dims and dim not in col_dims]
    found = Transposition(sizes, batch_dims, row_dims, col_dims)
    height, width = found.tile
    slots = cdiv(rows, height) * cdiv(cols, width) * _ELEMENTS
    is_filled = min(rows, cols) >= _FULL_SIDE or 5 * rows * cols >= 2 * slots
    return found if is_filled and cols >= _NARROWEST else None
