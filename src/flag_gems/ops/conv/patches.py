"""A convolution whose stride is its filter's size, such as a patch embedding, is a 1x1 one over the patches.

Windows do not overlap, so the im2col matrix is no larger than the input. It is a view or one copy, and a GEMM follows.
"""

from __future__ import annotations

import math
import operator

from flag_gems.engines import elementwise
from flag_gems.engines.layout import channels_last_strides
from flag_gems.ops.conv import passes
from flag_gems.ops.conv.passes import Convolution
from flag_gems.ops.matmul.gemm import PlanGemm
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec


def _in_order(x: TensorSpec, channel_dim: int, channels_last: bool) -> TensorSpec:
    """`x` ends in [channels, *taps]."""
    order = (*range(channel_dim), *range(channel_dim + 1, x.ndim), channel_dim)
    return x.permute(order) if channels_last else x


def _windows(conv: Convolution, channels_last: bool) -> TensorSpec:
    """`x` as [batch, *outputs, the dims of a patch]."""
    x, outputs = conv.x, conv.y.shape[2:]
    shape = (x.shape[0], *outputs, *conv.weight.shape[1:])
    strides = (x.strides[0], *map(operator.mul, x.strides[2:], conv.stride), *x.strides[1:])
    return _in_order(x.as_strided(shape, strides), 1 + len(outputs), channels_last)


def _pointwise(conv: Convolution, patches: TensorSpec, weight: TensorSpec) -> Convolution:
    """Both are contiguous."""
    depth, ones = math.prod(weight.shape[1:]), (1,) * len(conv.stride)
    shape = (conv.y.shape[0], depth, *conv.y.shape[2:])
    x = patches.as_strided(shape, channels_last_strides(shape))
    filters = weight.as_strided((weight.shape[0], depth, *ones), (depth, 1, *ones))
    return Convolution(x, filters, conv.y, ones, conv.padding, ones, 1)


def forward(p: PlanBuilder, conv: Convolution, bias: TensorSpec | None, channels_last: bool, plan: PlanGemm) -> None:
    """Writes `y`."""
    patches = elementwise.contiguous(p, _windows(conv, channels_last))
    weight = elementwise.contiguous(p, _in_order(conv.weight, 1, channels_last))
    passes.forward(p, _pointwise(conv, patches, weight), bias, plan)


def backward_data(p: PlanBuilder, conv: Convolution, channels_last: bool, plan: PlanGemm) -> None:
    """Writes `x`."""
    windows, weight = _windows(conv, channels_last), elementwise.contiguous(p, _in_order(conv.weight, 1, channels_last))
    if windows.numel < conv.x.numel:
        elementwise.fill(p, conv.x, 0.0)
    patches = windows if windows.is_contiguous() else p.empty(windows.shape, windows.dtype)
    passes.backward_data(p, _pointwise(conv, patches, weight), None, plan)
    if patches is not windows:
        elementwise.copy(p, windows, patches)


def backward_weight(p: PlanBuilder, conv: Convolution, channels_last: bool, plan: PlanGemm) -> None:
    """Writes `weight`, which has the memory format that `channels_last` names."""
    patches = elementwise.contiguous(p, _windows(conv, channels_last))
    rank = len(conv.stride)
    rows = elementwise.contiguous(p, _in_order(conv.y, 1, True))  # so that one GEMM sums over all the images
    conv = conv._replace(y=rows.permute((0, rank + 1, *range(1, rank + 1))))
    passes.backward_weight(p, _pointwise(conv, patches, _in_order(conv.weight, 1, channels_last)), plan)
