"""Largest and smallest elements, and where they are. NaN beats every number, and the first of equals wins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.reduction import Reducer, Start, reduce, reduced_dims, reduced_length, reduced_shape
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC
from flag_gems.runtime.planning.operands import Shape, TensorSpec


@triton.jit
def _step_larger(best, at, position, x):
    keeps = (x <= best) | (best != best)
    return tl.where(keeps, best, x), tl.where(keeps, at, position)


@triton.jit
def _step_smaller(best, at, position, x):
    keeps = (x >= best) | (best != best)
    return tl.where(keeps, best, x), tl.where(keeps, at, position)


@triton.jit
def _winner(a_leads, a, a_at, b, b_at):
    takes_a = tl.where((a == b) | ((a != a) & (b != b)), a_at < b_at, a_leads | (a != a))
    return tl.where(takes_a, a, b), tl.where(takes_a, a_at, b_at)


@triton.jit
def _larger(a, a_at, b, b_at):
    return _winner(a > b, a, a_at, b, b_at)


@triton.jit
def _smaller(a, a_at, b, b_at):
    return _winner(a < b, a, a_at, b, b_at)


@triton.jit
def _place(best, at):
    """If no element beat the initial state, they all equal it, and the first wins."""
    return tl.where(at == (1 << (at.dtype.primitive_bitwidth - 1)) - 1, 0, at)


@triton.jit
def _value_and_place(best, at):
    return best, _place(best, at)


@triton.jit
def _twice(x):
    return x, x


@triton.jit
def _widen(low, high, other_low, other_high):
    return maths.minimum(low, other_low), maths.maximum(high, other_high)


MAX = Reducer(maths.maximum, (Start.LOWEST,))
MIN = Reducer(maths.minimum, (Start.HIGHEST,))
RANGE = Reducer(_widen, (Start.HIGHEST, Start.LOWEST), map=_twice)
_ARGMAX = Reducer(_larger, (Start.LOWEST, Start.NOWHERE), step=_step_larger, finish=_place)
_ARGMIN = Reducer(_smaller, (Start.HIGHEST, Start.NOWHERE), step=_step_smaller, finish=_place)


def _planner(label: str, reducer: Reducer, *dtypes: torch.dtype | None) -> Callable[..., Any]:
    """`dtypes` are the results', with None for the input's."""

    def plan(p: PlanBuilder, x: TensorSpec, dim: int | Shape | None = None, keepdim: bool = False) -> Any:
        dims = reduced_dims(x, dim)
        valid(reduced_length(x, dims), "there is no element to choose")
        shape = reduced_shape(x.shape, dims, keepdim)
        outs = [p.output(shape, dtype or x.dtype, any_layout=True) for dtype in dtypes]
        reduce(p, reducer, outs, (x,), dims, label=label)
        return outs[0] if len(outs) == 1 else outs

    return plan


for _name, _values, _places in (("max", MAX, _ARGMAX), ("min", MIN, _ARGMIN)):
    _of_values = _planner(f"a{_name}", _values, None)
    op(f"a{_name}", f"a{_name}.out", name=f"a{_name}")(_of_values)
    op(_name, f"{_name}.unary_out", name=_name, opinfos=[f"{_name}.reduction_no_dim"])(_of_values)
    op(f"{_name}.dim", f"{_name}.dim_{_name}", name=_name, opinfos=[f"{_name}.reduction_with_dim"])(
        _planner(_name, _places._replace(finish=_value_and_place), None, torch.int64)
    )
    op(f"arg{_name}", f"arg{_name}.out", name=f"arg{_name}", dtypes=NUMERIC)(
        _planner(f"arg{_name}", _places, torch.int64)
    )

_of_range = _planner("aminmax", RANGE, None, None)


@op(
    "aminmax", "aminmax.out", declines="under the default policy on a GPU, `keepdim` without `dim`, which stock ignores"
)
def aminmax(p: PlanBuilder, x: TensorSpec, dim: int | None = None, keepdim: bool = False) -> list[TensorSpec]:
    if dim is None and keepdim and p.stock.full_aminmax_drops_dims:
        p.prefer_stock("stock drops the dims")
    return _of_range(p, x, dim, keepdim)
