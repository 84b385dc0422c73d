"""On Hopper, matmuls with an op's own epilogue get the warp-specialized kernel of `handoff`."""

from __future__ import annotations

from functools import partial

from flag_gems.engines.layout import cdiv
from flag_gems.fused.loss import head
from flag_gems.fused.matmul import gated, merged
from flag_gems.fused.matmul.fused_gemm import FusedGemm, Launcher, Matrix
from flag_gems.ops.matmul.gemm import as_batch
from flag_gems.runtime.declare import override
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import transpositions
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.handoff import Later, gems_matmul_handoff
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.launch import Constants, Tiling, describe_operands
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.scheduler import DenseWork

_TILING = Tiling(
    block_m=128, block_n=256, block_k=64, consumers=2, pingpong=False, subtiles=1, stages=4, buffers=0,
    a_transposed=False, b_transposed=False,
)  # fmt: skip


def _padded(size: int, block: int) -> int:
    return cdiv(size, block) * block


def _launch(p: PlanBuilder, gemm: FusedGemm) -> None:
    a, bs = as_batch(gemm.a), [as_batch(b) for b in gemm.bs]
    (_, m, k), n, start = a.shape, bs[0].shape[2], early_start(p)
    pairs = [(as_batch(x), as_batch(b)) for x, b in (*gemm.terms, *[(gemm.a, b) for b, _ in gemm.siblings])]
    supported(p.capabilities.gluon and a.itemsize == 2, "the warp-specialized kernel takes 16-bit operands")
    layout = transpositions(a, bs[0])
    is_alike = all(transpositions(*each) == layout for each in [(a, bs[-1]), *pairs])
    supported(layout is not None and is_alike, "TMA cannot read the operands")
    assert layout is not None
    supported(len(bs) == 1 or layout[1], "two weights must be contiguous along K")
    tiling = _TILING._replace(a_transposed=layout[0], b_transposed=layout[1], siblings=bool(gemm.siblings))
    part = tiling._replace(block_n=tiling.block_n // len(bs))
    depths = [_padded(each, tiling.block_k) for each in (k, *[x.shape[1] for x, _ in gemm.terms])]
    widths = [_padded(each, part.block_n) for each in (n, *[b.shape[1] for b, _ in gemm.siblings])]
    steps, tiles = sum(depths) // tiling.block_k, cdiv(m, tiling.block_m) * (sum(widths) // part.block_n)
    supported(steps >= tiling.stages - 1, "K is too short for the pipeline")
    outs: list[Matrix | bool] = [out for _, out in gemm.siblings] if gemm.siblings else [False] * len(pairs)
    offsets = widths if gemm.siblings else depths
    later = [
        Later(*describe_operands(*pair, part), out, pair[1].shape[2], Opaque(offset))
        for pair, out, offset in zip(pairs, outs, offsets)
    ]
    config = p.config("matmul_handoff", dict(GROUP_M=16, ROWS=8), m=m, n=n, k=k)
    left, b = describe_operands(a, bs[0], part)
    p.launch(
        gems_matmul_handoff,
        cdiv(tiles, cdiv(tiles, p.hardware.sm_count)),  # even waves take no longer, and share more in L2
        a=left,
        b=b,
        second_b=len(bs) > 1 and describe_operands(a, bs[1], part)[1],
        later=later or False,
        inputs=gemm.inputs or False,
        operands=gemm.operands,
        work=DenseWork(config["GROUP_M"], tiles, split_tiles=0, steps=steps, peers=0, peer_steps=0),
        all_columns=sum(widths),
        M=m,
        N=n,
        EPILOGUE=gemm.epilogue,
        ROWS=config["ROWS"],
        T=Constants(tiling),
        BEGIN=start.begin,
        label=gemm.name,
        num_warps=4,
        enable_reflect_ftz=True,  # denormals would double the instructions of an epilogue
        **start.options,
    )


for _key, _planner in (
    ("flag_gems::gated_linear", gated.plan_forward),
    ("flag_gems::gated_linear_backward", gated.plan_backward),
    ("flag_gems::merged_linear", merged.plan_merged),
    ("flag_gems::summed_matmul", merged.plan_summed),
    ("flag_gems::head_statistics", head.plan_statistics),
):
    override(_key, vendor="nvidia", arch="hopper")(partial(_planner, launcher=Launcher(_launch, _TILING.block_n)))
