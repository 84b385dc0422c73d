"""What is tuned: benchmark cases or recorded calls, each with the configs that would make its plan another."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flag_gems
from flag_gems.benchmark.case import Case
from flag_gems.harness.calls import AtenCall
from flag_gems.runtime.adapters.torch_private import tree_leaves
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs import spaces
from flag_gems.runtime.configs.rules import Config
from flag_gems.runtime.configs.store import call_class
from flag_gems.runtime.configs.unmeasured import UNMEASURED
from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.declines import Routed
from flag_gems.runtime.devices.driver import LoadedKernel
from flag_gems.runtime.dispatch.names import function_names
from flag_gems.runtime.planning.builder import STOCK_IS_FASTER
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.plan import Plan
from flag_gems.tuner.compiling import Planner, digest, kernels_of, plans_digest
from flag_gems.tuner.workload import RecordedCall


class Candidate(NamedTuple):
    name: str
    use: Config
    digest: str
    kernels: list[LoadedKernel]


@dataclass(eq=False)
class Subject:
    label: str
    case: Case
    calls: list[RecordedCall]
    suite: str | None = None  # of a benchmark case
    repeats: int = 1  # how often the workload makes the call
    composed: list[str] = field(default_factory=list)  # the ops in Python that make some of `calls`
    # Set by `plan`:
    plans: list[Plan] = field(default_factory=list)
    consulted: list[list[tuple[str, dict[str, Any], Config]]] = field(default_factory=list)  # for each call
    is_routed: bool = False
    is_preferred: bool = False  # a planner, and not a rule, leaves it to stock
    unmeasured: list[bool] = field(default_factory=list)  # for each call: it stays with stock until it is seen to win
    candidates: list[Candidate] = field(default_factory=list)
    twins: list[tuple[str, Config, int | None]] = field(
        default_factory=list
    )  # same plan as a candidate, or the present

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.composed, *(call.key for call in self.calls)]))

    @property
    def has_stock(self) -> bool:
        return self.case.stock is not None or bool(self.composed) or not any(map(is_own, self.keys))

    @property
    def is_single(self) -> bool:
        """Whether it is one call, timed against the kernel that routing would give it to."""
        return len(self.keys) == len(self.calls) == 1 and self.has_stock and self.case.stock is None

    @functools.cached_property
    def digest(self) -> str:
        """Changes with the kernels and their configs, so that a measurement of older ones is not reused."""
        return digest((self.label, plans_digest(self.plans)))

    def classes(self) -> Iterator[tuple[str, str, dict[str, str]]]:
        """For each call, what the store keeps its result under."""
        for call, plan in zip(self.calls, self.plans):
            arguments = call.for_planner(flag_gems.device).arguments
            yield call.key, call_class(arguments), {k: str(v) for k, v in plan.ambient.items() if k in call.settings}

    def plan(self, planner: Planner) -> None:
        """With the shipped data, and with every config of the spaces that it consults."""
        tuning = get_backend_state().tuning
        for call in self.calls:
            with tuning.trying({}) as consulted:
                self.plans.append(planner.plan(call, routes=False))
            self.consulted.append(_with_op_first(call, consulted))
        if len(self.composed) == 1:  # the timing is then evidence for that op's routing rule
            self.consulted[0].append((DECLARED[self.composed[0]].name, {}, {}))
        with tuning.trying({}), flag_gems.use_gems(include=[], policy="fastest"):
            declines = [planner.plan(call, routes=True).decline for call in self.calls]
        self.is_routed = any(isinstance(each, Routed) for each in declines)
        reasons = {str(each) for each in declines if isinstance(each, Routed)}
        self.is_preferred = bool(reasons - {STOCK_IS_FASTER, UNMEASURED})
        self.unmeasured = [str(each) == UNMEASURED for each in declines]
        seen: dict[str, int | None] = {plans_digest(self.plans): None}
        aliases = [alias for key in self.keys for alias in (key, DECLARED[key].name, *function_names(key))]
        for name in dict.fromkeys(name for consulted in self.consulted for name, _, config in consulted if config):
            for config in tuning.search_space(name, spaces.is_widened(name, *aliases)):
                if not (plans := self.plans_with({name: config}, planner)):
                    continue
                if (made := plans_digest(plans)) in seen:
                    self.twins.append((name, config, seen[made]))
                else:
                    seen[made] = len(self.candidates)
                    self.candidates.append(Candidate(name, config, made, kernels_of(plans)))

    def plans_with(self, forced: dict[str, Config], planner: Planner) -> list[Plan] | None:
        """None if a planner cannot take the config at this shape."""
        try:
            with get_backend_state().tuning.trying(forced):
                plans = [planner.plan(call, routes=False) for call in self.calls]
        except Exception:
            return None
        return (
            plans
            if all((new.decline is None) == (old.decline is None) for new, old in zip(plans, self.plans))
            else None
        )


def _with_op_first(call: RecordedCall, consulted: list[Any]) -> list[Any]:
    """Planning asks about the op as a whole only if it has a routing rule, and a new rule may need the question."""
    name = DECLARED[call.key].name
    operands = [each for each in tree_leaves(call.for_planner(flag_gems.device).arguments) if type(each) is TensorSpec]
    if not operands or any(each[0] == name for each in consulted):
        return consulted
    return [(name, {"dtype": operands[0].dtype, "numel": operands[0].numel}, {}), *consulted]


def _run(call: AtenCall) -> Any:
    return call(), call.written


def from_calls(calls: Iterable[RecordedCall]) -> list[Subject]:
    """One for each class of calls that the store tells apart, measured at the shape that was called most often."""
    classes: dict[str, list[RecordedCall]] = {}
    for call in calls:
        arguments = call.for_planner(flag_gems.device).arguments
        classes.setdefault(f"{call.key} {call_class(arguments)} {call.settings}", []).append(call)
    subjects = []
    for members in classes.values():
        call = max(members, key=lambda each: each.calls)
        make = functools.partial(lambda call: call.with_data(flag_gems.device).arguments, call)
        run = functools.partial(lambda key, *arguments: _run(AtenCall(key, arguments)), call.key)
        subjects.append(Subject(str(call), Case(str(call), make, run), [call], None, sum(c.calls for c in members)))
    return subjects


def plain(value: Any) -> Any:
    """Features and configs as JSON and YAML spell them."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return value if value is None or isinstance(value, (int, float, str)) else str(value).removeprefix("torch.")
