"""LayerNorm and RMSNorm over the last dims, forward and backward.

    layer norm:  y = (x - mean(x)) * rstd * weight + bias,  rstd = 1 / sqrt(var(x) + eps)
    RMS norm:    y = x * rstd * weight,                     rstd = 1 / sqrt(mean(x^2) + eps)

Rows that fit in registers use the kernels in rowwise.py and rowwise_backward.py. Longer ones use split_reduction.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import suggested_strides
from flag_gems.ops import direct
from flag_gems.ops.normalization import rowwise, rowwise_backward, split_backward, split_forward, split_reduction
from flag_gems.ops.normalization.parameters import Parameter, packed, parameter_type, saved_type, zero
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.dispatch.direct import kernel_for
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Shape, TensorSpec

_LAYER_NORM_INFOS = ["native_layer_norm", "nn.functional.layer_norm"]
_RMS_NORM_INFOS = ["nn.functional.rms_norm"]
_EMPTY_ROWS = "rows of length 0"


def _check(p: PlanBuilder, x: TensorSpec, shape: Shape, *affine: Parameter) -> tuple[Shape, torch.dtype]:
    """The shape of the statistics, and the dtype of the parameters."""
    valid(0 < len(shape) <= x.ndim and x.shape[-len(shape) :] == shape, "the input does not end in normalized_shape")
    valid(all(each is None or each.shape == shape for each in affine), "a parameter has the wrong shape")
    dtype = parameter_type(x, affine, mixed=p.stock.mixed_norm_dtypes)
    supported(0 not in shape, _EMPTY_ROWS)
    return x.shape[: -len(shape)] + (1,) * len(shape), dtype


def _forward(
    p: PlanBuilder,
    label: str,
    results: tuple[TensorSpec, Parameter, TensorSpec],
    x: TensorSpec,
    shape: Shape,
    affine: tuple[Parameter, Parameter],
    eps: Number | float,
) -> None:
    if not x.numel:
        return
    length, affine = math.prod(shape), (packed(p, affine[0]), packed(p, affine[1]))
    if length * x.itemsize <= rowwise.LONGEST_FORWARD:
        rowwise.normalize(p, label, results, rowwise.as_rows(p, x, len(shape)), affine, eps)
    else:
        lines, x = split_reduction.whole_rows(x.numel // length, length), elementwise.contiguous(p, x)
        split_forward.normalize(p, lines, results[0], x, split_forward.moments(p, lines, x, results[1:], eps), affine)


def _backward(
    p: PlanBuilder,
    label: str,
    dy: TensorSpec,
    x: TensorSpec,
    shape: Shape,
    saved: tuple[Parameter, TensorSpec],
    affine: tuple[Parameter, Parameter],
    mask: Sequence[bool],
) -> tuple[Parameter, Parameter, Parameter]:
    saved_shape, dtype = _check(p, x, shape, *affine)
    count, length = math.prod(saved_shape), math.prod(shape)
    valid(dy.shape == x.shape and dy.dtype is x.dtype, "the gradient's shape or dtype differs from the input's")
    saved_as = compute_type(dtype) if saved[0] is None else saved_type(p, dtype)
    valid(
        all(each.numel == count and each.dtype is saved_as for each in saved if each),
        "mean or rstd has the wrong size or dtype",
    )
    valid(all(each or not wanted for each, wanted in zip(affine, mask[1:])), "the gradient of a missing parameter")
    dx, dweight, dbias = (
        p.output(*like) if wanted else None
        for wanted, like in zip(mask, [(x.shape, x.dtype), (shape, dtype), (shape, dtype)])
    )
    if not count:
        zero(p, dweight, dbias)
    elif any(mask):
        saved, weight, sums = (packed(p, saved[0]), elementwise.contiguous(p, saved[1])), packed(p, affine[0]), None
        if dx and not rowwise_backward.fits(length, x.itemsize):
            dy, x = elementwise.contiguous(p, dy), elementwise.contiguous(p, x)
            sums = split_backward.gradient_sums(
                p, split_reduction.whole_rows(count, length), (True, None, None), dy, x, saved, weight
            )
        dy_rows, x_rows = rowwise.as_rows(p, dy, len(shape)), rowwise.as_rows(p, x, len(shape))
        rowwise_backward.differentiate(p, label, (dx, dweight, dbias), dy_rows, x_rows, saved, weight, sums)
    return dx, dweight, dbias


@op("native_layer_norm", dtypes=FLOATS, opinfos=_LAYER_NORM_INFOS, declines=_EMPTY_ROWS)
def layer_norm(
    p: PlanBuilder,
    x: TensorSpec,
    shape: Shape,
    weight: Parameter = None,
    bias: Parameter = None,
    eps: Number | float = 1e-5,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    saved_shape, dtype = _check(p, x, shape, weight, bias)
    saved = (saved_shape, saved_type(p, dtype))
    results = p.output(x.shape, x.dtype), p.output(*saved), p.output(*saved)
    _forward(p, "layer_norm", results, x, shape, (weight, bias), eps)
    return results


@op("native_layer_norm_backward", dtypes=FLOATS, opinfos=_LAYER_NORM_INFOS, declines=_EMPTY_ROWS)
def layer_norm_backward(
    p: PlanBuilder,
    dy: TensorSpec,
    x: TensorSpec,
    shape: Shape,
    mean: TensorSpec,
    rstd: TensorSpec,
    weight: Parameter = None,
    bias: Parameter = None,
    mask: Sequence[bool] = (True, True, True),
) -> tuple[Parameter, Parameter, Parameter]:
    return _backward(p, "layer_norm", dy, x, shape, (mean, rstd), (weight, bias), mask)


@op("_fused_rms_norm", dtypes=FLOATS, opinfos=_RMS_NORM_INFOS, declines=_EMPTY_ROWS, needs=["_fused_rms_norm_backward"])
def rms_norm(
    p: PlanBuilder, x: TensorSpec, shape: Shape, weight: Parameter = None, eps: Number | None = None
) -> tuple[TensorSpec, TensorSpec]:
    saved_shape, _ = _check(p, x, shape, weight)
    wide = compute_type(x.dtype)
    y = p.output(x.shape, x.dtype, suggested_strides(x.shape, x) if p.stock.keeps_channels_last else None)
    rstd = p.output(saved_shape, wide)
    dense = y if y.is_contiguous() else p.empty(x.shape, x.dtype)
    _forward(
        p, "rms_norm", (dense, None, rstd), x, shape, (weight, None), torch.finfo(wide).eps if eps is None else eps
    )
    if dense is not y:
        elementwise.copy(p, y, dense)
    return y, rstd


@op("_fused_rms_norm_backward", dtypes=FLOATS, opinfos=_RMS_NORM_INFOS, declines=_EMPTY_ROWS)
def rms_norm_backward(
    p: PlanBuilder,
    dy: TensorSpec,
    x: TensorSpec,
    shape: Shape,
    rstd: TensorSpec,
    weight: Parameter = None,
    mask: Sequence[bool] = (True, True),
) -> tuple[Parameter, Parameter]:
    return _backward(p, "rms_norm", dy, x, shape, (None, rstd), (weight, None), (*mask, False))[:2]


class _RmsNorm(torch.autograd.Function):
    """Runs both kernels even where stock has none, and would decompose the op before a dispatch mode sees it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor | None, shape: list[int], eps: float) -> torch.Tensor:
        y, rstd = kernel_for("_fused_rms_norm")(x, shape, weight, eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.shape, ctx.eps = shape, eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        mask = list(ctx.needs_input_grad[:2])
        if not torch.is_grad_enabled():
            return *kernel_for("_fused_rms_norm_backward")(dy, x, ctx.shape, rstd, weight, mask), None, None
        leaves = [each for each, wanted in zip((x, weight), mask) if wanted]
        found = iter(torch.autograd.grad(torch.rms_norm(x, ctx.shape, weight, ctx.eps), leaves, dy, create_graph=True))
        return *(next(found) if wanted else None for wanted in mask), None, None


@direct("rms_norm")
def rms_norm_directly(
    x: torch.Tensor, normalized_shape: Sequence[int] | int, weight: torch.Tensor | None, eps: float = 1e-5
) -> torch.Tensor:
    """`F.rms_norm`, computed and differentiated by our kernels. The weight is converted to the input's dtype."""
    shape = [normalized_shape] if isinstance(normalized_shape, int) else list(normalized_shape)
    weight = None if weight is None else weight.to(x.dtype)
    state = get_backend_state()
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    if not is_plain or state.vendor is None or x.device.type != state.device_name or not x.numel():
        return torch.rms_norm(x, shape, weight, eps)
    if torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad)):
        return _RmsNorm.apply(x, weight, shape, eps)
    return kernel_for("_fused_rms_norm")(x, shape, weight, eps)[0]
