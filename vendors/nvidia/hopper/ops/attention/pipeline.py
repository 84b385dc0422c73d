"""Parts of the warp-specialised kernels: the forward pass's ping-pong barriers, and masks that take few registers.

Each program is persistent, one for each SM. For a work item, every consumer warpgroup keeps 64 rows of one operand
resident, while a producer warp streams tiles of the other through a multistage buffer with TMA loads.
"""

from __future__ import annotations

from flag_gems.ops.attention import scores
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl, tma_store_wait
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M

_FIRST_PINGPONG_BARRIER = gl.constexpr(10)  # Triton takes the named barriers from 0 up, one for each partition


@gluon.jit
def pingpong_wait(WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr):
    """Ping-pong scheduling: warpgroups issue their wgmmas in turn, so one's softmax overlaps the other's wgmmas."""
    if PINGPONG:
        barrier = gl.to_tensor(_FIRST_PINGPONG_BARRIER + WARPGROUP)
        gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pingpong_signal(WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr):
    if PINGPONG:
        barrier = gl.to_tensor(_FIRST_PINGPONG_BARRIER + WARPGROUP)
        gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def begin(WARPGROUP: gl.constexpr, CONSUMERS: gl.constexpr, PINGPONG: gl.constexpr):
    if WARPGROUP == CONSUMERS - 1:
        pingpong_signal(0, PINGPONG)


@gluon.jit
def finish(WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr):
    if WARPGROUP == 0:
        pingpong_wait(0, PINGPONG)  # consumes the last signal, so that no named barrier is left pending
    tma_store_wait(0)


@gluon.jit
def left_of(x, limits):
    """Whether each element of the accumulator `x` is in a column before its row's limit."""
    columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    # Bits 1 and 2 come from the lane. The others are constants, which then take no registers.
    return (columns & -7) < limits[:, None] - (columns & 6)


@gluon.jit
def indices(x, first_row, first_column):
    """The rows and the columns of the accumulator `x`, ready to broadcast."""
    rows = first_row + gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
    return rows, first_column + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]


@gluon.jit
def mask_keys(x, window, item, first, n, HIDDEN: gl.constexpr):
    """`HIDDEN` where the queries from `first` on do not see the keys from `n` on."""
    needs_mask = n + x.shape[1] > gl.minimum(first + item.high + 1, item.keys)
    if window.left is not False:
        needs_mask |= n < first + WGMMA_M - 1 + item.low
    if needs_mask:
        rows = first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, x.type.layout))
        x = gl.where(left_of(x, gl.minimum(rows + item.high + 1, item.keys) - n), x, HIDDEN)
        if window.left is not False:
            x = gl.where(left_of(x, rows + item.low - n), HIDDEN, x)
    return x


@gluon.jit
def score(product, scoring, item, first, n):
    rows, columns = indices(product, first, n)
    return scores.score(product, scoring, item.sequence, item.head, rows, columns, item.queries, item.keys)
