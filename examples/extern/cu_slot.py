"""A CUDA file in an `OpSlot`. Needs an NVIDIA GPU and nvcc."""

from pathlib import Path

import torch

import flag_gems

source = Path(__file__).with_name("rms_norm.cu")
flag_gems.extern.register("rms_norm", "standard", "mine", source, "rms_norm", flags=["-DTHREADS=512"])
rms_norm = flag_gems.OpSlot("rms_norm", "standard")
rms_norm.bind("mine")

x = torch.randn(64, 4096, device="cuda", dtype=torch.bfloat16)
weight = torch.randn_like(x[0])
ours = rms_norm(x, weight, 1e-6)  # the CUDA kernel
rms_norm(x.float(), weight.float(), 1e-6)  # declined, so the Triton kernel runs

torch.testing.assert_close(ours, torch.nn.functional.rms_norm(x, [4096], weight, 1e-6))
print(flag_gems.stats())
