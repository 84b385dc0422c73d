"""Kernels in which each pixel of the result combines a few pixels, its taps, of the same plane of a source.

An op gives a rule that works on one axis at a time: `rule(axis, coordinate, k, REAL)` returns the source coordinate of
tap k, its weight, and whether it exists. A backward is the transposed rule, so it gathers too and needs no atomics.

Finding the taps costs more than reading them, so a thread applies them to several planes: to neighbouring channels
where those come last in memory, and to REPEAT planes or images that lie far apart.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, indexing, maths
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declines import supported
from flag_gems.runtime.dtypes import compute_type
from flag_gems.runtime.operands import Int64, Multiple, Opaque, Shape, TensorSpec
from flag_gems.runtime.variants import constant

STRIDED_RESULT = "an `out=` or indices with other strides than the result"

_SMALL = 8192  # elements. Up to here a launch takes as long whatever the kernel, so all calls share a variant.
_MOST_UNROLLED = 36  # taps


class Taps(NamedTuple):
    """What an op says of one axis: the most taps that a pixel has along it, and its rule's own arguments."""

    most: int
    arguments: tuple[Any, ...] = ()


class Axis(NamedTuple):
    """One axis in a kernel. `size` and `stride` are the source's, and `length` is the result's size."""

    size: Any
    stride: Any
    length: Any
    taps: Any
    unroll: Any
    arguments: Any


class Planes(NamedTuple):
    """The source is [count, *pixels, lanes]. The result is too, and dense: `step` pixels a repeat, `total` in all."""

    count: Any
    stride: Any
    lanes: Any
    lane_stride: Any
    groups: Any
    step: Any
    total: Any


