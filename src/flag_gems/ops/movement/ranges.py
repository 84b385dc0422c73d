"""Evenly spaced values. PyTorch's factories allocate on the device that was asked for, and call these `out=` forms."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.elementwise import Position, map_elements
from flag_gems.engines.maths import divide, libdevice
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec

_SHORT = 1 << 20


def _dtype(p: PlanBuilder) -> torch.dtype:
    given = p.destination()
    assert given is not None
    valid(given.dtype is not torch.bool, "dtype bool")
    supported(given.dtype in NUMERIC, "an unusual dtype")
    return given.dtype


@triton.jit
def _ramp(position, start, step):
    return start + step * position


def _progression(p: PlanBuilder, start: Number, end: Number, step: Number, includes_end: bool) -> TensorSpec:
    dtype = _dtype(p)
    if start.within(-_SHORT, _SHORT) and end.within(-_SHORT, _SHORT):
        # The length comes from the values, so each needs its own plan, and decoding asks for new ones at every step.
        p.prefer_stock("planning a short range takes longer than stock")
    first, last, stride = start.value, end.value, step.value
    valid(all(map(math.isfinite, (first, last, stride))) and stride != 0, "a number is not finite, or the step is 0")
    valid(last >= first if stride > 0 else last <= first, "the step has the wrong sign")
    if not dtype.is_floating_point:
        supported(all(each == int(each) for each in (first, last, stride)), "fractional bounds for integers")
        first, last, stride = int(first), int(last), int(stride)
    if includes_end:
        steps = (float(last) - float(first)) / stride + 1
    else:
        steps = -((first - last) // stride) if dtype is torch.int64 else (float(last) - float(first)) / stride
    valid(steps < 2**63, "the length overflows")
    wide = compute_type(dtype) if dtype.is_floating_point else torch.int64
    valid(start.fits(wide) and step.fits(wide), "a bound overflows")
    out = p.output((int(steps) if includes_end else math.ceil(steps),), dtype, any_layout=True)
    numbers = (float(first), float(stride)) if dtype.is_floating_point else (first, stride)
    map_elements(p, _ramp, (out,), (Position((1,)), *numbers), label="arange", casts=[(wide, wide)] * 3)
    return out


@op("arange.start_out", dtypes=NUMERIC, opinfos=[], declines="fractional bounds or steps for an integer dtype")
def arange(p: PlanBuilder, start: Number, end: Number, step: Number) -> TensorSpec:
    return _progression(p, start, end, step, includes_end=False)


@op(
    "range.out",
    name="range",
    dtypes=[each for each in NUMERIC if each is not torch.bfloat16],
    opinfos=[],
    declines="fractional bounds or steps for an integer dtype",
)
def closed_range(p: PlanBuilder, start: Number, end: Number, step: Number) -> TensorSpec:
    return _progression(p, start, end, step, includes_end=True)


@triton.jit
def _interpolate(position, start, end, steps):
    """Each half counts from its own end, so that both ends are exact."""
    step = divide(end - start, tl.maximum(steps - 1, 1).to(start.dtype))
    rising, falling = start + step * position.to(start.dtype), end - step * (steps - position - 1).to(start.dtype)
    return tl.where(position < tl.maximum(steps // 2, 1), rising, falling)


@triton.jit
def _power(position, start, end, steps, base):
    return libdevice.pow(base, _interpolate(position, start, end, steps))


def _power_fits(base: float, exponent: float, dtype: torch.dtype) -> bool:
    """Stock computes a one-element `logspace` on the host, and checks it as it checks a fill value."""
    try:
        power = math.pow(base, exponent)
    except (OverflowError, ValueError):
        power = math.inf
    if dtype.is_floating_point:
        return not math.isfinite(power) or abs(power) <= torch.finfo(dtype).max
    return torch.iinfo(dtype).min <= power <= torch.iinfo(dtype).max


def _spaced(p: PlanBuilder, start: Number, end: Number, steps: int, base: Number | None) -> TensorSpec:
    dtype = _dtype(p)
    valid(steps >= 0 and start.fits(dtype) and end.fits(dtype), "a negative length, or a bound overflows")
    out = p.output((steps,), dtype, any_layout=True)
    if steps == 1 and base is None:
        elementwise.fill(p, out, start)
        return out
    if steps == 1 and base is not None:
        valid(_power_fits(base.value, start.value, dtype), "the value overflows")
    # Integer results are truncated, so they must be computed in the same precision as stock's.
    in_double = (
        dtype is torch.float64 or steps == 1 or (p.stock.integer_linspace_in_double and not dtype.is_floating_point)
    )
    wide = torch.float64 if in_double else torch.float32
    bound = (wide if steps == 1 else dtype, wide)
    count = torch.int32 if steps < 2**31 else torch.int64
    last = start if steps == 1 else end  # an infinite end must not reach the only element
    inputs = [Position((1,)), start.as_float(), last.as_float(), steps, *([] if base is None else [base.as_float()])]
    casts = [(None, None), bound, bound, (count, count), (wide, wide)][: len(inputs)]
    map_elements(p, _interpolate if base is None else _power, (out,), inputs, label="linspace", casts=casts)
    return out


@op("linspace.out", dtypes=NUMERIC, opinfos=[])
def linspace(p: PlanBuilder, start: Number, end: Number, steps: int) -> TensorSpec:
    return _spaced(p, start, end, steps, None)


@op("logspace.out", dtypes=NUMERIC, opinfos=[])
def logspace(p: PlanBuilder, start: Number, end: Number, steps: int, base: Number) -> TensorSpec:
    return _spaced(p, start, end, steps, base)
