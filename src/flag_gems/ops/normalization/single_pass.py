"""Group norm and batch norm of large images in one launch that reads global memory once. See engines/lookback.py.

A plane is one channel of one image. A program takes a part of a plane, which therefore has one weight and one bias.
Forward it publishes the part's mean and M2, the sum of squared deviations. Backward it publishes the part's sums of g
and of g * x_hat. The formulas are those of split_forward.py and split_backward.py.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import lookback, maths
from flag_gems.engines.layout import cdiv
from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_pivot, load_wide, sums_exactly
from flag_gems.ops.normalization.rowwise import sum_parameter_gradients
from flag_gems.ops.normalization.split_forward import Running, update_running
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Multiple, Number, Opaque, TensorSpec

SMALLEST = 512  # pixels


class Planes(NamedTuple):
    """Statistic s is over the `members` planes `s * statistic_step + m * member_step`."""

    statistics: int
    members: int
    statistic_step: int
    member_step: int
    channels: int


class _Cut(NamedTuple):
    """How a plane is cut into parts."""

    pixels: int | Opaque
    span: Multiple  # of a piece
    pieces: Opaque


@triton.jit
def _locate(planes, cut, statistic, part, exists, BLOCK: tl.constexpr, EDGE: tl.constexpr):
    """The part's plane, and the (offsets, mask) of its body and of its edge.

    For misaligned planes, EDGE is the length of a vector. The body is whole vectors, and the edge is what is left.
    """
    plane, start = (
        statistic * planes.statistic_step + part // cut.pieces * planes.member_step,
        part % cut.pieces * cut.span,
    )
    start, size = (
        plane.to(tl.int64) * cut.pixels + start,
        exists.to(tl.int32) * tl.minimum(cut.span, cut.pixels - start),
    )
    index = tl.arange(0, BLOCK)
    if EDGE:
        aligned = (start + EDGE - 1) // EDGE * EDGE
        head, lane = (aligned - start).to(tl.int32), tl.arange(0, 2 * EDGE)
        body = tl.maximum(size - head, 0) // EDGE * EDGE
        around = tl.where(lane < head, lane, lane + body)
        return plane, (aligned + index, index < body), (start + around, around < size)
    else:
        return plane, (start + index, index < size), (start, exists)


@triton.jit
def _sizes(cut, part):
    return tl.minimum(cut.span, cut.pixels - part % cut.pieces * cut.span).to(tl.float32)


@triton.jit
def _load_narrow(x, body, edge, EDGE: tl.constexpr):
    """The values of the body and of the edge. The body keeps its dtype, which for 16 bits halves the registers."""
    body_at, in_body = body
    edge_at, in_edge = edge
    return tl.load(x + body_at, in_body), load_wide(x + edge_at, in_edge) if EDGE else 0.0


@triton.jit
def _load(x, body, edge, EDGE: tl.constexpr):
    body_at, in_body = body
    edge_at, in_edge = edge
    return load_wide(x + body_at, in_body), load_wide(x + edge_at, in_edge) if EDGE else 0.0


@triton.jit
def _store(out, where, value):
    at, mask = where
    tl.store(out + at, value, mask)


@triton.jit
def _sum_of_powers(values, body, edge, origin, POWER: tl.constexpr, EDGE: tl.constexpr):
    """sum((x - origin) ** POWER) over a part, for POWER 1 or 2."""
    x_body, x_edge = values
    _, in_body = body
    _, in_edge = edge
    deviation = x_body - origin
    total = tl.sum(tl.where(in_body, deviation * deviation if POWER == 2 else deviation, 0.0))
    if EDGE:
        at_edge = x_edge - origin
        total += tl.sum(tl.where(in_edge, at_edge * at_edge if POWER == 2 else at_edge, 0.0))
    return total


@triton.jit
def _moments(x, cut, plane, part, values, body, edge, EDGE: tl.constexpr):
    """A part's mean and M2."""
    x_body, x_edge = values
    if sums_exactly(x.dtype.element_ty, x_body.shape[0]):
        total, size = tl.sum(x_body) + (tl.sum(x_edge) if EDGE else 0.0), _sizes(cut, part)
        mean = total / size
        # The division is approximate, but the mean of constant data must be exact. `maths.divide` would spill here.
        nearest = maths.round_to(mean, x.dtype.element_ty)
        mean = tl.where(nearest * size == total, nearest, mean)
    else:
        first = x + plane.to(tl.int64) * cut.pixels
        pivot = load_pivot(first, first + (cut.pixels - 1), True)
        mean = pivot + _sum_of_powers(values, body, edge, pivot, 1, EDGE) / _sizes(cut, part)
    return mean, _sum_of_powers(values, body, edge, mean, 2, EDGE)


