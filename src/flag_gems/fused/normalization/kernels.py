"""RMSNorm (Zhang and Sennrich, 2019) and layer norm (Ba et al., 2016) of `x + residual`, forward and backward.

    y = c / sqrt(mean(c^2) + eps),  out = y * weight + bias,  where c is the row, less its mean for a layer norm
    dx = (g - y * mean(g * y)) / sqrt(mean(c^2) + eps),  where g = grad * weight, less its mean for a layer norm

A program holds ROWS whole rows in registers, so the backward recomputes their statistics and none are saved.
The grid's second dim runs over groups of rows, each with its own weight and bias, as in adaptive layer norm.
"""

import triton
import triton.language as tl

from flag_gems.engines.maths import convert
from flag_gems.fused.rows import tile
from flag_gems.ops.normalization.parameters import inverse_deviation


@triton.jit
def _load_sum(x, residual, row, col, mask, SUM: tl.constexpr, COMPUTE: tl.constexpr):
    values = tl.load(tile(x, row, col), mask, 0.0).to(COMPUTE)
    if residual is not None:
        values += tl.load(tile(residual, row, col), mask, 0.0).to(COMPUTE)
        values = convert(values, SUM).to(COMPUTE)
    return values


@triton.jit
def _mean(values, n):
    return tl.sum(values, 1, keep_dims=True) / tl.cast(n, values.dtype)


@triton.jit
def _shift(values, x, residual, row, rows, mask, STYLE: tl.constexpr, SUM: tl.constexpr):
    """A layer norm subtracts each row's first element before it takes the mean, so a constant row gives exactly 0."""
    if STYLE == "layer":
        first = _load_sum(x, residual, row, tl.arange(0, 1), (row < rows)[:, None], SUM, values.dtype)
        values = tl.where(mask, values - first, 0.0)
    return values


@triton.jit
def _centre(values, mask, n, STYLE: tl.constexpr):
    if STYLE == "layer":
        values = tl.where(mask, values - _mean(values, n), 0.0)
    return values


@triton.jit
def _load_gain(weight, col, n, STYLE: tl.constexpr, COMPUTE: tl.constexpr):
    if weight is None:
        gain = tl.full(col.shape, 1.0, COMPUTE)
    else:
        gain = tl.load(weight + tl.program_id(1) * n + col, col < n, 0.0).to(COMPUTE)
        if STYLE == "gemma":
            gain += 1.0
    return gain[None, :]


@triton.jit
def gems_fused_norm(
    out,
    total,
    x,
    residual,
    weight,
    bias,
    eps,
    shape,
    STYLE: tl.constexpr,
    SUM: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    n, group = shape.cols, tl.program_id(1)
    first = group.to(tl.int64) * shape.rows
    rows = first + shape.rows
    row = first + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    col = tl.arange(0, BLOCK)
    mask = (row < rows)[:, None] & (col < n)[None, :]
    values = _load_sum(x, residual, row, col, mask, SUM, COMPUTE)
    gain = _load_gain(weight, col, n, STYLE, COMPUTE)
    centred = _centre(_shift(values, x, residual, row, rows, mask, STYLE, SUM), mask, n, STYLE)
    normed = centred * inverse_deviation(_mean(centred * centred, n), eps)
    if total is not None:
        tl.store(tile(total, row, col), values, mask)
    if STYLE == "llama":
        normed = convert(normed, SUM).to(COMPUTE)
    normed *= gain
    if bias is not None:
        normed += tl.load(bias + group * n + col, col < n, 0.0).to(COMPUTE)[None, :]
    tl.store(tile(out, row, col), normed, mask)


@triton.jit
def gems_fused_norm_backward(
    grad_x,
    weight_parts,
    bias_parts,
    grad,
    grad_total,
    x,
    residual,
    weight,
    eps,
    shape,
    STYLE: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A persistent program loops over tiles, and writes its partial weight and bias gradients to a row of `*_parts`."""
    SUM: tl.constexpr = grad_x.data.dtype.element_ty
    n, group = shape.cols, tl.program_id(1)
    first = group.to(tl.int64) * shape.rows
    rows = first + shape.rows
    col = tl.arange(0, BLOCK)
    gain = _load_gain(weight, col, n, STYLE, COMPUTE)
    weight_sum = tl.zeros((ROWS, BLOCK), COMPUTE)
    bias_sum = tl.zeros((ROWS, BLOCK), COMPUTE)
    for block in tl.range(tl.program_id(0), tl.cdiv(shape.rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = first + tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)
        mask = (row < rows)[:, None] & (col < n)[None, :]
        centred = _load_sum(x, residual, row, col, mask, SUM, COMPUTE)
        upstream = tl.load(tile(grad, row, col), mask, 0.0).to(COMPUTE)
        if grad_total is not None:
            bypass = tl.load(tile(grad_total, row, col), mask, 0.0)
        centred = _centre(_shift(centred, x, residual, row, rows, mask, STYLE, SUM), mask, n, STYLE)
        scale = tl.where((row < rows)[:, None], inverse_deviation(_mean(centred * centred, n), eps), 0.0)
        normed = centred * scale
        scaled = upstream * gain
        result = (_centre(scaled, mask, n, STYLE) - normed * _mean(scaled * normed, n)) * scale
        if grad_total is not None:
            result += bypass.to(COMPUTE)
        tl.store(tile(grad_x, row, col), result, mask)
        weight_sum += upstream * normed
        bias_sum += upstream
    part = (tl.program_id(0) * tl.num_programs(1) + group) * n + col
    if weight_parts is not None:
        tl.store(weight_parts + part, tl.sum(weight_sum, 0), col < n)
    if bias_parts is not None:
        tl.store(bias_parts + part, tl.sum(bias_sum, 0), col < n)
