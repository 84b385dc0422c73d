"""The forward kernels of split_reduction.py.

1. `partial_moments`: a program computes the mean and M2, the sum of squared deviations, of one part of its lines.
2. `combine_moments`: merges them by the parallel form of Welford's algorithm (Chan, Golub and LeVeque, 1979).
3. `apply`: y = (x - mean) * rstd * weight + bias.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_wide
from flag_gems.ops.normalization.split_reduction import (
    Lines,
    combining,
    load_members,
    of_line,
    partition,
    place,
    store_partials,
    tile_at,
)
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec


class Running(NamedTuple):
    """Batch norm's running statistics."""

    mean: TensorSpec
    mean_stride: int
    variance: TensorSpec
    variance_stride: int
    momentum: Number


@triton.jit
def partial_moments(
    partials, x, split, CENTER: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    """Each part's mean and sum of squared deviations. Sums are taken about the first tile's mean, so little cancels."""
    line, part, start, stop = place(split, tl.program_id(0), LINES, INDEX)
    at, inside = tile_at(split, line, start, stop, BLOCK)[1:]
    sums = load_wide(x + at, inside)
    if CENTER:
        # Relative to the first element, so that the pivot of constant data is exactly that constant.
        first = load_wide(x + line * split.line_stride + start * split.step, line < split.lines)[:, None]
        excess = tl.sum(tl.where(inside, sums - first, 0.0), 1, keep_dims=True)
        pivot = first + excess / tl.minimum(stop - start, BLOCK).to(sums.dtype)
    else:
        pivot = tl.zeros((LINES, 1), sums.dtype)
    sums = tl.where(inside, sums - pivot, 0.0)
    squares = sums * sums
    for offset in tl.range(start + BLOCK, stop, BLOCK, num_stages=3):  # one tile in flight cannot fill the bus
        at, inside = tile_at(split, line, offset, stop, BLOCK)[1:]
        deviation = tl.where(inside, load_wide(x + at, inside) - pivot, 0.0)
        sums += deviation
        squares += deviation * deviation
    m2 = tl.sum(squares, 1, keep_dims=True)
    if CENTER:
        total = tl.sum(sums, 1, keep_dims=True)
        shift = total / (stop - start).to(total.dtype)
        pivot += shift
        m2 = maths.maximum(m2 - total * shift, tl.zeros_like(m2))
    store_partials(partials, split, line, part, pivot, m2)


@triton.jit(do_not_specialize=["running", "split", "groups", "members"])
def combine_moments(
    exact, mean, rstd, running, partials, split, groups, members, eps,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`exact`, [2, statistics], gets the mean and rstd unrounded: stock returns some in half precision."""
    group = tl.program_id(0).to(INDEX) * GROUPS + tl.arange(0, GROUPS)[:, None]
    seen = tl.zeros((GROUPS, BLOCK), partials.dtype.element_ty)
    means, m2s = seen, seen
    for start in range(0, members, BLOCK):
        part, _, exists, part_mean, part_m2 = load_members(partials, split, groups, group, start, members, BLOCK)
        size = tl.where(exists, tl.minimum(split.span, split.length - part.to(INDEX) * split.span), 0).to(seen.dtype)
        gap, share = part_mean - means, maths.divide(size, tl.maximum(seen + size, 1.0))
        m2s += part_m2 + gap * (gap * (seen * share))
        means += gap * share
        seen += size
    n = tl.sum(seen, 1, keep_dims=True)
    pivot = tl.max(tl.where(seen > 0, means, float("-inf")), 1, keep_dims=True)
    average = pivot + maths.divide(tl.sum((means - pivot) * seen, 1, keep_dims=True), n)
    m2 = tl.sum(m2s + (means - average) * ((means - average) * seen), 1, keep_dims=True)
    scale = inverse_deviation(maths.divide(m2, n), eps)
    present = group < groups.number
    tl.store(exact + group, average, present)
    tl.store(exact + groups.number + group, scale, present)
    if mean is not None:
        tl.store(mean + group, average, present)
    tl.store(rstd + group, scale, present)
    if running is not None:
        update_running(running, group, present, average, maths.divide(m2, n - 1))


@triton.jit
def update_running(running, channel, mask, mean, variance):
    _moving_average(running.mean + channel.to(tl.int64) * running.mean_stride, mask, mean, running.momentum)
    _moving_average(running.variance + channel.to(tl.int64) * running.variance_stride, mask, variance, running.momentum)


@triton.jit
def _moving_average(pointer, mask, value, momentum):
    momentum = tl.cast(momentum, value.dtype)
    tl.store(pointer, value * momentum + (1 - momentum) * load_wide(pointer, mask), mask)


@triton.jit(do_not_specialize=["statistics", "channels"])
def apply(
    y, saved, x, mean, rstd, weight, bias, eps, split, statistics, channels,
    LINES: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """With `eps`, `rstd` holds variances. Programs run backwards: the end of x is still in L2."""
    line, _, start, stop = place(split, tl.num_programs(0) - 1 - tl.program_id(0), LINES, INDEX)
    average, scale = of_line(mean, statistics, line, split), of_line(rstd, statistics, line, split)
    if eps is not None:
        scale = inverse_deviation(scale, eps)
    if saved is not None:
        group = (line // statistics.run)[:, None]
        is_first = (group < statistics.number) & (line % statistics.run == 0)[:, None] & (start == 0)
        saved_mean, saved_rstd = saved
        tl.store(saved_mean + group, average, is_first)
        tl.store(saved_rstd + group, scale, is_first)
    if channels is not None and weight is not None:
        scale *= of_line(weight, channels, line, split)
    if channels is not None and bias is not None:
        shift = of_line(bias, channels, line, split)
    for offset in range(start, stop, BLOCK):
        position, at, inside = tile_at(split, line, offset, stop, BLOCK)
        value = (load_wide(x + at, inside) - average) * scale
        if channels is None and weight is not None:
            value *= load_wide(tl.broadcast_to(weight + position, at.shape), inside)
        if bias is not None:
            value += load_wide(tl.broadcast_to(bias + position, at.shape), inside) if channels is None else shift
        tl.store(y + at, value, inside)


def moments(
    p: PlanBuilder,
    lines: Lines,
    x: TensorSpec,
    saved: tuple[Parameter, TensorSpec],
    eps: Number | float,
    running: Running | None = None,
) -> tuple[TensorSpec, TensorSpec]:
    """Fill `saved`, the mean and rstd, and return them unrounded. Without a mean, moments are about zero."""
    split, parts, programs, constants = partition(p, "norm_moments", lines, x, reduces=True)
    partials = p.empty((parts, lines.number, 2), compute_type(x.dtype))
    mean, rstd = saved
    p.launch(
        partial_moments, programs, partials=partials, x=x, split=split, CENTER=bool(mean), label="norm", **constants
    )
    exact = p.empty((2, lines.statistics.number), partials.dtype)
    members, programs, constants = combining(p, lines, parts, lines.statistics)
    p.launch(
        combine_moments, programs, exact=exact, mean=mean, rstd=rstd, running=running, partials=partials, split=split,
        groups=lines.statistics, members=members, eps=eps, label="norm", **constants,
    )  # fmt: skip
    return exact.select(0, 0), exact.select(0, 1)


def normalize(
    p: PlanBuilder,
    lines: Lines,
    y: TensorSpec,
    x: TensorSpec,
    statistics: tuple[TensorSpec, TensorSpec],
    affine: tuple[Parameter, Parameter],
    eps: Number | None = None,
    saved: tuple[TensorSpec, TensorSpec] | None = None,
) -> None:
    """`statistics` are the mean and rstd, or with `eps` the mean and variance. `saved` gets the mean and rstd."""
    split, _, programs, constants = partition(p, "norm_apply", lines, x, reduces=False)
    (mean, rstd), (weight, bias) = statistics, affine
    p.launch(
        apply, programs, y=y, saved=saved, x=x, mean=Opaque(mean), rstd=Opaque(rstd), weight=weight, bias=bias, eps=eps,
        split=split, statistics=lines.statistics, channels=lines.channels, label="norm", **constants,
    )  # fmt: skip
