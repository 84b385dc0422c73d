"""RMSNorm as models round it, and norms of a sum.

| `style` | The result, with `y = x / rms(x)` in float32 |
|---|---|
| rms | `y * weight`, rounded once |
| llama | `weight * y.to(x.dtype)`, in the dtype that this promotes to |
| gemma | `y * (1 + weight)`, rounded once |
| layer | as rms, of `x` less its mean |

A weight and a bias of two dims have a row for each index of the input's first dim, such as a sample or a head.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import autograd_function, backward_op, differentiable, forward_only, needs_grad
from flag_gems.fused.normalization import reference
from flag_gems.fused.normalization.kernels import gems_fused_norm, gems_fused_norm_backward
from flag_gems.fused.normalization.reference import STYLES
from flag_gems.fused.rows import Shape, as_rows, writes
from flag_gems.ops.normalization.rowwise import column_totals
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

LONGEST_ROW = 16384  # what one program's registers hold. aten's norms split longer rows among programs
_MOST_GROUPS = 65535  # a grid's second dim

Spec = TensorSpec
_PARAMETERS = "Tensor? weight, Tensor? bias, float eps, str style"
_DECLARATION: dict[str, Any] = dict(name="fused_norm", dtypes=FLOATS, opinfos=[])


def _dtypes(x: Any, residual: Any, weight: Any, style: str) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes of the sum and of the result."""
    total = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return total, torch.promote_types(total, weight.dtype) if style == "llama" and weight is not None else total


def _check(x: Spec, like_x: Sequence[Spec | None], parameters: Sequence[Spec | None], style: str) -> int:
    """Returns the number of groups of rows that have their own parameters."""
    valid(style in STYLES, f"the style must be one of {', '.join(STYLES)}")
    valid(x.ndim, "the input must have at least one dim")
    valid(all(each.shape == x.shape for each in like_x if each), "the inputs differ in shape")
    is_grouped = x.ndim > 1 and any(each.ndim == 2 for each in parameters if each)
    shape = (x.shape[0], x.shape[-1]) if is_grouped else x.shape[-1:]
    valid(all(each.shape == shape for each in parameters if each), "weight and bias must be as long as a row")
    valid(all(each.dtype in FLOATS for each in (*like_x, *parameters) if each), "operands must be floating point")
    supported(x.shape[-1] <= LONGEST_ROW, "rows are too long")
    supported(not is_grouped or 0 < x.shape[0] <= _MOST_GROUPS, "no weights, or too many")
    return x.shape[0] if is_grouped else 1


def _launch(
    p: PlanBuilder,
    out: Spec,
    total: Spec | None,
    x: Spec,
    residual: Spec | None,
    weight: Spec | None,
    bias: Spec | None,
    eps: Number,
    style: str,
) -> None:
    groups = _check(x, [residual], [weight, bias], style)
    if not x.numel:
        return
    n = x.shape[-1]
    rows, block = x.numel // n // groups, next_power_of_2(n)
    default = dict(TILE=2048, PER_THREAD=16)
    config = p.config("fused_norm", default, length=n, rows=rows, dtype=x.dtype, adds=residual is not None)
    height, warps = _tiling(p, block, config)
    p.launch(
        gems_fused_norm, (cdiv(rows, height), groups),
        out=as_rows(out), total=as_rows(total), x=as_rows(x), residual=as_rows(residual),
        weight=weight and contiguous(p, weight), bias=bias and contiguous(p, bias), eps=eps.as_float(),
        shape=Shape(Opaque(rows), n), STYLE=style, SUM=_dtypes(x, residual, None, style)[0],
        COMPUTE=compute_type(out.dtype), ROWS=height, BLOCK=block, num_warps=warps,
    )  # fmt: skip


