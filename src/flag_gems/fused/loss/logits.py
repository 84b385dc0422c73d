"""What the loss kernels share: reading logits through a scale and a softcap, and the online softmax.

With both, a logit `z` becomes `cap * tanh(scale * z / cap)`. A temperature divides the scale and the cap.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.maths import libdevice
from flag_gems.fused.rows import row_start
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

LOWEST = tl.constexpr(float("-inf"))


class Transform(NamedTuple):
    """A kernel argument. None stands for the identity."""

    scale: Number
    cap: Number
    CAPPED: Constant


def transform_of(scale: Number, cap: Number | None) -> Transform | None:
    if cap is None:
        return None if scale.equals(1) else Transform(scale.as_float(), scale.as_float(), constant(False))
    valid(not cap.within(-math.inf, 0), "softcap must be positive")
    return Transform(scale.as_float(), cap.as_float(), constant(True))


def row_config(p: PlanBuilder, logits: TensorSpec) -> dict[str, int]:
    """For a kernel that gives each row of a chunk of logits one program."""
    valid(logits.ndim == 2, "the logits must be a matrix")
    return dict(BLOCK=4096, num_warps=256 // p.hardware.warp_size)


@triton.jit
def pointers(matrix, row, col):
    return row_start(matrix, row) + col.to(tl.int64) * matrix.step


@triton.jit
def load_logits(pointer, mask, transform, COMPUTE: tl.constexpr):
    x = tl.load(pointer, mask, LOWEST).to(COMPUTE)
    if transform is not None:
        scale, cap = tl.cast(transform.scale, COMPUTE), tl.cast(transform.cap, COMPUTE)
        if transform.CAPPED:
            x = libdevice.tanh(x * (scale / cap)) * cap
        else:
            x *= scale
        x = tl.where(mask, x, LOWEST)
    return x


@triton.jit
def through_transform(gradient, x, transform):
    """The gradient of the logits in memory, from that of the `x` that `load_logits` made of them."""
    if transform is not None:
        gradient *= tl.cast(transform.scale, x.dtype)
        if transform.CAPPED:
            tanh = x * (1.0 / tl.cast(transform.cap, x.dtype))
            gradient *= 1.0 - tanh * tanh
    return gradient


@triton.jit
def online_softmax_step(peak, total, x):
    """One step of the running maximum and sum of exponentials along the second axis of `x`."""
    new_peak = tl.maximum(peak, tl.max(x, 1))
    shift = tl.where(new_peak == LOWEST, 0.0, new_peak)
    return new_peak, total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift[:, None]), 1)


@triton.jit
def weighted(probability, value):
    """`probability * value`, where a class of probability 0 adds nothing although its value is infinite."""
    return tl.where(probability == 0, 0.0, probability * value)


@triton.jit
def load_label(target, row, mask, ignore_index, classes):
    label = tl.load(row_start(target, row), mask, 0).to(tl.int64)
    counted = (label != ignore_index) & mask
    inside = (label >= 0) & (label < classes)
    tl.device_assert(inside | (counted == 0), "a target is out of range")
    return label.to(tl.int32), counted & inside
