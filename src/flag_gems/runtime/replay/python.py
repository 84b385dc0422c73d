"""Replays plans from Python: for every vendor, and wherever the native replay cannot be built.

Each line of `PythonReplay.kernel` and `_Replay.run` is paid for on every call, so they favour speed over layering.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.adapters.triton_private import HostDescriptor
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.declines import Decline, Invalid, NotOurs, StillCompiling
from flag_gems.runtime.devices.driver import STREAM, Driver
from flag_gems.runtime.dispatch.stock import OVERLAP
from flag_gems.runtime.observe import record
from flag_gems.runtime.observe.counters import tally
from flag_gems.runtime.planning import ambient, plan
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.describe import describe, leaves
from flag_gems.runtime.planning.handover import HandOver, hand_over
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.overlaps import ExtentCheck
from flag_gems.runtime.planning.plan import Plan
from flag_gems.runtime.planning.planner import MOST_KEYS, MOST_PLANS_PER_KEY, Planning
from flag_gems.runtime.planning.schema import Role, Schema

Fallback = Callable[[Sequence[Any], Decline], Any]

_CAPTURING = NotOurs("the generator's state cannot be reserved from Python during graph capture")
_INFERENCE = Invalid("a write to an inference tensor outside inference mode")
_AGAIN = object()  # the result of a plan that only resized


class PythonReplay:
    """The plan cache of one overload. `kernel` is the function to register with the dispatcher."""

    _cached_keys = 0
    _instances: list[PythonReplay] = []
    # Sees each call before it is planned, and may refuse it. While there is one, no plan is cached.
    observer: Callable[[Planning, tuple[Any, ...], Call], None] | None = None

    def __init__(self, planning: Planning, fallback: Fallback) -> None:
        self.planning = planning
        self.fallback = fallback
        self.plans: dict[tuple[Any, ...], tuple[_Replay, ...]] = {}
        self.kernel = self._make_kernel()
        self._instances.append(self)

    @classmethod
    def forget_all(cls) -> None:
        for each in cls._instances:
            each.plans.clear()
        cls._cached_keys = 0

    def _make_kernel(self) -> Callable[..., Any]:
        schema, plans, miss = self.planning.schema, self.plans, self._miss
        roles, defaults, bind = tuple(map(int, schema.roles)), schema.defaults, schema.bind
        add_rest = _key_adder(schema)
        tensor_role = -1 if schema.receives_lazy_bits else int(Role.TENSOR)
        number_role, tensor_type = int(Role.NUMBER), torch.Tensor

        @torch_private.hidden_from_compiler
        def kernel(*args: Any, **kwargs: Any) -> Any:
            args = bind(args, kwargs) if kwargs else args + defaults[len(args) :]
            parts: list[Any] = []
            values: list[Any] = []  # by operand index: each tensor's address, each number
            for role, value in zip(roles, args):
                if role == tensor_role and type(value) is tensor_type:
                    address = value.data_ptr()
                    values.append(address)
                    parts += (value.dtype, value.shape, value.stride(), value.get_device(), not address & 15)
                elif role == number_role and (value == 1 or type(value) is float):
                    values.append(value)
                    parts.append(type(value))
                else:
                    add_rest(role, value, parts, values)
            key = tuple(parts)
            for replay in plans.get(key, ()):
                if replay.holds is None or replay.holds(args, values):
                    break
            else:
                replay = miss(key, args)
            result = replay.run(args, values)
            if result is _AGAIN:
                positional, named = schema.unbind(args)
                return kernel(*positional, **named)
            return result

        return kernel

    def _miss(self, key: tuple[Any, ...], args: tuple[Any, ...]) -> _Replay:
        planning = self.planning
        with interrupts.deferred(), LOCK:
            call = describe(planning.schema, args, planning.driver.device_type)
            if observer := PythonReplay.observer:
                observer(planning, args, call)
            count, on_host = call.operand_count, set(call.host_values)
            replay = planning.plan(call, lambda made: _Replay(made, planning, count, on_host, self.fallback))
            if observer or replay.plan.is_transient:
                return replay
            if key not in self.plans:
                if PythonReplay._cached_keys >= MOST_KEYS:
                    self.forget_all()
                PythonReplay._cached_keys += 1 + len(key) // 32
            self.plans[key] = (replay, *self.plans.get(key, ())[: MOST_PLANS_PER_KEY - 1])
        return replay


def _key_adder(schema: Schema) -> Callable[[int, Any, list[Any], list[Any]], None]:
    """The general form of the key, for the arguments that `kernel` does not handle in line."""
    sees_bits = schema.receives_lazy_bits
    by_value, lists = int(Role.VALUE), (int(Role.TENSORS), int(Role.NUMBERS))

    def add(role: int, value: Any, parts: list[Any], values: list[Any]) -> None:
        if role == by_value or value is None:
            parts.append(tuple(value) if type(value) is list else value)
        elif isinstance(value, torch.Tensor):
            address = value.data_ptr()
            values.append(address)
            parts += (value.dtype, value.shape, value.stride(), value.get_device(), not address & 15)
            if sees_bits:
                parts.append(torch_private.lazy_bits(value))
        elif role in lists:
            parts.append(len(value))
            for item in value:
                add(-1, item, parts, values)
        else:
            values.append(value)
            is_huge = type(value) is int and value >= 2**63
            parts.append(value.device if isinstance(value, torch.Generator) else "uint64" if is_huge else type(value))

    return add


class _Replay:
    """One plan, arranged so that a launch's arguments are a single `itemgetter` over a list of values.

    That list holds the call's operands, the buffers' addresses, the stream, the constants, and the computed values.
    """

    def __init__(
        self, made: Plan, planning: Planning, operand_count: int, host_operands: set[int], fallback: Fallback
    ) -> None:
        self.plan = made
        self.schema = planning.schema
        self.driver: Driver = planning.driver
        self.fallback = fallback
        self.operand_count = operand_count
        self.tally = tally(planning.key)
        self.constants: list[Any] = []
        self.computed: list[Callable[[list[Any]], Any]] = []
        numbers = {g.operand_index for g in made.guards} | {
            operand_index
            for launch in made.launches
            for source, operand_index in launch.parameters
            if source in (plan.NUMBER_AS_FLOAT, plan.NUMBER_AS_INTEGER)
        }
        self.host_numbers = sorted(numbers & host_operands)
        self.extents = ExtentCheck(made.extents) if made.extents else None
        self.holds = self._make_check()
        self.launches = self._arrange_launches()
        self.run = self._make_run()

    def _make_check(self) -> Callable[[Sequence[Any], list[Any]], bool] | None:
        guards: tuple[Any, ...] = tuple(tuple(guard) for guard in dict.fromkeys(self.plan.guards))
        settings = tuple((ambient.READERS[name], value) for name, value in self.plan.ambient.items())
        host_numbers, read_host_numbers = self.host_numbers, self._read_host_numbers
        if isinstance(self.plan.decline, StillCompiling):
            deadline = time.monotonic() + StillCompiling.RETRY_SECONDS
            settings += ((lambda: time.monotonic() < deadline, True),)
        if not guards and not settings:
            return None

        def holds(args: Sequence[Any], values: list[Any]) -> bool:
            if host_numbers:
                read_host_numbers(args, values)
            for operand_index, low, high, inside in guards:
                if (low <= values[operand_index] <= high) is not inside:
                    return False
            for read, value in settings:
                if read() != value:
                    return False
            return True

        return holds

    def _read_host_numbers(self, args: Sequence[Any], values: list[Any]) -> None:
        operands = leaves(self.schema, args)
        for operand_index in self.host_numbers:
            values[operand_index] = operands[operand_index].item()

    def _arrange_launches(self) -> list[tuple[Callable[..., None], itemgetter[Any]]]:
        stream = self.operand_count + len(self.plan.buffers)

        def constant(value: Any) -> int:
            self.constants.append(value)
            return stream + len(self.constants)

        def computed(compute: Callable[[list[Any]], Any]) -> int:
            self.computed.insert(0, compute)
            return -len(self.computed) - 4  # counted from the end, before the four random words

        def position(source: int, what: Any) -> int:
            if source == plan.POINTER and what.byte_offset:
                return computed(lambda values: values[what.operand_index] + what.byte_offset)
            if source == plan.POINTER:
                return what.operand_index
            if source == plan.DESCRIPTOR:
                tensor = what.tensor
                layout = list(tensor.shape), list(tensor.strides), list(what.block)
                return computed(
                    lambda values: HostDescriptor(values[tensor.operand_index] + tensor.byte_offset, *layout)
                )
            if source == plan.RANDOM:
                return what - 4
            return constant(what) if source in (plan.INTEGER, plan.FLOAT) else what

        arranged = []
        for launch in self.plan.launches:
            function, head = self.driver.launcher(launch)
            positions = [stream if each is STREAM else constant(each) for each in head]
            arranged.append((function, itemgetter(*positions, *(position(*each) for each in launch.parameters))))
        return arranged

    def _make_run(self) -> Callable[[Sequence[Any], list[Any]], Any]:
        made, driver = self.plan, self.driver
        if isinstance(made.decline, HandOver):
            return lambda args, values: hand_over(self.schema.key, args)
        if (decline := made.decline) is not None:
            return lambda args, values: self.fallback(args, decline)
        if made.resize is not None:
            return self._resize
        is_simple = len(made.buffers) == len(made.launches) == len(made.results) == 1 and not self.schema.written
        if not is_simple or made.random or self.computed or self.host_numbers or made.buffers[0].on_host:
            return self._run_any
        if made.results[0].__class__ is not TensorSpec or made.results[0].operand_index != self.operand_count:
            return self._run_any
        shape, strides, dtype = made.buffers[0].shape, made.buffers[0].strides, made.buffers[0].dtype
        (launch, select), constants, counted, index = self.launches[0], self.constants, self.tally, made.device_index
        allocate, current_device, current_stream = driver.allocate, driver.current_device, driver.current_stream

        def run_one(args: Sequence[Any], values: list[Any]) -> Any:
            if current_device() != index or record.active:
                return self._run_any(args, values)
            out = allocate(shape, strides, dtype)
            values += (out.data_ptr(), current_stream(index), *constants)
            launch(*select(values))
            counted.python += 1
            return out

        return run_one

    def _resize(self, args: Sequence[Any], values: list[Any]) -> Any:
        assert self.plan.resize is not None
        operand_index, shape, strides = self.plan.resize
        leaves(self.schema, args)[operand_index].resize_(shape).as_strided_(shape, strides)
        return _AGAIN

    def _run_any(self, args: Sequence[Any], values: list[Any]) -> Any:
        made, driver = self.plan, self.driver
        index = made.device_index
        if driver.current_device() != index:
            with driver.device_guard(index):
                return self._run_any(args, values)
        for written, written_bytes, other, other_bytes, may_coincide in made.overlaps:
            gap = values[other] - values[written]
            if -other_bytes < gap < written_bytes and (gap or not may_coincide):
                return self.fallback(args, OVERLAP)
        if self.extents and self.extents.overlap(values):
            return self.fallback(args, OVERLAP)
        operands = leaves(self.schema, args)
        if self.extents and not torch.is_inference_mode_enabled():
            if any(operands[i].is_inference() for i in made.bumps):
                return self.fallback(args, _INFERENCE)
        if self.host_numbers:
            self._read_host_numbers(args, values)
        for buffer in made.buffers:
            allocate = torch_private.empty_strided_cpu if buffer.on_host else driver.allocate
            operands.append(allocate(buffer.shape, buffer.strides, buffer.dtype))
            values.append(operands[-1].data_ptr())
        random: tuple[int, ...] | None = (0, 0, 0, 0)
        if made.random:
            operand_index, increment = made.random
            random = driver.reserve_random(
                operands[operand_index] if operand_index >= 0 else driver.default_generator(index), increment
            )
        if random is None:
            return self.fallback(args, _CAPTURING)
        values += (driver.current_stream(index), *self.constants, *[each(values) for each in self.computed], *random)
        for launch, select in self.launches:
            launch(*select(values))
        if made.bumps:
            torch_private.bump_versions([operands[operand_index] for operand_index in made.bumps])
        record.count(self.tally)
        return result_of(made, operands)


def result_of(made: Plan, operands: list[Any]) -> Any:
    """What the op returns. `operands` are the call's and the plan's buffers."""
    results = tuple([_result(each, operands) for each in made.results])
    return results[0] if len(results) == 1 else results or None


def _result(described: Any, operands: list[Any]) -> Any:
    if type(described) is TensorSpec:
        return operands[described.operand_index]
    if type(described) is list:
        return [_result(each, operands) for each in described]
    return described
