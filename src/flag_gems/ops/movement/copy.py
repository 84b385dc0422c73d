"""Copies, casts and fills."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import like_strides
from flag_gems.ops.movement import float8
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import NotOurs, supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FP8, REAL
from flag_gems.runtime.planning.operands import Number, TensorSpec

_BETWEEN_DEVICES = "a copy between devices"


def _convert(p: PlanBuilder, out: TensorSpec, source: TensorSpec) -> None:
    if out.dtype is source.dtype or (out.dtype in REAL and source.dtype in REAL):
        elementwise.copy(p, out, source)
    else:
        supported(all(each.dtype in (*REAL, *FP8) for each in (out, source)), "a cast of an unusual dtype")
        float8.cast(p, out, source)


@op("copy_", dtypes=(*REAL, *FP8), opinfos=[], declines="copies between devices")
def copy_(p: PlanBuilder, self: TensorSpec, source: TensorSpec | Number, non_blocking: bool = False) -> TensorSpec:
    if self.on_host or isinstance(source, Number) or source.on_host:
        raise NotOurs(_BETWEEN_DEVICES)
    p.elementwise = True
    out = p.output(self.shape, self.dtype, any_layout=True)
    _convert(p, out, source.expand(self.shape))
    return out


@op(
    "_to_copy",
    dtypes=(*REAL, *FP8),
    opinfos=["to", "float", "bfloat16", "long", "bool"],
    declines="copies between devices",
)
def to_copy(
    p: PlanBuilder,
    x: TensorSpec | Number,
    dtype: torch.dtype | None,
    layout: Any,
    device: torch.device | None,
    pin_memory: bool | None,
    non_blocking: bool,
    memory_format: torch.memory_format | None,
) -> TensorSpec:
    stays = device is None or (device.type == p.device_type and device.index == p.device.index)
    if isinstance(x, Number) or x.on_host or not stays or pin_memory:
        raise NotOurs(_BETWEEN_DEVICES)
    valid(layout in (None, torch.strided), "a change of layout")
    out = p.output(x.shape, dtype or x.dtype, like_strides(x, memory_format))
    _convert(p, out, x)
    return out


@op("clone", dtypes=(*REAL, *FP8))
def clone(p: PlanBuilder, x: TensorSpec, memory_format: torch.memory_format | None) -> TensorSpec:
    out = p.output(x.shape, x.dtype, like_strides(x, memory_format))
    elementwise.copy(p, out, x)
    return out


@op("fill_.Scalar", "fill_.Tensor", "fill.Scalar", "fill.Tensor")
def fill(p: PlanBuilder, x: TensorSpec, value: TensorSpec | Number) -> TensorSpec:
    if isinstance(value, TensorSpec):
        valid(not value.shape, "value must be a 0-d tensor")
        # Stock copies a value that is on the device, and a copy refuses an expanded destination.
        valid(value.on_host or not (p.schema.in_place and x.is_expanded()), "the output's elements overlap")
    if isinstance(value, Number) or value.on_host:
        value = p.number(value)
        valid(value.fits(x.dtype), "the value overflows")
        value = value.as_float() if x.dtype.is_floating_point else value
    out = _distinct_elements(x) if p.schema.in_place else p.output(x.shape, x.dtype, like_strides(x))
    elementwise.map_elements(p, elementwise.identity, (out,), (value,), label="fill")
    return out


@op("zero_", dtypes=(*REAL, *FP8), opinfos=["zero_"])
def zero_(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    elementwise.fill(p, elementwise.as_bits(_distinct_elements(x)), 0)
    return x


def _distinct_elements(x: TensorSpec) -> TensorSpec:
    """A fill, unlike other writes, accepts an expanded tensor."""
    return x.as_strided([size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides)], x.strides)
