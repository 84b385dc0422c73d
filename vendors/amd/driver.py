"""Launching on AMD GPUs."""

from __future__ import annotations

from pathlib import Path

import torch

from flag_gems.runtime.adapters.triton_private import GPUTarget
from flag_gems.runtime.devices.driver import CompileOnlyDriver, Hardware, LoadedKernel, TorchCudaDriver
from flag_gems.vendors.amd import VENDOR

_REFERENCE_HARDWARE = {
    "gfx942": Hardware(sm_count=304, shared_memory=65536, warp_size=64),  # MI300X
    "gfx950": Hardware(sm_count=256, shared_memory=163840, warp_size=64),  # MI355X
    "gfx1100": Hardware(sm_count=48, shared_memory=65536),  # RX 7900 XTX, in pairs of compute units
}


class HipDriver(TorchCudaDriver):
    native_source = Path(__file__).with_name("launch.cpp")

    def native_kernel(self, kernel: LoadedKernel) -> list[int]:
        metadata = kernel.compiled.metadata
        return [kernel.function, metadata.target.warp_size * metadata.num_warps, metadata.shared]


def make_driver() -> HipDriver:
    if not torch.version.hip:
        raise RuntimeError("the vendor is amd, but this PyTorch was built without ROCm")
    return HipDriver()


def make_compile_only_driver(target: str) -> CompileOnlyDriver:
    hardware = (
        _REFERENCE_HARDWARE.get(target) or _REFERENCE_HARDWARE["gfx942" if target.startswith("gfx9") else "gfx1100"]
    )
    return CompileOnlyDriver("cuda", GPUTarget("hip", target, hardware.warp_size), hardware, {}, VENDOR)
