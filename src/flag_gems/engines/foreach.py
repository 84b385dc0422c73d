"""Multi-tensor apply: one launch works on dozens of tensors, for the foreach ops and the fused optimizers."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flag_gems.engines import elementwise_kernels as modes
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.elementwise_kernels import Access
from flag_gems.engines.foreach_kernels import Table, lists
from flag_gems.engines.layout import cdiv
from flag_gems.engines.pointwise import Applied
from flag_gems.runtime.declines import NotOurs, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

Row = Sequence[Any]  # one position of the lists: a tensor, and the operands that go with it

_PROGRAMS_PER_SM = 32  # before a program takes more than one block


class Batch(NamedTuple):
    """One launch's worth of rows."""

    table: Table
    programs: int
    rows: list[Row]
    counts: list[int]  # of each row's programs
    options: dict[str, Any]  # BLOCK and num_warps


def check_lists(first: list[Any], *others: list[Any]) -> None:
    valid(bool(first) and all(len(each) == len(first) for each in others), "the lists are empty or differ in length")
    if any(type(item) is TensorSpec and item.on_host for each in (first, *others) for item in each):
        raise NotOurs("an operand is on the CPU")


def walk_alike(first: TensorSpec, *others: TensorSpec) -> bool:
    """Whether the tensors are non-overlapping and dense, with equal shapes and strides."""
    return first.is_dense() and all(each.shape == first.shape and each.has_strides(first.strides) for each in others)


def padded(column: Sequence[Any], length: int) -> tuple[Any, ...]:
    return (*column, *[column[-1]] * (length - len(column)))


def batches(
    p: PlanBuilder, name: str, rows: Sequence[Row], shared: Sequence[Any] = (), *, dense: int = 1
) -> Iterator[Batch]:
    """Group rows into tables of one size, so that a kernel compiles once however long the lists are.

    Args:
        name: of the config.
        shared: further columns, with one value for all rows.
        dense: how many of a row's leading tensors are accessed in blocks, and so gain from being aligned.
    """
    groups = collections.defaultdict(list)
    for row in rows:
        types = [each.is_float if type(each) is Number else each.dtype for each in row]
        groups[(all(each.aligned for each in row[:dense]), *types)].append(row)
    for (aligned, *_), group in groups.items():
        total = sum([row[0].numel for row in group])
        default = dict(BLOCK=1024, num_warps=4, rows=32, steps=16)
        features = dict(numel=total, tensors=len(group), itemsize=group[0][0].itemsize, operands=dense)
        options = dict(p.config(name, default, **features))
        size, most_steps = options.pop("rows"), options.pop("steps")
        for at in range(0, len(group), size):
            chunk = group[at : at + size]
            lengths = [row[0].numel for row in chunk]
            enough = options["BLOCK"] * p.hardware.sm_count * _PROGRAMS_PER_SM
            steps = max(1, min(sum(lengths) // enough, most_steps))
            counts = [cdiv(length, options["BLOCK"] * steps) for length in lengths]
            firsts = [0, *itertools.accumulate(counts)]
            columns: list[Any] = [padded(column, size) for column in zip(*chunk)]
            columns = [each if aligned and i < dense else Opaque(each) for i, each in enumerate(columns)]
            columns += [Opaque((each,)) for each in shared]
            sizes = padded([Int64(each) for each in lengths], size)
            table = Table(Opaque(padded(firsts[:size], size)), sizes, tuple(columns), Opaque(steps))
            yield Batch(table, firsts[-1], chunk, counts, options)


def map_lists(p: PlanBuilder, jobs: Sequence[tuple[TensorSpec, Applied]], listed: Sequence[bool], label: str) -> None:
    """Launch each `out = fn(*inputs)`. Inputs that are not `listed` are the same number or 0-dim tensor in every job.

    A job that broadcasts, or whose tensors have gaps or differ in layout, gets a launch of its own.
    """
    groups = collections.defaultdict(list)
    for out, (fn, inputs, casts, result) in jobs:
        if not walk_alike(out, *[each for each in itertools.compress(inputs, listed) if type(each) is TensorSpec]):
            map_elements(p, fn, (out,), inputs, label=label, casts=casts, results=(result,))
        elif out.numel:
            groups[(id(fn), result, *casts)].append((out, Applied(fn, inputs, casts, result)))
    for group in groups.values():
        _launch(p, group, listed, label)


def _launch(p: PlanBuilder, jobs: list[tuple[TensorSpec, Applied]], listed: Sequence[bool], label: str) -> None:
    fn, inputs, casts, result = jobs[0][1]
    tensors = [i for i, is_listed in enumerate(listed) if is_listed and type(inputs[i]) is TensorSpec]
    numbers = [i for i, is_listed in enumerate(listed) if is_listed and i not in tensors]
    shared = [i for i, is_listed in enumerate(listed) if not is_listed]
    order = [*tensors, *numbers, *shared]
    ins = []
    for i, (each, (rounding, compute)) in enumerate(zip(inputs, casts)):
        if i not in order:  # the function's DTYPE
            data, mode, compute = each, modes.CONSTANT, each
        else:
            data = 1 + order.index(i)
            mode = modes.DENSE if i in tensors else modes.SINGLE if type(each) is TensorSpec else modes.NUMBER
        ins.append(Access(*map(constant, (data, 0, mode.value, rounding or compute, compute))))
    rows = [(out, *[applied.inputs[i] for i in (*tensors, *numbers)]) for out, applied in jobs]
    for batch in batches(p, "foreach", rows, [inputs[i] for i in shared], dense=1 + len(tensors)):
        p.launch(
            lists, batch.programs, table=batch.table, ins=tuple(ins), FN=fn, RESULT=result, label=label, **batch.options
        )
