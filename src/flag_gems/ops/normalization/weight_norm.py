"""Weight normalization (Salimans and Kingma, 2016): w = v * g / |v|, with a norm for each index of one dim.

    dg = dot(dw, v) / |v|,  dv = (dw - v * dg / |v|) * g / |v|

A program takes KEPT indices, and loops over their elements twice: for the dot product, and to write the result.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.normalization.parameters import load_wide
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import TensorSpec

_EMPTY = "empty weights"
STRIDED = "strided weights, which stock reads as if they were contiguous"


@triton.jit
def _tile(line, start, shape, strides, ALONG: tl.constexpr):
    line, position = line[:, None], start + tl.arange(0, ALONG)[None, :].to(line.dtype)
    return line * strides[0] + position * strides[1], (line < shape[0]) & (position < shape[1])


@triton.jit
def _dots(a, b, line, shape, strides, ALONG: tl.constexpr):
    total = tl.zeros((line.shape[0], ALONG), tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32)
    for start in range(0, shape[1], ALONG):
        at, inside = _tile(line, start, shape, strides, ALONG)
        left = load_wide(a + at, inside)
        total += left * (left if b is None else load_wide(b + at, inside))
    return tl.sum(total, 1)


@triton.jit
def gems_weight_norm(w, norms, v, g, shape, strides, KEPT: tl.constexpr, ALONG: tl.constexpr, INDEX: tl.constexpr):
    line = tl.program_id(0).to(INDEX) * KEPT + tl.arange(0, KEPT)
    norm = maths.sqrt(_dots(v, None, line, shape, strides, ALONG))
    tl.store(norms + line, norm, line < shape[0])
    scale = maths.divide(load_wide(g + line, line < shape[0]), norm)[:, None]
    for start in range(0, shape[1], ALONG):
        at, inside = _tile(line, start, shape, strides, ALONG)
        tl.store(w + at, load_wide(v + at, inside) * scale, inside)


@triton.jit
def gems_weight_norm_backward(
    dv, dg, dw, v, g, norms, shape, strides, KEPT: tl.constexpr, ALONG: tl.constexpr, INDEX: tl.constexpr
):
    line = tl.program_id(0).to(INDEX) * KEPT + tl.arange(0, KEPT)
    norm = load_wide(norms + line, line < shape[0])
    projection = maths.divide(_dots(dw, v, line, shape, strides, ALONG), norm)
    tl.store(dg + line, projection, line < shape[0])
    scale = maths.divide(load_wide(g + line, line < shape[0]), norm)[:, None]
    slope = maths.divide(projection, norm)[:, None]
    for start in range(0, shape[1], ALONG):
        at, inside = _tile(line, start, shape, strides, ALONG)
        tl.store(dv + at, (load_wide(dw + at, inside) - load_wide(v + at, inside) * slope) * scale, inside)


def _check(v: TensorSpec, g: TensorSpec, dim: int) -> None:
    valid(v.ndim > 0 and dim in (0, v.ndim - 1), "the dim is neither the first nor the last")
    valid(g.numel == v.shape[dim] and g.dtype is v.dtype, "the gains do not fit the weight")
    supported(v.numel > 0, _EMPTY)


def _tiling(p: PlanBuilder, v: TensorSpec, dim: int) -> tuple[int, dict[str, Any]]:
    """The grid, and the arguments that both kernels share."""
    count = v.shape[dim]
    length = v.numel // count
    kept, along = (16, 256) if dim else (8, 128) if length <= 512 else (1, 2048)
    config = p.config("weight_norm", {"KEPT": kept, "ALONG": along, "num_warps": 4}, columns=dim > 0, length=length)
    strides = (1, count) if dim else (length, 1)
    return cdiv(count, config["KEPT"]), dict(shape=(count, length), strides=strides, INDEX=index_type(v), **config)


@op("_weight_norm_interface", dtypes=FLOATS, opinfos=[], declines=f"{_EMPTY}; {STRIDED}")
def weight_norm_interface(p: PlanBuilder, v: TensorSpec, g: TensorSpec, dim: int = 0) -> tuple[TensorSpec, TensorSpec]:
    _check(v, g, dim)
    supported(v.is_contiguous() and g.is_contiguous(), STRIDED)
    w, norms = p.output(v.shape, v.dtype), p.output(g.shape, compute_type(v.dtype))
    grid, tiling = _tiling(p, v, dim)
    p.launch(gems_weight_norm, grid, w=w, norms=norms, v=v, g=g, **tiling)
    return w, norms


@op("_weight_norm_interface_backward", dtypes=FLOATS, opinfos=[], declines=_EMPTY)
def weight_norm_interface_backward(
    p: PlanBuilder, dw: TensorSpec, v: TensorSpec, g: TensorSpec, norms: TensorSpec, dim: int
) -> tuple[TensorSpec, TensorSpec]:
    _check(v, g, dim)
    valid(dw.shape == v.shape and dw.dtype is v.dtype, "the gradient's shape or dtype differs from the weight's")
    valid(norms.numel == g.numel and norms.dtype is compute_type(v.dtype), "the norms do not fit the weight")
    valid(v.is_contiguous() and g.is_contiguous() and norms.is_contiguous(), "a saved tensor is strided")
    dv, dg = p.output(v.shape, v.dtype), p.output(g.shape, g.dtype)
    dw = elementwise.contiguous(p, dw)
    grid, tiling = _tiling(p, v, dim)
    p.launch(gems_weight_norm_backward, grid, dv=dv, dg=dg, dw=dw, v=v, g=g, norms=norms, **tiling)
    return dv, dg
