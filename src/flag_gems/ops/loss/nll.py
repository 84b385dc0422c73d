"""nll_loss and nll_loss2d: loss[i] = -weight[target[i]] * x[i, target[i]], or 0 for `ignore_index`.

The mean divides by the sum of the weights. A program gathers the scores of BLOCK samples, and a second launch adds up
the programs' sums. The backward zeroes the gradient, and scatters one value for each sample.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.arguments import Integers
from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv, coalesce, like_strides
from flag_gems.engines.reduction import Reducer, reduce
from flag_gems.ops.loss.modes import MEAN, NONE, SUM
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Int64, Opaque, TensorSpec

_BLOCK = 512


class Samples(NamedTuple):
    total: int
    shape: Integers
    scores: TensorSpec  # the input or its gradient
    score_strides: Integers
    class_stride: int
    classes: int
    targets: TensorSpec
    target_strides: Integers
    ignored: Int64
    loss_strides: Integers  # of the unreduced loss or its gradient


@triton.jit(debug=True)
def _locate(samples, weights, weight_stride, COMPUTE: tl.constexpr, BLOCK: tl.constexpr):
    """Each sample's index, whether it counts, the address of its target's score, and its weight."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = index < samples.total
    target = tl.load(samples.targets + offsets(index, samples.shape, samples.target_strides), present).to(tl.int64)
    wanted = present & (target != samples.ignored)
    counts = wanted & (target >= 0) & (target < samples.classes)
    tl.device_assert(counts == wanted, "nll_loss: a target is out of range")
    if weights is None:
        weight = counts.to(COMPUTE)
    else:
        weight = tl.load(weights + target * weight_stride, counts, other=0).to(COMPUTE)
    scores = samples.scores + offsets(index, samples.shape, samples.score_strides) + target * samples.class_stride
    return index, counts, scores, weight


