"""An operator's schema, read once into what planning and replay need."""

from __future__ import annotations

import enum
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private


class Role(enum.IntEnum):
    """How an argument enters the cache key. Any of them may be None."""

    VALUE = 0  # by value: integers, flags, strings, dtypes, devices and lists of those
    TENSOR = 1  # by metadata, or like NUMBER if a Python number stands in for it
    NUMBER = 2  # by type
    TENSORS = 3
    NUMBERS = 4
    GENERATOR = 5


_ROLES = {
    "Tensor": Role.TENSOR,
    "number": Role.NUMBER,
    "float": Role.NUMBER,
    "List[Tensor]": Role.TENSORS,
    "List[Optional[Tensor]]": Role.TENSORS,
    "List[number]": Role.NUMBERS,
    "Generator": Role.GENERATOR,
}

# Schemas and the C++ stack hold these enums as integers; Python kernels receive objects.
DTYPE_CODES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    8: torch.complex32,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    26: torch.float8_e4m3fnuz,
    27: torch.uint16,
    28: torch.uint32,
    29: torch.uint64,
}
ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": DTYPE_CODES,
    "Layout": {0: torch.strided},
    "MemoryFormat": dict(
        enumerate((torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d))
    ),
}


def _type_name(argument: Any) -> str:
    name = str(argument.real_type)
    return name[len("Optional[") : -1] if name.startswith("Optional[") else name


def _default(argument: Any, type_name: str) -> Any:
    value = argument.default_value
    return ENUMS[type_name][value] if type_name in ENUMS and value is not None else value


class Schema:
    def __init__(self, key: str) -> None:
        overload = torch_private.find_overload(key)
        if overload is None:
            raise ValueError(f"{key!r} is not an operator of this PyTorch")
        schema = torch_private.schema_of(overload)
        arguments = schema.arguments
        self.key = key
        self.overload = overload
        self.names = tuple(a.name for a in arguments)
        self.types = tuple(_type_name(a) for a in arguments)
        self.roles = tuple(_ROLES.get(name, Role.VALUE) for name in self.types)
        self.defaults = tuple(_default(a, name) for a, name in zip(arguments, self.types))
        self.required = tuple(not a.has_default_value() for a in arguments)
        self.positional = sum(not a.kwarg_only for a in arguments)
        self.returns = tuple(str(r.type) for r in schema.returns)
        self.written = tuple(i for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write)
        self.inputs = sum(not a.is_out for a in arguments)  # `out=` arguments come last
        name = key.partition(".")[0]
        self.in_place = self.written[:1] == (0,) and (name.endswith("_") and not name.startswith("__") or "__i" in name)
        self.receives_lazy_bits = torch_private.receives_lazy_bits(key)
        self.is_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
        # The arguments that receive the results, if the caller supplies them.
        self.destinations = (0,) if self.in_place else tuple(range(self.inputs, len(arguments)))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Every argument, in the schema's order."""
        given = len(args)
        return args + tuple([kwargs.get(n, d) for n, d in zip(self.names[given:], self.defaults[given:])])

    def defaults_after(self, given: int) -> tuple[Any, ...]:
        """What completes a stored call of `given` arguments, if the op has since gained optional ones."""
        return () if any(self.required[given:]) else self.defaults[given:]

    def unbind(self, arguments: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `bind`."""
        split = self.positional
        return tuple(arguments[:split]), dict(zip(self.names[split:], arguments[split:]))
