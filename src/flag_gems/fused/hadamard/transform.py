"""The fast Walsh-Hadamard transform: y = scale * x @ H, with Sylvester's H[i, j] = (-1) ** popcount(i & j).

A program holds whole rows in registers, and runs log2(n) butterfly stages on them. H is symmetric, so the gradient is
the same transform.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.butterfly import butterfly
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
def _sum_and_difference(a, b, BIT: tl.constexpr):
    return (a[0] + b[0],), (a[0] - b[0],)


@triton.jit
def gems_hadamard(
    out, x, scale, shape, COMPUTE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, THREADS: tl.constexpr
):
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    mask = (row < shape.rows)[:, None] & (col < shape.cols)[None, :]
    values = tl.load(tile(x, row, col), mask, 0.0).to(COMPUTE).reshape(ROWS * BLOCK)
    values = butterfly((values,), BLOCK, THREADS, _sum_and_difference)[0].reshape(ROWS, BLOCK)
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
        default = dict(TILE=1024, PER_THREAD=32)
        config = p.config("hadamard", default, length=length, rows=count, dtype=x.dtype)
        height = max(config["TILE"] // block, 1)
        warps = min(cdiv(height * block, config["PER_THREAD"] * p.hardware.warp_size), 16)
        p.launch(
            gems_hadamard, cdiv(count, height), out=as_rows(out), x=as_rows(x), scale=scale.as_float(),
            shape=Shape(Opaque(count), length), COMPUTE=compute, ROWS=height, BLOCK=block,
            THREADS=warps * p.hardware.warp_size, num_warps=warps,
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
