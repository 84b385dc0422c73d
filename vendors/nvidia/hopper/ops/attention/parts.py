"""Tiles that are split along the head size, so that 80, 96 and 192 cost no more than their own columns.

Gluon's shapes are powers of two, so 80 is 64 + 16 and 192 is 3 x 64. Buffers and accumulators are tuples with an entry
for each part. A tensor has one TMA descriptor for its main parts, and a second if its last part is narrower.
"""

from __future__ import annotations

from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import (
    fence_async_shared,
    gl,
    sync_warpgroup,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M


@gluon.constexpr_function
def accumulator_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns, k_width=2):
    """The register layout of operand A, for a wgmma whose result has that many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=accumulator_layout(columns), k_width=k_width)


@gluon.constexpr_function
def descriptor_of(part, parts, descriptors):
    return descriptors - 1 if part == parts - 1 else 0


@gluon.constexpr_function
def tile_bytes(rows, main, last, parts):
    return 2 * rows * (main * (parts - 1) + last)


@gluon.jit
def make_buffers(source, PARTS: gl.constexpr, STAGES: gl.constexpr):
    """Shared memory for `STAGES` tiles of the descriptors `source`."""
    buffers = ()
    for part in gl.static_range(PARTS):
        each = source[descriptor_of(part, PARTS, len(source))]
        buffers += (
            gl.allocate_shared_memory(
                each.dtype, [STAGES, 1, 1, 1, each.block_shape[3], each.block_shape[4]], each.layout
            ),
        )
    return buffers


@gluon.jit
def stage_tile(buffer, stage):
    return buffer.index(stage).reshape([buffer.shape[-2], buffer.shape[-1]])


@gluon.jit
def stage_tiles(buffers, stage):
    tiles = ()
    for part in gl.static_range(len(buffers)):
        tiles += (stage_tile(buffers[part], stage),)
    return tiles


@gluon.jit
def load_tile(source, buffers, stage, mbar, origin, head, row):
    for part in gl.static_range(len(buffers)):
        each = source[descriptor_of(part, len(buffers), len(source))]
        tma_load(each, [origin[0], origin[1], head, row, part * buffers[0].shape[-1]], mbar, buffers[part].index(stage))


@gluon.jit
def store_tile(target, buffers, stage, origin, head, row, values, factor):
    """A TMA store of `values` times each row's `factor`, or of zeros where that is 0.

    `buffers` has an entry for each descriptor, and only this warpgroup uses their `stage`.
    """
    for part in gl.static_range(len(values)):
        each = target[descriptor_of(part, len(values), len(target))]
        buffer = buffers[descriptor_of(part, len(values), len(target))]
        own = by_row(factor, values[part])
        if part == 0 or descriptor_of(part, len(values), len(target)) == 0:
            tma_store_wait(0)
            sync_warpgroup()
        stage_tile(buffer, stage).store(gl.where(own == 0, 0.0, values[part] * own).to(each.dtype))
        fence_async_shared()
        sync_warpgroup()
        tma_store(each, [origin[0], origin[1], head, row, part * buffers[0].shape[-1]], buffer.index(stage))


@gluon.jit
def by_row(values, accumulator):
    """A vector with a number for each row, ready to broadcast to `accumulator`."""
    return gl.convert_layout(values, gl.SliceLayout(1, accumulator.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def zero_tile(COLUMNS: gl.constexpr):
    return gl.zeros([WGMMA_M, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def zeros(buffers):
    """Accumulators of 64 rows that are as wide as the tiles of `buffers`."""
    acc = ()
    for part in gl.static_range(len(buffers)):
        acc += (zero_tile(buffers[part].shape[-1]),)
    return acc


@gluon.jit
def scale_rows(acc, factor):
    scaled = ()
    for part in gl.static_range(len(acc)):
        scaled += (acc[part] * by_row(factor, acc[part]),)
    return scaled


@gluon.jit
def issue_scores(left, buffers, stage, into, ADDS: gl.constexpr = False):
    """Starts `left` times the transposed tile, which overwrites `into` or `ADDS` to it. A part is one wgmma group."""
    for part in gl.static_range(len(buffers)):
        right = stage_tile(buffers[part], stage).permute([1, 0])
        into = warpgroup_mma(left[part], right, into, use_acc=ADDS or part > 0, is_async=True)
    return into


@gluon.jit
def as_operand(x, buffers):
    """An accumulator, rounded, as operand A of a wgmma whose operand B is a tile of `buffers`."""
    return gl.convert_layout(x.to(buffers[0].dtype), operand_layout(buffers[0].shape[-1]))


@gluon.jit
def issue_products(operand, buffers, stage, acc):
    """Starts adding `operand` times the tile to `acc`. Each part is one wgmma group."""
    pending = ()
    for part in gl.static_range(len(acc)):
        left = gl.convert_layout(operand, operand_layout(buffers[part].shape[-1]), assert_trivial=True)
        pending += (warpgroup_mma(left, stage_tile(buffers[part], stage), acc[part], is_async=True),)
    return pending


@gluon.jit
def wait_products(pending, operand):
    """Waits for all wgmmas. `operand` keeps its registers until then."""
    acc = ()
    for part in gl.static_range(len(pending)):
        done, operand = warpgroup_mma_wait(0, deps=[pending[part], operand])
        acc += (done,)
    return acc
