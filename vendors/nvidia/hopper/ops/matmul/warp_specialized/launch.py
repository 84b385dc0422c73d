"""Lays out the warp-specialized kernel's shared memory, and launches it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flag_gems.engines.layout import cdiv
from flag_gems.ops.matmul.epilogue import epilogue_of
from flag_gems.ops.matmul.gemm import Gemm, Start, strides_of
from flag_gems.ops.matmul.grouped import Groups
from flag_gems.ops.matmul.split_k import Allocate
from flag_gems.runtime.adapters.gluon import gl
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Descriptor, Opaque, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.matmul.tma import describe
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized import scheduler
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.cost_model import StreamK, TileShape
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.kernel import Product, gems_matmul_warp_specialized
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.store import RaggedOut
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized.stream_k import Partials
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M

SWIZZLE_BYTES = 128  # of a row of each buffer in shared memory: block_k, or a piece of the result
_WGMMA_M = WGMMA_M.value
_MAX_STAGES = 8
_GROUPED_GROUP_M = 16
_BARRIER_BYTES = 1024


class Tiling(NamedTuple):
    """All that the kernel is compiled for, beyond its arguments' types."""

    block_m: int
    block_n: int
    block_k: int
    consumers: int  # warpgroups that issue wgmma
    pingpong: bool  # two consumers take whole tiles in turn. Otherwise they cooperate, and split each tile's rows
    subtiles: int  # of 64 rows, that one consumer accumulates
    stages: int
    buffers: int  # that each consumer has for its TMA stores
    a_transposed: bool
    b_transposed: bool
    out_transposed: bool = False
    promoted: bool = False  # see `precision_of`
    stream_k: bool = False
    grouped: bool = False
    windows: bool = False  # see `scheduler.find_window`
    siblings: bool = False  # see `handoff.Later`


@functools.cache
class Constants:
    """A tiling as one compile-time argument, whose fields can be shapes and bounds of unrolled loops."""

    def __init__(self, tiling: Tiling) -> None:
        vars(self).update(zip(tiling._fields, map(gl.constexpr, tiling)))

    def __repr__(self) -> str:
        return "_".join(str(int(each.value)) for each in vars(self).values())  # part of the key of Triton's cache


