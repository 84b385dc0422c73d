"""One row times a matrix. Memory is the limit, so this multiplies and adds without tensor cores."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.products.epilogue import epilogue_of, finish_and_store
from flag_gems.ops.products.gemm import Product, Start, length, strides_of
from flag_gems.ops.products.split import even_split, partial_sums
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Opaque


@triton.jit
def gems_matvec(
    out, x, b, out_strides, x_strides, b_strides, epilogue, N, K, splits, steps,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, ACCUMULATOR: tl.constexpr, INDEX: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    BEGIN()
    blocks = tl.cdiv(N, BLOCK_N)
    plane = tl.program_id(0) // blocks
    batch = plane // splits
    columns = (tl.program_id(0) % blocks).to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    x += batch.to(tl.int64) * x_strides[0]
    b += batch.to(tl.int64) * b_strides[0] + columns[:, None] * b_strides[2]
    first = (plane % splits).to(INDEX) * steps * BLOCK_K
    sums = tl.zeros((BLOCK_N, BLOCK_K), ACCUMULATOR)
    for step in range(steps):
        depths = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = (columns[:, None] < N) & (depths[None, :] < K)
        matrix = tl.load(b + depths[None, :] * b_strides[1], inside, 0.0)
        vector = tl.load(x + depths * x_strides[2], depths < K, 0.0)
        sums += matrix.to(ACCUMULATOR) * vector.to(ACCUMULATOR)[None, :]
    row = tl.zeros((1,), tl.int32)
    finish_and_store(out, out_strides, tl.sum(sums, 1)[None, :], epilogue, batch, plane, row, columns, 1, N)


def _default_block(n: int, k: int, itemsize: int, along_depth: bool) -> dict[str, Any]:
    """8 KB of the matrix a step: four 16-byte loads in flight for each thread."""
    elements = 8192 // itemsize
    if along_depth:
        depth = elements if n == 1 else elements // 2 if k % (elements // 2) == 0 else 256 if k < 2048 else 1024
    else:
        depth = elements // 64
    return dict(BLOCK_N=elements // depth, BLOCK_K=depth, num_warps=4)


def multiply_row(p: PlanBuilder, product: Product, start: Start) -> None:
    batch, _, n, k = product.sizes
    x, b = product.a, product.b
    x_strides, b_strides = strides_of(x), strides_of(b)
    along_depth = n == 1 or b_strides[1] <= b_strides[2]
    name = "matvec" if along_depth else "matvec_across"
    config = p.config(name, _default_block(n, k, b.itemsize, along_depth), **product.features())
    blocks, steps = batch * cdiv(n, config["BLOCK_N"]), cdiv(k, config["BLOCK_K"])
    wanted = 8 * p.hardware.processors // blocks
    # The second launch takes about as long as four steps.
    splits, steps = even_split(steps, min(wanted, steps // 2) if steps > 8 else 1)
    with partial_sums(p, product, splits, start) as part:
        p.launch(
            gems_matvec,
            blocks * splits,
            *(part.out, x, b, strides_of(part.out), x_strides, b_strides, epilogue_of(part)),
            N=length(n, b_strides[2]),
            K=length(k, x_strides[2], b_strides[1]),
            splits=1 if splits == 1 else Opaque(splits),
            steps=Opaque(steps),
            ACCUMULATOR=product.accumulator,
            INDEX=index_type(part.out, x, b),
            BEGIN=start.begin,
            **config,
            **start.options,
        )
