"""On Hopper, a fused op whose planner takes a `start` is set up while the kernel before it still runs."""

from __future__ import annotations

import inspect
from typing import Any

from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import DECLARED, override
from flag_gems.runtime.registry import REGISTRY, split_key
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start


def _override(key: str) -> None:
    generic = REGISTRY.candidates(*split_key(key), None, None)[0].fn

    def planner(p: PlanBuilder, *arguments: Any) -> Any:
        return generic(p, *arguments, start=early_start(p))

    if "start" in inspect.signature(generic).parameters:
        override(key, vendor="nvidia", arch="hopper")(planner)


for _key, _declaration in DECLARED.items():
    if _declaration.family == "fused":
        _override(_key)
