"""Programmatic dependent launch (PDL): a kernel starts while the one before it in the stream still runs."""

from __future__ import annotations

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from flag_gems.ops.matmul.gemm import IN_ORDER, Start
from flag_gems.runtime.planning.builder import PlanBuilder


@triton.jit
def _wait_for_earlier_kernels():
    gdc_wait()
    gdc_launch_dependents()


_EARLY = Start(_wait_for_earlier_kernels, {"launch_pdl": True})


def early_start(p: PlanBuilder) -> Start:
    return _EARLY if p.capabilities.inline_asm else IN_ORDER
