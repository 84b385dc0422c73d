"""`grid_sample` and `pixel_shuffle`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind, kind_by_shapes
from flag_gems.harness.tensors import Tensors

Shape = tuple[int, ...]

# (the input's shape, the points of an image, mode, aligned corners)
SAMPLINGS = [
    ((8, 64, 128, 128), (128, 128), "bilinear", True),  # warping features by a flow
    ((16, 3, 512, 512), (512, 512), "bilinear", False),
    ((16, 32, 100, 152), (20000, 4), "bilinear", False),  # Deformable DETR's encoder
    ((16, 32, 40, 40), (300, 4), "bilinear", False),  # and a decoder
    ((11408, 1, 46, 62), (9, 9), "bilinear", True),  # RAFT's lookup
    ((16, 3, 400, 400), (224, 224), "bilinear", False),
    ((16, 3, 512, 512), (512, 512), "nearest", False),
    ((4, 16, 128, 128), (128, 128), "bicubic", False),
    ((2, 8, 96, 96, 96), (96, 96, 96), "bilinear", True),  # registration
]


def _inputs(t: Tensors, x: Shape, points: Shape) -> tuple[torch.Tensor, ...]:
    """A grid of the input's size is the identity, moved by about a pixel. Any other is random."""
    grid = t(x[0], *points, len(points))
    if points != x[2:]:
        return t(*x, grad=True), (grid / 2).requires_grad_(), t(*x[:2], *points)
    axes = torch.meshgrid(*[torch.linspace(-1, 1, each, device=t.device) for each in points], indexing="ij")
    grid = (torch.stack(axes[::-1], -1) + grid / points[0]).to(t.dtype)
    return t(*x, grad=True), grid.requires_grad_(), t(*x)


def _sample(backward: bool, mode: str, aligned: bool, x: torch.Tensor, grid: torch.Tensor, grad: torch.Tensor) -> Any:
    y = F.grid_sample(x, grid, mode, align_corners=aligned)
    return torch.autograd.grad(y, (x, grid), grad) if backward else y.detach()


def _samplings(backward: bool, t: Tensors) -> Iterator[Case]:
    """In float32, as under autocast."""
    for x, points, mode, aligned in SAMPLINGS:
        label = f"{' x '.join(map(str, x))} at {' x '.join(map(str, points))}, {mode}"
        yield Case(label, partial(_inputs, t.of(torch.float32), x, points), partial(_sample, backward, mode, aligned))


kind("grid_sample (fp32)", "model-ops")(partial(_samplings, False))
kind("grid_sample and backward (fp32)", "model-ops")(partial(_samplings, True))


def _channels_last(t: Tensors, batch: int, channels: int, *space: int) -> tuple[torch.Tensor]:
    return (t(batch, *space, channels).movedim(-1, 1),)


for _name, _factor, _shapes in (
    ("pixel_shuffle", 2, [(16, 256, 96, 96), (1, 256, 67, 45)]),
    ("pixel_shuffle", 3, [(4, 27, 360, 640)]),
    ("pixel_unshuffle", 2, [(16, 64, 192, 192)]),
    ("pixel_unshuffle", 8, [(16, 3, 1024, 1024)]),
):
    _run = partial(getattr(F, _name), **{"upscale_factor" if _name == "pixel_shuffle" else "downscale_factor": _factor})
    kind_by_shapes(f"{_name} by {_factor}", _run, **{"model-ops": _shapes})  # type: ignore[arg-type]
    kind_by_shapes(f"{_name} by {_factor}, channels last", _run, _channels_last, **{"model-ops": _shapes[:1]})  # type: ignore[arg-type]
