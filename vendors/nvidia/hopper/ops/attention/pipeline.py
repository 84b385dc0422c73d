"""What the three warp-specialised kernels share: wgmma layouts, ping-pong barriers and the persistent tile scheduler.

Each program is persistent, one for each SM. For a work item, every consumer warpgroup keeps 64 rows of one operand
resident, while a producer warp streams tiles of the other through a multistage buffer with TMA loads.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.attention.schedule import locate
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, sync_warpgroup, tma_store, tma_store_wait

_FIRST_PINGPONG_BARRIER = gl.constexpr(10)  # Triton takes the named barriers from 0 up, one for each partition


class Sizes(NamedTuple):
    high: int  # query i sees the keys up to i + high, inclusive
    queries: int
    keys: int
    group: int  # GQA: query heads for each KV head


@gluon.constexpr_function
def accumulator_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns):
    """The register layout of operand A, for a wgmma whose result has that many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=accumulator_layout(columns), k_width=2)


@gluon.jit
def make_buffers(source, STAGES: gl.constexpr):
    """Shared memory for `STAGES` tiles of the TMA descriptor `source`."""
    return gl.allocate_shared_memory(
        source.dtype, [STAGES, 1, 1, source.block_shape[2], source.block_shape[3]], source.layout
    )


@gluon.jit
def stage_tile(buffers, stage):
    return buffers.index(stage).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def as_operand(x, buffers):
    """An accumulator, rounded, as operand A of a wgmma whose operand B is a tile of `buffers`."""
    return gl.convert_layout(x.to(buffers.dtype), operand_layout(buffers.shape[4]))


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
def store_tile(target, buffers, stage, batch, head, first, values):
    """A TMA store of `values`, staged in a buffer that only this warpgroup uses."""
    tma_store_wait(0)
    sync_warpgroup()
    stage_tile(buffers, stage).store(values.to(target.dtype))
    fence_async_shared()
    sync_warpgroup()
    tma_store(target, [batch, head, first, 0], buffers.index(stage))


@gluon.jit
def _place_in_wave(order, wave):
    backwards = (order.last_section == 0) & (wave & 1 == 1)
    return gl.where(backwards, gl.num_programs(0) - 1 - gl.program_id(0), gl.program_id(0))


@gluon.jit
def count_items(order):
    """The number of work items of this program."""
    items = order.tiles * order.total
    full_waves = items // gl.num_programs(0)
    return full_waves + (_place_in_wave(order, full_waves) < items % gl.num_programs(0)).to(gl.int32)


@gluon.jit
def find_item(order, wave):
    """(batch, head, rank) of this program's item number `wave`, where rank 0 has the most work under a causal mask.

    To balance the programs, sections alternate between longest-first and shortest-first order, and the last is
    longest-first. If there is only one section, odd waves are handed to the programs in reverse instead.
    """
    batch, head, rank, section = locate(wave * gl.num_programs(0) + _place_in_wave(order, wave), order)
    return batch, head, gl.where((order.last_section - section) & 1 == 1, order.tiles - 1 - rank, rank)
