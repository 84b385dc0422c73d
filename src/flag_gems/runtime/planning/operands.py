"""What a planner sees of a call: tensors without their data, and numbers without their values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flag_gems.runtime.declines import Invalid

Shape = tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        if size > 1:
            step *= size
    strides.reverse()
    return tuple(strides)


class TensorSpec:
    """A tensor's metadata. As a kernel argument it becomes a pointer to the first element.

    The view methods mirror `torch.Tensor`'s and take non-negative dims. They cost nothing at replay.
    """

    __slots__ = ("operand_index", "shape", "strides", "dtype", "aligned", "on_host", "byte_offset", "numel")

    def __init__(
        self,
        operand_index: int,
        shape: Shape,
        strides: Shape,
        dtype: torch.dtype,
        aligned: bool = True,
        on_host: bool = False,
        byte_offset: int = 0,
    ) -> None:
        self.operand_index = operand_index
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.aligned = aligned  # the first element's address is a multiple of 16
        self.on_host = on_host  # a CPU tensor in a call on an accelerator
        self.byte_offset = byte_offset  # from the first element of the operand that this is a view of
        self.numel = math.prod(shape)

    def __repr__(self) -> str:
        return f"TensorSpec({self.operand_index}, shape={self.shape}, strides={self.strides}, dtype={self.dtype})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        if not self.numel:
            return 0
        last = 0
        for size, stride in zip(self.shape, self.strides):
            last += (size - 1) * stride
        return last + 1

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Whether `strides` address the same elements as this tensor's own."""
        if self.strides == strides or not self.numel:
            return True
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, strides))

    def is_contiguous(self) -> bool:
        return self.has_strides(contiguous_strides(self.shape))

    def is_dense(self) -> bool:
        """Whether some order of the dims makes the tensor contiguous."""
        step = 1
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size > 1:
                if stride != step:
                    return not self.numel
                step *= size
        return True

    def is_expanded(self) -> bool:
        return 0 in self.strides and any(size > 1 and not stride for size, stride in zip(self.shape, self.strides))

    def wrap_dim(self, dim: int) -> int:
        """`dim` counted from the front. A 0-dim tensor accepts 0 and -1, as in PyTorch."""
        rank = len(self.shape) or 1
        if not -rank <= dim < rank:
            raise Invalid("dim out of range")
        return dim % rank

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> TensorSpec:
        """A view that starts `offset` elements after this tensor's first."""
        shift = offset * self.dtype.itemsize
        aligned = self.aligned and shift % 16 == 0
        return TensorSpec(
            self.operand_index,
            tuple(shape),
            tuple(strides),
            self.dtype,
            aligned,
            self.on_host,
            self.byte_offset + shift,
        )

    def bitcast(self, dtype: torch.dtype) -> TensorSpec:
        """The same memory read as another dtype of the same width."""
        assert dtype.itemsize == self.dtype.itemsize
        return TensorSpec(
            self.operand_index, self.shape, self.strides, dtype, self.aligned, self.on_host, self.byte_offset
        )

    def permute(self, order: Sequence[int]) -> TensorSpec:
        return self.as_strided([self.shape[d] for d in order], [self.strides[d] for d in order])

    def transpose(self, a: int, b: int) -> TensorSpec:
        order = list(range(len(self.shape)))
        order[a], order[b] = order[b], order[a]
        return self.permute(order)

    def narrow(self, dim: int, start: int, length: int) -> TensorSpec:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.as_strided(shape, self.strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> TensorSpec:
        shape, strides = self.shape, self.strides
        return self.as_strided(shape[:dim] + shape[dim + 1 :], strides[:dim] + strides[dim + 1 :], index * strides[dim])

    def unsqueeze(self, dim: int) -> TensorSpec:
        shape, strides = self.shape, self.strides
        return self.as_strided((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def expand(self, shape: Sequence[int]) -> TensorSpec:
        if self.shape == shape:
            return self
        lead = len(shape) - len(self.shape)
        if lead < 0:
            raise Invalid("shapes do not broadcast")
        strides = [0] * lead
        for size, stride, target in zip(self.shape, self.strides, shape[lead:]):
            if size != target and size != 1:
                raise Invalid("shapes do not broadcast")
            strides.append(stride if size == target else 0)
        return self.as_strided(shape, strides)

    def view(self, shape: Sequence[int]) -> TensorSpec | None:
        """The same elements under another shape, or None where that would take a copy."""
        assert math.prod(shape) == self.numel
        if self.is_contiguous():
            return self.as_strided(shape, contiguous_strides(shape))
        runs: list[list[int]] = []  # [length, stride] of each stretch of evenly spaced elements, innermost last
        for size, stride in zip(self.shape, self.strides):
            if size > 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size > 1:
                runs.append([size, stride])
        strides = []
        left, stride = 1, 1
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.as_strided(shape, strides[::-1])


class Guard(NamedTuple):
    """A condition on a number that a plan needs, checked on every call: `(low <= number <= high) == inside`."""

    operand_index: int
    low: float
    high: float
    inside: bool


class Number:
    """A number that may change between replays. As a kernel argument it is an int64 or a float64 scalar.

    A planner learns about the value only through the methods here, and each answer becomes a guard of the plan.
    Ask as little as possible: `value` costs one plan for every distinct value.
    """

    __slots__ = ("operand_index", "dtype", "wrapped", "is_float", "_value", "_guards")

    def __init__(
        self, operand_index: int, dtype: torch.dtype, value: Any, guards: list[Guard], wrapped: bool = True
    ) -> None:
        self.operand_index = operand_index
        self.dtype = dtype  # bool, int64 or float64 for a Python number
        self.wrapped = wrapped  # a Python number, which ranks below a 0-dim tensor in promotion
        self.is_float = dtype.is_floating_point
        self._value = value
        self._guards = guards

    def __bool__(self) -> bool:
        raise TypeError("a Number has no truth value: use equals() or within(), or compare with None")

    def within(self, low: float, high: float) -> bool:
        """Whether `low <= number <= high`. NaN is in no range."""
        inside = low <= self._value <= high
        self._guards.append(Guard(self.operand_index, low, high, inside))
        return inside

    def equals(self, value: float) -> bool:
        return self.within(value, value)

    def is_nan(self) -> bool:
        return self.is_float and not self.within(-math.inf, math.inf)

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether PyTorch converts the number to `dtype` without its overflow error."""
        if dtype is torch.bool or dtype is torch.float64 or self.dtype is torch.bool:
            return True
        if dtype.is_floating_point:
            if not self.is_float and dtype.itemsize >= 2 and dtype is not torch.float16:
                return True
            largest = torch.finfo(dtype).max
            return self.within(-largest, largest) or self.is_nan() or self.equals(math.inf) or self.equals(-math.inf)
        if dtype is torch.int64 and not self.is_float:
            return True
        limits = torch.iinfo(dtype)
        wraps = limits.min == 0 and not self.is_float  # an unsigned type takes a negative integer modulo its size
        return self.within(-limits.max if wraps else limits.min, limits.max)

    @property
    def value(self) -> Any:
        if not self.is_nan():
            self.equals(self._value)
        return self._value

    def as_float(self) -> Number:
        """The same number, passed as float64 whatever its type, so that `2` and `2.0` share a compiled kernel."""
        if self.is_float:
            return self
        converted = Number(self.operand_index, self.dtype, self._value, self._guards, self.wrapped)
        converted.is_float = True
        return converted


class GeneratorSpec(NamedTuple):
    """An explicit `generator=` argument."""

    operand_index: int
    on_device: bool


class RandomWord(NamedTuple):
    """One int64 of the generator state that a call reserves. See `RandomState`."""

    position: int


class RandomState(NamedTuple):
    """Philox state as a kernel argument.

    While a graph is captured, `captured` is 1, `seed` and `offset` are addresses of int64s that each replay of the
    graph refills, and `graph_offset` is to be added to the offset.
    """

    seed: Any
    offset: Any
    graph_offset: Any
    captured: Any


class Descriptor(NamedTuple):
    """A tensor descriptor over an aligned tensor whose last stride is 1 and whose others are multiples of 16 bytes."""

    tensor: TensorSpec
    block: Shape
    layout: Any = None  # the shared-memory layout, for a Gluon kernel


class Opaque(NamedTuple):
    """Marks a kernel argument, or a tuple of them, whose value and alignment must not select a compiled variant."""

    value: Any


class Multiple(NamedTuple):
    """An integer kernel argument that the compiler may take for a multiple of `of`, a power of two."""

    value: int
    of: int


class Int64(NamedTuple):
    """An integer kernel argument that is an int64 however small it is, and is not specialised."""

    value: int
