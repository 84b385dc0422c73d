"""The kernels around the experts' grouped GEMMs. In the first two, a program moves BLOCK features of one token.

permute:    out[places[t, j]] = x[t] * weights[t, j]
unpermute:  out[t] = sum_j x[places[t, j]] * weights[t, j]
"""

import triton
import triton.language as tl

from flag_gems.fused.activation.gated import activate
from flag_gems.fused.rows import row_start


@triton.jit
def _pointers(rows, row, col):
    return row_start(rows, row) + col.to(tl.int64) * rows.step


@triton.jit
def gems_moe_permute(out, x, places, weights, n, CHOICES: tl.constexpr, COMPUTE: tl.constexpr, BLOCK: tl.constexpr):
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(_pointers(x, token, col), col < n)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        place = tl.load(places + pair)
        scaled = values if weights is None else values.to(COMPUTE) * tl.load(weights + pair).to(COMPUTE)
        tl.store(_pointers(out, place, col), scaled, (col < n) & (place >= 0))


@triton.jit
def gems_moe_unpermute(out, x, places, weights, n, CHOICES: tl.constexpr, COMPUTE: tl.constexpr, BLOCK: tl.constexpr):
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), COMPUTE)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        place = pair if places is None else tl.load(places + pair)
        values = tl.load(_pointers(x, place, col), (col < n) & (place >= 0), 0.0).to(COMPUTE)
        total += values if weights is None else values * tl.load(weights + pair).to(COMPUTE)
    tl.store(_pointers(out, token, col), total, col < n)


@triton.jit
def gems_moe_gate_backward(
    grad_gate_up, grad_weights, hidden, gate_up, places, weights, n,
    ACTIVATION: tl.constexpr, COMPUTE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The backward of `weight * activation(gate) * up`, for one (token, choice) pair a program.

    `hidden` comes in as the gradient of the activations, and leaves as the weighted activations. The router weight's
    gradient is the dot product of that gradient and the activations, so the experts' outputs need not be saved.
    """
    pair = tl.program_id(0)
    place, weight = tl.load(places + pair).to(tl.int64), tl.load(weights + pair).to(COMPUTE)
    inner = tl.zeros((BLOCK,), COMPUTE)
    for start in range(0, n, BLOCK):
        col = start + tl.arange(0, BLOCK)
        mask = (col < n) & (place >= 0)
        grad = tl.load(hidden + place * n + col, mask, 0.0).to(COMPUTE)
        at = place * 2 * n + col
        value, slope = activate(tl.load(gate_up + at, mask, 0.0).to(COMPUTE), ACTIVATION)
        up = tl.load(gate_up + at + n, mask, 0.0).to(COMPUTE)
        inner += grad * value * up
        tl.store(grad_gate_up + at, grad * weight * up * slope, mask)
        tl.store(grad_gate_up + at + n, grad * weight * value, mask)
        tl.store(hidden + place * n + col, value * up * weight, mask)
    tl.store(grad_weights + pair, tl.sum(inner))
