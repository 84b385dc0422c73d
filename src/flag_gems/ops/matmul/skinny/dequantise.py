"""A quantised weight times many rows, which is bound by the tensor cores: out = x @ dequantise(weight).T

The weight is written to scratch in x's dtype, a panel of a bounded size at a time, and an ordinary GEMM reads that.
One program converts a BLOCK_N x BLOCK_K tile. Int8's scales go in the GEMM's epilogue.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.gemm import Gemm, PlanGemm, as_batch
from flag_gems.ops.matmul.skinny.formats import Weight, int4_tile, row_offset
from flag_gems.ops.matmul.skinny.plan import hinted
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_PANEL_BYTES = 2**26
_BLOCK_N, _BLOCK_K = 16, 256


@triton.jit
def gems_dequantise(
    out, values, stride, scales, scale_stride, first, count, K,
    WORDS: tl.constexpr, GROUP: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    line, start = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1) * BLOCK_K
    row, k = first + tl.minimum(line, count - 1), start + tl.arange(0, BLOCK_K)[None, :]
    rows = values + row_offset(row, stride, WORDS)
    if WORDS:
        tile = int4_tile(rows, scales + row, scale_stride + tl.zeros_like(row), start, K, BLOCK_K, WORDS, GROUP)
    else:
        tile = tl.load(rows[:, None] + k, k < K, 0).to(out.dtype.element_ty)
    tl.store(out + line[:, None].to(tl.int64) * K + k, tile, (line < count)[:, None] & (k < K))


def plan_dequantised(p: PlanBuilder, out: TensorSpec, x: TensorSpec, weight: Weight, plan_gemm: PlanGemm) -> None:
    k, n = x.shape[1], weight.rows
    panels = cdiv(n * k * x.itemsize, _PANEL_BYTES)
    height = min(n, cdiv(cdiv(n, panels), 256) * 256)
    scratch = p.empty((height, k), x.dtype)
    for first in range(0, n, height):
        count = min(height, n - first)
        p.launch(
            gems_dequantise,
            (cdiv(count, _BLOCK_N), cdiv(k, _BLOCK_K)),
            out=scratch,
            values=weight.values,
            stride=hinted(weight.values.strides[0]),
            scales=weight.pairs if weight.is_int4 else None,
            scale_stride=Opaque(n),
            first=Opaque(first),
            count=Opaque(count),
            K=hinted(k),
            WORDS=weight.words,
            GROUP=weight.group,
            BLOCK_N=_BLOCK_N,
            BLOCK_K=_BLOCK_K,
        )
        columns = as_batch(out.narrow(1, first, count))
        gemm = Gemm(columns, as_batch(x), as_batch(scratch.narrow(0, 0, count).transpose(0, 1)))
        if weight.scales and not weight.is_int4:
            gemm = gemm._replace(column_scales=weight.scales.narrow(0, first, count).expand(columns.shape))
        with p.without_routing():  # the rules compare with stock's GEMM, and its quantised matmuls are far slower
            plan_gemm(p, gemm)
