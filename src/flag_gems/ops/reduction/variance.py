"""var, std, var_mean and std_mean, by Welford's algorithm, merged pairwise as in Chan, Golub and LeVeque (1979).

The state is (count, mean, M2) of x / 2, where M2 is the sum of squared deviations. Halving is exact, and a difference
of two halves cannot overflow. So finite data has a finite mean, and a variance that overflows is inf. Data with an
infinity has the mean that `mean` gives, and the variance NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.reduction import Reducer, reduce, reduced_dims, reduced_length, reduced_shape
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Number, Shape, TensorSpec

_FLOAT32_LIMIT = tl.constexpr(torch.finfo(torch.float32).max / 2)
_FLOAT64_LIMIT = tl.constexpr(torch.finfo(torch.float64).max / 2)


@triton.jit
def _finite(mean):
    """Changes only an infinite mean, which then stays infinite where `mean + (x - mean) * share` would be NaN."""
    if mean.dtype == tl.float64:  # Triton 3.6 cannot compile a symmetric `tl.clamp` of float64 for sm_90
        return tl.minimum(tl.maximum(mean, -_FLOAT64_LIMIT), _FLOAT64_LIMIT)
    else:
        return tl.clamp(mean, -_FLOAT32_LIMIT, _FLOAT32_LIMIT)


@triton.jit
def _update(count, mean, m2, x, KEEPS_INFINITY: tl.constexpr):
    count += 1
    if x.dtype == tl.float64:
        share = 1 / count
    else:  # two instructions, where a division has range checks
        share = tl.rsqrt(count) * tl.rsqrt(count)
    delta = 0.5 * x - (_finite(mean) if KEEPS_INFINITY else mean)
    mean += delta * share
    return count, mean, m2 + delta * (0.5 * x - mean)


@triton.jit
def _step(count, mean, m2, position, x):
    return _update(count, mean, m2, x, False)


@triton.jit
def _step_with_mean(count, mean, m2, position, x):
    return _update(count, mean, m2, x, True)


@triton.jit
def _merge(count, mean, m2, other_count, other_mean, other_m2):
    total, delta = count + other_count, other_mean - _finite(mean)
    share = tl.where(count == 0, 1, other_count / total)
    return total, mean + delta * share, m2 + other_m2 + (delta * (count * share)) * delta


@triton.jit
def _variance(count, mean, m2, length, correction):
    return 4 * maths.divide(m2, length - correction), 2 * mean


@triton.jit
def _deviation(count, mean, m2, length, correction):
    return 2 * maths.sqrt(maths.divide(m2, length - correction)), 2 * mean


def _planner(label: str, finish: Any, results: int) -> Callable[..., Any]:
    reducer = Reducer(_merge, (0, 0, 0), step=_step_with_mean if results == 2 else _step, finish=finish)

    def plan(p: PlanBuilder, x: TensorSpec, dim: Shape | None, correction: Number | None, keepdim: bool) -> Any:
        dims = reduced_dims(x, dim)
        length = reduced_length(x, dims)
        if correction is None or (length > 1 and correction.within(-math.inf, 1)):  # one plan for all lengths
            has_freedom = length > 1
        else:
            has_freedom = correction.within(-math.inf, math.nextafter(length, 0))
        valid(x.numel and has_freedom, "no degrees of freedom")
        given = p.destination()
        dtype = given.dtype if given else x.dtype
        valid(dtype in FLOATS, "out must have a floating-point dtype")
        outs = [p.output(reduced_shape(x.shape, dims, keepdim), dtype, any_layout=True) for _ in range(results)]
        arguments = (1.0 * length, 1.0 if correction is None else correction.as_float())
        reduce(p, reducer, outs, (x,), dims, label=label, dtype=dtype, finish_args=arguments)
        return outs if results > 1 else outs[0]

    return plan


for _statistic, _finish in (("var", _variance), ("std", _deviation)):
    for _name, _results in ((_statistic, 1), (f"{_statistic}_mean", 2)):
        op(*overloads(_name), name=_name, dtypes=FLOATS, declines="no degrees of freedom, about which stock warns")(
            _planner(_name, _finish, _results)
        )
