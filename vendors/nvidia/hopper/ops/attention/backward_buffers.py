"""The shared memory of the two backward kernels, which mirror each other: one keeps Q resident, the other K."""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_load, warpgroup_mma
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import pipeline
from flag_gems.vendors.nvidia.hopper.ops.attention.pipeline import accumulator_layout, operand_layout, stage_tile
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M, Barriers

CONSUMERS = gl.constexpr(2)


class SharedStorage(NamedTuple):
    """S = resident streamed^T, and dP is the same matmul of the partners. Q's partner is dO, and K's is V."""

    resident: gl.shared_memory_descriptor
    resident_partner: gl.shared_memory_descriptor
    streamed: gl.shared_memory_descriptor
    streamed_partner: gl.shared_memory_descriptor
    result: gl.shared_memory_descriptor
    resident_barriers: Barriers
    streamed_barriers: Barriers


@gluon.jit
def allocate(resident, streamed, STAGES: gl.constexpr):
    return SharedStorage(
        pipeline.make_buffers(resident, CONSUMERS),
        pipeline.make_buffers(resident, CONSUMERS),
        pipeline.make_buffers(streamed, STAGES),
        pipeline.make_buffers(streamed, STAGES),
        pipeline.make_buffers(resident, CONSUMERS),
        multistage.make_barriers(CONSUMERS, 1),
        multistage.make_barriers(STAGES, CONSUMERS),
    )


@gluon.jit
def load_resident(smem, resident, partner, wave, batch, head, first):
    for consumer in gl.static_range(CONSUMERS):
        stage, mbar = multistage.producer_acquire(
            smem.resident_barriers, wave * CONSUMERS + consumer, 2 * resident.block_type.nbytes
        )
        tma_load(resident, [batch, head, first + consumer * WGMMA_M, 0], mbar, smem.resident.index(stage))
        tma_load(partner, [batch, head, first + consumer * WGMMA_M, 0], mbar, smem.resident_partner.index(stage))


@gluon.jit
def resident_operands(smem, stage, IN_REGISTERS: gl.constexpr):
    """The resident tiles as wgmma operands. `IN_REGISTERS` loads them, which frees their buffers for the next item."""
    if IN_REGISTERS:
        resident = stage_tile(smem.resident, stage).load(operand_layout(smem.streamed.shape[3]))
        partner = stage_tile(smem.resident_partner, stage).load(operand_layout(smem.streamed.shape[3]))
        fence_async_shared()
        multistage.consumer_release(smem.resident_barriers, stage)
    else:
        resident = stage_tile(smem.resident, stage)
        partner = stage_tile(smem.resident_partner, stage)
    return resident, partner


@gluon.jit
def issue_wgmma(resident, buffers, stage):
    COLUMNS: gl.constexpr = buffers.shape[3]
    unused = gl.zeros([WGMMA_M, COLUMNS], gl.float32, accumulator_layout(COLUMNS))
    return warpgroup_mma(resident, stage_tile(buffers, stage).permute([1, 0]), unused, use_acc=False, is_async=True)
