"""Reduces tensors of any layout over any dims, deterministically. An op supplies a few scalar device functions.

@triton.jit
def square(x):
    return x * x

@triton.jit
def root_of_mean(total, count):
    return maths.sqrt(total / count)

RMS = Reducer(add, (0,), map=square, finish=root_of_mean)

dims = reduced_dims(x, dim)
out = p.output(reduced_shape(x.shape, dims, keepdim), x.dtype, any_layout=True)
reduce(p, RMS, (out,), (x,), dims, label="rms", finish_args=(1.0 * reduced_length(x, dims),))
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from flag_gems.engines import elementwise
from flag_gems.engines.arguments import DeviceFunction
from flag_gems.engines.layout import cdiv, coalesce, index_type
from flag_gems.engines.reduction_kernels import Source, Target, Tile, Walk, checked_fold, fold
from flag_gems.engines.reduction_tiling import Problem, Tiling, choose_tiling
from flag_gems.engines.transposing import is_scattered, is_worth_tiling
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import TRITON_NAMES
from flag_gems.runtime.planning.operands import Multiple, Opaque, Shape, TensorSpec, contiguous_strides
from flag_gems.runtime.planning.variants import Constant, constant

_TINY_RANK = 2  # tiny problems are padded to it, so that they share a variant
_ONE = constant(1)
_CASTS = {dtype: constant(dtype) for dtype in TRITON_NAMES}


class Start(enum.Enum):
    """Initial states that depend on the dtype."""

    LOWEST = enum.auto()
    HIGHEST = enum.auto()
    NOWHERE = enum.auto()  # an index that is larger than any element's. The reducer then sees true positions.


class Reducer(NamedTuple):
    """A state of one or more numbers, and the jit functions on it. Each returns a tuple if it has several results.

    Attributes:
        combine: `(*state, *state) -> state`; associative and commutative.
        start: the state of no elements.
        map: `(*elements, *map_args) -> state`, with an element of each input. By default they are the state.
        finish: `(*state, *finish_args) -> results`. By default they are the state. Surplus ones are dropped.
        step: `(*state, position, *elements, *map_args) -> state` replaces `map` where it is cheaper than a map and a
            combine. One state's positions, the flat indices within the reduced dims, only ever rise.
        asserts: `map` has a `tl.device_assert`. Past the end of the inputs, it then sees zeros.
        is_long: `map` takes dozens of instructions, as `pow` does. Unrolling it would only cost seconds of compiling.
    """

    combine: DeviceFunction
    start: tuple[float | Start, ...]
    map: DeviceFunction | None = None
    finish: DeviceFunction | None = None
    step: DeviceFunction | None = None
    asserts: bool = False
    is_long: bool = False


@triton.jit
def add(a, b):
    return a + b


SUM = Reducer(add, (0,))


def reduced_dims(x: TensorSpec, dim: int | Sequence[int] | None) -> Shape:
    """Sorted and counted from the front. None and the empty list mean all."""
    valid(x.ndim <= 64, "too many dims")
    if dim is None or dim == ():
        return tuple(range(x.ndim))
    dims = [x.wrap_dim(each) for each in ((dim,) if isinstance(dim, int) else dim)]
    valid(len(set(dims)) == len(dims), "a dim appears twice")
    return tuple(sorted(dims)) if x.ndim else ()


def reduced_shape(shape: Shape, dims: Sequence[int], keepdim: bool) -> Shape:
    return tuple([1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims])


def reduced_length(x: TensorSpec, dims: Sequence[int]) -> int:
    return math.prod([x.shape[dim] for dim in dims])


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def reduce(
    p: PlanBuilder,
    reducer: Reducer,
    outs: Sequence[TensorSpec],
    ins: Sequence[TensorSpec],
    dims: Sequence[int],
    *,
    label: str,
    dtype: torch.dtype | None = None,
    accumulator: torch.dtype | None = None,
    map_args: Sequence[Any] = (),
    finish_args: Sequence[Any] = (),
) -> None:
    """Launch the reduction of `ins`, which have one shape, over the sorted `dims`.

    Args:
        outs: have any strides and dtypes, and the inputs' shape with `dims` dropped or of size 1.
        dtype: what the inputs are rounded to first. By default, each input's own.
        accumulator: the dtype of the states, and of the elements as the reducer sees them. By default
            `accumulator_type` of `dtype`, or of the first input's.
        map_args, finish_args: floats and float `Number`s, which arrive in the accumulator's dtype if that is a float
            type; integer `Number`s; `Int64`s; and last, `constant`s.
    """
    shape = ins[0].shape
    if not outs[0].numel:
        return
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    distinct = tuple(
        [size if dim in dims or any(each.strides[dim] for each in ins) else 1 for dim, size in enumerate(shape)]
    )
    if distinct != shape and is_worth_tiling(p, ins[0].numel):  # the outputs along an expanded dim are all the same
        once = [p.empty(reduced_shape(distinct, dims, each.ndim == len(shape)), each.dtype) for each in outs]
        options: dict[str, Any] = dict(dtype=dtype, accumulator=accumulator, map_args=map_args, finish_args=finish_args)
        reduce(
            p, reducer, once, [each.as_strided(distinct, each.strides) for each in ins], dims, label=label, **options
        )
        for out, result in zip(outs, once):
            elementwise.copy(p, out, result)
        return
    kept_shape, kept_walks = _merged(shape, kept, (*ins, *outs), True)
    reduced, reduced_walks = _merged(shape, dims, ins, Start.NOWHERE not in reducer.start)
    accumulator = accumulator or accumulator_type(dtype or ins[0].dtype)
    index = index_type(*ins, *outs)
    start = _start(reducer.start, accumulator, index)
    sources = [
        Source(each, kept_walk, walk, _CASTS[dtype or each.dtype], _CASTS[accumulator])
        for each, kept_walk, walk in zip(ins, kept_walks, reduced_walks)
    ]
    targets = [Target(each, walk, 0) for each, walk in zip(outs, kept_walks[len(ins) :])]
    stage = _Stage(reducer, start, tuple(map_args), tuple(finish_args), index, label)
    problem = Problem.of(sources, kept_shape, reduced)
    if not (is_scattered(kept_shape, targets[0].kept) and is_worth_tiling(p, problem.outputs)):
        return _plan(p, stage, targets, problem, may_split=True)
    results = [p.empty(kept_shape, each.dtype) for each in outs]
    _plan(p, stage, [Target(each, each.strides, 0) for each in results], problem, may_split=True)
    for (out, walk, _), result in zip(targets, results):
        elementwise.copy(p, out.as_strided(kept_shape, walk), result)


def _merged(
    shape: Shape, dims: Sequence[int], tensors: Sequence[TensorSpec], reorder: bool
) -> tuple[Shape, list[Shape]]:
    """`coalesce` of some of the dims. A tensor has either all dims or just these."""
    rank = len(shape)
    if len(dims) == 1 and shape[dims[0]] != 1:
        dim = dims[0]
        return (shape[dim],), [(each.strides[dim if len(each.shape) == rank else 0],) for each in tensors]
    strides = [[each.strides[dim] for dim in dims] if len(each.shape) == rank else each.strides for each in tensors]
    return coalesce([shape[dim] for dim in dims], strides, reorder)


class _Stage(NamedTuple):
    reducer: Reducer
    start: tuple[tuple[Constant, ...], ...]  # a dtype and a value for each state
    map_args: tuple[Any, ...]
    finish_args: tuple[Any, ...]
    index_type: torch.dtype
    label: str


@functools.cache
def _start(
    values: tuple[float | Start, ...], dtype: torch.dtype, index: torch.dtype
) -> tuple[tuple[Constant, ...], ...]:
    return tuple(tuple(map(constant, _initial(each, dtype, index))) for each in values)


def _initial(value: float | Start, dtype: torch.dtype, index: torch.dtype) -> tuple[torch.dtype, float]:
    if not isinstance(value, Start):
        return dtype, value
    if value is Start.NOWHERE:
        return index, torch.iinfo(index).max
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return dtype, low if value is Start.LOWEST else high


def _plan(p: PlanBuilder, stage: _Stage, targets: list[Target], problem: Problem, may_split: bool) -> None:
    tiling = choose_tiling(p, problem, may_split)
    parts = tiling.splits * tiling.phases
    if parts == 1:
        return _launch(p, stage, targets, problem, tiling)
    # The partial states are laid out as the input is, so that the second stage is of the same kind as the first.
    part_stride, output_stride = (1, parts) if problem.is_inner else (problem.outputs, 1)
    kept = tuple([stride * output_stride for stride in contiguous_strides(problem.kept)])
    partials = [p.empty((parts * problem.outputs,), dtype.value) for dtype, _ in stage.start]
    first = stage._replace(reducer=stage.reducer._replace(finish=None), finish_args=())
    _launch(p, first, [Target(each, kept, part_stride) for each in partials], problem, tiling)
    second = stage._replace(
        reducer=stage.reducer._replace(map=None, step=None, asserts=False, is_long=False), map_args=()
    )
    sources = [Source(each, kept, (part_stride,), _CASTS[each.dtype], _CASTS[each.dtype]) for each in partials]
    _plan(p, second, targets, Problem.of(sources, problem.kept, (parts,)), may_split=False)


def _numbers_and_constants(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], ...]:
    if not arguments or type(arguments[-1]) is not Constant:
        return arguments, ()
    numbers = sum([type(each) is not Constant for each in arguments])
    return arguments[:numbers], arguments[numbers:]


def _launch(p: PlanBuilder, stage: _Stage, targets: list[Target], problem: Problem, tiling: Tiling) -> None:
    layout = _for_any_layout(targets, problem) if tiling.tiny else _for_this_layout(targets, problem)
    reducer, window = stage.reducer, tiling.windowed * problem.vector
    axis = int(problem.is_inner or tiling.tiny or tiling.transposed)
    unroll, is_compact = 1 if reducer.is_long else tiling.unroll, tiling.tiny or reducer.is_long
    is_scalar = not (problem.is_aligned or tiling.windowed)
    tile = _tile(tiling.out, tiling.red, unroll, axis, window, is_scalar, is_compact, stage.index_type)
    grid = (cdiv(problem.outputs + tiling.phases - 1, tiling.out), tiling.splits, tiling.phases)
    outs, ins, walk = layout
    p.launch(
        checked_fold if reducer.asserts else fold, grid, outs=outs, ins=ins, walk=walk, tile=tile, start=stage.start,
        map_args=_numbers_and_constants(stage.map_args),
        finish_args=_numbers_and_constants(stage.finish_args),
        MAP=reducer.map, STEP=reducer.step,
        COMBINE=reducer.combine, FINISH=reducer.finish, label=stage.label, num_warps=tiling.num_warps,
    )  # fmt: skip


@functools.cache
def _tile(*fields: Any) -> Tile:
    return Tile(*map(constant, fields))


def _for_any_layout(targets: list[Target], problem: Problem) -> tuple[Any, ...]:
    """The kernel's outputs, inputs and walk, with nothing in them that selects a variant."""
    kept, reduced = (0,) * (_TINY_RANK - len(problem.kept)), (0,) * (_TINY_RANK - len(problem.reduced))
    outs = [Target(data, kept + strides, part) for data, strides, part in targets]
    ins = [Source(data, kept + across, reduced + along, *casts) for data, across, along, *casts in problem.sources]
    shapes = (1,) * len(kept) + problem.kept, (1,) * len(reduced) + problem.reduced
    return Opaque(outs), Opaque(ins), Opaque(Walk(*shapes, problem.outputs, problem.length, problem.length))


