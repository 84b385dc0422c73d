"""Turns a launch's arguments into flat run-time parameters and the signature that selects a compiled variant.

The rules differ from `kernel[grid](...)` in three ways: a float is float64; an integer is specialised on being 1 or
a multiple of 8, which is enough for 16-byte loads of half types; and `do_not_specialize` reaches into tuples.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from flag_gems.runtime.declines import NotOurs, Unsupported
from flag_gems.runtime.planning import plan
from flag_gems.runtime.planning.dtypes import TRITON_NAMES
from flag_gems.runtime.planning.operands import Descriptor, Int64, Multiple, Number, Opaque, RandomWord, TensorSpec
from flag_gems.runtime.planning.plan import INTEGER, POINTER

_POINTERS = {dtype: (f"*{name}", f"*{name}:16") for dtype, name in TRITON_NAMES.items()}
_INT32_LIMIT = 2**31


class Constant(NamedTuple):
    """A compile-time value in a signature."""

    value: Any
    kind: type  # True, 1 and 1.0 are equal in Python, but compile differently


class Variant(NamedTuple):
    """One compilation of a kernel.

    Each entry of `signature` is a `Constant`, a Triton type name with an optional `:divisor`, or a tuple of entries.
    """

    kernel: Any
    name: str
    signature: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]


_ONE = Constant(1, int)
_LEAVES = frozenset({Constant, Descriptor, Int64, Multiple, Opaque, RandomWord})  # tuples that are one value
_new: Any = tuple.__new__  # a third of the time of a NamedTuple's own constructor


def lower(value: Any, specialise: bool, parameters: list[plan.Parameter]) -> Any:
    """Append the run-time parts of `value` to `parameters`, and return its entry in the signature."""
    kind = value.__class__  # a symbolic size gives `int`
    if kind is TensorSpec:
        if value.on_host:
            raise NotOurs("an operand is on the CPU")
        if value.dtype not in _POINTERS:
            raise Unsupported(f"dtype {value.dtype}")
        parameters.append((POINTER, value))
        return _POINTERS[value.dtype][specialise and value.aligned]
    if kind is int:
        if specialise and value == 1:
            return _ONE
        parameters.append((INTEGER, value))
        if -_INT32_LIMIT <= value < _INT32_LIMIT:
            return "i32:8" if specialise and not value & 7 else "i32"
        return "i64:8" if specialise and not value & 7 else "i64"
    if kind not in _LEAVES and isinstance(value, (tuple, list)):  # a NamedTuple keeps its field names in the kernel
        entries = []
        for item in value:
            entries.append(item if type(item) is Constant else lower(item, specialise, parameters))
        return _new(tuple if kind is list else kind, entries)
    if kind is Opaque:
        return lower(value.value, False, parameters)
    if kind is Number:
        parameters.append((plan.NUMBER_AS_FLOAT if value.is_float else plan.NUMBER_AS_INTEGER, value.operand_index))
        return "fp64" if value.is_float else "i64"
    if kind is Constant:
        return value
    if kind is float:
        parameters.append((plan.FLOAT, value))
        return "fp64"
    if kind is Int64:
        parameters.append((INTEGER, value.value))
        return "i64"
    if kind is Multiple:
        assert value.value % value.of == 0
        return f"{lower(value.value, False, parameters)}:{value.of}"
    if kind is RandomWord:
        parameters.append((plan.RANDOM, value.position))
        return "i64"
    if kind is Descriptor:
        parameters.append((plan.DESCRIPTOR, value))
        return _descriptor_type(value.tensor.dtype, tuple(value.block), value.layout and repr(value.layout))
    return _new(Constant, (value, kind))


@functools.cache
def _descriptor_type(dtype: Any, block: tuple[int, ...], layout: str | None) -> str:
    return f"tensordesc<{TRITON_NAMES[dtype]}{list(block)}{f',{layout}' if layout else ''}>"


def constant(value: Any) -> Constant:
    """Make `value` a compile-time constant where the parameter's annotation cannot: inside a tuple."""
    return _new(Constant, (value, value.__class__))


def runtime_types(signature: tuple[Any, ...]) -> list[str]:
    """The Triton type of each flat parameter."""
    types = []
    for entry in signature:
        if isinstance(entry, str):
            types.append(split_type(entry)[0])
        elif not isinstance(entry, Constant):
            types += runtime_types(entry)
    return types


def split_type(entry: str) -> tuple[str, int]:
    """A signature's type name, and what the value is a multiple of."""
    name, _, divisor = entry.rpartition(":")
    return (name, int(divisor)) if divisor.isdigit() else (entry, 1)
