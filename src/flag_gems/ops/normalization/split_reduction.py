"""Norms as a split reduction, for statistics over more elements than one program holds.

There are three launches: partial sums, their combination, and an elementwise pass. split_forward.py and
split_backward.py have the kernels, and this file has their indexing.

The tensor is seen as a matrix of lines. All of a line belongs to one statistic, and a statistic has one or more lines:

| Norm                                      | A line is             | Lines of a statistic |
|-------------------------------------------|-----------------------|----------------------|
| layer norm of long rows                   | a row                 | one                  |
| group norm                                | a channel of an image | the group's channels |
| batch norm                                | a channel of an image | one from each image  |
| batch norm, channels last or small images | a column, strided     | one, or the pixels   |
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.normalization.parameters import load_wide
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec


class Grouping(NamedTuple):
    """Line i belongs to statistic or channel `i // run % number`."""

    run: int
    number: int


class Lines(NamedTuple):
    """A dense matrix of `number` lines, which are its rows or its columns."""

    number: int
    length: int
    are_columns: bool
    statistics: Grouping
    channels: Grouping | None  # None: there is a weight for each position along a line


def whole_rows(count: int, length: int) -> Lines:
    return Lines(count, length, False, Grouping(1, count), None)


class Partition(NamedTuple):
    """`Lines` as a kernel sees them. A program takes one of the `parts`, `span` long, of LINES lines."""

    lines: Integer
    length: Integer
    line_stride: Integer
    step: Integer
    parts: Integer
    span: Integer


def partition(
    p: PlanBuilder, name: str, lines: Lines, x: TensorSpec, reduces: bool
) -> tuple[Partition, int, int, dict[str, Any]]:
    """The partition, its number of parts, the grid, and the kernel's constants."""
    count, length, columns = lines.number, lines.length, lines.are_columns
    default = {
        "tile": 4096,
        "num_warps": 4,
        "waves": 4 if reduces else 8 if columns else 1024,
        "width": 64 if columns else 512,
    }
    config = p.config(name, default, columns=columns, length=length, numel=x.numel, dtype=x.dtype)
    inner = count if columns else length
    # Without vector accesses, each element takes its own address and mask, and a full tile too many registers.
    tile = config["tile"] // (4 if inner % 4 else x.itemsize // 2)
    if columns:
        kept = 16 if count <= 16 else config["width"] * (4 if length <= 512 and count >= 4096 else 1)
        along = tile // kept
    else:
        along = 64 if length <= 192 else 256 if length <= 1024 else tile if length >= 4 * tile else config["width"]
        kept = max(tile // along, 1)
    blocks = cdiv(count, kept)
    parts = max(p.hardware.sm_count * config["waves"] // blocks, 1)
    span = max(cdiv(cdiv(length, parts), along), 2 if reduces else 1) * along
    parts = cdiv(length, span)
    hinted = Multiple(inner, 4) if inner % 8 == 4 else inner  # 14 x 14 images still get 8-byte accesses
    shape: Any
    shape = (hinted, Opaque(length), 1, hinted) if columns else (Opaque(count), hinted, hinted, 1)
    constants = {"LINES": kept, "BLOCK": along, "INDEX": index_type(x), "num_warps": config["num_warps"]}
    return Partition._make((*shape, Opaque(parts), span)), parts, blocks * parts, constants


@triton.jit
def place(split, program, LINES: tl.constexpr, INDEX: tl.constexpr):
    """A program's lines and its part of them. Neighbouring programs take neighbouring memory."""
    if split.line_stride == 1:
        blocks = tl.cdiv(split.lines, LINES).to(tl.int32)
        block, part = program % blocks, program // blocks
    else:
        block, part = program // split.parts, program % split.parts
    start = part.to(INDEX) * split.span
    line = block.to(INDEX) * LINES + tl.arange(0, LINES)
    return line, part, start, start + tl.minimum(split.span, split.length - start)


@triton.jit
def of_line(values, groups, line, split):
    """The entry of `values` for each line's statistic or channel, as a column."""
    return load_wide(values + line // groups.run % groups.number, line < split.lines)[:, None]


@triton.jit
def tile_at(split, line, start, stop, BLOCK: tl.constexpr):
    line, position = line[:, None], start + tl.arange(0, BLOCK)[None, :]
    return position, line * split.line_stride + position * split.step, (line < split.lines) & (position < stop)


@triton.jit
def store_partials(partials, split, line, part, first, second):
    """`partials` is [parts, count, 2]."""
    line = line[:, None]
    at = partials + (part.to(line.dtype) * split.lines + line) * 2
    tl.store(at, first, line < split.lines)
    tl.store(at + 1, second, line < split.lines)


@triton.jit
def load_members(partials, split, groups, group, start, members, BLOCK: tl.constexpr):
    """Loads BLOCK of the `members` partials of each `group`. Returns their part, line, mask and two values."""
    member = start + tl.arange(0, BLOCK)[None, :]
    lines = members // split.parts
    part, nth = member // lines, member % lines
    line = (nth // groups.run * groups.number + group) * groups.run + nth % groups.run
    exists = (member < members) & (group < groups.number)
    at = partials + (part * split.lines + line) * 2
    return part, line, exists, tl.load(at, exists, other=0.0), tl.load(at + 1, exists, other=0.0)


def combining(p: PlanBuilder, lines: Lines, parts: int, groups: Grouping) -> tuple[int, int, dict[str, Any]]:
    """For the second launch: the number of partials in each group, the grid, and the constants."""
    members = lines.number // groups.number * parts
    block = 16 if members <= 32 else 128 if members <= 256 else 512 if members <= 2048 else 2048
    each = max(256 // block, 1)
    index = torch.int32 if lines.number * lines.length < 2**29 else torch.int64
    return (
        members,
        cdiv(groups.number, each),
        {"GROUPS": each, "BLOCK": block, "INDEX": index, "num_warps": max(block // 128, 4)},
    )
