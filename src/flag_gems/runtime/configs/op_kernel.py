"""Any op of ours as a `Kernel`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.configs import spaces
from flag_gems.runtime.configs.rules import Config
from flag_gems.runtime.configs.store import Winner, call_class
from flag_gems.runtime.configs.tunable import Kernel, current_store
from flag_gems.runtime.declare import DECLARED, NAMESPACE, schema_for
from flag_gems.runtime.declines import Decline
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.dispatch.names import function_names
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.plan import Plan
from flag_gems.runtime.planning.planner import Planning, T
from flag_gems.runtime.replay.python import PythonReplay

__all__ = ["OpKernel"]


class OpKernel(Kernel):
    """`OpKernel("_softmax", x, -1, False)` is the kernel that we run for that call, with its config and search space.

    It is called with the overload's arguments, and records no gradient. What `autotune` finds goes into the store that
    `enable()` reads, and what `flag-gems tune` found there is its config.
    """

    def __init__(self, key: str, *args: Any, config: Mapping[str, Any] | None = None, tune: bool = False) -> None:
        state = get_backend_state()
        state.load()
        self.key = key if key in DECLARED else f"{NAMESPACE}::{key}"
        if self.key not in DECLARED or DECLARED[self.key].composed:
            raise ValueError(f"{key!r} is not an overload that we have a kernel for, such as '_softmax'")
        schema = schema_for(self.key)
        if len(args) > len(schema.names) or any(schema.required[len(args) :]):
            raise TypeError(f"{key} takes {', '.join(schema.names)}, but got {len(args)} arguments")
        self._arguments = schema.bind(args, {})
        self._call = describe(schema, self._arguments, state.driver.device_type)
        with LOCK, state.tuning.trying({}) as consulted:
            plan = Planning(self.key, state, DryDriver(state.driver), routes=False).plan_or_raise(self._call)
        if plan.decline:
            raise ValueError(f"we have no kernel for this call of {key}: {plan.decline}")
        configurable = [(name, default) for name, _, default in consulted if default]
        tunable = [each for each in configurable if state.tuning.search_space(each[0])]
        self.name, self.default_config = (tunable or configurable or [(DECLARED[self.key].name, {})])[0]
        self._settings = {name: str(value) for name, value in plan.ambient.items()}
        self.init_config(config, tune)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        changes = tuple([item for item in self.config.items() if self.default_config.get(item[0]) != item[1]])
        return _replay(self.key, self.name, changes)(*args, **kwargs)

    def tuning_inputs(self) -> Sequence[Any]:
        return self._arguments

    def _known_keys(self) -> list[str]:
        space = get_backend_state().tuning.search_space(self.name, wide=True)
        return list({key: None for config in (self.default_config, *space) for key in config})

    def _is_widened(self) -> bool:
        return spaces.is_widened(self.name, self.key, DECLARED[self.key].name, *function_names(self.key))

    def _untuned(self) -> Config:
        return dict(self.default_config)

    def _earlier(self) -> Winner:
        found = current_store().find(self.key, self._call.arguments, {})
        return found or Winner(self.key, call_class(self._call.arguments), self._settings, {})

    def _recall(self) -> Config:
        return self._earlier().configs.get(self.name, {})

    def _remember(self, changes: Config) -> None:
        earlier = self._earlier()
        configs = {name: each for name, each in {**earlier.configs, self.name: changes}.items() if each}
        current_store().add([earlier._replace(configs=configs)])
        get_overrides().forget_plans()


class _Forcing(Planning):
    forced: dict[str, Config]

    def plan(self, call: Call, prepare: Callable[[Plan], T]) -> T:
        with self.state.tuning.trying(self.forced):
            return prepare(self.plan_or_raise(call))


@functools.cache
def _replay(key: str, name: str, changes: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    def refuse(arguments: Sequence[Any], decline: Decline) -> None:
        raise ValueError(f"we have no kernel for this call of {key}: {decline}")

    planning = _Forcing(key, get_backend_state(), routes=False)
    planning.forced = {name: dict(changes)}
    return PythonReplay(planning, refuse).kernel
