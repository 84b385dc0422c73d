"""The softmax's statistics in the epilogue of the output layer's matmul, so that no kernel reads the logits.

Each tile leaves its rows' partial statistics, and a second kernel merges them as an online softmax does.

For the backward pass a tile can store `exp(z - shift)` in place of the logits `z`. With `total` the sum of a row of
those, the gradient of a token's log-probability is `onehot - p = -(exp(z - shift) - total * onehot) / total`. The merge
writes the one element that `onehot` changes. The division is by a factor for each token, and so moves out of the
gradients' matmuls onto their small operands.

A tile does not know its rows' maxima. But the dtype has float32's range, so any shift near one will do, and a first
kernel takes the target's logit. Only a token with a loss above 40 is shifted by its maximum: a tile uses its own, and
the merge rescales that row.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv
from flag_gems.engines.maths import fast_exp
from flag_gems.fused.binding import forward_only
from flag_gems.fused.loss import reference
from flag_gems.fused.loss.logits import LOWEST, load_label, weighted
from flag_gems.fused.loss.statistics import NO_LABEL, STATISTICS, empty_statistics
from flag_gems.fused.matmul.fused_gemm import (
    DTYPES,
    PORTABLE,
    FusedGemm,
    Launcher,
    Matrix,
    matrix,
    result_shape,
    store_block,
)
from flag_gems.fused.rows import one_each, writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import INDICES
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec
_HEADROOM, _MARGIN = tl.constexpr(reference.HEADROOM), tl.constexpr(reference.MARGIN)
# A tile's partials, with `d = z - peak`: max(z), sum(exp(d)), and with details sum(exp(d) * d), sum(exp(2 d)), sum(z)
# and where in the tile the peak is.
_PEAK, _TOTAL, _MOMENT, _SQUARES, _SUM, _PLACE = map(tl.constexpr, range(6))
_ROWS = 16  # that a program merges


class Operands(NamedTuple):
    partials: Opaque  # [tiles, 2 or 6, rows]
    picked: Opaque  # each row's logit of its target
    floors: Opaque  # each row's least shift
    target: Opaque
    scale: Number
    powers: Matrix | bool
    DETAILS: Constant
    KEEPS: Constant


@triton.jit
def gems_least_shifts(operands, x, weight, x_strides, weight_strides, ignore_index, N, K, BLOCK: tl.constexpr):
    """The target's logit, less a margin for its rounding. That of an ignored token is infinite, for a row of zeros."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(operands.target + row).to(tl.int64)
    counted = (label != ignore_index) & (label >= 0) & (label < N)
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK).to(tl.int64)
        left = tl.load(x + row * x_strides[0] + k * x_strides[1], k < K, 0.0)
        right = tl.load(weight + label * weight_strides[0] + k * weight_strides[1], (k < K) & counted, 0.0)
        products += left.to(tl.float32) * right.to(tl.float32)
    logit = tl.sum(products) * operands.scale.to(tl.float32)
    tl.store(operands.floors + row, tl.where(counted, logit - tl.abs(logit) * _MARGIN, -LOWEST))


@triton.jit
def _shift_of(peak, floor):
    return tl.where(peak > floor + _HEADROOM, peak, floor)


@triton.jit
def _partials(operands, tile, rows, M):
    return operands.partials + tile.to(tl.int64) * (6 if operands.DETAILS else 2) * M + rows


