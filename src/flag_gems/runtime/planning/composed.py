"""Routing for composed ops, which run in Python on real tensors and so have no `PlanBuilder`."""

from __future__ import annotations

from typing import Any

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import DECLARATIONS
from flag_gems.runtime.declines import Routed
from flag_gems.runtime.planning import ambient


def apply_routing(name: str, **features: Any) -> None:
    """Decline under the default policy if a routing rule called `name` matches, as `PlanBuilder.config` does."""
    if ambient.policy == "fastest" and get_backend_state().tuning.routes_to_stock(name, features):
        raise Routed("stock is faster")


def always_routed() -> set[str]:
    """The keys of composed ops whose routing has no condition. Not overriding them saves a trip through Python."""
    tuning = get_backend_state().tuning
    return {
        key for each in DECLARATIONS if each.composed and tuning.routes_to_stock(each.name, {}) for key in each.keys
    }
