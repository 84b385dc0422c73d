"""Split-K without atomics: out = epilogue(sum of partials[split]), so the result is deterministic.

A GEMM kernel writes each split's accumulator to scratch. In a second launch, one program adds the splits of BLOCK
elements of one row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.epilogue import epilogue_of, finish_and_store
from flag_gems.ops.matmul.gemm import Gemm, Start, strides_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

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
    acc = tl.zeros((PARTS, BLOCK), partials.dtype.element_ty)
    for first in range(0, splits, PARTS):
        parts = first + tl.arange(0, PARTS)[:, None]
        lines = (batch * splits + parts) * M + row
        acc += tl.load(partials + lines * pitch + columns[None, :], (parts < splits) & (columns[None, :] < pitch), 0)
    rows = row + tl.zeros((1,), tl.int32)
    finish_and_store(out, out_strides, tl.sum(acc, 0)[None, :], epilogue, batch, batch, rows, columns, M, N)


def even_split(steps: int, splits: int) -> tuple[int, int]:
    """Divides `steps` into at most `splits` non-empty parts. Returns their number, and the steps in each."""
    each = cdiv(steps, max(splits, 1))
    return (cdiv(steps, each), each) if steps else (1, 0)


def split_k(
    p: PlanBuilder, gemm: Gemm, splits: int, start: Start, allocate: Allocate | None = None
) -> AbstractContextManager[Gemm]:
    """Yields the GEMM to launch, whose `out` has `splits` matrices for each of the batch, and then adds those up."""
    return nullcontext(gemm) if splits == 1 else _combined(p, gemm, splits, start, allocate or p.empty)


@contextmanager
def _combined(p: PlanBuilder, gemm: Gemm, splits: int, start: Start, allocate: Allocate) -> Iterator[Gemm]:
    batch, m, n, _ = gemm.sizes
    pitch = cdiv(n, 8) * 8
    partials = allocate((batch * splits, m, pitch), gemm.accumulator)
    yield Gemm(partials.narrow(2, 0, n), gemm.a, gemm.b, fast_accumulation=gemm.fast_accumulation)
    parts, block, warps = (8, 256, 2) if splits <= 16 else (32, 64, 4) if n >= 64 else (128, 8, 4)
    p.launch(
        gems_matmul_combine,
        batch * m * cdiv(n, block),
        out=gemm.out,
        out_strides=strides_of(gemm.out),
        partials=partials,
        pitch=pitch,
        epilogue=epilogue_of(gemm),
        splits=Opaque(splits),
        M=Opaque(m),
        N=n,
        PARTS=parts,
        BLOCK=block,
        BEGIN=start.begin,
        num_warps=warps,
        **start.options,
    )
