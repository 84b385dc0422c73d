"""Statistics of the softmax of a chunk of logits, in one pass by online softmax, and their gradient.

With `p = softmax(z)` and the entropy `H`, the gradients of a token's log-probability, of `H` and of the logsumexp with
respect to the logits `z` are `onehot - p`, `-p * (log p + H)` and `p`. A program takes one token.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import elementwise
from flag_gems.fused.binding import forward_only
from flag_gems.fused.loss import reference
from flag_gems.fused.loss.logits import (
    LOWEST,
    load_label,
    load_logits,
    pointers,
    row_config,
    through_transform,
    transform_of,
    weighted,
)
from flag_gems.fused.rows import as_rows, one_each, row_start, writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec

Spec = TensorSpec
# The rows of `stats`. The last two add up to the logsumexp, and apart keep the precision that large logits would cost.
STATISTICS = ("log_probs", "entropy", "logsumexp", "mean_logits", "log_sum_sq_probs", "peak", "log_total")
DECLARATION: dict[str, Any] = dict(name="fused_linear_log_probs", dtypes=FLOATS, opinfos=[])
NO_LABEL = -(2**63)


@triton.jit(debug=True)
def gems_log_probs(stats, top, logits, target, ignore_index, transform, classes, BLOCK: tl.constexpr):
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    label, counted = load_label(target, row, row < rows, ignore_index, classes)
    vector = tl.arange(0, BLOCK // 8) * 8  # each keeps statistics of its own until the end
    peaks = tl.full((BLOCK // 8,), LOWEST, COMPUTE)
    totals, sums, squares = tl.zeros_like(peaks), tl.zeros_like(peaks), tl.zeros_like(peaks)
    moments, places = tl.zeros_like(peaks), vector  # sum(exp(x - peak) * (x - peak)), and where the peak is
    for start in range(0, tl.where(counted, classes, 0), BLOCK):
        col = start + vector[:, None] + tl.arange(0, 8)[None, :]
        x = load_logits(pointers(logits, row, col), col < classes, transform, COMPUTE)
        new_peaks = tl.maximum(peaks, tl.max(x, 1))
        places = tl.where(new_peaks > peaks, start + vector, places)
        shift = tl.where(new_peaks == LOWEST, 0.0, new_peaks)
        decay, powers = tl.exp(peaks - shift), tl.exp(x - shift[:, None])
        moments = weighted(decay, moments + (peaks - shift) * totals) + tl.sum(weighted(powers, x - shift[:, None]), 1)
        totals = totals * decay + tl.sum(powers, 1)
        squares = squares * decay * decay + tl.sum(powers * powers, 1)
        sums += tl.sum(tl.where(col < classes, x, 0.0), 1)
        peaks = new_peaks
    peak = tl.max(peaks)
    decay = tl.exp(peaks - peak)
    total = tl.sum(totals * decay)
    log_total = tl.log(total)
    results = (
        load_logits(pointers(logits, row, label), counted, transform, COMPUTE) - peak - log_total,
        log_total - tl.sum(weighted(decay, moments + (peaks - peak) * totals)) / total,
        peak + log_total,
        tl.sum(sums) / tl.cast(classes, COMPUTE),
        tl.log(tl.sum(squares * decay * decay)) - 2.0 * log_total,
        peak,
        log_total,
    )
    for i in tl.static_range(7):
        tl.store(stats + i * rows + row, tl.where(counted, results[i], 0.0))
    place = tl.min(tl.where(peaks < peak, classes, places))
    near = place + tl.arange(0, 8)
    last = load_logits(pointers(logits, row, near), near < classes, transform, COMPUTE)
    tl.store(top + row, tl.where(counted, tl.min(tl.where(last < tl.max(last), classes, near)), -1))


@triton.jit
def gems_log_probs_backward(logits, grads, stats, target, first_class, transform, classes, BLOCK: tl.constexpr):
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    of_log_prob, of_entropy = tl.load(grads + row), tl.load(grads + rows + row)
    of_logsumexp = tl.load(grads + 2 * rows + row)
    counted = (of_log_prob != 0) | (of_entropy != 0) | (of_logsumexp != 0)
    slope = of_logsumexp - of_log_prob - of_entropy * tl.load(stats + rows + row)
    peak, log_total = tl.load(stats + 5 * rows + row), tl.load(stats + 6 * rows + row)
    label = (tl.load(row_start(target, row)) - first_class).to(tl.int32)
    for start in range(0, classes, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = load_logits(pointers(logits, row, col), (col < classes) & counted, transform, COMPUTE)
        log_p = x - peak - log_total
        gradient = weighted(tl.exp(log_p), slope - of_entropy * log_p) + tl.where(col == label, of_log_prob, 0.0)
        gradient = tl.where(counted, through_transform(gradient, x, transform), 0.0)
        tl.store(pointers(logits, row, col), gradient, col < classes)


@op(
    "flag_gems::_chunk_statistics(Tensor logits, Tensor target, int? ignore_index, float scale, float? cap)"
    " -> (Tensor, Tensor)",
    reference=reference.chunk_statistics,
    **DECLARATION,
)
def plan_chunk(
    p: PlanBuilder, logits: Spec, target: Spec, ignore_index: int | None, scale: Number, cap: Number | None
) -> tuple[Spec, Spec]:
    """`stats` and the top tokens."""
    config, (rows, classes) = row_config(p, logits), logits.shape
    valid(target.shape == (rows,) and target.dtype in INDICES, "the target must be one class index a token")
    stats, top = p.empty((len(STATISTICS), rows), compute_type(logits.dtype)), p.empty((rows,), torch.int64)
    p.launch(
        gems_log_probs, rows, stats=stats, top=top, logits=as_rows(logits), target=one_each(target), classes=classes,
        ignore_index=Int64(NO_LABEL if ignore_index is None else ignore_index), transform=transform_of(scale, cap),
        **config,
    )  # fmt: skip
    return stats, top


@op(
    "flag_gems::_chunk_statistics_backward(Tensor(a!) logits, Tensor grads, Tensor stats, Tensor target,"
    " int first_class, float scale, float? cap) -> ()",
    reference=reference.chunk_statistics_backward,
    **DECLARATION,
)
def plan_chunk_backward(
    p: PlanBuilder, logits: Spec, grads: Spec, stats: Spec, target: Spec, first: int,
    scale: Number, cap: Number | None,
) -> None:  # fmt: skip
    """The logits of the classes from `first` on become their gradient. `grads` is that of the first three `stats`."""
    config, (rows, classes) = row_config(p, logits), logits.shape
    valid((grads.shape, stats.shape, target.shape) == ((3, rows), (len(STATISTICS), rows), (rows,)), "sizes differ")
    writes(p, logits)
    p.launch(
        gems_log_probs_backward, rows, logits=as_rows(logits), target=one_each(target),
        grads=Opaque(elementwise.contiguous(p, grads)), stats=Opaque(elementwise.contiguous(p, stats)),
        first_class=Opaque(first), transform=transform_of(scale, cap), classes=classes, **config,
    )  # fmt: skip


def empty_statistics(logits: Tensor, target: Tensor, *rest: Any) -> Any:
    stats = logits.new_empty((len(STATISTICS), *target.shape), dtype=compute_type(logits.dtype))
    return stats, target.new_empty(target.shape, dtype=torch.int64)


chunk_statistics = forward_only("_chunk_statistics", empty_statistics)
chunk_statistics_backward = forward_only("_chunk_statistics_backward")
