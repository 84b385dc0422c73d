"""The portable GEMM: out = epilogue(a @ b), for any strides.

The usual blocked matmul, with the grouped tile order of Triton's matmul tutorial. One program accumulates one
BLOCK_M x BLOCK_N tile of the result in steps of BLOCK_K, over all of K or, with split-K, over one part of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.matmul.epilogue import epilogue_of, finish_and_store
from flag_gems.ops.matmul.gemm import Gemm, Start, length, strides_of
from flag_gems.ops.matmul.split_k import even_split, split_k
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque

# Up to this many multiply-adds, and this K, the launch is all the cost, so all layouts share one variant.
_TINY, _TINY_K = 2**18, 64


@triton.jit
def locate_tile(tile, tiles_m, tiles_n, GROUP_M: tl.constexpr):
    """Tiles go column by column through groups of `GROUP_M` rows, so that concurrent ones share operands in L2."""
    group = tile // (GROUP_M * tiles_n)
    in_group = tile - group * GROUP_M * tiles_n
    height = tl.minimum(tiles_m - group * GROUP_M, GROUP_M)
    return group * GROUP_M + in_group % height, in_group // height


@triton.jit
def accumulate(acc, a, b, PRECISION: tl.constexpr):
    """`acc + a @ b`. See `precision_of`."""
    if PRECISION == "promoted":
        return tl.dot(a, b, acc, max_num_imprecise_acc=a.shape[1])
    elif PRECISION == "native":
        return tl.dot(a, b, acc, out_dtype=acc.dtype)
    else:
        return tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)


def precision_of(p: PlanBuilder, dtype: torch.dtype, setting: str = "matmul_tf32", fast: bool = False) -> str:
    """`promoted` adds each step's fp8 result to a float32 accumulator, as the tensor cores' own keeps fewer bits."""
    if dtype is torch.float32:
        return "tf32" if p.setting(setting) and p.hardware.has_tf32 else "ieee"
    if dtype is torch.float64:
        return "ieee"
    return "promoted" if dtype.is_floating_point and dtype.itemsize == 1 and not fast else "native"


@triton.jit
def accumulate_steps(
    acc, a, b, a_strides, b_strides, rows, columns, first, steps, M, N, K,
    BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The main loop: `steps` blocks of K from `first` on. Elements beyond M, N or K count as 0."""
    rows, columns = rows[:, None], columns[None, :]
    a_rows, b_columns = a + rows * a_strides[1], b + columns * b_strides[2]
    for step in range(steps):
        ks = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(a_rows + ks[None, :] * a_strides[2], (rows < M) & (ks[None, :] < K), 0.0)
        right = tl.load(b_columns + ks[:, None] * b_strides[1], (ks[:, None] < K) & (columns < N), 0.0)
        acc = accumulate(acc, left, right, PRECISION)
    return acc


class Dims(NamedTuple):
    M: int | Opaque
    N: int | Opaque
    K: int | Opaque
    terms: int | Opaque  # see `Gemm.terms`
    splits: int | Opaque  # of K
    steps: Opaque  # of BLOCK_K, in each split