@triton.jit
def _locate(planes, axes, PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr):
    """The pixels' coordinates; for each repeat, the source's offset and the result's offset and mask; the lane mask."""
    if LANES == 1:
        flat = tl.program_id(0).to(INDEX) * PIXELS + tl.arange(0, PIXELS)
        lane = tl.zeros_like(flat)
        has_lane = lane == 0
    else:
        blocks = tl.cdiv(planes.lanes, LANES)
        flat = (tl.program_id(0) // blocks).to(INDEX) * PIXELS + tl.arange(0, PIXELS)[:, None]
        lane = (tl.program_id(0) % blocks).to(INDEX) * LANES + tl.arange(0, LANES)[None, :]
        has_lane = lane < planes.lanes
    shape = (planes.groups,)
    for dim in tl.static_range(len(axes)):
        shape += (axes[dim].length,)
    coordinates = indexing.unravel(flat, shape)
    sources, targets, masks = (), (), ()
    for r in tl.static_range(REPEAT):
        plane = tl.minimum(coordinates[0] + r * planes.groups, planes.count - 1)
        sources += (plane * planes.stride + lane * planes.lane_stride,)
        targets += ((flat + r * planes.step) * planes.lanes + lane,)
        masks += ((flat < planes.step) & (flat + r * planes.step < planes.total) & has_lane,)
    return coordinates[1:], sources, targets, masks, has_lane


@triton.jit
def _tap(RULE: tl.constexpr, axes, at, DIM: tl.constexpr, k, outer, REAL: tl.constexpr):
    """Extends `outer` by tap k of axis DIM, counted from the last. A tap is (offset, pixel, weight, exists)."""
    if DIM < len(axes):
        axis = axes[len(axes) - 1 - DIM]
        index, weight, exists = RULE(axis, at[len(axes) - 1 - DIM], k, REAL)
        return outer[0] + index * axis.stride, outer[1] * axis.size + index, outer[2] * weight, outer[3] & exists
    else:
        return outer


@triton.jit
def _trips(axes, at, DIM: tl.constexpr, NEEDED: tl.constexpr):
    if DIM >= len(axes):
        return 1
    elif NEEDED is None:
        return axes[len(axes) - 1 - DIM].taps
    else:
        return tl.max(NEEDED(axes[len(axes) - 1 - DIM], at[len(axes) - 1 - DIM])).to(tl.int32)


@triton.jit
def fold_taps(
    STEP: tl.constexpr, state, operands,
    RULE: tl.constexpr, NEEDED: tl.constexpr, axes, at, has_lane, REAL: tl.constexpr,
):  # fmt: skip
    """`state = STEP(state, operands, tap)` for every tap, in row-major order."""
    origin = tl.zeros_like(at[0]), tl.zeros_like(at[0]), tl.full(at[0].shape, 1, REAL), has_lane
    depth, height, width = _trips(axes, at, 2, NEEDED), _trips(axes, at, 1, NEEDED), _trips(axes, at, 0, NEEDED)
    for i in tl.range(depth, loop_unroll_factor=axes[0].unroll if len(axes) == 3 else 1):
        slab = _tap(RULE, axes, at, 2, i, origin, REAL)
        for j in tl.range(height, loop_unroll_factor=axes[len(axes) - 2].unroll if len(axes) > 1 else 1):
            row = _tap(RULE, axes, at, 1, j, slab, REAL)
            for k in tl.range(width, loop_unroll_factor=axes[len(axes) - 1].unroll):
                state = STEP(state, operands, _tap(RULE, axes, at, 0, k, row, REAL))
    return state


@triton.jit
def _first_tap(RULE: tl.constexpr, axes, at, has_lane, REAL: tl.constexpr):
    tap = tl.zeros_like(at[0]), tl.zeros_like(at[0]), tl.full(at[0].shape, 1, REAL), has_lane
    for dim in tl.static_range(len(axes) - 1, -1, -1):
        tap = _tap(RULE, axes, at, dim, 0, tap, REAL)
    return tap


@triton.jit
def _filled(like, value, dtype: tl.constexpr):
    tiles = ()
    for r in tl.static_range(len(like)):
        tiles += (tl.full(like[r].shape, value, dtype),)
    return tiles


@triton.jit
def _moved(pointer, offsets):
    pointers = ()
    for r in tl.static_range(len(offsets)):
        pointers += (pointer + offsets[r],)
    return pointers


@triton.jit
def pick(
    out, source, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copies the one tap."""
    at, sources, targets, masks, has_lane = _locate(planes, axes, PIXELS, LANES, REPEAT, INDEX)
    offset = _first_tap(RULE, axes, at, has_lane, REAL)[0]
    values = ()
    for r in tl.static_range(REPEAT):
        values += (tl.load(source + sources[r] + offset, has_lane),)
    for r in tl.static_range(REPEAT):
        tl.store(out + targets[r], values[r], masks[r])


@triton.jit
def _add(totals, pointers, tap):
    added = ()
    for r in tl.static_range(len(totals)):
        added += (totals[r] + tap[2] * tl.load(pointers[r] + tap[0], tap[3], other=0.0).to(totals[r].dtype),)
    return added


@triton.jit
def weigh(
    out, source, divisor, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
    EXTENT: tl.constexpr = None, NEEDED: tl.constexpr = None, nonfinite=None,
):  # fmt: skip
    """The weighted sum of the taps, over `divisor` or over the product of each axis's `EXTENT(axis, coordinate, REAL)`.

    Where few pixels have many taps, `NEEDED(axis, coordinate)` counts them, and a program stops at its own most.
    The flag at `nonfinite` is set if any sum is NaN or infinite.
    """
    at, sources, targets, masks, has_lane = _locate(planes, axes, PIXELS, LANES, REPEAT, INDEX)
    totals = fold_taps(_add, _filled(sources, 0, REAL), _moved(source, sources), RULE, NEEDED, axes, at, has_lane, REAL)
    size = tl.full(at[0].shape, 1, REAL)
    if divisor is not None:
        size *= tl.cast(divisor, REAL)
    if EXTENT is not None:
        for dim in tl.static_range(len(axes)):
            size *= EXTENT(axes[dim], at[dim], REAL)
    for r in tl.static_range(REPEAT):
        if divisor is None and EXTENT is None:
            value = totals[r]
        elif out.dtype.element_ty == REAL:
            value = maths.divide(totals[r], size)
        else:
            value = totals[r] * (1 / size)
        tl.store(out + targets[r], value, masks[r])
    if nonfinite is not None:
        probe = totals[0] * 0  # 0 for a finite sum, and otherwise NaN
        for r in tl.static_range(1, REPEAT):
            probe += totals[r] * 0
        tl.store(nonfinite + tl.zeros(probe.shape, tl.int32), 1, probe != probe)


@triton.jit
def _keep_larger(state, pointers, tap):
    """As in stock, the first of equal maxima wins, and the last NaN."""
    largest, pixels = (), ()
    for r in tl.static_range(len(pointers)):
        value = tl.load(pointers[r] + tap[0], tap[3], other=float("-inf")).to(state[r].dtype)
        wins = (value > state[r]) | (value != value)
        largest += (tl.where(wins, value, state[r]),)
        pixels += (tl.where(wins, tap[1], state[len(pointers) + r]),)
    return largest + pixels


@triton.jit
def maximum(
    out, indices, source, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
    FIRST: tl.constexpr,
):  # fmt: skip
    """The largest tap and its pixel. `FIRST` is a rule for the first tap that exists, which stands if all are -inf."""
    at, sources, targets, masks, has_lane = _locate(planes, axes, PIXELS, LANES, REPEAT, INDEX)
    state = _filled(sources, float("-inf"), REAL)
    for _ in tl.static_range(REPEAT):
        state += (_first_tap(FIRST, axes, at, has_lane, REAL)[1] + tl.zeros_like(sources[0]),)
    state = fold_taps(_keep_larger, state, _moved(source, sources), RULE, None, axes, at, has_lane, REAL)
    for r in tl.static_range(REPEAT):
        tl.store(out + targets[r], state[r], masks[r])
        tl.store(indices + targets[r], state[REPEAT + r], masks[r])


@triton.jit
def _add_if_chosen(totals, operands, tap):
    gradients, indices, pixel = operands
    added = ()
    for r in tl.static_range(len(totals)):
        chosen = tl.load(indices[r] + tap[0], tap[3], other=-1).to(pixel.dtype) == pixel
        gradient = tl.load(gradients[r] + tap[0], tap[3], other=0.0).to(totals[r].dtype)
        added += (tl.where(chosen, totals[r] + gradient, totals[r]),)
    return added


@triton.jit
def route(
    out, indices, source, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The sum of the taps whose entry in `indices`, laid out like `source`, names this pixel."""
    at, sources, targets, masks, has_lane = _locate(planes, axes, PIXELS, LANES, REPEAT, INDEX)
    pixel = at[0]
    for dim in tl.static_range(1, len(axes)):
        pixel = pixel * axes[dim].length + at[dim]
    operands = _moved(source, sources), _moved(indices, sources), pixel
    totals = fold_taps(_add_if_chosen, _filled(sources, 0, REAL), operands, RULE, None, axes, at, has_lane, REAL)
    for r in tl.static_range(REPEAT):
        tl.store(out + targets[r], totals[r], masks[r])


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
    dims, real = len(taps), compute_type(out.dtype) if kernel is not pick else torch.float32
    channels_last = not out.is_contiguous()
    if _as_planes(source, dims, channels_last) is None:
        source = elementwise.contiguous(p, source)
    if kernel is pick:
        out, source = elementwise.as_bits(out), elementwise.as_bits(source)
    view = _as_planes(source, dims, channels_last)
    assert view is not None
    count, *sizes, lanes = view.shape
    pixels, total_taps = math.prod(out.shape[-dims:]), math.prod(each.most for each in taps)
    is_small = max(out.numel, source.numel) <= _SMALL
    unrolls = not is_small and total_taps <= _MOST_UNROLLED and "NEEDED" not in arguments

    if is_small:
        config = p.config("stencil_small", {"per_thread": 1, "REPEAT": 1, "num_warps": 4})
    else:
        # Neighbouring threads should read neighbouring pixels, so only an enlarging op gives a thread several.
        default = {"per_thread": 2 if not channels_last and out.shape[-1] >= sizes[-1] else 1, "num_warps": 4}
        most = (
            (8 if total_taps == 1 else 4)
            if not channels_last
            else 4
            if total_taps == 1
            else 2
            if total_taps <= 4
            else 1
        )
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

    axes = tuple(
        Axis(
            Opaque(size),
            stride(step),
            Opaque(length),
            constant(each.most) if unrolls else Opaque(each.most),
            constant(each.most if unrolls else 1),
            Opaque(each.arguments),
        )
        for size, step, length, each in zip(sizes, view.strides[1:], out.shape[-dims:], taps)
    )
    across: tuple[Any, Any] = (stride(lanes), stride(view.strides[-1])) if channels_last else (1, 1)
    counts: tuple[Any, Any, Any] = (Opaque(groups), pixel_count(groups * pixels), pixel_count(count * pixels))
    if index is torch.int64:
        counts = (Int64(groups), Int64(groups * pixels), Int64(count * pixels))
    planes = Planes(Opaque(count), stride(view.strides[0] * (count > 1)), *across, *counts)
    operands = [out, source] if indices is None else [out, indices, source]
    p.launch(
        kernel,
        cdiv(groups * pixels, tile) * cdiv(lanes, block),
        *(map(Opaque, operands) if is_small else operands),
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
