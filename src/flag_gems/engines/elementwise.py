"""Applies a scalar device function over tensors of any layout. Promotion is `pointwise`'s job, a layer above."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from flag_gems.engines import elementwise_kernels as kernels
from flag_gems.engines.elementwise_kernels import Access, flat, tiled
from flag_gems.engines.indexing import divisors
from flag_gems.engines.layout import cdiv, coalesce, index_type
from flag_gems.engines.transposing import Transposition, find_transposition, is_worth_tiling
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import TRITON_NAMES
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, Shape, TensorSpec, contiguous_strides
from flag_gems.runtime.planning.variants import Constant, constant

# Below this many elements a launch takes as long whatever the kernel, so all strided layouts share one variant.
_SMALL = 16384
_SMALL_RANK = 4

_DENSE, _STRIDED, _SINGLE, _NUMBER, _CONSTANT, _POSITION = (
    constant(mode.value)
    for mode in (kernels.DENSE, kernels.STRIDED, kernels.SINGLE, kernels.NUMBER, kernels.CONSTANT, kernels.POSITION)
)
_ALONG = {None: _STRIDED, 0: constant(kernels.DOWN.value), 1: constant(kernels.ACROSS.value)}
_ZERO = constant(0)
_CASTS = {dtype: constant(dtype) for dtype in TRITON_NAMES}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Casts = tuple[torch.dtype | None, torch.dtype | None]  # what an input is rounded to, and what it is then computed in
_AS_IT_IS: Casts = (None, None)


class Position(NamedTuple):
    """A computed input: the sum of the output's coordinates times `weights`, such as `row - col`."""

    weights: Shape


def map_elements(
    p: PlanBuilder,
    fn: Any,
    outs: Sequence[TensorSpec],
    ins: Sequence[Any],
    *,
    label: str,
    casts: Sequence[Casts] | None = None,
    results: Sequence[torch.dtype] | None = None,
) -> None:
    """Launch `outs = fn(*ins)`. The outputs have one shape, and tensor inputs broadcast to it.

    An input is a `TensorSpec`, a `Position`, or a `Number`, int or float (passed as int64 or float64); each reaches
    `fn` as a block. A bool, a dtype or a `constant(int)` reaches it as a compile-time constant.
    `results` are rounded to before the store.
    """
    first = outs[0]
    shape, n = first.shape, first.numel
    if not n:
        return
    operands = [*outs, *ins]
    tensors = list(outs)
    strides: dict[int, Any] = {i: each.strides for i, each in enumerate(outs)}  # of the operands that vary
    for i, each in enumerate(ins, len(outs)):
        if type(each) is Position:
            strides[i] = each.weights
        elif type(each) is TensorSpec:
            each = each.expand(shape)
            if each.on_host:
                operands[i] = p.number(ins[i - len(outs)])
            elif n == 1 or (any(each.strides) and operands[i].numel > 1):
                strides[i] = each.strides
                tensors.append(each)
    sizes, walks = coalesce(shape, list(strides.values()))
    strides = dict(zip(strides, walks))
    dense = contiguous_strides(sizes)
    is_flat = n == 1 or walks.count(dense) == len(walks)
    across = None if is_flat or n <= _SMALL else find_transposition(sizes, walks)
    is_small = not is_flat and (not is_worth_tiling(p, n) if across else n <= _SMALL)
    across = None if is_small else across
    axes = {i: across.axis_of(each) for i, each in strides.items()} if across else {}
    is_scattered = not (is_flat or is_small or across) and any(_is_scattered(each, sizes, dense) for each in walks)
    if first.itemsize == 1 and not (is_small or across or is_scattered):  # a vector of results spans 32 bytes or more
        wide = [i for i in strides if type(operands[i]) is TensorSpec and operands[i].itemsize >= 4]
        is_scattered = not all(_has_vectors(operands[i], strides[i], sizes) for i in wide)
    if is_small:
        padding = (0,) * (_SMALL_RANK - len(sizes))
        sizes = (1,) * len(padding) + sizes
        strides = {i: Opaque(padding + each) for i, each in strides.items()}
    elif across:
        strides = {i: across.strides_of(each) for i, each in strides.items()}

    data: Any
    accesses = []
    index = index_type(*tensors)
    conversions: list[Casts] = [(each, None) for each in results] if results else [_AS_IT_IS] * len(outs)
    conversions += casts or [_AS_IT_IS] * len(ins)
    for i, (operand, (rounding, compute)) in enumerate(zip(operands, conversions)):
        walk = strides.get(i)
        if type(operand) is Position:
            data, mode = _ZERO, _POSITION
        elif walk is None:
            data, mode = _uniform(operand)
        elif is_flat or (across is None and walk == dense):
            data, mode, walk = operand, _DENSE, None
        else:
            data, mode = Opaque(operand) if is_small else operand, _ALONG[axes.get(i)]
        if is_scattered and mode in (_DENSE, _STRIDED):  # without hints, adjacent lanes take adjacent elements
            data, walk = Opaque(data), walk and Opaque(walk)
        if type(walk) is tuple and not walk[-1]:
            walk = (*walk[:-1], _ZERO)
        rounding = rounding or compute or _own_type(operand, index)
        accesses.append(Access(data, walk or _ZERO, mode, _CASTS[rounding], _CASTS[compute or rounding]))

    targets, sources = tuple(accesses[: len(outs)]), tuple(accesses[len(outs) :])
    widest = max([each.dtype.itemsize for each in tensors])
    if across:
        _launch_tiled(p, fn, targets, sources, across, widest, index, label)
    elif is_small:
        p.launch(
            flat, cdiv(n, 256), outs=targets, ins=sources, shape=Opaque(sizes), divisors=None, n=Opaque(n), FN=fn,
            BLOCK=256, RAGGED=False, INDEX=index, label=label,
        )  # fmt: skip
    else:
        default = {"BLOCK": {1: 2048, 8: 512}.get(widest, 1024), "num_warps": 4}
        config = p.config("elementwise", default, numel=n, itemsize=widest, dense=is_flat, function=fn.__name__)
        block, ragged = config["BLOCK"], n % 8 != 0 and not is_scattered
        has_vectors = len(sizes) == 1 or (sizes[-1] % 8 == 0 and not is_scattered)
        walked_shape = (_ZERO, *map(Opaque, sizes[1:-1]), *sizes[1:][-1:]) if has_vectors else None
        p.launch(
            flat, cdiv(n, block), outs=targets, ins=sources, shape=walked_shape,
            divisors=None if has_vectors else Opaque(divisors(sizes)), n=Opaque(n) if ragged or is_scattered else n,
            FN=fn, BLOCK=block, RAGGED=ragged, INDEX=index, label=label, num_warps=config["num_warps"],
        )  # fmt: skip


