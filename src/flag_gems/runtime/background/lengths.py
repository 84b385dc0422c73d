"""A language model's calls as they would be at other sequence lengths, which may need other tiles and variants.

The length is the last size of an embedding's indices. In the calls that follow, a size or a stride that is a multiple
of it is taken to grow with it. A wrong guess costs a compilation, and a missed one leaves it to the first call.
"""

from __future__ import annotations

import copy
import pickle
import random
from collections.abc import Iterator
from typing import Any

from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.planning.operands import TensorSpec

_SHORTEST = 8
_SAMPLES = 256
_ROUND = 64  # a first length that is no multiple of this was hardly chosen, so the next will differ
_PADDINGS = (8, 16, 32)  # of attention's masks and logsumexp
_MOST_CALLS = 1024


class OtherLengths:
    def __init__(self) -> None:
        self._length = 0  # of the step that is under way
        self._lengths: set[int] = set()
        self._base = 0  # the length whose calls are resized
        self._calls: list[Planned] = []
        self._known: set[bytes] = set()  # a call comes twice if it was rehearsed
        self._fixed: set[int] = set()  # sizes of the parameters, and others that were seen at another length too
        self._pending: list[Iterator[Planned]] = []
        self._started = 0  # of `_calls`

    def add(self, planned: Planned) -> None:
        if planned.key == "embedding" and planned.call.arguments[1].shape:
            table, indices = planned.call.arguments[:2]
            self._length = indices.shape[-1]
            self._fixed.update(table.shape)
            if self._length >= _SHORTEST:
                self._lengths.add(self._length)
                self._base = self._base or self._length
        if self._length != self._base:
            self._fixed.update(size for each in _tensors(planned) for size in each.shape)
        elif self._base and len(self._calls) < _MOST_CALLS:
            if (content := pickle.dumps((planned.key, planned.call.arguments))) not in self._known:
                self._known.add(content)
                self._calls.append(planned)

    def next_call(self) -> Planned | None:
        """The calls take turns, so that the variants that many lengths share are found first."""
        if len(self._lengths) > 1 or self._base % _ROUND:
            self._pending += map(self._resized_calls, self._calls[self._started :])
            self._started = len(self._calls)
        while self._pending:
            calls = self._pending.pop(0)
            if (planned := next(calls, None)) is not None:
                self._pending.append(calls)
                return planned
        return None

    def _resized_calls(self, planned: Planned) -> Iterator[Planned]:
        if not any(self._varies(size) for each in _tensors(planned) for size in each.shape):
            return
        lengths = range(max(min(self._lengths) // 8, _SHORTEST), max(4 * max(self._lengths), 512) + 1)
        near = range(max(self._base // 2, _SHORTEST), 2 * self._base)
        draw = random.Random(0)
        for sample in range(_SAMPLES):
            length = draw.choice(near if sample % 2 else lengths)
            length += -length % 8 if sample % 4 >= 2 else 0  # as when batches are padded
            call = copy.copy(planned.call)
            call.arguments, call.guards = [self._resized(each, length) for each in call.arguments], []
            yield planned._replace(call=call)

    def _varies(self, size: int) -> bool:
        base = self._base
        return size == base or (size >= base - 1 and size not in self._fixed and (size % base == 0 or size <= base + 1))

    def _size(self, size: int, length: int) -> int:
        if not self._varies(size):
            return size
        return size // self._base * length if size % self._base == 0 else size - self._base + length

    def _resized(self, value: Any, length: int) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._resized(each, length) for each in value)
        if type(value) is not TensorSpec:
            return self._size(value, length) if isinstance(value, int) else value
        shape, strides = tuple(self._size(size, length) for size in value.shape), list(value.strides)
        # From the innermost dim outwards, a stride keeps its relation to the extent of the dim before it.
        old_stride = new_stride = old_size = new_size = 1
        for dim in sorted(range(value.ndim), key=lambda dim: (value.strides[dim], value.shape[dim])):
            if stride := value.strides[dim]:
                strides[dim] = _scaled(stride // old_stride, old_size, new_size) * new_stride
                old_stride, new_stride, old_size, new_size = stride, strides[dim], value.shape[dim], shape[dim]
        return TensorSpec(value.operand_index, shape, tuple(strides), value.dtype, value.aligned, value.on_host)


def _scaled(pitch: int, old_size: int, new_size: int) -> int:
    """What takes the place of `pitch`, the room for a dim of `old_size`."""
    for padding in (1, *_PADDINGS):
        if pitch == old_size + -old_size % padding:
            return new_size + -new_size % padding
    return pitch // old_size * new_size if old_size and pitch % old_size == 0 else max(pitch - old_size + new_size, 1)


def _tensors(planned: Planned) -> list[TensorSpec]:
    values = [each for value in planned.call.arguments for each in (value if type(value) is list else [value])]
    return [each for each in values if type(each) is TensorSpec]
