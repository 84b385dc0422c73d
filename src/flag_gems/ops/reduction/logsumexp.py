"""logsumexp in one pass, as in online softmax: the running sum is held as `total * exp(peak)`."""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines.reduction import Reducer, Start, reduce, reduced_dims, reduced_shape
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Shape, TensorSpec


@triton.jit
def _merge(peak, total, other_peak, other_total):
    ratio = tl.exp(tl.where(peak == other_peak, 0, -tl.abs(peak - other_peak)))  # 1 for equal infinities too
    rises = other_peak > peak
    merged = tl.where(rises, total * ratio + other_total, other_total * ratio + total)
    return tl.where(rises, other_peak, peak), merged


@triton.jit
def _single(x):
    return x, tl.full(x.shape, 1, x.dtype)


@triton.jit
def _logarithm(peak, total):
    return peak + tl.log(total)


EXPONENTIALS = Reducer(_merge, (Start.LOWEST, 0), map=_single)
_LOG_SUM_EXP = EXPONENTIALS._replace(finish=_logarithm)


@op("logsumexp", "logsumexp.out")
def logsumexp(p: PlanBuilder, x: TensorSpec, dim: Shape, keepdim: bool) -> TensorSpec:
    valid(dim or keepdim or not x.ndim, "no dims are given")
    dims = reduced_dims(x, dim)
    dtype = x.dtype if x.dtype.is_floating_point else p.setting("default_dtype")
    out = p.output(reduced_shape(x.shape, dims, keepdim), dtype, any_layout=True, casts=True)
    reduce(p, _LOG_SUM_EXP, (out,), (x,), dims, label="logsumexp", dtype=dtype)
    return out
