"""Complex multiplication."""

from __future__ import annotations

import torch

from flag_gems.benchmark.case import kind_by_shapes
from flag_gems.harness.tensors import Tensors


def _pairs(t: Tensors, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return t(*shape, 2), t(*shape, 2)


def _heads_and_turns(t: Tensors, batch: int, length: int, heads: int, pairs: int) -> tuple[torch.Tensor, torch.Tensor]:
    return t(batch, length, heads, pairs, 2), t(length, 1, pairs, 2)


def _multiply(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(y))


_ROTARY = {"model-ops": [(4, 2048, 32, 64), (1, 512, 8, 32), (8, 1, 32, 64)]}
for _bits, _dtype in ((64, torch.float32), (128, torch.float64)):
    kind_by_shapes(f"complex{_bits} mul, rotary", _multiply, _heads_and_turns, _dtype, None, **_ROTARY)
    kind_by_shapes(f"complex{_bits} mul", _multiply, _pairs, _dtype, None, **{"model-ops": [(4096, 2049)]})
