"""Cases for the fused losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.accuracy import compare
from flag_gems.fused.loss import reference
from flag_gems.harness.calls import AtenCall
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import Cases, cases, comparison


def _labels(t: Tensors, classes: int, *shape: int) -> Tensor:
    labels = t.indices(classes, *shape)
    labels.view(-1)[1::4] = -100
    return labels


@cases("cross_entropy_loss")
def losses(t: Tensors) -> Cases:
    masked = t(3, 2056)
    masked[:, :2048] = -torch.inf
    ends = torch.tensor([0, 4098, 1, -100, 4097, 2000, 6], device=t.device)
    for x, target, weight, reduction, smoothing in (
        (t(6, 10), _labels(t, 10, 6), None, "mean", 0.0),
        (t(5, 4104) * 4, _labels(t, 4104, 5), None, "mean", 0.0),
        (t(7, 4099), ends, None, "none", 0.1),
        (masked, t.indices(8, 3) + 2048, None, "sum", 0.0),
        (t(2, 37, 9, 5), _labels(t, 37, 2, 9, 5), t(37).abs(), "mean", 0.2),
        (t(3, 2500), t(3, 2500).softmax(1), t(2500).abs(), "mean", 0.1),
        (t(10), t.indices(10), None, "none", 0.0),
        (t(0, 10), t.indices(10, 0), None, "mean", 0.0),
    ):
        operands = (x, target, weight, reduction, -100, smoothing)
        loss, stats, divisor = reference.cross_entropy(*operands, False)
        yield own("cross_entropy", *operands, False).but(tolerance=2.0)
        yield own("cross_entropy_backward", t(*loss.shape), stats, divisor, *operands).but(tolerance=4.0)
    yield own("cross_entropy", t(33000, 2), _labels(t, 2, 33000), None, "mean", -100, 0.0, True).but(tolerance=4.0)
    yield own("cross_entropy", t(6, 10), t.indices(10, 6) + 10, None, "mean", -100, 0.0, False).but(faults=True)
    yield own("cross_entropy", t(6, 10), t.indices(10, 5), None, "mean", -100, 0.0, False)
    for logits, grad, cap in ((t(5, 2056)[:, :2051] * 3, t(5), 5.0), (t(5, 2056), None, None), (t(9, 50), t(9), 2.0)):
        target = _labels(t, logits.shape[1], len(logits))
        yield own("_chunk_cross_entropy", logits, target, grad, -100, 0.0, 1.0 if grad is None else 0.7, cap, True).but(
            tolerance=4.0
        )


@comparison("flag_gems::linear_cross_entropy")
def _as_the_backward_rounds(call: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """The weight and bias gradients are float32 sums of terms that have only the input's precision."""
    dtype = call.arguments[0].dtype
    for position, (a, b, c) in enumerate(zip(ours, stock, exact)):
        a, b = (a.to(dtype), b.to(dtype)) if position >= 2 else (a, b)
        inputs, (a, b, c) = compare.fetch([call.tensors, [a, b, c]])
        compare.assert_accurate(a, b, c, compare.cancellation(inputs, a), call.tolerance)


@cases("fused_linear_cross_entropy")
def linear_losses(t: Tensors) -> Cases:
    yield own("_scale", t(9, 16), t.of(torch.float32)())
    yield own("_scale_to", t.of(torch.float32)(9, 16), t.of(torch.float32)(), t.dtype)
    for tokens, classes, has_bias, cap, chunk in (
        (21, 50, True, None, 8),
        (6, 2051, False, 3.0, 4),
        (0, 50, False, None, None),
    ):
        operands = (t(tokens, 16), t(classes, 16) / 4, t(classes) if has_bias else None, _labels(t, classes, tokens))
        options = (-100, 0.1 * has_bias, 1.5, cap, chunk)
        yield own("linear_cross_entropy", *operands, *options, [True, has_bias, has_bias, not has_bias], True).but(
            tolerance=4.0
        )
        yield own("linear_cross_entropy", *operands, *options, [False] * 4, False).but(tolerance=4.0)
        yield own("linear_cross_entropy_backward", t(tokens), *operands, *options, [True, has_bias, False]).but(
            tolerance=4.0
        )


