"""Losses."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind, kind_by_shapes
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


def _transcripts(t: Tensors, frames: int, batch: int, classes: int, labels: int) -> tuple[Any, ...]:
    log_probs = t(batch, frames, classes).log_softmax(2).transpose(0, 1).requires_grad_()
    lengths = [[most - most * i // (3 * batch) for i in range(batch)] for most in (frames, labels)]
    return log_probs, t.indices(classes - 1, batch, labels) + 1, *lengths


def _ctc_both_ways(log_probs: torch.Tensor, *targets: Any) -> Any:
    loss = F.ctc_loss(log_probs, *targets)
    return loss.detach(), torch.autograd.grad(loss, log_probs)


@kind("ctc_loss and backward (fp32)", "model-ops")
def alignments(t: Tensors) -> Iterator[Case]:
    """Frames, batch, classes and labels: of wav2vec 2.0, a Conformer with word pieces, and text recognition."""
    for shape in ((750, 16, 32, 220), (400, 32, 1024, 80), (40, 256, 97, 25), (26, 8, 37, 10)):
        make = functools.partial(_transcripts, t.of(torch.float32), *shape)
        yield Case(" x ".join(map(str, shape)), make, _ctc_both_ways, on_wall=True)
