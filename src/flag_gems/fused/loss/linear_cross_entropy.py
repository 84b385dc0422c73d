"""A linear layer and cross entropy, a chunk of tokens at a time, so that only one chunk's logits ever exist.

Where the loss is summed, the forward pass turns each chunk's logits into their gradient at once and multiplies that
out, and the backward only scales the results: three matrix products, as without fusion. Otherwise the backward computes
the logits again. So it does in float16, where gradients underflow until the loss scale has been applied.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import autocast, differentiable, forward_only, needs_grad
from flag_gems.fused.loss.cross_entropy import REDUCTIONS, chunk_cross_entropy
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.operands import TensorSpec

_CHUNK_BYTES = 2**29
_UNSPLIT_BYTES = 2**25
_LEAST_ROWS = 1024  # with fewer, the products wait for the weight and its gradient to cross the memory bus
_MOST_CHUNKS = 16  # each one rounds the weight's gradient once more

_OPERANDS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float smoothing, float? cap,"
    " int? chunk_size, bool[] gradients"
)
_DECLARATION: dict[str, Any] = dict(name="fused_linear_cross_entropy", dtypes=FLOATS, opinfos=[], composed=True)


class _Options(NamedTuple):
    ignore_index: int
    smoothing: float
    cap: float | None
    chunk_size: int | None
    gradients: Sequence[bool]  # which to compute, of x, weight and bias


def chunk_rows(tokens: int, row_bytes: int) -> int:
    if tokens * row_bytes <= _UNSPLIT_BYTES:
        return max(tokens, 1)
    chunks = min(max(cdiv(tokens, max(_CHUNK_BYTES // row_bytes, _LEAST_ROWS)), 2), _MOST_CHUNKS)
    return cdiv(tokens, chunks * 128) * 128


def _empty_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    shapes = (x.shape, weight.shape, weight.shape[:1])
    return [x.new_empty(shape if want else (0,)) for shape, want in zip(shapes, wanted)]


def _by_chunks(
    grad: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: _Options
) -> tuple[Tensor, ...]:
    """Each token's loss, and the gradients of their sum, weighted by `grad`."""
    valid(x.dtype in FLOATS and weight.dtype is x.dtype, "the input and the weight must be floats of one dtype")
    valid(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "the input does not fit the weight")
    valid(target.shape == x.shape[:1] and target.dtype in INDICES, "the target must be one class index a token")
    valid(options.chunk_size is None or options.chunk_size > 0, "chunk_size must be positive")
    tokens, classes, wanted = len(x), len(weight), options.gradients
    rows = options.chunk_size or chunk_rows(tokens, classes * x.itemsize)
    buffer = x.new_empty((min(rows, tokens), cdiv(classes, 8) * 8))[:, :classes]  # aligned rows, whatever the classes
    grad_x, grad_weight, grad_bias = _empty_gradients(x, weight, wanted)
    losses, bias_parts = [], []
    for start in range(0, max(tokens, 1), rows):
        chunk = slice(start, start + rows)
        inputs, logits = x[chunk], buffer[: tokens - start]
        if bias is None:
            torch.mm(inputs, weight.t(), out=logits)
        else:
            torch.addmm(bias, inputs, weight.t(), out=logits)
        scale = None if grad is None else grad[chunk]
        losses.append(chunk_cross_entropy(logits, target[chunk], scale, *options[:3], any(wanted))[0])
        if wanted[0]:
            torch.mm(logits, weight, out=grad_x[chunk])
        if wanted[1] and start:
            grad_weight.addmm_(logits.t(), inputs)
        elif wanted[1]:
            torch.mm(logits.t(), inputs, out=grad_weight)
        if wanted[2]:
            bias_parts.append(logits.sum(0, dtype=compute_type(x.dtype)))
    if bias_parts:
        grad_bias.copy_(torch.stack(bias_parts).sum(0))
    return torch.cat(losses), grad_x, grad_weight, grad_bias