@functools.cache
def _tiling(
    shape: TileShape, shared_memory: int, out_bytes: int, operand_bytes: int, *flags: bool, **more: bool
) -> Tiling:
    block_m, block_n, pingpong = shape
    consumers = 3 if block_m == 3 * _WGMMA_M and not pingpong else 2
    subtiles = block_m // _WGMMA_M // (1 if pingpong else consumers)
    buffers = 2 - subtiles * block_n * out_bytes // SWIZZLE_BYTES % 2  # it has to divide the number of pieces
    free_rows = (shared_memory - _BARRIER_BYTES) // SWIZZLE_BYTES - consumers * buffers * _WGMMA_M
    stages = min(free_rows // (block_m + block_n), _MAX_STAGES)
    return Tiling(
        block_m, block_n, SWIZZLE_BYTES // operand_bytes, consumers, pingpong, subtiles, stages, buffers, *flags, **more
    )


@functools.cache
def _layout(itemsize: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=SWIZZLE_BYTES, element_bitwidth=8 * itemsize, rank=rank)


def _describe(x: TensorSpec, rows: int, columns: int, transposed: bool = False) -> Descriptor:
    tensor, block, _ = describe(x, rows, columns, transposed)
    return Descriptor(tensor, block, _layout(x.itemsize, len(block)))


def _describe_result(out: TensorSpec) -> Descriptor:
    return _describe(out, _WGMMA_M, SWIZZLE_BYTES // out.itemsize)


def describe_operands(a: TensorSpec, b: TensorSpec, tiling: Tiling) -> tuple[Descriptor, Descriptor]:
    left = _describe(a, _WGMMA_M, tiling.block_k, tiling.a_transposed)
    return left, _describe(b, tiling.block_k, tiling.block_n, tiling.b_transposed)


def launch_dense(
    p: PlanBuilder, gemm: Gemm, transposed: tuple[bool, bool], shape: TileShape, split: StreamK, group_m: int,
    promoted: bool, start: Start, allocate: Allocate, later: Sequence[tuple[TensorSpec, TensorSpec]] = (),
) -> None:  # fmt: skip
    """The products of the pairs in `later` are added to that of `gemm`."""
    out, a, b = gemm.out, gemm.a, gemm.b
    (planes, m, n), hardware = out.shape, p.hardware
    tiles = planes * cdiv(m, shape.block_m) * cdiv(n, shape.block_n)
    split_tiles = tiles % hardware.sm_count if split.peers else 0
    tiling = _tiling(
        shape,
        hardware.shared_memory,
        out.itemsize,
        a.itemsize,
        *transposed,
        promoted=promoted,
        stream_k=split_tiles > 0,
    )
    subtiles = split_tiles * split.peers * shape.block_m // _WGMMA_M
    partials = subtiles > 0 and Partials(
        allocate((subtiles, _WGMMA_M, shape.block_n), torch.float32), allocate((subtiles,), torch.int64)
    )
    steps = [cdiv(each.shape[2], tiling.block_k) for each, _ in [(a, b), *later]]
    products = [Product(*describe_operands(*pair, tiling), Opaque(n * tiling.block_k)) for pair, n in zip(later, steps)]
    a_blocks, b_blocks = describe_operands(a, b, tiling)
    p.launch(
        gems_matmul_warp_specialized,
        min(tiles + split_tiles * split.peers, hardware.sm_count),
        out=_describe_result(out),
        ragged=False,
        partials=partials,
        a=a_blocks,
        b=b_blocks,
        later=products or False,
        epilogue=epilogue_of(gemm) or False,
        work=scheduler.DenseWork(
            group_m=group_m,
            whole_tiles=tiles - split_tiles,
            split_tiles=split_tiles,
            steps=sum(steps),
            peers=split.peers,
            peer_steps=split.steps,
        ),
        M=m,
        N=n,
        SCHEDULE=scheduler.schedule_dense,
        T=Constants(tiling),
        BEGIN=start.begin,
        num_warps=4,
        **start.options,
    )


def _windows(x: TensorSpec, rows: int) -> TensorSpec:
    """Every window of `rows` consecutive rows of the one matrix of `x`."""
    (_, height, width), pitch = x.shape, x.strides[1]
    return x.as_strided((height - rows + 1, rows, width), (pitch, pitch, 1))


def launch_grouped(
    p: PlanBuilder, groups: Groups, transposed: tuple[bool, bool], shape: TileShape, start: Start
) -> None:
    """Each descriptor must lie inside its tensor: an out-of-bounds TMA load still touches memory near its base."""
    out, a, b, ends, along_k = groups.out, groups.a, groups.b, groups.ends, groups.along_k
    (_, m, k), n = a.shape, b.shape[2]
    flipped = out.strides[2] != 1
    flags = dict(out_transposed=flipped, grouped=True, windows=along_k)
    tiling = _tiling(shape, p.hardware.shared_memory, out.itemsize, a.itemsize, *transposed, **flags)
    if along_k:
        a, b = _windows(a.transpose(1, 2), tiling.block_k).transpose(1, 2), _windows(b, tiling.block_k)
    a_blocks, b_blocks = describe_operands(a, b, tiling)
    p.launch(
        gems_matmul_warp_specialized,
        min(groups.most_tiles(tiling.block_m, tiling.block_n), p.hardware.sm_count),
        out=_describe_result(out.transpose(1, 2) if flipped else out),
        ragged=False if along_k else RaggedOut(pointer=out, strides=strides_of(out)),
        partials=False,
        a=a_blocks,
        b=b_blocks,
        later=False,
        epilogue=False,
        work=scheduler.GroupedWork(
            group_m=_GROUPED_GROUP_M, ends=ends, stride=ends.strides[0], groups=groups.number, K=k
        ),
        M=m,
        N=n,
        SCHEDULE=scheduler.schedule_grouped_k if along_k else scheduler.schedule_grouped_m,
        T=Constants(tiling),
        BEGIN=start.begin,
        num_warps=4,
        **start.options,
    )
