"""Finds NVIDIA GPUs through NVML. CUDA itself must not be asked: a child forked afterwards could not use it."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch

from flag_gems.runtime.devices.probes import Devices, visible
from flag_gems.runtime.vendor import Detection

_OWN_NAMES = (b"NVIDIA", b"Tesla", b"GeForce", b"Quadro", b"GRID")  # other vendors ship an NVML too


def probe() -> Detection | None:
    if not torch.version.cuda:
        return None
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    try:
        devices, name = _list_devices(nvml)
    finally:
        nvml.nvmlShutdown()
    devices = visible(devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return Detection("NVML", len(devices), devices[0][1], name.startswith(_OWN_NAMES)) if devices else None


def _list_devices(nvml: Any) -> tuple[Devices, bytes]:
    """And the last one's name."""
    count, major, minor, handle = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    uuid, name = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    devices = []
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0:  # a container may hide some
            nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
            nvml.nvmlDeviceGetName(handle, name, len(name))
            nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
            devices.append((uuid.value.decode(), f"sm_{major.value}{minor.value}"))
    return devices, name.value
