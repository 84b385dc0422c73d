"""transformers' block-FP8 layers on our kernels. Their own code needs a kernel from the Hugging Face hub."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.binding import needs_grad
from flag_gems.fused.moe.fused_experts import fused_experts_impl
from flag_gems.fused.quantization.per_token_group import per_token_group_quant_fp8
from flag_gems.fused.quantization.scaled_mm import w8a8_block_fp8_matmul
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import Patch, is_ours, original_class
from flag_gems.runtime.adapters.torch_private import has_hooks

_HOME = "transformers.integrations.finegrained_fp8"
_SMALLEST_SCALE = 1e-12 * torch.finfo(torch.float8_e4m3fn).max  # as a group's largest magnitude
_WEIGHTS = {"FP8Linear": ("weight",), "FP8Experts": ("gate_up_proj", "down_proj")}


def _obstacle(module: Any, names: tuple[str, ...]) -> str | None:
    if module.block_size is None or module.activation_scheme != "dynamic":
        return "its scales are not block-wise and dynamic"
    for name in names:
        weight, scales = getattr(module, name, None), getattr(module, f"{name}_scale_inv", None)
        if weight is None or scales is None or (weight.dtype, scales.dtype) != (torch.float8_e4m3fn, torch.float32):
            return f"{name} is not float8_e4m3fn with float32 scales"
        if weight.shape[-1] % module.block_size[1] or module.block_size[1] % 32:
            return f"the rows of {name} are not whole blocks of a multiple of 32"
    if len(names) > 1:
        is_silu = type(module.act_fn).__name__ in ("SiLU", "SiLUActivation") and is_stock(type(module.act_fn).forward)
        clamps = any(getattr(module, name, None) is not None for name in ("limit", "swiglu_alpha"))
        if not is_silu or clamps or has_hooks(module.act_fn):
            return "its experts are not plain SwiGLU"
    return None


def _takes(module: Any, x: Tensor, names: tuple[str, ...]) -> bool:
    return is_ours(x) and is_ours(getattr(module, names[0])) and not needs_grad(x) and not _obstacle(module, names)


def _linear(self: Any, own: Any, input: Tensor) -> Tensor:
    if not _takes(self, input, _WEIGHTS["FP8Linear"]):
        return own(self, input)
    with torch.no_grad():
        x, scales = per_token_group_quant_fp8(input, self.block_size[1], _SMALLEST_SCALE, self.weight.dtype)
        y = w8a8_block_fp8_matmul(x, self.weight, scales, self.weight_scale_inv, self.block_size, input.dtype)
    return y if self.bias is None else y.add_(self.bias)


def _experts(self: Any, own: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if needs_grad(top_k_weights) or not _takes(self, hidden_states, _WEIGHTS["FP8Experts"]):
        return own(self, hidden_states, top_k_index, top_k_weights)
    with torch.no_grad():
        return fused_experts_impl(
            *(hidden_states, self.gate_up_proj, self.down_proj, top_k_weights, top_k_index),
            use_fp8_w8a8=True,
            w1_scale=self.gate_up_proj_scale_inv,
            w2_scale=self.down_proj_scale_inv,
            block_shape=self.block_size,
        )


class BlockFP8Kernel(ModuleKernel):
    type = KernelType.FP8

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        base = original_class(module)
        if base.__module__ != _HOME or base.__name__ not in _WEIGHTS:
            return None
        if not is_stock(base.forward):
            return "something else has replaced its forward"
        forward = _linear if base.__name__ == "FP8Linear" else _experts
        return _obstacle(module, _WEIGHTS[base.__name__]) or dict(gems_forward=forward)
