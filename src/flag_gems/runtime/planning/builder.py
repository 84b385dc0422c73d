"""`PlanBuilder`: the first argument of every planner."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.configs.data import Tuning
from flag_gems.runtime.configs.unmeasured import UNMEASURED, is_compute_bound
from flag_gems.runtime.declines import Invalid, NotOurs, Routed, Unsupported
from flag_gems.runtime.devices.capabilities import Capabilities, StockConventions
from flag_gems.runtime.devices.driver import Driver, Hardware
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.operands import (
    GeneratorSpec,
    Number,
    RandomState,
    RandomWord,
    Shape,
    TensorSpec,
    contiguous_strides,
)
from flag_gems.runtime.planning.plan import Launch, Parameter, Plan, Resize
from flag_gems.runtime.planning.schema import Schema
from flag_gems.runtime.planning.variants import Variant, constant, lower

STOCK_IS_FASTER = "stock is faster"

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_RANDOM_STATE = RandomState(*map(RandomWord, range(4)))

can_cast = functools.cache(torch.can_cast)


class _Signature(NamedTuple):
    kernel: Any  # held so that its id is never reused
    parameters: tuple[triton_private.KernelParameter, ...]
    names: tuple[str, ...]
    defaults: tuple[Any, ...]


_signatures: dict[int, _Signature] = {}  # by the kernel's id


class NeedsResize(Exception):
    """Ends planning early: the call is planned again once its `out=` tensor has a size."""


class Call:
    """A call as planners see it. Each replay fills one from its own view of the arguments."""

    __slots__ = ("arguments", "operand_count", "guards", "host_values", "device_index", "refusal")

    def __init__(self) -> None:
        self.arguments: list[Any] = []
        self.operand_count = 0
        self.guards: list[Any] = []
        self.host_values: dict[int, Any] = {}  # of the 0-dim CPU tensors, by operand index
        self.device_index: int | None = None
        self.refusal: Exception | None = None  # a decline that applies whatever the op

    def on_device(self, index: int) -> None:
        if self.device_index is None:
            self.device_index = index
        elif self.device_index != index:
            self.refusal = NotOurs("operands are on different devices")


class PlanBuilder:
    """Collects the buffers and launches of one plan, and answers a planner's questions about its surroundings."""

    __slots__ = (
        *("schema", "plan", "staged", "elementwise", "interleaved"),
        *("_call", "_driver", "_tuning", "_routes", "_destinations", "_winner", "_is_unmeasured"),
    )

    def __init__(self, schema: Schema, call: Call, plan: Plan, driver: Driver, tuning: Tuning, routes: bool) -> None:
        self.schema = schema
        self.plan = plan
        self.staged: list[tuple[TensorSpec, TensorSpec]] = []  # (destination, the buffer to copy into it at the end)
        self.elementwise = False  # set it if a written operand may be the very same tensor as another operand
        self.interleaved: tuple[TensorSpec, ...] = ()  # written operands that may be slices of one tensor
        self._call = call
        self._driver = driver
        self._tuning = tuning
        self._routes = routes
        store = tuning.stores.get(plan.device_index) or tuning.store(driver, plan.device_index)
        self._winner = store.find(schema.key, call.arguments, plan.ambient) if schema.key in store.winners else None
        self._is_unmeasured = not (tuning.wins_everywhere or self._winner) and is_compute_bound(schema.key)
        self._destinations: list[TensorSpec] = []  # the next one last
        for position in reversed(schema.destinations):
            given = call.arguments[position]
            self._destinations += given[::-1] if type(given) is list else [given]

    @property
    def device_type(self) -> str:
        return self._driver.device_type

    @property
    def capabilities(self) -> Capabilities:
        """What the compiler and the device can run."""
        return self._driver.capabilities

    @property
    def stock(self) -> StockConventions:
        """How PyTorch's own kernels behave on this device."""
        return self._driver.stock

    @property
    def device(self) -> torch.device:
        index = self.plan.device_index
        return torch.device(self.device_type, index) if index >= 0 else torch.device(self.device_type)

    @property
    def hardware(self) -> Hardware:
        return self._driver.hardware(self.plan.device_index)

    def setting(self, name: str) -> Any:
        """One of `ambient.READERS`, such as `"deterministic"`. The plan then holds only while it has this value."""
        value = self.plan.ambient[name] = ambient.READERS[name]()
        return value

    def config(self, name: str, default: dict[str, Any], **features: Any) -> dict[str, Any]:
        """`default`, changed by the first heuristic called `name` that matches `features`, and then by what was tuned
        for such calls on this GPU. Also applies routing."""
        winner = self._winner
        if (winner is None or winner.stock is None) and self._tuning.routes_to_stock(name, features):
            self.prefer_stock(STOCK_IS_FASTER)
        if self._is_unmeasured and self._tuning.is_measured_win(name, features):
            self._is_unmeasured = False
        return self._tuning.config(name, default, features, winner.configs.get(name) if winner else None)

    def require_measurement(self) -> None:
        """Leave the call to stock if `tune` found that faster. Leave a compute-bound one too, unless it was tuned or a
        config asked for so far has a measured win."""
        if self._winner and self._winner.stock:
            self.prefer_stock(STOCK_IS_FASTER)
        if self._is_unmeasured:
            self.prefer_stock(UNMEASURED)

    @contextlib.contextmanager
    def without_routing(self) -> Iterator[None]:
        """For a planner that borrows the kernels of another op, whose routing says nothing about this one."""
        routes, self._routes = self._routes, False
        try:
            yield
        finally:
            self._routes = routes

    def prefer_stock(self, reason: str) -> None:
        """Decline under the default policy, and carry on under the others."""
        if self._routes and self.setting("routing"):
            raise Routed(reason)

    def number(self, operand: TensorSpec | Number) -> Number:
        """A 0-dim CPU tensor as the run-time number that it holds."""
        if isinstance(operand, Number):
            return operand
        if operand.operand_index not in self._call.host_values:
            raise NotOurs("an operand is on the CPU")
        return Number(
            operand.operand_index, operand.dtype, self._call.host_values[operand.operand_index], self.plan.guards, False
        )

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None, on_host: bool = False
    ) -> TensorSpec:
        """A new uninitialised buffer, contiguous by default: scratch, or a result that never has an `out=`."""
        buffers = self.plan.buffers
        layout = contiguous_strides(shape) if strides is None else tuple(strides)
        buffer = TensorSpec(self._call.operand_count + len(buffers), tuple(shape), layout, dtype, True, on_host)
        buffers.append(buffer)
        return buffer

    def destination(self) -> TensorSpec | None:
        """The caller's tensor that the next `output` stands for, if this is an in-place or `out=` overload."""
        return self._destinations[-1] if self._destinations else None

    def output(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
        *,
        any_layout: bool = False,
        casts: bool = False,
    ) -> TensorSpec:
        """The op's next result: a new tensor, or else the caller's in-place or `out=` one, checked as stock checks it.

        Args:
            strides: stock's, contiguous by default.
            any_layout: the kernels can write through any strides, and to any dtype that `casts` admits. Otherwise a
                destination that differs is written by way of a buffer.
            casts: stock accepts a destination of any dtype that `dtype` casts to safely.
        """
        if not self._destinations:
            return self.empty(shape, dtype, strides)
        given = self._destinations.pop()
        wanted: Shape = contiguous_strides(shape) if strides is None else tuple(strides)
        if given.on_host:
            raise NotOurs("an operand is on the CPU")
        if given.dtype is not dtype and not (casts and can_cast(dtype, given.dtype)):
            raise Invalid("the result cannot be cast to the output's dtype")
        if given.shape != tuple(shape):
            if self.schema.in_place or given.numel:
                raise Invalid("the output has the wrong shape")
            self.plan.resize = Resize(given.operand_index, tuple(shape), wanted)
            raise NeedsResize
        if given.is_expanded():
            raise Invalid("the output's elements overlap")
        if any_layout or (given.dtype is dtype and given.has_strides(wanted)):
            return given if any_layout else given.as_strided(shape, wanted)
        buffer = self.empty(shape, dtype, wanted)
        self.staged.append((given, buffer))
        return buffer

    def random(self, generator: GeneratorSpec | None, increment: int) -> RandomState:
        """Advance the generator's Philox offset by `increment` on every call, and pass its former state to kernels."""
        assert self.plan.random is None and increment % 4 == 0
        if generator is not None and not generator.on_device:
            raise Invalid("the generator is for another device")
        self.plan.random = (-1 if generator is None else generator.operand_index, increment)
        return _RANDOM_STATE

    def bump_versions(self, tensors: Iterable[TensorSpec]) -> None:
        """For ops that write to a list of tensors: there, moving the version counters is the kernel's job."""
        self.plan.bumps += [tensor.operand_index for tensor in tensors]

    def launch(self, kernel: Any, grid: int | Sequence[int], /, *args: Any, label: Any = "", **kwargs: Any) -> None:
        """Add a launch, as in `p.launch(kernel, grid, out=out, x=x, **config)`. An empty grid adds none.

        Arguments may be a `TensorSpec`, `Number`, `Descriptor`, `RandomState`, int, float, or a tuple or NamedTuple of
        those; anything else, such as None, a bool, a dtype or a jit function, is a compile-time constant. Keywords
        that are no parameters are compiler options. With `label`, a shared kernel is named `gems_<label>_<kernel>`.
        """
        x, y, z = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if not (x and y and z):
            return
        self.require_measurement()  # here, because not every planner asks for a config
        if x > _GRID_LIMITS[0] or y > _GRID_LIMITS[1] or z > _GRID_LIMITS[2]:
            raise Unsupported("the grid is too large")
        declared = _signatures.get(id(kernel)) or _read_signature(kernel)
        given = len(args)
        values = [*args, *map(kwargs.pop, declared.names[given:], declared.defaults[given:])]
        parameters: list[Parameter] = []
        entries = []
        for (_, is_constexpr, specialise, _), value in zip(declared.parameters, values):
            entries.append(constant(value) if is_constexpr else lower(value, specialise, parameters))
        signature = tuple(entries)
        options = tuple(kwargs.items())
        index = self.plan.device_index
        key = (id(kernel), label, signature, options, index)
        loaded = self._driver.kernels.get(key)
        if loaded is None or given > len(entries):  # any other mistake changes the key, so it shows as a miss
            _check_arguments(declared, values, kwargs)
            name = f"gems_{label}_{kernel.__name__}" if label else kernel.__name__
            loaded = self._driver.kernels[key] = self._driver.load(Variant(kernel, name, signature, options), index)
        scratch_bytes = loaded.scratch_per_program * x * y * z
        scratch = self.empty((scratch_bytes,), torch.uint8) if scratch_bytes else None
        self.plan.launches.append(Launch(loaded, (x, y, z), parameters, scratch))


def _read_signature(kernel: Any) -> _Signature:
    parameters = triton_private.parameters_of(kernel)
    names, defaults = tuple(each.name for each in parameters), tuple(each.default for each in parameters)
    return _signatures.setdefault(id(kernel), _Signature(kernel, parameters, names, defaults))


def _check_arguments(declared: _Signature, values: Sequence[Any], unmatched: dict[str, Any]) -> None:
    """`unmatched` are the keywords that no parameter took. The driver checks that those are compiler options."""
    kernel, names = declared.kernel.__name__, declared.names
    if len(values) > len(names):
        raise TypeError(f"{kernel} takes {len(names)} arguments, but {len(values)} were given")
    if twice := [name for name in unmatched if name in names]:
        raise TypeError(f"{kernel} got {twice[0]!r} both by position and by name")
    if missing := [name for name, value in zip(names, values) if value is inspect.Parameter.empty]:
        hint = f". These keywords match no parameter: {', '.join(unmatched)}" if unmatched else ""
        raise TypeError(f"{kernel} is missing the arguments: {', '.join(missing)}{hint}")
