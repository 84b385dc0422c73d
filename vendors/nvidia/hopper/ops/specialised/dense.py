"""Decides whether a product goes to the warp-specialised kernel, and how."""

from __future__ import annotations

from flag_gems.engines.layout import cdiv
from flag_gems.ops.products.gemm import Product, Start
from flag_gems.ops.products.split import Allocate
from flag_gems.ops.products.tiled import precision_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.vendors.nvidia.hopper.ops.descriptors import is_describable
from flag_gems.vendors.nvidia.hopper.ops.specialised import choice
from flag_gems.vendors.nvidia.hopper.ops.specialised.launch import LINE_BYTES, launch_dense

_CACHED_BYTES = 2**24  # of `b`, which stay in the second-level cache while `a` passes through it


def _is_small(batch: int, m: int, n: int, line_bytes: int, processors: int) -> bool:
    """The other kernel starts sooner on one shallow wave of 64 x 64 tiles, and splits a small result in more parts."""
    waves = batch * cdiv(m, 64) * cdiv(n, 64) / processors
    return m <= 64 or waves <= 0.25 or (waves <= 1 and line_bytes <= 6144) or (waves <= 2 and line_bytes >= 32768)


def try_specialised(
    p: PlanBuilder, product: Product, transposed: tuple[bool, bool], start: Start, allocate: Allocate | None
) -> bool:
    """Whether it added the launch. The interpreter cannot run Gluon."""
    (batch, m, n, k), dtype, processors = product.sizes, product.a.dtype, p.hardware.processors
    if _is_small(batch, m, n, k * dtype.itemsize, processors) or p.device_type == "cpu":
        return False
    if not dtype.is_floating_point or dtype.itemsize > 2 or product.adds_matrix or not is_describable(product.out):
        return False
    problem = choice.Problem(batch, cdiv(m, 64) * 64, n, cdiv(k * dtype.itemsize, LINE_BYTES), processors)
    precision = precision_of(p, dtype, fast=product.fast_accumulation)
    promoted = precision == "promoted"
    shape, sharing = choice.choose(problem, promoted)
    config = p.config(
        "matmul_specialised",
        dict(SPECIALISED=True, BLOCK_M=shape.height, BLOCK_N=shape.width, TURNS=shape.turns, SHARES=True),
        tile=f"{shape.height}x{shape.width}",
        waves=problem.tiles(shape) / processors,
        staged=allocate is not None,
        precision=precision,
        **product.features(),
    )
    if not config["SPECIALISED"]:
        return False
    if choice.Shape(config["BLOCK_M"], config["BLOCK_N"], config["TURNS"]) != shape or not config["SHARES"]:
        shape = choice.shape_in(config, promoted)
        sharing = choice.estimate(problem, shape, config["SHARES"])[1]
    # With 4 rows, neighbouring processors read the same lines, which gains up to 15%. With 16, `b` is read less often.
    sweep = 4 if n * k * dtype.itemsize <= _CACHED_BYTES else 16
    launch_dense(p, product, transposed, shape, sharing, sweep, promoted, start, allocate or p.empty)
    return True
