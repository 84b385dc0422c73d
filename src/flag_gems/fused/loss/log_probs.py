"""Each token's log-probability, entropy, logsumexp and top token, from hidden states and the output layer's weights.

The backward pass computes the logits again: four matmuls. For the tokens that the caller chose to keep it takes three.
The forward pass turns their logits into their log-probabilities' gradient, which then only lacks a factor for each
token. With a frozen output layer it takes two. Each token's log-probability then has a gradient for that token's input
alone, so the forward pass can multiply it out, and the backward only scales it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fused.binding import autocast, backward_op, differentiable, needs_grad
from flag_gems.fused.loss import chunks, reference
from flag_gems.fused.loss.chunks import Head, for_all_tokens
from flag_gems.fused.loss.head import head_statistics
from flag_gems.fused.loss.statistics import DECLARATION, chunk_statistics, chunk_statistics_backward, empty_statistics
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.dtypes import compute_type

_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, int? ignore_index, float scale, float? cap"


def _without_ignored(head: Head, target: Tensor, ignore_index: int | None) -> tuple[Head, Tensor, Tensor | None]:
    valid(target.shape == head.x.shape[:1], "the target must be one class index a token")
    counted = None if ignore_index is None else chunks.counted_tokens(target != ignore_index)
    return head.of_tokens(counted), target if counted is None else target[counted], counted


def _empty_shortcuts(head: Head, kept_tokens: int, with_jacobian: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities' gradients: for the first tokens' logits, with its factors, and for the input."""
    kept = head.new_buffer(kept_tokens, head.weight.shape[0])
    factors = kept.new_ones(kept.shape[:1], dtype=compute_type(kept.dtype))
    return kept, factors, head.x.new_empty(head.x.shape if with_jacobian else (0,))


