"""`tril`, `triu` and `eye`: elementwise ops of the diagonal number, column - row."""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines.elementwise import Position, as_bits, map_elements
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec


@triton.jit
def _keep_up_to(x, diagonal, last):
    return tl.where(diagonal <= last.to(diagonal.dtype), x, 0)


def _triangle(p: PlanBuilder, x: TensorSpec, diagonal: int, sign: int) -> TensorSpec:
    valid(x.ndim >= 2, "fewer than two dims")
    p.elementwise = True
    out = p.output(x.shape, x.dtype, any_layout=True)
    reach = max(x.shape[-2:])
    inputs = as_bits(x), Position((0,) * (x.ndim - 2) + (-sign, sign)), min(max(sign * diagonal, -reach), reach)
    map_elements(p, _keep_up_to, (as_bits(out),), inputs, label="triangle")
    return out


# Without the OpInfos' samples: given one of four dims and a strided `out=`, stock's CPU kernel writes out of bounds.
@op("tril", "tril_", "tril.out", opinfos=[])
def tril(p: PlanBuilder, x: TensorSpec, diagonal: int = 0) -> TensorSpec:
    return _triangle(p, x, diagonal, 1)


@op("triu", "triu_", "triu.out", opinfos=[])
def triu(p: PlanBuilder, x: TensorSpec, diagonal: int = 0) -> TensorSpec:
    return _triangle(p, x, diagonal, -1)


@triton.jit
def _is_main(diagonal):
    return diagonal == 0


@op("eye.out", "eye.m_out", opinfos=[])
def eye(p: PlanBuilder, rows: int, cols: int | None = None) -> TensorSpec:
    shape, given = (rows, rows if cols is None else cols), p.destination()
    valid(min(shape) >= 0, "a negative size")
    assert given is not None
    out = p.output(shape, given.dtype, any_layout=True)
    map_elements(p, _is_main, (out,), (Position((-1, 1)),), label="eye")
    return out
