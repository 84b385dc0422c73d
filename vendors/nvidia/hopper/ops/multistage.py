"""The mbarriers of a multistage pipeline: a producer warp fills buffers with TMA loads, and warpgroups read them.

Each stage has a `full` and an `empty` mbarrier. Iteration `i` uses stage `i % STAGES`, and waits for the phase
`i // STAGES % 2`. The functions are named after those of CUTLASS's pipelines.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl, mbarrier, sync_warpgroup

WGMMA_M = gl.constexpr(64)  # the rows of one warpgroup's wgmma


class Barriers(NamedTuple):
    full: gl.shared_memory_descriptor  # [STAGES, 1]: the stage's TMA loads have landed
    empty: gl.shared_memory_descriptor  # [STAGES, 1]: every consumer has read the stage


@gluon.jit
def make_barriers(STAGES: gl.constexpr, CONSUMERS: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return Barriers(full, empty)


@gluon.jit
def _stage_and_phase(barriers, iteration):
    STAGES: gl.constexpr = barriers.full.shape[0]
    iteration = iteration.to(gl.uint32)
    return (iteration % STAGES).to(gl.int32), (iteration // STAGES % 2).to(gl.int32)


@gluon.jit
def producer_acquire(barriers, iteration, BYTES: gl.constexpr):
    """Waits until a stage is empty. Returns it, and the mbarrier to give to TMA loads of `BYTES` in all."""
    stage, phase = _stage_and_phase(barriers, iteration)
    mbarrier.wait(barriers.empty.index(stage), phase ^ 1)
    mbarrier.expect(barriers.full.index(stage), BYTES)
    return stage, barriers.full.index(stage)


@gluon.jit
def consumer_wait(barriers, iteration):
    """Waits until a stage is full, and returns it."""
    stage, phase = _stage_and_phase(barriers, iteration)
    mbarrier.wait(barriers.full.index(stage), phase)
    return stage


@gluon.jit
def consumer_release(barriers, stage, pred=True):
    sync_warpgroup()  # one thread arrives for the whole warpgroup
    mbarrier.arrive(barriers.empty.index(stage), pred=pred)
