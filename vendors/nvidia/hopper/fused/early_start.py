"""On Hopper, the kernels of RoPE and of a decoding step use programmatic dependent launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flag_gems.fused.decoding import attention, experts, linear
from flag_gems.fused.rope import layouts, mrope, rope
from flag_gems.runtime.declare import override
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start

_PLANNERS: dict[str, Callable[..., Any]] = {
    "flag_gems::rotary": rope.plan_rotary,
    "flag_gems::rotary_inplace": rope.plan_in_place,
    "flag_gems::rotate": layouts.plan_rotate,
    "flag_gems::mrope": mrope.plan_mrope,
    "flag_gems::decode_norm": linear.plan_norm,
    "flag_gems::decode_attention": attention.plan_attention,
    "flag_gems::decode_experts": experts.plan_experts,
}


def _with_early_start(generic: Callable[..., Any]) -> Callable[..., Any]:
    def planner(p: PlanBuilder, *arguments: Any) -> Any:
        return generic(p, *arguments, start=early_start(p))

    return planner


for _key, _generic in _PLANNERS.items():
    override(_key, vendor="nvidia", arch="hopper")(_with_early_start(_generic))
