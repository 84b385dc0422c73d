"""Picks the kernel for a grouped GEMM: the warp-specialized one wherever TMA can read the operands."""

from __future__ import annotations

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.grouped import Groups, portable_groups
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import has_tma_layout, is_tma_readable, transpositions
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.cost_model import shape_in
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.launch import launch_grouped

_MIN_K = 128  # with less, a step's window of 64 rows may not fit inside the operands


def _row_major(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    """`x`, or a copy whose rows are contiguous."""
    if has_tma_layout(x):
        return x
    copy = p.empty((1, x.shape[1], cdiv(x.shape[2], 8) * 8), x.dtype).narrow(2, 0, x.shape[2])
    elementwise.copy(p, copy, x)
    return copy


def plan_groups(p: PlanBuilder, groups: Groups) -> None:
    out, a, b, along_k = groups.out, groups.a, groups.b, groups.along_k
    suits = p.capabilities.gluon and a.itemsize == 2 and is_tma_readable(out)
    transposed = transpositions(a, b) if suits else None
    if transposed is None or (along_k and a.shape[2] < _MIN_K):
        return portable_groups(p, groups)
    features = groups.features()
    block_n = 256 if features["n"] > 128 else 128
    # Groups of a few rows are bound by reading `b`, where the portable kernel is as fast and schedules sooner.
    is_faster = along_k or features["m"] > 32 or transposed[0]
    default = dict(SPECIALISED=is_faster, BLOCK_M=128, BLOCK_N=block_n, TURNS=False)
    config = p.config("grouped_mm_specialised", default, **features)
    if not config["SPECIALISED"]:
        return portable_groups(p, groups)
    if along_k:  # TMA can mask a group's end at any row, but not at any column
        groups = groups._replace(a=_row_major(p, a.transpose(1, 2)).transpose(1, 2), b=_row_major(p, b))
        transposed = True, False
    launch_grouped(p, groups, transposed, shape_in(config, promoted=False), early_start(p))
