"""Picks the kernel for a GEMM on Hopper: a TMA kernel wherever TMA can read the operands, else a portable one."""

from __future__ import annotations

import functools

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.gemm import Gemm, Start
from flag_gems.ops.matmul.portable import has_vector, plan_portable
from flag_gems.ops.matmul.split_k import Allocate
from flag_gems.ops.matmul.tiled import is_tiny, precision_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.matmul.persistent.plan import plan_persistent
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import MAX_TMA_SIZE, is_tma_readable, transpositions
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.plan import try_warp_specialized

_STAGING_BYTES = 2**25  # of scratch for the aligned copy of each operand


def plan_gemm(p: PlanBuilder, gemm: Gemm) -> None:
    a, start = gemm.a, early_start(p)
    if (
        is_tiny(gemm)
        or has_vector(gemm)
        or not (a.numel and gemm.b.numel)
        or (a.itemsize > 2 and precision_of(p, a.dtype) == "ieee")
    ):
        plan_portable(p, gemm, start)
    elif transposed := transpositions(a, gemm.b):
        _plan_with_tma(p, gemm, transposed, start)
    elif a.itemsize == 2 and a.shape[0] == 1 and max(gemm.sizes) < MAX_TMA_SIZE:
        _plan_unaligned(p, gemm, start)
    else:
        plan_portable(p, gemm, start)


def _plan_with_tma(
    p: PlanBuilder, gemm: Gemm, transposed: tuple[bool, bool], start: Start, allocate: Allocate | None = None
) -> None:
    if not try_warp_specialized(p, gemm, transposed, start, allocate):
        plan_persistent(p, gemm, transposed, start, allocate)


def _rows_at_a_time(x: TensorSpec, staging_bytes: int) -> int:
    """How many rows of an operand to copy to aligned scratch at once: all of them if it needs no copy."""
    if is_tma_readable(x):
        return x.shape[1]
    return min(staging_bytes // (x.shape[2] * x.itemsize) // 128 * 128, x.shape[1])


def _aligned(p: PlanBuilder, x: TensorSpec, scratch: list[TensorSpec]) -> TensorSpec:
    """`x`, or a copy with padded rows. The first copy makes `scratch`, and no later one is larger."""
    if is_tma_readable(x):
        return x
    if x.strides[1] < x.strides[2]:
        return _aligned(p, x.transpose(1, 2), scratch).transpose(1, 2)
    if not scratch:
        scratch.append(p.empty((1, x.shape[1], cdiv(x.shape[2], 64) * 64), x.dtype))
    copy = scratch[0].as_strided(x.shape, scratch[0].strides)
    elementwise.copy(p, copy, x)
    return copy


def _plan_unaligned(p: PlanBuilder, gemm: Gemm, start: Start) -> None:
    """Copies large operands that TMA cannot read to aligned scratch of a bounded size, a panel at a time."""
    _, m, n, _ = gemm.sizes
    features = dict(gemm.features(), has_lines=all(1 in x.strides[1:] for x in (gemm.a, gemm.b)))
    staging_bytes = _STAGING_BYTES if min(m, n) >= 256 and features["gflop"] >= 2 else 0
    staging_bytes = p.config("matmul_unaligned", dict(STAGING_BYTES=staging_bytes), **features)["STAGING_BYTES"]
    rows, columns = (_rows_at_a_time(x, staging_bytes) for x in (gemm.a, gemm.b.transpose(1, 2)))
    if not (rows and columns):
        return plan_portable(p, gemm, start)
    a_scratch: list[TensorSpec] = []
    b_scratch: list[TensorSpec] = []
    allocate = functools.cache(p.empty)  # panels of one size reuse their split-K scratch
    for column in range(0, n, columns):
        panel = gemm.narrow(2, column, min(columns, n - column))
        panel = panel._replace(b=_aligned(p, panel.b, b_scratch))
        for row in range(0, m, rows):
            part = panel.narrow(1, row, min(rows, m - row))
            part = part._replace(a=_aligned(p, part.a, a_scratch))
            transposed = transpositions(part.a, part.b)
            assert transposed is not None
            _plan_with_tma(p, part, transposed, start, allocate)
