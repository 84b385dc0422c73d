"""The machinery beneath the ops. Public: the names in `__all__`, and `backend.get_backend_state`."""

from __future__ import annotations

import contextlib
import enum
from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.runtime import backend, precision_register
from flag_gems.runtime.vendor import Vendor, known_vendors

__all__ = [
    "backend",
    "device",
    "get_expand_config",
    "get_heuristic_config",
    "get_tuned_config",
    "precision_register",
    "torch_backend_device",
    "torch_device_fn",
]


@dataclass(frozen=True)
class DeviceInfo:
    name: str = "cpu"
    vendor_name: str | None = None
    vendor: enum.Enum | None = None
    dispatch_key: str = "CPU"
    support_fp64: bool = True
    support_bf16: bool = True
    support_int64: bool = True
    info: Vendor | None = None

    @property
    def device_count(self) -> int:
        """Where detection could not count them PyTorch is asked, which may initialise the devices."""
        found = backend.get_backend_state().found
        if found and found.count is None:
            return torch.get_device_module(self.name).device_count()
        return found.count or 0 if found else 0


def _device_info(state: backend.BackendState) -> DeviceInfo:
    vendor = state.vendor
    if vendor is None:
        return DeviceInfo(name=state.device_name)
    vendors: Any = enum.Enum("vendors", [name.upper() for name in known_vendors()])  # type: ignore[misc]
    return DeviceInfo(
        name=vendor.device_name,
        vendor_name=vendor.name,
        vendor=vendors[vendor.name.upper()],
        dispatch_key=vendor.dispatch_key,
        support_fp64=vendor.support_fp64,
        support_bf16=vendor.support_bf16,
        support_int64=vendor.support_int64,
        info=vendor,
    )


class _HostModule:
    """`torch.cpu`, with the device guard that kernels are launched under."""

    def __getattr__(self, name: str) -> Any:
        return contextlib.nullcontext if name == "device" else getattr(torch.cpu, name)


device = _device_info(backend.get_backend_state())
torch_device_fn: Any = _HostModule() if device.name == "cpu" else getattr(torch, device.name, None)
torch_backend_device: Any = getattr(torch.backends, device.name, None)


def get_tuned_config(name: str) -> list[Any]:
    """The `triton.Config`s under `name` in the first `tune_configs.yaml` that has it, or an empty list.

    The order is `GEMS_CONFIG_DIR`, the architecture, the vendor, our ops, and the names that FlagGems' kernels share.
    """
    return backend.get_backend_state().tuning.triton_configs(name)


def get_expand_config(name: str) -> list[Any]:
    """A wider space than `get_tuned_config`'s, which `flag_gems.flagtune` switches on."""
    return backend.get_backend_state().tuning.triton_configs(name, wide=True)


def get_heuristic_config(name: str) -> dict[str, Any] | None:
    """`HEURISTICS_CONFIGS[name]` for `triton.heuristics`, looked up in `get_tuned_config`'s order."""
    return backend.get_backend_state().tuning.python_heuristics(name)
