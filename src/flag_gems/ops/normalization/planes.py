"""Group norm and batch norm of large images, by way of a `board`, so that each operand is read from memory once.

A plane is one channel of one image. A part is a piece of a plane, and so has one weight and one bias.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import board as boards
from flag_gems.engines import maths
from flag_gems.engines.layout import cdiv
from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_wide
from flag_gems.ops.normalization.rows import column_totals
from flag_gems.ops.normalization.stages_forward import Running, blend
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Multiple, Number, Opaque, TensorSpec

SMALLEST = 512  # pixels


class Planes(NamedTuple):
    """Statistic s is over the `members` planes `s * owner_step + m * member_step`."""

    owners: Any
    members: Any
    owner_step: Any
    member_step: Any
    channels: Any


class _Cut(NamedTuple):
    pixels: Any
    span: Any  # of a piece
    pieces: Any


@triton.jit
def _locate(planes, cut, owner, part, live, BLOCK: tl.constexpr, EDGE: tl.constexpr):
    """The part's plane, and the offsets and masks of its body and of its edge.

    With EDGE, the elements of a vector, the body is whole vectors, and the edge is the few elements around it.
    """
    plane, start = owner * planes.owner_step + part // cut.pieces * planes.member_step, part % cut.pieces * cut.span
    start, size = plane.to(tl.int64) * cut.pixels + start, live.to(tl.int32) * tl.minimum(cut.span, cut.pixels - start)
    index = tl.arange(0, BLOCK)
    if EDGE:
        aligned = (start + EDGE - 1) // EDGE * EDGE
        head, lane = (aligned - start).to(tl.int32), tl.arange(0, 2 * EDGE)
        body = tl.maximum(size - head, 0) // EDGE * EDGE
        around = tl.where(lane < head, lane, lane + body)
        return plane, (aligned + index, index < body), (start + around, around < size)
    else:
        return plane, (start + index, index < size), (start, live)


@triton.jit
def _sizes(cut, part):
    return tl.minimum(cut.span, cut.pixels - part % cut.pieces * cut.span).to(tl.float32)


@triton.jit
def _load(x, body, edge, EDGE: tl.constexpr):
    return load_wide(x + body[0], body[1]), load_wide(x + edge[0], edge[1]) if EDGE else 0.0


@triton.jit
def _load_narrow(x, body, edge, EDGE: tl.constexpr):
    """The body stays in its own dtype, which for a half type is half the registers."""
    return tl.load(x + body[0], body[1]), load_wide(x + edge[0], edge[1]) if EDGE else 0.0


@triton.jit
def _moments(values, body, edge, size, EDGE: tl.constexpr):
    """A part's mean and its sum of squared deviations."""
    average = (tl.sum(values[0]) + (tl.sum(values[1]) if EDGE else 0.0)) / size
    spread = tl.sum(tl.where(body[1], (values[0] - average) * (values[0] - average), 0.0))
    if EDGE:
        spread += tl.sum(tl.where(edge[1], (values[1] - average) * (values[1] - average), 0.0))
    return average, spread


@triton.jit
def _of_channel(values, planes, plane, default):
    return default if values is None else load_wide(values + plane % planes.channels, True)