def chunk_log_probs(
    head: Head, target: Tensor, ignore_index: int | None, scale: float, cap: float | None, room: Tensor,
    with_gradient: bool, in_epilogue: bool, details: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """`stats` and the top tokens. `room` may get the logits' gradient, and the third result is what that lacks."""
    if in_epilogue:
        return head_statistics(*head[:2], target, ignore_index, scale, details, room if with_gradient else None)
    stats, top = chunk_statistics(head.logits_in(room), target, ignore_index, scale, cap)
    if with_gradient:
        grads = torch.zeros_like(stats[:3])
        grads[0] = top >= 0
        chunk_statistics_backward(room, grads, stats, target, 0, scale, cap)
    return stats, top, None


@op(
    f"flag_gems::linear_log_probs({_OPERANDS}, int? chunk_size, int kept_tokens, bool with_jacobian)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=reference.linear_log_probs,
    composed=True,
    **DECLARATION,
)
def run_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int | None, scale: float,
    cap: float | None, chunk_size: int | None, kept_tokens: int, with_jacobian: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The three differentiable results, the top tokens, `stats`, and the shortcuts."""
    Head(x, weight, bias).check(chunk_size)
    valid(not (kept_tokens and with_jacobian), "the Jacobian overwrites the logits")
    kept, kept_factors, jacobian = _empty_shortcuts(Head(x, weight, bias), kept_tokens, with_jacobian)
    head, target, counted = _without_ignored(Head(x, weight, bias), target, ignore_index)
    others = max(len(target) - len(kept), 0)
    # Whatever is kept, the same tokens get the same kernel, and so a model and its reference the same results.
    in_epilogue = head.of_tokens(slice(chunk_size)).suits_epilogue(cap, details=True)
    has_logits = with_jacobian or not in_epilogue  # else only partial statistics take memory, a tenth as much at most
    rows = chunk_size or chunks.chunk_rows(others, len(weight) * x.itemsize // (1 if has_logits else 10))
    buffer = head.new_buffer(min(rows, others) if has_logits else 0, len(weight))
    parts = [(slice(0, len(kept)), kept)]
    parts += [(slice(start, start + rows), buffer) for start in range(len(kept), len(target), rows)]
    results = []
    for chunk, room in parts[1:] if others and not len(kept) else parts:
        labels, is_kept = target[chunk], room is kept
        room = room[: len(labels), : len(weight)]
        options = (ignore_index, scale, cap, room, is_kept or with_jacobian, in_epilogue)
        stats, top, factors = chunk_log_probs(head.of_tokens(chunk), labels, *options)
        results.append((stats, top))
        if with_jacobian:
            chunks.input_gradient(jacobian[: len(target)][chunk], room, weight, factors)
        elif is_kept and factors is not None:
            kept_factors[: len(labels)] = factors
    stats, top = (torch.cat(each, -1) for each in zip(*results))
    stats, top = for_all_tokens(stats, counted, len(x), dim=1), for_all_tokens(top, counted, len(x), fill=-1)
    if with_jacobian and counted is not None:
        jacobian = for_all_tokens(jacobian[: len(target)], counted, len(x))
    return *[each.clone() for each in stats[:3]], top, stats, kept, kept_factors, jacobian


@op(
    f"flag_gems::linear_log_probs_backward(Tensor grads, Tensor stats, Tensor kept, Tensor factors, {_OPERANDS},"
    " int? chunk_size, bool[] gradients) -> (Tensor, Tensor, Tensor)",
    reference=reference.linear_log_probs_backward,
    composed=True,
    **DECLARATION,
)
def run_backward(
    grads: Tensor, stats: Tensor, kept: Tensor, factors: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None,
    target: Tensor, ignore_index: int | None, scale: float, cap: float | None, chunk_size: int | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    """Of the kept tokens, only the log-probabilities may have a gradient."""
    grads = grads if ignore_index is None else grads.where(target != ignore_index, 0)
    head, target, counted = _without_ignored(Head(x, weight, bias), target, ignore_index)
    grads, stats = (grads, stats) if counted is None else (grads[:, counted], stats[:, counted])
    columns, split = chunks.chunk_columns(head, chunk_size, x.itemsize), min(len(kept), len(target))
    rest, kept = slice(split, None), kept[:split, : len(weight)]
    if split == len(target):
        columns = max(len(weight), 1)
    buffer = head.new_buffer(len(target) if split < len(target) else 0, columns)

    def grad_logits(classes: slice) -> Tensor:
        if split == len(target):
            return kept
        logits = head.of_tokens(rest).of_classes(classes).logits_in(buffer[rest])
        chunk_statistics_backward(logits, grads[:, rest], stats[:, rest], target[rest], classes.start, scale, cap)
        out = buffer[:, : logits.shape[1]]
        out[:split] = kept[:, classes]
        return out

    lacking = F.pad(factors[:split] * grads[0, :split], (0, len(target) - split), value=1) if split else None
    grad_x, *others = chunks.gradients_by_classes(head, columns, wanted, grad_logits, lacking)
    return for_all_tokens(grad_x, counted if wanted[0] else None, len(x)), *others


def _fake(x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> Any:
    stats, top = empty_statistics(x, target)
    return *[each.clone() for each in stats[:3]], top, stats, *_empty_shortcuts(Head(x, weight, bias), *rest[-2:])


def _save(ctx: Any, result: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> None:
    *ctx.options, _, with_jacobian = rest
    ctx.mark_non_differentiable(*result[3:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(result[7] if with_jacobian else None, *result[4:7], x, weight, bias, target)


def _backward(ctx: Any, *grads: Any) -> Any:
    if all(each is None for each in grads[:3]):
        return (None,) * 10
    needed, (jacobian, stats, kept, factors, *operands) = ctx.needs_input_grad[:3], ctx.saved_tensors
    if jacobian is not None and grads[1] is grads[2] is None and not (any(needed[1:]) or torch.is_grad_enabled()):
        return (jacobian * grads[0][:, None]).to(jacobian.dtype), *[None] * 9
    stacked = torch.stack([torch.zeros_like(stats[0]) if each is None else each for each in grads[:3]])
    if grads[1] is not None or grads[2] is not None:
        kept, factors = kept[:0], factors[:0]
    gradients = _linear_backward(stacked, stats, kept, factors, *operands, *ctx.options, needed)
    return *[each if needs else None for each, needs in zip(gradients, needed)], *[None] * 7


_linear_log_probs = differentiable("linear_log_probs", _fake, _save, _backward)
_linear_backward = backward_op(
    "linear_log_probs_backward",
    lambda grads, stats, kept, factors, x, weight, *rest: tuple(chunks.empty_gradients(x, weight, rest[-1], x.dtype)),
)


def linear_log_probs(
    head: Head, target: Tensor, ignore_index: int | None, scale: float, cap: float | None, kept_tokens: int,
    chunk_size: int | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """For a matrix of tokens: the results of `TokenStatistics`, and `stats`."""
    x, weight, bias = autocast(*head)
    # In float16 the gradient underflows until the loss scale has been applied.
    is_early = x.dtype is not torch.float16 and not torch_private.is_transforming()
    with_jacobian = is_early and needs_grad(x) and not needs_grad(weight, bias)
    options = (chunk_size, kept_tokens if is_early and needs_grad(weight, bias) else 0, with_jacobian)
    return _linear_log_probs(x, weight, bias, target, ignore_index, scale, cap, *options)[:5]


class TokenStatistics(NamedTuple):
    """Each has the target's shape. An ignored token has zeros, and -1 as its top token."""

    log_probs: Tensor
    entropy: Tensor
    logsumexp: Tensor
    top_token: Tensor


def fused_linear_log_probs(
    inp: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = -100,
    chunk_size: int | None = None,
    kept_tokens: int = 0,
) -> TokenStatistics:
    """Statistics of `softmax(linear(inp, weight, bias))`, in float32. `inp` is (*, H), `weight` (V, H), `target` (*).

    The logits are multiplied by `logit_scale`, softcapped, and divided by `temperature`, in that order. Ignored tokens
    are left out of the matmuls, for which the host waits for the device. With `ignore_index=None` it does not.
    The logits of up to `kept_tokens` tokens are kept for the backward pass, which otherwise computes them again.
    """
    if target.shape != inp.shape[:-1]:
        raise ValueError(f"an input of shape {[*inp.shape]} does not fit a target of shape {[*target.shape]}")
    if kept_tokens < 0:
        raise ValueError(f"kept_tokens cannot be negative: {kept_tokens}")
    head = Head(inp.reshape(target.numel(), inp.shape[-1]), weight, bias)
    transform = chunks.at_temperature(logit_scale, softcap, temperature)
    results = linear_log_probs(head, target.reshape(-1), ignore_index, *transform, kept_tokens, chunk_size)
    return TokenStatistics(*[each.view(target.shape) for each in results[:4]])
