"""A C++ file behind an aten override, on the CPU: `GEMS_VENDOR=interpreter python cc_override.py`."""

from pathlib import Path

import torch

import flag_gems

flag_gems.extern.register("leaky_relu", "default", "mine", Path(__file__).with_name("leaky_relu.cc"), "leaky_relu")
flag_gems.KERNEL_REGISTRY.prefer("leaky_relu", "default", "mine")

x = torch.randn(4, 8, requires_grad=True)
with flag_gems.only_enable(include=["leaky_relu"]):
    ours = torch.nn.functional.leaky_relu(x, 0.2)  # the C++ kernel, with PyTorch's own gradient
    torch.nn.functional.leaky_relu(x.double(), 0.2)  # declined, so the Triton kernel runs
ours.sum().backward()

torch.testing.assert_close(ours, torch.where(x > 0, x, 0.2 * x))
torch.testing.assert_close(x.grad, torch.where(x > 0, 1.0, 0.2))
print(flag_gems.stats())
