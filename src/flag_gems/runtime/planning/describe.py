"""Describes a call's Python arguments to planners."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declines import ComplexOperand, NotOurs, Unsupported
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.dtypes import COMPLEX, REAL, TRITON_NAMES, dtype_name
from flag_gems.runtime.planning.operands import GeneratorSpec, Number, TensorSpec
from flag_gems.runtime.planning.schema import Role, Schema

LAZY_BITS = "a negative view, or a zero, named or freed tensor"
ODD_NUMBER = "a complex or unsigned 64-bit number"
ELSEWHERE = "an operand is on another kind of device"

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def describe(schema: Schema, arguments: Sequence[Any], device_type: str, pretend: bool = False) -> Call:
    """With `pretend`, every tensor counts as being on device 0, so that CPU or meta tensors can stand in."""
    call = Call()

    def leaf(value: Any) -> Any:
        if value is None:
            return None
        operand_index = call.operand_count
        call.operand_count += 1
        if isinstance(value, torch.Generator):
            return GeneratorSpec(operand_index, pretend or value.device.type == device_type)
        if not isinstance(value, torch.Tensor):
            if type(value) not in _NUMBER_TYPES or (type(value) is int and value >= 2**63):
                call.refusal = Unsupported(ODD_NUMBER)
            return Number(operand_index, _NUMBER_TYPES.get(type(value), torch.float64), value, call.guards)
        on_host = not pretend and value.device.type != device_type
        if not on_host:
            call.on_device(0 if pretend else value.get_device())
        elif not value.is_cpu:
            call.refusal = NotOurs(ELSEWHERE)
        if value.dtype not in TRITON_NAMES:
            refuse_dtype(call, value.dtype)
        elif schema.receives_lazy_bits and torch_private.lazy_bits(value):
            call.refusal = Unsupported(LAZY_BITS)
        elif on_host and value.is_cpu and not value.ndim and value.dtype in REAL:
            call.host_values[operand_index] = value.item()
        address = value.storage_offset() * value.itemsize if pretend else value.data_ptr()
        return TensorSpec(operand_index, tuple(value.shape), value.stride(), value.dtype, not address & 15, on_host)

    for role, value in zip(schema.roles, arguments):
        if role is Role.VALUE:
            if isinstance(value, torch.dtype) and value not in TRITON_NAMES:
                call.refusal = Unsupported(f"dtype {dtype_name(value)}")
            if pretend and isinstance(value, torch.device):
                value = torch.device(device_type, 0)
            call.arguments.append(tuple(value) if isinstance(value, list) else value)
        elif value is not None and role in (Role.TENSORS, Role.NUMBERS):
            call.arguments.append([leaf(item) for item in value])
        else:
            call.arguments.append(leaf(value))
    return call


def refuse_dtype(call: Call, dtype: torch.dtype | None) -> None:
    """An op may overrule `ComplexOperand`, so that must never hide another refusal."""
    reason = f"dtype {dtype_name(dtype)}" if dtype else "an unusual dtype"
    call.refusal = (call.refusal or ComplexOperand(reason)) if dtype in COMPLEX else Unsupported(reason)


def leaves(schema: Schema, arguments: Sequence[Any]) -> list[Any]:
    """The tensors, numbers and generator of a call, indexed by operand index."""
    found: list[Any] = []
    for role, value in zip(schema.roles, arguments):
        if role is Role.VALUE or value is None:
            continue
        if role is Role.TENSORS or role is Role.NUMBERS:
            found += [item for item in value if item is not None]
        else:
            found.append(value)
    return found