def _logits(t: Tensors, rows: int, classes: int) -> Tensor:
    """In a padded buffer. The first half of the classes of one row has probability 0."""
    logits = (t(rows, classes + -classes % 8) * 3)[:, :classes]
    logits[0, : classes // 2] = -torch.inf
    return logits


@cases("fused_linear_log_probs")
def log_probs(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))
    for logits, *transform in ((_logits(t, 3, 8200), 1.0, None), (t(6, 51) * 3, 0.7, 5.0), (t(2, 16), -2.0, None)):
        rows, classes = logits.shape
        target = _labels(t, classes, rows).index_fill(0, t.indices(1, 1), classes - 1)
        yield own("_chunk_statistics", logits, target, -100, *transform).but(tolerance=4.0)
        stats, grads = reference.chunk_statistics(logits, target, -100, *transform)[0], wide(3, rows) * (target >= 0)
        operands = (logits[:, 8:], grads, stats, target, 8, *transform)
        yield own("_chunk_statistics_backward", *operands).but(tolerance=4.0)
    yield own("_chunk_statistics", t(2, 16).round(), t.indices(16, 2), None, 1.0, None).but(tolerance=4.0)  # ties
    yield own("_chunk_statistics", t(2, 16), t.indices(16, 2) - 16, None, 1.0, None).but(faults=True)
    for tokens, has_bias, cap, chunk in ((11, True, None, 4), (6, False, 3.0, None), (0, False, None, None)):
        head = (t(tokens, 16), t(50, 16) / 4, t(50) if has_bias else None)
        operands = (*head, _labels(t, 50, tokens), -100, 1.25, cap, chunk)
        yield own("linear_log_probs", *operands, 0, not has_bias).but(tolerance=4.0)
        saved, wanted = reference.linear_log_probs(*operands, 0, False)[4:7], [True, True, has_bias]
        yield own("linear_log_probs_backward", wide(3, tokens), *saved, *operands, wanted).but(tolerance=8.0)


@comparison("flag_gems::head_statistics")
def _as_a_gradient(call: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """The statistics are those of rounded logits. The factors are too, and make up for a rounding in `powers`."""
    dtype = call.arguments[0].dtype
    for position, (a, b, c) in enumerate(zip(ours, stock, exact)):
        inputs, (a, b, c) = compare.fetch([call.tensors, [a, b, c]])
        if position == 1:
            assert torch.equal(a, b), "the top tokens differ"
        elif a.is_floating_point():
            compare.assert_accurate(a.to(dtype), b.to(dtype), c, compare.cancellation(inputs, a), call.tolerance)


@cases("head_statistics")
def head_statistics(t: Tensors) -> Cases:
    """Small integers, so that every dtype has the same logits. A scale of 8 shifts some rows by their maxima."""
    for tokens, classes, scale, details, keeps in (
        (70, 520, 0.25, True, True), (9, 304, 8.0, False, True), (5, 51, -1.0, True, False), (0, 8, 1.0, False, False)
    ):  # fmt: skip
        x, weight, powers = t(tokens, 136).round(), (t(classes, 136) / 2).round(), t(tokens, classes) if keeps else None
        operands = (x, weight, _labels(t, classes, tokens), -100, scale, details, powers)
        yield own("head_statistics", *operands).but(tolerance=4.0)
    yield own("head_statistics", t(2, 16), t(8, 16), t.indices(8, 2) + 8, None, 1.0, False, None).but(faults=True)


@cases("fused_linear_divergence")
def divergences(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))
    for beta, classes, cap in ((0.0, 4104, None), (1.0, 51, None), (0.3, 48, 5.0)):
        operands = (_logits(wide, 3, classes), _logits(wide, 3, classes), beta, 0.7, cap, 1.0, None)
        yield own("_chunk_divergence", *operands).but(tolerance=4.0)
        stats = reference.chunk_divergence(*operands)
        yield own("_chunk_divergence_backward", t(3, classes), wide(3), stats, *operands).but(tolerance=8.0)
    for tokens, beta, has_bias, chunk in ((7, 0.5, True, 3), (3, 0.0, False, None), (0, 1.0, False, None)):
        heads = (t(tokens, 16), t(50, 16) / 4, t(50) if has_bias else None, t(tokens, 8), t(50, 8) / 4, None)
        mask = _labels(t, 2, tokens) >= 0 if has_bias else None
        arguments: tuple[Any, ...] = (*heads, mask, beta, 1.25, None, 0.5, 2.0, chunk)
        yield own("linear_divergence", *arguments).but(tolerance=8.0)
        stats, wanted = reference.linear_divergence(*arguments)[1], [True, True, has_bias]
        yield own("linear_divergence_backward", wide(tokens), stats, *arguments, wanted).but(tolerance=8.0)
