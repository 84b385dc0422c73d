"""Model kernels: `apply_kernels(model)` swaps a Hugging Face model's norms, RoPE, MLPs and loss for fused ops."""

from __future__ import annotations

from flag_gems.models import block_fp8, lora, mlp, moe, norms, recurrent, rope
from flag_gems.models.attention.kernel import FlashAttentionKernel
from flag_gems.models.description import recognised
from flag_gems.models.generation.kernel import GenerationKernel
from flag_gems.models.kernel import (
    DeviceType,
    KernelType,
    MetaKernel,
    apply_kernel,
    apply_kernels,
    discover_kernels,
    remove_kernels,
)
from flag_gems.models.loss.kernel import LossKernel
from flag_gems.models.mla.kernel import MLAKernel
from flag_gems.models.report import kernel_report
from flag_gems.runtime import device as _device

__all__ = [
    "DeviceType",
    "KernelType",
    "MetaKernel",
    "apply_kernel",
    "apply_kernels",
    "discover_kernels",
    "kernel_report",
    "recognised",
    "remove_kernels",
]

if _device.vendor_name is not None:
    for _kernel in (
        FlashAttentionKernel,
        norms.RMSNormKernel,
        mlp.SwiGLUKernel,
        rope.RoPEKernel,
        moe.MoEKernel,
        recurrent.LinearAttentionKernel,
        MLAKernel,
        block_fp8.BlockFP8Kernel,
        LossKernel,
        GenerationKernel,
        lora.LoRAKernel,
    ):
        _kernel.register_kernel(_kernel.type, DeviceType(_device.name))
