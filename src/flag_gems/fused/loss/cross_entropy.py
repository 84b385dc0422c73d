"""Cross entropy that reads the logits once going forward and once going back, and keeps no log-probabilities."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import backward_op, differentiable, forward_only
from flag_gems.fused.loss import reference
from flag_gems.fused.loss.kernels import gems_cross_entropy_rows, gems_cross_entropy_tiles, gems_cross_entropy_total
from flag_gems.fused.loss.logits import Transform, transform_of
from flag_gems.fused.rows import Shape, as_rows, one_each, writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec

REDUCTIONS = ("none", "mean", "sum")

Spec = TensorSpec
_SHORTEST_ROW = 2048  # that gets a program to itself
_MOST_FOR_ONE_PROGRAM = 32768  # losses to sum
_OPERANDS = "Tensor x, Tensor target, Tensor? weight, str reduction, int ignore_index, float smoothing"
_DECLARATION: dict[str, Any] = dict(name="cross_entropy_loss", dtypes=FLOATS, opinfos=[])


class _Problem(NamedTuple):
    x: Spec  # with the classes last, as is a target of probabilities
    target: Spec
    weight: Spec | None
    ignore_index: int
    smoothing: Number | None
    transform: Transform | None

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape[:-1])


def _classes_last(x: Spec) -> Spec:
    return x.permute([0, *range(2, x.ndim), 1]) if x.ndim > 2 else x


def _problem(
    x: Spec, target: Spec, weight: Spec | None, ignore_index: int, smoothing: Number, transform: Transform | None = None
) -> _Problem:
    valid(x.ndim, "the input has no class dim")
    valid(smoothing.within(0, 1), "label_smoothing must be between 0 and 1")
    x = _classes_last(x)
    if target.dtype in FLOATS:
        target = _classes_last(target)
        valid(target.shape == x.shape, "probabilities must have the input's shape")
        valid(ignore_index < 0, "ignore_index does not apply to probabilities")
    else:
        valid(target.dtype in (*INDICES, torch.uint8), "class indices must be int64, int32 or uint8")
        valid(target.shape == x.shape[:-1], "the target must have the input's shape without the class dim")
    valid(weight is None or weight.shape == x.shape[-1:], "there must be one weight for each class")
    nonzero = None if smoothing.equals(0) else smoothing.as_float()
    return _Problem(x, target, weight, ignore_index, nonzero, transform)


def _launch(
    p: PlanBuilder,
    problem: _Problem,
    parts: Spec | None,
    stats: Spec | None,
    grad_x: Spec | None = None,
    grad: Spec | None = None,
    divisor: Spec | None = None,
) -> None:
    x, target, weight, ignore_index, smoothing, transform = problem
    rows, classes, compute = problem.rows, x.shape[-1], compute_type(x.dtype)
    is_soft = target.dtype in FLOATS
    arguments = dict(
        parts=Opaque(parts), stats=Opaque(stats), grad_x=as_rows(grad_x), x=as_rows(x),
        target=as_rows(target) if is_soft else one_each(target), grad=one_each(grad and grad.expand(x.shape[:-1])),
        divisor=Opaque(divisor), ignore_index=Int64(ignore_index), smoothing=smoothing, transform=transform,
        shape=Shape(Opaque(rows), classes), COMPUTE=compute,
    )  # fmt: skip
    walked = [each for each in (x, grad_x) if each]
    phases = {tuple([stride % 8 for stride in each.strides[:-1]]) for each in walked}
    is_contiguous = all(each.strides[-1] == 1 for each in walked)
    if is_contiguous and classes >= _SHORTEST_ROW and len(phases) == 1 and not is_soft and weight is None:
        both = parts is not None and grad_x is not None
        # For loss and gradient in one launch, few large programs keep their rows in L2 between the two passes.
        is_capped = transform is not None and transform.CAPPED.value
        block = 32768 if both and classes >= 65536 and not is_capped else 8192 if classes >= 16384 else 2048
        default = dict(BLOCK=block, num_warps=min(block // 512, 1024 // p.hardware.warp_size))
        stage = "both" if both else "forward" if parts else "backward"
        config = p.config("cross_entropy_rows", default, classes=classes, stage=stage, dtype=x.dtype)
        ragged = classes % 8 != 0 or any(phases.pop())
        p.launch(gems_cross_entropy_rows, rows, RAGGED=ragged, **arguments, **config)
        return
    block = min(next_power_of_2(classes), 2048 if x.strides[-1] == 1 or rows < 64 else 32)
    height = min(2048 // block, 256)
    weight = weight and elementwise.contiguous(p, weight)
    p.launch(gems_cross_entropy_tiles, cdiv(rows, height), weight=weight, ROWS=height, BLOCK=block, **arguments)


@op(
    f"flag_gems::cross_entropy({_OPERANDS}, bool widens) -> (Tensor, Tensor, Tensor)",
    reference=reference.cross_entropy,
    **_DECLARATION,
)
def plan_forward(
    p: PlanBuilder,
    x: Spec,
    target: Spec,
    weight: Spec | None,
    reduction: str,
    ignore_index: int,
    smoothing: Number,
    widens: bool,
) -> tuple[Spec, Spec, Spec]:
    """The loss (in float32 if it `widens`), and for the backward the rows' statistics and the mean's divisor."""
    valid(reduction in REDUCTIONS, "the reduction must be 'none', 'mean' or 'sum'")
    problem = _problem(x, target, weight, ignore_index, smoothing)
    rows, compute = problem.rows, compute_type(x.dtype)
    loss = p.empty(problem.x.shape[:-1] if reduction == "none" else (), compute if widens else x.dtype)
    stats, parts = p.empty((3, rows), compute), p.empty((2, rows), compute)
    _launch(p, problem, parts, stats)
    if reduction == "none":
        elementwise.copy(p, loss.as_strided((rows,), (1,)), parts.select(0, 0))
        return loss, stats, p.empty((0,), compute)
    if rows > _MOST_FOR_ONE_PROGRAM:
        sums = p.empty((2, 512), compute)
        p.launch(
            gems_cross_entropy_total,
            512,
            loss=sums,
            divisor=sums.select(0, 1),
            parts=parts,
            n=rows,
            MEAN=False,
            BLOCK=2048,
        )
        parts, rows = sums, 512
    divisor = p.empty((), compute)
    p.launch(
        gems_cross_entropy_total,
        1,
        loss=loss,
        divisor=divisor,
        parts=parts,
        n=rows,
        MEAN=reduction == "mean",
        BLOCK=2048,
    )
    return loss, stats, divisor


@op(
    f"flag_gems::cross_entropy_backward(Tensor grad, Tensor stats, Tensor divisor, {_OPERANDS}) -> Tensor",
    reference=reference.cross_entropy_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder,
    grad: Spec,
    stats: Spec,
    divisor: Spec,
    x: Spec,
    target: Spec,
    weight: Spec | None,
    reduction: str,
    ignore_index: int,
    smoothing: Number,
) -> Spec:
    problem = _problem(x, target, weight, ignore_index, smoothing)
    valid(
        stats.shape == (3, problem.rows) and stats.dtype is compute_type(x.dtype),
        "stats must come from the forward pass",
    )
    valid(reduction != "mean" or divisor.numel == 1, "the divisor must come from the forward pass")
    grad_x = p.empty(x.shape, x.dtype)
    mean_of = divisor if reduction == "mean" else None
    _launch(p, problem, None, elementwise.contiguous(p, stats), _classes_last(grad_x), grad, mean_of)
    return grad_x


@op(
    "flag_gems::_chunk_cross_entropy(Tensor(a!) logits, Tensor target, Tensor? grad, int ignore_index,"
    " float smoothing, float scale, float? cap, bool overwrite) -> Tensor",
    reference=reference.chunk_cross_entropy,
    **_DECLARATION,
)
def plan_chunk(
    p: PlanBuilder,
    logits: Spec,
    target: Spec,
    grad: Spec | None,
    ignore_index: int,
    smoothing: Number,
    scale: Number,
    cap: Number | None,
    overwrite: bool,
) -> Spec:
    """(2, rows): each row's loss, and whether it counts. With `overwrite`, the logits become their own gradient."""
    valid(logits.ndim == 2, "the logits must be a matrix")
    problem = _problem(logits, target, None, ignore_index, smoothing, transform_of(scale, cap))
    writes(p, logits)
    parts = p.empty((2, problem.rows), compute_type(logits.dtype))
    _launch(p, problem, parts, None, logits if overwrite else None, grad)
    return parts


