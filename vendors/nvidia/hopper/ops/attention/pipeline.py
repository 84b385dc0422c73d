"""What the three kernels share: one warp copies tiles to shared memory, and warpgroups multiply them.

Programs are persistent. For each work item, every consuming warpgroup holds 64 rows of its own, and all of them read
one stream of tiles from the other side of the product.
"""

from __future__ import annotations

from flag_gems.ops.attention.schedule import locate
from flag_gems.runtime import gluon
from flag_gems.runtime.gluon import fence_async_shared, gl, sync_warpgroup, tma_store, tma_store_wait

_FIRST_TURN_BARRIER = gl.constexpr(10)  # Triton takes the named barriers from 0 up, one for each partition


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns):
    """Of the left operand, in registers, of a product with that many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=product_layout(columns), k_width=2)


@gluon.jit
def make_buffers(source, SLOTS: gl.constexpr):
    """For tiles of the descriptor `source`."""
    return gl.allocate_shared_memory(
        source.dtype, [SLOTS, 1, 1, source.block_shape[2], source.block_shape[3]], source.layout
    )


@gluon.jit
def matrix(buffers, slot):
    return buffers.index(slot).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def as_operand(x, buffers):
    """The result of one product as the left operand of another, with a tile from `buffers`."""
    return gl.convert_layout(x.to(buffers.dtype), operand_layout(buffers.shape[4]))


@gluon.jit
def await_turn(WHO: gl.constexpr, TURNS: gl.constexpr):
    """Warpgroups that take turns to start their products keep out of step: one's softmax hides behind the other's."""
    if TURNS:
        barrier = gl.to_tensor(_FIRST_TURN_BARRIER + WHO)
        gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def give_turn(WHO: gl.constexpr, TURNS: gl.constexpr):
    if TURNS:
        barrier = gl.to_tensor(_FIRST_TURN_BARRIER + WHO)
        gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def begin(ME: gl.constexpr, CONSUMERS: gl.constexpr, TURNS: gl.constexpr):
    if ME == CONSUMERS - 1:
        give_turn(0, TURNS)


@gluon.jit
def finish(ME: gl.constexpr, TURNS: gl.constexpr):
    if ME == 0:
        await_turn(0, TURNS)  # leaves no barrier half passed
    tma_store_wait(0)


@gluon.jit
def left_of(x, limits):
    """Whether each element of a product is in a column before its row's limit."""
    columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    # Bits 1 and 2 come from the lane. The others are constants, which then take no registers.
    return (columns & -7) < limits[:, None] - (columns & 6)


@gluon.jit
def write_tile(target, buffers, slot, batch, head, first, values):
    """Store `values` by way of a buffer that only this warpgroup uses."""
    tma_store_wait(0)
    sync_warpgroup()
    matrix(buffers, slot).store(values.to(target.dtype))
    fence_async_shared()
    sync_warpgroup()
    tma_store(target, [batch, head, first, 0], buffers.index(slot))


@gluon.jit
def _place_in_wave(order, wave):
    backwards = (order.last_section == 0) & (wave & 1 == 1)
    return gl.where(backwards, gl.num_programs(0) - 1 - gl.program_id(0), gl.program_id(0))


@gluon.jit
def count_items(order):
    """Of this program."""
    items = order.tiles * order.total
    whole = items // gl.num_programs(0)
    return whole + (_place_in_wave(order, whole) < items % gl.num_programs(0)).to(gl.int32)


@gluon.jit
def find_item(order, wave):
    """(batch, head, rank) of this program's item number `wave`, where rank 0 has the most work under a causal mask.

    Work falls and rises from one section to the next, and falls in the last. A single section is dealt out forwards and
    backwards in turn. Either way, all programs get about the same amount.
    """
    batch, head, rank, section = locate(wave * gl.num_programs(0) + _place_in_wave(order, wave), order)
    return batch, head, gl.where((order.last_section - section) & 1 == 1, order.tiles - 1 - rank, rank)
