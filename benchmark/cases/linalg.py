"""Triangular solves."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

# (matrices, rows, right-hand sides): of Gaussians' log-densities, Kalman filters and the delta rule's chunks
SYSTEMS = [(65536, 3, 1), (4096, 8, 8), (1024, 32, 1), (2048, 64, 64), (512, 64, 256), (16, 128, 128), (1, 16, 4096)]


def _system(t: Tensors, batch: int, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    return t(batch, n, n) / n**0.5 + 3 * torch.eye(n, device=t.device), t(batch, n, k)


@kind("solve_triangular (fp32)", "model-ops")
def systems(t: Tensors) -> Iterator[Case]:
    solve = partial(torch.linalg.solve_triangular, upper=False)
    for shape in SYSTEMS:
        yield Case(" x ".join(map(str, shape)), partial(_system, t.of(torch.float32), *shape), solve)
