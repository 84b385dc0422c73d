"""Patches an installed vLLM, and compares each layer with vLLM's own `forward_native`. A test runs this script."""

import torch
from torch.testing import assert_close

import flag_gems

outcomes = flag_gems.apply_gems_patches_to_vllm()

from vllm import _custom_ops  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.model_executor.layers.activation import SiluAndMul  # noqa: E402
from vllm.model_executor.layers.layernorm import RMSNorm  # noqa: E402
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding  # noqa: E402


def compare(layer, *arguments):
    ours, theirs = (
        forward(*[each.clone() for each in arguments]) for forward in (layer.forward_cuda, layer.forward_native)
    )
    assert_close(ours, theirs, rtol=2e-2, atol=2e-2)
    assert flag_gems.stats()[f"vllm.{type(layer).__name__}.forward_cuda [flag_gems]"].stock == 0


torch.set_default_dtype(torch.bfloat16)
with set_current_vllm_config(VllmConfig()), torch.device(flag_gems.device), torch.inference_mode():
    x, residual = torch.randn(2, 5, 128)
    norm = RMSNorm(128)
    norm.weight.normal_()
    compare(norm, x)
    compare(norm, x, residual)
    compare(SiluAndMul(compile_native=False), x)
    for is_neox, turning in ((True, 32), (False, 16)):
        compare(RotaryEmbedding(32, turning, 64, 1e4, is_neox, torch.bfloat16), torch.randint(64, (5,)), x, residual)
    out = torch.empty_like(x)
    _custom_ops.rms_norm(out, x, norm.weight, 1e-6)
    assert_close(out, norm.forward_native(x), rtol=2e-2, atol=2e-2)

assert all(each.applied for each in outcomes), [each for each in outcomes if not each.applied]
print(flag_gems.stats())
print("all agree")
