"""The kernels around the experts' grouped GEMMs. Pair (t, j) is token t's j-th choice, of the expert e = ids[t, j].

permute:    out[places[t, j]] = x[t] * weights[t, j]
gate:       hidden[places[t, j]] = gate(gate_up[places[t, j]] + bias[e])
unpermute:  out[t] = sum_j (x[places[t, j]] + bias[e]) * weights[t, j]

In these, a program takes BLOCK features of one token or pair. Biases and the GEMMs' results are contiguous.
"""

import triton
import triton.language as tl

from flag_gems.fused.moe.gate import INTERLEAVED, SAME, UP_FIRST, apply_gate
from flag_gems.fused.rows import row_start
from flag_gems.ops.matmul.grouped import read_range


@triton.jit
def _pointers(rows, row, col):
    return row_start(rows, row) + col.to(tl.int64) * rows.step


@triton.jit
def word_order(values, PAIRS: tl.constexpr):
    """Transposes each block of 8 x PAIRS, for a GEMM that takes PAIRS pairs of weights from a 32-bit word."""
    return values.reshape(values.shape[0] // (8 * PAIRS), 8, PAIRS).permute(0, 2, 1).reshape(values.shape)


@triton.jit
def gems_moe_permute(out, x, places, weights, n, CHOICES: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr):
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(_pointers(x, token, col), col < n)
    if PAIRS > 1:
        values = word_order(values, PAIRS)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        place = tl.load(places + pair)
        scaled = values if weights is None else values.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
        tl.store(_pointers(out, place, col), scaled, (col < n) & (place >= 0))


@triton.jit
def gems_moe_unpermute(
    out, x, places, weights, bias, ids, n, CHOICES: tl.constexpr, COMPUTE: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), COMPUTE)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        place = pair if places is None else tl.load(places + pair)
        mask = (col < n) & (place >= 0)
        values = tl.load(_pointers(x, place, col), mask, 0.0).to(COMPUTE)
        if bias is not None:
            values += tl.load(bias + tl.load(ids + pair).to(tl.int64) * n + col, mask, 0.0).to(COMPUTE)
        total += values if weights is None else values * tl.load(weights + pair).to(COMPUTE)
    tl.store(_pointers(out, token, col), total, col < n)


