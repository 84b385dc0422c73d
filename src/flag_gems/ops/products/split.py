"""Split-K without atomics: programs write partial sums to scratch, and a second launch adds them in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.products.epilogue import epilogue_of, finish_and_store
from flag_gems.ops.products.gemm import Product, Start, strides_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Opaque, Shape, TensorSpec

Allocate = Callable[[Shape, torch.dtype], TensorSpec]


@triton.jit
def gems_matmul_combine(
    out, out_strides, partials, pitch, epilogue, splits, M, N,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    blocks = tl.cdiv(N, BLOCK)
    line = tl.program_id(0) // blocks
    batch, row = line // M, line % M
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((PARTS, BLOCK), partials.dtype.element_ty)
    for first in range(0, splits, PARTS):
        parts = first + tl.arange(0, PARTS)[:, None]
        lines = (batch * splits + parts) * M + row
        sums += tl.load(partials + lines * pitch + columns[None, :], (parts < splits) & (columns[None, :] < pitch), 0)
    rows = row + tl.zeros((1,), tl.int32)
    finish_and_store(out, out_strides, tl.sum(sums, 0)[None, :], epilogue, batch, batch, rows, columns, M, N)


def even_split(steps: int, splits: int) -> tuple[int, int]:
    """At most `splits` parts of which none is empty: their number, and the steps in each."""
    each = cdiv(steps, max(splits, 1))
    return (cdiv(steps, each), each) if steps else (1, 0)


def partial_sums(
    p: PlanBuilder, product: Product, splits: int, start: Start, allocate: Allocate | None = None
) -> AbstractContextManager[Product]:
    """The product for the body to launch, with `splits` matrices in `out` for each of the batch."""
    return nullcontext(product) if splits == 1 else _combined(p, product, splits, start, allocate or p.empty)


@contextmanager
def _combined(p: PlanBuilder, product: Product, splits: int, start: Start, allocate: Allocate) -> Iterator[Product]:
    batch, m, n, _ = product.sizes
    pitch = cdiv(n, 8) * 8
    partials = allocate((batch * splits, m, pitch), product.accumulator)
    yield Product(partials.narrow(2, 0, n), product.a, product.b, fast_accumulation=product.fast_accumulation)
    parts, block, warps = (8, 256, 2) if splits <= 16 else (32, 64, 4) if n >= 64 else (128, 8, 4)
    arguments = (product.out, strides_of(product.out), partials, pitch, epilogue_of(product), Opaque(splits), Opaque(m))
    grid = batch * m * cdiv(n, block)
    p.launch(gems_matmul_combine, grid, *arguments, n, parts, block, start.begin, num_warps=warps, **start.options)
