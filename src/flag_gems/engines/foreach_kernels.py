"""The Triton side of multi-tensor apply. A program looks up its tensor in a `Table`, and takes `steps` blocks of it."""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Integers
from flag_gems.engines.elementwise_kernels import CONSTANT, DENSE, SINGLE
from flag_gems.engines.maths import convert
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec


class Table(NamedTuple):
    """The tensors of one launch. It travels in the kernel's parameters, which saves a copy to the device."""

    firsts: Integers  # for each row, its first program
    lengths: tuple[Int64, ...]
    columns: tuple[tuple[TensorSpec | Number, ...] | Opaque, ...]  # each has a value for every row, or one for all
    steps: Integer  # blocks for each program


@triton.jit
def pick(column, firsts):
    """This program's value. Kernel parameters cannot be indexed at run time."""
    program = tl.program_id(0)
    value = column[0]
    for row in tl.static_range(1, len(column)):
        value = tl.where(program >= firsts[row], column[row], value)
    return value


@triton.jit
def locate(table, BLOCK: tl.constexpr):
    """This program's row, and its elements: whole blocks from `start` to `tail`, then a partial one up to `end`."""
    share = table.steps.to(tl.int64) * BLOCK
    start = (tl.program_id(0) - pick(table.firsts, table.firsts)) * share
    end = tl.minimum(start + share, pick(table.lengths, table.firsts))
    return [pick(column, table.firsts) for column in table.columns], start, (end // BLOCK) * BLOCK, end


@triton.jit
def _read(source, row, index, mask):
    value = row[source.data]
    if source.MODE == DENSE:
        value = tl.load(value + index, mask)
    elif source.MODE == SINGLE:
        value = tl.load(value)
    return tl.broadcast_to(convert(convert(value, source.ROUND), source.COMPUTE), index.shape)


@triton.jit
def _apply(row, ins, index, mask, FN: tl.constexpr, RESULT: tl.constexpr):
    result = FN(*[each.data if each.MODE == CONSTANT else _read(each, row, index, mask) for each in ins])
    tl.store(row[0] + index, convert(convert(result, RESULT), row[0].dtype.element_ty), mask)


@triton.jit
def lists(table, ins, FN: tl.constexpr, RESULT: tl.constexpr, BLOCK: tl.constexpr):
    """The first column is the output. The `data` of an input is the number of its column."""
    row, start, tail, end = locate(table, BLOCK)
    lanes = tl.arange(0, BLOCK)
    for at in range(start, tail, BLOCK):
        _apply(row, ins, at + lanes, None, FN, RESULT)
    if tail < end:
        _apply(row, ins, tail + lanes, tail + lanes < end, FN, RESULT)