@triton.jit
def _tile_statistics(results, inputs, operands, block):
    rows, columns, M = block.rows, block.columns[None, :], block.M.to(tl.int64)
    exists, is_class = rows < M, columns < block.N
    label = tl.load(operands.target + rows, exists, -1).to(tl.int32)
    floor = tl.load(operands.floors + rows, exists, 0.0) if operands.KEEPS else 0.0
    logits, scale = results[0].to(tl.float32), operands.scale.to(tl.float32)  # 0 beyond the last class
    z = logits * scale + tl.where(is_class, 0.0, LOWEST)
    peak = tl.max(z, 1)
    gaps = z - tl.where(peak == LOWEST, 0.0, peak)[:, None]
    powers = fast_exp(gaps)
    partials, first = _partials(operands, block.number, rows, M), block.number * z.shape[1]
    tl.store(partials + _PEAK * M, peak, exists)
    tl.store(partials + _TOTAL * M, tl.sum(powers, 1), exists)
    is_here = exists & (label >= first) & (label < first + z.shape[1])
    tl.store(operands.picked + rows, tl.max(tl.where(columns == label[:, None], z, LOWEST), 1), is_here)
    if operands.DETAILS:
        tl.store(partials + _MOMENT * M, tl.sum(powers * tl.maximum(gaps, -1e30), 1), exists)
        tl.store(partials + _SQUARES * M, tl.sum(powers * powers, 1), exists)
        tl.store(partials + _SUM * M, tl.sum(logits, 1) * scale, exists)
        place = tl.min(tl.where(z < peak[:, None], z.shape[1], columns - first), 1)
        tl.store(partials + _PLACE * M, place.to(tl.float32), exists)
    if operands.KEEPS:
        store_block(operands.powers, block, powers * fast_exp(peak - _shift_of(peak, floor))[:, None])


@triton.jit
def _rescale(operands, rows, exists, label, floor, shift, M, N, WIDTH: tl.constexpr):
    """Gives every tile of these rows the row's shift. It leaves out the target's element, which is written anew."""
    for tile in range(tl.cdiv(N, WIDTH)):
        peak = tl.load(_partials(operands, tl.cast(tile, tl.int32), rows, M) + _PEAK * M, exists, 0.0)
        own = _shift_of(peak, floor)
        columns = (tile * WIDTH + tl.arange(0, WIDTH))[None, :]
        pointers = (operands.powers.data + rows * operands.powers.pitch)[:, None] + columns
        mask = (exists & (own < shift))[:, None] & (columns < N) & (columns != label[:, None])
        tl.store(pointers, tl.load(pointers, mask).to(tl.float32) * tl.exp(own - shift)[:, None], mask)


