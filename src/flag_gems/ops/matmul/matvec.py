"""GEMV: out = epilogue(x @ b) for one row `x`.

It is bound by memory, so it uses no tensor cores. One program reads BLOCK_N columns of `b`, over all of K or, with
split-K, over one part of it, and reduces along K once at the end.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.matmul.epilogue import epilogue_of, finish_and_store
from flag_gems.ops.matmul.gemm import Gemm, Start, length, strides_of
from flag_gems.ops.matmul.split_k import even_split, split_k
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque


class Dims(NamedTuple):
    N: int | Opaque
    K: int | Opaque
    splits: int | Opaque  # of K
    steps: Opaque  # of BLOCK_K, in each split


@triton.jit
def gems_matvec(
    out, x, b, out_strides, x_strides, b_strides, epilogue, dims,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, ACCUMULATOR: tl.constexpr, INDEX: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    blocks = tl.cdiv(dims.N, BLOCK_N)
    plane = tl.program_id(0) // blocks
    batch = plane // dims.splits
    columns = (tl.program_id(0) % blocks).to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    x += batch.to(tl.int64) * x_strides[0]
    b += batch.to(tl.int64) * b_strides[0] + columns[:, None] * b_strides[2]
    first = (plane % dims.splits).to(INDEX) * dims.steps * BLOCK_K
    acc = tl.zeros((BLOCK_N, BLOCK_K), ACCUMULATOR)
    for step in range(dims.steps):
        ks = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = (columns[:, None] < dims.N) & (ks[None, :] < dims.K)
        matrix = tl.load(b + ks[None, :] * b_strides[1], inside, 0.0)
        vector = tl.load(x + ks * x_strides[2], ks < dims.K, 0.0)
        acc += matrix.to(ACCUMULATOR) * vector.to(ACCUMULATOR)[None, :]
    row = tl.zeros((1,), tl.int32)
    finish_and_store(out, out_strides, tl.sum(acc, 1)[None, :], epilogue, batch, plane, row, columns, 1, dims.N)


def _default_block(n: int, k: int, itemsize: int, along_k: bool) -> dict[str, Any]:
    """8 KB of the matrix a step: four 16-byte loads in flight for each thread."""
    elements = 8192 // itemsize
    if along_k:
        block_k = elements if n == 1 else elements // 2 if k % (elements // 2) == 0 else 256 if k < 2048 else 1024
    else:
        block_k = elements // 64
    return dict(BLOCK_N=elements // block_k, BLOCK_K=block_k, num_warps=4)


def plan_gemv(p: PlanBuilder, gemm: Gemm, start: Start) -> None:
    batch, _, n, k = gemm.sizes
    x, b = gemm.a, gemm.b
    x_strides, b_strides = strides_of(x), strides_of(b)
    along_k = n == 1 or b_strides[1] <= b_strides[2]
    name = "matvec" if along_k else "matvec_across"
    config = p.config(name, _default_block(n, k, b.itemsize, along_k), **gemm.features())
    blocks, steps = batch * cdiv(n, config["BLOCK_N"]), cdiv(k, config["BLOCK_K"])
    wanted = 8 * p.hardware.sm_count // blocks
    # Split-K's second launch takes about as long as four steps.
    splits, steps = even_split(steps, min(wanted, steps // 2) if steps > 8 else 1)
    with split_k(p, gemm, splits, start) as part:
        p.launch(
            gems_matvec,
            blocks * splits,
            out=part.out,
            x=x,
            b=b,
            out_strides=strides_of(part.out),
            x_strides=x_strides,
            b_strides=b_strides,
            epilogue=epilogue_of(part),
            dims=Dims(
                N=length(n, b_strides[2]),
                K=length(k, x_strides[2], b_strides[1]),
                splits=1 if splits == 1 else Opaque(splits),
                steps=Opaque(steps),
            ),
            ACCUMULATOR=gemm.accumulator,
            INDEX=index_type(part.out, x, b),
            BEGIN=start.begin,
            **config,
            **start.options,
        )
