"""The fast Walsh-Hadamard transform: y = scale * x @ H, with Sylvester's H[i, j] = (-1) ** popcount(i & j).

A program holds whole rows in registers, and runs log2(n) butterfly stages on them. H is symmetric, so the gradient is
the same transform.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import differentiable
from flag_gems.fused.hadamard import reference
from flag_gems.fused.rows import Shape, as_rows, tile
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

_LONGEST = 32768


@triton.jit
def _butterfly(values, DISTANCE: tl.constexpr, BITS: tl.constexpr):
    """Each pair (a, b), DISTANCE apart, becomes (a + b, a - b).

    The sum of a pair's bit patterns, less one's own, is exactly the other's. As a reduction it compiles to register
    moves, warp shuffles or shared memory, whichever the distance needs.
    """
    pairs = tl.reshape(values, (values.numel // (2 * DISTANCE), 2, DISTANCE))
    bits = pairs.to(BITS, bitcast=True)
    other = (tl.sum(bits, 1, keep_dims=True).to(BITS) - bits).to(values.dtype, bitcast=True)
    is_first = (tl.arange(0, 2) == 0)[None, :, None]
    return tl.reshape(other + tl.where(is_first, 1.0, -1.0) * pairs, values.shape)


@triton.jit
def gems_hadamard(
    out, x, scale, shape, COMPUTE: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr
):
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, 2**STAGES)
    mask = (row < shape.rows)[:, None] & (col < shape.cols)[None, :]
    values = tl.load(tile(x, row, col), mask, 0.0).to(COMPUTE)
    for stage in tl.static_range(STAGES):
        values = _butterfly(values, 2**stage, BITS)
    tl.store(tile(out, row, col), values * tl.cast(scale, COMPUTE), mask)


@op(
    "flag_gems::hadamard(Tensor x, float scale) -> Tensor",
    reference=reference.hadamard,
    name="hadamard_transform",
    dtypes=FLOATS,
    opinfos=[],
)
def plan(p: PlanBuilder, x: TensorSpec, scale: Number) -> TensorSpec:
    valid(x.ndim > 0, "the input needs a dim")
    out, length, compute = p.empty(x.shape, x.dtype), x.shape[-1], compute_type(x.dtype)
    supported(length * compute.itemsize <= 4 * _LONGEST, "rows are too long")
    if x.numel:
        block, count = next_power_of_2(length), x.numel // length
        config = p.config("hadamard", dict(PER_WARP=2048), length=length, rows=count, dtype=x.dtype)
        height = max(512 // block, 1)  # few warps a row, since a stage across warps goes through shared memory
        p.launch(
            gems_hadamard, cdiv(count, height), out=as_rows(out), x=as_rows(x), scale=scale.as_float(),
            shape=Shape(Opaque(count), length), COMPUTE=compute,
            BITS=torch.int64 if compute is torch.float64 else torch.int32, ROWS=height,
            STAGES=block.bit_length() - 1, num_warps=min(cdiv(block, config["PER_WARP"]), 16),
        )  # fmt: skip
    return out


def _save(ctx: Any, result: Tensor, x: Tensor, scale: float) -> None:
    ctx.scale = scale


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _hadamard(grad, ctx.scale), None


_hadamard = differentiable("hadamard", lambda x, scale: x.new_empty(x.shape), _save, _backward)


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    """`scale * x @ H` along the last dim. A row is padded with zeros to a power of two, and the result cut back."""
    return _hadamard(x, scale)
