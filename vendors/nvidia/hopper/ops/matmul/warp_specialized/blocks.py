"""Lets the kernel treat the blocks of 2-d and of 3-d TMA descriptors alike."""

from __future__ import annotations

from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl


@gluon.jit
def as_matrix(buffers, index, TRANSPOSED: gl.constexpr):
    matrix = buffers.index(index)
    if len(matrix.shape) == 3:
        matrix = matrix.reshape([buffers.shape[2], buffers.shape[3]])
    if TRANSPOSED:
        matrix = matrix.permute([1, 0])
    return matrix


@gluon.jit
def coordinates(descriptor, plane, row, column):
    if len(descriptor.block_shape) == 3:
        return plane, row, column
    else:
        return row, column
