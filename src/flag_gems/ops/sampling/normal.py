"""`torch.normal` with tensors of means or deviations. It rounds after each step, as stock's separate kernels do."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from flag_gems.engines import random
from flag_gems.engines.layout import broadcast_shape
from flag_gems.engines.promotion import Operand
from flag_gems.ops.sampling.continuous import rounded
from flag_gems.ops.sorting.search import CHECKED_ON_HOST
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import GeneratorSpec, Number, TensorSpec


@triton.jit
def _about_means(sample, dtype: tl.constexpr, mean, std):
    return _scale_and_shift(sample, dtype, std, mean)


@triton.jit
def _scale_and_shift(sample, dtype: tl.constexpr, std, mean):
    zero = tl.zeros_like(sample)
    spread = tl.fma(sample, std.to(sample.dtype), zero)  # a plain product would be fused with the sum
    return rounded(spread, dtype, spread) + rounded(mean, dtype, spread)


@triton.jit
def _with_deviations(sample, dtype: tl.constexpr, std, mean):
    tl.device_assert(std >= 0, "a standard deviation is negative")
    return _scale_and_shift(rounded(sample, dtype, sample), dtype, std, mean)


@op(
    *(f"normal.{each}{form}" for each in ("Tensor_float", "float_Tensor", "Tensor_Tensor") for form in ("", "_out")),
    dtypes=FLOATS,
    declines="mixed dtypes; under the default policy a tensor of deviations, which stock checks on the host",
)
def normal(p: PlanBuilder, mean: Operand, std: Operand, generator: GeneratorSpec | None) -> TensorSpec:
    tensors = [each for each in (std, mean) if isinstance(each, TensorSpec)]
    numbers = [each.as_float() for each in (std, mean) if isinstance(each, Number)]
    dtype = tensors[-1].dtype
    supported(all(each.dtype is dtype for each in tensors), "operands of different dtypes")
    if isinstance(std, Number):
        valid(std.within(0, math.inf), "std is negative")
        given = p.destination()
        valid(given is None or given.shape == tensors[0].shape, "the output has the wrong shape")
    else:
        valid(not isinstance(mean, Number) or mean.fits(dtype), "the mean overflows")
        p.prefer_stock(CHECKED_ON_HOST)
    out = p.output(broadcast_shape([each.shape for each in tensors]), dtype, any_layout=True)
    fn = _about_means if isinstance(std, Number) else _with_deviations
    random.fill(p, out, generator, random.normal(dtype), fn, numbers, tensors)
    return out
