"""Decides whether a dense GEMM goes to the warp-specialized kernel, and with which tile.

In its config, `TURNS` selects the ping-pong schedule, and `SHARES` allows stream-K.
"""

from __future__ import annotations

from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.gemm import Gemm, Start
from flag_gems.ops.matmul.split_k import Allocate
from flag_gems.ops.matmul.tiled import precision_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import has_tma_layout
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized import cost_model
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.launch import SWIZZLE_BYTES, launch_dense

_CACHED_BYTES = 2**24  # of `b`, which stay in L2 while `a` passes through it


def _is_small(batch: int, m: int, n: int, k_bytes: int, sm_count: int) -> bool:
    """The persistent kernel starts sooner on one short wave of 64 x 64 tiles, and its split-K makes more parts."""
    waves = batch * cdiv(m, 64) * cdiv(n, 64) / sm_count
    return m <= 64 or waves <= 0.25 or (waves <= 1 and k_bytes <= 6144) or (waves <= 2 and k_bytes >= 32768)


def try_warp_specialized(
    p: PlanBuilder, gemm: Gemm, transposed: tuple[bool, bool], start: Start, allocate: Allocate | None
) -> bool:
    """Whether it added the launch."""
    (batch, m, n, k), dtype, sm_count = gemm.sizes, gemm.a.dtype, p.hardware.sm_count
    if _is_small(batch, m, n, k * dtype.itemsize, sm_count) or not p.capabilities.gluon:
        return False
    if not dtype.is_floating_point or dtype.itemsize > 2 or gemm.adds_matrix or not has_tma_layout(gemm.out):
        return False
    steps = cdiv(k * dtype.itemsize, SWIZZLE_BYTES)
    problem = cost_model.Problem(batch, cdiv(m, 64) * 64, cdiv(n, 64) * 64, steps, sm_count)
    precision = precision_of(p, dtype, fast=gemm.fast_accumulation)
    promoted = precision == "promoted"
    shape, split = cost_model.choose(problem, promoted)
    config = p.config(
        "matmul_specialised",
        dict(SPECIALISED=True, BLOCK_M=shape.block_m, BLOCK_N=shape.block_n, TURNS=shape.pingpong, SHARES=True),
        tile=f"{shape.block_m}x{shape.block_n}",
        waves=problem.tiles(shape) / sm_count,
        staged=allocate is not None,
        precision=precision,
        **gemm.features(),
    )
    if not config["SPECIALISED"]:
        return False
    if cost_model.TileShape(config["BLOCK_M"], config["BLOCK_N"], config["TURNS"]) != shape or not config["SHARES"]:
        shape = cost_model.shape_in(config, promoted)
        split = cost_model.estimate(problem, shape, config["SHARES"])[1]
    # With 4 rows, neighbouring SMs read the same cache lines, which gains up to 15%. With 16, `b` is read less often.
    group_m = 4 if n * k * dtype.itemsize <= _CACHED_BYTES else 16
    launch_dense(p, gemm, transposed, shape, split, group_m, promoted, start, allocate or p.empty)
    return True
