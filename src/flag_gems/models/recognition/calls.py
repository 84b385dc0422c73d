"""What a real call has in common with a trace, and the verdict for each kind of call, found when it first occurs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.models.patching import is_ours
from flag_gems.models.recognition.recording import mapped
from flag_gems.models.recognition.sizes import Unrecognised, leading_sizes
from flag_gems.models.recognition.specimen import SPECIMENS, Specimen
from flag_gems.models.recognition.tracing import Example, Trace, isolated, trace
from flag_gems.runtime import device
from flag_gems.runtime.adapters.torch_private import constant_for_compiler

_TENSOR, _LIST = "<tensor>", "<list>"


class Kind(NamedTuple):
    """A tensor, less the sizes of its leading dims."""

    dtype: torch.dtype
    ndim: int
    width: int
    transposed: bool = False

    def example(self) -> Example:
        return Example((*leading_sizes(self.ndim - 1), self.width), self.dtype, self.transposed)


class Call(NamedTuple):
    """All that a verdict may depend on, besides the specimen."""

    args: tuple[Any, ...]  # with a `Kind` for each tensor
    kwargs: dict[str, Any] = {}
    tensors: dict[str, Example | None] = {}
    training: bool = False

    @property
    def kinds(self) -> list[Kind]:
        found: list[Any] = []
        mapped(found.append, self[:2])
        return [each for each in found if isinstance(each, Kind)]

    def trace(self, specimen: Specimen, example: Callable[[Kind], Example] = Kind.example) -> Trace:
        args, kwargs = mapped(lambda each: example(each) if isinstance(each, Kind) else each, self[:2])
        return trace(specimen, *args, kwargs=kwargs, training=self.training, tensors=self.tensors)


Matcher = Callable[[Specimen, Call], Any]


def _describe(values: Any, tensors: list[Tensor]) -> Any:
    """Plain tuples, which are cheap to make and to hash. None if a trace cannot stand for one of the values."""
    described: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            if not (is_ours(value) and value.ndim and value.layout is torch.strided and not value.is_nested):
                return None
            tensors.append(value)
            transposed = value.ndim == 4 and not value.is_contiguous() and bool(value.stride(1) < value.stride(2))
            described.append((_TENSOR, value.dtype, value.ndim, operator.index(value.shape[-1]), transposed))
        elif type(value) is tuple and (inner := _describe(value, tensors)) is not None:
            described.append(inner)
        elif type(value) is list and all(type(each) is int for each in value):  # such as M-RoPE's sections
            described.append((_LIST, *map(operator.index, value)))
        elif type(value) is int and abs(value) < 5:  # such as a dim
            described.append(operator.index(value))
        elif value is None or type(value) in (bool, str):
            described.append(value)
        else:
            return None
    return tuple(described)


def _kinds(described: Any) -> Any:
    if type(described) is not tuple:
        return described
    if described[:1] == (_LIST,):
        return list(described[1:])
    return Kind(*described[1:]) if described[:1] == (_TENSOR,) else tuple(map(_kinds, described))


def verdict(matcher: Matcher, specimen: Specimen, call: Call) -> Any:
    """What the matcher makes of the call, or the reason why nothing."""
    key = (matcher, repr(call))
    if key not in specimen.verdicts:
        specimen.verdicts[key] = isolated(matcher, specimen, call)
    return specimen.verdicts[key]


@constant_for_compiler
def _look_up(matcher: Matcher, specimen_name: str, key: tuple[Any, ...]) -> Any:
    specimen = SPECIMENS[specimen_name]
    found = specimen.verdicts.get((matcher, key), Unrecognised)
    if found is Unrecognised:
        args, names, values, own, training = key
        tensors = {name: each and Example(*each) for name, each in zip(specimen.tensors, own)}
        found = verdict(matcher, specimen, Call(_kinds(args), dict(zip(names, _kinds(values))), tensors, training))
        found = specimen.verdicts[matcher, key] = None if isinstance(found, str) else found
    return found


def match_call(
    matcher: Matcher, specimen: Specimen, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[Tensor]]:
    """The verdict on a real call, or None if the model's own code must run, and the tensors among the arguments."""
    tensors: list[Tensor] = []
    described, values = _describe(args, tensors), _describe(kwargs.values(), tensors) if kwargs else ()
    if described is None or values is None or not specimen.holds(module):
        return None, tensors
    if specimen.asks_for_autocast and torch.is_autocast_enabled(device.name):
        return None, tensors
    own = []
    for name in specimen.tensors:
        tensor = getattr(module, name, None)
        if tensor is not None and not is_ours(tensor):
            return None, tensors
        own.append(None if tensor is None else (tuple(map(operator.index, tensor.shape)), tensor.dtype))
    key = (described, tuple(kwargs), values, tuple(own), module is not None and module.training)
    return _look_up(matcher, specimen.name, key), tensors
