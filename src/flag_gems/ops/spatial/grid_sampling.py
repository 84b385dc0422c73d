"""`grid_sample` in two and three dims, and its backward."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, channels_last_strides, index_type
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial.grid_sampling_kernels import Grid, Images, gems_grid_sample, gems_grid_sample_backward
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec, contiguous_strides

_TAPS = (2, 1, 4)  # by `interpolation_mode`: linear, nearest, cubic
_MOST_SCRATCH = 2**24  # elements of a copy of some images, unless one image has more
_TRICUBIC = "cubic interpolation in three dims"
_FORWARD: dict[str, Any] = dict(
    name="grid_sample", dtypes=FLOATS, opinfos=["nn.functional.grid_sample", "grid_sampler_2d"], declines=_TRICUBIC
)
_BACKWARD: dict[str, Any] = {**_FORWARD, "name": "grid_sample_backward"}


def _check(x: TensorSpec, grid: TensorSpec, rank: int, mode: int, padding: int) -> None:
    valid(
        x.ndim == grid.ndim == rank + 2 and x.dtype is grid.dtype, "the input or the grid has the wrong rank or dtype"
    )
    valid(grid.shape[0] == x.shape[0] and grid.shape[-1] == rank, "the grid has the wrong shape")
    valid(min(x.shape[2:]) > 0, "the input has an empty spatial dim")
    valid(mode in (0, 1, 2) and padding in (0, 1, 2), "no such mode")
    supported(rank == 2 or mode != 2, _TRICUBIC)
    supported(max(x.shape[2:]) < 2**30, "a spatial dim of 2**30 or more")


def _images(x: TensorSpec, is_wide: bool) -> Images:
    """Only a wide tile's accesses depend on alignment."""
    images = Images(x, x.strides[0], x.strides[2:], x.strides[1])
    return images if is_wide else Images(*map(Opaque, images))


def _reshaped(p: PlanBuilder, x: TensorSpec, *shape: int) -> TensorSpec:
    return x.view(shape) or elementwise.contiguous(p, x).as_strided(shape, contiguous_strides(shape))


def _batches(x: TensorSpec, needs_scratch: bool) -> Iterator[tuple[int, int]]:
    """The first image and the number of images of each launch. The first launch has the most."""
    batch = x.shape[0]
    if not needs_scratch or x.numel <= _MOST_SCRATCH:
        yield 0, batch
        return
    each = cdiv(batch, min(cdiv(x.numel, _MOST_SCRATCH), batch))
    for part in range(cdiv(batch, each)):
        yield part * each, min(each, batch - part * each)


