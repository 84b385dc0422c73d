"""The backward of a norm in `stages`: partial sums of the gradient, their combination, and the pass that makes dx."""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_wide
from flag_gems.ops.normalization.stages import (
    Lines,
    Owners,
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
from flag_gems.runtime.operands import Number, TensorSpec


@triton.jit(do_not_specialize=["mean", "rstd", "statistics"])
def partial_gradients(
    partials, dy, x, mean, rstd, weight, eps, walk, statistics,
    KEPT: tl.constexpr, ALONG: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each part's sums of g and of g * x_hat, where g is dy times the `weight` of its position, if any."""
    line, part, start, stop = place(walk, tl.program_id(0), KEPT, INDEX)
    scale = of_line(rstd, statistics, line, walk)
    if eps is not None:
        scale = inverse_deviation(scale, eps)
    average = tl.zeros_like(scale) if mean is None else of_line(mean, statistics, line, walk)
    plain = tl.zeros((KEPT, ALONG), scale.dtype)
    projected = plain
    for offset in range(start, stop, ALONG):
        position, at, inside = tile_at(walk, line, offset, stop, ALONG)
        g = load_wide(dy + at, inside)
        if weight is not None:
            g *= load_wide(tl.broadcast_to(weight + position, at.shape), inside)
        plain += g
        projected += g * (load_wide(x + at, inside) - average)
    totals = tl.sum(plain, 1, keep_dims=True), tl.sum(projected, 1, keep_dims=True) * scale
    store_partials(partials, walk, line, part, totals[0], totals[1])


@triton.jit(do_not_specialize=["walk", "owners", "channels", "members"])
def combine_gradients(
    sums, dweight, dbias, partials, weight, walk, owners, channels, members,
    OWNERS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`sums`, [2, owners], has each partial times its channel's `weight`; `dweight` and `dbias` are plain sums."""
    owner = tl.program_id(0).to(INDEX) * OWNERS + tl.arange(0, OWNERS)[:, None]
    plain = tl.zeros((OWNERS, BLOCK), partials.dtype.element_ty)
    projected, weighted_plain, weighted_projected = plain, plain, plain
    for start in range(0, members, BLOCK):
        _, line, exists, a, b = load_members(partials, walk, owners, owner, start, members, BLOCK)
        factor = 1.0 if weight is None else load_wide(weight + line // channels.run % channels.count, exists)
        plain += a
        projected += b
        weighted_plain += a * factor
        weighted_projected += b * factor
    present = owner < owners.count
    if sums is not None:
        tl.store(sums + owner, tl.sum(weighted_plain, 1, keep_dims=True), present)
        tl.store(sums + owners.count + owner, tl.sum(weighted_projected, 1, keep_dims=True), present)
    if dweight is not None:
        tl.store(dweight + owner, tl.sum(projected, 1, keep_dims=True), present)
    if dbias is not None:
        tl.store(dbias + owner, tl.sum(plain, 1, keep_dims=True), present)


@triton.jit(do_not_specialize=["mean", "rstd", "statistics", "channels", "size"])
def apply_backward(
    dx, dy, x, mean, rstd, weight, sums, eps, walk, statistics, channels, size,
    KEPT: tl.constexpr, ALONG: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Without `sums`, the statistics are constants. `size` is the number of elements in each."""
    line, _, start, stop = place(walk, tl.num_programs(0) - 1 - tl.program_id(0), KEPT, INDEX)
    scale = of_line(rstd, statistics, line, walk)
    if eps is not None:
        scale = inverse_deviation(scale, eps)
    gain = scale if weight is None else scale * of_line(weight, channels, line, walk)
    if sums is not None:
        average, share = of_line(mean, statistics, line, walk), scale / tl.cast(size, scale.dtype)
        shift = of_line(sums, statistics, line, walk) * share
        slope = of_line(sums + statistics.count, statistics, line, walk) * share * scale
    for offset in range(start, stop, ALONG):
        at, inside = tile_at(walk, line, offset, stop, ALONG)[1:]
        value = load_wide(dy + at, inside) * gain
        if sums is not None:
            value -= (load_wide(x + at, inside) - average) * slope + shift
        tl.store(dx + at, value, inside)


def gradient_sums(
    p: PlanBuilder,
    lines: Lines,
    wanted: tuple[bool, Parameter, Parameter],
    dy: TensorSpec,
    x: TensorSpec,
    saved: tuple[Parameter, TensorSpec],
    weight: Parameter,
    eps: Number | None = None,
) -> Parameter:
    """`wanted`: whether to return the [2, statistics] sums that dx needs, and the dweight and dbias to fill."""
    for_dx, dweight, dbias = wanted
    if not (for_dx or dweight or dbias):
        return None
    statistics, channels = lines.statistics, lines.channels
    walk, parts, programs, constants = plan_walk(p, "norm_gradient_sums", lines, x, reduces=True)
    partials = p.empty((parts, lines.number, 2), compute_type(x.dtype))
    operands = (partials, dy, x, *saved, None if channels else weight, eps, walk, statistics)
    p.launch(partial_gradients, programs, *operands, label="norm", **constants)

    def combine(owners: Owners, *results: Parameter) -> None:
        if any(results):
            members, programs, constants = combining(p, lines, parts, owners)
            operands = (*results, partials, channels and results[0] and weight, walk, owners, channels, members)
            p.launch(combine_gradients, programs, *operands, label="norm", **constants)

    sums = p.empty((2, statistics.count), partials.dtype) if for_dx else None
    if channels in (None, statistics):
        combine(statistics, sums, dweight, dbias)
    else:
        combine(statistics, sums, None, None)
        combine(channels, None, dweight, dbias)
    return sums


def differentiate(
    p: PlanBuilder,
    lines: Lines,
    gradients: tuple[Parameter, Parameter, Parameter],
    dy: TensorSpec,
    x: TensorSpec,
    saved: tuple[TensorSpec, TensorSpec],
    weight: Parameter,
    eps: Number | None = None,
    training: bool = True,
) -> None:
    """Fill those of dx, dweight and dbias that are given. With `eps`, `saved` holds a variance and not rstd."""
    dx, dweight, dbias = gradients
    sums = gradient_sums(p, lines, (training and dx is not None, dweight, dbias), dy, x, saved, weight, eps)
    if dx is not None:
        walk, _, programs, constants = plan_walk(p, "norm_apply_backward", lines, x, reduces=False)
        owners = (lines.statistics, lines.channels, x.numel // lines.statistics.count)
        p.launch(
            apply_backward, programs, dx, dy, x, *saved, weight, sums, eps, walk, *owners, label="norm", **constants
        )
