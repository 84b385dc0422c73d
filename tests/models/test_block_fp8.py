"""transformers' block-FP8 layers give the product of their dequantised operands."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.fused.quantization.reference import dequantise, quantise_groups

fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
BLOCK = (128, 128)


def filled(module):
    torch.manual_seed(0)
    for name, each in module.requires_grad_(False).named_parameters():
        each.copy_(torch.rand(each.shape) / 8 if "scale" in name else torch.randn(each.shape))
    return flag_gems.apply_kernels(module.to(flag_gems.device))


def product(x, weight, scales):
    rounded = dequantise(*quantise_groups(x, 128, 1e-10, weight.dtype, False, False), (1, 128))
    return rounded @ dequantise(weight, scales, BLOCK).t()


def test_linear():
    layer, x = filled(fp8.FP8Linear(256, 136, BLOCK, has_bias=True)), torch.randn(2, 3, 256, device=flag_gems.device)
    expected = product(x.flatten(0, 1), layer.weight, layer.weight_scale_inv).view(2, 3, -1) + layer.bias
    assert (layer(x) - expected).norm() <= 2e-3 * expected.norm()


def test_experts():
    config = SimpleNamespace(hidden_size=128, num_experts=3, moe_intermediate_size=128, hidden_act="silu")
    experts, x = filled(fp8.FP8Experts(config, BLOCK)), torch.randn(2, 128, device=flag_gems.device)
    chosen, shares = x.new_tensor([[2, 0], [0, 1]]).long(), x.new_tensor([[0.7, 0.3], [0.6, 0.4]])

    def expert(i):
        gate, up = product(x, experts.gate_up_proj[i], experts.gate_up_proj_scale_inv[i]).chunk(2, 1)
        return product(F.silu(gate) * up, experts.down_proj[i], experts.down_proj_scale_inv[i])

    expected = sum(expert(i) * (shares * (chosen == i)).sum(1, keepdim=True) for i in range(3))
    assert (experts(x, chosen, shares) - expected).norm() <= 2e-2 * expected.norm()


def test_static_scales_keep_their_own_code():
    layer = fp8.FP8Linear(128, 128, BLOCK, activation_scheme="static").to(flag_gems.device)
    assert ["block-wise and dynamic" in each.reason for each in flag_gems.kernel_report(layer)] == [True]