@triton.jit(do_not_specialize=["mean", "rstd", "running", "weight", "bias", "planes"])
def planes_forward(
    y, mean, rstd, running, x, weight, bias, eps, planes, cut, board,
    BLOCK: tl.constexpr, EDGE: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    ahead, behind = boards.turns(board)
    _, body_ahead, edge_ahead = _locate(planes, cut, ahead[0], ahead[1], ahead[2], BLOCK, EDGE)
    plane, body, edge = _locate(planes, cut, behind[0], behind[1], behind[2], BLOCK, EDGE)
    values_ahead, values = _load(x, body_ahead, edge_ahead, EDGE), _load_narrow(x, body, edge, EDGE)
    words = boards.look(board, behind, SLOTS)
    gain, offset = _of_channel(weight, planes, plane, 1.0), _of_channel(bias, planes, plane, 0.0)
    boards.post(board, ahead, _moments(values_ahead, body_ahead, edge_ahead, _sizes(cut, ahead[1]), EDGE))
    posted, is_missing = boards.wait(board, behind, words)
    if is_missing:
        for part in range(board.parts):
            _, its_body, its_edge = _locate(planes, cut, behind[0], part, behind[2], BLOCK, EDGE)
            moments = _moments(_load(x, its_body, its_edge, EDGE), its_body, its_edge, _sizes(cut, part), EDGE)
            posted = boards.replace(posted, part, moments)
        values = _load_narrow(x, body, edge, EDGE)  # so that it takes no registers above
    values = values[0].to(tl.float32), values[1]

    slot = tl.arange(0, SLOTS)
    sizes, n = tl.where(slot < board.parts, _sizes(cut, slot), 0.0), planes.members.to(tl.float32) * cut.pixels
    average = maths.divide(tl.sum(posted[0] * sizes), n)
    spread = tl.sum(posted[1] + (posted[0] - average) * ((posted[0] - average) * sizes))
    scale = inverse_deviation(maths.divide(spread, n), eps)
    tl.store(y + body[0], (values[0] - average) * (scale * gain) + offset, body[1])
    if EDGE:
        tl.store(y + edge[0], (values[1] - average) * (scale * gain) + offset, edge[1])
    if behind[2] & (behind[1] == 0):
        tl.store(mean + behind[0], average)
        tl.store(rstd + behind[0], scale)
        if running is not None:
            blend(running.mean, behind[0], True, average, running.momentum)
            blend(running.variance, behind[0], True, maths.divide(spread, n - 1), running.momentum)


@triton.jit
def _gradient_sums(dys, xs, average, scale, EDGE: tl.constexpr):
    """A part's sums of dy and of dy * x_hat."""
    plain, projected = tl.sum(dys[0]), tl.sum(dys[0] * (xs[0] - average))
    if EDGE:
        plain += tl.sum(dys[1])
        projected += tl.sum(dys[1] * (xs[1] - average))
    return plain, projected * scale


@triton.jit(do_not_specialize=["weight_sums", "bias_sums", "mean", "rstd", "weight", "planes"])
def planes_backward(
    dx, weight_sums, bias_sums, dy, x, mean, rstd, weight, planes, cut, board,
    BLOCK: tl.constexpr, EDGE: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """`weight_sums` and `bias_sums` are [images, pieces, channels]."""
    ahead, behind = boards.turns(board)
    plane_ahead, body_ahead, edge_ahead = _locate(planes, cut, ahead[0], ahead[1], ahead[2], BLOCK, EDGE)
    plane, body, edge = _locate(planes, cut, behind[0], behind[1], behind[2], BLOCK, EDGE)
    dys_ahead, xs_ahead = _load(dy, body_ahead, edge_ahead, EDGE), _load(x, body_ahead, edge_ahead, EDGE)
    dys, xs = _load(dy, body, edge, EDGE), _load(x, body, edge, EDGE)
    words = boards.look(board, behind, SLOTS)
    average, scale = load_wide(mean + behind[0], True), load_wide(rstd + behind[0], True)
    gain, gain_ahead = _of_channel(weight, planes, plane, 1.0), _of_channel(weight, planes, plane_ahead, 1.0)
    sums = _gradient_sums(dys_ahead, xs_ahead, load_wide(mean + ahead[0], True), load_wide(rstd + ahead[0], True), EDGE)
    boards.post(board, ahead, (sums[0] * gain_ahead, sums[1] * gain_ahead))
    row = plane_ahead // planes.channels * cut.pieces + ahead[1] % cut.pieces
    if weight_sums is not None:
        tl.store(weight_sums + row * planes.channels + plane_ahead % planes.channels, sums[1], ahead[2])
    if bias_sums is not None:
        tl.store(bias_sums + row * planes.channels + plane_ahead % planes.channels, sums[0], ahead[2])
    posted, is_missing = boards.wait(board, behind, words)
    if is_missing:
        for part in range(board.parts):
            its_plane, its_body, its_edge = _locate(planes, cut, behind[0], part, behind[2], BLOCK, EDGE)
            its_dys, its_xs = _load(dy, its_body, its_edge, EDGE), _load(x, its_body, its_edge, EDGE)
            its_sums = _gradient_sums(its_dys, its_xs, average, scale, EDGE)
            its_gain = _of_channel(weight, planes, its_plane, 1.0)
            posted = boards.replace(posted, part, (its_sums[0] * its_gain, its_sums[1] * its_gain))

    share = maths.divide(scale, planes.members.to(tl.float32) * cut.pixels)
    shift, slope = tl.sum(posted[0]) * share, tl.sum(posted[1]) * share * scale
    tl.store(dx + body[0], dys[0] * (gain * scale) - ((xs[0] - average) * slope + shift), body[1])
    if EDGE:
        tl.store(dx + edge[0], dys[1] * (gain * scale) - ((xs[1] - average) * slope + shift), edge[1])


class _Layout(NamedTuple):
    cut: _Cut
    block: int
    parts: int
    options: dict[str, int]  # the compiler's


def _layout(p: PlanBuilder, name: str, planes: Planes, out: TensorSpec, ins: tuple[TensorSpec, ...]) -> _Layout | None:
    """None if the call needs another kernel. An input may not be the result, since a part may be summed again."""
    pixels = out.numel // (planes.owners * planes.members)
    is_plain = all(each.aligned and each.operand_index != out.operand_index for each in ins) and out.aligned
    if out.dtype is torch.float64 or not SMALLEST <= pixels < 2**30 or not is_plain:
        return None
    features = dict(pixels=pixels, members=planes.members, numel=out.numel, dtype=out.dtype, ragged=pixels % 8 != 0)
    options = dict(p.config(name, {"thread_bytes": 64}, **features))
    per_thread, candidates = options.pop("thread_bytes") // (len(ins) * out.itemsize), []
    for warps in (4, 2, 1, 8):
        block = warps * p.hardware.warp_size * per_thread
        pieces = cdiv(pixels, block)
        if boards.fits(p, planes.owners, planes.members * pieces, warps):
            span = Multiple(cdiv(pixels, pieces * 8) * 8, 8)
            cut = _Cut(pixels if pixels % 8 == 0 else Opaque(pixels), span, Opaque(cdiv(pixels, span.value)))
            layout = _Layout(cut, block, planes.members * cdiv(pixels, span.value), {**options, "num_warps": warps})
            candidates.append((min(pixels / (pieces * block), 0.75), layout))  # the first whose lanes are mostly busy
    return max(candidates, key=lambda each: each[0])[1] if candidates else None


def _launch(
    p: PlanBuilder, label: str, kernel: Any, planes: Planes, layout: _Layout, inputs: int, *operands: Any
) -> None:
    cut, block, parts, options = layout
    itemsize = operands[0].itemsize
    grid, board, slots = boards.prepare(
        p, planes.owners, parts, cut.span.value * inputs * itemsize, options["num_warps"]
    )
    edge = 16 // itemsize if isinstance(cut.pixels, Opaque) else 0
    p.launch(kernel, grid, *operands, planes, cut, board, block, edge, slots, label=label, **options)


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
    if layout := _layout(p, "norm_planes", planes, results[0], (x,)):
        _launch(p, label, planes_forward, planes, layout, 1, *results, running, x, *affine, eps)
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
    dx, *totals = gradients
    layout = dx and _layout(p, "norm_planes_backward", planes, dx, (dy, x))
    if not layout:
        return False
    rows, wanted = planes.owners * layout.parts // planes.channels, sum(each is not None for each in totals)
    sums = [each and p.empty((rows, planes.channels), torch.float32) for each in totals]
    _launch(p, label, planes_backward, planes, layout, 2, dx, *sums, dy, x, *saved, weight)
    grid = (cdiv(planes.channels, 16), wanted)
    p.launch(column_totals, grid, *totals, *sums, rows, planes.channels, 256, 16, label="norm")
    return True
