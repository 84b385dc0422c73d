"""Shapes and strides: broadcasting, the strides that stock gives a result, and merging dims."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flag_gems.runtime.declines import Invalid
from flag_gems.runtime.planning.operands import Shape, TensorSpec, contiguous_strides

# Offsets switch to int64 this far below 2**31, which leaves room for a block that hangs over the end.
_NARROW_LIMIT = 2**31 - 2**20
_BROADCAST = 2**62  # what a stride of 0 sorts as, so that the innermost dim is one along which memory runs


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def index_type(*tensors: TensorSpec) -> torch.dtype:
    """int32 if it can count and address the elements of all the tensors, else int64."""
    for tensor in tensors:
        if tensor.numel >= _NARROW_LIMIT or tensor.extent >= _NARROW_LIMIT:
            return torch.int64
    return torch.int32


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if not result or shape == result:
            result = shape
        elif shape:
            long, short = (list(result), shape) if len(result) >= len(shape) else (list(shape), result)
            for dim, size in enumerate(short, len(long) - len(short)):
                if long[dim] == 1:
                    long[dim] = size
                elif size != 1 and size != long[dim]:
                    raise Invalid("shapes do not broadcast")
            result = tuple(long)
    return result


def strides_in_order(shape: Sequence[int], innermost_first: Sequence[int]) -> Shape:
    strides = [0] * len(shape)
    step = 1
    for dim in innermost_first:
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def channels_last_strides(shape: Sequence[int]) -> Shape:
    return strides_in_order(shape, (1, *range(len(shape) - 1, 1, -1), 0))


def looks_channels_last(tensor: TensorSpec) -> bool:
    """`Tensor.suggest_memory_format()`: whether the strides rise from channels, through space, to the batch."""
    shape, strides = tensor.shape, tensor.strides
    if len(shape) not in (4, 5) or not strides[1] or not tensor.numel:
        return False
    reached = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < reached or (dim == 0 and reached == strides[1]):
            return False
        reached = strides[dim] * shape[dim]
    return True


def suggested_strides(shape: Sequence[int], like: TensorSpec) -> Shape:
    """The strides of a result that follows the memory format of `like`, as pooling and convolution do."""
    return channels_last_strides(shape) if looks_channels_last(like) else contiguous_strides(shape)


def dim_order(shape: Shape, all_strides: Sequence[Shape]) -> list[int]:
    """Dims from innermost to outermost, as TensorIterator sorts them: the first operand with an opinion decides."""

    def compare(inner: int, outer: int) -> int:
        for strides in all_strides:
            a, b = strides[inner], strides[outer]
            if a and b and (a != b or shape[inner] > shape[outer]):
                return -1 if a < b else 1
        return 0

    order = list(range(len(shape) - 1, -1, -1))
    for moving in range(1, len(order)):
        for other in range(moving - 1, -1, -1):
            verdict = compare(order[other], order[moving])
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict < 0:
                break
    return order


def elementwise_strides(shape: Shape, inputs: Sequence[TensorSpec]) -> Shape:
    """The strides that stock gives the result of an elementwise op."""
    plain = contiguous_strides(shape)
    for each in inputs:
        if each.strides != plain and each.strides != contiguous_strides(each.shape):
            break
    else:
        return plain
    if all(each.shape == shape for each in inputs):
        for candidate in (plain, *([channels_last_strides(shape)] if len(shape) == 4 else [])):
            if all(each.has_strides(candidate) for each in inputs):
                return candidate
        if inputs[0].is_dense() and all(each.strides == inputs[0].strides for each in inputs):
            return inputs[0].strides
    return strides_in_order(shape, dim_order(shape, [each.expand(shape).strides for each in inputs]))


def like_strides(tensor: TensorSpec, memory_format: torch.memory_format | None = None) -> Shape:
    """The strides of `torch.empty_like(tensor, memory_format=...)`."""
    if memory_format is None or memory_format == torch.preserve_format:
        if tensor.is_dense():
            return tensor.strides
        return strides_in_order(tensor.shape, dim_order(tensor.shape, [tensor.strides]))
    if memory_format == torch.contiguous_format:
        return contiguous_strides(tensor.shape)
    if tensor.ndim != (4 if memory_format == torch.channels_last else 5):
        raise Invalid("the memory format needs another number of dims")
    return channels_last_strides(tensor.shape)


def coalesce(
    shape: Sequence[int], all_strides: Sequence[Sequence[int]], reorder: bool = True
) -> tuple[Shape, list[Shape]]:
    """The fewest dims, at least one, that walk the same elements of every operand. The innermost comes last.

    With `reorder`, dims are first sorted by the first operand's strides. Without it the walk keeps its order.
    """
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    if not dims:
        return (1,), [(0,)] * len(all_strides)
    if reorder:
        dims.sort(key=lambda dim: all_strides[0][dim] or _BROADCAST, reverse=True)
    sizes, kept = [shape[dims[0]]], [dims[0]]  # a merged dim has the strides of its innermost part
    for dim in dims[1:]:
        size, outer = shape[dim], kept[-1]
        for strides in all_strides:
            if strides[outer] != strides[dim] * size:
                sizes.append(size)
                kept.append(dim)
                break
        else:
            sizes[-1] *= size
            kept[-1] = dim
    return tuple(sizes), [tuple([strides[dim] for dim in kept]) for strides in all_strides]
