"""The device code round the experts' matrix products: tokens go out to their slots' places, and come back."""

import triton
import triton.language as tl

from flag_gems.fused.activation.gated import activate
from flag_gems.fused.rows import row_start


@triton.jit
def _line(rows, row, col):
    return row_start(rows, row) + col.to(tl.int64) * rows.step


@triton.jit
def gems_experts_spread(out, x, places, weights, n, CHOICES: tl.constexpr, COMPUTE: tl.constexpr, BLOCK: tl.constexpr):
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(_line(x, token, col), col < n)
    for choice in tl.static_range(CHOICES):
        slot = token * CHOICES + choice
        place = tl.load(places + slot)
        scaled = values if weights is None else values.to(COMPUTE) * tl.load(weights + slot).to(COMPUTE)
        tl.store(_line(out, place, col), scaled, (col < n) & (place >= 0))


@triton.jit
def gems_experts_combine(out, y, places, weights, n, CHOICES: tl.constexpr, COMPUTE: tl.constexpr, BLOCK: tl.constexpr):
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), COMPUTE)
    for choice in tl.static_range(CHOICES):
        slot = token * CHOICES + choice
        place = slot if places is None else tl.load(places + slot)
        values = tl.load(_line(y, place, col), (col < n) & (place >= 0), 0.0).to(COMPUTE)
        total += values if weights is None else values * tl.load(weights + slot).to(COMPUTE)
    tl.store(_line(out, token, col), total, col < n)


@triton.jit
def gems_experts_gate_backward(
    grad_gate_up, grad_weights, hidden, gate_up, places, weights, n,
    ACTIVATION: tl.constexpr, COMPUTE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One slot a program. `hidden` holds the gradient of the unweighted activations, and receives the weighted ones.

    The gradient of a slot's weight is the inner product of the two, so the experts' outputs need not be kept.
    """
    slot = tl.program_id(0)
    place, weight = tl.load(places + slot).to(tl.int64), tl.load(weights + slot).to(COMPUTE)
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
    tl.store(grad_weights + slot, tl.sum(inner))
