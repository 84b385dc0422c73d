"""Cross entropy by online softmax (Milakov and Gimelshein, 2018). A program takes one long row, or a tile of rows.

A row's loss is `sum(q * (logsumexp(x) - x))` and its gradient `softmax(x) * sum(q) - q`, where `q` is the smoothed
and weighted target. `stats` is (3, rows): the maximum, the sum of `exp(x - maximum)`, and `sum(q)`.
`parts` is (2, rows): the loss, and what the row adds to the divisor of the mean.
"""

import triton
import triton.language as tl

from flag_gems.engines.indexing import offsets
from flag_gems.fused.loss.logits import LOWEST, load_label, load_logits, online_softmax_step, through_transform
from flag_gems.fused.rows import row_start, tile


@triton.jit
def _load_scale(grad, divisor, row, mask, COMPUTE: tl.constexpr):
    scale = tl.full(row.shape, 1.0, COMPUTE)
    if grad is not None:
        scale = tl.load(row_start(grad, row), mask, 0.0).to(COMPUTE)
    if divisor is not None:
        scale = scale / tl.load(divisor)
    return scale


@triton.jit
def _store_gradient(target, source, col, mask, transform, terms):
    label, counted, peak, slope, spread, hit = terms
    x = load_logits(source, mask & counted, transform, peak.dtype)
    gradient = tl.exp(x - peak) * slope - tl.where(col == label, hit + spread, spread)
    tl.store(target, tl.where(counted, through_transform(gradient, x, transform), 0.0), mask)


