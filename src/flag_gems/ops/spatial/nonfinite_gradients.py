"""Spreads NaN and infinite gradients of an interpolation to the same pixels as stock does.

Stock's backward pass is a scatter: `dx[tap] += weight * dy[o]` for every tap of every output pixel. A tap of weight 0
thus turns a non-finite `dy[o]` into NaN. Our backward pass gathers, and skips such taps, which is faster and the same
for finite values. This kernel then repeats stock's scatter for the non-finite values alone. Adding one of those twice
changes nothing, so the taps that the gather has already counted do no harm, and the order does not matter.

A program reads blocks of `dy` in a grid-stride loop. It returns at once if the gather saw only finite values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.indexing import dot, unravel
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.indexing.atomics import compare_and_swap
from flag_gems.ops.indexing.reductions import add
from flag_gems.ops.spatial import stencil, stencil_kernels
from flag_gems.ops.spatial.stencil import Taps
from flag_gems.ops.spatial.stencil_kernels import Axis, fold_taps
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

_BLOCK = 512
_ALWAYS_READ = 1 << 17  # elements. Up to here, reading `dy` again costs less than the launch that clears a flag.


@triton.jit
def _scatter_tap(state, operands, tap):
    dx, plane, gradient = operands
    compare_and_swap(dx + tl.where(tap.exists, plane + tap.offset, 0), tap.weight * gradient, tap.exists, add)
    return state


@triton.jit
def gems_upsample_spread_nonfinite(
    dx, dy, flag, shape, dy_strides, plane_strides, n, axes,
    RULE: tl.constexpr, REAL: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    end = n.to(INDEX)
    if flag is not None:
        end = tl.where(tl.load(flag) != 0, end, 0)
    for start in range(tl.program_id(0).to(INDEX) * BLOCK, end, tl.num_programs(0) * BLOCK):
        flat = start + tl.arange(0, BLOCK).to(INDEX)
        at = unravel(flat, shape)
        gradient = tl.load(dy + dot(at, dy_strides), flat < n, 0).to(REAL)
        is_nonfinite = ~(tl.abs(gradient) < float("inf"))
        if tl.max(is_nonfinite.to(tl.int32)) > 0:
            operands = dx, dot(at, plane_strides), gradient
            fold_taps(_scatter_tap, flat, operands, RULE, None, axes, at[2:], is_nonfinite, REAL)


def interpolation_backward(
    p: PlanBuilder,
    label: str,
    dx: TensorSpec,
    dy: TensorSpec,
    *,
    rule: Any,
    taps: Sequence[Taps],
    forward_rule: Any,
    forward_taps: Sequence[Taps],
) -> None:
    """Gather `dx` from `dy` by `rule`, and then scatter the non-finite elements of `dy` by `forward_rule`."""
    flag = p.empty((1,), torch.int32) if dy.numel > _ALWAYS_READ else None
    if flag is not None:
        elementwise.fill(p, flag, 0)
    stencil.launch(p, label, stencil_kernels.weighted_sum, rule, taps, dx, dy, divisor=None, nonfinite=flag)
    axes = [
        Axis(size, stride, length, each.most, constant(1), each.arguments)
        for size, stride, length, each in zip(dx.shape[2:], dx.strides[2:], dy.shape[2:], forward_taps)
    ]
    p.launch(
        gems_upsample_spread_nonfinite,
        min(cdiv(dy.numel, _BLOCK), 4 * p.hardware.sm_count),
        dx=Opaque(dx),
        dy=Opaque(dy),
        flag=flag,
        shape=Opaque(dy.shape),
        dy_strides=Opaque(dy.strides),
        plane_strides=Opaque(dx.strides[:2]),
        n=Opaque(dy.numel),
        axes=Opaque(axes),
        RULE=forward_rule,
        REAL=compute_type(dy.dtype),
        BLOCK=_BLOCK,
        INDEX=torch.int64 if dy.numel >= 2**30 else index_type(dx, dy),
        num_warps=8,
    )
