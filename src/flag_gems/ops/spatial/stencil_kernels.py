"""The kernels of pooling, upsampling and padding. Each output pixel combines a few source pixels, its taps:

    out[o] = sum(weight(o, k) * source[index(o, k)] for k in taps), or their maximum, or a copy of the only tap

The stencil is separable. An op gives a rule for one axis, `rule(axis, o, k, REAL)`, which returns tap k's index, its
weight, and whether it exists. A backward pass uses the transposed rule, so it gathers too and needs no atomics.

A program computes a tile of PIXELS output pixels. Finding the taps costs more than loading them, so a thread reuses
them for LANES adjacent channels in the channels-last format, and for REPEAT planes or images that lie far apart.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import indexing, maths
from flag_gems.runtime.planning.operands import Int64, Multiple, Opaque
from flag_gems.runtime.planning.variants import Constant


class Axis(NamedTuple):
    """One axis in a kernel. `size` and `stride` are the source's, and `length` is the result's size."""

    size: int | Opaque
    stride: int | Opaque
    length: int | Opaque
    taps: int | Opaque | Constant  # the most that a pixel has
    unroll: Constant
    arguments: Opaque | tuple[object, ...]  # the rule's own


class Planes(NamedTuple):
    """The source is [images, *pixels, lanes]. The result is too, and dense: `step` pixels a repeat, `total` in all."""

    images: Opaque  # or planes, if channels come first
    stride: int | Opaque
    lanes: int | Opaque  # channels, if they come last in memory, and else 1
    lane_stride: int | Opaque
    groups: Opaque | Int64  # ceil(images / REPEAT)
    step: Opaque | Multiple | Int64
    total: Opaque | Multiple | Int64


class Tap(NamedTuple):
    """One source pixel for each output pixel of a tile."""

    offset: tl.tensor  # within the source's plane
    pixel: tl.tensor  # its flat index there, as pooling reports it
    weight: tl.tensor
    exists: tl.tensor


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
        plane = tl.minimum(coordinates[0] + r * planes.groups, planes.images - 1)
        sources += (plane * planes.stride + lane * planes.lane_stride,)
        targets += ((flat + r * planes.step) * planes.lanes + lane,)
        masks += ((flat < planes.step) & (flat + r * planes.step < planes.total) & has_lane,)
    return coordinates[1:], sources, targets, masks, has_lane


@triton.jit
def _tap(RULE: tl.constexpr, axes, at, DIM: tl.constexpr, k, outer, REAL: tl.constexpr):
    """Extends `outer` by tap k of axis DIM, counted from the last."""
    if DIM < len(axes):
        axis = axes[len(axes) - 1 - DIM]
        index, weight, exists = RULE(axis, at[len(axes) - 1 - DIM], k, REAL)
        return Tap(
            outer.offset + index * axis.stride,
            outer.pixel * axis.size + index,
            outer.weight * weight,
            outer.exists & exists,
        )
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
    origin = Tap(tl.zeros_like(at[0]), tl.zeros_like(at[0]), tl.full(at[0].shape, 1, REAL), has_lane)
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
    tap = Tap(tl.zeros_like(at[0]), tl.zeros_like(at[0]), tl.full(at[0].shape, 1, REAL), has_lane)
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
def copy_tap(
    out, source, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copies the one tap."""
    at, sources, targets, masks, has_lane = _locate(planes, axes, PIXELS, LANES, REPEAT, INDEX)
    offset = _first_tap(RULE, axes, at, has_lane, REAL).offset
    values = ()
    for r in tl.static_range(REPEAT):
        values += (tl.load(source + sources[r] + offset, has_lane),)
    for r in tl.static_range(REPEAT):
        tl.store(out + targets[r], values[r], masks[r])


@triton.jit
def _add(totals, pointers, tap):
    added = ()
    for r in tl.static_range(len(totals)):
        added += (
            totals[r] + tap.weight * tl.load(pointers[r] + tap.offset, tap.exists, other=0.0).to(totals[r].dtype),
        )
    return added


@triton.jit
def weighted_sum(
    out, source, divisor, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
    EXTENT: tl.constexpr = None, NEEDED: tl.constexpr = None, nonfinite=None,
):  # fmt: skip
    """The weighted sum of the taps, over `divisor` or over the product of each axis's `EXTENT(axis, coordinate, REAL)`.

    Where few pixels have many taps, `NEEDED(axis, coordinate)` counts them, so that a program loops no further.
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
        value = tl.load(pointers[r] + tap.offset, tap.exists, other=float("-inf")).to(state[r].dtype)
        wins = (value > state[r]) | (value != value)
        largest += (tl.where(wins, value, state[r]),)
        pixels += (tl.where(wins, tap.pixel, state[len(pointers) + r]),)
    return largest + pixels


@triton.jit
def max_with_indices(
    out, indices, source, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
    FIRST: tl.constexpr,
):  # fmt: skip
    """The largest tap and its pixel. If all are -inf, the pixel is the first tap that exists, by the rule FIRST."""
    at, sources, targets, masks, has_lane = _locate(planes, axes, PIXELS, LANES, REPEAT, INDEX)
    state = _filled(sources, float("-inf"), REAL)
    for _ in tl.static_range(REPEAT):
        state += (_first_tap(FIRST, axes, at, has_lane, REAL).pixel + tl.zeros_like(sources[0]),)
    state = fold_taps(_keep_larger, state, _moved(source, sources), RULE, None, axes, at, has_lane, REAL)
    for r in tl.static_range(REPEAT):
        tl.store(out + targets[r], state[r], masks[r])
        tl.store(indices + targets[r], state[REPEAT + r], masks[r])


@triton.jit
def _add_if_chosen(totals, operands, tap):
    gradients, indices, pixel = operands
    added = ()
    for r in tl.static_range(len(totals)):
        chosen = tl.load(indices[r] + tap.offset, tap.exists, other=-1).to(pixel.dtype) == pixel
        gradient = tl.load(gradients[r] + tap.offset, tap.exists, other=0.0).to(totals[r].dtype)
        added += (tl.where(chosen, totals[r] + gradient, totals[r]),)
    return added


@triton.jit
def max_backward(
    out, indices, source, planes, axes,
    RULE: tl.constexpr, REAL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Max pooling's gradient: the sum of the taps whose argmax is this pixel. `indices` is laid out like `source`."""
    at, sources, targets, masks, has_lane = _locate(planes, axes, PIXELS, LANES, REPEAT, INDEX)
    pixel = at[0]
    for dim in tl.static_range(1, len(axes)):
        pixel = pixel * axes[dim].length + at[dim]
    operands = _moved(source, sources), _moved(indices, sources), pixel
    totals = fold_taps(_add_if_chosen, _filled(sources, 0, REAL), operands, RULE, None, axes, at, has_lane, REAL)
    for r in tl.static_range(REPEAT):
        tl.store(out + targets[r], totals[r], masks[r])
