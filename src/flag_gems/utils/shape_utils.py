"""FlagGems' host functions on shapes."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence

import torch
import triton
from torch import Tensor


class MemOverlap(enum.Enum):
    No = 0
    Yes = 1
    TooHard = 2


def volume(shape: Iterable[int]) -> int:
    return math.prod(shape)


def bracket_next_power_of_2(N: int, lower: int, upper: int) -> int:
    """The next power of two, clamped."""
    return min(upper, max(lower, triton.next_power_of_2(N)))


def c_contiguous_stride(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def broadcast_shapes(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    return tuple(torch.broadcast_shapes(*shapes))


def broadcastable(first: Sequence[int], second: Sequence[int]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(first), reversed(second)))


def broadcastable_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(reversed(shape), reversed(target)))


def dim_compress(inp: Tensor, dims: int | Sequence[int]) -> Tensor:
    """A contiguous tensor with `dims` last, ordered by falling stride, so that a reduction over them reads rows."""
    last = [dim % inp.ndim for dim in ([dims] if isinstance(dims, int) else dims)]
    first = [dim for dim in range(inp.ndim) if dim not in last]
    return inp.permute(first + sorted(last, key=lambda dim: -inp.stride()[dim])).contiguous()


def restride_dim(
    src: Tensor, dim: int, shape: Sequence[int], step: int = 0, storage_offset: int | None = None
) -> Tensor:
    """A view of `src` in `shape`, which takes `step` elements at a time along `dim`."""
    strides = [stride * step if each == dim % src.ndim else stride for each, stride in enumerate(src.stride())]
    return src.as_strided(shape, strides, storage_offset)


def has_internal_overlapping(x: Tensor) -> MemOverlap:
    """As ATen answers: no for a dense tensor, yes for an expanded one, and else too hard to tell."""
    if x.numel() == 0 or torch.ops.aten.is_non_overlapping_and_dense(x):
        return MemOverlap.No
    is_expanded = any(size > 1 and not stride for size, stride in zip(x.shape, x.stride()))
    return MemOverlap.Yes if is_expanded else MemOverlap.TooHard
