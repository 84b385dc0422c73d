"""From a call's metadata to its plan: tries the registered planners, and adds what is the same for every op."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.background.client import BACKGROUND
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.declines import ComplexOperand, Decline, Invalid, NotOurs, StillCompiling, Unsupported
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.devices.restrictions import restrictions_of
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning import overlaps
from flag_gems.runtime.planning.builder import Call, NeedsResize, PlanBuilder
from flag_gems.runtime.planning.dtypes import REAL, dtype_name
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.plan import Plan
from flag_gems.runtime.planning.schema import Role

# A replay's cache is emptied when it has this many keys. Replanning what is still in use costs less than tracking use.
# A long key, such as a list of tensors makes, counts as several.
MOST_KEYS = 32768
MOST_PLANS_PER_KEY = 16  # they differ in their guards

_MOST_RETRIES = 8  # of an op's failures in a row that look transient: each costs a compilation
_KERNEL_FAILED = "the kernel failed to compile or load"
# Triton reports these as ordinary errors: no device memory, a graph capture in progress, and a killed ptxas.
_TRANSIENT = re.compile(r"out of memory|stream is capturing|error code -(2|9|15)\b", re.IGNORECASE)

T = TypeVar("T")


class Planning:
    """Plans the calls of one overload."""

    def __init__(self, key: str, state: BackendState, driver: Driver | None = None, routes: bool = True) -> None:
        self.key = key
        self.schema = schema_for(key)
        self.declaration = DECLARED[key]
        self.state = state
        self.driver = driver or state.driver
        self._restrictions = restrictions_of(self.driver)
        self._planners_driver = self._restrictions or self.driver
        # Asked before the key is overridden. Our own ops, and most on a new chip, have no kernel to be routed to.
        dispatch_key = state.vendor.dispatch_key if state.vendor else "CPU"
        self.routes = routes and not is_own(key) and torch_private.has_stock_kernel(key, dispatch_key)
        tensors = [i for i, role in enumerate(self.schema.roles) if role in (Role.TENSOR, Role.TENSORS)]
        self._retries = 0
        self._first_tensor = tensors[0] if tensors else None

    def plan(self, call: Call, prepare: Callable[[Plan], T]) -> T:
        """Plans the call, and returns what `prepare` makes of the plan. Call it inside `interrupts.deferred()`.

        If a planner, its kernel or `prepare` fails, the next planner is tried. After the last, the plan declines.
        """
        failures: list[Exception] = []
        is_shared = self.driver.compiles_ahead and call.refusal is None and call.device_index is not None
        with BACKGROUND.planning(self, call) if is_shared else contextlib.nullcontext():
            plan, prepared = self._first_plan(call, prepare, failures)
        self._retries = self._retries + 1 if plan.is_transient else self._retries if failures else 0
        if failures and not interrupts.is_pending():
            successor = "PyTorch" if plan.decline else "a more general kernel"
            cause = f"{type(failures[0]).__name__}: {failures[0]}"
            message = f"{self.key} falls back to {successor}, because its kernel failed: {cause}"
            notices.warn_once(f"failure of {self.key}", message, notices.KernelFailureWarning)
        return prepared

    def plan_or_raise(self, call: Call) -> Plan:
        """As `plan`, but lets a planner's or the compiler's error through."""
        with interrupts.deferred():
            return self._first_plan(call, lambda plan: None, None)[0]

    def _first_plan(self, call: Call, prepare: Callable[[Plan], T], failures: list[Exception] | None) -> tuple[Plan, T]:
        """Tries the planners in the order architecture, vendor, generic. Errors are added to `failures`, or raised."""
        index = -1 if call.device_index is None else call.device_index
        # Guards and settings carry over from one attempt to the next: they are why the earlier planner declined.
        settings: dict[str, Any] = {}
        decline: Decline = Unsupported(_KERNEL_FAILED)
        for planner in self._planners(call, failures):
            plan = Plan(call.guards, settings, index)
            if failures:
                plan.is_transient = self._may_not_recur(failures)
            try:
                self._fill(plan, call, planner)
                return plan, prepare(plan)
            except Decline as declined:
                decline = declined.with_traceback(None)
                if not isinstance(decline, Unsupported):
                    break
            except Exception as error:
                if failures is None:
                    raise
                failures.append(error)
                decline = Unsupported(_KERNEL_FAILED)
        plan = Plan(call.guards, settings, index)
        plan.decline = decline
        if isinstance(decline, StillCompiling):
            settings["routing"] = True  # the other policies wait for the kernel
        if failures:
            plan.is_transient = self._may_not_recur(failures)
        return plan, prepare(plan)

    def _planners(self, call: Call, failures: list[Exception] | None) -> list[Callable[..., Any]]:
        if call.device_index is None:
            call.refusal = NotOurs("no operand is on the device")
        elif not self.state.confirmed:
            try:
                self.state.confirm_arch(self.driver.target(call.device_index))
            except Exception as error:
                if failures is None:
                    raise
                failures.append(error)
                return []
        return self.state.planners(self.key)

    def _may_not_recur(self, failures: list[Exception]) -> bool:
        return interrupts.is_pending() or (self._retries < _MOST_RETRIES and any(map(_is_transient, failures)))

    def _fill(self, plan: Plan, call: Call, planner: Callable[..., Any]) -> None:
        builder = PlanBuilder(self.schema, call, plan, self._planners_driver, self.state.tuning, self.routes)
        try:
            self._screen(builder, call)
            self._finish(builder, call, planner(builder, *call.arguments[: self.schema.inputs]))
        except NeedsResize:
            return
        if self._restrictions:
            self._restrictions.check_plan(plan, call)

    def _screen(self, builder: PlanBuilder, call: Call) -> None:
        if call.refusal is not None and not (type(call.refusal) is ComplexOperand and self.declaration.takes_complex):
            raise call.refusal
        if self._restrictions:
            self._restrictions.check_call(call)
        first = None if self._first_tensor is None else call.arguments[self._first_tensor]
        if type(first) is list:
            first = first[0] if first else None
        if type(first) is not TensorSpec:
            return
        declaration = self.declaration
        if not declaration.checks_own_dtypes and first.dtype not in declaration.dtypes:
            # A declaration lists every ordinary dtype that stock accepts.
            raise (Invalid if first.dtype in REAL else Unsupported)(f"dtype {dtype_name(first.dtype)}")
        if declaration.name in self.state.tuning.routing:
            builder.config(declaration.name, {}, dtype=first.dtype, numel=first.numel)

    def _finish(self, builder: PlanBuilder, call: Call, returned: Any) -> None:
        schema, plan = self.schema, builder.plan
        results = (returned,) if len(schema.returns) == 1 else tuple(returned) if schema.returns else ()
        assert len(results) == len(schema.returns), f"{self.key} returns {len(schema.returns)} values"
        if schema.written:
            for destination, buffer in builder.staged:
                self._copy(builder, call, destination, buffer)
            if schema.destinations and schema.returns:
                results = tuple([call.arguments[position] for position in schema.destinations])
            if any(type(call.arguments[position]) is list for position in schema.written):
                plan.extents = overlaps.extents(schema, call.arguments, builder.elementwise)
            else:
                plan.overlaps = overlaps.pairs(schema, call.arguments, builder.elementwise, builder.interleaved)
        plan.results = results

    def _copy(self, builder: PlanBuilder, call: Call, destination: TensorSpec, buffer: TensorSpec) -> None:
        copy = Call()
        copy.arguments, copy.operand_count = [destination, buffer, False], call.operand_count
        inner = PlanBuilder(schema_for("copy_"), copy, builder.plan, self._planners_driver, self.state.tuning, False)
        self.state.planners("copy_")[-1](inner, *copy.arguments)


def _is_transient(error: BaseException) -> bool:
    """Whether the machine's state caused it, such as a full disk, and not the kernel. Triton wraps such errors."""
    if isinstance(error, (MemoryError, OSError)):
        return not isinstance(error, (FileNotFoundError, PermissionError))
    return bool(_TRANSIENT.search(str(error))) or (error.__cause__ is not None and _is_transient(error.__cause__))