def _for_this_layout(targets: list[Target], problem: Problem) -> tuple[Any, ...]:
    """The same, with the hints that wide accesses need."""
    inputs, kept, reduced, outputs, length, vector, inner, is_aligned = problem

    def hint(value: int) -> Any:
        return Multiple(value, vector) if is_aligned and value % vector == 0 else Opaque(value)

    def strides(walk: Shape, is_along: bool) -> tuple[Any, ...]:
        last = _ONE if is_along and walk[-1] == 1 else hint(walk[-1])
        return (last,) if len(walk) == 1 else (*map(hint, walk[:-1]), last)

    def sizes(shape: Shape) -> tuple[Any, ...]:
        # No constant here: after a loop, Triton 3.6 forgets those in a mixed tuple that is nested beside numbers.
        return shape if len(shape) == 1 else (shape[0], *map(hint, shape[1:]))

    sources = [
        Source._make(
            (data if is_aligned else Opaque(data), strides(across, not inner), strides(along, inner), rounding, compute)
        )
        for data, across, along, rounding, compute in inputs
    ]
    if inner:
        reach = Multiple(cdiv(length, vector) * vector, vector) if is_aligned else length
        return Opaque(targets), sources, Opaque(Walk(kept, sizes(reduced), outputs, length, reach))
    outs = [Target._make((data, strides(across, True), hint(part))) for data, across, part in targets]
    return outs, sources, Opaque(Walk(sizes(kept), reduced, hint(outputs), length, length))