def _own_type(operand: Any, index: torch.dtype) -> torch.dtype:
    if type(operand) is TensorSpec:
        return operand.dtype
    if type(operand) is Position:
        return index
    is_float = operand.is_float if type(operand) is Number else isinstance(operand, float)
    return torch.float64 if is_float else torch.int64


def _uniform(operand: Any) -> tuple[Any, Constant]:
    """The data and mode of an input that is the same for every element."""
    if type(operand) is TensorSpec:
        return Opaque(operand), _SINGLE
    if isinstance(operand, (Number, float)):
        return operand, _NUMBER
    if isinstance(operand, int) and not isinstance(operand, bool):
        return Int64(operand), _NUMBER
    return operand, _CONSTANT


def _has_vectors(tensor: TensorSpec, walk: Shape, sizes: Shape) -> bool:
    """Or else a row of it is a single element."""
    is_whole = walk == contiguous_strides(sizes) or not any(each % 8 for each in (*walk[:-1], sizes[-1]))
    return not walk[-1] or (walk[-1] == 1 and tensor.aligned and is_whole)


def _is_scattered(walk: Shape, sizes: Shape, dense: Shape) -> bool:
    """Whether each load of a warp would touch dozens of cache lines, if every thread took a vector of the output."""
    if walk[-1] <= 1 and sizes[-1] % 8 == 0:
        return False
    return any(step < 32 and stride > 2 * step for stride, step in zip(walk, dense))


def _launch_tiled(
    p: PlanBuilder,
    fn: Any,
    targets: Any,
    sources: Any,
    dims: Transposition,
    widest: int,
    index: torch.dtype,
    label: str,
) -> None:
    batch, rows, cols, (height, width) = dims.sizes_of(dims.batch_dims), dims.rows, dims.cols, dims.tile
    features = dict(rows=rows, cols=cols, itemsize=widest, inputs=len(sources), ragged=cols % 8 != 0)
    warps = 16 if cols % 8 and len(sources) > 2 else 8  # without vectors, each element takes an address
    config = p.config("elementwise_tiled", dict(ROWS=height, COLS=width, num_warps=warps), **features)
    programs = math.prod(batch) * cdiv(rows, config["ROWS"]) * cdiv(cols, config["COLS"])
    p.launch(
        tiled, programs, outs=targets, ins=sources, batch=Opaque(batch),
        row_divisors=Opaque(divisors(dims.sizes_of(dims.row_dims))),
        col_divisors=Opaque(divisors(dims.sizes_of(dims.col_dims))), rows=rows, cols=cols, FN=fn, INDEX=index,
        label=label, **config,
    )  # fmt: skip


@triton.jit
def identity(x):
    return x


def as_bits(tensor: TensorSpec) -> TensorSpec:
    """The tensor as integers, so that ops that only move data share their kernels among the dtypes of one width."""
    return tensor.bitcast(_BITS[tensor.itemsize])


def copy(p: PlanBuilder, out: TensorSpec, source: TensorSpec) -> None:
    """Copy with broadcasting and conversion."""
    if out.dtype is source.dtype and not source.on_host:
        out, source = as_bits(out), as_bits(source)
    map_elements(p, identity, (out,), (source,), label="copy")


def fill(p: PlanBuilder, out: TensorSpec, value: Number | float) -> None:
    map_elements(p, identity, (out,), (value,), label="fill")


def contiguous(p: PlanBuilder, tensor: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
    """`tensor`, or a scratch copy of it. For rare layouts only: the copy costs a pass over the tensor, and memory."""
    if tensor.is_contiguous() and dtype in (None, tensor.dtype):
        return tensor.as_strided(tensor.shape, contiguous_strides(tensor.shape))
    scratch = p.empty(tensor.shape, dtype or tensor.dtype)
    copy(p, scratch, tensor)
    return scratch
