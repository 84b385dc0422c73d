"""The projections and norms of a decoding step.

    decode_linear = cat(norm(x) @ weight.T + bias), then activation(gate) * up or + residual
    decode_norm = residual + x * rsqrt(mean(x ** 2) + eps) * (weight + offset)

The matmul's kernels and weight formats are in ops/matmul/skinny. In the norm, one program holds one row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import next_power_of_2
from flag_gems.fused.activation.gated import activate, activation_code
from flag_gems.fused.binding import forward_only
from flag_gems.fused.decoding import reference
from flag_gems.ops.matmul.gemm import IN_ORDER, Start, strides_of
from flag_gems.ops.matmul.skinny.kernels import Gate, Norm
from flag_gems.ops.matmul.skinny.plan import Choose, Skinny, choose_portable, plan_skinny
from flag_gems.ops.matmul.weight_only import STRIDED, checked_weight
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES
from flag_gems.runtime.planning.operands import Number, TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec
DTYPES = (*HALVES, torch.float32)
LONGEST_NORM = 32768
DECLARATION: dict[str, Any] = dict(dtypes=DTYPES, checks_own_dtypes=True, opinfos=[], declines=STRIDED)


@triton.jit
def gems_decode_norm(out, x, x_stride, norm, residual, residual_stride, K, BLOCK: tl.constexpr, BEGIN: tl.constexpr):
    BEGIN()
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + k, k < K, 0.0).to(tl.float32)
    gain = tl.load(norm.weight + k, k < K, 0.0).to(tl.float32) + tl.cast(norm.offset, tl.float32)
    if residual is not None:
        addend = tl.load(residual + row * residual_stride + k, k < K, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / K + tl.cast(norm.eps, tl.float32)) * gain
    if residual is not None:
        values = values.to(out.dtype.element_ty).to(tl.float32) + addend
    tl.store(out + row * K + k, values, k < K)


def check_operands(x: Spec, *others: Spec | None) -> None:
    valid(x.dtype in FLOATS, "the input must be floating point")
    supported(x.dtype in DTYPES, "dtype float64")
    supported(all(each.strides[-1] == 1 or each.shape[-1] == 1 for each in (x, *others) if each), STRIDED)


def _check_residual(residual: Spec | None, out: Spec) -> None:
    fits = residual is None or (residual.shape, residual.dtype) == (out.shape, out.dtype)
    valid(fits, "the residual must have the result's shape and dtype")


@op(
    "flag_gems::decode_norm(Tensor x, Tensor weight, float eps, float offset, Tensor? residual) -> Tensor",
    reference=reference.norm,
    name="decode_norm",
    **DECLARATION,
)
def plan_norm(
    p: PlanBuilder, x: Spec, weight: Spec, eps: Number, offset: Number, residual: Spec | None,
    *, start: Start = IN_ORDER,
) -> Spec:  # fmt: skip
    valid(x.ndim == 2 and weight.shape == x.shape[1:], "x must be [rows, K], and the norm's weight [K]")
    supported(0 < x.shape[1] <= LONGEST_NORM, f"a row is empty or longer than {LONGEST_NORM}")
    out, block = p.empty(x.shape, x.dtype), next_power_of_2(x.shape[1])
    _check_residual(residual, out)
    check_operands(x, weight, residual)
    p.launch(
        gems_decode_norm,
        x.shape[0],
        out=out,
        x=x,
        x_stride=strides_of(x)[0],
        norm=Norm(weight, eps, offset),
        residual=residual,
        residual_stride=strides_of(residual)[0] if residual else 0,
        K=x.shape[1],
        BLOCK=block,
        BEGIN=start.begin,
        num_warps=min(16, max(1, block // 512)),
        **start.options,
    )
    return out


@op(
    "flag_gems::decode_linear(Tensor x, Tensor[] weights, Tensor[] scales, Tensor[] biases, Tensor? norm_weight,"
    " float eps, float offset, str? activation, Tensor? residual) -> Tensor",
    reference=reference.linear,
    name="decode_linear",
    **DECLARATION,
)
def plan_linear(
    p: PlanBuilder, x: Spec, weights: list[Spec], scales: list[Spec], biases: list[Spec], norm_weight: Spec | None,
    eps: Number, offset: Number, activation: str | None, residual: Spec | None,
    *, choose: Choose = choose_portable,
) -> Spec:  # fmt: skip
    count = len(weights)
    valid(x.ndim == 2 and count > 0, "x must be 2-d, and there must be a weight")
    valid(len(scales) in (0, count) and len(biases) in (0, count), "give each weight a scale or a bias, or none")
    absent = [None] * count
    parts = [checked_weight(x, *each) for each in zip(weights, scales or absent, biases or absent)]
    width, gate = sum(each.rows for each in parts), None
    if activation is not None:
        valid(count == 2 and parts[0].rows == parts[1].rows, "an activation needs two weights of one shape")
        width, gate = width // 2, Gate(constant(activate), activation_code(activation))
    out = p.empty((x.shape[0], width), x.dtype)
    _check_residual(residual, out)
    check_operands(x, norm_weight, residual)
    norm, choice = None, choose(p, x, parts)
    if norm_weight and choice.folds_norm:
        valid(norm_weight.shape == x.shape[1:], "x must be [rows, K], and the norm's weight [K]")
        norm = Norm(norm_weight, eps, offset)
    elif norm_weight:
        x = plan_norm(p, x, norm_weight, eps, offset, None, start=choice.start)
    if out.numel:
        plan_skinny(p, Skinny(out, x, parts, norm, gate, residual), choice)
    return out


def _fake_linear(x: Tensor, weights: Sequence[Tensor], *others: Any) -> Tensor:
    width = sum(len(each) * (8 if each.ndim == 4 else 1) for each in weights)
    return x.new_empty((len(x), width if others[5] is None else width // 2))


decode_norm = forward_only("decode_norm", lambda x, *others: x.new_empty(x.shape))
decode_linear = forward_only("decode_linear", _fake_linear)
