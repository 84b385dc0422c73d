"""Losses."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import kind_by_shapes
from flag_gems.harness.tensors import Tensors


def _classification(t: Tensors, batch: int, classes: int, *space: int) -> tuple[torch.Tensor, torch.Tensor]:
    return t(batch, classes, *space, grad=True), t.indices(classes, batch, *space)


def _nll_both_ways(x: torch.Tensor, target: torch.Tensor) -> Any:
    return torch.autograd.grad(F.nll_loss(x, target), x)


_SCORES = [(2048, 128256), (8, 21, 256, 512)]
kind_by_shapes("nll_loss and backward (fp32)", _nll_both_ways, _classification, torch.float32, other=_SCORES)


def _two(t: Tensors, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return t(*shape), t(*shape).sigmoid()


kind_by_shapes("mse_loss, unreduced", lambda x, y: F.mse_loss(x, y, reduction="none"), _two, other=[(1021, 50257)])
