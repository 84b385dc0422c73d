"""The CTC loss and its backward."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import NONDETERMINISTIC, QUICK_SAMPLES, Cases, cases, comparison, reference

_BACKWARDS = ("_ctc_loss_backward", "_ctc_loss_backward.Tensor", "flag_gems::_ctc_gradient")
NONDETERMINISTIC.update(_BACKWARDS)
QUICK_SAMPLES.update(ctc_loss=2, ctc_loss_backward=2)  # each takes the interpreter a second


def _both_ways(t: Tensors, *inputs: Any, blank: int = 0, zero_infinity: bool = False, variant: str = "") -> Cases:
    """The backward pass is given what stock's forward pass saves."""
    forward = call(f"_ctc_loss{variant}", *inputs, blank, zero_infinity)
    yield forward
    losses, alpha = forward()
    yield call(f"_ctc_loss_backward{variant}", t(len(losses)), *inputs, losses, alpha, blank, zero_infinity)


@cases("ctc_loss", "ctc_loss_backward")
def alignments(t: Tensors) -> Cases:
    log_probs, targets = t(4, 11, 5).log_softmax(2).transpose(0, 1), t.indices(4, 4, 6) + 1
    yield from _both_ways(t, log_probs, targets, [11, 9, 6, 1], [5, 3, 0, 1])
    yield from _both_ways(t, log_probs, targets, [11, 2, 0, 0], [4, 5, 0, 1], zero_infinity=True)
    lengths = torch.tensor([[11, 10, 9, 8], [3, 1, 0, 2]], device=t.device)
    yield from _both_ways(t, log_probs, (targets[0] - 1).int(), *lengths, blank=4, variant=".Tensor")
    frames, labels, classes = (45, 33, 140) if t.on_cpu else (700, 300, 1500)
    long = t(frames, 1, classes).log_softmax(2), t.indices(classes - 1, 1, labels) + 1
    yield from _both_ways(t, *long, [frames], [labels])
    yield call("_ctc_loss", log_probs, targets, [12, 9, 6, 1], [5, 3, 0, 1])
    yield call("_ctc_loss", log_probs, targets, [11, 9, 6, 1], [7, 3, 0, 1])


@cases("ctc_loss", "ctc_loss_backward")
def planned_halves(t: Tensors) -> Cases:
    """The ops that those are composed of."""
    log_probs, targets = t(5, 2, 4).log_softmax(2), t.indices(3, 2, 2) + 1
    lengths = torch.tensor([5, 4, 2, 1, 0, 0], device=t.device)
    yield call("flag_gems::_ctc_alpha", log_probs, targets, lengths, 5, 0)
    saved = torch.ops.aten._ctc_loss(log_probs, targets, [5, 4], [2, 1])
    yield call("flag_gems::_ctc_gradient", t(2), log_probs, targets, lengths, *saved, 0, False)


def _unpacked(targets: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, list[int], list[int]]:
    inputs, labels, _ = lengths.view(3, -1).tolist()
    return targets, inputs, labels


@reference("flag_gems::_ctc_alpha")
def _alpha(log_probs: torch.Tensor, targets: torch.Tensor, lengths: torch.Tensor, states: int, blank: int) -> Any:
    return torch.ops.aten._ctc_loss(log_probs, *_unpacked(targets, lengths), blank)


@reference("flag_gems::_ctc_gradient")
def _gradient(
    grad: torch.Tensor, log_probs: torch.Tensor, targets: torch.Tensor, lengths: torch.Tensor, *rest: Any
) -> Any:
    return torch.ops.aten._ctc_loss_backward(grad, log_probs, *_unpacked(targets, lengths), *rest)


@comparison("_ctc_loss", "_ctc_loss.Tensor", "flag_gems::_ctc_alpha")
def _close_within_the_lengths(case: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """Beyond them stock may leave alpha uninitialised, but its backward pass on a GPU needs -inf."""
    given = case.arguments[2].view(3, -1)[:2] if case.key.startswith("flag_gems") else case.arguments[2:4]
    frames, labels = (torch.as_tensor(each).cpu()[:, None, None] for each in given)
    _, most_frames, states = ours[1].shape
    inside = (torch.arange(most_frames)[:, None] < frames) & (torch.arange(states) <= 2 * labels)
    assert ours[1].cpu()[~inside].isneginf().all(), "alpha is not -inf beyond the lengths"
    compare.assert_accurate(ours[0], stock[0], exact[0])
    compare.assert_accurate(*(each[1].cpu()[inside] for each in (ours, stock, exact)))


@comparison(*_BACKWARDS)
def _close_for_the_loss(case: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """A share is exp(alpha + beta + loss), so it keeps each frame's rounding of numbers as large as the loss."""
    grad, log_probs, losses = case.arguments[0], case.arguments[1], case.arguments[-4]
    largest = (losses.nan_to_num(0, 0).abs().max().item() + 1) * grad.abs().max().item()
    floor = torch.finfo(grad.dtype).eps * largest * len(log_probs) ** 0.5
    compare.assert_accurate(ours[0], stock[0], exact[0], floor)
