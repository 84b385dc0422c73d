"""Random tensors for test and benchmark cases."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Tensors:
    """Makes tensors of one dtype on one device, from the device's default generator."""

    device: str
    dtype: torch.dtype

    @property
    def on_cpu(self) -> bool:
        """Then kernels are interpreted, at about a million elements a second, and a case has to be small."""
        return self.device == "cpu"

    def of(self, dtype: torch.dtype) -> Tensors:
        return replace(self, dtype=dtype)

    def __call__(self, *shape: int, grad: bool = False) -> torch.Tensor:
        """Standard normal floats, integers from -9 to 9, or even odds of True."""
        if self.dtype.is_floating_point:
            drawn_as = self.dtype if self.dtype.itemsize > 1 else torch.float32
            return torch.randn(shape, dtype=drawn_as, device=self.device).to(self.dtype).requires_grad_(grad)
        low, high = (0, 2) if self.dtype is torch.bool else (-9 if self.dtype.is_signed else 0, 10)
        return torch.randint(low, high, shape, device=self.device).to(self.dtype)

    def indices(self, below: int, *shape: int) -> torch.Tensor:
        return torch.randint(below, shape, device=self.device)

    def unaligned(self, *shape: int) -> torch.Tensor:
        """Contiguous, one element past an aligned address."""
        return self(math.prod(shape) + 1)[1:].view(shape)

    def special(self) -> torch.Tensor:
        """The dtype's edge cases, and a few ordinary values."""
        if self.dtype.is_floating_point:
            limits = torch.finfo(self.dtype)
            sizes = [0.0, limits.tiny, 1e-3, 0.5, 1.0, 1.5, 2.0, 2.5, 7.0, 30.0, 200.0, limits.max, math.inf]
            values = [*sizes, *(-size for size in sizes), math.nan]
        elif self.dtype is torch.bool:
            values = [False, True]
        else:
            bounds = torch.iinfo(self.dtype)
            values = [v for v in (bounds.min, -7, -2, -1, 0, 1, 2, 3, 7, bounds.max) if v >= bounds.min]
        return torch.tensor(values, dtype=torch.float64 if self.dtype.is_floating_point else self.dtype).to(
            self.device, self.dtype
        )


def seed(value: int) -> None:
    """`torch.manual_seed`, without the milliseconds that it spends on the kinds of device that are not in use."""
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(value)


def scattered(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with the dims reversed in memory and a gap after each element."""
    if tensor.numel() < 2 or 0 in tensor.stride():
        return tensor
    holder = tensor.new_zeros((*reversed(tensor.shape), 2))
    return holder[..., 1].permute(*reversed(range(tensor.ndim))).copy_(tensor)
