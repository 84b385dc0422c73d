"""The portable product: one tile of the result to a program, for any strides."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.products.epilogue import epilogue_of, finish_and_store
from flag_gems.ops.products.gemm import Product, Start, length, strides_of
from flag_gems.ops.products.split import even_split, partial_sums
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Opaque

# Up to this many multiply-adds, and this depth, the launch is all the cost, so all layouts share one variant.
_TINY, _TINY_DEPTH = 2**18, 64


@triton.jit
def locate_tile(tile, tiles_down, tiles_across, GROUP: tl.constexpr):
    """Tiles are numbered down bands of `GROUP` rows, so that those that run together share operands in the cache."""
    band = tile // (GROUP * tiles_across)
    within = tile - band * GROUP * tiles_across
    height = tl.minimum(tiles_down - band * GROUP, GROUP)
    return band * GROUP + within % height, within // height


@triton.jit
def accumulate(sums, a, b, PRECISION: tl.constexpr):
    """`sums + a @ b`. See `precision_of`."""
    if PRECISION == "promoted":
        return tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])
    elif PRECISION == "native":
        return tl.dot(a, b, sums, out_dtype=sums.dtype)
    else:
        return tl.dot(a, b, sums, input_precision=PRECISION, out_dtype=sums.dtype)


def precision_of(p: PlanBuilder, dtype: torch.dtype, setting: str = "matmul_tf32", fast: bool = False) -> str:
    """`promoted` moves fp8 sums from the tensor cores' short accumulators to float32 after each step."""
    if dtype is torch.float32:
        return "tf32" if p.setting(setting) and p.hardware.has_tf32 else "ieee"
    if dtype is torch.float64:
        return "ieee"
    return "promoted" if dtype.is_floating_point and dtype.itemsize == 1 and not fast else "native"


@triton.jit
def accumulate_steps(
    sums, a, b, a_strides, b_strides, rows, columns, first, steps, M, N, K,
    BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Adds the products over `steps` blocks of depths from `first` on. Whatever lies beyond M, N or K counts as 0."""
    rows, columns = rows[:, None], columns[None, :]
    a_rows, b_columns = a + rows * a_strides[1], b + columns * b_strides[2]
    for step in range(steps):
        depths = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(a_rows + depths[None, :] * a_strides[2], (rows < M) & (depths[None, :] < K), 0.0)
        right = tl.load(b_columns + depths[:, None] * b_strides[1], (depths[:, None] < K) & (columns < N), 0.0)
        sums = accumulate(sums, left, right, PRECISION)
    return sums


@triton.jit
def gems_matmul(
    out, a, b, out_strides, a_strides, b_strides, epilogue, M, N, K, terms, splits, steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    tiles_down, tiles_across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    plane = tl.program_id(0) // (tiles_down * tiles_across)
    down, across = locate_tile(tl.program_id(0) % (tiles_down * tiles_across), tiles_down, tiles_across, 8)
    batch = plane // splits
    rows = down.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = across.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    first = (plane % splits).to(INDEX) * steps * BLOCK_K
    sums = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for term in range(terms):
        matrix = batch.to(tl.int64) + term
        sums = accumulate_steps(
            sums, a + matrix * a_strides[0], b + matrix * b_strides[0], a_strides, b_strides,
            rows, columns, first, steps, M, N, K, BLOCK_K, PRECISION,
        )  # fmt: skip
    finish_and_store(out, out_strides, sums, epilogue, batch, plane, rows, columns, M, N)


def default_tile(p: PlanBuilder, batch: int, m: int, n: int, itemsize: int, precision: str) -> dict[str, Any]:
    """The largest of a few tiles that leaves no processor idle. A step reads 128 bytes of each line, or 64 for FMAs."""
    depth = 16 if precision == "ieee" else 128 // itemsize
    if m <= 16 or n <= 16:
        rows, columns = (16 if m <= 16 else 64), (16 if n <= 16 else 64)
        return dict(BLOCK_M=rows, BLOCK_N=columns, BLOCK_K=2 * depth, num_warps=4, num_stages=3)
    if min(m, n) > 64 and itemsize < 8 and batch * cdiv(m, 128) * cdiv(n, 128) >= p.hardware.processors:
        return dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=depth, num_warps=8, num_stages=3)
    return dict(BLOCK_M=64, BLOCK_N=64, BLOCK_K=depth, num_warps=4, num_stages=3)


def is_tiny(product: Product) -> bool:
    batch, m, n, k = product.sizes
    return product.terms * k <= _TINY_DEPTH and batch * m * n * max(k, 4) <= _TINY


def multiply_tiny(p: PlanBuilder, product: Product, start: Start) -> None:
    batch, m, n, k = product.sizes
    tensors = product[:3]
    precision = precision_of(p, product.a.dtype, fast=product.fast_accumulation)
    p.launch(
        gems_matmul,
        batch * cdiv(m, 16) * cdiv(n, 16),
        *map(Opaque, (*tensors, *map(strides_of, tensors))),
        epilogue_of(product, general=True),
        *map(Opaque, (m, n, k, product.terms)),
        splits=1,
        steps=Opaque(cdiv(k, 32)),
        BLOCK_M=16,
        BLOCK_N=16,
        BLOCK_K=32,
        ACCUMULATOR=product.accumulator,
        PRECISION="ieee" if precision == "tf32" else precision,
        INDEX=index_type(*tensors),
        BEGIN=start.begin,
        num_stages=1,
        **start.options,
    )


def multiply_tiled(p: PlanBuilder, product: Product, start: Start) -> None:
    batch, m, n, k = product.sizes
    a, b = product.a, product.b
    precision = precision_of(p, a.dtype, fast=product.fast_accumulation)
    default = default_tile(p, batch, m, n, a.itemsize, precision)
    config = p.config("matmul", default, precision=precision, terms=product.terms, **product.features())
    tiles = batch * cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"])
    steps = cdiv(k, config["BLOCK_K"])
    splits, steps = even_split(steps, min(2 * p.hardware.processors // tiles, steps // 8))
    with partial_sums(p, product, splits, start) as part:
        out_strides, a_strides, b_strides = map(strides_of, (part.out, a, b))
        p.launch(
            gems_matmul,
            tiles * splits,
            *(part.out, a, b, out_strides, a_strides, b_strides, epilogue_of(part)),
            M=length(m, a_strides[1], out_strides[1]),
            N=length(n, b_strides[2], out_strides[2]),
            K=length(k, a_strides[2], b_strides[1]),
            terms=1 if product.terms == 1 else Opaque(product.terms),
            splits=Opaque(splits),
            steps=Opaque(steps),
            ACCUMULATOR=product.accumulator,
            PRECISION=precision,
            INDEX=index_type(part.out, a, b),
            BEGIN=start.begin,
            **config,
            **start.options,
        )
