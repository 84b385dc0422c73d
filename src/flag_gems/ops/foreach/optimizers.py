"""Fused Adam, AdamW and SGD, by multi-tensor apply. A program updates a few blocks of one parameter.

    Adam:  m = b1 * m + (1 - b1) * g,  v = b2 * v + (1 - b2) * g^2
           p -= lr / (1 - b1^t) * m / (sqrt(v) / sqrt(1 - b2^t) + eps)
    SGD:   v = momentum * v + (1 - dampening) * g,  p -= lr * v

Weight decay adds decay * p to g, or in AdamW scales p by 1 - lr * decay. The arithmetic runs in the order of stock's,
so that training runs do not drift apart.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.foreach import batches, check_lists, walk_alike
from flag_gems.engines.foreach_kernels import locate
from flag_gems.engines.maths import libdevice
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Tensors = list[TensorSpec]

_DECLINES = "tensors with gaps or differing layouts, which stock rejects on a GPU"


@triton.jit
def _scalar(value, dtype: tl.constexpr):
    """A number, or the one in a tensor, in the type that arithmetic on `dtype` runs in."""
    if value.dtype.is_ptr():
        value = tl.load(value)
    return value.to(tl.float64 if dtype == tl.float64 else tl.float32)


@triton.jit
def _is_skipped(found_inf):
    if found_inf is None:
        return False
    else:
        return tl.load(found_inf) == 1


@triton.jit
def _gradient(pointers, mask, grad_scale, dtype: tl.constexpr, MAXIMIZE: tl.constexpr):
    """Unscales it in memory too."""
    grad = tl.load(pointers, mask).to(dtype)
    if grad_scale is not None:
        grad = maths.divide(grad, tl.load(grad_scale).to(dtype))
        tl.store(pointers, grad, mask)
    if MAXIMIZE:
        grad = maths.negate(grad)
    return grad


@triton.jit
def _adam(row, index, mask, numbers, grad_scale, DECOUPLED: tl.constexpr, MAXIMIZE: tl.constexpr):
    lr, beta1, beta2, decay, eps, step_size, correction = numbers
    stored: tl.constexpr = row[0].dtype.element_ty
    param = tl.load(row[0] + index, mask).to(lr.dtype)
    mean = tl.load(row[2] + index, mask).to(lr.dtype)
    square = tl.load(row[3] + index, mask).to(lr.dtype)
    grad = _gradient(row[1] + index, mask, grad_scale, lr.dtype, MAXIMIZE)
    if DECOUPLED:
        param = tl.where(decay != 0, param - lr * decay * param, param)
    else:
        grad = tl.where(decay != 0, grad + param * decay, grad)
    mean = tl.fma(beta1, mean, tl.fma(-beta1, grad, grad))
    square = tl.fma(beta2, square, tl.fma(-beta2, grad * grad, grad * grad))
    largest = square
    if len(row) == 6:  # AMSGrad
        largest = tl.load(row[4] + index, mask).to(lr.dtype)
        largest = tl.where(largest < square, square, largest)
        tl.store(row[4] + index, largest, mask)
    root = tl.sqrt(largest) if stored.primitive_bitwidth < 32 else maths.sqrt(largest)
    param -= maths.divide_for(step_size * mean, maths.divide_for(root, correction, stored) + eps, stored)
    tl.store(row[0] + index, param, mask)
    tl.store(row[2] + index, mean, mask)
    tl.store(row[3] + index, square, mask)


@triton.jit
def gems_fused_adam(
    table, settings, grad_scale, found_inf, DECOUPLED: tl.constexpr, MAXIMIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """A row is the parameter, its gradient, its two or three moments, and its step count."""
    if not _is_skipped(found_inf):
        row, start, tail, end = locate(table, BLOCK)
        stored: tl.constexpr = row[0].dtype.element_ty
        lr, beta1, beta2, decay, eps = [_scalar(each, stored) for each in settings]
        step = _scalar(row[len(row) - 1], stored)
        step_size = maths.divide(lr, 1 - libdevice.pow(beta1, step))
        numbers = (lr, beta1, beta2, decay, eps, step_size, maths.sqrt(1 - libdevice.pow(beta2, step)))
        lanes = tl.arange(0, BLOCK)
        for at in range(start, tail, BLOCK):
            _adam(row, at + lanes, None, numbers, grad_scale, DECOUPLED, MAXIMIZE)
        if tail < end:
            _adam(row, tail + lanes, tail + lanes < end, numbers, grad_scale, DECOUPLED, MAXIMIZE)


@triton.jit
def _sgd(row, index, mask, numbers, grad_scale, NESTEROV: tl.constexpr, MAXIMIZE: tl.constexpr, FIRST: tl.constexpr):
    lr, decay, momentum, dampening = numbers
    param = tl.load(row[0] + index, mask).to(lr.dtype)
    grad = _gradient(row[1] + index, mask, grad_scale, lr.dtype, MAXIMIZE)
    grad = tl.where(decay != 0, grad + decay * param, grad)
    if len(row) == 3:
        velocity = grad
        if not FIRST:
            velocity = momentum * tl.load(row[2] + index, mask).to(lr.dtype) + (1 - dampening) * grad
        tl.store(row[2] + index, velocity, mask)
        grad = grad + momentum * velocity if NESTEROV else velocity
    tl.store(row[0] + index, param - lr * grad, mask)


@triton.jit
def gems_fused_sgd(
    table,
    settings,
    grad_scale,
    found_inf,
    NESTEROV: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A row is the parameter, its gradient, and perhaps its velocity."""
    if not _is_skipped(found_inf):
        row, start, tail, end = locate(table, BLOCK)
        numbers = [_scalar(each, row[0].dtype.element_ty) for each in settings]
        lanes = tl.arange(0, BLOCK)
        for at in range(start, tail, BLOCK):
            _sgd(row, at + lanes, None, numbers, grad_scale, NESTEROV, MAXIMIZE, FIRST)
        if tail < end:
            _sgd(row, tail + lanes, tail + lanes < end, numbers, grad_scale, NESTEROV, MAXIMIZE, FIRST)


