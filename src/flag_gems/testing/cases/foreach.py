"""Lists of tensors: the foreach ops, the fused optimizers and GradScaler's ops."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.declare import DECLARATIONS, schema_for
from flag_gems.runtime.planning.schema import Role
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, reference

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"

EXPECTED_DECLINES["_foreach_add"] = {"the addend is on the CPU"}  # which stock accepts only for bool
EXPECTED_DECLINES["_fused_adam"] = EXPECTED_DECLINES["_fused_sgd"] = {"the layouts differ"}


def _two(t: Tensors) -> list[torch.Tensor]:
    return [t(3, 5), t(1100)]


def _varied(t: Tensors) -> list[torch.Tensor]:
    """More than one launch takes, and in the largest a program has several blocks."""
    many = [t(n) for n in range(1, 6 if t.on_cpu else 70)]
    return [t(0), t(), t(6, 4).t(), t.unaligned(1100), t(270_001 if t.on_cpu else 9_000_001), *many, t(2, 0)]


def generated_cases(keys: tuple[str, ...], t: Tensors) -> Cases:
    number = 0.75 if t.dtype.is_floating_point else True if t.dtype is torch.bool else 3
    makers: dict[Role, Any] = {Role.TENSORS: lambda: _two(t), Role.TENSOR: t, Role.NUMBERS: lambda: [number] * 2}
    for key in keys:
        schema = schema_for(key)
        if not schema.in_place or len(keys) == 1:
            numbers = [number if role is Role.NUMBER else value for role, value in zip(schema.roles, schema.defaults)]
            yield AtenCall(key, tuple(makers[r]() if r in makers else v for r, v in zip(schema.roles, numbers)))


for _each in DECLARATIONS:
    if _each.name.startswith("_foreach"):
        cases(_each.name)(functools.partial(generated_cases, _each.keys))


@cases("_foreach_add", "_foreach_mul", "_foreach_copy", "_foreach_zero")
def layouts(t: Tensors) -> Cases:
    xs = _varied(t)
    yield call("_foreach_add_.List", xs, _varied(t))
    yield call("_foreach_add.List", [t(4, 6), t(8)[::2], t(3)], [t(6, 4).t(), t(4), t.of(torch.float64)(2, 1)])
    yield call("_foreach_add_.List", xs[:4], xs[:4])
    yield call("_foreach_add_.List", xs[:2], xs[:3])
    yield call("_foreach_add_.Tensor", _two(t), t().cpu())
    yield call("_foreach_mul_.ScalarList", xs[:4], [2, 3, 1, True])
    yield call("_foreach_mul_.Tensor", _two(t), t.of(torch.float32)())
    yield call("_foreach_mul_.Tensor", _two(t), t(1))
    yield call("_foreach_copy_", [t(4, 6), t(8)[::2], t(5)], [t(6), t(4), t(5)])
    yield call("_foreach_zero_", [*xs[:4], t(8)[::2]])
    if t.dtype.itemsize > 1:
        yield call("_foreach_copy_", _two(t.of(torch.float32)), _two(t))


@reference("_foreach_abs")
def _abs_of_bool_too(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.clone() if each.dtype is torch.bool else each.abs() for each in tensors]


@cases("_foreach_clamp_min")
def overflowing_bound(t: Tensors) -> Cases:
    if t.dtype is not torch.float16:  # for which stock's CPU kernel raises too, and its GPU kernel does not
        yield call("_foreach_clamp_min.Scalar", _two(t), 2**40)


@cases("_foreach_norm")
def norms(t: Tensors) -> Cases:
    yield call("_foreach_norm.Scalar", [*_varied(t), t(8)[::2]])
    for order in (0, 1, math.inf, -math.inf):
        yield call("_foreach_norm.Scalar", [*_two(t), t.special()], order)
    yield call("_foreach_norm.Scalar", _two(t), 2, torch.float32)


def _unscaled(grad: torch.Tensor, grad_scale: torch.Tensor | None, maximize: bool) -> torch.Tensor:
    if grad_scale is not None:
        grad.div_(grad_scale)
    return -grad if maximize else grad


def _adam(decoupled: bool, params: Any, grads: Any, means: Any, squares: Any, largest: Any, *rest: Any) -> None:
    """Stock's own kernel would read float64 step counts as float32."""
    steps, lr, beta1, beta2, decay, eps, amsgrad, maximize, grad_scale, found_inf = rest
    for i, param in enumerate([] if found_inf is not None and found_inf == 1 else params):
        grad = _unscaled(grads[i], grad_scale, maximize) + (0 if decoupled else decay) * param
        means[i].lerp_(grad, 1 - beta1)
        square = squares[i].lerp_(grad * grad, 1 - beta2)
        square = largest[i].clamp_(min=square) if amsgrad else square
        update = means[i] / (1 - beta1 ** steps[i]) / ((square / (1 - beta2 ** steps[i])).sqrt() + eps)
        param.sub_(lr * (update + (decay if decoupled else 0) * param))


