"""Lays out the warp-specialised kernel's shared memory, and launches it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from flag_gems.engines.layout import cdiv
from flag_gems.ops.products.epilogue import epilogue_of
from flag_gems.ops.products.gemm import Product, Start, strides_of
from flag_gems.ops.products.grouped import Groups
from flag_gems.ops.products.split import Allocate
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.gluon import gl
from flag_gems.runtime.operands import Descriptor, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.descriptors import describe
from flag_gems.vendors.nvidia.hopper.ops.specialised import work
from flag_gems.vendors.nvidia.hopper.ops.specialised.choice import Shape, Sharing
from flag_gems.vendors.nvidia.hopper.ops.specialised.kernel import gems_matmul_specialised
from flag_gems.vendors.nvidia.hopper.ops.specialised.sharing import Partials

LINE_BYTES = 128  # of a step along K, and of a row of a piece of the result
_ROWS = 64  # of a band
_MOST_STAGES = 8
_GROUPED_SWEEP = 16
_BARRIER_BYTES = 1024


class Tiling(NamedTuple):
    """All that the kernel is compiled for, beyond its arguments' types."""

    height: int
    width: int
    depth: int
    consumers: int  # warpgroups that multiply
    turns: bool  # two of them take whole tiles in turn, and do not share each tile's rows
    bands: int  # of 64 rows, that one of them holds
    stages: int
    buffers: int  # that each has for pieces of the result
    a_transposed: bool
    b_transposed: bool
    out_transposed: bool = False
    promoted: bool = False
    shares: bool = False  # see `sharing`
    grouped: bool = False
    windows: bool = False  # see `work.find_window`


@functools.cache
class _Constants:
    """A tiling as one compile-time argument, whose fields can be shapes and bounds of unrolled loops."""

    def __init__(self, tiling: Tiling) -> None:
        vars(self).update(zip(tiling._fields, map(gl.constexpr, tiling)))

    def __repr__(self) -> str:
        return "_".join(str(int(each.value)) for each in vars(self).values())  # part of the key of Triton's cache


@functools.cache
def _tiling(shape: Shape, shared_memory: int, out_bytes: int, operand_bytes: int, *flags: bool, **more: bool) -> Tiling:
    height, width, turns = shape
    consumers = 3 if height == 3 * _ROWS and not turns else 2
    bands = height // _ROWS // (1 if turns else consumers)
    buffers = 2 - bands * width * out_bytes // LINE_BYTES % 2  # it has to divide the number of pieces
    lines = (shared_memory - _BARRIER_BYTES) // LINE_BYTES - consumers * buffers * _ROWS
    stages = min(lines // (height + width), _MOST_STAGES)
    return Tiling(height, width, LINE_BYTES // operand_bytes, consumers, turns, bands, stages, buffers, *flags, **more)


@functools.cache
def _layout(itemsize: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=LINE_BYTES, element_bitwidth=8 * itemsize, rank=rank)


def _describe(x: TensorSpec, rows: int, columns: int, transposed: bool = False) -> Descriptor:
    tensor, block, _ = describe(x, rows, columns, transposed)
    return Descriptor(tensor, block, _layout(x.itemsize, len(block)))


def _describe_result(out: TensorSpec) -> Descriptor:
    return _describe(out, _ROWS, LINE_BYTES // out.itemsize)


def _describe_operands(a: TensorSpec, b: TensorSpec, tiling: Tiling) -> tuple[Descriptor, Descriptor]:
    left = _describe(a, _ROWS, tiling.depth, tiling.a_transposed)
    return left, _describe(b, tiling.depth, tiling.width, tiling.b_transposed)


def launch_dense(
    p: PlanBuilder, product: Product, transposed: tuple[bool, bool], shape: Shape, sharing: Sharing, sweep: int,
    promoted: bool, start: Start, allocate: Allocate,
) -> None:  # fmt: skip
    out, a, b = product[:3]
    (planes, m, n), hardware = out.shape, p.hardware
    tiles = planes * cdiv(m, shape.height) * cdiv(n, shape.width)
    shared = tiles % hardware.processors if sharing.helpers else 0
    tiling = _tiling(
        shape, hardware.shared_memory, out.itemsize, a.itemsize, *transposed, promoted=promoted, shares=shared > 0
    )
    bands = shared * sharing.helpers * shape.height // _ROWS
    partials = bands > 0 and Partials(
        allocate((bands, _ROWS, shape.width), torch.float32), allocate((bands,), torch.int64)
    )
    p.launch(
        gems_matmul_specialised,
        min(tiles + shared * sharing.helpers, hardware.processors),
        *(_describe_result(out), False, partials, *_describe_operands(a, b, tiling), epilogue_of(product) or False),
        work.DenseWork(sweep, tiles - shared, shared, cdiv(a.shape[2], tiling.depth), *sharing),
        *(m, n, work.find_dense, _Constants(tiling), start.begin),
        num_warps=4,
        **start.options,
    )


def _windows(x: TensorSpec, rows: int) -> TensorSpec:
    """Every run of `rows` rows of the one matrix of `x`, all of them inside it."""
    (_, height, width), pitch = x.shape, x.strides[1]
    return x.as_strided((height - rows + 1, rows, width), (pitch, pitch, 1))


def launch_grouped(p: PlanBuilder, groups: Groups, transposed: tuple[bool, bool], shape: Shape, start: Start) -> None:
    """Every descriptor lies inside its tensor: a load beyond its edges still touches memory near its start."""
    out, a, b, ends, by_depth = groups
    (_, m, k), n = a.shape, b.shape[2]
    flipped = out.strides[2] != 1
    flags = dict(out_transposed=flipped, grouped=True, windows=by_depth)
    tiling = _tiling(shape, p.hardware.shared_memory, out.itemsize, a.itemsize, *transposed, **flags)
    if by_depth:
        a, b = _windows(a.transpose(1, 2), tiling.depth).transpose(1, 2), _windows(b, tiling.depth)
    ragged = not by_depth and (out, strides_of(out))
    p.launch(
        gems_matmul_specialised,
        min(groups.most_tiles(tiling.height, tiling.width), p.hardware.processors),
        _describe_result(out.transpose(1, 2) if flipped else out),
        *(ragged, False, *_describe_operands(a, b, tiling), False),
        work.GroupedWork(_GROUPED_SWEEP, ends, ends.strides[0], groups.number, k),
        *(m, n, work.find_in_depths if by_depth else work.find_in_rows, _Constants(tiling), start.begin),
        num_warps=4,
        **start.options,
    )
