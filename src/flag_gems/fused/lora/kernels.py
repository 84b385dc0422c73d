"""The thin matmuls of LoRA (Hu et al., 2021), y = x W^T + scale * dropout(x) A^T B^T, and of its backward pass.

    shrink:           hidden = scale * (mask * x) @ weight^T      [tokens, rank]
    expand:           out += mask * (hidden @ weight)             [tokens, width]
    weight gradient:  hidden^T @ (mask * x)                       [rank, width]

Each moves a [tokens, width] matrix through memory once, which is all its cost. So casts and the dropout mask are
applied in registers. One launch serves a group of adapters, whose widths may differ. Neighbouring programs take the
same tile for different adapters, so an input that they share is read from memory once, and then from L2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.planning.operands import Opaque


class Division(NamedTuple):
    """How a launch divides a sum among its programs."""

    adapters: Opaque
    steps: Opaque  # the blocks in each split


class Expansion(NamedTuple):
    terms: Opaque  # the adapters that add to one output
    column_blocks: Opaque


@triton.jit
def pick(items, index):
    """`items[index]` for an index that is no constant."""
    item = items[0]
    for i in tl.static_range(1, len(items)):
        item = tl.where(index == i, items[i], item)
    return item


@triton.jit
def remainder(x):
    """What rounding to bfloat16 loses."""
    return (x.to(tl.float32) - x.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _dot(a, b, acc, PRECISION: tl.constexpr):
    """`split` takes an operand as the sum of two bfloat16 numbers: 16 bits of precision, on the tensor cores."""
    if PRECISION == "ieee" or PRECISION == "tf32":
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision=PRECISION)
    else:
        left, right = a.to(tl.bfloat16), b.to(tl.bfloat16)
        if PRECISION == "split" and a.dtype != tl.bfloat16:
            acc = tl.dot(remainder(a), right, acc)
        if PRECISION == "split" and b.dtype != tl.bfloat16:
            acc = tl.dot(left, remainder(b), acc)
        acc = tl.dot(left, right, acc)
    return acc


@triton.jit
def _weight_offsets(ranks, columns, width, RANK: tl.constexpr, TRANSPOSED: tl.constexpr):
    return columns * RANK + ranks if TRANSPOSED else ranks * width + columns


@triton.jit
def _is_kept(masks, adapter, rows, columns, tokens, width):
    offsets = (adapter.to(tl.int64) * tokens + rows) * width + columns
    return tl.load(masks.to(tl.pointer_type(tl.int8)) + offsets, (rows < tokens) & (columns < width), 0) != 0


@triton.jit
def _load_input(x, stride, masks, adapter, rows, columns, tokens, width):
    tile = tl.load(x + rows * stride + columns, (rows < tokens) & (columns < width), 0.0)
    if masks is not None:
        tile = tl.where(_is_kept(masks, adapter, rows, columns, tokens, width), tile, 0.0).to(tile.dtype)
    return tile


@triton.jit
def gems_lora_shrink(
    partials, xs, strides, widths, weights, masks, scale, tokens, division,
    RANK: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_T tokens through a split of the width. `partials` is [splits, count, tokens, RANK]."""
    count, steps = division.adapters, division.steps
    adapter, split = tl.program_id(0) % count, tl.program_id(1)
    x, stride, width = pick(xs, adapter), pick(strides, adapter), pick(widths, adapter)
    weight = pick(weights, adapter)
    rows = (tl.program_id(0) // count).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    ranks = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    acc = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(width, BLOCK_W))):
        columns = step * BLOCK_W + tl.arange(0, BLOCK_W)
        tile = _load_input(x, stride, masks, adapter, rows, columns[None, :], tokens, width)
        offsets = _weight_offsets(ranks, columns[:, None], width, RANK, TRANSPOSED)
        acc = _dot(tile, tl.load(weight + offsets, (columns[:, None] < width) & (ranks < RANK), 0.0), acc, PRECISION)
    lines = (split * count + adapter).to(tl.int64) * tokens + rows
    tl.store(partials + lines * RANK + ranks, acc * scale.to(tl.float32), (rows < tokens) & (ranks < RANK))


@triton.jit
def gems_lora_expand(
    outs, addends, strides, widths, hidden, weights, masks, tokens, work,
    RANK: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """A program adds `terms` adapters to one tile: all of the group if they share the output, and otherwise one.

    `addends` have the strides of `outs`, and may be those. None stands for zeros.
    """
    first, terms, column_blocks = tl.program_id(1), work.terms, work.column_blocks
    out, stride, width = pick(outs, first), pick(strides, first), pick(widths, first)
    start = tl.program_id(0) % column_blocks * BLOCK_W
    if start >= width:
        return
    rows = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = start + tl.arange(0, BLOCK_W)[None, :]
    places, is_inside = rows * stride + columns, (rows < tokens) & (columns < width)
    if addends is not None:
        addend = tl.load(pick(addends, first) + places, is_inside, 0.0)
    acc = tl.zeros((BLOCK_T, BLOCK_W), tl.float32)
    rank_blocks: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    for step in range(terms * rank_blocks):
        adapter, ranks = first + step // rank_blocks, step % rank_blocks * BLOCK_R + tl.arange(0, BLOCK_R)
        lines = adapter.to(tl.int64) * tokens + rows
        left = tl.load(hidden + lines * RANK + ranks[None, :], (rows < tokens) & (ranks[None, :] < RANK), 0.0)
        offsets = _weight_offsets(ranks[:, None], columns, width, RANK, TRANSPOSED)
        right = tl.load(pick(weights, adapter) + offsets, (ranks[:, None] < RANK) & (columns < width), 0.0)
        if masks is None:
            acc = _dot(left, right, acc, PRECISION)
        else:
            term = _dot(left, right, tl.zeros_like(acc), PRECISION)
            acc += tl.where(_is_kept(masks, adapter, rows, columns, tokens, width), term, 0.0)
    if addends is not None:
        acc += addend.to(tl.float32)
    tl.store(out + places, acc.to(out.dtype.element_ty), is_inside)


@triton.jit
def gems_lora_weight_gradient(
    partials, pitch, xs, strides, widths, hidden, masks, tokens, division,
    RANK: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_W columns through a split of the tokens. `partials` is [splits, count, pitch]."""
    count, steps = division.adapters, division.steps
    adapter, split = tl.program_id(0) % count, tl.program_id(1)
    x, stride, width = pick(xs, adapter), pick(strides, adapter), pick(widths, adapter)
    start = tl.program_id(0) // count * BLOCK_W
    if start >= width:
        return
    columns = start + tl.arange(0, BLOCK_W)
    ranks = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    acc = tl.zeros((BLOCK_W, BLOCK_R), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(tokens, BLOCK_T))):
        rows = step * BLOCK_T + tl.arange(0, BLOCK_T).to(tl.int64)
        tile = _load_input(x, stride, masks, adapter, rows[None, :], columns[:, None], tokens, width)
        lines = adapter.to(tl.int64) * tokens + rows[:, None]
        right = tl.load(hidden + lines * RANK + ranks, (rows[:, None] < tokens) & (ranks < RANK), 0.0)
        acc = _dot(tile, right, acc, PRECISION)
    partials += (split * count + adapter).to(tl.int64) * pitch
    offsets = _weight_offsets(ranks, columns[:, None], width, RANK, TRANSPOSED)
    tl.store(partials + offsets, acc, (columns[:, None] < width) & (ranks < RANK))


@triton.jit
def gems_lora_combine(outs, sizes, partials, pitch, splits, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds the splits up in a fixed order. `partials` is [splits, len(outs), pitch]."""
    which = tl.program_id(1)
    out, size = pick(outs, which), pick(sizes, which)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, splits, PARTS):
        parts = first + tl.arange(0, PARTS)[:, None]
        lines = (parts * tl.num_programs(1) + which).to(tl.int64)
        acc += tl.load(partials + lines * pitch + index[None, :], (parts < splits) & (index[None, :] < size), 0.0)
    tl.store(out + index, tl.sum(acc, 0).to(out.dtype.element_ty), index < size)
