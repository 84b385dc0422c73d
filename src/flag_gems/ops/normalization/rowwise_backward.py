"""The backward kernel of layer and RMS norm. With x_hat = (x - mean) * rstd and g = dy * weight:

    dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat))        RMS norm has no mean(g)
    dweight = sum over rows of dy * x_hat,  dbias = sum over rows of dy

The kernel is persistent: a program loops over tiles of rows, writes their dx, and keeps partial dweight and dbias in
registers. A second launch adds up the partial sums, so there are no atomics and the result is deterministic.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.layout import cdiv
from flag_gems.ops.normalization.parameters import Parameter, load_wide
from flag_gems.ops.normalization.rowwise import (
    Rows,
    aligned_like_rows,
    load_pieces,
    row_starts,
    sum_parameter_gradients,
    tiling,
)
from flag_gems.runtime.adapters.triton_private import constexpr_function
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

# A row fits up to 8,192 elements, or 4,096 of float64. A program also keeps each column's weight and two running sums.
_LONGEST = 16384


class _Tile(NamedTuple):
    """As in rowwise.py."""

    ROWS: Constant
    BLOCK: Constant
    PIECES: Constant


@triton.jit(do_not_specialize=["count", "mean", "rstd"])
def rows_backward(
    dx, weight_sums, bias_sums, dy, x, mean, rstd, weight, row_sums, count, length,
    shape, STAGES: tl.constexpr, PHASES: tl.constexpr,
):  # fmt: skip
    """Programs along axis 0 stride over the rows, and each stores one row of `weight_sums` and `bias_sums`.

    Rows that do not fit are cut along axis 1. Their sums of g and of g * x_hat are then given: `row_sums`, [2, count].

    PHASES > 1 keeps vector loads for contiguous rows of odd length. It is the number of elements in a vector, so every
    PHASES-th row has the same misalignment. A program takes only such rows, and starts `shift` elements before each.
    """
    ROWS: tl.constexpr = shape.ROWS
    BLOCK: tl.constexpr = shape.BLOCK
    PIECES: tl.constexpr = shape.PIECES
    if PHASES > 1:
        shift = tl.program_id(0) % PHASES * length % PHASES
        first, left = -shift, shift + length
    else:
        first, shift = tl.program_id(1).to(tl.int64) * (BLOCK * PIECES), 0
        left = tl.minimum(length - first, BLOCK * PIECES).to(tl.int32)
    wide: tl.constexpr = tl.float64 if x.data.dtype.element_ty == tl.float64 else tl.float32
    if weight is not None:
        weights = ()
        for i in tl.static_range(PIECES):
            columns = tl.broadcast_to(i * BLOCK + tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
            weights += (load_wide(weight + first + columns, (columns >= shift) & (columns < left)),)
    dweight, dbias = (), ()
    for _ in tl.static_range(PIECES):
        dweight += (tl.zeros((ROWS, BLOCK), wide),)
        dbias += (tl.zeros((ROWS, BLOCK), wide),)
    inverse_length = maths.divide(tl.cast(1, wide), tl.cast(length, wide))

    tiles = tl.cdiv(count, ROWS * PHASES) * PHASES
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        index = (tl.cast(tile // PHASES, tl.int64) * ROWS + tl.arange(0, ROWS)) * PHASES + tile % PHASES
        row = index[:, None]
        present = row < count
        if PHASES > 1:
            origin = row * length // PHASES * PHASES
            xs = _load_shifted(x.data + origin, present, shift, left, BLOCK, PIECES, PHASES)
            dys = _load_shifted(dy.data + origin, present, shift, left, BLOCK, PIECES, PHASES)
        else:
            origin = row * length + first
            xs = load_pieces(row_starts(x, row) + first, present, left, BLOCK, PIECES)
            dys = load_pieces(row_starts(dy, row) + first, present, left, BLOCK, PIECES)
        scale = _of_rows(rstd, index, count)
        if mean is not None:
            average = _of_rows(mean, index, count)
        x_hats, gs, next_dweight, next_dbias = (), (), (), ()
        for i in tl.static_range(PIECES):
            x_hats += ((xs[i] if mean is None else xs[i] - average) * scale,)
            gs += (dys[i] if weight is None else dys[i] * weights[i],)
            next_dweight += (dweight[i] + dys[i] * x_hats[i],)
            next_dbias += (dbias[i] + dys[i],)
        dweight, dbias = next_dweight, next_dbias
        if dx is not None:
            if row_sums is None:
                sum_g, sum_g_xhat = _row_sums(gs, x_hats, mean is not None)
            else:
                sum_g, sum_g_xhat = _of_rows(row_sums, index, count), _of_rows(row_sums + count, index, count)
            for i in tl.static_range(PIECES):
                column = i * BLOCK + tl.arange(0, BLOCK)[None, :]
                value = gs[i] - x_hats[i] * (sum_g_xhat * inverse_length)
                if mean is not None:
                    value -= sum_g * inverse_length
                whole = (column >= tl.cdiv(shift, PHASES) * PHASES) & (column < left // PHASES * PHASES)
                tl.store(dx + origin + column, value * scale, present & (whole if PHASES > 1 else column < left))
                if PHASES > 1 and _has_edge(i, PIECES):
                    tl.store(
                        dx + origin + column, value * scale, present & ~whole & (column >= shift) & (column < left)
                    )

    for i in tl.static_range(PIECES):
        own = i * BLOCK + tl.arange(0, BLOCK)
        at = tl.program_id(0).to(tl.int64) * length + first + own
        if weight_sums is not None:
            tl.store(weight_sums + at, _add_rows(dweight[i]), (own >= shift) & (own < left))
        if bias_sums is not None:
            tl.store(bias_sums + at, _add_rows(dbias[i]), (own >= shift) & (own < left))


@constexpr_function
def _has_edge(piece, pieces):
    return piece == 0 or piece >= pieces - 2


@triton.jit
def _load_shifted(start, present, low, high, BLOCK: tl.constexpr, PIECES: tl.constexpr, VECTOR: tl.constexpr):
    """As `load_pieces` of the columns from `low` to `high`, in whole vectors."""
    loaded, pieces = load_pieces(start, present, tl.cdiv(high, VECTOR) * VECTOR, BLOCK, PIECES), ()
    for i in tl.static_range(PIECES):
        column = i * BLOCK + tl.arange(0, BLOCK)[None, :]
        pieces += (tl.where((column >= low) & (column < high), loaded[i], 0.0) if _has_edge(i, PIECES) else loaded[i],)
    return pieces


@triton.jit
def _add_rows(tile):
    """`tl.sum(tile, 0)`. Across warps that goes through shared memory with all of a warp's lanes in one bank."""
    if tile.shape[0] == 2 or tile.shape[0] == 4:
        even, odd = tl.split(tl.reshape(tl.trans(tile), (tile.shape[1], tile.shape[0] // 2, 2)))
        if tile.shape[0] == 2:
            return tl.reshape(even + odd, (tile.shape[1],))
        else:
            upper, lower = tl.split(even + odd)
            return upper + lower
    else:
        return tl.sum(tile, 0)


@triton.jit
def _of_rows(values, index, count):
    return load_wide(values + index, index < count)[:, None]


@triton.jit
def _add_pairs(a0, a1, b0, b1):
    return a0 + b0, a1 + b1


@triton.jit
def _row_sums(gs, x_hats, BOTH: tl.constexpr):
    sum_g, sum_g_xhat = gs[0], gs[0] * x_hats[0]
    for i in tl.static_range(1, len(gs)):
        sum_g += gs[i]
        sum_g_xhat += gs[i] * x_hats[i]
    if BOTH:  # in one reduction, which halves the barriers
        sum_g, sum_g_xhat = tl.reduce((sum_g, sum_g_xhat), 1, _add_pairs, keep_dims=True)
    else:
        sum_g_xhat = tl.sum(sum_g_xhat, 1, keep_dims=True)
    return sum_g, sum_g_xhat


def fits(length: int, itemsize: int) -> bool:
    return length * max(itemsize // 2, 2) <= _LONGEST


def differentiate(
    p: PlanBuilder,
    label: str,
    gradients: tuple[Parameter, Parameter, Parameter],
    dy: Rows,
    x: Rows,
    saved: tuple[Parameter, TensorSpec],
    weight: Parameter,
    row_sums: Parameter = None,
) -> None:
    """Fill those of the contiguous dx, dweight and dbias that are given. `saved` are the forward's mean and rstd.

    For rows that `fits` rejects, dx needs `row_sums`: see `rows_backward`.
    """
    dx, dweight, dbias = gradients
    totals, (mean, rstd) = (dweight, dbias), saved
    count, dtype = rstd.numel, x.data.dtype
    length, wanted = x.data.numel // count, sum(each is not None for each in totals)
    held = length if fits(length, dtype.itemsize) else 2048
    default = {"per_thread": 16, "least_warps": 4, "resident": 10240, "stages": 3}
    features = dict(length=length, rows=count, dtype=dtype, sums=wanted, ragged=length % 8 != 0)
    config = p.config("norm_rows_backward", default, **features)
    phases, vector = 1, 16 // dtype.itemsize
    if length % 8 and length > 512 and count >= 2 * vector and fits(length + vector, dtype.itemsize):
        if all(each.aligned and each.is_contiguous() for each in (x.data, dy.data, dx) if each):
            phases, held = vector, cdiv(length + vector - 1, 8) * 8
    tile = tiling(p, held, 1 if held % 8 else vector, config["per_thread"], config["least_warps"])
    tiles, cuts = cdiv(count, tile["ROWS"] * phases) * phases, cdiv(length, held)
    elements = tile["ROWS"] * tile["BLOCK"] * tile["PIECES"]
    # All programs must be resident at once, and each element of a tile takes six or seven registers.
    per_sm = max(config["resident"] // max(elements, 2560), 1)
    # A program's sums cost as much traffic as three of its rows.
    programs = min(cdiv(p.hardware.sm_count * per_sm, cuts), tiles, cdiv(count, 4)) if wanted else tiles
    programs = cdiv(tiles // phases, cdiv(tiles // phases, max(programs // phases, 1))) * phases
    buffer = 2 * elements * dtype.itemsize * per_sm
    stages = min(config["stages"], 1 + p.hardware.shared_memory * 7 // 8 // buffer) if wanted else 1
    weight_sums, bias_sums = (each and p.empty((programs, length), compute_type(dtype)) for each in totals)
    shape = _Tile(constant(tile["ROWS"]), constant(tile["BLOCK"]), constant(tile["PIECES"]))
    (hinted,) = aligned_like_rows((weight,), 1 if length % 8 else vector)
    p.launch(
        rows_backward, (programs, cuts), dx=dx, weight_sums=weight_sums, bias_sums=bias_sums, dy=dy, x=x, mean=mean,
        rstd=rstd, weight=hinted, row_sums=row_sums, count=count, length=length,
        shape=shape, STAGES=stages, PHASES=phases, label=label, num_warps=tile["num_warps"],
    )  # fmt: skip
    sum_parameter_gradients(p, dweight, dbias, weight_sums, bias_sums)
