"""`_int_mm` and `_scaled_mm`: int8 and fp8 matmul."""

from __future__ import annotations

import torch

from flag_gems.ops.matmul.gemm import Gemm, PlanGemm, as_batch
from flag_gems.ops.matmul.mm import check_operands
from flag_gems.ops.matmul.portable import plan_portable
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FP8, HALVES
from flag_gems.runtime.planning.operands import TensorSpec


@op("_int_mm", "_int_mm.out", dtypes=[torch.int8], opinfos=[])
def int_mm(p: PlanBuilder, a: TensorSpec, b: TensorSpec, *, plan_gemm: PlanGemm = plan_portable) -> TensorSpec:
    check_operands(a, b, 2)
    (m, k), n = a.shape, b.shape[1]
    if p.stock.has_gpu_limits:
        valid(m > 16 and k and n and not k % 8 and not n % 8, "M must exceed 16, and N and K be multiples of 8")
    given = p.destination()
    valid(
        given is None or (given.shape == (m, n) and given.is_contiguous()),
        "`out` must be contiguous and of the result's shape",
    )
    out = p.output((m, n), torch.int32)
    plan_gemm(p, Gemm(as_batch(out), as_batch(a), as_batch(b)))
    return out


@op(
    "_scaled_mm",
    "_scaled_mm.out",
    dtypes=FP8,
    opinfos=[],
    declines="block-wise scales; an fp8 result; per-row scales with a float32 result",
)
def scaled_mm(
    p: PlanBuilder, a: TensorSpec, b: TensorSpec, scale_a: TensorSpec, scale_b: TensorSpec, bias: TensorSpec | None,
    scale_result: TensorSpec | None, dtype: torch.dtype | None, fast_accumulation: bool,
    *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    valid(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0], "the shapes cannot be multiplied")
    (m, k), n = a.shape, b.shape[1]
    given = p.destination()
    dtype = dtype or (a if given is None else given).dtype
    supported(b.dtype in FP8 and a.numel and b.numel, "an empty operand, or one of an unusual dtype")
    supported(dtype in (*HALVES, torch.float32) and scale_result is None, "an fp8 result")
    supported(scale_a.dtype is scale_b.dtype is torch.float32, "block-wise scales")
    if scale_a.numel == scale_b.numel == 1:
        scale_a, scale_b = scale_a.as_strided((), ()), scale_b.as_strided((), ())
    else:
        supported(scale_a.shape == (m, 1) and scale_b.shape == (1, n), "block-wise scales")
        valid(scale_a.is_contiguous() and scale_b.is_contiguous(), "the scales are not contiguous")
        supported(dtype in HALVES and b.dtype is torch.float8_e4m3fn, "per-row scales with these dtypes")
    if bias is not None:
        supported(
            bias.shape == (n,) and bias.dtype is dtype and dtype in HALVES,
            "a bias that is not [N] in the result's 16-bit dtype",
        )
    if p.stock.has_gpu_limits:
        valid(not k % 16 and not n % 16, "N and K must be multiples of 16")
        valid(torch.float8_e4m3fn in (a.dtype, b.dtype), "both operands are e5m2")
        supported(a.strides[1] == 1 and b.strides[0] == 1, "an operand is not contiguous along K")
        supported(given is None or given.is_contiguous(), "a strided output")
    out = as_batch(p.output((m, n), dtype, any_layout=True))
    gemm = Gemm(
        out,
        as_batch(a),
        as_batch(b),
        addend=None if bias is None else bias.expand(out.shape),
        row_scales=scale_a.expand(out.shape),
        column_scales=scale_b.expand(out.shape),
        fast_accumulation=fast_accumulation,
    )
    plan_gemm(p, gemm)
    return out
