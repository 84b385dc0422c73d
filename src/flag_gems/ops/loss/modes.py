"""A loss's `reduction` argument, and applying it to a loss that is computed element by element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.layout import coalesce
from flag_gems.engines.reduction import Reducer, add, reduce
from flag_gems.engines.transposing import is_worth_tiling
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Shape, TensorSpec

NONE, MEAN, SUM = range(3)


def _is_transposed(p: PlanBuilder, ins: Sequence[TensorSpec]) -> bool:
    """Whether one pass would load a sector for each element of an input. A tiled pass is then worth its scratch."""
    sizes, walks = coalesce(ins[0].shape, [each.strides for each in ins])
    is_apart = any(walk[-1] >= 16 and 1 in walk and math.prod(sizes[walk.index(1) + 1 :]) >= 256 for walk in walks)
    return is_apart and is_worth_tiling(p, ins[0].numel // 4)


def elementwise_loss(
    p: PlanBuilder,
    fn: Any,
    ins: Sequence[TensorSpec],
    dtype: torch.dtype,
    strides: Shape,
    reduction: int,
    arguments: Sequence[Any] = (),
    asserts: bool = False,
) -> TensorSpec:
    """`fn(*ins, *arguments)` of inputs of one shape, reduced in the same pass. `strides` are an unreduced result's."""
    valid(reduction in (NONE, MEAN, SUM), "an unknown reduction")
    x = ins[0]
    out = p.output(x.shape, dtype, strides, any_layout=True) if reduction == NONE else p.output((), dtype)
    label = p.schema.key.partition(".")[0]
    accumulator = torch.float64 if any(each.dtype is torch.float64 for each in ins) else compute_type(dtype)
    if reduction == NONE and not asserts:  # otherwise it is a reduction over no dims
        operands = (*ins, *arguments)
        map_elements(p, fn, (out,), operands, label=label, casts=[(None, accumulator)] * len(operands))
        return out
    reducer = Reducer(
        add, (0,), map=fn, finish=maths.divide if reduction == MEAN else None, asserts=asserts, is_long=asserts
    )
    if not asserts and _is_transposed(p, ins):
        losses, operands = p.empty(x.shape, accumulator, strides), (*ins, *arguments)
        map_elements(p, fn, (losses,), operands, label=label, casts=[(None, accumulator)] * len(operands))
        reducer, ins, arguments = reducer._replace(map=None), (losses,), ()
    dims = () if reduction == NONE else tuple(range(x.ndim))
    count = (1.0 * x.numel,) if reduction == MEAN else ()
    options: dict[str, Any] = dict(accumulator=accumulator, map_args=arguments, finish_args=count)
    reduce(p, reducer, (out,), ins, dims, label=label, **options)
    return out


def gradient_scale(x: TensorSpec, reduction: int) -> float:
    valid(reduction in (NONE, MEAN, SUM), "an unknown reduction")
    return 1 / x.numel if reduction == MEAN and x.numel else 1.0
