"""Plans a GEMM with the persistent kernel: its tile, its split-K and its pipeline stages."""

from __future__ import annotations

from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.epilogue import epilogue_of
from flag_gems.ops.matmul.gemm import Gemm, Start, strides_of
from flag_gems.ops.matmul.split_k import Allocate, even_split, split_k
from flag_gems.ops.matmul.tiled import precision_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque
from flag_gems.runtime.planning.variants import constant
from flag_gems.vendors.nvidia.hopper.ops.matmul.persistent.cost_model import Problem, choose, modelled, modelled_rows
from flag_gems.vendors.nvidia.hopper.ops.matmul.persistent.kernel import Dims, gems_matmul_persistent
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import describe, has_tma_layout

_MAX_STAGES = 8
_BARRIER_BYTES = 2048  # of shared memory, with room for a row of the addend


def _launch_options(
    p: PlanBuilder, block_m: int, block_n: int, block_k: int, itemsize: int, piece_bytes: int
) -> dict[str, int]:
    """As many pipeline stages as fit. A program that fills shared memory also keeps a second one off its SM."""
    free = p.hardware.shared_memory - _BARRIER_BYTES - piece_bytes
    stages = min(free // ((block_m + block_n) * block_k * itemsize), _MAX_STAGES)
    return dict(num_warps=8 if block_m >= 128 else 4, num_stages=stages)


def plan_persistent(
    p: PlanBuilder, gemm: Gemm, transposed: tuple[bool, bool], start: Start, allocate: Allocate | None
) -> None:
    """`allocate` makes the scratch, if this is a slice of a larger GEMM whose operands were copied to be aligned."""
    batch, m, n, k = gemm.sizes
    a, b, itemsize = gemm.a, gemm.b, gemm.a.itemsize
    a_transposed, b_transposed = transposed
    precision = precision_of(p, a.dtype, fast=gemm.fast_accumulation)
    aligned_result, adds_matrix, promoted = has_tma_layout(gemm.out), gemm.adds_matrix, precision == "promoted"
    problem = Problem(batch, modelled_rows(m), modelled(n, 32), modelled(k, 64), itemsize, p.hardware.sm_count)
    max_block_n = 128 if adds_matrix or promoted else 256  # these need registers for a second tile
    block_m, block_n, splits, waves, occupancy = choose(problem, max_block_n)
    config = p.config(
        "matmul_skinny" if m <= 64 else "matmul_persistent",
        dict(BLOCK_M=block_m, BLOCK_N=block_n),
        tile=f"{block_m}x{block_n}",
        splits=splits,
        waves=waves,
        occupancy=occupancy,
        aligned_result=aligned_result or has_tma_layout(gemm.out, True),
        staged=allocate is not None,
        precision=precision,
        **gemm.features(),
    )
    if (block_m, block_n) != (config["BLOCK_M"], config["BLOCK_N"]):
        block_m, block_n = config["BLOCK_M"], config["BLOCK_N"]
        splits = problem.best_split(block_m, block_n)[1]
    splits = config.get("SPLITS", splits)
    block_k = min((512 if block_m + block_n <= 80 else 256 if block_m + block_n <= 192 else 128) // itemsize, 256)
    splits, steps = even_split(cdiv(k, block_k), splits)
    with split_k(p, gemm, splits, start, allocate) as part:
        out, stores_by_tma, planes = part.out, aligned_result or splits > 1, batch * splits
        piece = min(block_n, (32768 if stores_by_tma else 16384) // (block_m * out.itemsize))
        # A matrix addend passes through shared memory, to take the accumulator's layout.
        buffers = block_m * piece * out.itemsize + (min(4 * block_m * block_n, 32768) if adds_matrix else 0)
        p.launch(
            gems_matmul_persistent,
            min(planes * cdiv(m, block_m) * cdiv(n, block_n), problem.sm_count),
            out=describe(out, block_m, piece) if stores_by_tma else out,
            out_strides=None if stores_by_tma else strides_of(out),
            a=describe(a, block_m, block_k, a_transposed),
            b=describe(b, block_k, block_n, b_transposed),
            epilogue=epilogue_of(part),
            dims=Dims(
                M=Opaque(m),
                N=n,
                planes=1 if planes == 1 else Opaque(planes),
                steps=Opaque(steps),
                is_split_k=constant(splits > 1),
            ),
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            PIECE=piece,
            A_TRANSPOSED=a_transposed,
            B_TRANSPOSED=b_transposed,
            ACCUMULATOR=gemm.accumulator,
            PRECISION=precision,
            BEGIN=start.begin,
            **_launch_options(p, block_m, block_n, block_k, itemsize, buffers),
            **start.options,
        )
