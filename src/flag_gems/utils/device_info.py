"""What a kernel's host code asks about the current device."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

from flag_gems.runtime import torch_device_fn
from flag_gems.runtime.backend import get_backend_state


class DeviceInfo(NamedTuple):
    device_id: int
    l2_cache_size: int  # bytes, or 0 if PyTorch does not say
    sm_count: int


def get_device_id() -> int:
    return max(get_backend_state().driver.current_device(), 0)


def get_sm_count() -> int:
    driver = get_backend_state().driver
    return driver.hardware(driver.current_device()).sm_count


def get_device_properties(device: Any = None) -> Any:
    """PyTorch's. Where it has none, as for the interpreter, there is only `multi_processor_count`."""
    if hasattr(torch_device_fn, "get_device_properties"):
        return torch_device_fn.get_device_properties(get_device_id() if device is None else device)
    return types.SimpleNamespace(multi_processor_count=get_sm_count())


def get_device_capability() -> tuple[int, int]:
    """(0, 0) for a device that has none."""
    properties = get_device_properties()
    return getattr(properties, "major", 0), getattr(properties, "minor", 0)


def get_l2_cache_size() -> int:
    return getattr(get_device_properties(), "L2_cache_size", 0)


def get_device_info() -> DeviceInfo:
    return DeviceInfo(get_device_id(), get_l2_cache_size(), get_sm_count())