def check_scalars(*tensors: TensorSpec | None) -> None:
    given = [each for each in tensors if each is not None]
    valid(
        all(each.numel == 1 and each.dtype is torch.float32 for each in given), "a scalar tensor must hold one float32"
    )


def _check_state(lists: list[Tensors]) -> None:
    check_lists(*lists)
    dtype = lists[0][0].dtype
    valid(all(each.dtype is dtype for tensors in lists for each in tensors), "the dtypes differ")
    valid(all(walk_alike(*row) for row in zip(*lists)), "the layouts differ")


def _learning_rate(p: PlanBuilder, lr: TensorSpec | Number) -> Any:
    if isinstance(lr, Number) or lr.on_host:
        return p.number(lr).as_float()
    check_scalars(lr)
    return Opaque(lr)


@op(
    "_fused_adam_",
    "_fused_adam_.tensor_lr",
    "_fused_adamw_",
    "_fused_adamw_.tensor_lr",
    name="_fused_adam",
    dtypes=FLOATS,
    declines=_DECLINES,
)
def fused_adam_(
    p: PlanBuilder,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    largest_squares: Tensors,
    steps: Tensors,
    lr: TensorSpec | Number,
    *settings: Any,
) -> None:
    *numbers, amsgrad, maximize, grad_scale, found_inf = settings
    state = [params, grads, means, squares, *([largest_squares] if amsgrad else [])]
    _check_state(state)
    check_lists(params, steps)
    check_scalars(grad_scale, found_inf, *steps)
    values = (_learning_rate(p, lr), *[each.as_float() for each in numbers])
    for batch in batches(p, "fused_optimizer", list(zip(*state, steps)), dense=len(state)):
        p.launch(
            gems_fused_adam, batch.programs, table=batch.table, settings=values, grad_scale=Opaque(grad_scale),
            found_inf=Opaque(found_inf), DECOUPLED=p.schema.key.startswith("_fused_adamw"), MAXIMIZE=maximize,
            **batch.options,
        )  # fmt: skip


@op("_fused_sgd_", "_fused_sgd_.tensor_lr", name="_fused_sgd", dtypes=FLOATS, declines=_DECLINES)
def fused_sgd_(p: PlanBuilder, params: Tensors, grads: Tensors, velocities: Tensors, *settings: Any) -> None:
    decay, momentum, lr, dampening, nesterov, maximize, is_first_step, grad_scale, found_inf = settings
    valid(momentum.within(math.ulp(0), math.inf) if velocities else momentum.equals(0), "momentum needs its buffers")
    valid(bool(velocities) or not is_first_step, "stock warns of a first step without momentum")
    state = [params, grads, *([velocities] if velocities else [])]
    _check_state(state)
    check_scalars(grad_scale, found_inf)
    values = (_learning_rate(p, lr), decay.as_float(), momentum.as_float(), dampening.as_float())
    for batch in batches(p, "fused_optimizer", list(zip(*state)), dense=len(state)):
        p.launch(
            gems_fused_sgd, batch.programs, table=batch.table, settings=values, grad_scale=Opaque(grad_scale),
            found_inf=Opaque(found_inf), NESTEROV=nesterov, MAXIMIZE=maximize, FIRST=is_first_step, **batch.options,
        )  # fmt: skip
