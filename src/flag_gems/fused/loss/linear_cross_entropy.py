"""A linear layer and cross entropy, a chunk of tokens at a time, so that only one chunk's logits ever exist.

Where the loss is summed, the forward pass turns each chunk's logits into their gradient and multiplies that out, and
the backward only scales the results: three matmuls, as without fusion. Otherwise the backward recomputes the logits.
It also does in float16, where gradients underflow until the loss scale has been applied.

The gradients of the weight and the bias add up over the chunks in float32, and are rounded once, after scaling.
With few tokens, all the logits take about the memory of that sum for the weight. Their gradient is then kept
instead, and the backward pass multiplies it out.

Where it is faster, the output layer's matmul gives the loss and that gradient itself: see `head`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.fused.binding import autocast, backward_op, differentiable, needs_grad
from flag_gems.fused.loss import reference
from flag_gems.fused.loss.chunks import Head, accumulate, by_token, chunk_rows, empty_gradients, input_gradient, slices
from flag_gems.fused.loss.cross_entropy import REDUCTIONS, chunk_cross_entropy
from flag_gems.fused.loss.head import head_statistics
from flag_gems.fused.loss.scaling import scaled, scaled_to
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type

_OPERANDS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float smoothing, float scale,"
    " float? cap, int? chunk_size, bool[] gradients"
)
_DECLARATION: dict[str, Any] = dict(name="fused_linear_cross_entropy", dtypes=FLOATS, opinfos=[], composed=True)
_MOST_KEPT_BYTES = 2**31


class _Options(NamedTuple):
    ignore_index: int
    smoothing: float
    scale: float
    cap: float | None
    chunk_size: int | None
    gradients: Sequence[bool]  # which to compute, of x, weight and bias, and in the forward pass of the logits


def _by_chunks(
    grad: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: _Options
) -> tuple[Tensor, ...]:
    """Each token's loss, and the gradients of their sum, weighted by `grad`. Then the kept logits' factors."""
    head, wanted = Head(x, weight, bias), options.gradients
    head.check(options.chunk_size)
    valid(target.shape == x.shape[:1] and target.dtype in INDICES, "the target must be one class index a token")
    keeps = any(wanted[3:])
    rows = max(len(x), 1) if keeps else options.chunk_size or chunk_rows(len(x), len(weight) * x.itemsize)
    buffer = head.new_buffer(rows, len(weight))
    grad_x, grad_weight, grad_bias = empty_gradients(x, weight, wanted, compute_type(x.dtype))
    grad_bias.zero_()
    losses, factors = [], None
    in_epilogue = not options.smoothing and head.of_tokens(slice(rows)).suits_epilogue(options.cap)
    for chunk in slices(len(x), rows):
        part, upstream = head.of_tokens(chunk), None if grad is None else grad[chunk]
        if in_epilogue:
            logits = buffer[: len(part.x)]
            operands = (target[chunk], options.ignore_index, options.scale, False, logits if any(wanted) else None)
            stats, _, factors = head_statistics(part.x, weight, *operands)
            losses.append(0 - stats[0])
            factors = -factors if upstream is None else scaled(factors, -upstream)
        else:
            logits = part.logits_in(buffer)
            losses.append(chunk_cross_entropy(logits, target[chunk], upstream, *options[:4], any(wanted))[0])
        if wanted[0]:
            input_gradient(grad_x[chunk], logits, weight, factors)
        if wanted[1]:
            accumulate(grad_weight, logits.t(), by_token(part.x, factors), beta=1 if chunk.start else 0)
        if wanted[2]:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    if keeps and buffer.shape[1] > len(weight):
        buffer[:, len(weight) :].zero_()
    if factors is None or not keeps:
        factors = losses[0].new_ones(len(x) if keeps else 0)
    return torch.cat(losses), grad_x, grad_weight, grad_bias, buffer if keeps else x.new_empty(0), factors


@op(
    f"flag_gems::linear_cross_entropy({_OPERANDS}, bool sums) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=reference.linear_cross_entropy,
    **_DECLARATION,
)
def run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    options, sums = _Options(*rest[:-1]), rest[-1]
    valid(sums or not any(options.gradients), "only a sum has gradients before the backward pass")
    losses, *gradients = _by_chunks(None, x, weight, bias, target, options)
    return losses.sum() if sums else losses, *gradients


@op(
    f"flag_gems::linear_cross_entropy_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    reference=reference.linear_cross_entropy_backward,
    **_DECLARATION,
)
def run_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    gradients = _by_chunks(grad.expand(x.shape[:1]), x, weight, bias, target, _Options(*rest))[1:4]
    return tuple([each.to(x.dtype) for each in gradients])


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    wanted, sums = rest[-2:]
    compute = compute_type(x.dtype)
    loss = x.new_empty(() if sums else x.shape[:1], dtype=compute)
    kept = Head(x, weight, None).new_buffer(x.shape[0], weight.shape[0]) if wanted[3] else x.new_empty(0)
    return loss, *empty_gradients(x, weight, wanted, compute), kept, loss.new_empty(kept.shape[0])


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    return tuple(empty_gradients(x, weight, rest[-1], x.dtype))


def _save(ctx: Any, result: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> None:
    ctx.options = _Options(*rest[:-1])
    of_x, of_weight, of_bias, ctx.keeps = ctx.options.gradients
    ctx.is_done = all(
        has or not needs for has, needs in zip((of_x, of_weight or ctx.keeps, of_bias), ctx.needs_input_grad)
    )
    ctx.mark_non_differentiable(*result[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, bias, target, *(result[1:] if ctx.is_done else ()))


def _backward(ctx: Any, grad: Tensor | None, *unused: Any) -> Any:
    if grad is None:
        return (None,) * 11
    needed, (x, weight, bias, target, *done) = ctx.needs_input_grad[:3], ctx.saved_tensors
    if ctx.is_done and not torch.is_grad_enabled():  # the finished gradients cannot be differentiated again
        gradients = [scaled(done[0], grad) if needed[0] else None, None, None]
        if needed[1] and ctx.keeps:
            factors = (done[4] * grad).where(target != ctx.options.ignore_index, 0)  # the mean of none is infinite
            gradients[1] = done[3][:, : weight.shape[0]].t() @ by_token(x, factors)
        elif needed[1]:
            gradients[1] = scaled_to(done[1], grad, x.dtype)
        if needed[2]:
            gradients[2] = scaled_to(done[2], grad, x.dtype)
    else:
        gradients = _linear_backward(grad, x, weight, bias, target, *ctx.options[:-1], needed)
    return *[each if needs else None for each, needs in zip(gradients, needed)], *[None] * 8


linear_cross_entropy = differentiable("linear_cross_entropy", _fake, _save, _backward)
_linear_backward = backward_op("linear_cross_entropy_backward", _fake_backward)


def _can_keep_logits(tokens: int, weight: Tensor) -> bool:
    logits, total = tokens * len(weight) * weight.itemsize, weight.numel() * max(weight.itemsize, 4)
    return logits <= total or logits <= min(2 * total, _MOST_KEPT_BYTES)


def fused_linear_cross_entropy(
    inp: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """The cross entropy of `linear(inp, weight, bias)`, in float32. `inp` is (*, H), `weight` (V, H), `target` (*).

    The logits are multiplied by `logit_scale`, and with `softcap` then become `softcap * tanh(logits / softcap)`.
    `chunk_size` is the number of tokens whose logits exist at one time; by default those take about 512 MiB.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f"the reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if target.shape != inp.shape[:-1]:
        raise ValueError(f"an input of shape {[*inp.shape]} does not fit a target of shape {[*target.shape]}")
    inp, weight, bias = autocast(inp, weight, bias)
    sums = reduction != "none"
    in_forward = sums and inp.dtype is not torch.float16 and not torch_private.is_transforming()
    gradients = [in_forward and needs_grad(each) for each in (inp, weight, bias)]
    keeps = False
    if gradients[1] and chunk_size is None and _can_keep_logits(target.numel(), weight):
        gradients[1], keeps = False, True
    operands = (inp.reshape(target.numel(), inp.shape[-1]), weight, bias, target.reshape(-1))
    options = _Options(ignore_index, label_smoothing, float(logit_scale), softcap, chunk_size, [*gradients, keeps])
    loss = linear_cross_entropy(*operands, *options, sums)[0]
    if reduction == "mean":
        return loss / (target != ignore_index).sum()
    return loss if sums else loss.view(target.shape)
