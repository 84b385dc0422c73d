"""`grid_sample` and `pixel_shuffle`."""

from __future__ import annotations

import math
from typing import Any

import torch

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import EXPECTED_DECLINES, NONDETERMINISTIC, Cases, cases, comparison, reference

aten = torch.ops.aten
_BACKWARDS = ("grid_sampler_2d_backward", "grid_sampler_3d_backward", "cudnn_grid_sampler_backward")
NONDETERMINISTIC.update(_BACKWARDS)
EXPECTED_DECLINES["grid_sample"] = EXPECTED_DECLINES["grid_sample_backward"] = {"cubic interpolation in three dims"}
EXPECTED_DECLINES["pixel_unshuffle"] = {"an empty tensor"}


def _both_ways(t: Tensors, x: torch.Tensor, grid: torch.Tensor, *modes: Any, wants_x_grad: bool = True) -> Cases:
    key = f"grid_sampler_{x.ndim - 2}d"
    yield call(key, x, grid, *modes)
    yield call(f"{key}_backward", t(*x.shape[:2], *grid.shape[1:-1]), x, grid, *modes, [wants_x_grad, True])


@cases("grid_sample", "grid_sample_backward")
def samples(t: Tensors) -> Cases:
    for mode, padding in ((0, 0), (1, 1), (2, 2)) if t.dtype is torch.float32 else ((0, 1),):
        yield from _both_ways(t, t(2, 5, 6, 9), t(2, 10, 9, 2), mode, padding, padding == 1)
    yield from _both_ways(t, t(2, 3, 4, 1, 5), t(2, 3, 5, 4, 3), 0, 2, True)
    images = t(3, 7, 6, 37).permute(0, 3, 1, 2)
    yield from _both_ways(t, images, t(2, 5, 7).permute(1, 2, 0).expand(3, 5, 7, 2), 0, 0, False, wants_x_grad=False)
    yield from _both_ways(t, t(2, 8, 3, 5), t(2, 10, 4, 2), 0, 0, False)  # many points, so by a channels-last copy
    for x, grid in ((t(0, 2, 3, 3), t(0, 2, 2, 2)), (t(1, 2, 3, 3), t(1, 0, 2, 2)), (t(1, 2, 3, 3), t(2, 2, 2, 2))):
        yield from _both_ways(t, x, grid, 0, 0, False)
    if t.dtype is not torch.bfloat16:
        x, grid = t(2, 5, 6, 9), t(2, 10, 9, 2)
        yield call("cudnn_grid_sampler", x, grid)
        yield call("cudnn_grid_sampler_backward", x, grid, t(2, 5, 10, 9))
    if not t.on_cpu:  # stock's CPU kernels have other rules for these
        edges = t(1).new_tensor([math.nan, math.inf, -math.inf, 1e4, -1.0, 1.0, 0.25])
        for padding in range(3):
            yield from _both_ways(t, t(1, 5, 6, 9), torch.cartesian_prod(edges, edges)[None, None], 0, padding, True)


@reference("cudnn_grid_sampler")
def _bilinear(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    return aten.grid_sampler_2d(x.double(), grid.double(), 0, 0, True).to(x.dtype)


@reference("cudnn_grid_sampler_backward")
def _bilinear_backward(x: torch.Tensor, grid: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
    results = aten.grid_sampler_2d_backward(grad.double(), x.double(), grid.double(), 0, 0, True, [True, True])
    return tuple(each.to(x.dtype) for each in results)


@comparison("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler", *_BACKWARDS)
def _close_for_a_rounded_position(case: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """A position is rounded in pixels, and a weight is its fraction, so results are off by a share of the largest."""
    for a, b, c in zip(ours, stock, exact):
        largest = c.nan_to_num(0, 0, 0).abs().max().item() if c.numel() else 0
        compare.assert_accurate(a, b, c, floor=largest * (2**-47 if a.dtype is torch.float64 else 2**-18))


@cases("pixel_shuffle", "pixel_unshuffle")
def shuffles(t: Tensors) -> Cases:
    for r, coarse in ((2, t(2, 12, 9, 16)), (3, t(18, 5, 8)[..., 1:]), (2, t(2, 5, 6, 8).permute(0, 3, 1, 2))):
        yield call("pixel_shuffle", coarse, r)
        yield call("pixel_unshuffle", aten.pixel_shuffle(coarse, r), r)
    yield call("pixel_unshuffle", t(2, 6, 16, 3).permute(0, 3, 1, 2), 2)
    yield call("pixel_unshuffle", t(6, 16, 3).permute(2, 0, 1), 2)
    yield call("pixel_shuffle", t(9, 10, 20).permute(2, 0, 1), 2)
    for key in ("pixel_shuffle", "pixel_unshuffle"):
        yield call(key, t(2, 4, 4, 7)[..., :6], 2)
        yield call(key, t(0, 4, 2, 2), 2)
        yield call(key, t(3, 2, 2), 1)
        yield call(key, t(3, 3, 3), 2)