def _fake(
    x: Tensor, target: Tensor, weight: Any, reduction: str, ignore_index: int, smoothing: float, widens: bool
) -> Any:
    shape, compute = (*x.shape[:1], *x.shape[2:]) if x.ndim > 1 else (), compute_type(x.dtype)
    loss = x.new_empty(shape if reduction == "none" else (), dtype=compute if widens else x.dtype)
    stats = x.new_empty((3, math.prod(shape)), dtype=compute)
    return loss, stats, stats.new_empty((0,) if reduction == "none" else ())


def _save(ctx: Any, result: Any, x: Tensor, target: Tensor, weight: Any, *options: Any) -> None:
    ctx.mark_non_differentiable(*result[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*result[1:], x, target, weight)
    ctx.options = options[:-1]


def _backward(ctx: Any, grad: Tensor | None, *unused: Any) -> Any:
    if grad is None:
        return (None,) * 7
    saved = ctx.saved_tensors
    grad_x = _cross_entropy_backward(grad, *saved, *ctx.options) if ctx.needs_input_grad[0] else None
    grad_target = _probability_gradient(grad, *saved[1:], *ctx.options) if ctx.needs_input_grad[1] else None
    return grad_x, grad_target, *[None] * 5


def _probability_gradient(
    grad: Tensor,
    divisor: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Any,
    reduction: str,
    ignored: int,
    smoothing: float,
) -> Tensor:
    dim = min(x.ndim - 1, 1)
    scale = grad.unsqueeze(dim) if reduction == "none" else grad / divisor if reduction == "mean" else grad
    result = x.log_softmax(dim, dtype=divisor.dtype) * (scale * (smoothing - 1))
    return result if weight is None else result * weight.view(-1, *[1] * (x.ndim - 1 - dim))


cross_entropy = differentiable("cross_entropy", _fake, _save, _backward, constants=(2,))
_cross_entropy_backward = backward_op("cross_entropy_backward", lambda g, s, d, x, *rest: x.new_empty(x.shape))
chunk_cross_entropy = forward_only(
    "_chunk_cross_entropy", lambda x, *rest: x.new_empty((2, x.shape[0]), dtype=compute_type(x.dtype))
)


def cross_entropy_loss(
    inp: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. The loss has the input's dtype, or under autocast float32."""
    widens = not inp.is_meta and torch.is_autocast_enabled(inp.device.type)
    return cross_entropy(inp, target, weight, reduction, ignore_index, label_smoothing, widens)[0]
