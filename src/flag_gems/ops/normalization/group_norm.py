"""GroupNorm (Wu and He, 2018): layer norm over each group of channels of each image, with a weight for each channel.

A group is one contiguous row. Short rows use rowwise.py, large images single_pass.py, and the rest split_reduction.py.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import suggested_strides
from flag_gems.ops.normalization import rowwise, single_pass, split_backward, split_forward, split_reduction
from flag_gems.ops.normalization.parameters import Parameter, packed, parameter_type, zero
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

_INFOS = ["nn.functional.group_norm"]
_EMPTY_GROUPS = "groups of no elements"
_LONGEST_RAGGED_ROW = 4096  # where a vector may straddle two channels, `rowwise` looks up a weight for each element
STRIDED = "strided inputs, and on a GPU channels-last ones"


def _check(p: PlanBuilder, x: TensorSpec, sizes: tuple[int, int, int, int], *affine: Parameter) -> torch.dtype:
    batch, channels, pixels, groups = sizes
    valid(groups > 0 and channels % groups == 0 and min(sizes) >= 0, "the channels do not divide into groups")
    valid(x.ndim >= 2 and x.shape[:2] == (batch, channels), "the input has another shape")
    valid(x.numel == batch * channels * pixels, "the input has another size")
    valid(all(each is None or each.shape == (channels,) for each in affine), "a parameter has the wrong shape")
    channels_last = p.stock.keeps_channels_last  # on a GPU, `F.group_norm` makes a channels-last input contiguous first
    valid(x.is_contiguous() or (channels_last and x.has_strides(suggested_strides(x.shape, x))), STRIDED)
    dtype = parameter_type(x, affine, mixed=p.stock.mixed_norm_dtypes)
    supported(not batch or channels * pixels > 0, _EMPTY_GROUPS)
    return dtype


def _lines(batch: int, channels: int, pixels: int, groups: int) -> split_reduction.Lines:
    statistics = split_reduction.Grouping(channels // groups, batch * groups)
    return split_reduction.Lines(batch * channels, pixels, False, statistics, split_reduction.Grouping(1, channels))


def _planes(batch: int, channels: int, pixels: int, groups: int) -> single_pass.Planes:
    return single_pass.Planes(batch * groups, channels // groups, channels // groups, 1, channels)


@op("native_group_norm", dtypes=FLOATS, opinfos=_INFOS, declines=f"{_EMPTY_GROUPS}; {STRIDED}")
def group_norm(
    p: PlanBuilder,
    x: TensorSpec,
    weight: Parameter,
    bias: Parameter,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: Number | float = 1e-5,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    sizes = (batch, channels, pixels, groups)
    dtype = _check(p, x, sizes, weight, bias)
    y = p.output(x.shape, x.dtype, suggested_strides(x.shape, x))
    mean, rstd = p.output((batch, groups), dtype), p.output((batch, groups), dtype)
    if not batch:
        return y, mean, rstd
    count, length = batch * groups, channels // groups * pixels
    x, affine = elementwise.contiguous(p, x), (packed(p, weight), packed(p, bias))
    dense = y if y.is_contiguous() else p.empty(x.shape, x.dtype)
    is_short = length <= (rowwise.LONGEST_FORWARD // x.itemsize if pixels % 8 == 0 else _LONGEST_RAGGED_ROW)
    if not is_short and single_pass.normalize(p, "group_norm", _planes(*sizes), (dense, mean, rstd), x, affine, eps):
        pass
    elif length * x.itemsize <= rowwise.LONGEST_FORWARD:
        source = rowwise.as_rows(p, x.as_strided((count, length), (length, 1)), 1)
        run = 1 if pixels % 8 else 16 // x.itemsize
        layout = rowwise.Channels(Opaque(groups), Opaque(channels // groups), Opaque(pixels), constant(run))
        rowwise.normalize(p, "group_norm", (dense, mean, rstd), source, affine, eps, layout)
    else:
        exact = split_forward.moments(p, split_reduction.whole_rows(count, length), x, (mean, rstd), eps)
        split_forward.normalize(p, _lines(*sizes), dense, x, exact, affine)
    if dense is not y:
        elementwise.copy(p, y, dense)
    return y, mean, rstd


@op("native_group_norm_backward", dtypes=FLOATS, opinfos=_INFOS, declines=f"{_EMPTY_GROUPS}; {STRIDED}")
def group_norm_backward(
    p: PlanBuilder,
    dy: TensorSpec,
    x: TensorSpec,
    mean: TensorSpec,
    rstd: TensorSpec,
    weight: Parameter,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    mask: Sequence[bool] = (True, True, True),
) -> tuple[Parameter, Parameter, Parameter]:
    sizes = (batch, channels, pixels, groups)
    dtype = _check(p, x, sizes, weight)
    valid(dy.shape == x.shape and dy.dtype is x.dtype, "the gradient's shape or dtype differs from the input's")
    valid(
        all(each.numel == batch * groups and each.dtype is dtype for each in (mean, rstd)),
        "mean or rstd has the wrong size or dtype",
    )
    valid(weight is not None or not any(mask[1:]), "the gradient of a missing parameter")
    dx = p.output(x.shape, x.dtype, suggested_strides(x.shape, x)) if mask[0] else None
    dweight, dbias = (p.output((channels,), dtype) if wanted else None for wanted in mask[1:])
    if not batch:
        zero(p, dweight, dbias)
        return dx, dweight, dbias
    dense = dx if dx is None or dx.is_contiguous() else p.empty(x.shape, x.dtype)
    dy, x, mean, rstd = (elementwise.contiguous(p, each) for each in (dy, x, mean, rstd))
    operands = ((dense, dweight, dbias), dy, x, (mean, rstd), packed(p, weight))
    if not single_pass.differentiate(p, "group_norm", _planes(*sizes), *operands):
        split_backward.differentiate(p, _lines(*sizes), *operands)
    if dx and dense and dense is not dx:
        elementwise.copy(p, dx, dense)
    return dx, dweight, dbias
