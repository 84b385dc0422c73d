"""Finds Intel GPUs among the kernel's render nodes, without starting Level Zero."""

from __future__ import annotations

from pathlib import Path

import torch

from flag_gems.runtime.vendor import Detection

NODES = Path("/sys/class/drm")
_PCI_VENDOR = "0x8086"


def probe() -> Detection | None:
    if not torch.version.xpu:
        return None
    is_present = any(each.read_text().strip() == _PCI_VENDOR for each in NODES.glob("renderD*/device/vendor"))
    return Detection("DRM") if is_present else None
