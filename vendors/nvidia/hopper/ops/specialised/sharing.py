"""How programs share a tile: each helper sums a run of its steps, and its owner adds their sums in a fixed order.

Helpers never wait, and are the programs that start first, so an owner's wait ends even if not all programs fit on the
GPU at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.runtime import gluon
from flag_gems.runtime.gluon import gl, sync_warpgroup
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M

# Flags are uninitialised scratch, since zeroing them would take a launch. So a raised one holds 64 arbitrary bits,
# which its reader clears again.
_RAISED = gl.constexpr(0x7FF5_93C1_7FA6_D2B7)


class Partials(NamedTuple):
    """For each band of 64 rows of each helper's run: its float32 sums, and an int64 flag."""

    sums: Any
    flags: Any


@gluon.jit
def _by_thread(x):
    """A product's elements in an order in which each thread has 16 bytes, and each warp 512, side by side."""
    return x.reshape([4, 2, 8, x.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([WGMMA_M * x.shape[1]])


@gluon.jit
def _by_row(x):
    WIDTH: gl.constexpr = x.shape[0] // WGMMA_M
    return x.reshape([WIDTH // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([WGMMA_M, WIDTH])


@gluon.jit
def _addresses(partials, band, flat):
    return partials.sums + band * flat.shape[0] + gl.arange(0, flat.shape[0], flat.type.layout)


@gluon.jit
def hand_over(partials, band, sums):
    flat = _by_thread(sums)
    gl.store(_addresses(partials, band, flat), flat)
    sync_warpgroup()
    gl.atomic_xchg(partials.flags + band, _RAISED, sem="release")


@gluon.jit
def collect(partials, first, stride, count, sums):
    """`sums` plus those of `count` bands, which are `stride` apart."""
    flat = _by_thread(sums)
    raised = gl.to_tensor(_RAISED).to(gl.int64)
    for helper in range(count):
        band = first + helper * stride
        while gl.atomic_cas(partials.flags + band, raised, raised * 0, sem="acquire") != raised:
            pass
        flat += gl.load(_addresses(partials, band, flat), cache_modifier=".cg")
    return gl.convert_layout(_by_row(flat), sums.type.layout, assert_trivial=True)
