"""Plans the forward, dgrad and wgrad passes of a convolution from `x` to `y`. A transposed one swaps the roles."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, channels_last_strides, index_type
from flag_gems.ops.conv.kernels import Axis, ConvDims, FilterGradDims, gems_conv, gems_conv_filter_grad
from flag_gems.ops.matmul.epilogue import epilogue_of
from flag_gems.ops.matmul.gemm import IN_ORDER, Gemm, PlanGemm, as_batch, strides_of
from flag_gems.ops.matmul.split_k import even_split, split_k
from flag_gems.ops.matmul.tiled import precision_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec, contiguous_strides
from flag_gems.runtime.planning.variants import constant

# Up to this many multiply-adds the launch is all the cost, so all layouts share one variant.
_TINY = 2**19
_TINY_TILE = dict(BLOCK_M=32, BLOCK_N=16, BLOCK_K=32, num_warps=4, num_stages=1)


class Convolution(NamedTuple):
    """`weight` is [channels of y, channels of x / groups, *taps]. A pass writes one of the three tensors."""

    x: TensorSpec
    weight: TensorSpec
    y: TensorSpec
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    @property
    def is_tiny(self) -> bool:
        return self.y.numel * self.weight.numel // self.weight.shape[0] <= _TINY

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain matmul. In float32 it is not: convolution has a TF32 setting of its own."""
        is_plain = max(*self.weight.shape[2:], *self.stride, self.groups) == 1 and not any(self.padding)
        return is_plain and self.x.dtype is not torch.float32

    @property
    def matrix(self) -> TensorSpec:
        """The weight's first tap."""
        return self.weight.as_strided(self.weight.shape[:2], self.weight.strides[:2])

    def axes(self) -> tuple[Axis, ...]:
        origins = [-each for each in self.padding]
        columns = self.y.shape[2:], self.weight.shape[2:], origins, self.stride, self.dilation, self.x.shape[2:]
        return tuple(Axis(*each) for each in zip(*columns))

    def filters(self) -> TensorSpec:
        (outputs, *shape), strides = self.weight.shape, self.weight.strides
        each = outputs // self.groups
        return self.weight.as_strided((self.groups, each, *shape), (each * strides[0], *strides))


def channels_last(p: PlanBuilder, conv: Convolution, x: TensorSpec) -> TensorSpec:
    """Vector loads need contiguous channels. cuDNN makes the same copies, in its workspace."""
    if conv.is_tiny or x.strides[1] == 1 or x.shape[1] % 8 or conv.weight.shape[1] % 8:
        return x
    copy = p.empty(x.shape, x.dtype, channels_last_strides(x.shape))
    elementwise.copy(p, copy, x)
    return copy


