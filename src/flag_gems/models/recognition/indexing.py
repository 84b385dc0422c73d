"""Traces code that gathers each expert's tokens, on experts that are shrunk to a few columns.

For one choice of experts such code is analytic, so the usual proof holds. That it holds for other choices follows from
what it may do with integers: move, sort and count them, and compare a count or a token's position with nothing but 0.
A limit on an expert's tokens therefore ends the trace, however large it is.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.models.recognition.recording import Recorder, flattened, mapped, name_of
from flag_gems.models.recognition.sizes import FreeSize, Unrecognised
from flag_gems.models.recognition.specimen import Specimen
from flag_gems.models.recognition.tracing import Example, Trace, trace

_COUNTING = frozenset("sum bincount where nonzero argwhere argsort sort".split())
_COMPARING = frozenset("eq ne gt ge lt le greater not_equal".split())
_READING = frozenset("item int index bool tolist".split())
_OTHERS = frozenset("one_hot unique any to long floordiv div invert".split())
_LIMITS = "what it computes depends on how many tokens an expert has"
_MOST_ELEMENTS = 2**22  # of a shrunk weight


def _against_zero(compare: Any) -> Any:
    def method(self: int, other: Any) -> bool:
        is_zero = type(other) is int and other == 0
        return (
            compare(operator.index(self), 0) if is_zero else getattr(FreeSize, f"__{compare.__name__}__")(self, other)
        )

    return method


class Count(FreeSize):
    """Code may also ask whether it is 0."""

    __eq__, __gt__ = _against_zero(operator.eq), _against_zero(operator.gt)
    __hash__ = FreeSize.__hash__  # type: ignore[assignment]

    def __bool__(self) -> bool:  # type: ignore[override]
        return self > 0


def _as_numbers(index: Any) -> Any:
    if not isinstance(index, slice):
        return index
    return slice(*[each if each is None else operator.index(each) for each in (index.start, index.stop, index.step)])


def _is_cut(index: Any) -> bool:
    return isinstance(index, slice) and _as_numbers(index) != slice(None)


class IndexingRecorder(Recorder):
    moves = Recorder.moves | {"zeros", "new_zeros", "full_like", "index_select", "t", "mT"}
    analytic = Recorder.analytic | {"bmm", "mm", "index_add"}
    follows_loops = True

    def __init__(self, leaf: Any, experts: set[int]) -> None:
        super().__init__(leaf)
        self._experts = experts  # the sizes of dims that run over the experts
        self._growing: set[int] = set()  # the ids of tensors whose values grow with the number of tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = name_of(func), [each for each in flattened((args, kwargs)) if isinstance(each, Tensor)]
        is_known = name in self.moves or any(name in each for each in (_COUNTING, _COMPARING, _READING, _OTHERS))
        if not (is_known and tensors) or self._is_paused or any(each.is_floating_point() for each in tensors):
            return super().__torch_function__(func, types, args, kwargs)
        exact_args, exact_kwargs = mapped(self.exact, (args, kwargs or {}))
        grows = any(id(each) in self._growing for each in tensors)
        others = [each for each in flattened((exact_args[1:], exact_kwargs)) if not isinstance(each, Tensor)]
        is_cut = name in ("split", "narrow") or any(map(_is_cut, others))
        if is_cut or (grows and name in _COMPARING and others != [0]):
            raise Unrecognised(_LIMITS)
        result = func(*exact_args, **exact_kwargs)
        if name in _READING and not isinstance(result, Tensor):
            return mapped(lambda each: Count(each) if grows and type(each) is int else each, result)
        if name in _COUNTING:  # the positions in a vector over the experts are experts
            grows = name in ("sum", "bincount") or not (tensors[0].ndim == 1 and len(tensors[0]) in self._experts)
        for each in flattened(result):
            if isinstance(each, Tensor):
                self._exact[id(each)] = each, each.double() if each.is_floating_point() else each
                self._growing |= {id(each)} if grows and each.dtype is not torch.bool else set()
        return result

    def _inspect(self, name: str, args: Any, kwargs: Any) -> None:
        if name.startswith(("clamp", "clip")) and any(isinstance(each, FreeSize) for each in flattened((args, kwargs))):
            raise Unrecognised("it has a limit that depends on a size")
        if name in ("getitem", "setitem"):  # the last dim of a vector may run over the tokens too
            index = [_as_numbers(each) for each in (args[1] if isinstance(args[1], tuple) else args[1:2])]
            args = (args[0], tuple(index))
            if args[0].ndim == 1 and any(map(_is_cut, index)):
                raise Unrecognised(_LIMITS)
        if name != "split" or not all(isinstance(each, Count) for each in flattened(args[1:2])):
            super()._inspect(name, args, kwargs)

    def _size(self, name: str, x: Tensor, dim: int | None = None) -> Any:
        sizes = [each if each in self._experts else Count(each) for each in x.shape]
        if name == "len":  # Python makes a plain int of it
            return sizes[0] if type(sizes[0]) is int else super()._size(name, x)
        return Count(x.numel()) if name == "numel" else torch.Size(sizes) if dim is None else sizes[dim]


class Miniature:
    """A module's stacked weights with all their experts, but with short rows in the same proportions."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self.experts = {shape[0] for shape in shapes}
        widths = {size for shape in shapes for size in shape[1:]}
        unit = max(math.gcd(*widths) // 4, 1) if math.gcd(*widths) % 4 == 0 else math.gcd(*widths)
        small = {size: size // unit for size in widths}
        # An attribute that equals the number of experts is taken for that.
        self.shrunk = {size: less for size, less in small.items() if less != size and size not in self.experts}
        self.widths = small
        if any(math.prod(self.shape(shape)) > _MOST_ELEMENTS for shape in shapes):
            raise Unrecognised("its experts are too large to trace")

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:1], *[self.widths.get(size, size) for size in shape[1:]])

    def tokens(self, least: int) -> int:
        """A number of them that is not mistaken for that of the experts."""
        return next(each for each in range(least, least + 3) if each not in self.experts)

    def trace(self, specimen: Specimen, given: dict[str, Example | None], *args: Any, **options: Any) -> Trace:
        tensors = {name: given.get(name, Example(shape)) for name, shape in specimen.tensors.items()}
        tensors = {name: each and each._replace(shape=self.shape(each.shape)) for name, each in tensors.items()}
        recorder = functools.partial(IndexingRecorder, experts=self.experts)
        return trace(specimen, *args, tensors=tensors, shrunk=self.shrunk, make_recorder=recorder, **options)
