"""Plans matrix products with persistent kernels wherever the copy engine can read the operands."""

from __future__ import annotations

import functools

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.products.epilogue import epilogue_of
from flag_gems.ops.products.gemm import Product, Start, strides_of
from flag_gems.ops.products.multiply import has_vector, portable
from flag_gems.ops.products.split import Allocate, even_split, partial_sums
from flag_gems.ops.products.tiled import is_tiny, precision_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Opaque, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.descriptors import (
    LONGEST,
    describe,
    is_describable,
    is_readable,
    transpositions,
)
from flag_gems.vendors.nvidia.hopper.ops.matmul_kernel import gems_matmul_persistent
from flag_gems.vendors.nvidia.hopper.ops.matmul_tiles import Problem, choose, modelled_rows
from flag_gems.vendors.nvidia.hopper.ops.specialised.dense import try_specialised

_MOST_STAGES = 8
_BARRIER_BYTES = 2048  # of shared memory, with room for a row of the addend
_STAGING_BYTES = 2**25


def pipeline(p: PlanBuilder, height: int, width: int, depth: int, itemsize: int, piece_bytes: int) -> dict[str, int]:
    """As many stages as fit. A program that fills shared memory also keeps a second one off its processor."""
    free = p.hardware.shared_memory - _BARRIER_BYTES - piece_bytes
    stages = min(free // ((height + width) * depth * itemsize), _MOST_STAGES)
    return dict(num_warps=8 if height >= 128 else 4, num_stages=stages)


def multiply_persistent(
    p: PlanBuilder, product: Product, transposed: tuple[bool, bool], start: Start, allocate: Allocate | None = None
) -> None:
    """`allocate` is given for a band of a larger product, and makes its scratch."""
    if try_specialised(p, product, transposed, start, allocate):
        return
    batch, m, n, k = product.sizes
    a, b, itemsize = product.a, product.b, product.a.itemsize
    precision = precision_of(p, a.dtype, fast=product.fast_accumulation)
    aligned_result, adds_matrix, promoted = is_describable(product.out), product.adds_matrix, precision == "promoted"
    problem = Problem(batch, modelled_rows(m), n, k, itemsize, p.hardware.processors)
    widest = 128 if adds_matrix or promoted else 256  # these need registers for a second tile
    height, width, splits, waves, occupancy = choose(problem, widest)
    config = p.config(
        "matmul_skinny" if m <= 64 else "matmul_persistent",
        dict(BLOCK_M=height, BLOCK_N=width),
        tile=f"{height}x{width}",
        splits=splits,
        waves=waves,
        occupancy=occupancy,
        aligned_result=aligned_result or is_describable(product.out, True),
        staged=allocate is not None,
        precision=precision,
        **product.features(),
    )
    if (height, width) != (config["BLOCK_M"], config["BLOCK_N"]):
        height, width = config["BLOCK_M"], config["BLOCK_N"]
        splits = problem.best_split(height, width)[1]
    splits = config.get("SPLITS", splits)
    depth = min((512 if height + width <= 80 else 256 if height + width <= 192 else 128) // itemsize, 256)
    splits, steps = even_split(cdiv(k, depth), splits)
    with partial_sums(p, product, splits, start, allocate) as part:
        out, by_engine, planes = part.out, aligned_result or splits > 1, batch * splits
        piece = min(width, (32768 if by_engine else 16384) // (height * out.itemsize))
        # A tile of the addend changes its layout in shared memory.
        buffers = height * piece * out.itemsize + (min(4 * height * width, 32768) if adds_matrix else 0)
        p.launch(
            gems_matmul_persistent,
            min(planes * cdiv(m, height) * cdiv(n, width), problem.processors),
            describe(out, height, piece) if by_engine else out,
            None if by_engine else strides_of(out),
            describe(a, height, depth, transposed[0]),
            describe(b, depth, width, transposed[1]),
            epilogue_of(part),
            *(Opaque(m), n, 1 if planes == 1 else Opaque(planes), Opaque(steps)),
            *(height, width, depth, piece, *transposed, splits > 1, product.accumulator, precision, start.begin),
            **pipeline(p, height, width, depth, itemsize, buffers),
            **start.options,
        )


def _lines_at_a_time(x: TensorSpec, staging_bytes: int) -> int:
    """How many rows of an operand to copy to aligned scratch at once: all of them if it needs no copy."""
    if is_readable(x):
        return x.shape[1]
    return min(staging_bytes // (x.shape[2] * x.itemsize) // 128 * 128, x.shape[1])


def _aligned(p: PlanBuilder, x: TensorSpec, scratch: list[TensorSpec]) -> TensorSpec:
    """`x`, or a copy with padded lines. The first copy makes `scratch`, and no later one is larger."""
    if is_readable(x):
        return x
    if x.strides[1] < x.strides[2]:
        return _aligned(p, x.transpose(1, 2), scratch).transpose(1, 2)
    if not scratch:
        scratch.append(p.empty((1, x.shape[1], cdiv(x.shape[2], 64) * 64), x.dtype))
    copy = scratch[0].as_strided(x.shape, scratch[0].strides)
    elementwise.copy(p, copy, x)
    return copy


def multiply_unaligned(p: PlanBuilder, product: Product, start: Start) -> None:
    """Large operands that the copy engine cannot read go through bounded scratch, a band at a time."""
    _, m, n, _ = product.sizes
    features = dict(product.features(), has_lines=all(1 in x.strides[1:] for x in (product.a, product.b)))
    staging_bytes = _STAGING_BYTES if min(m, n) >= 256 and features["gflop"] >= 2 else 0
    staging_bytes = p.config("matmul_unaligned", dict(STAGING_BYTES=staging_bytes), **features)["STAGING_BYTES"]
    height, width = (_lines_at_a_time(x, staging_bytes) for x in (product.a, product.b.transpose(1, 2)))
    if not (height and width):
        return portable(p, product, start)
    a_scratch: list[TensorSpec] = []
    b_scratch: list[TensorSpec] = []
    allocate = functools.cache(p.empty)  # bands of one size share their partial sums
    for column in range(0, n, width):
        band = product.narrow(2, column, min(width, n - column))
        band = band._replace(b=_aligned(p, band.b, b_scratch))
        for row in range(0, m, height):
            part = band.narrow(1, row, min(height, m - row))
            part = part._replace(a=_aligned(p, part.a, a_scratch))
            transposed = transpositions(part.a, part.b)
            assert transposed is not None
            multiply_persistent(p, part, transposed, start, allocate)


def multiply(p: PlanBuilder, product: Product) -> None:
    a, start = product.a, early_start(p)
    if (
        is_tiny(product)
        or has_vector(product)
        or not (a.numel and product.b.numel)
        or (a.itemsize > 2 and precision_of(p, a.dtype) == "ieee")
    ):
        portable(p, product, start)
    elif transposed := transpositions(a, product.b):
        multiply_persistent(p, product, transposed, start)
    elif a.itemsize == 2 and a.shape[0] == 1 and max(product.sizes) < LONGEST:
        multiply_unaligned(p, product, start)
    else:
        portable(p, product, start)
