"""The DPO loss (Rafailov et al., "Direct Preference Optimization", 2023), from hidden states and the output layer.

    loss = mean(-log sigmoid(beta * (chosen - rejected))),  of each sequence's summed log-ratio to the reference model

A token's gradient depends on its own pair alone. So the forward pass takes a few whole pairs at a time, and multiplies
out their gradients while it has their logits: three matmuls for any batch, where `fused_linear_log_probs` takes four.
The weight's gradient adds up in float32, and is rounded once, after scaling.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fused.binding import autocast, autograd_function, needs_grad
from flag_gems.fused.loss import chunks
from flag_gems.fused.loss.chunks import Head
from flag_gems.fused.loss.log_probs import chunk_log_probs, linear_log_probs
from flag_gems.fused.loss.scaling import scaled, scaled_to
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.planning.dtypes import compute_type


class DPOLoss(NamedTuple):
    loss: Tensor
    log_probs: Tensor  # of each token, with no gradient


class _Options(NamedTuple):
    beta: float
    ignore_index: int
    scale: float
    cap: float | None


def _margins(log_probs: Tensor, reference: Tensor, target: Tensor, options: _Options) -> Tensor:
    chosen, rejected = (log_probs - reference).where(target != options.ignore_index, 0).sum(1).chunk(2)
    return options.beta * (chosen - rejected)


def _from_log_probs(
    head: Head, target: Tensor, reference: Tensor, options: _Options, kept_tokens: int, chunk_size: int | None = None
) -> DPOLoss:
    log_probs = linear_log_probs(head, target.reshape(-1), *options[1:], kept_tokens, chunk_size)[0].view(target.shape)
    return DPOLoss(-F.logsigmoid(_margins(log_probs, reference, target, options)).mean(), log_probs.detach())


def _runs(lengths: Sequence[int], most: int) -> Iterator[int]:
    """Joins neighbours into runs of about equal length. Only a run of one may be longer than `most`."""
    even, run = sum(lengths) / max(-(sum(lengths) // -most), 1), 0
    for length in lengths:
        if run and (run >= even or run + length > most):
            yield run
            run = 0
        run += length
    yield run


def _forward(
    ctx: Any, x: Tensor, weight: Tensor, target: Tensor, reference: Tensor, options: _Options, chunk_size: int
) -> tuple[Tensor, Tensor]:
    head, (sequences, length), compute = Head(x, weight, None), target.shape, compute_type(x.dtype)
    by_pair = torch.arange(len(x), device=x.device).view(2, -1, length).transpose(0, 1).flatten(1)
    labels = target.reshape(-1)
    counted = labels[by_pair] != options.ignore_index
    positions = by_pair.flatten()[torch.argsort(~counted.flatten(), stable=True)]  # the ignored tokens come last
    grad_x, log_probs = torch.zeros_like(x), x.new_zeros(target.shape, dtype=compute)
    runs = list(_runs(counted.sum(1).tolist(), chunk_size))  # waits for the device
    positions = positions[: sum(runs)]
    buffer, grad_weight = head.new_buffer(max(runs), len(weight)), weight.new_empty(weight.shape, dtype=compute)
    in_epilogue = head.of_tokens(slice(len(positions))).suits_epilogue(options.cap)
    for number, tokens in enumerate(positions.split(runs)):
        part, logits = head.of_tokens(tokens), buffer[: len(tokens), : len(weight)]
        stats, _, lacking = chunk_log_probs(part, labels[tokens], None, *options[2:], logits, True, in_epilogue, False)
        log_probs.view(-1)[tokens] = stats[0]
        margins = _margins(log_probs, reference, target, options)  # those of later pairs are not yet right
        slopes = torch.sigmoid(-margins).to(compute) * (2 * options.beta / sequences)
        factors = torch.cat([-slopes, slopes])[tokens // length] * (1 if lacking is None else lacking)
        chunks.accumulate(grad_weight, logits.t(), chunks.by_token(part.x, factors), beta=min(number, 1))
        chunks.input_gradient(part.x, logits, weight, factors)  # `part.x` is a copy
        grad_x[tokens] = part.x
    ctx.save_for_backward(grad_x, grad_weight, x, weight, target, reference)
    ctx.options = options
    ctx.mark_non_differentiable(log_probs)
    return -F.logsigmoid(margins).mean(), log_probs


def _backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_weight, x, weight, target, reference = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return scaled(grad_x, grad), scaled_to(grad_weight, grad, weight.dtype), *[None] * 4
    # The finished gradients cannot be differentiated again. The views keep a tied weight's other uses out.
    operands = [each.view_as(each).requires_grad_() for each in (x, weight)]
    loss = _from_log_probs(Head(operands[0], operands[1], None), target, reference, ctx.options, 0).loss
    return *torch.autograd.grad(loss, operands, grad, create_graph=True), *[None] * 4


_by_pairs = autograd_function("linear_dpo_loss", _forward, _backward)


def fused_linear_dpo_loss(
    inp: Tensor,
    weight: Tensor,
    target: Tensor,
    reference_log_probs: Tensor,
    bias: Tensor | None = None,
    *,
    beta: float = 0.1,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_size: int | None = None,
) -> DPOLoss:
    """`inp` is (2 * pairs, length, H), with the chosen sequences first. `target` is (2 * pairs, length).

    `reference_log_probs` are each token's under the reference model. The logits of `chunk_size` tokens exist at one
    time, or those of one pair if that is longer. By default they take about the memory of `weight`.
    """
    if inp.ndim != 3 or len(inp) % 2 or not target.shape == reference_log_probs.shape == inp.shape[:2]:
        shapes = [[*each.shape] for each in (inp, target, reference_log_probs)]
        raise ValueError(f"expected (2 * pairs, length, hidden) and twice (2 * pairs, length), not {shapes}")
    options = _Options(beta, ignore_index, float(logit_scale), softcap)
    head = Head(*autocast(inp.flatten(0, 1), weight, bias))
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, not {chunk_size}")
    most = chunk_size or max(inp.shape[2] * 5 // 4, chunks.LEAST_ROWS)
    kept_tokens = chunk_size or max(2 * inp.shape[2], most)  # as much memory as the float32 sum that they spare
    # In float16 the gradient underflows until the loss scale has been applied.
    is_early = head.x.dtype is not torch.float16 and bias is None and not needs_grad(reference_log_probs)
    is_eager = not (torch.compiler.is_compiling() or torch_private.is_transforming() or chunks.is_capturing())
    fits = head.weight.dtype is head.x.dtype and weight.shape[1:] == inp.shape[2:]  # else the other way raises
    if is_early and is_eager and fits and needs_grad(weight) and len(head.x) > kept_tokens:
        with torch.autocast(inp.device.type, enabled=False):
            return DPOLoss(*_by_pairs(*head[:2], target, reference_log_probs, options, most))
    return _from_log_probs(head, target, reference_log_probs, options, kept_tokens, chunk_size)