def _as_matrices(*images: TensorSpec) -> list[Any] | None:
    """Each as [1, pixels, channels], or else each as [batch, pixels of an image, channels], if views can do that."""
    order = (0, *range(2, images[0].ndim), 1)
    for batch in (1, images[0].shape[0]):
        views = [x.permute(order).view((batch, x.numel // x.shape[1] // batch, x.shape[1])) for x in images]
        if None not in views:
            return views
    return None


def _try_as_matmul(
    p: PlanBuilder,
    out: TensorSpec,
    source: TensorSpec,
    matrix: TensorSpec,
    bias: TensorSpec | None,
    plan_gemm: PlanGemm,
) -> bool:
    matrices = _as_matrices(out, source)
    if matrices is None:
        return False
    out, source = matrices
    gemm = Gemm(out, source, matrix.expand((out.shape[0], *matrix.shape)), bias and bias.expand(out.shape))
    plan_gemm(p, gemm if out.strides[2] == 1 else gemm.transposed())
    return True


def _options(p: PlanBuilder, conv: Convolution, name: str, m: int, n: int, k: int) -> dict[str, Any]:
    dtype = conv.x.dtype
    setting = "conv_tf32" if p.setting("cudnn") else "matmul_tf32"  # without cuDNN, stock's convolution is a matmul
    precision = "ieee" if conv.is_tiny and dtype is torch.float32 else precision_of(p, dtype, setting)
    config = _TINY_TILE
    if not conv.is_tiny:
        most = 128 if precision != "ieee" else 64
        height, width = (16 if size <= 16 else 64 if size <= 64 else most for size in (m, n))
        default = dict(
            BLOCK_M=height,
            BLOCK_N=width,
            BLOCK_K=16 if precision == "ieee" else 128 // dtype.itemsize,
            num_warps=8 if height * width > 8192 else 4,
            num_stages=3,
        )
        if conv.weight.shape[1] % 8:  # each element is loaded by itself, and its address takes registers
            default.update(
                BLOCK_M=min(height, 64), BLOCK_N=min(width, 64), BLOCK_K=min(default["BLOCK_K"], 32), num_warps=4
            )
        config = p.config(name, default, dtype=dtype, m=m, n=n, k=k)
    return dict(
        config, ACCUMULATOR=compute_type(dtype), PRECISION=precision, INDEX=index_type(conv.x, conv.weight, conv.y)
    )


def _argument(conv: Convolution, value: Any) -> Any:
    return Opaque(value) if conv.is_tiny else value


def _launch_implicit_gemm(
    p: PlanBuilder, conv: Convolution, out: TensorSpec, source: TensorSpec, filters: TensorSpec,
    bias: TensorSpec | None, axes: tuple[Axis, ...],
) -> None:  # fmt: skip
    groups, outputs, channels = filters.shape[:3]
    plane, depth = math.prod(out.shape[2:]), math.prod(filters.shape[2:])
    pixels = out.shape[0] * plane
    options = _options(p, conv, "conv", pixels, outputs, depth)
    is_planar = not conv.is_tiny and out.strides[2:] == contiguous_strides(out.shape[2:])
    addend = bias and bias.as_strided((groups, pixels, outputs), (outputs * bias.strides[0], 0, bias.strides[0]))
    dims = ConvDims(
        pixels=pixels if is_planar else Opaque(pixels),
        plane=plane if is_planar else 0,
        groups=Opaque(groups),
        outputs=outputs,
        channels=channels,
        depth=depth,
        planar=constant(is_planar),
    )
    p.launch(
        gems_conv,
        groups * cdiv(pixels, options["BLOCK_M"]) * cdiv(outputs, options["BLOCK_N"]),
        out=_argument(conv, out),
        source=_argument(conv, source),
        filters=_argument(conv, filters),
        out_strides=_argument(conv, strides_of(out)),
        source_strides=_argument(conv, strides_of(source)),
        filter_strides=_argument(conv, strides_of(filters)),
        epilogue=epilogue_of(Gemm(out, source, filters, addend), general=conv.is_tiny),
        axes=Opaque([axis._replace(taps=max(axis.taps, 1)) for axis in axes]),
        dims=_argument(conv, dims),
        **options,
    )


def forward(p: PlanBuilder, conv: Convolution, bias: TensorSpec | None, plan_gemm: PlanGemm) -> None:
    """Writes `y`."""
    if not (conv.is_pointwise and _try_as_matmul(p, conv.y, conv.x, conv.matrix.transpose(0, 1), bias, plan_gemm)):
        filters = conv._replace(weight=channels_last(p, conv, conv.weight)).filters()
        _launch_implicit_gemm(p, conv, conv.y, channels_last(p, conv, conv.x), filters, bias, conv.axes())


def _phases(axis: Axis) -> Iterator[tuple[int, int, int, Axis]]:
    """Positions of `x` that are equal modulo the stride are reached by the same taps: evenly spaced ones, or none.

    For each such phase: its first position, its first tap, the taps' spacing, and how it reads `y`.
    """
    spacing = axis.stride // math.gcd(axis.stride, axis.dilation)
    for position in range(min(axis.stride, axis.size)):
        shift = position - axis.origin
        taps = [tap for tap in range(axis.taps) if (shift - tap * axis.dilation) % axis.stride == 0]
        first = taps[0] if taps else 0
        origin, dilation = (shift - first * axis.dilation) // axis.stride, -spacing * axis.dilation // axis.stride
        yield (
            position,
            first,
            spacing,
            Axis(cdiv(axis.size - position, axis.stride), len(taps), origin, 1, dilation, axis.outputs),
        )


def _every(x: TensorSpec, starts: Shape, steps: Shape, counts: list[int]) -> TensorSpec:
    """A slice of the last dims."""
    kept = x.ndim - len(starts)
    strides = x.strides[kept:]
    return x.as_strided(
        (*x.shape[:kept], *counts),
        (*x.strides[:kept], *map(operator.mul, strides, steps)),
        sum(map(operator.mul, strides, starts)),
    )


def backward_data(p: PlanBuilder, conv: Convolution, bias: TensorSpec | None, plan_gemm: PlanGemm) -> None:
    """Writes `x`, by a launch for each phase of the stride."""
    x = conv.x
    if conv.is_pointwise and _try_as_matmul(p, x, conv.y, conv.matrix, bias, plan_gemm):
        return
    source = channels_last(p, conv, conv.y)
    filters = conv._replace(weight=channels_last(p, conv, conv.weight)).filters().transpose(1, 2)
    for phase in itertools.product(*map(_phases, conv.axes())):
        positions, first_taps, spacings, axes = zip(*phase)
        out = _every(x, positions, conv.stride, [axis.outputs for axis in axes])
        taps = _every(filters, first_taps, spacings, [axis.taps for axis in axes])
        _launch_implicit_gemm(p, conv, out, source, taps, bias, axes)


def backward_weight(p: PlanBuilder, conv: Convolution, plan_gemm: PlanGemm) -> None:
    """Writes `weight`."""
    weight = conv.weight
    x, y = channels_last(p, conv, conv.x), channels_last(p, conv, conv.y)
    matrices = _as_matrices(y, x) if conv.is_pointwise else None
    if matrices and matrices[0].shape[0] == 1:
        return plan_gemm(p, Gemm(as_batch(conv.matrix), matrices[0].transpose(1, 2), matrices[1]))
    packed = channels_last_strides(weight.shape)
    target = weight if weight.has_strides(packed) else p.empty(weight.shape, weight.dtype, packed)
    groups, outputs, channels = conv.filters().shape[:3]
    pixels, depth = y.numel // y.shape[1], packed[0]
    options = _options(p, conv, "conv_filter_grad", outputs, depth, pixels)
    tiles = groups * cdiv(outputs, options["BLOCK_M"]) * cdiv(depth, options["BLOCK_N"])
    steps = cdiv(pixels, options["BLOCK_K"])
    splits, steps = even_split(steps, 1 if conv.is_tiny else min(2 * p.hardware.sm_count // tiles, steps // 4))
    out = target.as_strided((groups, outputs, depth), (outputs * depth, depth, 1))
    with split_k(p, Gemm(out, y, x), splits, IN_ORDER) as part:
        dims = FilterGradDims(
            pixels=Opaque(pixels),
            outputs=outputs,
            channels=channels,
            depth=depth,
            splits=Opaque(splits),
            steps=Opaque(steps),
        )
        p.launch(
            gems_conv_filter_grad,
            tiles * splits,
            out=_argument(conv, part.out),
            grad=_argument(conv, y),
            source=_argument(conv, x),
            out_strides=_argument(conv, strides_of(part.out)),
            grad_strides=_argument(conv, strides_of(y)),
            source_strides=_argument(conv, strides_of(x)),
            axes=Opaque(conv.axes()),
            dims=_argument(conv, dims),
            **options,
        )
    if target is not weight:
        elementwise.copy(p, weight, target)