def _tiling(p: PlanBuilder, block: int, config: dict[str, Any]) -> tuple[int, int]:
    """The rows and warps of a program that takes at least TILE elements."""
    height = min(max(config["TILE"] // block, 1), 64)
    threads = min(height * block // config["PER_THREAD"], 512)
    return height, max(threads // p.hardware.warp_size, 1)


@op(f"flag_gems::norm(Tensor x, Tensor? residual, {_PARAMETERS}) -> Tensor", reference=reference.norm, **_DECLARATION)
def plan_norm(
    p: PlanBuilder, x: Spec, residual: Spec | None, weight: Spec | None, bias: Spec | None, eps: Number, style: str
) -> Spec:
    out = p.empty(x.shape, _dtypes(x, residual, weight, style)[1])
    _launch(p, out, None, x, residual, weight, bias, eps, style)
    return out


@op(
    f"flag_gems::sum_and_norm(Tensor x, Tensor residual, {_PARAMETERS}) -> (Tensor, Tensor)",
    reference=reference.sum_and_norm,
    **_DECLARATION,
)
def plan_sum_and_norm(
    p: PlanBuilder, x: Spec, residual: Spec, weight: Spec | None, bias: Spec | None, eps: Number, style: str
) -> tuple[Spec, Spec]:
    total, out = (p.empty(x.shape, dtype) for dtype in _dtypes(x, residual, weight, style))
    _launch(p, out, total, x, residual, weight, bias, eps, style)
    return out, total


@op(
    "flag_gems::norm_into(Tensor x, Tensor? weight, float eps, str style, Tensor(a!) result) -> ()",
    reference=reference.norm_into,
    **_DECLARATION,
)
def plan_into(p: PlanBuilder, x: Spec, weight: Spec | None, eps: Number, style: str, result: Spec) -> None:
    valid(result.shape == x.shape and result.dtype in FLOATS, "the output must be floats of the input's shape")
    writes(p, result)
    p.elementwise = True
    _launch(p, result, None, x, None, weight, None, eps, style)


@op(
    "flag_gems::add_rms_norm_inplace(Tensor(a!) x, Tensor(b!) residual, Tensor? weight, float eps) -> ()",
    reference=reference.add_rms_norm_inplace,
    **_DECLARATION,
)
def plan_in_place(p: PlanBuilder, x: Spec, residual: Spec, weight: Spec | None, eps: Number) -> None:
    writes(p, x, residual)
    p.interleaved = () if x.is_dense() else (x, residual)
    _launch(p, x, residual, x, residual, weight, None, eps, "rms")


@op(
    f"flag_gems::norm_backward(Tensor grad, Tensor? grad_total, Tensor x, Tensor? residual, {_PARAMETERS})"
    " -> (Tensor, Tensor, Tensor)",
    reference=reference.norm_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder,
    grad: Spec,
    grad_total: Spec | None,
    x: Spec,
    residual: Spec | None,
    weight: Spec | None,
    bias: Spec | None,
    eps: Number,
    style: str,
) -> tuple[Spec, ...]:
    """The gradients of the sum, the weight and the bias. That of a missing parameter is empty."""
    groups = _check(x, [grad, grad_total, residual], [weight, bias], style)
    total, result = _dtypes(x, residual, weight, style)
    n, compute = x.shape[-1], compute_type(result)
    grad_x = p.empty(x.shape, total)
    grads = [p.empty(each.shape, each.dtype) if each else p.empty((0,), total) for each in (weight, bias)]
    if not n:
        return grad_x, *grads
    rows, block = x.numel // n // groups, next_power_of_2(n)
    default = dict(TILE=2048, PER_THREAD=16, RESIDENT=min(max(8192 // block, 1), 4), STAGES=3)
    config = p.config("fused_norm_backward", default, length=n, rows=rows, dtype=x.dtype, adds=grad_total is not None)
    height, warps = _tiling(p, block, config)
    tile_bytes = height * block * sum(each.itemsize for each in (grad, grad_total, x, residual) if each)
    stages = min(config["STAGES"], 1 + p.hardware.shared_memory * 7 // 8 // (tile_bytes * config["RESIDENT"]))
    programs = max(min(cdiv(rows, height), p.hardware.sm_count * config["RESIDENT"] // groups), 1)
    weight_parts, bias_parts = (
        None if not each.numel else each if programs == 1 else p.empty((programs, groups * n), compute)
        for each in grads
    )
    p.launch(
        gems_fused_norm_backward, (programs, groups),
        grad_x=as_rows(grad_x), weight_parts=weight_parts, bias_parts=bias_parts, grad=as_rows(grad),
        grad_total=as_rows(grad_total), x=as_rows(x), residual=as_rows(residual),
        weight=weight and contiguous(p, weight), eps=eps.as_float(), shape=Shape(Opaque(rows), n),
        STYLE=style, COMPUTE=compute, ROWS=height, BLOCK=block, STAGES=stages, num_warps=warps,
    )  # fmt: skip
    if programs > 1:
        p.launch(
            column_totals, (cdiv(groups * n, 16), (weight is not None) + (bias is not None)),
            dweight=weight_parts and grads[0], dbias=bias_parts and grads[1], weight_sums=weight_parts,
            bias_sums=bias_parts, parts=programs, length=groups * n, PARTS=512, BLOCK=16, label="norm", num_warps=8,
        )  # fmt: skip
    return grad_x, *grads


def _fake_norm(x: Tensor, residual: Any, weight: Any, bias: Any, eps: float, style: str) -> Tensor:
    return x.new_empty(x.shape, dtype=_dtypes(x, residual, weight, style)[1])


def _fake_sum_and_norm(x: Tensor, residual: Any, weight: Any, bias: Any, eps: float, style: str) -> Any:
    return tuple(x.new_empty(x.shape, dtype=dtype) for dtype in _dtypes(x, residual, weight, style)[::-1])


def _fake_backward(grad: Tensor, grad_total: Any, x: Tensor, residual: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    grad_x = x.new_empty(x.shape, dtype=_dtypes(x, residual, None, "rms")[0])
    return grad_x, *(grad_x.new_empty(0) if each is None else each.new_empty(each.shape) for each in (weight, bias))


def _save_norm(ctx: Any, result: Tensor, x: Tensor, residual: Any, weight: Any, bias: Any, *options: Any) -> None:
    ctx.save_for_backward(x, residual, weight, bias)
    ctx.options = options


def _save_sum(ctx: Any, result: Any, x: Tensor, residual: Tensor, weight: Any, bias: Any, *options: Any) -> None:
    _save_norm(ctx, result[0], result[1], None, weight, bias, *options)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return grad_total, grad_total, None, None, None, None
    grad_x, grad_weight, grad_bias = _norm_backward(grad, grad_total, *ctx.saved_tensors, *ctx.options)
    grads = (grad_x, grad_x, grad_weight, grad_bias, None, None)
    return tuple([each if needed else None for each, needed in zip(grads, ctx.needs_input_grad)])


def _forward_with_input(ctx: Any, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    result = norm(x, None, *rest)
    _save_sum(ctx, (result, x), x, x, *rest)
    return result, x


def _backward_with_input(ctx: Any, grad: Tensor | None, bypass: Tensor | None) -> tuple[Tensor | None, ...]:
    grads = (bypass, None, None) if grad is None else _norm_backward(grad, bypass, *ctx.saved_tensors, *ctx.options)
    return *[each if needed else None for each, needed in zip(grads, ctx.needs_input_grad)], None, None


# (x, weight, bias, eps, style): the norm, and `x` for a residual connection, whose gradient the backward kernel adds.
norm_and_input = autograd_function("norm_and_input", _forward_with_input, _backward_with_input)
norm = differentiable("norm", _fake_norm, _save_norm, _backward)
sum_and_norm = differentiable("sum_and_norm", _fake_sum_and_norm, _save_sum, _backward)
_norm_backward = backward_op("norm_backward", _fake_backward)
_in_place = forward_only("add_rms_norm_inplace")
norm_into = forward_only("norm_into")


def model_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, style: str = "llama", residual: Tensor | None = None
) -> Any:
    """RMSNorm over the last dim, rounded as in Hugging Face's `"llama"` or `"gemma"`, or once (`"rms"`).

    With `residual`, returns the norm of `x + residual` and that sum, and overwrites nothing.
    """
    if x.ndim and x.shape[-1] > LONGEST_ROW:
        total = x if residual is None else x + residual
        out = reference.norm(total, None, weight, None, eps, style)
        return out if residual is None else (out, total)
    return (norm if residual is None else sum_and_norm)(x, residual, weight, None, eps, style)


def _norm_of_sum(
    x: Tensor, residual: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, style: str
) -> Any:
    dims = _normalised_dims(x, residual, shape)
    if dims > 1:
        flat = [None if each is None else each.flatten(-dims) for each in (x, residual, weight, bias)]
        return _norm_of_sum(flat[0], flat[1], flat[0].shape[-1:], flat[2], flat[3], eps, style).view(x.shape)  # type: ignore
    if x.shape[-1] > LONGEST_ROW:
        return reference.norm(x, residual, weight, bias, eps, style)
    return norm(x, residual, weight, bias, eps, style)


def _normalised_dims(x: Tensor, residual: Tensor, shape: Sequence[int] | int) -> int:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if not shape or x.shape[-len(shape) :] != shape or x.shape != residual.shape:
        raise ValueError(f"inputs of shapes {[*x.shape]} and {[*residual.shape]} must be alike and end in {[*shape]}")
    return len(shape)


def add_rms_norm(x1: Tensor, x2: Tensor, normalized_shape: Sequence[int], weight: Any, eps: float = 1e-5) -> Tensor:
    """The RMSNorm of `x1 + x2`."""
    return _norm_of_sum(x1, x2, normalized_shape, weight, None, eps, "rms")


def skip_layer_norm(
    x: Tensor, residual: Tensor, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float = 1e-5
) -> Tensor:
    """The layer norm of `x + residual`."""
    return _norm_of_sum(x, residual, normalized_shape, weight, bias, eps, "layer")


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """In place: `residual` becomes `x + residual`, and `x` the RMSNorm of that. Returns the two."""
    dims = _normalised_dims(x, residual, normalized_shape)
    if dims == 1 and x.shape[-1] <= LONGEST_ROW and not needs_grad(x, residual, weight):
        _in_place(x, residual, weight, eps)
        return x, residual
    flat_weight = None if weight is None else weight.flatten()
    out, total = model_rms_norm(x.flatten(-dims), flat_weight, eps, "rms", residual.flatten(-dims))
    return x.copy_(out.view(x.shape)), residual.copy_(total.view(x.shape))
