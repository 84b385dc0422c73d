"""Reflection and replication padding, as rules for `stencil_kernels`. Negative amounts crop. Along each axis:

reflection:  out[o] = x[last - abs(last - abs(o - before))], where last = size - 1
replication: out[o] = x[clamp(o - before, 0, last)]
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines.layout import suggested_strides
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial import stencil, stencil_kernels
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, NUMERIC
from flag_gems.runtime.planning.operands import Shape, TensorSpec, contiguous_strides

_REFLECTION_INFOS = ["nn.functional.pad.reflect"]
_REPLICATION_INFOS = ["nn.functional.pad.replicate", "nn.functional.pad.replicate_negative"]


def _keys(name: str, suffix: str = "") -> list[str]:
    return overloads(*(f"{name}_pad{dims}d{suffix}" for dims in (1, 2, 3)))


@triton.jit
def reflect(axis, o, k, REAL: tl.constexpr):
    last = axis.size - 1
    return last - tl.abs(last - tl.abs(o - axis.arguments[0])), 1.0, True


@triton.jit
def reflect_backward(axis, i, k, REAL: tl.constexpr):
    """The pixel itself, and its mirror image before the start and past the end."""
    last = axis.length - 1
    o = axis.arguments[0] + tl.where(k == 0, i, tl.where(k == 1, -i, 2 * last - i))
    is_distinct = (k == 0) | (i != tl.where(k == 1, 0, last))
    return o, 1.0, is_distinct & (o >= 0) & (o < axis.size)


@triton.jit
def replicate(axis, o, k, REAL: tl.constexpr):
    return tl.minimum(tl.maximum(o - axis.arguments[0], 0), axis.size - 1), 1.0, True


@triton.jit
def _replica_range(axis, i):
    o = i + axis.arguments[0]
    return tl.where(i == 0, 0, tl.maximum(o, 0)), tl.where(
        i == axis.length - 1, axis.size, tl.minimum(o + 1, axis.size)
    )


@triton.jit
def replicate_backward(axis, i, k, REAL: tl.constexpr):
    start, end = _replica_range(axis, i)
    return start + k, 1.0, start + k < end


@triton.jit
def replica_count(axis, i):
    start, end = _replica_range(axis, i)
    return end - start


def _padded(p: PlanBuilder, x: TensorSpec, padding: Shape) -> tuple[Shape, list[tuple[int, int]]]:
    """The shape of the result, and the amounts before and after each dim, outermost first."""
    dims = int(p.schema.key.partition("_pad")[2][0])
    valid(len(padding) == 2 * dims and x.ndim in (dims + 1, dims + 2), "the wrong number of dims")
    valid(0 not in x.shape[-dims - 1 :], "an empty image")
    amounts, sizes = list(zip(padding[-2::-2], padding[::-2])), x.shape[-dims:]
    if p.schema.key.startswith("reflection"):
        valid(all(max(pair) < size for pair, size in zip(amounts, sizes)), "the padding exceeds the input")
    lengths = [size + sum(pair) for pair, size in zip(amounts, sizes)]
    valid(min(lengths) > 0, "an empty result")
    return (*x.shape[:-dims], *lengths), amounts


def _output(p: PlanBuilder, shape: Shape, x: TensorSpec, dims: int) -> TensorSpec:
    keeps_format = p.stock.keeps_channels_last and x.ndim == dims + 2
    return stencil.output(p, shape, x.dtype, suggested_strides(shape, x) if keeps_format else contiguous_strides(shape))


def _pad(p: PlanBuilder, label: str, rule: object, x: TensorSpec, padding: Shape) -> TensorSpec:
    shape, amounts = _padded(p, x, padding)
    y = _output(p, shape, x, len(amounts))
    stencil.launch(p, label, stencil_kernels.copy_tap, rule, [Taps(1, (before,)) for before, _ in amounts], y, x)
    return y


def _gradient(p: PlanBuilder, dy: TensorSpec, x: TensorSpec, padding: Shape) -> tuple[TensorSpec, list[int]]:
    shape, amounts = _padded(p, x, padding)
    valid(dy.shape == shape and dy.dtype is x.dtype, "grad_output does not match the output")
    decline_if_deterministic(p)
    return _output(p, x.shape, x, len(amounts)), [before for before, _ in amounts]


@op(*_keys("reflection"), dtypes=NUMERIC, declines=STRIDED_RESULT, opinfos=_REFLECTION_INFOS)
def reflection_pad(p: PlanBuilder, x: TensorSpec, padding: Shape) -> TensorSpec:
    return _pad(p, "reflection_pad", reflect, x, padding)


@op(*_keys("replication"), dtypes=NUMERIC, declines=STRIDED_RESULT, opinfos=_REPLICATION_INFOS)
def replication_pad(p: PlanBuilder, x: TensorSpec, padding: Shape) -> TensorSpec:
    return _pad(p, "replication_pad", replicate, x, padding)


@op(*_keys("reflection", "_backward"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_REFLECTION_INFOS)
def reflection_pad_backward(p: PlanBuilder, dy: TensorSpec, x: TensorSpec, padding: Shape) -> TensorSpec:
    dx, befores = _gradient(p, dy, x, padding)
    taps = [Taps(3, (before,)) for before in befores]
    stencil.launch(
        p, "reflection_pad_backward", stencil_kernels.weighted_sum, reflect_backward, taps, dx, dy, divisor=None
    )
    return dx


@op(*_keys("replication", "_backward"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_REPLICATION_INFOS)
def replication_pad_backward(p: PlanBuilder, dy: TensorSpec, x: TensorSpec, padding: Shape) -> TensorSpec:
    dx, befores = _gradient(p, dy, x, padding)
    taps = [Taps(1, (before,)) for before in befores]
    stencil.launch(
        p,
        "replication_pad_backward",
        stencil_kernels.weighted_sum,
        replicate_backward,
        taps,
        dx,
        dy,
        divisor=None,
        NEEDED=replica_count,
    )
    return dx
