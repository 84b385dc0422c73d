"""Which operands of a product the copy engine can move, and their descriptors."""

from __future__ import annotations

from flag_gems.runtime.operands import Descriptor, TensorSpec

LONGEST = 2**31 - 2**20  # coordinates are int32


def is_describable(x: TensorSpec, transposed: bool = False) -> bool:
    """Whether the copy engine can move the rows of the 3-d `x`, or its columns."""
    (batch, lines, length), (between, pitch, step) = x.shape, x.strides
    if transposed:
        lines, length, pitch, step = length, lines, step, pitch
    if step != 1 or pitch < length or not (x.aligned and batch and 0 < lines < LONGEST and 0 < length < LONGEST):
        return False
    lanes = 16 // x.dtype.itemsize
    return not pitch % lanes and (batch == 1 or (batch < LONGEST and not between % lanes))


def is_readable(x: TensorSpec) -> bool:
    return is_describable(x) or is_describable(x, True)


def describe(x: TensorSpec, rows: int, columns: int, transposed: bool = False) -> Descriptor:
    """Of blocks of one matrix of the 3-d `x`. It is 2-d if all the matrices are the same."""
    (batch, height, width), (between, pitch, across) = x.shape, x.strides
    if transposed:
        height, width, pitch, rows, columns = width, height, across, columns, rows
    if batch == 1 or not between:
        return Descriptor(x.as_strided((height, width), (pitch, 1)), (rows, columns))
    return Descriptor(x.as_strided((batch, height, width), (between, pitch, 1)), (1, rows, columns))


def transpositions(a: TensorSpec, b: TensorSpec) -> tuple[bool, bool] | None:
    """Whether each operand is to be read as its transpose, or None if the copy engine cannot read one."""
    flags = not is_describable(a), not is_describable(b)
    if (flags[0] and not is_describable(a, True)) or (flags[1] and not is_describable(b, True)):
        return None
    # The tensor cores transpose only 16-bit operands. All others must be contiguous along K.
    return flags if a.itemsize == 2 or flags == (False, True) else None
