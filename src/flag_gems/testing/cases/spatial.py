"""Pooling, upsampling and padding. Each case runs forward and backward, and an op takes the calls that are its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.harness.calls import AtenCall, backward, call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.spatial.antialiasing import SIZES_KEPT
from flag_gems.ops.spatial.pooling import PADDED_CHANNELS_LAST
from flag_gems.ops.spatial.stencil import STRIDED_RESULT
from flag_gems.runtime.declare import overloads
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.testing.hooks import (
    EXPECTED_DECLINES,
    NONDETERMINISTIC,
    NOT_SCATTERED,
    Cases,
    cases,
    comparison,
    reference,
)

_ANTIALIASED = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "fractional_max_pool")
_RESIZINGS = ("upsample_nearest", "upsample_linear", "upsample_bicubic", "upsample_antialiased")

for _name in (*_POOLS, *_RESIZINGS, "reflection_pad", "replication_pad"):
    EXPECTED_DECLINES[_name] = EXPECTED_DECLINES[f"{_name}_backward"] = {STRIDED_RESULT}
EXPECTED_DECLINES["avg_pool_backward"] = {STRIDED_RESULT, PADDED_CHANNELS_LAST}
EXPECTED_DECLINES["upsample_antialiased_backward"] = {STRIDED_RESULT, SIZES_KEPT}
EXPECTED_DECLINES["max_unpool"] = {STRIDED_RESULT}
for _dims in (2, 3):
    NONDETERMINISTIC.update(overloads(f"fractional_max_pool{_dims}d_backward", f"max_unpool{_dims}d"))
    # Stock's CPU kernel ignores the indices' strides.
    NOT_SCATTERED.update(overloads(f"fractional_max_pool{_dims}d_backward"))


def _both_ways(function: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Callable[[], None]:
    def run() -> None:
        backward(function(x.detach().requires_grad_(x.is_floating_point()), *args, **kwargs))

    if x.is_cpu and x.dtype.itemsize == 2 and function is F.avg_pool3d:  # stock's CPU kernel lacks the half types
        return lambda: None
    return run


def _images(t: Tensors) -> Iterator[torch.Tensor]:
    yield t(2, 3, 7, 9)
    yield t(2, 7, 6, 5).permute(0, 3, 1, 2)
    if not t.on_cpu:
        yield t(3, 4, 7, 18)[:, 1:, :, ::2]
    # Large enough for the unrolled kernels. The interpreter is slow on these, so it takes one for each dtype.
    if not t.on_cpu or t.dtype.itemsize == 2:
        yield t(1, 11, 11, 72).permute(0, 3, 1, 2)
    if not t.on_cpu or t.dtype.itemsize != 2:
        yield t(1, 17, 22, 22) if t.on_cpu else t(7, 27, 111, 112)


def _volumes(t: Tensors) -> Iterator[torch.Tensor]:
    yield t(2, 2, 4, 5, 6)
    yield t(2, 4, 5, 6, 3).permute(0, 4, 1, 2, 3)


@cases("max_pool", "max_pool_backward")
def max_pools(t: Tensors) -> Cases:
    for x in _images(t):
        yield _both_ways(F.max_pool2d, x, 3, 2, 1)
    for x in _volumes(t):
        yield _both_ways(F.max_pool3d, x, (2, 3, 2), (1, 2, 3), (1, 0, 1), (2, 1, 1), True)
    yield _both_ways(F.max_pool2d, t(2, 9, 8).round(), (3, 2), 1, 1, 2, True)  # ties
    edges = t.special()[t.indices(27, 2, 3, 8, 8)]
    edges[0, 0] = -torch.inf
    yield _both_ways(F.max_pool2d, edges, 3, 2, 1)
    yield call("max_pool2d_with_indices", t(0, 2, 4, 4), [2])
    yield call("max_pool2d_with_indices", t(1, 2, 4, 4), [5])


@cases("avg_pool", "avg_pool_backward")
def average_pools(t: Tensors) -> Cases:
    for x in _images(t):
        yield _both_ways(F.avg_pool2d, x, 3, 2, 1, True, False)
    for x in _volumes(t):
        yield _both_ways(F.avg_pool3d, x, (2, 3, 2), (1, 2, 3), (1, 0, 1), True, True)
    yield _both_ways(F.avg_pool2d, t(2, 7, 6, 5).permute(0, 3, 1, 2), 3, 2)
    yield _both_ways(F.avg_pool2d, t(2, 9, 8), (4, 2), 3, 1, True, True, 5)


@cases("adaptive_avg_pool", "adaptive_avg_pool_backward", "adaptive_max_pool", "adaptive_max_pool_backward")
def adaptive_pools(t: Tensors) -> Cases:
    for x in _images(t):
        for function in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d):
            yield _both_ways(function, x, (x.shape[2] // 2 + 1, x.shape[3] * 2 // 3))
    for x in (t(2, 3, 31, 23), t(2, 31, 23, 8).permute(0, 3, 1, 2)):
        yield _both_ways(F.adaptive_avg_pool2d, x, (3, 2))
    for x in _volumes(t):
        yield _both_ways(F.adaptive_avg_pool3d, x, (7, 2, 3))
        yield _both_ways(F.adaptive_max_pool3d, x, (7, 2, 3))


def _resizings(t: Tensors, modes: tuple[str | None, str, str | None], **options: Any) -> Cases:
    line, image, volume = (partial(F.interpolate, mode=mode or "", **options) for mode in modes)
    yield _both_ways(image, t(1, 2, 1, 9), size=(3, 1))
    yield _both_ways(image, t(1, 2, 2, 4), size=(2, 9))
    if modes[0]:
        yield _both_ways(line, t(2, 3, 50), size=173)
    if t.on_cpu and (options.get("align_corners") or modes[1] == "nearest-exact"):
        return
    for x in _images(t):
        yield _both_ways(image, x, scale_factor=(1.23, 0.63))
    for x in _volumes(t) if modes[2] else ():
        yield _both_ways(volume, x, size=(5, 3, 7))


@cases("upsample_nearest", "upsample_nearest_backward")
def nearest(t: Tensors) -> Cases:
    for mode in ("nearest", "nearest-exact"):
        yield from _resizings(t, (mode, mode, mode))
    yield _both_ways(F.interpolate, t(3, 5, 19, 21), scale_factor=(2, 4))


@cases("upsample_linear", "upsample_linear_backward")
def linear(t: Tensors) -> Cases:
    for corners in (False, True):
        yield from _resizings(t, ("linear", "bilinear", "trilinear"), align_corners=corners)


@cases("upsample_bicubic", "upsample_bicubic_backward")
def cubic(t: Tensors) -> Cases:
    for corners in (False, True):
        yield from _resizings(t, (None, "bicubic", None), align_corners=corners)


@cases("upsample_antialiased", "upsample_antialiased_backward")
def antialiased(t: Tensors) -> Cases:
    images = [(t(2, 3, 7, 9), [9, 5]), (t(2, 7, 6, 5).permute(0, 3, 1, 2), [3, 2])]
    for x, lengths in images if t.on_cpu else [*images, (t(7, 27, 111, 112), [150, 70])]:
        for name, corners in zip(_ANTIALIASED, (True, False)):
            yield call(name, x, lengths, corners)
            dy = t(len(x), *lengths, x.shape[1]).permute(0, 3, 1, 2)
            yield call(f"{name}_backward", dy.contiguous() if x.is_contiguous() else dy, lengths, x.shape, corners)


def _in_float32(key: str, x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Stock's CPU kernels lack the half types."""
    return call(key, x.to(compute_type(x.dtype)), *arguments)().to(x.dtype)