@triton.jit(debug=True)
def gems_cross_entropy_rows(
    parts,
    stats,
    grad_x,
    x,
    target,
    grad,
    divisor,
    ignore_index,
    smoothing,
    transform,
    shape,
    RAGGED: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One long contiguous row a program: its loss if there are `parts`, its gradient if there is `grad_x`, or both.

    A RAGGED row is an aligned body, which keeps its wide accesses, and up to seven elements at each end.
    """
    rows, classes = shape.rows, shape.cols
    row = tl.program_id(0).to(tl.int64)
    label, counted = load_label(target, row, row < rows, ignore_index, classes)
    first = offsets(row, x.shape, x.strides)
    if RAGGED:
        source = x.data + (first + 7) // 8 * 8
        head = tl.minimum((-first & 7).to(tl.int32), classes)
        body = (classes - head) // 8 * 8
        edge = tl.arange(0, 16)[None, :]
        edge_col = tl.where(edge < 8, edge, head + body + edge - 8)
        edge_mask = tl.where(edge < 8, edge < head, edge_col < classes)
    else:
        source, head, body = x.data + first, 0, classes
    lane = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]  # a thread's vector is the second axis
    epsilon = 0.0 if smoothing is None else tl.cast(smoothing, COMPUTE)

    if parts is not None:
        picked = load_logits(x.data + first + label, counted, transform, COMPUTE)
        peaks = tl.full((BLOCK // 8,), LOWEST, COMPUTE)
        totals, sums = tl.zeros_like(peaks), tl.zeros_like(peaks)
        for start in range(0, tl.where(counted, body, 0), BLOCK):
            values = load_logits(source + start + lane, start + lane < body, transform, COMPUTE)
            peaks, totals = online_softmax_step(peaks, totals, values)
            sums += tl.sum(tl.where(start + lane < body, values, 0.0), 1)
        peak, logit_sum = tl.max(peaks), tl.sum(sums)
        if RAGGED:
            ends = load_logits(x.data + first + edge_col, edge_mask & counted, transform, COMPUTE)
            peak = tl.maximum(peak, tl.max(ends))
            total = tl.sum(totals * tl.exp(peaks - peak)) + tl.sum(tl.exp(ends - peak))
            logit_sum += tl.sum(tl.where(edge_mask, ends, 0.0))
        else:
            total = tl.sum(totals * tl.exp(peaks - peak))
        loss = peak - picked
        if smoothing is not None:
            loss = loss * (1.0 - epsilon) + (peak - logit_sum / tl.cast(classes, COMPUTE)) * epsilon
        tl.store(parts + row, tl.where(counted, loss + tl.log(total), 0.0))
        tl.store(parts + rows + row, counted.to(COMPUTE))
        if stats is not None:
            tl.store(stats + row, tl.where(counted, peak, 0.0))
            tl.store(stats + rows + row, tl.where(counted, total, 1.0))
            tl.store(stats + rows + rows + row, counted.to(COMPUTE))
    else:
        peak, total = tl.load(stats + row), tl.load(stats + rows + row)

    if grad_x is not None:
        tl.debug_barrier()  # `grad_x` may be `x`
        scale = _load_scale(grad, divisor, row, row < rows, COMPUTE)
        terms = (
            label,
            counted,
            peak,
            scale / total,
            scale * epsilon / tl.cast(classes, COMPUTE),
            scale * (1.0 - epsilon),
        )
        grad_first = offsets(row, grad_x.shape, grad_x.strides)
        if RAGGED:
            _store_gradient(
                grad_x.data + grad_first + edge_col, x.data + first + edge_col, edge_col, edge_mask, transform, terms
            )
            grad_first = (grad_first + 7) // 8 * 8
        blocks = tl.cdiv(body, BLOCK)
        for block in range(blocks):  # from the end, which is the likeliest to be in the cache still
            col = (blocks - 1 - block) * BLOCK + lane
            _store_gradient(grad_x.data + grad_first + col, source + col, head + col, col < body, transform, terms)


@triton.jit
def _load_target(target, weight, label, row, col, mask, smoothing, classes, COMPUTE: tl.constexpr):
    if target.data.dtype.element_ty.is_floating():
        q = tl.load(tile(target, row, col), mask, 0.0).to(COMPUTE)
    else:
        q = (col[None, :] == label[:, None]).to(COMPUTE)
    if smoothing is not None:
        q = q * (1.0 - tl.cast(smoothing, COMPUTE)) + tl.cast(smoothing, COMPUTE) / tl.cast(classes, COMPUTE)
    if weight is not None:
        q *= tl.load(weight + col, col < classes, 0.0).to(COMPUTE)[None, :]
    return tl.where(mask, q, 0.0)


@triton.jit(debug=True)
def gems_cross_entropy_tiles(
    parts,
    stats,
    grad_x,
    x,
    target,
    grad,
    divisor,
    ignore_index,
    smoothing,
    transform,
    shape,
    weight,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The same for any strides, few classes, class weights and probabilities as targets."""
    rows, classes = shape.rows, shape.cols
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = row < rows
    if target.data.dtype.element_ty.is_floating():
        label, counted, count = row, exists, exists.to(COMPUTE)
    else:
        label, counted = load_label(target, row, exists, ignore_index, classes)
        count = counted.to(COMPUTE) if weight is None else tl.load(weight + label, counted, 0.0).to(COMPUTE)

    if parts is not None:
        peak = tl.full((ROWS,), LOWEST, COMPUTE)
        total, mass, gap = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)  # gap: sum(q * (peak - x))
        for start in range(0, classes, BLOCK):
            col = start + tl.arange(0, BLOCK)
            mask = counted[:, None] & (col < classes)[None, :]
            values = load_logits(tile(x, row, col), mask, transform, COMPUTE)
            q = _load_target(target, weight, label, row, col, mask, smoothing, classes, COMPUTE)
            new_peak, total = online_softmax_step(peak, total, values)
            gap += tl.where((mass != 0) & (new_peak != peak), mass * (new_peak - peak), 0.0)
            gap += tl.sum(tl.where(q != 0, q * (new_peak[:, None] - values), 0.0), 1)
            mass += tl.sum(q, 1)
            peak = new_peak
        peak, total = tl.where(counted, peak, 0.0), tl.where(counted, total, 1.0)
        tl.store(parts + row, gap + mass * tl.log(total), exists)
        tl.store(parts + rows + row, count, exists)
        if stats is not None:
            tl.store(stats + row, peak, exists)
            tl.store(stats + rows + row, total, exists)
            tl.store(stats + rows + rows + row, mass, exists)
    else:
        peak = tl.load(stats + row, exists, 0.0)
        total = tl.load(stats + rows + row, exists, 1.0)
        mass = tl.load(stats + rows + rows + row, exists, 0.0)

    if grad_x is not None:
        scale = _load_scale(grad, divisor, row, exists, COMPUTE)[:, None]
        for start in range(0, classes, BLOCK):
            col = start + tl.arange(0, BLOCK)
            mask = counted[:, None] & (col < classes)[None, :]
            values = load_logits(tile(x, row, col), mask, transform, COMPUTE)
            q = _load_target(target, weight, label, row, col, mask, smoothing, classes, COMPUTE)
            gradient = (
                through_transform(tl.exp(values - peak[:, None]) * (mass / total)[:, None] - q, values, transform)
                * scale
            )
            if parts is not None:  # `grad_x` may be `x`
                tl.debug_barrier()
            tl.store(tile(grad_x, row, col), tl.where(mask, gradient, 0.0), exists[:, None] & (col < classes)[None, :])


@triton.jit(do_not_specialize=["n"])
def gems_cross_entropy_total(loss, divisor, parts, n, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    """Each program sums a part of both rows of `parts`."""
    losses = tl.zeros((BLOCK,), parts.dtype.element_ty)
    counts = tl.zeros_like(losses)
    for block in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        losses += tl.load(parts + index, index < n, 0.0)
        counts += tl.load(parts + n + index, index < n, 0.0)
    count = tl.sum(counts)
    tl.store(loss + tl.program_id(0), tl.sum(losses) / count if MEAN else tl.sum(losses))
    tl.store(divisor + tl.program_id(0), count)