@triton.jit
def _of_channel(values, planes, plane, default):
    return default if values is None else load_wide(values + plane % planes.channels, True)


@triton.jit(do_not_specialize=["mean", "rstd", "running", "weight", "bias", "planes"])
def planes_forward(
    y, mean, rstd, running, x, weight, bias, eps, planes, cut, exchange,
    BLOCK: tl.constexpr, EDGE: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """Reduces the `next_` part, and normalises an earlier one."""
    next_statistic, next_part, next_exists = lookback.part_to_reduce(exchange)
    statistic, part, exists = lookback.part_to_write(exchange)
    next_plane, next_body, next_edge = _locate(planes, cut, next_statistic, next_part, next_exists, BLOCK, EDGE)
    plane, body, edge = _locate(planes, cut, statistic, part, exists, BLOCK, EDGE)
    next_values = _load(x, next_body, next_edge, EDGE)
    x_body, x_edge = _load_narrow(x, body, edge, EDGE)
    words = lookback.poll(exchange, statistic, exists, WORDS)
    gain, offset = _of_channel(weight, planes, plane, 1.0), _of_channel(bias, planes, plane, 0.0)
    next_mean, next_m2 = _moments(x, cut, next_plane, next_part, next_values, next_body, next_edge, EDGE)
    lookback.publish(exchange, next_statistic, next_part, next_exists, next_mean, next_m2)
    means, m2s, timed_out = lookback.wait(exchange, statistic, exists, words)
    if timed_out:
        for other in range(exchange.parts):
            its_plane, its_body, its_edge = _locate(planes, cut, statistic, other, exists, BLOCK, EDGE)
            its_values = _load(x, its_body, its_edge, EDGE)
            its_mean, its_m2 = _moments(x, cut, its_plane, other, its_values, its_body, its_edge, EDGE)
            means, m2s = lookback.replace(means, m2s, other, its_mean, its_m2)
        x_body, x_edge = _load_narrow(x, body, edge, EDGE)  # again, so that it takes no registers in the loop

    parts = tl.arange(0, WORDS)
    sizes, n = tl.where(parts < exchange.parts, _sizes(cut, parts), 0.0), planes.members.to(tl.float32) * cut.pixels
    pivot = tl.max(tl.where(parts < exchange.parts, means, float("-inf")))  # so that equal means average exactly
    average = pivot + maths.divide(tl.sum((means - pivot) * sizes), n)
    m2 = tl.sum(m2s + (means - average) * ((means - average) * sizes))
    scale = inverse_deviation(maths.divide(m2, n), eps)
    _store(y, body, (x_body.to(tl.float32) - average) * (scale * gain) + offset)
    if EDGE:
        _store(y, edge, (x_edge - average) * (scale * gain) + offset)
    if exists & (part == 0):
        tl.store(mean + statistic, average)
        tl.store(rstd + statistic, scale)
        if running is not None:
            update_running(running, statistic, True, average, maths.divide(m2, n - 1))


@triton.jit
def _gradient_sums(dys, xs, average, scale, EDGE: tl.constexpr):
    """A part's sums of dy and of dy * x_hat."""
    dy_body, dy_edge = dys
    x_body, x_edge = xs
    sum_dy, sum_dy_x = tl.sum(dy_body), tl.sum(dy_body * (x_body - average))
    if EDGE:
        sum_dy += tl.sum(dy_edge)
        sum_dy_x += tl.sum(dy_edge * (x_edge - average))
    return sum_dy, sum_dy_x * scale


@triton.jit(do_not_specialize=["weight_sums", "bias_sums", "mean", "rstd", "weight", "planes"])
def planes_backward(
    dx, weight_sums, bias_sums, dy, x, mean, rstd, weight, planes, cut, exchange,
    BLOCK: tl.constexpr, EDGE: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """`weight_sums` and `bias_sums` are [images, pieces, channels]."""
    next_statistic, next_part, next_exists = lookback.part_to_reduce(exchange)
    statistic, part, exists = lookback.part_to_write(exchange)
    next_plane, next_body, next_edge = _locate(planes, cut, next_statistic, next_part, next_exists, BLOCK, EDGE)
    plane, body, edge = _locate(planes, cut, statistic, part, exists, BLOCK, EDGE)
    next_dys, next_xs = _load(dy, next_body, next_edge, EDGE), _load(x, next_body, next_edge, EDGE)
    dy_body, dy_edge = _load(dy, body, edge, EDGE)
    x_body, x_edge = _load(x, body, edge, EDGE)
    words = lookback.poll(exchange, statistic, exists, WORDS)
    average, scale = load_wide(mean + statistic, True), load_wide(rstd + statistic, True)
    gain, next_gain = _of_channel(weight, planes, plane, 1.0), _of_channel(weight, planes, next_plane, 1.0)
    next_mean, next_rstd = load_wide(mean + next_statistic, True), load_wide(rstd + next_statistic, True)
    sum_dy, sum_dy_xhat = _gradient_sums(next_dys, next_xs, next_mean, next_rstd, EDGE)
    lookback.publish(exchange, next_statistic, next_part, next_exists, sum_dy * next_gain, sum_dy_xhat * next_gain)
    row = next_plane // planes.channels * cut.pieces + next_part % cut.pieces
    if weight_sums is not None:
        tl.store(weight_sums + row * planes.channels + next_plane % planes.channels, sum_dy_xhat, next_exists)
    if bias_sums is not None:
        tl.store(bias_sums + row * planes.channels + next_plane % planes.channels, sum_dy, next_exists)
    sums_g, sums_g_xhat, timed_out = lookback.wait(exchange, statistic, exists, words)
    if timed_out:
        for other in range(exchange.parts):
            its_plane, its_body, its_edge = _locate(planes, cut, statistic, other, exists, BLOCK, EDGE)
            its_dys, its_xs = _load(dy, its_body, its_edge, EDGE), _load(x, its_body, its_edge, EDGE)
            its_dy, its_dy_xhat = _gradient_sums(its_dys, its_xs, average, scale, EDGE)
            its_gain = _of_channel(weight, planes, its_plane, 1.0)
            sums_g, sums_g_xhat = lookback.replace(
                sums_g, sums_g_xhat, other, its_dy * its_gain, its_dy_xhat * its_gain
            )

    share = maths.divide(scale, planes.members.to(tl.float32) * cut.pixels)
    shift, slope = tl.sum(sums_g) * share, tl.sum(sums_g_xhat) * share * scale
    _store(dx, body, dy_body * (gain * scale) - ((x_body - average) * slope + shift))
    if EDGE:
        _store(dx, edge, dy_edge * (gain * scale) - ((x_edge - average) * slope + shift))


class _Layout(NamedTuple):
    cut: _Cut
    block: int
    parts: int
    options: dict[str, int]  # the compiler's


def _layout(p: PlanBuilder, name: str, planes: Planes, out: TensorSpec, ins: tuple[TensorSpec, ...]) -> _Layout | None:
    """None if the call needs another kernel. An input may not be the result, since a part may be summed again."""
    pixels = out.numel // (planes.statistics * planes.members)
    is_plain = all(each.aligned and each.operand_index != out.operand_index for each in ins) and out.aligned
    if out.dtype is torch.float64 or not SMALLEST <= pixels < 2**30 or not is_plain:
        return None
    features = dict(pixels=pixels, members=planes.members, numel=out.numel, dtype=out.dtype, ragged=pixels % 8 != 0)
    options = dict(p.config(name, {"thread_bytes": 64}, **features))
    per_thread, candidates = options.pop("thread_bytes") // (len(ins) * out.itemsize), []
    for warps in (4, 2, 1, 8):
        block = warps * p.hardware.warp_size * per_thread
        pieces = cdiv(pixels, block)
        if lookback.fits(p, planes.statistics, planes.members * pieces, warps):
            span = Multiple(cdiv(pixels, pieces * 8) * 8, 8)
            cut = _Cut(pixels if pixels % 8 == 0 else Opaque(pixels), span, Opaque(cdiv(pixels, span.value)))
            layout = _Layout(cut, block, planes.members * cdiv(pixels, span.value), {**options, "num_warps": warps})
            candidates.append((min(pixels / (pieces * block), 0.75), layout))  # the first whose lanes are mostly busy
    return max(candidates, key=lambda each: each[0])[1] if candidates else None


def _prepare(p: PlanBuilder, planes: Planes, layout: _Layout, inputs: int, itemsize: int) -> tuple[int, dict[str, Any]]:
    """The grid, and the arguments that both kernels share."""
    part_bytes, warps = layout.cut.span.value * inputs * itemsize, layout.options["num_warps"]
    grid, exchange, words = lookback.prepare(p, planes.statistics, layout.parts, part_bytes, warps)
    edge = 16 // itemsize if isinstance(layout.cut.pixels, Opaque) else 0
    shared = dict(planes=planes, cut=layout.cut, exchange=exchange, BLOCK=layout.block, EDGE=edge, WORDS=words)
    return grid, shared | layout.options


def normalize(
    p: PlanBuilder,
    label: str,
    planes: Planes,
    results: tuple[TensorSpec, TensorSpec, TensorSpec],
    x: TensorSpec,
    affine: tuple[Parameter, Parameter],
    eps: Number | float,
    running: Running | None = None,
) -> bool:
    """Fill y, which is laid out as `x` is, the mean and rstd. False if the call needs another kernel."""
    (y, mean, rstd), (weight, bias) = results, affine
    if layout := _layout(p, "norm_planes", planes, y, (x,)):
        grid, shared = _prepare(p, planes, layout, 1, y.itemsize)
        p.launch(
            planes_forward, grid, y=y, mean=mean, rstd=rstd, running=running, x=x, weight=weight, bias=bias, eps=eps,
            label=label, **shared,
        )  # fmt: skip
    return layout is not None


def differentiate(
    p: PlanBuilder,
    label: str,
    planes: Planes,
    gradients: tuple[Parameter, Parameter, Parameter],
    dy: TensorSpec,
    x: TensorSpec,
    saved: tuple[TensorSpec, TensorSpec],
    weight: Parameter,
) -> bool:
    """Fill dx, and those of dweight and dbias that are given. False if the call needs another kernel."""
    (dx, dweight, dbias), (mean, rstd) = gradients, saved
    layout = dx and _layout(p, "norm_planes_backward", planes, dx, (dy, x))
    if not layout:
        return False
    shape = (planes.statistics * layout.parts // planes.channels, planes.channels)
    weight_sums, bias_sums = (each and p.empty(shape, torch.float32) for each in (dweight, dbias))
    grid, shared = _prepare(p, planes, layout, 2, x.itemsize)
    p.launch(
        planes_backward, grid, dx=dx, weight_sums=weight_sums, bias_sums=bias_sums, dy=dy, x=x, mean=mean, rstd=rstd,
        weight=weight, label=label, **shared,
    )  # fmt: skip
    sum_parameter_gradients(p, dweight, dbias, weight_sums, bias_sums)
    return True
