"""Looks for a vendor's hardware without initialising it, which would keep a forked child from using it."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from flag_gems.runtime.vendor import Detection, Vendor

COMMAND_SECONDS = 10

Devices = list[tuple[str, str]]  # each one's UUID and target


def by_attribute(vendor: Vendor) -> Detection | None:
    name = vendor.torch_attribute
    if name and (hasattr(torch, name) or hasattr(sys.modules.get(vendor.torch_extension or ""), name)):
        return Detection(f"torch.{name}")
    return None


def by_command(vendor: Vendor) -> Detection | None:
    """The tool alone proves little: `xpu-smi` is Intel's as well as Kunlunxin's. PyTorch and Triton must fit too."""
    if not vendor.device_query_cmd or not _torch_has_device(vendor) or not _triton_has_library(vendor):
        return None
    name, *arguments = shlex.split(vendor.device_query_cmd)
    program = shutil.which(name)
    if program is None:
        return None
    quiet = subprocess.DEVNULL
    try:
        subprocess.run(
            [program, *arguments], stdin=quiet, stdout=quiet, stderr=quiet, timeout=COMMAND_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return Detection(name)


def _torch_has_device(vendor: Vendor) -> bool:
    if vendor.device_name == "cuda":
        are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
        return torch.backends.cuda.is_built() and not are_hidden
    if vendor.activate:  # which may be what adds the device
        return True
    extension = vendor.torch_extension
    return hasattr(torch, vendor.device_name) or bool(extension and importlib.util.find_spec(extension))


def _triton_has_library(vendor: Vendor) -> bool:
    """Asked where PyTorch's device is not the vendor's own. Importing Triton would take a third of a second."""
    if vendor.device_name not in ("cpu", "cuda") or vendor.triton_extra_name in (None, "cuda", "hip"):
        return True
    triton = importlib.util.find_spec("triton")
    folders = (triton and triton.submodule_search_locations) or ()
    return any(Path(folder, "language", "extra", str(vendor.triton_extra_name)).is_dir() for folder in folders)


def visible(devices: Devices, setting: str | None) -> Devices:
    """Applies a variable such as CUDA_VISIBLE_DEVICES: indices or UUID prefixes, up to the first that names none."""
    if setting is None:
        return devices
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdigit():
            matches = devices[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = devices[:1]  # a guess at the parent, which the first launch confirms
        else:
            matches = [device for device in devices if entry and device[0].startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen
