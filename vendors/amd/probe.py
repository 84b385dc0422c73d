"""Finds AMD GPUs in the kernel driver's topology. HIP must not be asked: a child forked afterwards could not use it."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from flag_gems.runtime.devices import probes
from flag_gems.runtime.vendor import Detection

NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def probe() -> Detection | None:
    if not torch.version.hip:
        return None
    if not NODES.is_dir():  # as under WSL
        from flag_gems.vendors.amd import VENDOR

        return probes.by_command(VENDOR)
    devices = probes.visible(_list_devices(), os.environ.get("ROCR_VISIBLE_DEVICES"))
    devices = probes.visible(devices, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))
    # Hygon's driver has the same topology.
    return Detection("KFD", len(devices), devices[0][1], is_certain=False) if devices else None


def _list_devices() -> probes.Devices:
    devices = []
    for node in sorted(NODES.iterdir(), key=lambda each: (len(each.name), each.name)):
        try:
            properties = {
                name: int(value) for name, value in map(str.split, (node / "properties").read_text().splitlines())
            }
        except (OSError, ValueError):  # a container may hide some
            continue
        if version := properties.get("gfx_target_version"):  # 0 for a CPU, and 90010 for gfx90a
            target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            devices.append((f"GPU-{properties.get('unique_id', 0):016x}", target))
    return devices
