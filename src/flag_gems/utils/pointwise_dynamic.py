"""`pointwise_dynamic`, where FlagGems keeps it."""

from flag_gems.engines.pointwise_dynamic import pointwise_dynamic

__all__ = ["pointwise_dynamic"]
