"""Inclusive scans along any dim of any layout. The order of the additions depends on the shape alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flag_gems.engines import elementwise
from flag_gems.engines import scan_kernels as kernels
from flag_gems.engines.arguments import DeviceFunction
from flag_gems.engines.layout import cdiv, coalesce, index_type, next_power_of_2
from flag_gems.engines.lines import SMALL, Lines, length_of, lines_of, loosely
from flag_gems.engines.transposing import is_scattered, is_worth_tiling
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Int64, Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

_NARROWEST_RUN = 8  # of adjacent lines, for a tile to be laid across them
_SHORTEST_ALIGNED = 64
_LONG = 2**19
_FEWEST_TILES_TO_SPLIT = 6  # a shorter line is done before a second launch would start
_SLACK = 32  # elements by which a misaligned part falls short of whole tiles, so that it needs no further one


class Scan(NamedTuple):
    """An associative and commutative operation.

    Attributes:
        combine: `(a, b) -> a . b`, or with positions `(a, i, b, j) -> (value, position)`.
        paired: `(a, a_before, b, b_before) -> (a . b, a . b_before)`. Optional; it speeds up scans along outer dims.
    """

    name: str
    combine: DeviceFunction
    paired: DeviceFunction | None = None


def scan(p: PlanBuilder, rule: Scan, outs: Sequence[TensorSpec], x: TensorSpec, dim: int, identity: float) -> None:
    """`outs` has the result, whose dtype `x` is first converted to, and then the positions if `rule` tracks them."""
    if not x.numel:
        return
    dtype, length = outs[0].dtype, length_of(x, dim)
    compute = compute_type(dtype) if dtype.is_floating_point or dtype is torch.int64 else torch.int32
    sizes, (_, written) = coalesce(x.shape, [x.strides, outs[0].strides])
    stores = x.numel * (1 if len(outs) == 1 else 4)  # scattered positions cost several times as much
    is_misaligned = x.itemsize == 2 and length > _LONG and outs[0].aligned and not x.aligned
    if is_misaligned or (is_scattered(sizes, written) and is_worth_tiling(p, stores)):  # copy, and then scan in place
        elementwise.copy(p, outs[0], x)
        x = outs[0]
    count, (source, *targets) = lines_of(dim, x, *outs)
    run = source.sizes[-1].value if len(source.sizes) > 1 else count
    is_outer = source.step > 1 and source.strides[-1] < source.step
    is_serial = (length <= 32 or count >= 256 * p.hardware.sm_count) and is_outer and not (rule.paired and run >= 128)
    across = source.strides[-1] == 1 and source.step != 1 and run >= _NARROWEST_RUN and not is_serial
    features: dict[str, Any] = dict(length=length, lines=count, dtype=dtype, op=rule.name)
    if is_serial:  # a thread takes a line
        config = p.config(
            "scan_serial", dict(LANES=128, BLOCK=1, DEPTH=4 if length <= 4 else 8, num_warps=4), **features
        )
    elif across:
        config = p.config(
            "scan_across", _across_default(p, rule, count, run, length, x.itemsize), ragged=run % 8 != 0, **features
        )
    else:
        config = p.config("scan_along", _along_default(count, length, compute.itemsize, len(outs)), **features)
    lanes, block = config["LANES"], config["BLOCK"]
    depth = config["DEPTH"] if is_serial or (across and rule.paired) else 1
    programs = count // run * cdiv(run, lanes) if across else cdiv(count, lanes)
    tile = block * depth
    is_small = x.numel <= SMALL and length <= 512 and not across
    align = (
        1 if across or is_serial or is_small or length < _SHORTEST_ALIGNED else _alignment([source, *targets], length)
    )
    parts, sms = 1, p.hardware.sm_count
    if not is_serial and 3 * programs < 2 * sms and length > _FEWEST_TILES_TO_SPLIT * tile:
        # With the stores for ragged ends, an SM has the registers for only two programs of the largest tile.
        parts = 2 * sms // programs if align > 1 and tile >= 4096 else cdiv(4 * sms, programs)
    slack = _SLACK if align > 1 and parts > 1 and tile > _SLACK else 0
    span = cdiv(length + parts * slack, parts * max(tile, 8)) * max(tile, 8) - slack
    grid = (programs, cdiv(length, span))
    if is_small:
        source, *targets = map(loosely, (source, *targets))
    index = index_type(x, *outs)
    shared: dict[str, Any] = dict(
        x=source,
        width=run if across else Opaque(count),
        length=Opaque(length) if across or is_serial or is_small or align > 1 else length,
        span=Multiple(span, 8),
        identity=float(identity) if dtype.is_floating_point else Int64(int(identity)),
    )
    shared.update(COMBINE=rule.combine, ROUND=dtype, COMPUTE=compute, ACROSS=across, ALIGN=align, INDEX=index)
    shared.update(label=rule.name, num_warps=config["num_warps"])
    totals: tuple[TensorSpec, ...] = ()
    if grid[1] > 1:
        totals = tuple([p.empty((*grid, lanes), each) for each in (compute, index)[: len(outs)]])
        p.launch(kernels.scan_totals, grid, totals=totals, LANES=lanes, BLOCK=tile, **shared)
    shape = kernels.Tile(constant(lanes), constant(block), constant(depth), LOOP=constant(length + align - 1 > tile))
    p.launch(kernels.scan, grid, outs=tuple(targets), totals=totals, shape=shape, PAIRED=rule.paired, **shared)


def _along_default(count: int, length: int, itemsize: int, words: int) -> dict[str, int]:
    """An item with a position takes several times the instructions, so a thread gets fewer of them."""
    width = itemsize * words
    if words > 1 and 32 < length <= 2048 and count >= 1024:  # short steps waste little on padding
        return dict(LANES=8, BLOCK=32, num_warps=1) if length <= 512 else dict(LANES=4, BLOCK=64, num_warps=1)
    if words > 1 and length <= 512:
        block = max(next_power_of_2(length), 4)
        return dict(LANES=max(256 // block, 1), BLOCK=block, num_warps=4 if block <= 32 else 1)
    if length <= 128:
        block = 4 if length <= 4 else 16 if length <= 16 else 32 if length <= 32 else 128
        return dict(LANES=max((1024 if count * block >= 2**19 else 256) // block, 4), BLOCK=block, num_warps=4)
    if length <= 256:
        return dict(LANES=4, BLOCK=64, num_warps=1)
    if length <= 512:
        return dict(LANES=4, BLOCK=512, num_warps=4)
    if length <= 2048 or width > 4 or (count >= 1024 and length > 4096) or length > _LONG:
        return dict(LANES=1, BLOCK=2048, num_warps=4 if width <= 4 else 8)
    return dict(LANES=1, BLOCK=4096, num_warps=8)


def _across_default(p: PlanBuilder, rule: Scan, count: int, run: int, length: int, itemsize: int) -> dict[str, int]:
    """The widest tile that still gives every SM a program, down to 64 bytes."""
    lanes = 128 if length > 32 else 512 if itemsize < 8 else 256
    while lanes * itemsize > 64 and count < 1.8 * lanes * p.hardware.sm_count:
        lanes //= 2
    lanes = min(lanes, next_power_of_2(run))
    if not rule.paired:
        return dict(LANES=lanes, BLOCK=max(1024 // lanes, 8), DEPTH=1, num_warps=4)
    block = max(512 // lanes, 1) if length > 32 else 1 if lanes >= 128 else 4
    depth = 4 if length <= 4 and block == 1 else 8
    return dict(
        LANES=lanes,
        BLOCK=block,
        DEPTH=depth,
        num_warps=max(lanes * block // (64 if itemsize == 8 and length <= 32 else 128), 1),
    )


def _alignment(operands: Sequence[Lines], length: int) -> int:
    """The elements of a wide access, if lines start off such a boundary, and by as much in every operand."""
    strides = operands[0].strides
    if all(each.data.aligned and each.step == 1 and each.strides == strides for each in operands):
        if any(each % 8 for each in (length, *strides)):
            return 16 // operands[0].data.itemsize
    return 1
