"""The device's libdevice, where FlagGems keeps it."""

from flag_gems.engines.maths import libdevice as tl_extra_shim

__all__ = ["tl_extra_shim"]
