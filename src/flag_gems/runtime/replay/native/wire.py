"""The two formats between Python and C++, both arrays of int64: a call's key (key.h) and its plan (plan.h)."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declines import NotOurs, StillCompiling, Unsupported
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.observe.counters import tally
from flag_gems.runtime.planning import ambient, describe
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.dtypes import REAL, TRITON_NAMES
from flag_gems.runtime.planning.handover import HandOver
from flag_gems.runtime.planning.operands import Descriptor, GeneratorSpec, Number, TensorSpec
from flag_gems.runtime.planning.plan import DESCRIPTOR, FLOAT, INTEGER, POINTER, RANDOM, Launch, Plan
from flag_gems.runtime.planning.schema import DTYPE_CODES, ENUMS, Role, Schema
from flag_gems.runtime.planning.symbolic import as_float, as_word

_NONE, _TENSOR, _BOOL_NUMBER, _INT_NUMBER, _FLOAT_NUMBER, _ODD_NUMBER, _GENERATOR = range(7)
_LIST, _BOOL, _INT, _FLOAT, _STRING, _DEVICE = range(7, 13)
_ALIGNED, _LAZY, _ON_HOST, _ELSEWHERE = (1 << bit for bit in range(16, 20))
_RUN, _RESIZE, _DECLINE, _UNSUPPORTED, _HAND_OVER, _STILL_COMPILING = range(6)
_MOST_DESCRIPTORS = 16

_CODES = {dtype: code for code, dtype in DTYPE_CODES.items()}
_AMBIENT_BITS = {name: 1 << position for position, name in enumerate(ambient.READERS)}


def decode_call(schema: Schema, key: list[int], numbers: list[int], device_type: str) -> Call:
    """The counterpart of `describe.describe`, from a key and the number in each operand."""
    call = Call()
    at = 0

    def argument(role: Role, type_name: str) -> Any:
        nonlocal at
        word = key[at]
        tag, payload = word & 0xFF, word >> 8
        at += 1
        if tag == _NONE:
            return None
        if tag <= _GENERATOR:
            operand_index = call.operand_count
            call.operand_count += 1
            if tag != _TENSOR:
                return _number_or_generator(call, tag, payload, operand_index, numbers[operand_index])
            rank = word >> 40
            at += 2 * rank
            dtype = _dtype(call, payload & 0xFF)
            shape, strides = tuple(key[at - 2 * rank : at - rank]), tuple(key[at - rank : at])
            tensor = TensorSpec(
                operand_index, shape, strides, dtype, word & _ALIGNED != 0, word & (_ON_HOST | _ELSEWHERE) != 0
            )
            if word & (_LAZY | _ON_HOST | _ELSEWHERE):
                _note_unusual(call, tensor, word, numbers[operand_index])
            if not tensor.on_host:
                call.on_device((word >> 24 & 0xFFFF) - 1)
            return tensor
        if tag == _LIST:
            items = [argument(role, "") for _ in range(payload)]
            return tuple(items) if role is Role.VALUE else items
        if tag == _BOOL:
            return payload != 0
        if tag == _DEVICE:
            index = (payload >> 8) - 1  # planners only ask whether it is ours
            if not payload & 1:
                return torch.device("meta" if device_type == "cpu" else "cpu")
            return torch.device(device_type, index) if index >= 0 else torch.device(device_type)
        if tag == _STRING:
            at += payload
            return bytes(key[at - payload : at]).decode()
        at += 1
        value = key[at - 1]
        if type_name in ENUMS:
            return _dtype(call, value) if type_name == "ScalarType" else ENUMS[type_name].get(value, "another")
        return value if tag == _INT else as_float(value)

    call.arguments = list(map(argument, schema.roles, schema.types))
    return call


def _dtype(call: Call, code: int) -> torch.dtype:
    dtype = DTYPE_CODES.get(code)
    if dtype not in TRITON_NAMES:
        describe.refuse_dtype(call, dtype)
    return dtype or torch.uint8


def _number_or_generator(call: Call, tag: int, payload: int, operand_index: int, number: int) -> Any:
    if tag == _INT_NUMBER:
        return Number(operand_index, torch.int64, number, call.guards)
    if tag == _FLOAT_NUMBER:
        return Number(operand_index, torch.float64, as_float(number), call.guards)
    if tag == _GENERATOR:
        return GeneratorSpec(operand_index, payload != 0)
    if tag == _ODD_NUMBER:
        call.refusal = Unsupported(describe.ODD_NUMBER)
    return Number(operand_index, torch.bool, number != 0, call.guards)


def _note_unusual(call: Call, tensor: TensorSpec, word: int, number: int) -> None:
    if word & _ELSEWHERE:
        call.refusal = NotOurs(describe.ELSEWHERE)
    elif word & _LAZY:
        call.refusal = Unsupported(describe.LAZY_BITS)
    elif not tensor.shape and tensor.dtype in REAL:
        call.host_values[tensor.operand_index] = as_float(number) if tensor.dtype.is_floating_point else number


@functools.lru_cache(maxsize=256)
def _bounds(low: float, high: float) -> tuple[int, ...]:
    """For an integer, and for a float."""
    first, last = max(low, -(2**63)), min(high, 2**63 - 1)
    integers = (math.ceil(first), math.floor(last)) if first <= last else (1, 0)
    return (*integers, as_word(float(low)), as_word(float(high)))


def encode_plan(key: str, plan: Plan, driver: Driver) -> list[int]:
    decline, resize = plan.decline, plan.resize
    outcome = _UNSUPPORTED if isinstance(decline, Unsupported) else _DECLINE if decline else _RESIZE if resize else _RUN
    if isinstance(decline, HandOver):
        outcome, decline = _HAND_OVER, None
    elif isinstance(decline, StillCompiling):
        outcome = _STILL_COMPILING
    counted = tally(key, None if decline is None else str(decline))
    words = [outcome, counted.address, sum([_AMBIENT_BITS[name] for name in plan.ambient]), len(plan.guards)]
    for operand_index, low, high, inside in plan.guards:
        words += (operand_index, inside, *_bounds(low, high))
    words += (plan.device_index, len(plan.overlaps))
    for overlap in plan.overlaps:
        words += overlap
    words.append(len(plan.extents))
    for extent in plan.extents:
        words += extent
    buffers = [TensorSpec(0, resize.shape, resize.strides, torch.uint8)] if resize else plan.buffers
    words.append(len(buffers))
    for buffer in buffers:
        rank = len(buffer.shape)
        words += (_CODES[buffer.dtype], buffer.on_host, rank, *buffer.shape, rank, *buffer.strides)
    words.append(resize.operand_index if resize else 0)
    if plan.random:
        default = torch_private.generator_address(driver.default_generator(plan.device_index))
        words += (3, plan.random[0], default, plan.random[1])
    else:
        words.append(0)
    words.append(len(plan.launches))
    for launch in plan.launches:
        _encode_launch(launch, driver, words)
    words += (len(plan.bumps), *plan.bumps, len(plan.results))
    for result in plan.results:
        if type(result) is TensorSpec:
            words += (1, 1, result.operand_index)
        elif type(result) is list:
            words += (2, len(result), *[each.operand_index for each in result])
        else:
            words += (0, 0) if result is None else (3, 1, result)
    return words


def _encode_launch(launch: Launch, driver: Driver, words: list[int]) -> None:
    kernel = launch.kernel
    if not kernel.native_words:
        kernel.native_words = driver.native_kernel(kernel)
    parameters: list[int] = []
    descriptors: list[Descriptor] = []
    for source, what in launch.parameters:
        if source == POINTER:
            parameters += (source, what.operand_index, what.byte_offset)
        elif source == INTEGER or source == RANDOM:
            parameters += (source, 0, what)
        elif source == FLOAT:
            parameters += (source, 0, as_word(what))
        elif source == DESCRIPTOR:
            descriptors.append(what)
            parameters += (source, what.tensor.operand_index, what.tensor.byte_offset)
            for value in (*what.tensor.shape, *what.tensor.strides):
                parameters += (INTEGER, 0, value)
        else:
            parameters += (source, what, 0)
    # Every compiled kernel ends with two pointers: the compiler's scratch and the profiler's.
    parameters += (POINTER, launch.scratch.operand_index, 0) if launch.scratch else (INTEGER, 0, 0)
    words += (len(kernel.native_words), *kernel.native_words, 3, *launch.grid, len(parameters) // 3 + 1)
    words += parameters
    words += (INTEGER, 0, 0, len(descriptors))
    if len(descriptors) > _MOST_DESCRIPTORS:
        raise Unsupported("too many tensor descriptors")
    for position, descriptor in enumerate(descriptors):
        described = driver.native_descriptor(kernel, position, descriptor)
        words += (len(described), *described)
