"""The randomised leaky ReLU."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from flag_gems.engines import elementwise, random
from flag_gems.ops.sampling.continuous import rounded
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import GeneratorSpec, Number, TensorSpec


@triton.jit
def _rrelu(sample, dtype: tl.constexpr, x, lower, upper):
    slope = rounded(rounded(sample, dtype, lower) * (upper - lower) + lower, dtype, sample)
    x = x.to(sample.dtype)
    return tl.where(x <= 0, x * slope, x), tl.where(x <= 0, slope, 1.0)


@triton.jit
def _with_mean_slope(x, lower, upper):
    return tl.where(x > 0, x, x * ((lower + upper) * 0.5).to(x.dtype))


@op(
    "rrelu_with_noise",
    "rrelu_with_noise_",
    "rrelu_with_noise.out",
    dtypes=FLOATS,
    opinfos=["nn.functional.rrelu"],
    declines=random.ELSEWHERE,
)
def rrelu_with_noise(
    p: PlanBuilder,
    x: TensorSpec,
    noise: TensorSpec,
    lower: Number,
    upper: Number,
    training: bool,
    generator: GeneratorSpec | None,
) -> TensorSpec:
    valid(math.isfinite(lower.value) and lower.value <= upper.value < math.inf, "the bounds are out of order")
    valid(lower.fits(x.dtype) and upper.fits(x.dtype), "a bound overflows")
    valid(noise.shape == x.shape, "noise must have the shape of the input")
    p.elementwise = True
    out = p.output(x.shape, x.dtype, any_layout=True)
    bounds = (lower.as_float(), upper.as_float())
    if not training:
        casts = [(None, compute_type(x.dtype)), (None, None), (None, None)]
        elementwise.map_elements(p, _with_mean_slope, (out,), (x, *bounds), label="rrelu", casts=casts)
    elif x.numel:
        valid(noise.dtype is x.dtype and not noise.is_expanded(), "noise has another dtype, or is expanded")
        sampler = random.uniform(x.dtype)
        state = random.reserve(p, generator, random.words_for(p, x.numel, sampler.samples))
        random.draw(p, state, sampler, _rrelu, (out, noise), (x,), bounds, pieces=sampler.samples)
    return out