@op(f"flag_gems::linear_cross_entropy({_OPERANDS}, bool sums) -> (Tensor, Tensor, Tensor, Tensor)", **_DECLARATION)
def run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    options, sums = _Options(*rest[:-1]), rest[-1]
    valid(sums or not any(options.gradients), "only a sum has gradients before the backward pass")
    losses, *gradients = _by_chunks(None, x, weight, bias, target, options)
    return losses.sum() if sums else losses, *gradients


@op(f"flag_gems::linear_cross_entropy_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)", **_DECLARATION)
def run_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _by_chunks(grad.expand(x.shape[:1]), x, weight, bias, target, _Options(*rest))[1:]


@triton.jit
def _times(x, factor):
    return tl.where(x == 0, 0.0, x * factor)  # the mean of no tokens has an infinite factor, and no gradient


@op(
    "flag_gems::_scale(Tensor x, Tensor factor) -> Tensor", name="fused_linear_cross_entropy", dtypes=FLOATS, opinfos=[]
)
def plan_scale(p: PlanBuilder, x: TensorSpec, factor: TensorSpec) -> TensorSpec:
    """`x * factor` would round the factor to the dtype of `x` first, and so bias every gradient alike."""
    out = p.empty(x.shape, x.dtype)
    map_elements(p, _times, [out], [x, factor], label="scale", casts=[(None, compute_type(x.dtype))] * 2)
    return out


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    wanted, sums = rest[-2:]
    return x.new_empty(() if sums else x.shape[:1], dtype=compute_type(x.dtype)), *_empty_gradients(x, weight, wanted)


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    return tuple(_empty_gradients(x, weight, rest[-1]))


def _save(ctx: Any, result: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> None:
    ctx.options = _Options(*rest[:-1])
    ctx.is_done = all(has or not needs for has, needs in zip(ctx.options.gradients, ctx.needs_input_grad))
    ctx.mark_non_differentiable(*result[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(result[1:] if ctx.is_done else (x, weight, bias, target)))


def _backward(ctx: Any, grad: Tensor | None, *unused: Any) -> Any:
    if grad is None:
        return (None,) * 10
    needed = ctx.needs_input_grad[:3]
    if ctx.is_done:
        gradients = [_scale(each, grad) if needs else None for each, needs in zip(ctx.saved_tensors, needed)]
    else:
        gradients = _linear_backward(grad, *ctx.saved_tensors, *ctx.options[:-1], needed)
    return *[each if needs else None for each, needs in zip(gradients, needed)], *[None] * 7


linear_cross_entropy = differentiable("linear_cross_entropy", _fake, _save, _backward)
_scale = forward_only("_scale", lambda x, factor: x.new_empty(x.shape))
_linear_backward = forward_only("linear_cross_entropy_backward", _fake_backward)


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
) -> Tensor:
    """The cross entropy of `linear(inp, weight, bias)`, in float32. `inp` is (*, H), `weight` (V, H), `target` (*).

    With `softcap` the logits become `softcap * tanh(logits / softcap)`. `chunk_size` is the number of tokens whose
    logits exist at one time; by default those take about 512 MiB.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f"the reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if target.shape != inp.shape[:-1]:
        raise ValueError(f"an input of shape {[*inp.shape]} does not fit a target of shape {[*target.shape]}")
    inp, weight, bias = autocast(inp, weight, bias)
    sums = reduction != "none"
    gradients = [sums and inp.dtype is not torch.float16 and needs_grad(each) for each in (inp, weight, bias)]
    operands = (inp.reshape(target.numel(), inp.shape[-1]), weight, bias, target.reshape(-1))
    loss = linear_cross_entropy(*operands, ignore_index, label_smoothing, softcap, chunk_size, gradients, sums)[0]
    if reduction == "mean":
        return loss / (target != ignore_index).sum()
    return loss if sums else loss.view(target.shape)
