"""A server keeps the recurrent states of all its requests in one tensor, and names a row of it for each sequence.

A negative row marks padding: that sequence starts from zeros, and its state is not stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.operands import Opaque, TensorSpec


class Pool(NamedTuple):
    indices: TensorSpec
    stride: int
    rows: int


def as_pool(indices: TensorSpec | None, state: TensorSpec, sequences: int) -> Opaque | None:
    """Checks that `state` has a row for each sequence, or that `indices` names one."""
    if indices is None:
        valid(state.shape[0] == sequences, "the state must have a row for each sequence")
        return None
    is_integer = indices.dtype in (torch.int32, torch.int64)
    valid(is_integer and indices.shape == (sequences,), "the state's indices must be one integer for each sequence")
    return Opaque(Pool(indices, indices.strides[0], state.shape[0]))


@triton.jit
def state_row(pool, sequence, mask):
    """The sequence's row, and `mask` for its loads and stores. The kernel needs `debug=True`."""
    if pool is None:
        return sequence, mask
    else:
        row = tl.load(pool.indices + sequence.to(tl.int64) * pool.stride)
        tl.device_assert(row < pool.rows, "a state's index is out of range")
        return row, mask & (row >= 0) & (row < pool.rows)


def on_rows(update: Callable[[Tensor], Tensor], pool: Tensor, indices: Tensor) -> Tensor:
    """For references: `update` overwrites the states that it is given, and returns the output."""
    is_live = indices >= 0
    states = pool.new_zeros(len(indices), *pool.shape[1:])
    states[is_live] = pool[indices[is_live]]
    out = update(states)
    pool[indices[is_live]] = states[is_live]
    return out