class _Sampling:
    """What the two passes share. It `is_wide` if the kernel gets channels-last images."""

    def __init__(self, p: PlanBuilder, x: TensorSpec, grid: TensorSpec, mode: int, padding: int, aligns: bool) -> None:
        self.p, self.x, self.taps, self.padding, self.aligns = p, x, _TAPS[mode], padding, aligns
        self.points, self.pixels = math.prod(grid.shape[1:-1]), math.prod(x.shape[2:])
        self.corners = self.taps ** (x.ndim - 2)
        self.grid = _reshaped(p, grid, x.shape[0], self.points, x.ndim - 2)
        self.may_be_wide = x.shape[1] >= 8 and self.points >= 32
        self._copy: TensorSpec | None = None

    def scratch(self, count: int, dtype: torch.dtype, is_wide: bool) -> TensorSpec:
        shape = (count, *self.x.shape[1:])
        return self.p.empty(shape, dtype, channels_last_strides(shape) if is_wide else None)

    def arguments(self, name: str, default: dict[str, Any], is_wide: bool, first: int, count: int) -> dict[str, Any]:
        """For `count` images, with the config called `name`."""
        x, grid, channels = self.x.narrow(0, first, count), self.grid.narrow(0, first, count), self.x.shape[1]
        if is_wide and x.strides[1] != 1:
            self._copy = self._copy or self.scratch(count, x.dtype, True)
            source, x = x, self._copy.narrow(0, 0, count)
            elementwise.copy(self.p, x, source)
        if is_wide:
            name, lanes = f"{name}_wide", 16 if channels <= 16 or self.corners > 4 else 32
            default = dict(default, BLOCK_P=32, LANES=lanes)
        features = dict(dtype=x.dtype, points=count * self.points, channels=channels, corners=self.corners)
        image_stride, point_stride, coordinate_stride = grid.strides
        strides = image_stride, point_stride, coordinate_stride
        return dict(
            self.p.config(name, default, points_per_pixel=self.points // self.pixels, **features),
            x=_images(x, is_wide),
            grid=Opaque(Grid(grid, *strides, count, self.points, x.shape[2:], int(self.aligns))),
            channels=channels if is_wide else Opaque(channels),
            TAPS=self.taps,
            PADDING=self.padding,
            COMPUTE=compute_type(x.dtype),
        )

    def programs(self, count: int, arguments: dict[str, Any]) -> int:
        block = arguments["BLOCK_P"]
        return cdiv(count * self.points, block) if arguments["LANES"] == 1 else count * cdiv(self.points, block)


def _forward(
    p: PlanBuilder, rank: int, x: TensorSpec, grid: TensorSpec, mode: int, padding: int, aligns: bool
) -> TensorSpec:
    _check(x, grid, rank, mode, padding)
    out, channels = p.output((*x.shape[:2], *grid.shape[1:-1]), x.dtype), x.shape[1]
    if not out.numel:
        return out
    work = _Sampling(p, x, grid, mode, padding, aligns)
    # A copy pays if the result is the larger. One that has the input's size is usually a smooth warp, which coalesces.
    is_wide = work.may_be_wide and (x.strides[1] == 1 or (work.points >= 2 * work.pixels and work.corners > 1))
    # Scattered points need the L1 cache for one channel at a time.
    is_scattered = work.points != work.pixels
    unroll = 1 if is_wide or is_scattered or channels < 3 or work.corners > 8 else 4 if work.corners <= 4 else 2
    spread = work.taps if is_scattered and not is_wide else 1
    default = dict(BLOCK_P=min(256 // spread, 128), LANES=1, SPREAD=spread, UNROLL=unroll, num_warps=4)
    for first, count in _batches(x, is_wide and x.strides[1] != 1):
        arguments = work.arguments("grid_sample_points", default, is_wide, first, count)
        programs, steps = work.programs(count, arguments), cdiv(channels, arguments["UNROLL"] * arguments["LANES"])
        chunk = cdiv(steps, cdiv(32 * p.hardware.sm_count, programs))
        p.launch(
            gems_grid_sample,
            (programs, cdiv(steps, chunk)),
            out=Opaque(out.narrow(0, first, count)),
            chunk=Opaque(chunk),
            INDEX=index_type(x, work.grid, out),
            **arguments,
        )
    return out


def _backward(
    p: PlanBuilder, rank: int, grad: TensorSpec, x: TensorSpec, grid: TensorSpec, mode: int, padding: int, aligns: bool,
    output_mask: Sequence[bool],
) -> tuple[TensorSpec | None, TensorSpec]:  # fmt: skip
    wants_x_grad = output_mask[0]
    _check(x, grid, rank, mode, padding)
    valid(grad.shape == (*x.shape[:2], *grid.shape[1:-1]), "the gradient has the wrong shape")
    valid(grad.dtype is x.dtype, "the gradient has the wrong dtype")
    decline_if_deterministic(p)
    x_grad, grid_grad = p.output(x.shape, x.dtype) if wants_x_grad else None, p.output(grid.shape, x.dtype)
    work, summed_as = _Sampling(p, x, grid, mode, padding, aligns), compute_type(x.dtype)
    grad = _reshaped(p, grad, *x.shape[:2], work.points)
    is_free = x.strides[1] == 1 and not x_grad  # of copies
    is_wide = work.may_be_wide and (is_free or (work.points * work.corners >= 2 * work.pixels and wants_x_grad))
    stages, scratch = bool(x_grad) and (is_wide or summed_as is not x.dtype), None
    # With many points to a pixel, spreading would put more atomics on one address into one instruction.
    spread = 1 if is_wide or work.points > 2 * work.pixels else work.taps
    default = dict(BLOCK_P=128 // spread, LANES=1, SPREAD=spread, num_warps=4)
    for first, count in _batches(x, stages):
        result = sums = x_grad and x_grad.narrow(0, first, count)
        if stages:
            scratch = scratch or work.scratch(count, summed_as, is_wide)
            sums = scratch.narrow(0, 0, count)
        if sums:
            elementwise.fill(p, sums, 0.0)
        arguments = work.arguments("grid_sample_scatter", default, is_wide, first, count)
        upstream = grad.narrow(0, first, count)
        p.launch(
            gems_grid_sample_backward,
            work.programs(count, arguments),
            x_grad=sums and _images(sums, is_wide),
            grid_grad=Opaque(grid_grad.narrow(0, first, count)),
            grad=_images(upstream, False),
            INDEX=index_type(x, work.grid, grid_grad, grad),
            **arguments,
        )
        if stages and result and sums:
            elementwise.copy(p, result, sums)
    return x_grad, grid_grad


@op("grid_sampler_2d", **_FORWARD)
def grid_sampler_2d(p: PlanBuilder, *arguments: Any) -> TensorSpec:
    return _forward(p, 2, *arguments)


@op("grid_sampler_3d", **_FORWARD)
def grid_sampler_3d(p: PlanBuilder, *arguments: Any) -> TensorSpec:
    return _forward(p, 3, *arguments)


@op("cudnn_grid_sampler", **_FORWARD)
def cudnn_grid_sampler(p: PlanBuilder, x: TensorSpec, grid: TensorSpec) -> TensorSpec:
    """What `grid_sample` calls where cuDNN is present, if it is bilinear with zeros and aligned corners."""
    return _forward(p, 2, x, grid, 0, 0, True)


@op("grid_sampler_2d_backward", **_BACKWARD)
def grid_sampler_2d_backward(p: PlanBuilder, *arguments: Any) -> tuple[TensorSpec | None, TensorSpec]:
    return _backward(p, 2, *arguments)


@op("grid_sampler_3d_backward", **_BACKWARD)
def grid_sampler_3d_backward(p: PlanBuilder, *arguments: Any) -> tuple[TensorSpec | None, TensorSpec]:
    return _backward(p, 3, *arguments)


@op("cudnn_grid_sampler_backward", **_BACKWARD)
def cudnn_grid_sampler_backward(
    p: PlanBuilder, x: TensorSpec, grid: TensorSpec, grad: TensorSpec
) -> tuple[TensorSpec | None, TensorSpec]:
    return _backward(p, 2, grad, x, grid, 0, 0, True, output_mask=(True, True))
