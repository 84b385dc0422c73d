"""Chooses the tiling for a kernel of `stencil_kernels`, and launches it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.spatial.stencil_kernels import Axis, Planes, copy_tap
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Int64, Multiple, Opaque, Shape, TensorSpec
from flag_gems.runtime.planning.variants import constant

STRIDED_RESULT = "an `out=` or indices with other strides than the result"

_SMALL = 8192  # elements. Up to here a launch takes as long whatever the kernel, so all calls share a variant.
_MOST_UNROLLED = 36  # taps


class Taps(NamedTuple):
    """What an op says of one axis: the most taps that a pixel has along it, and its rule's own arguments."""

    most: int
    arguments: tuple[Any, ...] = ()


def output(p: PlanBuilder, shape: Shape, dtype: torch.dtype, strides: Shape) -> TensorSpec:
    """Some of stock's kernels give a strided `out=` new strides, and others ignore its own."""
    given = p.destination()
    supported(given is None or given.shape != shape or given.has_strides(strides), STRIDED_RESULT)
    return p.output(shape, dtype, strides)


def _as_planes(tensor: TensorSpec, dims: int, channels_last: bool) -> TensorSpec | None:
    """[planes, *pixels, lanes], or None if that takes a copy."""
    if channels_last:
        batched = tensor if tensor.ndim == dims + 2 else tensor.unsqueeze(0)
        return batched.permute((0, *range(2, dims + 2), 1))
    return tensor.view((math.prod(tensor.shape[:-dims]), *tensor.shape[-dims:], 1))


def launch(
    p: PlanBuilder,
    label: str,
    kernel: Any,
    rule: Any,
    taps: Sequence[Taps],
    out: TensorSpec,
    source: TensorSpec,
    *,
    indices: TensorSpec | None = None,
    **arguments: Any,
) -> None:
    """Fill `out`, which is contiguous or channels-last, from `source`. Their last `len(taps)` dims are the pixels."""
    if not out.numel:
        return
    dims, real = len(taps), compute_type(out.dtype) if kernel is not copy_tap else torch.float32
    channels_last = not out.is_contiguous()
    if _as_planes(source, dims, channels_last) is None:
        source = elementwise.contiguous(p, source)
    if kernel is copy_tap:
        out, source = elementwise.as_bits(out), elementwise.as_bits(source)
    view = _as_planes(source, dims, channels_last)
    assert view is not None
    count, *sizes, lanes = view.shape
    pixels, total_taps = math.prod(out.shape[-dims:]), math.prod(each.most for each in taps)
    is_small = max(out.numel, source.numel) <= _SMALL
    may_unroll = not is_small and "NEEDED" not in arguments

    if is_small:
        config = p.config("stencil_small", {"per_thread": 1, "REPEAT": 1, "num_warps": 4})
    else:
        # Neighbouring threads should read neighbouring pixels, so only an enlarging op gives a thread several.
        default = {"per_thread": 2 if not channels_last and out.shape[-1] >= sizes[-1] else 1, "num_warps": 4}
        if channels_last:
            most = 4 if total_taps == 1 else 2 if total_taps <= 4 else 1
        else:
            most = 8 if total_taps == 1 else 4
        default["REPEAT"] = most if count >= most and out.numel >= 2**19 else 1
        features = {"op": label, "dims": dims, "taps": total_taps, "numel": out.numel, "dtype": out.dtype}
        config = p.config("stencil_channels_last" if channels_last else "stencil", default, **features)
    block = 1 if not channels_last else 4 if lanes <= 4 else 16 if lanes <= 48 or is_small else 64
    vector = min(block, 16 // out.itemsize) if lanes % 8 == 0 or is_small else min(block, 4)
    tile = config["num_warps"] * p.hardware.warp_size * config["per_thread"] * vector // block
    groups = cdiv(count, config["REPEAT"])

    # A repeat may reach past the end by almost its own length.
    index = torch.int64 if out.numel >= 2**30 else index_type(out, source)

    def stride(value: int) -> Any:
        return value if not is_small and (channels_last or value == 1) else Opaque(value)

    def pixel_count(value: int) -> Any:
        each = config["per_thread"]
        return Multiple(value, each) if each > 1 and pixels % each == 0 else Opaque(value)

    loops: list[tuple[Any, Any]] = [(Opaque(each.most), constant(1)) for each in taps]  # trips, and unrolling
    if may_unroll and total_taps <= _MOST_UNROLLED:
        loops = [(constant(each.most), constant(each.most)) for each in taps]
    elif may_unroll and config["REPEAT"] == 1 and taps[-1].most >= 8:  # or each load would wait for the one before
        loops[-1] = (Opaque(taps[-1].most), constant(8))
    axes = tuple(
        Axis(Opaque(size), stride(step), Opaque(length), *loop, Opaque(each.arguments))
        for size, step, length, loop, each in zip(sizes, view.strides[1:], out.shape[-dims:], loops, taps)
    )
    across: tuple[Any, Any] = (stride(lanes), stride(view.strides[-1])) if channels_last else (1, 1)
    counts: tuple[Any, Any, Any] = (Opaque(groups), pixel_count(groups * pixels), pixel_count(count * pixels))
    if index is torch.int64:
        counts = (Int64(groups), Int64(groups * pixels), Int64(count * pixels))
    planes = Planes(Opaque(count), stride(view.strides[0] * (count > 1)), *across, *counts)
    tensors = {"out": out, "source": source} | ({} if indices is None else {"indices": indices})
    arguments |= {name: Opaque(each) if is_small else each for name, each in tensors.items()}
    p.launch(
        kernel,
        cdiv(groups * pixels, tile) * cdiv(lanes, block),
        planes=planes,
        axes=axes,
        RULE=rule,
        REAL=real,
        PIXELS=tile,
        LANES=block,
        REPEAT=config["REPEAT"],
        INDEX=index,
        num_warps=config["num_warps"],
        label=label,
        **arguments,
    )
