"""The two ops of `torch.amp.GradScaler`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.foreach import batches, check_lists
from flag_gems.engines.foreach_kernels import locate
from flag_gems.ops.foreach.optimizers import check_scalars
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

_UNSCALED = (torch.float16, torch.float32, torch.float64)


@triton.jit
def _unscale(pointers, mask, factor):
    """Returns where the values were not finite."""
    x = tl.load(pointers, mask).to(factor.dtype)
    tl.store(pointers, x * factor, mask)
    return (x != x) | (tl.abs(x) == float("inf"))


@triton.jit
def gems_amp_unscale(table, found_inf, inverse_scale, BLOCK: tl.constexpr):
    row, start, tail, end = locate(table, BLOCK)
    factor = tl.load(inverse_scale).to(tl.float64 if row[0].dtype.element_ty == tl.float64 else tl.float32)
    lanes = tl.arange(0, BLOCK)
    found = tl.zeros([BLOCK], tl.int1)
    for at in range(start, tail, BLOCK):
        found |= _unscale(row[0] + at + lanes, None, factor)
    if tail < end:
        inside = tail + lanes < end
        found |= _unscale(row[0] + tail + lanes, inside, factor) & inside
    tl.store(found_inf, 1.0, tl.max(found.to(tl.int32)) > 0)


@op("_amp_foreach_non_finite_check_and_unscale_", name="_amp_foreach_non_finite_check_and_unscale", dtypes=_UNSCALED)
def unscale_(p: PlanBuilder, grads: list[TensorSpec], found_inf: TensorSpec, inverse_scale: TensorSpec) -> None:
    check_lists(grads)
    check_scalars(found_inf, inverse_scale)
    valid(all(each.dtype in _UNSCALED and not each.is_expanded() for each in grads), "a gradient cannot be unscaled")
    dense = [each if each.is_dense() else elementwise.contiguous(p, each) for each in grads]
    for batch in batches(p, "foreach", [(each,) for each in dense]):
        p.launch(
            gems_amp_unscale, batch.programs, table=batch.table, found_inf=Opaque(found_inf),
            inverse_scale=Opaque(inverse_scale), **batch.options,
        )  # fmt: skip
    for grad, unscaled in zip(grads, dense):
        if unscaled is not grad:
            elementwise.copy(p, grad, unscaled)


@triton.jit(do_not_specialize=["scale", "streak", "found_inf", "interval"])
def gems_amp_update_scale(scale, streak, found_inf, growth, backoff, interval):
    before, steps, failed = tl.load(scale), tl.load(streak) + 1, tl.load(found_inf) != 0
    grown = (before.to(tl.float64) * growth).to(tl.float32)
    grows = (steps == interval) & (tl.abs(grown) < float("inf"))
    tl.debug_barrier()
    tl.store(scale, tl.where(failed, (before.to(tl.float64) * backoff).to(tl.float32), tl.where(grows, grown, before)))
    tl.store(streak, tl.where(failed | (steps == interval), 0, steps))


@op("_amp_update_scale_", name="_amp_update_scale", dtypes=[torch.float32])
def update_scale_(
    p: PlanBuilder,
    scale: TensorSpec,
    streak: TensorSpec,
    found_inf: TensorSpec,
    growth: Number,
    backoff: Number,
    interval: int,
) -> TensorSpec:
    check_scalars(scale, found_inf)
    valid(streak.numel == 1 and streak.dtype is torch.int32, "the growth tracker is not one int32")
    p.launch(
        gems_amp_update_scale, 1, scale=scale, streak=streak, found_inf=found_inf, growth=growth.as_float(),
        backoff=backoff.as_float(), interval=interval, num_warps=1,
    )  # fmt: skip
    return scale
