"""The continuous distributions. `rand`, `randn` and their `_like` forms decompose into these."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths, random
from flag_gems.engines.maths import convert, libdevice
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import GeneratorSpec, Number, TensorSpec

TINY = math.ulp(0.0)


def fill_in_place(
    p: PlanBuilder, x: TensorSpec, generator: GeneratorSpec | None, sampler: random.Sampler, fn: Any, *numbers: Any
) -> TensorSpec:
    out = p.output(x.shape, x.dtype, any_layout=True)
    passed = [each.as_float() if isinstance(each, Number) else each for each in numbers]
    random.fill(p, out, generator, sampler, fn, passed)
    return out


@triton.jit
def rounded(x, dtype: tl.constexpr, like):
    """`x` rounded to `dtype`, in the type of `like`."""
    return convert(x, dtype).to(like.dtype)


@triton.jit
def stock_log(x, FAST: tl.constexpr):
    """FAST, here and below, picks the hardware's approximation for float32, as stock does."""
    if FAST and x.dtype == tl.float32:
        return libdevice.fast_logf(x)
    else:
        return libdevice.log(x)


@triton.jit
def _uniform(sample, dtype: tl.constexpr, low, high):
    low, high = rounded(low, dtype, sample), rounded(high, dtype, sample)
    value = convert(tl.fma(sample, rounded(high - low, dtype, sample), low), dtype)
    return tl.where(value == convert(high, dtype), convert(low, dtype), value)


@op("uniform_", dtypes=FLOATS, declines=random.ELSEWHERE)
def uniform_(p: PlanBuilder, x: TensorSpec, low: Number, high: Number, generator: GeneratorSpec | None) -> TensorSpec:
    largest = torch.finfo(x.dtype).max
    if not (low.within(-largest / 2, 0) and high.within(0, largest / 2)):
        a, b = low.value, high.value
        valid(-largest <= a <= b <= largest and b - a <= largest, "the bounds are out of order or out of range")
    return fill_in_place(p, x, generator, random.uniform(x.dtype), _uniform, low, high)


@triton.jit
def gaussian(sample, dtype: tl.constexpr, mean, std):
    return tl.fma(sample, std.to(sample.dtype), mean.to(sample.dtype))


@op("normal_", dtypes=FLOATS, declines=random.ELSEWHERE)
def normal_(p: PlanBuilder, x: TensorSpec, mean: Number, std: Number, generator: GeneratorSpec | None) -> TensorSpec:
    valid(std.within(0, math.inf), "std is negative")
    return fill_in_place(p, x, generator, random.normal(x.dtype), gaussian, mean, std)


@triton.jit
def _log_normal(sample, dtype: tl.constexpr, mean, std, FAST: tl.constexpr):
    if FAST and sample.dtype == tl.float32:
        return libdevice.fast_expf(gaussian(sample, dtype, mean, std))
    else:
        return libdevice.exp(gaussian(sample, dtype, mean, std))


@op("log_normal_", dtypes=FLOATS, declines=random.ELSEWHERE)
def log_normal_(
    p: PlanBuilder, x: TensorSpec, mean: Number, std: Number, generator: GeneratorSpec | None
) -> TensorSpec:
    valid(std.within(TINY, math.inf), "std is not positive")
    return fill_in_place(p, x, generator, random.normal(x.dtype), _log_normal, mean, std, random.matches_stock())


@triton.jit
def exponential(sample, dtype: tl.constexpr, rate, FAST: tl.constexpr):
    """Never zero, since callers divide by it."""
    gap = tl.full((), 2.0**-53 if sample.dtype == tl.float64 else 2.0**-24, sample.dtype)
    logarithm = tl.where(sample >= 1.0 - gap, -gap, stock_log(sample, FAST))
    return maths.divide(tl.full((), -1.0, sample.dtype), rate.to(sample.dtype)) * logarithm


@op("exponential_", dtypes=FLOATS, declines=random.ELSEWHERE)
def exponential_(p: PlanBuilder, x: TensorSpec, rate: Number, generator: GeneratorSpec | None) -> TensorSpec:
    valid(rate.within(TINY, math.inf), "the rate is not positive")
    return fill_in_place(p, x, generator, random.uniform(x.dtype), exponential, rate, random.matches_stock())


@triton.jit
def _cauchy(sample, dtype: tl.constexpr, median, sigma, FAST: tl.constexpr):
    if sample.dtype == tl.float32:  # the tangent would overflow
        sample = tl.minimum(tl.maximum(sample, 2.0**-23), 1.0 - 2.0**-23)
    angle = tl.full((), 3.141592653589793, sample.dtype) * (sample - 0.5)
    if FAST and sample.dtype == tl.float32:
        tangent = libdevice.fast_tanf(angle)
    else:
        tangent = libdevice.tan(angle)
    return tl.fma(sigma.to(sample.dtype), tangent, median.to(sample.dtype))


@op("cauchy_", dtypes=FLOATS, declines=random.ELSEWHERE)
def cauchy_(
    p: PlanBuilder, x: TensorSpec, median: Number, sigma: Number, generator: GeneratorSpec | None
) -> TensorSpec:
    valid(sigma.within(TINY, math.inf), "sigma is not positive")
    return fill_in_place(p, x, generator, random.uniform(x.dtype), _cauchy, median, sigma, random.matches_stock())