@triton.jit
def gems_matmul(
    out, a, b, out_strides, a_strides, b_strides, epilogue, dims,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    tiles_m, tiles_n = tl.cdiv(dims.M, BLOCK_M), tl.cdiv(dims.N, BLOCK_N)
    plane = tl.program_id(0) // (tiles_m * tiles_n)  # `out` has a matrix for each split of each of the batch
    tile_m, tile_n = locate_tile(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n, 8)
    batch = plane // dims.splits
    rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    first = (plane % dims.splits).to(INDEX) * dims.steps * BLOCK_K
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for term in range(dims.terms):
        matrix = batch.to(tl.int64) + term
        acc = accumulate_steps(
            acc, a + matrix * a_strides[0], b + matrix * b_strides[0], a_strides, b_strides,
            rows, columns, first, dims.steps, dims.M, dims.N, dims.K, BLOCK_K, PRECISION,
        )  # fmt: skip
    finish_and_store(out, out_strides, acc, epilogue, batch, plane, rows, columns, dims.M, dims.N)


def default_tile(p: PlanBuilder, batch: int, m: int, n: int, itemsize: int, precision: str) -> dict[str, Any]:
    """The largest of a few tiles that leaves no SM idle. BLOCK_K is 128 bytes, or 16 elements without tensor cores."""
    block_k = 16 if precision == "ieee" else 128 // itemsize
    if m <= 16 or n <= 16:
        rows, columns = (16 if m <= 16 else 64), (16 if n <= 16 else 64)
        return dict(BLOCK_M=rows, BLOCK_N=columns, BLOCK_K=2 * block_k, num_warps=4, num_stages=3)
    if min(m, n) > 64 and itemsize < 8 and batch * cdiv(m, 128) * cdiv(n, 128) >= p.hardware.sm_count:
        return dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=block_k, num_warps=8, num_stages=3)
    return dict(BLOCK_M=64, BLOCK_N=64, BLOCK_K=block_k, num_warps=4, num_stages=3)


def is_tiny(gemm: Gemm) -> bool:
    batch, m, n, k = gemm.sizes
    return gemm.terms * k <= _TINY_K and batch * m * n * max(k, 4) <= _TINY


def plan_tiny(p: PlanBuilder, gemm: Gemm, start: Start) -> None:
    batch, m, n, k = gemm.sizes
    out, a, b = gemm.out, gemm.a, gemm.b
    precision = precision_of(p, gemm.a.dtype, fast=gemm.fast_accumulation)
    p.launch(
        gems_matmul,
        batch * cdiv(m, 16) * cdiv(n, 16),
        out=Opaque(out),
        a=Opaque(a),
        b=Opaque(b),
        out_strides=Opaque(strides_of(out)),
        a_strides=Opaque(strides_of(a)),
        b_strides=Opaque(strides_of(b)),
        epilogue=epilogue_of(gemm, general=True),
        dims=Dims(M=Opaque(m), N=Opaque(n), K=Opaque(k), terms=Opaque(gemm.terms), splits=1, steps=Opaque(cdiv(k, 32))),
        BLOCK_M=16,
        BLOCK_N=16,
        BLOCK_K=32,
        ACCUMULATOR=gemm.accumulator,
        PRECISION="ieee" if precision == "tf32" else precision,
        INDEX=index_type(out, a, b),
        BEGIN=start.begin,
        num_stages=1,
        **start.options,
    )


def plan_tiled(p: PlanBuilder, gemm: Gemm, start: Start) -> None:
    batch, m, n, k = gemm.sizes
    a, b = gemm.a, gemm.b
    precision = precision_of(p, a.dtype, fast=gemm.fast_accumulation)
    default = default_tile(p, batch, m, n, a.itemsize, precision)
    config = p.config("matmul", default, precision=precision, terms=gemm.terms, **gemm.features())
    tiles = batch * cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"])
    steps = cdiv(k, config["BLOCK_K"])
    splits, steps = even_split(steps, min(2 * p.hardware.sm_count // tiles, steps // 8))
    with split_k(p, gemm, splits, start) as part:
        out_strides, a_strides, b_strides = map(strides_of, (part.out, a, b))
        p.launch(
            gems_matmul,
            tiles * splits,
            out=part.out,
            a=a,
            b=b,
            out_strides=out_strides,
            a_strides=a_strides,
            b_strides=b_strides,
            epilogue=epilogue_of(part),
            dims=Dims(
                M=length(m, a_strides[1], out_strides[1]),
                N=length(n, b_strides[2], out_strides[2]),
                K=length(k, a_strides[2], b_strides[1]),
                terms=1 if gemm.terms == 1 else Opaque(gemm.terms),
                splits=Opaque(splits),
                steps=Opaque(steps),
            ),
            ACCUMULATOR=gemm.accumulator,
            PRECISION=precision,
            INDEX=index_type(part.out, a, b),
            BEGIN=start.begin,
            **config,
            **start.options,
        )
