"""Stream-K (Osama et al., 2023) for the last wave: programs that would be idle take over part of a tile's K loop.

Each such peer stores its partial accumulator to scratch and sets a flag. In the fix-up, the tile's owner adds the
partials in a fixed order, so the result is deterministic. Peers never wait, and are the programs that start first, so
the owner's wait ends even if not all programs fit on the GPU at once.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl, sync_warpgroup
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M

# Flags are uninitialised scratch, since zeroing them would take a launch. So a set flag is this unlikely 64-bit
# pattern, which the owner clears again.
_READY = gl.constexpr(0x7FF5_93C1_7FA6_D2B7)


class Partials(NamedTuple):
    """For each 64-row subtile of each peer's part: its float32 accumulator, and an int64 flag."""

    acc: TensorSpec
    flags: TensorSpec


@gluon.jit
def _by_thread(x):
    """Flattens a wgmma accumulator so that accesses coalesce: 16 contiguous bytes a thread, and 512 a warp."""
    return x.reshape([4, 2, 8, x.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([WGMMA_M * x.shape[1]])


@gluon.jit
def _by_row(x):
    """The inverse of `_by_thread`."""
    WIDTH: gl.constexpr = x.shape[0] // WGMMA_M
    return x.reshape([WIDTH // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([WGMMA_M, WIDTH])


@gluon.jit
def _addresses(partials, subtile, flat):
    return partials.acc + subtile * flat.shape[0] + gl.arange(0, flat.shape[0], flat.type.layout)


@gluon.jit
def store_partials(partials, subtile, acc):
    flat = _by_thread(acc)
    gl.store(_addresses(partials, subtile, flat), flat)
    sync_warpgroup()
    gl.atomic_xchg(partials.flags + subtile, _READY, sem="release")


@gluon.jit
def fix_up(partials, first, stride, count, acc):
    """`acc` plus `count` partials, which are `stride` apart. Waits for each."""
    flat = _by_thread(acc)
    ready = gl.to_tensor(_READY).to(gl.int64)
    for peer in range(count):
        subtile = first + peer * stride
        while gl.atomic_cas(partials.flags + subtile, ready, ready * 0, sem="acquire") != ready:
            pass
        flat += gl.load(_addresses(partials, subtile, flat), cache_modifier=".cg")
    return gl.convert_layout(_by_row(flat), acc.type.layout, assert_trivial=True)