@triton.jit(debug=True)
def gems_merge_statistics(
    stats, top, factors, operands, target, ignore_index, M, N,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    M, tiles = M.to(tl.int64), tl.cdiv(N, WIDTH)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = rows < M
    label, counted = load_label(target, rows, exists, ignore_index, N)
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    for start in range(0, tiles, TILES):
        tile = (start + tl.arange(0, TILES))[:, None]
        peaks = tl.load(_partials(operands, tile, rows[None, :], M), (tile < tiles) & exists[None, :], LOWEST)
        peak = tl.maximum(peak, tl.max(peaks, 0))
    total, moment, squares, logit_sum = (tl.zeros((ROWS,), tl.float32),) * 4
    place = tl.full((ROWS,), 2**31 - 1, tl.int32)
    for start in range(0, tiles, TILES):
        tile = (start + tl.arange(0, TILES))[:, None]
        partials, mask = _partials(operands, tile, rows[None, :], M), (tile < tiles) & exists[None, :]
        gaps, totals = tl.load(partials, mask, LOWEST) - peak[None, :], tl.load(partials + _TOTAL * M, mask, 0.0)
        decay = tl.exp(gaps)
        total += tl.sum(decay * totals, 0)
        if operands.DETAILS:
            moment += tl.sum(weighted(decay, tl.load(partials + _MOMENT * M, mask, 0.0) + gaps * totals), 0)
            squares += tl.sum(decay * decay * tl.load(partials + _SQUARES * M, mask, 0.0), 0)
            logit_sum += tl.sum(tl.load(partials + _SUM * M, mask, 0.0), 0)
            places = tile * WIDTH + tl.load(partials + _PLACE * M, mask, 0.0).to(tl.int32)
            place = tl.minimum(place, tl.min(tl.where(gaps < 0, 2**31 - 1, places), 0))
    picked, log_total = tl.load(operands.picked + rows, counted, 0.0) - peak, tl.log(total)
    details = (log_total - moment / total, logit_sum / N, tl.log(squares) - 2.0 * log_total)
    if not operands.DETAILS:
        details = (moment,) * 3
    results = (picked - log_total, details[0], peak + log_total, details[1], details[2], peak, log_total)
    for i in tl.static_range(7):
        tl.store(stats + i * M + rows, tl.where(counted, results[i], 0.0), exists)
    tl.store(top + rows, tl.where(counted & operands.DETAILS, place, -1), exists)
    if operands.KEEPS:
        floor = tl.load(operands.floors + rows, exists, 0.0)
        shift = _shift_of(peak, floor)
        if tl.max((shift > floor).to(tl.int32)) != 0:
            _rescale(operands, rows, exists, label, floor, shift, M, N, WIDTH)
        growth = tl.exp(peak - shift)
        others = (total - tl.exp(picked)) * growth
        rounded = others.to(operands.powers.data.dtype.element_ty).to(tl.float32)
        tl.store(operands.powers.data + rows * operands.powers.pitch + label, -rounded, counted)
        # The target's element is the gradient's largest, so the factor makes up for its rounding.
        factor = -operands.scale.to(tl.float32) / (total * growth) * tl.where(rounded > 0, others / rounded, 1.0)
        tl.store(factors + rows, tl.where(counted, factor, 0.0), exists)


@op(
    "flag_gems::head_statistics(Tensor x, Tensor weight, Tensor target, int? ignore_index, float scale, bool details,"
    " Tensor(a!)? powers) -> (Tensor, Tensor, Tensor)",
    reference=reference.head_statistics,
    name="head_statistics",
    dtypes=DTYPES,
    checks_own_dtypes=True,
    opinfos=[],
)
def plan_statistics(
    p: PlanBuilder, x: Spec, weight: Spec, target: Spec, ignore_index: int | None, scale: Number, details: bool,
    powers: Spec | None, *, launcher: Launcher = PORTABLE,
) -> tuple[Spec, Spec, Spec]:  # fmt: skip
    """`stats`, the top tokens, and the factors: `factors[:, None] * powers` is the log-probabilities' gradient.

    Without `details`, the top tokens are -1, and of `stats` only the log-probability and the logsumexp's are not 0.
    """
    valid(weight.ndim == 2 and weight.shape[0] > 0, "the weight must be a matrix with a row for each class")
    m, n = result_shape(x, weight.transpose(0, 1))
    valid(target.shape == (m,) and target.dtype in INDICES, "the target must be one class index a token")
    if powers:
        valid(powers.shape == (m, n) and powers.dtype is x.dtype, "`powers` must be like the logits")
        writes(p, powers)
    stats, top = p.empty((len(STATISTICS), m), torch.float32), p.empty((m,), torch.int64)
    factors = p.empty((m if powers else 0,), torch.float32)
    operands = Operands(
        partials=Opaque(p.empty((cdiv(n, launcher.block_n), 6 if details else 2, m), torch.float32)),
        picked=Opaque(p.empty((m,), torch.float32)),
        floors=Opaque(p.empty((m if powers else 0,), torch.float32)),
        target=Opaque(contiguous(p, target)),
        scale=scale.as_float(),
        powers=matrix(powers) if powers else False,
        DETAILS=constant(details),
        KEEPS=constant(powers is not None),
    )
    ignored = Int64(NO_LABEL if ignore_index is None else ignore_index)
    if powers:
        p.launch(
            gems_least_shifts, m, operands=operands, x=x, weight=weight, x_strides=x.strides,
            weight_strides=weight.strides, ignore_index=ignored, N=n, K=x.shape[1], BLOCK=1024,
        )  # fmt: skip
    launcher.launch(p, FusedGemm("head", x, (weight.transpose(0, 1),), _tile_statistics, operands))
    p.launch(
        gems_merge_statistics, cdiv(m, _ROWS), stats=stats, top=top, factors=factors, operands=operands,
        target=one_each(target), ignore_index=ignored, M=Opaque(m), N=n, WIDTH=launcher.block_n, ROWS=_ROWS, TILES=64,
    )  # fmt: skip
    return stats, top, factors


def _fake(x: Tensor, weight: Tensor, target: Tensor, *rest: Any) -> Any:
    return *empty_statistics(x, target), x.new_empty(0 if rest[-1] is None else target.shape, dtype=torch.float32)


head_statistics = forward_only("head_statistics", _fake)
