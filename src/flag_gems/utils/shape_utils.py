"""FlagGems' host functions on shapes."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


def broadcastable(first: Sequence[int], second: Sequence[int]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(first), reversed(second)))


def broadcastable_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(reversed(shape), reversed(target)))


def dim_compress(inp: Tensor, dims: int | Sequence[int]) -> Tensor:
    """A contiguous tensor with `dims` last, ordered by falling stride, so that a reduction over them reads rows."""
    last = [dim % inp.ndim for dim in ([dims] if isinstance(dims, int) else dims)]
    first = [dim for dim in range(inp.ndim) if dim not in last]
    return inp.permute(first + sorted(last, key=lambda dim: -inp.stride()[dim])).contiguous()
