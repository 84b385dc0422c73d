"""`multinomial`.

without replacement, or one sample: the top k of weight / Exponential(1), as in stock (the Gumbel-max trick)
with replacement:                   a binary search for uniform draws in the cumulative weights (inverse CDF)
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths, random
from flag_gems.engines.layout import cdiv, like_strides
from flag_gems.engines.scan import scan
from flag_gems.ops.sampling.continuous import exponential, rounded
from flag_gems.ops.scan.cumulative import SUM
from flag_gems.ops.sorting.search import search_into
from flag_gems.ops.sorting.topk import select_into
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import GeneratorSpec, Opaque, TensorSpec

_MOST_CATEGORIES = 2**24
RESTRIDED = "a strided `out=` for a vector's samples with replacement, which stock makes contiguous"


@triton.jit
def _exponential_race(sample, dtype: tl.constexpr, weight, FAST: tl.constexpr):
    """A weight over an exponential draw: the largest belongs to a category chosen in proportion to its weight.

    Weights that cannot win score -1, and invalid ones NaN, which always wins.
    """
    weight = weight.to(sample.dtype)
    wait = rounded(exponential(sample, dtype, tl.full((), 1.0, sample.dtype), FAST), dtype, sample)
    score = tl.where(weight > 0, maths.divide(weight, wait), -1.0)
    return tl.where((weight >= 0) & (weight < float("inf")), score, float("nan"))


@triton.jit(debug=True)
def gems_multinomial_check(scores, stride, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    best = tl.load(scores + row * stride, row < n, 0)
    tl.device_assert(best >= 0, "probabilities must be finite and not negative, and must not all be zero")


@triton.jit
def _checked_weight(weight):
    return tl.where((weight >= 0) & (weight < float("inf")), weight.to(tl.float64), float("nan"))


@triton.jit
def _scale_to_total(sample, dtype: tl.constexpr, total):
    return tl.where(total > 0, sample * total, float("nan"))


@op(
    "multinomial",
    "multinomial.out",
    dtypes=FLOATS,
    declines=f"{random.ELSEWHERE}, and any draw of several samples with replacement; {RESTRIDED}",
)
def multinomial(
    p: PlanBuilder, weights: TensorSpec, samples: int, replacement: bool, generator: GeneratorSpec | None
) -> TensorSpec:
    valid(weights.ndim in (1, 2) and 0 < weights.shape[-1] <= _MOST_CATEGORIES, "the weights have the wrong shape")
    valid(samples > 0 and (replacement or samples <= weights.shape[-1]), "the number of samples is out of range")
    valid(weights.numel, "there is no distribution")
    dim, shape = weights.ndim - 1, (*weights.shape[:-1], samples)
    given = p.destination()
    out = p.output(shape, torch.int64)
    if replacement and samples > 1:
        supported(given is None or dim or given.is_contiguous(), RESTRIDED)
        p.prefer_stock(random.OTHER_NUMBERS)
        bounds, drawn = p.empty(weights.shape, torch.float64), p.empty(shape, torch.float64)
        elementwise.map_elements(p, _checked_weight, (bounds,), (weights,), label="multinomial")
        scan(p, SUM, (bounds,), bounds, dim, 0)
        totals = bounds.narrow(dim, weights.shape[-1] - 1, 1)
        random.fill(p, drawn, generator, random.uniform(torch.float64), _scale_to_total, ins=(totals,))
        search_into(p, out, bounds, drawn, torch.float64, False)
    else:
        scores, drawn = p.empty(weights.shape, weights.dtype, like_strides(weights)), p.empty(shape, weights.dtype)
        random.fill(
            p,
            scores,
            generator,
            random.uniform(weights.dtype),
            _exponential_race,
            (random.matches_stock(),),
            (weights,),
        )
        select_into(p, drawn, out, scores, dim, True)
    rows = out.numel // samples
    p.launch(gems_multinomial_check, cdiv(rows, 128), scores=drawn, stride=Opaque(samples), n=Opaque(rows), BLOCK=128)
    return out