reference("_fused_adam_", "_fused_adam_.tensor_lr")(functools.partial(_adam, False))
reference("_fused_adamw_", "_fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@reference("_fused_sgd_", "_fused_sgd_.tensor_lr")
def _sgd(params: Any, grads: Any, velocities: Any, decay: float, momentum: float, lr: Any, *rest: Any) -> None:
    dampening, nesterov, maximize, is_first_step, grad_scale, found_inf = rest
    for i, param in enumerate([] if found_inf is not None and found_inf == 1 else params):
        grad = _unscaled(grads[i], grad_scale, maximize) + decay * param
        if velocities:
            velocities[i].copy_(grad if is_first_step else momentum * velocities[i] + (1 - dampening) * grad)
            grad = grad + momentum * velocities[i] if nesterov else velocities[i]
        param.sub_(lr * grad)


def _one(t: Tensors, value: float) -> torch.Tensor:
    return torch.tensor(float(value), device=t.device)


@cases("_fused_adam")
def adam(t: Tensors) -> Cases:
    def step(key: str, make: Any = _two, **changes: Any) -> AtenCall:
        params, grads, means, *moments = (make(t) for _ in range(5))
        squares, largest = ([each.abs() for each in tensors] for tensors in moments)
        steps = [_one(t, 1 + i) for i in range(len(params))]
        settings = dict(lr=0.125, beta1=0.875, beta2=0.75, weight_decay=0.25, eps=1e-8, amsgrad=False, maximize=False)
        largest = largest if changes.get("amsgrad") else []
        return call(key, params, grads, means, squares, largest, steps, **settings | changes)

    yield step(
        "_fused_adamw_", lambda t: [t(0), t(6, 4).t(), t(4100), *(t(n) for n in range(1, 5 if t.on_cpu else 70))]
    )
    yield step("_fused_adamw_", beta1=0.9, beta2=0.999, weight_decay=0.0).but(tolerance=20)  # 1 - beta in float32
    yield step("_fused_adam_", amsgrad=True, maximize=True)
    for found in (0, 1):
        yield step("_fused_adamw_.tensor_lr", lr=_one(t, 0.5), grad_scale=_one(t, 4), found_inf=_one(t, found))
    yield step("_fused_adam_.tensor_lr", lr=torch.tensor(0.5))


@cases("_fused_sgd")
def sgd(t: Tensors) -> Cases:
    def step(key: str, **changes: Any) -> AtenCall:
        flags = dict(nesterov=False, maximize=False, is_first_step=False)
        settings = dict(weight_decay=0.25, momentum=0.5, lr=0.125, dampening=0.25) | flags | changes
        return call(key, _two(t), _two(t), _two(t) if settings["momentum"] else [], **settings)

    yield step("_fused_sgd_", momentum=0.0)
    yield step("_fused_sgd_", is_first_step=True, maximize=True)
    for found in (0, 1):
        scaling = dict(grad_scale=_one(t, 4), found_inf=_one(t, found))
        yield step("_fused_sgd_.tensor_lr", lr=_one(t, 0.5), nesterov=True, **scaling)


@cases(_UNSCALE.rstrip("_"))
def unscale(t: Tensors) -> Cases:
    for position, value in ((0, 1.0), (7, math.inf), (1099, math.nan)):
        grads = [*_two(t), t(8)[::2]]
        grads[1][position] = value
        yield call(_UNSCALE, grads, _one(t, 0), _one(t, 0.25))


@cases("_amp_update_scale")
def update_scale(t: Tensors) -> Cases:
    for scale, streak, found in ((8, 0, 0), (8, 2, 0), (8, 2, 1), (3e38, 2, 0)):
        yield call("_amp_update_scale_", _one(t, scale), _one(t, streak).int(), _one(t, found), 2.0, 0.5, 3)
