"""The backward kernels of split_reduction.py. With x_hat = (x - mean) * rstd and g = dy * weight:

1. `partial_gradients`: a program sums g and g * x_hat over one part of its lines.
2. `combine_gradients`: adds up the parts, for each statistic and for each channel's dweight and dbias.
3. `apply_backward`: dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat)).
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_wide
from flag_gems.ops.normalization.split_reduction import (
    Grouping,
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
from flag_gems.runtime.planning.operands import Number, TensorSpec


@triton.jit(do_not_specialize=["mean", "rstd", "statistics"])
def partial_gradients(
    partials, dy, x, mean, rstd, weight, eps, split, statistics,
    LINES: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each part's sums of g and of g * x_hat, where g is dy times the `weight` of its position, if any."""
    line, part, start, stop = place(split, tl.program_id(0), LINES, INDEX)
    scale = of_line(rstd, statistics, line, split)
    if eps is not None:
        scale = inverse_deviation(scale, eps)
    average = tl.zeros_like(scale) if mean is None else of_line(mean, statistics, line, split)
    sum_g = tl.zeros((LINES, BLOCK), scale.dtype)
    sum_g_xhat = sum_g
    for offset in range(start, stop, BLOCK):
        position, at, inside = tile_at(split, line, offset, stop, BLOCK)
        g = load_wide(dy + at, inside)
        if weight is not None:
            g *= load_wide(tl.broadcast_to(weight + position, at.shape), inside)
        sum_g += g
        sum_g_xhat += g * (load_wide(x + at, inside) - average)
    totals = tl.sum(sum_g, 1, keep_dims=True), tl.sum(sum_g_xhat, 1, keep_dims=True) * scale
    store_partials(partials, split, line, part, totals[0], totals[1])


@triton.jit(do_not_specialize=["split", "groups", "channels", "members"])
def combine_gradients(
    sums, dweight, dbias, partials, weight, split, groups, channels, members,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`sums`, [2, groups], has each partial times its channel's `weight`; `dweight` and `dbias` are sum_g sums."""
    group = tl.program_id(0).to(INDEX) * GROUPS + tl.arange(0, GROUPS)[:, None]
    sum_g = tl.zeros((GROUPS, BLOCK), partials.dtype.element_ty)
    sum_g_xhat, weighted_g, weighted_g_xhat = sum_g, sum_g, sum_g
    for start in range(0, members, BLOCK):
        _, line, exists, a, b = load_members(partials, split, groups, group, start, members, BLOCK)
        factor = 1.0 if weight is None else load_wide(weight + line // channels.run % channels.number, exists)
        sum_g += a
        sum_g_xhat += b
        weighted_g += a * factor
        weighted_g_xhat += b * factor
    present = group < groups.number
    if sums is not None:
        tl.store(sums + group, tl.sum(weighted_g, 1, keep_dims=True), present)
        tl.store(sums + groups.number + group, tl.sum(weighted_g_xhat, 1, keep_dims=True), present)
    if dweight is not None:
        tl.store(dweight + group, tl.sum(sum_g_xhat, 1, keep_dims=True), present)
    if dbias is not None:
        tl.store(dbias + group, tl.sum(sum_g, 1, keep_dims=True), present)


@triton.jit(do_not_specialize=["mean", "rstd", "statistics", "channels", "size"])
def apply_backward(
    dx, dy, x, mean, rstd, weight, sums, eps, split, statistics, channels, size,
    LINES: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Without `sums`, the statistics are constants. `size` is the number of elements in each."""
    line, _, start, stop = place(split, tl.num_programs(0) - 1 - tl.program_id(0), LINES, INDEX)
    scale = of_line(rstd, statistics, line, split)
    if eps is not None:
        scale = inverse_deviation(scale, eps)
    gain = scale if weight is None else scale * of_line(weight, channels, line, split)
    if sums is not None:
        average, share = of_line(mean, statistics, line, split), scale / tl.cast(size, scale.dtype)
        shift = of_line(sums, statistics, line, split) * share
        slope = of_line(sums + statistics.number, statistics, line, split) * share * scale
    for offset in range(start, stop, BLOCK):
        at, inside = tile_at(split, line, offset, stop, BLOCK)[1:]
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
    split, parts, programs, constants = partition(p, "norm_gradient_sums", lines, x, reduces=True)
    partials = p.empty((parts, lines.number, 2), compute_type(x.dtype))
    mean, rstd = saved
    p.launch(
        partial_gradients, programs, partials=partials, dy=dy, x=x, mean=mean, rstd=rstd,
        weight=None if channels else weight, eps=eps, split=split, statistics=statistics, label="norm", **constants,
    )  # fmt: skip

    def combine(groups: Grouping, sums: Parameter, dweight: Parameter, dbias: Parameter) -> None:
        if sums or dweight or dbias:
            members, programs, constants = combining(p, lines, parts, groups)
            p.launch(
                combine_gradients, programs, sums=sums, dweight=dweight, dbias=dbias, partials=partials,
                weight=channels and sums and weight, split=split, groups=groups, channels=channels, members=members,
                label="norm", **constants,
            )  # fmt: skip

    sums = p.empty((2, statistics.number), partials.dtype) if for_dx else None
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
        split, _, programs, constants = partition(p, "norm_apply_backward", lines, x, reduces=False)
        mean, rstd = saved
        p.launch(
            apply_backward, programs, dx=dx, dy=dy, x=x, mean=mean, rstd=rstd, weight=weight, sums=sums, eps=eps,
            split=split, statistics=lines.statistics, channels=lines.channels, size=x.numel // lines.statistics.number,
            label="norm", **constants,
        )  # fmt: skip
