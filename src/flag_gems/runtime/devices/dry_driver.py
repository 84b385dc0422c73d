"""Planning without compiling: to learn which kernels and configs a call would use."""

from __future__ import annotations

from typing import Any

from flag_gems.runtime.devices.driver import Driver, LoadedKernel
from flag_gems.runtime.planning.variants import Variant


class DryDriver(Driver):
    def __init__(self, real: Driver, device: Any = None) -> None:
        """`device`, if given, answers `hardware` and `target` instead of `real`, which would initialise the GPU."""
        super().__init__()
        self.device_type, self.vendor, self.has_random = real.device_type, real.vendor, real.has_random
        self.capabilities, self.stock = real.capabilities, real.stock
        self.device_module = getattr(real, "device_module", None)
        self.hardware, self.target = (device or real).hardware, (device or real).target  # type: ignore[method-assign]

    def load(self, variant: Variant, index: int) -> LoadedKernel:
        return LoadedKernel(variant)
