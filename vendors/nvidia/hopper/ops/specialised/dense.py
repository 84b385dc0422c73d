"""Decides whether a product goes to the warp-specialised kernel, and how."""

from __future__ import annotations

from flag_gems.engines.layout import cdiv
from flag_gems.ops.products.product import Product, Start
from flag_gems.ops.products.split import Allocate
from flag_gems.ops.products.tiled import precision_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.vendors.nvidia.hopper.ops.descriptors import is_describable
from flag_gems.vendors.nvidia.hopper.ops.specialised import choice
from flag_gems.vendors.nvidia.hopper.ops.specialised.launch import LINE_BYTES, launch_dense

_CACHED_BYTES = 2**24  # of `b`, which stay in the second-level cache while `a` passes through it
_PANEL_COLUMNS = 2048


def _is_small(batch: int, m: int, n: int, line_bytes: int, processors: int) -> bool:
    """The other kernel starts sooner on one shallow wave of 64 x 64 tiles, and splits a few tiles in more parts."""
    tiles = batch * cdiv(m, 64) * cdiv(n, 64)
    return m <= 64 or 4 * tiles <= processors or (tiles <= processors and line_bytes <= 6144)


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
    panel = n if n * k * dtype.itemsize <= _CACHED_BYTES else _PANEL_COLUMNS
    config = p.config(
        "matmul_specialised",
        dict(
            SPECIALISED=True, BLOCK_M=shape.height, BLOCK_N=shape.width, TURNS=shape.turns, SHARES=True, PANEL=panel,
            BAND=4,
        ),
        tile=f"{shape.height}x{shape.width}",
        waves=problem.tiles(shape) / processors,
        staged=allocate is not None,
        precision=precision,
        **product.features(),
    )  # fmt: skip
    if not config["SPECIALISED"]:
        return False
    if (config["BLOCK_M"], config["BLOCK_N"], config["TURNS"]) != shape or not config["SHARES"]:
        shape = choice.shape_in(config, promoted)
        sharing = choice.estimate(problem, shape, config["SHARES"])[1]
    order = choice.order_in(config, n, shape)
    launch_dense(p, product, transposed, shape, sharing, order, promoted, start, allocate or p.empty)
    return True
