"""Deterministic mode, for the ops that stock has no deterministic kernel for."""

from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder


def decline_if_deterministic(p: PlanBuilder, *, on_cpu_too: bool = False) -> None:
    """Leave the call to stock in deterministic mode, so that it raises, or under `warn_only` warns."""
    if on_cpu_too or p.stock.has_gpu_limits:
        valid(not p.setting("deterministic"), "stock has no deterministic kernel")
