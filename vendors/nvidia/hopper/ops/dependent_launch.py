"""Programmatic dependent launch (PDL): a kernel starts while the one before it in the stream still runs."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from flag_gems.ops.matmul.gemm import IN_ORDER, Start
from flag_gems.runtime.planning.builder import PlanBuilder


@triton.jit
def _wait_for_earlier_kernels():
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def prefetch_bytes(pointers, sizes):
    """To L2, which is coherent: so an earlier kernel may still be writing there. Both are multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r", [pointers.to(tl.int64), sizes.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _prefetch_rows(rows, count):
    # With as many elements as threads, no element is held twice, so one thread asks for each row.
    is_first = tl.arange(0, (255 + rows.shape[0]) // rows.shape[0])[None, :] == 0
    prefetch_bytes(rows[:, None], tl.where(is_first, count * (rows.dtype.element_ty.primitive_bitwidth // 8), 0))


_EARLY = Start(_wait_for_earlier_kernels, {"launch_pdl": True}, _prefetch_rows)


def early_start(p: PlanBuilder) -> Start:
    return _EARLY if p.capabilities.inline_asm else IN_ORDER
