"""y = softmax(scale * x) along the last dim, and dx = scale * y * (dy - sum(dy * y)).

A program holds whole rows in registers. A row that does not fit is read twice, the first time by an online softmax.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import backward_op, differentiable
from flag_gems.fused.rows import Shape, as_rows, tile
from flag_gems.fused.softmax import reference
from flag_gems.ops.reduction.softmax_kernels import INF, shift_of
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

_LONGEST_WHOLE = 16384
_DECLARATION: dict[str, Any] = dict(name="scaled_softmax", dtypes=FLOATS, opinfos=[])


@triton.jit
def _inside(shape, row, col):
    return (row < shape.rows)[:, None] & (col < shape.cols)[None, :]


@triton.jit
def _scaled(x, shape, row, col, scale):
    values = tl.load(tile(x, row, col), _inside(shape, row, col), 0.0).to(scale.dtype)
    return tl.where((col < shape.cols)[None, :], values * scale, -INF)


@triton.jit
def gems_scaled_softmax(
    out, x, scale, shape, WHOLE: tl.constexpr, COMPUTE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    scale = tl.cast(scale, COMPUTE)
    if WHOLE:
        values = _scaled(x, shape, row, col, scale)
        exps = tl.exp(values - tl.max(values, 1, keep_dims=True))
        tl.store(tile(out, row, col), exps * (1 / tl.sum(exps, 1, keep_dims=True)), _inside(shape, row, col))
    else:
        most, total = tl.full((ROWS, 1), -INF, COMPUTE), tl.zeros((ROWS, 1), COMPUTE)
        for start in range(0, shape.cols, BLOCK):
            values = _scaled(x, shape, row, start + col, scale)
            higher = tl.maximum(most, tl.max(values, 1, keep_dims=True))
            shift = shift_of(higher)
            total = total * tl.exp(most - shift) + tl.sum(tl.exp(values - shift), 1, keep_dims=True)
            most = higher
        for start in range(0, shape.cols, BLOCK):
            exps = tl.exp(_scaled(x, shape, row, start + col, scale) - most)
            tl.store(tile(out, row, start + col), exps * (1 / total), _inside(shape, row, start + col))


@triton.jit
def _pair(grad, y, shape, row, col, COMPUTE: tl.constexpr):
    mask = _inside(shape, row, col)
    return tl.load(tile(grad, row, col), mask, 0.0).to(COMPUTE), tl.load(tile(y, row, col), mask, 0.0).to(COMPUTE)


@triton.jit
def gems_scaled_softmax_backward(
    out, grad, y, scale, shape, WHOLE: tl.constexpr, COMPUTE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    scale = tl.cast(scale, COMPUTE)
    if WHOLE:
        dy, values = _pair(grad, y, shape, row, col, COMPUTE)
        result = scale * values * (dy - tl.sum(dy * values, 1, keep_dims=True))
        tl.store(tile(out, row, col), result, _inside(shape, row, col))
    else:
        total = tl.zeros((ROWS, 1), COMPUTE)
        for start in range(0, shape.cols, BLOCK):
            dy, values = _pair(grad, y, shape, row, start + col, COMPUTE)
            total += tl.sum(dy * values, 1, keep_dims=True)
        for start in range(0, shape.cols, BLOCK):
            dy, values = _pair(grad, y, shape, row, start + col, COMPUTE)
            tl.store(tile(out, row, start + col), scale * values * (dy - total), _inside(shape, row, start + col))


def _plan(p: PlanBuilder, kernel: Any, scale: Number, **inputs: TensorSpec) -> TensorSpec:
    first = next(iter(inputs.values()))
    valid(first.ndim > 0, "the input needs a dim")
    out, length = p.empty(first.shape, first.dtype), first.shape[-1]
    if out.numel:
        is_whole = length * len(inputs) <= _LONGEST_WHOLE
        block = next_power_of_2(length) if is_whole else 4096
        height, count = max(2048 // block, 1), out.numel // length
        p.launch(
            kernel, cdiv(count, height), out=as_rows(out), **{name: as_rows(each) for name, each in inputs.items()},
            scale=scale.as_float(), shape=Shape(Opaque(count), length), WHOLE=is_whole,
            COMPUTE=compute_type(out.dtype), ROWS=height, BLOCK=block, num_warps=max(block * len(inputs) // 1024, 4),
        )  # fmt: skip
    return out


@op("flag_gems::scaled_softmax(Tensor x, float scale) -> Tensor", reference=reference.scaled_softmax, **_DECLARATION)
def plan_forward(p: PlanBuilder, x: TensorSpec, scale: Number) -> TensorSpec:
    return _plan(p, gems_scaled_softmax, scale, x=x)


@op(
    "flag_gems::scaled_softmax_backward(Tensor grad, Tensor y, float scale) -> Tensor",
    reference=reference.scaled_softmax_backward,
    **_DECLARATION,
)
def plan_backward(p: PlanBuilder, grad: TensorSpec, y: TensorSpec, scale: Number) -> TensorSpec:
    valid(grad.shape == y.shape and grad.dtype is y.dtype, "the gradient does not match the result")
    return _plan(p, gems_scaled_softmax_backward, scale, grad=grad, y=y)


def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, result: Tensor, x: Tensor, scale: float) -> None:
    ctx.save_for_backward(result)
    ctx.scale = scale


_backward = backward_op("scaled_softmax_backward", _fake)
_forward = differentiable(
    "scaled_softmax", _fake, _save, lambda ctx, grad: (_backward(grad, *ctx.saved_tensors, ctx.scale), None)
)


def scaled_softmax_forward(input_t: Tensor, scale_factor: float) -> Tensor:
    """`softmax(input_t * scale_factor)` along the last dim, with the product kept in float32."""
    return _forward(input_t, scale_factor)


def scaled_softmax_backward(grad_output: Tensor, softmax_results: Tensor, scale_factor: float) -> Tensor:
    """The gradient of `scaled_softmax_forward`'s input, for a backward pass that is written by hand."""
    return _backward(grad_output, softmax_results, scale_factor)