for _key in (*_ANTIALIASED, *(f"{name}_backward" for name in _ANTIALIASED)):
    reference(_key)(partial(_in_float32, _key))


def _paddings(t: Tensors, mode: str) -> Cases:
    for x in _images(t):
        yield _both_ways(F.pad, x, (2, 4, 3, 1), mode)
    for x in _volumes(t):
        yield _both_ways(F.pad, x, (1, 2, 0, 3, 3, 3), mode)
    yield _both_ways(F.pad, t(3, 300), (7, 29), mode)
    yield _both_ways(F.pad, t(2, 7, 9), (-2, 3, 2, -1), mode)


@cases("reflection_pad", "reflection_pad_backward")
def reflections(t: Tensors) -> Cases:
    return _paddings(t, "reflect")


@cases("replication_pad", "replication_pad_backward")
def replications(t: Tensors) -> Cases:
    return _paddings(t, "replicate")


@cases("im2col", "col2im")
def patches(t: Tensors) -> Cases:
    for x, window in (
        (t(2, 3, 9, 11), ([3, 2], [2, 1], [2, 1], [1, 2])),
        (t(2, 8, 8, 5).permute(0, 3, 1, 2), ([4, 4], [1, 1], [0, 0], [4, 4])),
        (t(3, 9, 7), ([2, 3], [2, 3], [3, 0], [4, 6])),
        (t(0, 2, 4, 4), ([2, 2], [1, 1], [0, 0], [1, 1])),
    ):
        yield call("im2col", x, *window)
        yield call("col2im", t(*torch.ops.aten.im2col(x, *window).shape), x.shape[-2:], *window)
    yield call("im2col", t(1, 2, 4, 4), [5, 5], [1, 1], [0, 0], [1, 1])
    yield call("col2im", t(1, 8, 10), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1])


