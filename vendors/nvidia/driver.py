"""Launching on NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from flag_gems.runtime.adapters.triton_private import GPUTarget, build_cuda_utilities
from flag_gems.runtime.devices.driver import STREAM, CompileOnlyDriver, Hardware, LoadedKernel, TorchCudaDriver
from flag_gems.runtime.planning.operands import Descriptor
from flag_gems.runtime.planning.plan import DESCRIPTOR, Launch
from flag_gems.runtime.planning.variants import runtime_types
from flag_gems.vendors.nvidia import VENDOR
from flag_gems.vendors.nvidia.ctypes_launch import make_launch

# By default Triton has libdevice flush denormals, which stock does not.
COMPILE_OPTIONS = {"enable_reflect_ftz": False}

_REFERENCE_HARDWARE = {
    80: Hardware(sm_count=108, shared_memory=166912),
    90: Hardware(sm_count=132, shared_memory=232448),
    100: Hardware(sm_count=148, shared_memory=232448),
}
_CONSUMER_HARDWARE = Hardware(sm_count=84, shared_memory=101376, threads_per_sm=1536)  # sm_86, 89 and 120
# Triton's codes for these three element types differ from CUtensorMapDataType's.
_TENSOR_MAP_TYPES = {8: 10, 9: 8, 10: 9}


class CudaDriver(TorchCudaDriver):
    compile_options = COMPILE_OPTIONS
    native_source = Path(__file__).with_name("launch.cpp")
    has_stocks_bits = True

    def preparations(self) -> list[Callable[[], object]]:
        return [build_cuda_utilities, *super().preparations()]

    def attention_backend(self, target: str | None) -> SDPBackend:
        prefers_cudnn = target in ("sm_90", "sm_100", "sm_103") and torch.backends.cuda.cudnn_sdp_enabled()
        return SDPBackend.CUDNN_ATTENTION if prefers_cudnn else SDPBackend.FLASH_ATTENTION

    def launcher(self, launch: Launch) -> tuple[Callable[..., None], tuple[Any, ...]]:
        kernel, descriptors = launch.kernel, [what for source, what in launch.parameters if source == DESCRIPTOR]
        metadata = kernel.compiled.metadata
        is_plain = metadata.num_ctas == 1 and not launch.scratch and (not descriptors or metadata.tensordesc_meta)
        if not (self.awaits_native and is_plain):
            return super().launcher(launch)
        described = [self.native_descriptor(kernel, *each) for each in enumerate(descriptors)]
        types = runtime_types(kernel.variant.signature)
        return make_launch(self.native_kernel(kernel), launch.grid, types, described), (STREAM,)

    def target(self, index: int) -> str:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(index))

    def native_kernel(self, kernel: LoadedKernel) -> list[int]:
        metadata = kernel.compiled.metadata
        flags = [metadata.num_ctas, int(metadata.launch_pdl), int(metadata.launch_cooperative_grid)]
        return [kernel.function, 32 * metadata.num_warps, metadata.shared, *flags]

    def native_descriptor(self, kernel: LoadedKernel, position: int, descriptor: Descriptor) -> list[int]:
        layouts = kernel.compiled.metadata.tensordesc_meta
        if not layouts:  # before Hopper, Triton rewrites descriptors to pointers
            return super().native_descriptor(kernel, position, descriptor)
        layout, tensor = layouts[position], descriptor.tensor
        element_type = _TENSOR_MAP_TYPES.get(layout["elem_type"], layout["elem_type"])
        # A tensor map lists the innermost dim first, and omits that dim's stride.
        byte_strides = [stride * tensor.itemsize for stride in tensor.strides[-2::-1]]
        return [
            element_type,
            layout["swizzle"],
            tensor.ndim,
            *tensor.shape[::-1],
            *layout["block_size"][::-1],
            *byte_strides,
            0,
        ]


def make_driver() -> CudaDriver:
    if not torch.version.cuda:
        raise RuntimeError("the vendor is nvidia, but this PyTorch was built without CUDA")
    return CudaDriver()


def make_compile_only_driver(target: str) -> CompileOnlyDriver:
    capability = int(target.removeprefix("sm_"))
    hardware = _REFERENCE_HARDWARE.get(capability, _CONSUMER_HARDWARE)
    return CompileOnlyDriver("cuda", GPUTarget("cuda", capability, 32), hardware, COMPILE_OPTIONS, VENDOR)
