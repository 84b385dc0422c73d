"""Rounding, and the parts of a float."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.layout import like_strides
from flag_gems.engines.maths import libdevice
from flag_gems.engines.pointwise import (
    pointwise,
    pointwise_output,
    pointwise_planner,
    rule,
)
from flag_gems.runtime.declare import op
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, NUMERIC, compute_type
from flag_gems.runtime.planning.operands import TensorSpec


@pointwise(dtypes=NUMERIC, casts=False)
@triton.jit
def ceil(x):
    if x.dtype.is_floating():
        x = tl.ceil(x)
    return x


@pointwise(dtypes=NUMERIC, casts=False)
@triton.jit
def floor(x):
    if x.dtype.is_floating():
        x = tl.floor(x)
    return x


@pointwise(dtypes=NUMERIC, casts=False)
@triton.jit
def trunc(x):
    if x.dtype.is_floating():
        x = libdevice.trunc(x)
    return x


@pointwise(dtypes=NUMERIC, casts=False)
@triton.jit
def round_(x):
    if x.dtype.is_floating():
        x = libdevice.rint(x)
    return x


@rule(dtypes=FLOATS, parameters=["scale"], casts=False)
@triton.jit
def _round_fraction(x, scale):
    return maths.divide(libdevice.rint(x * scale), scale)


@rule(dtypes=FLOATS, parameters=["scale"], casts=False)
@triton.jit
def _round_tens(x, scale):
    return libdevice.rint(maths.divide(x, scale)) * scale


@pointwise_planner(_round_fraction, "round")
def round_decimals(p: PlanBuilder, x: TensorSpec, decimals: int) -> TensorSpec:
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    return (_round_tens if decimals < 0 else _round_fraction)(p, x, scale)


@pointwise(dtypes=FLOATS, casts=False)
@triton.jit
def frac(x):
    return x - libdevice.trunc(x)


@pointwise(dtypes=FLOATS)
@triton.jit
def nextafter(x, towards, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth < 32:
        bits = x.to(DTYPE).to(tl.int16, bitcast=True)
        stepped = bits + tl.where((towards > x) == (x > 0), 1, -1)
        stepped = tl.where(x == 0, tl.where(towards > 0, 1, 1 - 2**15), stepped)
        result = stepped.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        return tl.where((x != x) | (towards != towards), x + towards, tl.where(x == towards, towards, result))
    else:
        return libdevice.nextafter(x, towards)


@triton.jit
def _frexp(x):
    is_double: tl.constexpr = x.dtype == tl.float64
    integer: tl.constexpr = tl.int64 if is_double else tl.int32
    digits: tl.constexpr = 52 if is_double else 23
    half: tl.constexpr = 1022 if is_double else 126  # the exponent field of 0.5
    is_small = tl.abs(x) < 1  # scaled up, so that a subnormal number has an exponent field too
    bits = tl.where(is_small, x * 2.0**60, x).to(integer, bitcast=True)
    shift = ((bits >> digits) & (2 * half + 3)) - half
    mantissa = (bits - (shift << digits)).to(x.dtype, bitcast=True)
    is_ordinary = (x != 0) & (tl.abs(x) < float("inf"))
    return tl.where(is_ordinary, mantissa, x), tl.where(is_ordinary, shift - tl.where(is_small, 60, 0), 0)


@op("frexp.Tensor", "frexp.Tensor_out", dtypes=FLOATS)
def frexp(p: PlanBuilder, x: TensorSpec) -> list[TensorSpec]:
    outs = [pointwise_output(p, [x], dtype, False, like_strides(x)) for dtype in (x.dtype, torch.int32)]
    map_elements(p, _frexp, outs, [x], label="frexp", casts=[(None, compute_type(x.dtype))])
    return outs
