"""The gated RMSNorm that follows linear attention and state spaces. It computes in float32 and rounds once.

    norm_before_gate:  rms_norm(x) * weight * activation(gate)        Gated DeltaNet, KDA
    otherwise:         rms_norm(x * activation(gate)) * weight        Mamba-2

Each group of `group_size` features has its own norm. A program takes one group of ROWS rows. The backward pass is
persistent, so that each program writes one partial sum of the weight's gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.engines.maths import sigmoid_for
from flag_gems.fused.binding import backward_op, differentiable
from flag_gems.fused.normalization import reference
from flag_gems.fused.rows import Shape, as_rows, tile
from flag_gems.ops.normalization.rowwise import column_totals
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec
LARGEST_GROUP = 16384
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ARGUMENTS = "Tensor x, Tensor gate, Tensor? weight, float eps, str activation, bool norm_before_gate, int group_size"
_DECLARATION: dict[str, Any] = dict(
    name="gated_rms_norm",
    dtypes=_DTYPES,
    opinfos=[],
    declines=f"float64, and groups above {LARGEST_GROUP}",
    checks_own_dtypes=True,
)


class Form(NamedTuple):
    SILU: Constant  # or else a sigmoid
    NORM_FIRST: Constant
    ROWS: Constant
    BLOCK: Constant


@triton.jit
def _columns(weight, shape, form):
    """This program's columns, which of them exist, and their weights."""
    offset = tl.arange(0, form.BLOCK)
    col, inside = tl.program_id(1) * shape.cols + offset, offset < shape.cols
    if weight is None:
        return col, inside, 1.0
    else:
        return col, inside, tl.load(weight + col, inside, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _inverse_rms(x, eps, shape):
    return tl.rsqrt(tl.sum(x * x, 1) / shape.cols + tl.cast(eps, tl.float32))[:, None]


@triton.jit
def gems_gated_rms_norm(out, x, gate, weight, eps, shape, form):
    row = tl.program_id(0).to(tl.int64) * form.ROWS + tl.arange(0, form.ROWS)
    col, in_cols, gain = _columns(weight, shape, form)
    inside = (row < shape.rows)[:, None] & in_cols[None, :]
    value = tl.load(tile(x, row, col), inside, other=0.0).to(tl.float32)
    logit = tl.load(tile(gate, row, col), inside, other=0.0).to(tl.float32)
    gated = value * sigmoid_for(logit, out.data.dtype.element_ty)
    if form.SILU:
        gated *= logit
    tl.store(tile(out, row, col), gated * _inverse_rms(value if form.NORM_FIRST else gated, eps, shape) * gain, inside)


@triton.jit
def gems_gated_rms_norm_backward(
    grad_x, grad_gate, weight_parts, grad, x, gate, weight, eps, shape, form, STAGES: tl.constexpr
):
    col, in_cols, gain = _columns(weight, shape, form)
    grad_weight = tl.zeros((form.ROWS, form.BLOCK), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(shape.rows, form.ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(block, tl.int64) * form.ROWS + tl.arange(0, form.ROWS)
        in_rows = (row < shape.rows)[:, None]
        inside = in_rows & in_cols[None, :]
        value = tl.load(tile(x, row, col), inside, other=0.0).to(tl.float32)
        logit = tl.load(tile(gate, row, col), inside, other=0.0).to(tl.float32)
        upstream = tl.load(tile(grad, row, col), inside, other=0.0).to(tl.float32)
        sigmoid = sigmoid_for(logit, grad_x.data.dtype.element_ty)
        activated = logit * sigmoid if form.SILU else sigmoid
        slope = (sigmoid if form.SILU else 0.0) + activated * (1 - sigmoid)
        normed = value if form.NORM_FIRST else value * activated
        inverse = tl.where(in_rows, _inverse_rms(normed, eps, shape), 0.0)
        normed *= inverse
        if form.NORM_FIRST:
            tl.store(tile(grad_gate, row, col), upstream * gain * normed * slope, inside)
            upstream *= activated
        grad_weight += upstream * normed
        upstream *= gain
        upstream = (upstream - normed * (tl.sum(upstream * normed, 1) / shape.cols)[:, None]) * inverse
        if not form.NORM_FIRST:
            tl.store(tile(grad_gate, row, col), upstream * value * slope, inside)
            upstream *= activated
        tl.store(tile(grad_x, row, col), upstream, inside)
    if weight is not None:
        part = weight_parts + tl.program_id(0).to(tl.int64) * tl.num_programs(1) * shape.cols
        tl.store(part + col, tl.sum(grad_weight, 0), in_cols)


def _arguments(
    p: PlanBuilder, x: Spec, gate: Spec, weight: Spec | None, eps: Number, activation: str, norm_first: bool,
    group_size: int, config: dict[str, Any],
) -> dict[str, Any]:  # fmt: skip
    """Checks a call, and returns what both kernels take."""
    valid(activation in reference.GATE_ACTIVATIONS, "the activation must be silu, swish or sigmoid")
    valid(x.ndim and x.shape == gate.shape, "x and the gate must have one shape, of at least one dim")
    valid(not weight or weight.shape == x.shape[-1:], "the weight must be as long as a row")
    valid(group_size > 0 and x.shape[-1] % group_size == 0, "group_size must divide the last dim")
    valid(all(each.dtype in FLOATS for each in (x, gate, weight) if each), "operands must be floating point")
    supported(x.dtype in _DTYPES and group_size <= LARGEST_GROUP, "float64, or the groups are too large")
    block = next_power_of_2(group_size)
    height = min(max(config["TILE"] // block, 1), 64)
    threads = min(height * block // config["PER_THREAD"], 512)
    return dict(
        x=as_rows(x), gate=as_rows(gate), weight=weight and contiguous(p, weight), eps=eps.as_float(),
        shape=Shape(Opaque(x.numel // max(x.shape[-1], 1)), group_size),
        form=Form(*map(constant, (activation != "sigmoid", norm_first, height, block))),
        num_warps=max(threads // p.hardware.warp_size, 1),
    )  # fmt: skip


@op(f"flag_gems::gated_rms_norm({_ARGUMENTS}) -> Tensor", reference=reference.gated_rms_norm, **_DECLARATION)
def plan_forward(
    p: PlanBuilder, x: Spec, gate: Spec, weight: Spec | None, eps: Number, activation: str, norm_first: bool, size: int
) -> Spec:
    config = p.config("gated_rms_norm", dict(TILE=2048, PER_THREAD=16), length=size, dtype=x.dtype)
    shared = _arguments(p, x, gate, weight, eps, activation, norm_first, size, config)
    out, blocks = p.empty(x.shape, x.dtype), cdiv(shared["shape"].rows.value, shared["form"].ROWS.value)
    p.launch(gems_gated_rms_norm, (blocks, x.shape[-1] // size), out=as_rows(out), **shared)
    return out


@op(
    f"flag_gems::gated_rms_norm_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    reference=reference.gated_rms_norm_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad: Spec, x: Spec, gate: Spec, weight: Spec | None, eps: Number, activation: str,
    norm_first: bool, size: int,
) -> tuple[Spec, ...]:  # fmt: skip
    """The gradients of x, the gate and the weight. That of a missing weight is empty."""
    valid(grad.shape == x.shape, "the gradient must have the shape of x")
    default = dict(TILE=1024, PER_THREAD=8, RESIDENT=min(max(4096 // next_power_of_2(size), 1), 4), STAGES=3)
    config = p.config("gated_rms_norm_backward", default, length=size, dtype=x.dtype)
    shared = _arguments(p, x, gate, weight, eps, activation, norm_first, size, config)
    grad_x, grad_gate = p.empty(x.shape, x.dtype), p.empty(x.shape, gate.dtype)
    grad_weight = p.empty(weight.shape, weight.dtype) if weight else p.empty((0,), x.dtype)
    form, groups = shared["form"], x.shape[-1] // size
    tile_bytes = form.ROWS.value * form.BLOCK.value * (grad.itemsize + x.itemsize + gate.itemsize)
    stages = min(config["STAGES"], 1 + p.hardware.shared_memory * 3 // 4 // (tile_bytes * config["RESIDENT"]))
    resident = max(p.hardware.sm_count * config["RESIDENT"] // max(groups, 1), 1)
    programs = min(cdiv(shared["shape"].rows.value, form.ROWS.value), resident)
    parts = p.empty((programs, grad_weight.numel), torch.float32)
    p.launch(
        gems_gated_rms_norm_backward, (programs, groups),
        grad_x=as_rows(grad_x), grad_gate=as_rows(grad_gate), weight_parts=weight and parts, grad=as_rows(grad),
        STAGES=stages, **shared,
    )  # fmt: skip
    p.launch(
        column_totals, cdiv(grad_weight.numel, 16),
        dweight=grad_weight, dbias=None, weight_sums=parts, bias_sums=None, parts=programs, length=grad_weight.numel,
        PARTS=512, BLOCK=16, label="norm", num_warps=8,
    )  # fmt: skip
    return grad_x, grad_gate, grad_weight


def _fake_backward(grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, *options: Any) -> Any:
    return tuple(x.new_empty(0) if each is None else each.new_empty(each.shape) for each in (x, gate, weight))


def _save(ctx: Any, result: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, *options: Any) -> None:
    ctx.save_for_backward(x, gate, weight)
    ctx.options = options


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = (*_gated_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None)
    return tuple([each if needed else None for each, needed in zip(grads, ctx.needs_input_grad)])


_gated = differentiable("gated_rms_norm", lambda x, *others: x.new_empty(x.shape), _save, _backward)
_gated_backward = backward_op("gated_rms_norm_backward", _fake_backward)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    activation: str = "silu",
    norm_before_gate: bool = True,
    group_size: int | None = None,
) -> Tensor:
    """The RMSNorm of x times the activated gate, or with `norm_before_gate=False` the RMSNorm of that product."""
    size = max(x.shape[-1], 1) if group_size is None else group_size
    return _gated(x, gate, weight, eps, activation, norm_before_gate, size)
