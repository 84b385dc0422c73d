"""Chooses among the portable matmul kernels, which run on every vendor."""

from __future__ import annotations

from flag_gems.ops.matmul.gemm import IN_ORDER, Gemm, Start
from flag_gems.ops.matmul.matvec import plan_gemv
from flag_gems.ops.matmul.tiled import is_tiny, plan_tiled, plan_tiny
from flag_gems.runtime.planning.builder import PlanBuilder


def has_vector(gemm: Gemm) -> bool:
    return 1 in gemm.out.shape[1:] and gemm.terms == 1


def plan_portable(p: PlanBuilder, gemm: Gemm, start: Start = IN_ORDER) -> None:
    if not gemm.out.numel:
        return
    if is_tiny(gemm):
        plan_tiny(p, gemm, start)
    elif has_vector(gemm):
        plan_gemv(p, gemm if gemm.out.shape[1] == 1 else gemm.transposed(), start)
    else:
        plan_tiled(p, gemm, start)
