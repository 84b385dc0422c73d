"""What planning and compiling need to know of a device, for a process that must not touch it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.store import folder_for, gpu_name

if TYPE_CHECKING:
    from flag_gems.runtime.devices.driver import Driver, Hardware


class Machine(NamedTuple):
    gpu: str
    arch_target: str | None
    limits: Hardware
    triton_target: Any  # None where kernels are interpreted

    @staticmethod
    def of(driver: Driver, index: int) -> Machine:
        return Machine(
            gpu_name(driver, index), driver.target(index), driver.hardware(index), driver.triton_target(index)
        )

    @property
    def store_folder(self) -> Path:
        return folder_for(self.gpu, get_backend_state().layers[0])

    def hardware(self, index: int) -> Hardware:
        return self.limits

    def target(self, index: int) -> str | None:
        return self.arch_target
