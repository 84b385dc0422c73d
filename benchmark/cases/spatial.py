"""Pooling, upsampling and padding. The larger operand has about 100 MB in the `memory` suite, and 1 to 10 in `mid`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

aten = torch.ops.aten
Shape = tuple[int, ...]


def _image(t: Tensors, shape: Shape, channels_last: bool) -> torch.Tensor:
    return t(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else t(*shape)


def _case(t: Tensors, shape: Shape, channels_last: bool, make: Callable[..., Any], run: Callable[..., Any]) -> Case:
    label = " x ".join(map(str, shape)) + ", channels last" * channels_last
    return Case(label, lambda: make(_image(t, shape, channels_last)), run)


def _forward(name: str, suite: str, run: Callable[..., Any], planar: Sequence[Shape], last: Sequence[Shape]) -> None:
    @kind(name, suite)
    def cases(t: Tensors) -> Iterator[Case]:
        for channels_last, shapes in enumerate((planar, last)):
            yield from (_case(t, shape, bool(channels_last), lambda x: (x,), run) for shape in shapes)


def _backward(
    name: str, forward: Callable[..., Any], run: Callable[..., Any], planar: Sequence[Shape], last: Sequence[Shape]
) -> None:
    """`run` takes the gradient, the input and the forward's other results. Only the input's shape is read."""

    def make(x: torch.Tensor) -> tuple[Any, ...]:
        results = forward(x)
        y, *others = results if isinstance(results, tuple) else (results,)
        return torch.randn_like(y), _Unread(x), *others

    @kind(f"{name} backward", "other")
    def cases(t: Tensors) -> Iterator[Case]:
        for channels_last, shapes in enumerate((planar, last)):
            for shape in shapes:
                yield _case(t, shape, bool(channels_last), make, lambda dy, x, *others: run(dy, x.tensor, *others))


class _Unread:
    """Keeps a tensor out of the count of bytes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _pair(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], planar: Sequence[Shape], last: Sequence[Shape]
) -> None:
    _forward(name, "other", forward, planar, last)
    _backward(name, forward, backward, planar, last)


STEM = [(64, 64, 112, 112)]
MAPS = [(16, 256, 56, 56)]
VIDEO = [(4, 64, 16, 56, 56)]
_STEM_WINDOW = ([3, 3], [2, 2], [1, 1], [1, 1], False)
_CUBE_WINDOW = ([2] * 3, [2] * 3, [0] * 3, [1] * 3, False)


def _max_pool(x: torch.Tensor) -> Any:
    """`F.max_pool2d` computes the indices too, and drops them."""
    return aten.max_pool2d_with_indices(x, *_STEM_WINDOW)


_forward("max_pool2d", "memory", _max_pool, [*STEM, (35, 64, 147, 147)], STEM)
_forward("max_pool2d", "mid", _max_pool, [(4, 64, 112, 112)], [(1, 64, 147, 147)])
_backward(
    "max_pool2d",
    _max_pool,
    lambda dy, x, at: aten.max_pool2d_with_indices_backward(dy, x, *_STEM_WINDOW, at),
    STEM,
    STEM,
)
_pair(
    "max_pool3d",
    lambda x: aten.max_pool3d_with_indices(x, *_CUBE_WINDOW),
    lambda dy, x, at: aten.max_pool3d_with_indices_backward(dy, x, *_CUBE_WINDOW, at),
    VIDEO,
    [],
)
for _size, _shapes in ((2, MAPS), (7, [(64, 2048, 7, 7)])):
    _pair(
        f"avg_pool2d, {_size} x {_size}",
        partial(F.avg_pool2d, kernel_size=_size),
        lambda dy, x, k=_size: aten.avg_pool2d_backward(dy, x, [k], [k], [0], False, True, None),
        _shapes,
        [],
    )
_pair("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, 6), aten._adaptive_avg_pool2d_backward, MAPS, [])
_pair(
    "adaptive_max_pool2d", lambda x: aten.adaptive_max_pool2d(x, [24, 24]), aten.adaptive_max_pool2d_backward, MAPS, []
)

_doubled = partial(F.interpolate, scale_factor=2)
_forward("upsample_nearest2d", "memory", _doubled, [(12, 256, 64, 64), (27, 128, 61, 59)], [(12, 256, 64, 64)])
_forward("upsample_nearest2d", "mid", _doubled, [(2, 640, 32, 32)], [(1, 256, 45, 45)])
_forward("upsample_nearest2d, by 1.5", "other", partial(F.interpolate, scale_factor=1.5), MAPS, [])


def _resizing_backward(backward: Callable[..., Any], *options: Any) -> Callable[..., Any]:
    return lambda dy, x: backward(dy, dy.shape[2:], x.shape, *options)


_backward("upsample_nearest2d", _doubled, _resizing_backward(aten.upsample_nearest2d_backward), MAPS, [])
for _name, _mode, _factor, _planar, _last in (
    ("upsample_bilinear2d", "bilinear", 2, MAPS, []),
    ("upsample_bicubic2d", "bicubic", 2, [(4, 64, 56, 56)], []),
    ("upsample_trilinear3d", "trilinear", 2, [(2, 32, 32, 32, 32)], []),
):
    _enlarged = partial(F.interpolate, scale_factor=_factor, mode=_mode)
    _reverse = _resizing_backward(getattr(aten, f"{_name}_backward"), False)
    _pair(f"{_name}, by {_factor}", _enlarged, _reverse, _planar, _last)

_shrunk = partial(F.interpolate, size=224, mode="bicubic", antialias=True)
_forward("upsample_bicubic2d, antialiased", "other", _shrunk, [(16, 3, 720, 1280)], [])

for _name, _mode in (("reflection_pad2d", "reflect"), ("replication_pad2d", "replicate")):
    _reverse = partial(getattr(aten, f"{_name}_backward"), padding=[1] * 4)
    _pair(_name, partial(F.pad, pad=[1] * 4, mode=_mode), _reverse, MAPS, [])


def _patches(name: str, shape: Shape, *window: list[int]) -> None:
    def fold(columns: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return aten.col2im(columns, x.shape[-2:], *window)

    _pair(f"im2col, {name}", lambda x: aten.im2col(x, *window), fold, [shape], [])


_patches("3 x 3", (8, 128, 56, 56), [3, 3], [1, 1], [1, 1], [1, 1])
_patches("16 x 16 patches", (64, 3, 224, 224), [16, 16], [1, 1], [0, 0], [16, 16])


def _fractional_pool(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return aten.fractional_max_pool2d(x, [2, 2], [40, 40], x.new_full((*x.shape[:2], 2), 0.375))


_pair(
    "fractional_max_pool2d",
    _fractional_pool,
    lambda dy, x, indices: aten.fractional_max_pool2d_backward(dy, x, [2, 2], [40, 40], indices),
    MAPS,
    [],
)


@kind("max_unpool2d", "other")
def unpoolings(t: Tensors) -> Iterator[Case]:
    pool = partial(F.max_pool2d, kernel_size=2, return_indices=True)
    yield _case(t, MAPS[0], False, pool, lambda y, indices: F.max_unpool2d(y, indices, [2, 2]))
