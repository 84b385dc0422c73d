"""The shared memory of the two backward kernels, which mirror each other: one keeps Q resident, the other K."""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import bias_tiles, parts
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M, Barriers

CONSUMERS = gl.constexpr(2)
ITEM_ROWS = gl.constexpr(128)


class SharedStorage(NamedTuple):
    """S = resident streamed^T, and dP is the same matmul of the partners. Q's partner is dO, and K's is V."""

    resident: tuple[gl.shared_memory_descriptor, ...]
    resident_partner: tuple[gl.shared_memory_descriptor, ...]
    streamed: tuple[gl.shared_memory_descriptor, ...]
    streamed_partner: tuple[gl.shared_memory_descriptor, ...]
    result: tuple[gl.shared_memory_descriptor, ...]
    resident_barriers: Barriers
    streamed_barriers: Barriers
    bias: bias_tiles.BiasBuffers | tuple[()]


@gluon.jit
def allocate(
    resident, resident_partner, streamed, streamed_partner, bias,
    QK_PARTS: gl.constexpr, V_PARTS: gl.constexpr, STAGES: gl.constexpr, RESIDENT_STAGES: gl.constexpr,
):  # fmt: skip
    """With two `RESIDENT_STAGES`, the producer loads the next item while this one is computed."""
    return SharedStorage(
        parts.make_buffers(resident, QK_PARTS, RESIDENT_STAGES * CONSUMERS),
        parts.make_buffers(resident_partner, V_PARTS, RESIDENT_STAGES * CONSUMERS),
        parts.make_buffers(streamed, QK_PARTS, STAGES),
        parts.make_buffers(streamed_partner, V_PARTS, STAGES),
        parts.make_buffers(resident, len(resident), CONSUMERS),
        multistage.make_barriers(RESIDENT_STAGES * CONSUMERS, 1),
        multistage.make_barriers(STAGES, CONSUMERS),
        bias_tiles.allocate(bias),
    )


@gluon.jit
def load_pair(
    source, partner, buffers, partner_buffers, barriers, iteration, origin, head, row, MORE_BYTES: gl.constexpr
):
    """Loads a tile and its partner into the next stage. Returns it, and its mbarrier for `MORE_BYTES` of loads."""
    ROWS: gl.constexpr = buffers[0].shape[-2]
    MAIN: gl.constexpr = buffers[0].shape[-1]
    OWN: gl.constexpr = parts.tile_bytes(ROWS, MAIN, buffers[len(buffers) - 1].shape[-1], len(buffers))
    PARTNER_PARTS: gl.constexpr = len(partner_buffers)
    OTHER: gl.constexpr = parts.tile_bytes(ROWS, MAIN, partner_buffers[PARTNER_PARTS - 1].shape[-1], PARTNER_PARTS)
    stage, mbar = multistage.producer_acquire(barriers, iteration, OWN + OTHER + MORE_BYTES)
    parts.load_tile(source, buffers, stage, mbar, origin, head, row)
    parts.load_tile(partner, partner_buffers, stage, mbar, origin, head, row)
    return stage, mbar


@gluon.jit
def load_resident(smem, resident, partner, done, origin, head, row):
    for consumer in gl.static_range(CONSUMERS):
        load_pair(
            resident, partner, smem.resident, smem.resident_partner, smem.resident_barriers,
            done * CONSUMERS + consumer, origin, head, row + consumer * WGMMA_M, 0,
        )  # fmt: skip


@gluon.jit
def wait_resident(smem, done, WARPGROUP: gl.constexpr):
    """(the stage, the resident tile and its partner as wgmma operands)."""
    stage = multistage.consumer_wait(smem.resident_barriers, done * CONSUMERS + WARPGROUP)
    own = stage if smem.resident[0].shape[0] > CONSUMERS else WARPGROUP  # a constant takes no register
    return stage, (parts.stage_tiles(smem.resident, own), parts.stage_tiles(smem.resident_partner, own))


@gluon.jit
def issue_scores(resident, buffers, stage):
    return parts.issue_scores(resident, buffers, stage, parts.zero_tile(buffers[0].shape[-2]))
