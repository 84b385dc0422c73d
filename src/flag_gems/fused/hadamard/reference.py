"""The Hadamard transform in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.engines.layout import next_power_of_2
from flag_gems.runtime.dispatch.reference import widened


def hadamard(x: Tensor, scale: float) -> Tensor:
    length = x.shape[-1]
    padded = next_power_of_2(max(length, 1))
    y = F.pad(widened(x), (0, padded - length))
    for _ in range(padded.bit_length() - 1):
        even, odd = y[..., 0::2], y[..., 1::2]
        y = torch.cat([even + odd, even - odd], -1)
    return (y[..., :length] * scale).to(x.dtype)
