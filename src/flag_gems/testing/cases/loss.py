"""Losses and their backwards."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.reduction.softmax import as_functional
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, comparison

_REDUCTIONS = (0, 1, 2)  # none, mean, sum


def _classifications(t: Tensors) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The name of the op, and its arguments."""
    labels = t.of(torch.int64)
    for reduction in _REDUCTIONS:
        yield "nll_loss", (t(1100, 7), labels.indices(7, 1100), None, reduction, 3)
        yield "nll_loss", (t(9, 5).t(), labels.indices(9, 10)[::2], t(9).abs(), reduction, -100)
        yield "nll_loss", (t(4, 3), labels.indices(1, 4) - 100, None, reduction, -100)
        yield "nll_loss", (t(0, 3), labels.indices(3, 0), None, reduction, -100)
        for ignored in (0, -100):
            yield "nll_loss", (t(5), labels.indices(1), t(5).abs(), reduction, ignored)
        yield "nll_loss2d", (t(3, 5, 20, 12)[..., 1:], labels.indices(5, 3, 20, 11), t(5).abs(), reduction, 1)
    yield "nll_loss", (t(6, 4), labels.indices(4, 6).byte(), None, 1, -100)


@cases("nll_loss", "nll_loss_backward")
def likelihoods(t: Tensors) -> Cases:
    for name, arguments in _classifications(t):
        forward = call(f"{name}_forward", *arguments)
        yield forward
        loss, total_weight = forward()
        yield call(f"{name}_backward", torch.randn_like(loss), *arguments, total_weight.nan_to_num())
    for wrong in (-1, 3):
        targets = torch.tensor([0, wrong], device=t.device)
        yield call("nll_loss_forward", t(2, 3), targets, None, 1, -100).but(faults=True)
        yield call("nll_loss_backward", t(), t(2, 3), targets, None, 1, -100, t()).but(faults=True)
    yield call("nll_loss_forward", t(2, 3), t.indices(3, 3), None, 1, -100)


@comparison("nll_loss2d_forward", "nll_loss2d_forward.output")
def spatial_likelihood(call: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """Without a reduction, stock leaves the total weight uninitialised."""
    for a, b, c in list(zip(ours, stock, exact))[: 2 if call.arguments[3] else 1]:
        compare.assert_accurate(a, b, c, compare.cancellation(call.tensors[:1], a))


def _layouts(t: Tensors) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """An input, a target and a reduction."""
    yield t(9001), t(9001), 0
    yield t(8, 1100), t(1100, 8).t(), 1
    for reduction in _REDUCTIONS:
        yield t(7, 5).t(), t(5, 7), reduction
    yield t(0, 3), t(0, 3), 1


_REGRESSIONS = {"mse_loss": (), "huber_loss": (0.7,), "smooth_l1_loss": (1.3,)}


@cases(*_REGRESSIONS, *(f"{name}_backward" for name in _REGRESSIONS))
def regressions(t: Tensors) -> Cases:
    for name, knee in _REGRESSIONS.items():
        for x, target, reduction in _layouts(t):
            yield call(name, x, target, reduction, *knee)
            yield call(f"{name}_backward", t() if reduction else t(*x.shape), x, target, reduction, *knee)
        yield call(name, t(4, 3), t.of(torch.float32)(3), 0, *knee)
    yield call("huber_loss", t(3), t(3), 1, 0.0)
    yield call("smooth_l1_loss", t(3), t(3), 1, 0.0)


_ENTROPIES = ("binary_cross_entropy", "binary_cross_entropy_backward")
EXPECTED_DECLINES.update({name: {"the output lacks the input's shape"} for name in _ENTROPIES})
comparison("binary_cross_entropy.out", "nll_loss_forward.output", "nll_loss_backward.grad_input")(as_functional)


@cases(*_ENTROPIES, "binary_cross_entropy_with_logits")
def entropies(t: Tensors) -> Cases:
    for logits, target, reduction in _layouts(t):
        x, target = logits.sigmoid(), target.sigmoid()
        for weight in (None, t(x.shape[-1]).abs()) if x.numel() < 100 else (None,):
            yield call("binary_cross_entropy", x, target, weight, reduction)
            yield call("binary_cross_entropy_backward", t() if reduction else t(*x.shape), x, target, weight, reduction)
            yield call("binary_cross_entropy_with_logits", logits * 30, target, weight, None, reduction)
    yield call("binary_cross_entropy_with_logits", t(4, 3), t.of(torch.float32)(4, 3).sigmoid(), None, t(3).abs(), 0)
    certain = torch.tensor([0, 1, 0, 1], device=t.device, dtype=t.dtype)
    yield call("binary_cross_entropy", certain, certain.sort().values, None, 0)
    yield call("binary_cross_entropy", certain * 2, certain, None, 1).but(faults=True)
