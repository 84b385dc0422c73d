"""Lays out the warp-specialised kernel's shared memory, and launches it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.products.epilogue import epilogue_of
from flag_gems.ops.products.grouped import Groups
from flag_gems.ops.products.product import Product, Start, strides_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Descriptor, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.specialised import work
from flag_gems.vendors.nvidia.hopper.ops.specialised.kernel import gems_matmul_specialised

LINE_BYTES = 128  # of a step along K, and of a row of a piece of the result
_ROWS = 64  # of a band
_MOST_STAGES = 8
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
    band: int
    lag: int
    a_transposed: bool
    b_transposed: bool
    out_transposed: bool = False
    promoted: bool = False
    windows: bool = False  # see `work.find_window`


@functools.cache
class _Constants:
    """A tiling as one compile-time argument. Triton 3.6 loses the constants of a tuple that a loop passes by."""

    def __init__(self, tiling: Tiling) -> None:
        vars(self).update({name: gl.constexpr(value) for name, value in tiling._asdict().items()})

    def __repr__(self) -> str:
        return "_".join(str(int(each.value)) for each in vars(self).values())  # part of the key of Triton's cache


def _tiling(
    p: PlanBuilder, config: dict[str, Any], out: TensorSpec, a: TensorSpec, *flags: bool, **more: bool
) -> Tiling:
    height, width, turns = config["BLOCK_M"], config["BLOCK_N"], bool(config.get("TURNS"))
    consumers = 3 if height == 3 * _ROWS and not turns else 2
    bands = height // _ROWS // (1 if turns else consumers)
    pieces = bands * width * out.itemsize // LINE_BYTES
    buffers = config.get("BUFFERS", 2 - pieces % 2)
    lines = (p.hardware.shared_memory - _BARRIER_BYTES) // LINE_BYTES - consumers * buffers * _ROWS
    stages = min(lines // (height + width), _MOST_STAGES)
    band = config.get("BAND", 16)
    return Tiling(
        height,
        width,
        LINE_BYTES // a.itemsize,
        consumers,
        turns,
        bands,
        stages,
        buffers,
        band,
        config.get("LAG", 0),
        *flags,
        **more,
    )


@functools.cache
def _layout(itemsize: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=LINE_BYTES, element_bitwidth=8 * itemsize, rank=3)


def _describe(x: TensorSpec, rows: int, columns: int, transposed: bool = False) -> Descriptor:
    """Of blocks of a matrix of the 3-d `x`, or of its transpose. Matrices that are all the same count as one."""
    (batch, height, width), (between, pitch, across) = x.shape, x.strides
    if transposed:
        height, width, pitch, rows, columns = width, height, across, columns, rows
    if batch == 1 or not between:
        batch, between = 1, pitch
    return Descriptor(
        x.as_strided((batch, height, width), (between, pitch, 1)), (1, rows, columns), _layout(x.itemsize)
    )


def _describe_result(out: TensorSpec) -> Descriptor:
    return _describe(out, _ROWS, LINE_BYTES // out.itemsize)


def _describe_operands(a: TensorSpec, b: TensorSpec, tiling: Tiling) -> tuple[Descriptor, Descriptor]:
    left = _describe(a, _ROWS, tiling.depth, tiling.a_transposed)
    return left, _describe(b, tiling.depth, tiling.width, tiling.b_transposed)


def launch_dense(
    p: PlanBuilder, product: Product, transposed: tuple[bool, bool], config: dict[str, Any], steps: int,
    promoted: bool, start: Start,
) -> None:  # fmt: skip
    """If `out` has more matrices than the operands, they are the sums over consecutive runs of `steps` steps."""
    out, a, b = product[:3]
    planes, m, n = out.shape
    tiling = _tiling(p, config, out, a, *transposed, promoted=promoted)
    a_step, b_step = (int(x.shape[0] > 1 and x.strides[0] != 0) for x in (a, b))
    p.launch(
        gems_matmul_specialised,
        min(planes * cdiv(m, tiling.height) * cdiv(n, tiling.width), p.hardware.processors),
        *(_describe_result(out), False, *_describe_operands(a, b, tiling), epilogue_of(product) or False),
        work.DenseWork(planes, steps, a_step, b_step, steps * tiling.depth if planes > a.shape[0] else 0),
        *(m, n, work.find_dense, _Constants(tiling), start.begin),
        num_warps=4,
        **start.options,
    )


def _windows(x: TensorSpec, rows: int) -> TensorSpec:
    """Every run of `rows` rows of the one matrix of `x`, all of them inside it."""
    (_, height, width), pitch = x.shape, x.strides[1]
    return x.as_strided((height - rows + 1, rows, width), (pitch, pitch, 1))


def launch_grouped(
    p: PlanBuilder, groups: Groups, transposed: tuple[bool, bool], config: dict[str, Any], start: Start
) -> None:
    out, a, b, ends, by_depth = groups
    (_, m, k), n = a.shape, b.shape[2]
    flipped = out.strides[2] != 1
    tiling = _tiling(p, config, out, a, *transposed, out_transposed=flipped, windows=by_depth)
    if by_depth:
        a, b = _windows(a.transpose(1, 2), tiling.depth).transpose(1, 2), _windows(b, tiling.depth)
    p.launch(
        gems_matmul_specialised,
        min(groups.most_tiles(tiling.height, tiling.width), p.hardware.processors),
        _describe_result(out.transpose(1, 2) if flipped else out),
        not by_depth and (out, strides_of(out)),
        *(*_describe_operands(a, b, tiling), False, work.GroupedWork(ends, ends.strides[0], groups.number, k), m, n),
        *(work.find_in_depths if by_depth else work.find_in_rows, _Constants(tiling), start.begin),
        num_warps=4,
        **start.options,
    )