@cases("fractional_max_pool", "fractional_max_pool_backward")
def fractional_pools(t: Tensors) -> Cases:
    edges = t.special()[t.indices(27, 2, 3, 8, 8)]
    edges[0, 0] = -torch.inf
    small = [t(2, 3, 17, 19), t(2, 7, 6, 5).permute(0, 3, 1, 2), t(2, 9, 8).round(), edges]
    for dims, images in ((2, small), (3, _volumes(t))):
        function = F.fractional_max_pool2d if dims == 2 else F.fractional_max_pool3d
        for x in images:
            samples = (t.indices(16, 2, x.shape[-dims - 1], dims) / 16).to(t.dtype)
            yield _both_ways(function, x, (2, 2, 3)[-dims:], output_ratio=(0.6,) * dims, _random_samples=samples)


@cases("max_unpool")
def unpoolings(t: Tensors) -> Cases:
    for x in (t(2, 3, 9, 11), t(2, 7, 6, 5).permute(0, 3, 1, 2), t(3, 2, 2), *_volumes(t)):
        dims = max(x.ndim - 2, 2)
        pool = F.max_pool2d if dims == 2 else F.max_pool3d
        sizes = [2 * size + 1 for size in x.shape[-dims:]]
        indices = pool(t.of(torch.float32)(*x.shape[:-dims], *sizes), 2, return_indices=True)[1]
        yield call(f"max_unpool{dims}d", x, indices, sizes, *([[2] * 3, [0] * 3] if dims == 3 else []))
    for wrong in (-1, 4):
        yield call("max_unpool2d", t(2, 1, 1), t.indices(1, 2, 1, 1) + wrong, [2, 2]).but(faults=True)


@comparison(*overloads("max_unpool2d", "max_unpool3d"))
def _any_of_repeated(call: AtenCall, *results: list[torch.Tensor]) -> None:
    """Where indices repeat, any one of their values may land."""
    (x, indices, sizes), ours, stock = call.arguments[:3], results[0][0], results[1][0]
    x, indices, ours, stock = (each.flatten(-len(sizes)) for each in (x, indices, ours, stock))
    landed = torch.zeros_like(ours, dtype=torch.int64).scatter_add(-1, indices, (ours.gather(-1, indices) == x).long())
    assert ((ours == stock) | (landed > 0) | (ours.isnan() & stock.isnan())).all(), "the values differ"
