"""The forward of a norm in `stages`: partial moments, their combination, and the pass that normalises."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_wide
from flag_gems.ops.normalization.stages import (
    Lines,
    combining,
    load_members,
    of_line,
    place,
    plan_walk,
    store_partials,
    tile_at,
)
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.dtypes import compute_type
from flag_gems.runtime.operands import Number, Opaque, TensorSpec


class Running(NamedTuple):
    """Batch norm's running statistics."""

    mean: Any
    variance: Any
    momentum: Any


@triton.jit
def partial_moments(
    partials, x, walk, CENTER: tl.constexpr, KEPT: tl.constexpr, ALONG: tl.constexpr, INDEX: tl.constexpr
):
    """Each part's mean and sum of squared deviations. Sums are taken about the first tile's mean, so little cancels."""
    line, part, start, stop = place(walk, tl.program_id(0), KEPT, INDEX)
    at, inside = tile_at(walk, line, start, stop, ALONG)[1:]
    sums = load_wide(x + at, inside)
    if CENTER:
        pivot = maths.divide(tl.sum(sums, 1, keep_dims=True), tl.minimum(stop - start, ALONG).to(sums.dtype))
    else:
        pivot = tl.zeros((KEPT, 1), sums.dtype)
    sums = tl.where(inside, sums - pivot, 0.0)
    squares = sums * sums
    for offset in tl.range(start + ALONG, stop, ALONG, num_stages=3):  # one tile in flight cannot fill the bus
        at, inside = tile_at(walk, line, offset, stop, ALONG)[1:]
        deviation = tl.where(inside, load_wide(x + at, inside) - pivot, 0.0)
        sums += deviation
        squares += deviation * deviation
    spread = tl.sum(squares, 1, keep_dims=True)
    if CENTER:
        total = tl.sum(sums, 1, keep_dims=True)
        shift = total / (stop - start).to(total.dtype)
        pivot += shift
        spread = maths.maximum(spread - total * shift, tl.zeros_like(spread))
    store_partials(partials, walk, line, part, pivot, spread)


@triton.jit(do_not_specialize=["running", "walk", "owners", "members"])
def combine_moments(
    exact, mean, rstd, running, partials, walk, owners, members, eps,
    OWNERS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`exact`, [2, statistics], gets the mean and rstd unrounded: stock returns some in half precision."""
    owner = tl.program_id(0).to(INDEX) * OWNERS + tl.arange(0, OWNERS)[:, None]
    seen = tl.zeros((OWNERS, BLOCK), partials.dtype.element_ty)
    means, spreads = seen, seen
    for start in range(0, members, BLOCK):
        part, _, exists, part_mean, part_spread = load_members(partials, walk, owners, owner, start, members, BLOCK)
        size = tl.where(exists, tl.minimum(walk.span, walk.length - part.to(INDEX) * walk.span), 0).to(seen.dtype)
        gap, share = part_mean - means, maths.divide(size, tl.maximum(seen + size, 1.0))
        spreads += part_spread + gap * (gap * (seen * share))
        means += gap * share
        seen += size
    n = tl.sum(seen, 1, keep_dims=True)
    average = maths.divide(tl.sum(means * seen, 1, keep_dims=True), n)
    correction = tl.sum((means - average) * seen, 1, keep_dims=True) / n
    average += tl.where(correction == correction, correction, 0.0)
    spread = tl.sum(spreads + (means - average) * ((means - average) * seen), 1, keep_dims=True)
    scale = inverse_deviation(maths.divide(spread, n), eps)
    present = owner < owners.count
    tl.store(exact + owner, average, present)
    tl.store(exact + owners.count + owner, scale, present)
    if mean is not None:
        tl.store(mean + owner, average, present)
    tl.store(rstd + owner, scale, present)
    if running is not None:
        blend(running.mean, owner, present, average, running.momentum)
        blend(running.variance, owner, present, maths.divide(spread, n - 1), running.momentum)


@triton.jit
def blend(running, owner, present, value, momentum):
    pointer, momentum = running[0] + owner.to(tl.int64) * running[1], tl.cast(momentum, value.dtype)
    blended = value * momentum + (1 - momentum) * load_wide(pointer, present)
    tl.store(pointer, blended, present)


@triton.jit(do_not_specialize=["statistics", "channels"])
def apply(
    y, saved, x, mean, rstd, weight, bias, eps, walk, statistics, channels,
    KEPT: tl.constexpr, ALONG: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """With `eps`, `rstd` holds variances. Runs from the end, which is what the pass before it left in the cache."""
    line, _, start, stop = place(walk, tl.num_programs(0) - 1 - tl.program_id(0), KEPT, INDEX)
    average, scale = of_line(mean, statistics, line, walk), of_line(rstd, statistics, line, walk)
    if eps is not None:
        scale = inverse_deviation(scale, eps)
    if saved is not None:
        owner = (line // statistics.run)[:, None]
        is_first = (owner < statistics.count) & (line % statistics.run == 0)[:, None] & (start == 0)
        tl.store(saved[0] + owner, average, is_first)
        tl.store(saved[1] + owner, scale, is_first)
    if channels is not None and weight is not None:
        scale *= of_line(weight, channels, line, walk)
    if channels is not None and bias is not None:
        shift = of_line(bias, channels, line, walk)
    for offset in range(start, stop, ALONG):
        position, at, inside = tile_at(walk, line, offset, stop, ALONG)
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
    walk, parts, programs, constants = plan_walk(p, "norm_moments", lines, x, reduces=True)
    partials = p.empty((parts, lines.number, 2), compute_type(x.dtype))
    p.launch(partial_moments, programs, partials, x, walk, saved[0] is not None, label="norm", **constants)
    exact = p.empty((2, lines.statistics.count), partials.dtype)
    members, programs, constants = combining(p, lines, parts, lines.statistics)
    operands = (exact, *saved, running, partials, walk, lines.statistics, members, eps)
    p.launch(combine_moments, programs, *operands, label="norm", **constants)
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
    walk, _, programs, constants = plan_walk(p, "norm_apply", lines, x, reduces=False)
    operands = (y, saved, x, *map(Opaque, statistics), *affine, eps, walk, lines.statistics, lines.channels)
    p.launch(apply, programs, *operands, label="norm", **constants)
