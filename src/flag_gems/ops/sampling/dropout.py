"""`native_dropout` and its gradient: `out = x * (uniform < 1 - p) / (1 - p)`.

Each element gets the Philox number that stock's CUDA kernel gives it, so the masks are the same for the same seed.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths, random
from flag_gems.engines.layout import elementwise_strides, like_strides, suggested_strides
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec


@triton.jit
def _dropout(sample, dtype: tl.constexpr, x, rate):
    x = x if dtype == tl.float64 else x.to(tl.float32)
    keep_probability = (1.0 - rate).to(x.dtype)
    keep = sample.to(x.dtype) < keep_probability
    return x * keep.to(x.dtype) * maths.divide(tl.full((), 1.0, x.dtype), keep_probability), keep


def _stock_vector_width(p: PlanBuilder, x: TensorSpec) -> int:
    """The width of stock's vectors, which decides which element gets which number."""
    if not x.is_dense() or x.numel % 2:
        return 1
    if not x.aligned:
        if x.itemsize < 8:  # the width then depends on bits of the address that a plan is not keyed on
            p.prefer_stock(random.OTHER_NUMBERS)
        return 1
    return min(16 // x.itemsize, x.numel & -x.numel)


@op(
    "native_dropout",
    dtypes=FLOATS,
    opinfos=["nn.functional.dropout"],
    declines=f"{random.ELSEWHERE}, and inputs that are not 16-byte aligned, whose masks may differ",
)
def dropout(p: PlanBuilder, x: TensorSpec, rate: Number, train: bool | None) -> tuple[TensorSpec, TensorSpec]:
    out, mask = (p.output(x.shape, dtype, like_strides(x)) for dtype in (x.dtype, torch.bool))
    if train is False:
        elementwise.copy(p, out, x)
        elementwise.fill(p, mask, 1)
    elif rate.equals(1):
        elementwise.fill(p, out, 0)
        elementwise.fill(p, mask, 0)
    elif x.numel:
        valid(rate.within(0, 1), "the probability is out of range")
        run = _stock_vector_width(p, x)
        tensors = [each.as_strided((x.numel,), (1,)) if run > 1 else each for each in (out, mask, x)]
        state = random.reserve(p, None, random.words_for(p, x.numel, 4))
        sampler, pieces = random.uniform(torch.float32), 4 if run == 1 else 1
        random.draw(p, state, sampler, _dropout, tensors[:2], tensors[2:], [rate.as_float()], run=run, pieces=pieces)
    return out, mask


@triton.jit
def _masked_scale(grad, mask, scale):
    return mask * grad * scale


@op("native_dropout_backward", dtypes=FLOATS)
def native_dropout_backward(p: PlanBuilder, grad: TensorSpec, mask: TensorSpec, scale: Number) -> TensorSpec:
    valid(mask.dtype is torch.bool and not (mask.on_host or grad.on_host), "no bool mask, or a CPU operand")
    mask = mask.expand(grad.shape)
    follows_both = p.stock.keeps_channels_last
    strides = elementwise_strides(grad.shape, [grad, mask]) if follows_both else suggested_strides(grad.shape, grad)
    out = p.output(grad.shape, grad.dtype, strides)
    casts = [(None, compute_type(grad.dtype))] * 3
    inputs = (grad, mask, scale.as_float())
    elementwise.map_elements(p, _masked_scale, (out,), inputs, label="dropout_backward", casts=casts)
    return out
