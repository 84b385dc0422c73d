"""Rings of buffers in shared memory, which one warp has the copy engine fill and warpgroups read."""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.runtime import gluon
from flag_gems.runtime.gluon import gl, mbarrier, sync_warpgroup

ROWS = gl.constexpr(64)  # of one warpgroup's product


class Ring(NamedTuple):
    """The barriers of a ring of buffers. Use number n of the ring is in slot `n % slots`."""

    filled: Any
    freed: Any


@gluon.jit
def make_ring(SLOTS: gl.constexpr, READERS: gl.constexpr):
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(freed.index(slot), count=READERS)
    return Ring(filled, freed)


@gluon.jit
def _position(ring, use):
    SLOTS: gl.constexpr = ring.filled.shape[0]
    use = use.to(gl.uint32)
    return (use % SLOTS).to(gl.int32), (use // SLOTS % 2).to(gl.int32)


@gluon.jit
def claim(ring, use, BYTES: gl.constexpr):
    """Wait until a slot is free. Returns it, and the barrier that copies of `BYTES` in all have to signal."""
    slot, phase = _position(ring, use)
    mbarrier.wait(ring.freed.index(slot), phase ^ 1)
    mbarrier.expect(ring.filled.index(slot), BYTES)
    return slot, ring.filled.index(slot)


@gluon.jit
def receive(ring, use):
    slot, phase = _position(ring, use)
    mbarrier.wait(ring.filled.index(slot), phase)
    return slot


@gluon.jit
def release(ring, slot, wanted=True):
    sync_warpgroup()  # one thread arrives for all
    mbarrier.arrive(ring.freed.index(slot), pred=wanted)