@triton.jit(debug=True)
def gems_nll_loss(
    out,
    total_weight,
    samples,
    weights,
    weight_stride,
    empty_mean,
    REDUCTION: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """When it reduces, each program stores a loss and a weight. REDUCTION is 0 for none, 1 for mean and 2 for sum."""
    index, counts, scores, weight = _locate(samples, weights, weight_stride, COMPUTE, BLOCK)
    loss = tl.where(counts, maths.negate(weight * tl.load(scores, counts).to(COMPUTE)), 0)
    if REDUCTION == 0:
        tl.store(out + index, loss, index < samples.total)
        tl.store(total_weight, 0, tl.program_id(0) == 0)
    else:
        total, weight = tl.sum(loss, 0), tl.sum(weight, 0)
        if REDUCTION == 1:
            total = tl.where(tl.max(counts.to(tl.int32), 0) != 0, maths.divide(total, weight), empty_mean.to(COMPUTE))
        tl.store(out + tl.program_id(0), total)
        tl.store(total_weight + tl.program_id(0), weight)


@triton.jit(debug=True)
def gems_nll_loss_backward(
    grad, total_weight, samples, weights, weight_stride, COMPUTE: tl.constexpr, BLOCK: tl.constexpr
):
    index, counts, scores, weight = _locate(samples, weights, weight_stride, COMPUTE, BLOCK)
    slope = tl.load(grad + offsets(index, samples.shape, samples.loss_strides), counts).to(COMPUTE)
    if total_weight is not None:
        slope = maths.divide(slope, tl.load(total_weight).to(COMPUTE))
    tl.store(scores, maths.negate(slope * weight), counts)


@triton.jit
def _add_both(loss, weight, other_loss, other_weight):
    return loss + other_loss, weight + other_weight


@triton.jit
def _weighted_mean(loss, weight):
    return maths.divide(loss, weight), weight


_TOTALS = {SUM: Reducer(_add_both, (0, 0)), MEAN: Reducer(_add_both, (0, 0), finish=_weighted_mean)}


def _check(p: PlanBuilder, x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: int) -> None:
    is_spatial = "2d" in p.schema.key
    valid(reduction in (NONE, MEAN, SUM), "an unknown reduction")
    valid(x.ndim in ((4,) if is_spatial else (1, 2)), "the input has the wrong number of dims")
    valid(target.dtype is torch.int64 or (target.dtype is torch.uint8 and not is_spatial), "the targets' dtype")
    matches = target.shape in ((), (1,)) if x.ndim == 1 else target.shape == (x.shape[0], *x.shape[2:])
    valid(matches, "the targets do not match the input")
    classes = x.shape[x.ndim > 1]
    valid(weight is None or (weight.shape == (classes,) and weight.dtype is x.dtype), "the weights do not match")


def _describe(
    scores: TensorSpec, target: TensorSpec, weight: TensorSpec | None, ignored: int, grad: TensorSpec | None = None
) -> dict[str, Any]:
    """The arguments that both kernels share."""
    if scores.ndim == 1:
        scores, target = scores.unsqueeze(0), target.as_strided((1,), (0,))
    loss_strides = (0,) * target.ndim if grad is None else grad.strides
    strides = (scores.select(1, 0).strides, target.strides, loss_strides)
    shape, (of_scores, of_targets, of_loss) = coalesce(target.shape, strides, reorder=False)
    classes = scores.strides[1], scores.shape[1]
    samples = Samples(target.numel, shape, scores, of_scores, *classes, target, of_targets, Int64(ignored), of_loss)
    return dict(
        samples=Opaque(samples), weights=Opaque(weight), weight_stride=Opaque(weight.strides[0] if weight else 0)
    )


@op(
    "nll_loss_forward",
    "nll_loss_forward.output",
    "nll_loss2d_forward",
    "nll_loss2d_forward.output",
    dtypes=FLOATS,
    opinfos=["nn.functional.nll_loss"],
)
def nll_loss(
    p: PlanBuilder, x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: int, ignored: int
) -> tuple[TensorSpec, TensorSpec]:
    _check(p, x, target, weight, reduction)
    if x.ndim == 1 and reduction == NONE:
        reduction = SUM
    results = p.output(target.shape if reduction == NONE else (), x.dtype), p.output((), x.dtype)
    programs, compute = max(cdiv(target.numel, _BLOCK), 1), compute_type(x.dtype)
    in_stages = programs > 1 and reduction != NONE
    outs = [p.empty((programs,), compute) for _ in results] if in_stages else results
    empty_mean = 0.0 if x.ndim == 1 and p.stock.empty_1d_nll_mean_is_zero else float("nan")
    loss, total_weight = outs
    p.launch(
        gems_nll_loss, programs, out=Opaque(loss), total_weight=Opaque(total_weight), empty_mean=empty_mean,
        REDUCTION=SUM if in_stages else reduction, COMPUTE=compute, BLOCK=_BLOCK, num_warps=8,
        **_describe(x, target, weight, ignored),
    )  # fmt: skip
    if in_stages:
        reduce(p, _TOTALS[reduction], results, outs, (0,), label="nll_loss")
    return results


@op(
    "nll_loss_backward",
    "nll_loss_backward.grad_input",
    "nll_loss2d_backward",
    "nll_loss2d_backward.grad_input",
    dtypes=FLOATS,
    opinfos=["nn.functional.nll_loss"],
)
def nll_loss_backward(
    p: PlanBuilder,
    grad: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    ignored: int,
    total_weight: TensorSpec,
) -> TensorSpec:
    _check(p, x, target, weight, reduction)
    is_unreduced = reduction == NONE and x.ndim > 1
    valid(grad.shape == target.shape if is_unreduced else grad.shape in ((), (1,)), "the gradient has the wrong shape")
    valid(total_weight.numel == 1 and grad.dtype is x.dtype is total_weight.dtype, "the operands do not match")
    if x.ndim == 4:
        like = p.destination() or x.as_strided(x.shape, like_strides(x))
        valid(like.is_contiguous(), "the result would not be contiguous")
    out = p.output(x.shape, x.dtype)
    elementwise.fill(p, elementwise.as_bits(out), 0)
    samples = _describe(out, target, weight, ignored, grad if is_unreduced else None)
    p.launch(
        gems_nll_loss_backward, cdiv(target.numel, _BLOCK), grad=Opaque(grad),
        total_weight=Opaque(total_weight) if reduction == MEAN else None, COMPUTE=compute_type(x.dtype), BLOCK=_BLOCK,
        num_warps=8, **samples,
    )  # fmt: skip
    return out
