"""`mode`: sort each line, and find its longest run of equal values.

Of equally long runs the smallest value wins, and its last index is returned.
A program takes one sorted line. A running maximum gives each element the start of its run, and so the run's length.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import index_type
from flag_gems.engines.lines import length_of, lines_of, start_of
from flag_gems.ops.sorting.radix_select import reduced_outputs
from flag_gems.ops.sorting.sort import sort_into
from flag_gems.runtime.declare import op
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b)


@triton.jit
def gems_mode(values, indices, ordered, places, length, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    line = tl.program_id(0).to(INDEX)
    value, index, source, place = (
        start_of(values, line),
        start_of(indices, line),
        start_of(ordered, line),
        start_of(places, line),
    )
    run_start, best = tl.zeros((), INDEX), tl.zeros((), tl.int64)
    for start in range(0, length, BLOCK):
        position = start + tl.arange(0, BLOCK).to(INDEX)
        inside = position < length
        previous = tl.load(source + tl.maximum(position - 1, 0) * ordered.step, inside)
        begins = tl.load(source + position * ordered.step, inside) != previous
        starts = tl.associative_scan(tl.where(begins, position, run_start), 0, _maximum)
        score = ((position - starts).to(tl.int64) << 32) | (length - position)
        best, run_start = tl.maximum(best, tl.max(tl.where(inside, score, 0))), tl.max(starts)
    last = length - best.to(tl.int32)
    tl.store(value, tl.load(source + last.to(INDEX) * ordered.step))
    tl.store(index, tl.load(place + last.to(INDEX) * places.step))


@op("mode", declines="under the default policy on a GPU, where stock breaks ties differently")
def mode(p: PlanBuilder, x: TensorSpec, dim: int, keepdim: bool) -> tuple[TensorSpec, TensorSpec]:
    if not p.stock.mode_returns_last_index:
        p.prefer_stock("stock breaks ties differently")
    dim = x.wrap_dim(dim)
    values, indices, *kept = reduced_outputs(p, x, dim, keepdim)
    if x.numel:
        length = length_of(x, dim)
        config = p.config("longest_run", dict(BLOCK=256 if length <= 512 else 2048), length=length, lines=values.numel)
        ordered, places = p.empty(x.shape, x.dtype), p.empty(x.shape, torch.int64)
        sort_into(p, ordered, places, x, dim, False)
        count, (value_lines, index_lines, sorted_lines, place_lines) = lines_of(dim, *kept, ordered, places)
        p.launch(
            gems_mode,
            count,
            values=value_lines,
            indices=index_lines,
            ordered=sorted_lines,
            places=place_lines,
            length=Opaque(length),
            INDEX=index_type(places, *kept),
            **config,
        )
    return values, indices
