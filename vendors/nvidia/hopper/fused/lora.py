"""On Hopper, a linear layer and its adapter run in the warp-specialized matmul."""

from __future__ import annotations

from functools import partial

from flag_gems.fused.lora.matmul import Pairs, plan_matmul
from flag_gems.ops.matmul.gemm import Gemm
from flag_gems.runtime.declare import override
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import has_tma_layout, transpositions
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.cost_model import StreamK, TileShape
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.launch import launch_dense

_GROUP_M = 8


def _launch(p: PlanBuilder, gemm: Gemm, later: Pairs) -> None:
    """One tile serves all lengths, so none waits for the compiler. Without stream-K, a new adapter changes no bit."""
    layout = transpositions(gemm.a, gemm.b)
    supported(p.capabilities.gluon and has_tma_layout(gemm.out), "no Gluon, or TMA cannot write the result")
    supported(layout and all(transpositions(*each) == layout for each in later), "TMA cannot read the operands")
    assert layout is not None
    launch_dense(p, gemm, layout, TileShape(128, 256), StreamK(), _GROUP_M, False, early_start(p), p.empty, later)


override("flag_gems::lora_matmul", vendor="nvidia", arch="hopper")(partial(plan_matmul, launch=_launch))
