"""Norms whose statistic spans more than a program holds: partial sums, their combination, and a pass that applies them.

This is what `stages_forward` and `stages_backward` share.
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

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.normalization.parameters import load_wide
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Multiple, Opaque, TensorSpec


class Owners(NamedTuple):
    """Line i belongs to statistic or channel `i // run % count`."""

    run: Any
    count: Any


class Lines(NamedTuple):
    """A dense matrix of `number` lines, which are its rows or its columns."""

    number: int
    length: int
    are_columns: bool
    statistics: Owners
    channels: Owners | None  # None: there is a weight for each position along a line


def whole_rows(count: int, length: int) -> Lines:
    return Lines(count, length, False, Owners(1, count), None)


class Walk(NamedTuple):
    """`Lines` as a kernel sees them. A program takes KEPT lines, and of each one of `parts` stretches of `span`."""

    count: Any
    length: Any
    line_stride: Any
    step: Any
    parts: Any
    span: Any


def plan_walk(
    p: PlanBuilder, name: str, lines: Lines, x: TensorSpec, reduces: bool
) -> tuple[Walk, int, int, dict[str, Any]]:
    """The walk, its number of parts and of programs, and the kernel's constants."""
    count, length, columns = lines[:3]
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
    parts = max(p.hardware.processors * config["waves"] // blocks, 1)
    span = max(cdiv(cdiv(length, parts), along), 2 if reduces else 1) * along
    parts = cdiv(length, span)
    hinted = Multiple(inner, 4) if inner % 8 == 4 else inner  # 14 x 14 images still get 8-byte accesses
    shape: Any
    shape = (hinted, Opaque(length), 1, hinted) if columns else (Opaque(count), hinted, hinted, 1)
    constants = {"KEPT": kept, "ALONG": along, "INDEX": index_type(x), "num_warps": config["num_warps"]}
    return Walk._make((*shape, Opaque(parts), span)), parts, blocks * parts, constants


@triton.jit
def place(walk, program, KEPT: tl.constexpr, INDEX: tl.constexpr):
    """A program's lines and its part of them. Neighbouring programs take neighbouring memory."""
    if walk.line_stride == 1:
        blocks = tl.cdiv(walk.count, KEPT).to(tl.int32)
        block, part = program % blocks, program // blocks
    else:
        block, part = program // walk.parts, program % walk.parts
    start = part.to(INDEX) * walk.span
    line = block.to(INDEX) * KEPT + tl.arange(0, KEPT)
    return line, part, start, start + tl.minimum(walk.span, walk.length - start)


@triton.jit
def of_line(values, owners, line, walk):
    return load_wide(values + line // owners.run % owners.count, line < walk.count)[:, None]


@triton.jit
def tile_at(walk, line, start, stop, ALONG: tl.constexpr):
    line, position = line[:, None], start + tl.arange(0, ALONG)[None, :]
    return position, line * walk.line_stride + position * walk.step, (line < walk.count) & (position < stop)


@triton.jit
def store_partials(partials, walk, line, part, first, second):
    """`partials` is [parts, count, 2]."""
    line = line[:, None]
    at = partials + (part.to(line.dtype) * walk.count + line) * 2
    tl.store(at, first, line < walk.count)
    tl.store(at + 1, second, line < walk.count)


@triton.jit
def load_members(partials, walk, owners, owner, start, members, BLOCK: tl.constexpr):
    """BLOCK of the `members` partials of each `owner`: their part, their line, whether they exist, and their values."""
    member = start + tl.arange(0, BLOCK)[None, :]
    lines = members // walk.parts
    part, nth = member // lines, member % lines
    line = (nth // owners.run * owners.count + owner) * owners.run + nth % owners.run
    exists = (member < members) & (owner < owners.count)
    at = partials + (part * walk.count + line) * 2
    return part, line, exists, tl.load(at, exists, other=0.0), tl.load(at + 1, exists, other=0.0)


def combining(p: PlanBuilder, lines: Lines, parts: int, owners: Owners) -> tuple[int, int, dict[str, Any]]:
    """The partials of each owner, the programs, and their constants."""
    members = lines.number // owners.count * parts
    block = 16 if members <= 32 else 128 if members <= 256 else 512
    each = max(256 // block, 1)
    index = torch.int32 if lines.number * lines.length < 2**29 else torch.int64
    return members, cdiv(owners.count, each), {"OWNERS": each, "BLOCK": block, "INDEX": index}
