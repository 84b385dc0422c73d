"""Scales a finished gradient by a float32 factor, or by one for each token."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines.elementwise import map_elements
from flag_gems.fused.binding import forward_only
from flag_gems.fused.loss import reference
from flag_gems.runtime.declare import op
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import TensorSpec


@triton.jit
def _times(x, factor):
    return tl.where(x == 0, 0.0, x * factor)  # the mean of no tokens has an infinite factor, and no gradient


_SCALING: dict[str, Any] = dict(name="fused_linear_cross_entropy", dtypes=FLOATS, opinfos=[], reference=reference.scale)


@op("flag_gems::_scale(Tensor x, Tensor factor) -> Tensor", **_SCALING)
@op("flag_gems::_scale_to(Tensor x, Tensor factor, ScalarType dtype) -> Tensor", **_SCALING)
def plan_scale(p: PlanBuilder, x: TensorSpec, factor: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
    """`x * factor` would round the factor to the dtype of `x` first, and so bias every gradient alike."""
    out = p.empty(x.shape, dtype or x.dtype)
    map_elements(p, _times, [out], [x, factor], label="scale", casts=[(None, compute_type(x.dtype))] * 2)
    return out


scaled = forward_only("_scale", lambda x, factor: x.new_empty(x.shape))
scaled_to = forward_only("_scale_to", lambda x, factor, dtype: x.new_empty(x.shape, dtype=dtype))