@triton.jit
def _load_parts(matrix, row, start, n, is_real, PACKING: tl.constexpr, BLOCK: tl.constexpr):
    """BLOCK each of a row's n gates and n ups, in float32."""
    if PACKING == INTERLEAVED:
        col = 2 * start + tl.arange(0, 2 * BLOCK)
        both = tl.load(matrix + row * 2 * n + col, (col < 2 * n) & is_real, 0.0)
        gate, up = tl.split(both.reshape(BLOCK, 2))
    else:
        col = start + tl.arange(0, BLOCK)
        at = matrix + row * (n if PACKING == SAME else 2 * n) + col
        gate = tl.load(at + (n if PACKING == UP_FIRST else 0), (col < n) & is_real, 0.0)
        up = gate if PACKING == SAME else tl.load(at + (0 if PACKING == UP_FIRST else n), (col < n) & is_real, 0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_parts(matrix, row, start, n, is_real, gate, up, PACKING: tl.constexpr, BLOCK: tl.constexpr):
    if PACKING == INTERLEAVED:
        col = 2 * start + tl.arange(0, 2 * BLOCK)
        tl.store(matrix + row * 2 * n + col, tl.join(gate, up).reshape(2 * BLOCK), (col < 2 * n) & is_real)
    else:
        col = start + tl.arange(0, BLOCK)
        if PACKING == SAME:
            tl.store(matrix + row * n + col, gate + up, (col < n) & is_real)
        else:
            tl.store(matrix + row * 2 * n + col, up if PACKING == UP_FIRST else gate, (col < n) & is_real)
            tl.store(matrix + row * 2 * n + n + col, gate if PACKING == UP_FIRST else up, (col < n) & is_real)


@triton.jit
def _gated(gate_up, bias, ids, pair, place, start, n, code, BLOCK: tl.constexpr):
    PACKING: tl.constexpr = code.PACKING
    gate, up = _load_parts(gate_up, place, start, n, place >= 0, PACKING, BLOCK)
    if bias is not None:  # rounded as by a separate addition, so that the same values lie beyond the limit
        expert = tl.load(ids + pair).to(tl.int64)
        gate_bias, up_bias = _load_parts(bias, expert, start, n, place >= 0, PACKING, BLOCK)
        gate = (gate + gate_bias).to(gate_up.dtype.element_ty).to(tl.float32)
        up = (up + up_bias).to(gate_up.dtype.element_ty).to(tl.float32)
    return apply_gate(gate, up, code)


@triton.jit
def gems_moe_gate(hidden, gate_up, places, bias, ids, n, code, BLOCK: tl.constexpr):
    """Without a bias there are no `places`, and the programs take the rows in order."""
    pair, start = tl.program_id(0), tl.program_id(1) * BLOCK
    place = (pair if places is None else tl.load(places + pair)).to(tl.int64)
    col = start + tl.arange(0, BLOCK)
    value = _gated(gate_up, bias, ids, pair, place, start, n, code, BLOCK)[0]
    tl.store(hidden + place * n + col, value, (col < n) & (place >= 0))


@triton.jit
def gems_moe_gate_backward(
    grad_gate_up, grad_weights, row_weights, hidden, gate_up, grad_y, places, weights, ids, bias, down_bias, n, width,
    code, BLOCK: tl.constexpr,
):  # fmt: skip
    """The backward of `weight * gate(gate_up)`, for one pair a program. `grad_y` is not weighted.

    `hidden` comes in as the gradient of the activations, and leaves as the weighted activations. The router weight's
    gradient is the dot product of that gradient and the activations, so the experts' outputs need not be saved.
    """
    PACKING: tl.constexpr = code.PACKING
    pair = tl.program_id(0)
    place, weight = tl.load(places + pair).to(tl.int64), tl.load(weights + pair).to(tl.float32)
    inner = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        col = start + tl.arange(0, BLOCK)
        mask = (col < n) & (place >= 0)
        grad = tl.load(hidden + place * n + col, mask, 0.0).to(tl.float32)
        value, by_gate, by_up = _gated(gate_up, bias, ids, pair, place, start, n, code, BLOCK)
        inner += grad * value
        grad *= weight
        _store_parts(grad_gate_up, place, start, n, place >= 0, grad * by_gate, grad * by_up, PACKING, BLOCK)
        tl.store(hidden + place * n + col, value * weight, mask)
    if down_bias is not None:
        tl.store(row_weights + place, weight, place >= 0)
        expert = tl.load(ids + pair).to(tl.int64)
        for first in range(0, width, BLOCK):
            at = first + tl.arange(0, BLOCK)
            inside = (at < width) & (place >= 0)
            grad_row = tl.load(grad_y + place * width + at, inside, 0.0).to(tl.float32)
            inner += grad_row * tl.load(down_bias + expert * width + at, inside, 0.0).to(tl.float32)
    tl.store(grad_weights + pair, tl.sum(inner))


@triton.jit
def gems_moe_bias_backward(out, grad, row_weights, ends, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """The weighted sum of each expert's rows. A program takes BLOCK_N columns of one expert."""
    expert, col = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    first, last = read_range(ends, 1, expert, tl.num_programs(0), m)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(first, last, BLOCK_M):
        row = (start + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        values = tl.load(grad + row * n + col[None, :], (row < last) & (col < n)[None, :], 0.0).to(tl.float32)
        total += values if row_weights is None else values * tl.load(row_weights + row, row < last, 0.0)
    tl.store(out + expert.to(tl.int64) * n + col, tl.sum(total, 0), col < n)
