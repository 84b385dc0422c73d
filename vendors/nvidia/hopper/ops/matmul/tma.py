"""Which GEMM operands the Tensor Memory Accelerator (TMA) can move, and their descriptors.

TMA needs a contiguous last dim, and a base address and other strides that are multiples of 16 bytes.
"""

from __future__ import annotations

from flag_gems.runtime.planning.operands import Descriptor, TensorSpec

MAX_TMA_SIZE = 2**31 - 2**20  # TMA's coordinates are int32


def has_tma_layout(x: TensorSpec, transposed: bool = False) -> bool:
    """Whether TMA can move the 3-d `x` as a row-major tensor, or with `transposed` as a column-major one."""
    (batch, lines, length), (batch_stride, pitch, step) = x.shape, x.strides
    if transposed:
        lines, length, pitch, step = length, lines, step, pitch
    if (
        step != 1
        or pitch < length
        or not (x.aligned and batch and 0 < lines < MAX_TMA_SIZE and 0 < length < MAX_TMA_SIZE)
    ):
        return False
    lanes = 16 // x.dtype.itemsize
    return not pitch % lanes and (batch == 1 or (batch < MAX_TMA_SIZE and not batch_stride % lanes))


def is_tma_readable(x: TensorSpec) -> bool:
    return has_tma_layout(x) or has_tma_layout(x, True)


def describe(x: TensorSpec, rows: int, columns: int, transposed: bool = False) -> Descriptor:
    """A descriptor of `rows` x `columns` blocks of the 3-d `x`. It is 2-d if the whole batch is one matrix."""
    (batch, height, width), (batch_stride, pitch, column_stride) = x.shape, x.strides
    if transposed:
        height, width, pitch, rows, columns = width, height, column_stride, columns, rows
    if batch == 1 or not batch_stride:
        return Descriptor(x.as_strided((height, width), (pitch, 1)), (rows, columns))
    return Descriptor(x.as_strided((batch, height, width), (batch_stride, pitch, 1)), (1, rows, columns))


def transpositions(a: TensorSpec, b: TensorSpec) -> tuple[bool, bool] | None:
    """Whether each operand is to be read as its transpose, or None if TMA cannot read one."""
    flags = not has_tma_layout(a), not has_tma_layout(b)
    if (flags[0] and not has_tma_layout(a, True)) or (flags[1] and not has_tma_layout(b, True)):
        return None
    # wgmma transposes only 16-bit operands. All others must be contiguous along K.
    return flags if a.itemsize == 2 or flags == (False, True) else None
