"""How a reduction is divided among programs and threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from flag_gems.engines.layout import cdiv
from flag_gems.engines.reduction_kernels import Source
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Shape
from flag_gems.runtime.planning.symbolic import gcd

_TINY = 8192  # elements, up to which a launch takes as long whatever the layout
_SHORTEST_ROW = 16  # below it, a thread takes a whole row
_SHORTEST_PHASED = 256  # rows, from which a partial result for each misalignment costs less than narrow loads
_SHORTEST_RUN = 8  # of adjacent outputs, below which a warp's lanes also lie along the reduced dim
_MOST_SPLITS = 4096


class Problem(NamedTuple):
    """Inputs whose dims are merged as far as they go."""

    sources: Sequence[Source]
    kept: Shape
    reduced: Shape
    outputs: int
    length: int
    vector: int  # elements of a wide load: mostly 16 bytes of the widest input
    is_inner: bool  # memory runs along a reduced dim
    is_aligned: bool  # and every such run begins on a vector

    @staticmethod
    def of(sources: Sequence[Source], kept: Shape, reduced: Shape) -> Problem:
        outputs, length = math.prod(kept), math.prod(reduced)
        vector = 16 // max([each.data.itemsize for each in sources])
        if outputs * length <= _TINY:
            return Problem(sources, kept, reduced, outputs, length, vector, True, False)
        first = sources[0]
        runs_across = 0 < first.kept[-1] < (first.reduced[-1] or 2)
        is_inner = outputs == 1 or (length >= _SHORTEST_ROW and not runs_across)
        unit = (vector if len(reduced) == 1 else reduced[-1]) if is_inner else kept[-1]  # what divides every offset
        for each in sources:
            *across, along = (*each.kept, *each.reduced) if is_inner else (*each.reduced, *each.kept)
            unit = gcd(unit, *across) if each.data.aligned and along <= 1 else 1
        if (
            vector == 16
            and unit % 16
            and unit % 4 == 0
            and not is_inner
            and (len(kept) > 1 or length < _SHORTEST_PHASED)
        ):
            vector = 4  # single bytes are bound by the number of loads
        elif vector == 16 and is_inner and first.reduced[-1] > 1:
            vector = 4  # strided bytes have no vectors, and a tile for 16 would mostly be padding
        return Problem(sources, kept, reduced, outputs, length, vector, is_inner, unit % vector == 0)


class Tiling(NamedTuple):
    out: int  # outputs of one program
    red: int  # elements of each that it takes at a time
    unroll: int
    num_warps: int
    splits: int = 1  # programs that share an output
    phases: int = 1  # and that many again for each misalignment of the rows
    windowed: bool = False
    tiny: bool = False
    transposed: bool = False  # lanes lie along the reduced dim first, although memory does not


_TINY_SHORT, _TINY_LONG = Tiling(16, 32, 1, 4, tiny=True), Tiling(1, 2048, 1, 8, tiny=True)


def choose_tiling(p: PlanBuilder, problem: Problem, may_split: bool) -> Tiling:
    if problem.outputs * problem.length <= _TINY:
        return _TINY_SHORT if problem.length <= 64 else _TINY_LONG
    tiling = (_along_rows if problem.is_inner else _down_columns)(p, problem, may_split)
    warp_size = p.hardware.warp_size  # configs count warps of 32 threads
    return tiling if warp_size <= 32 else tiling._replace(num_warps=max(tiling.num_warps * 32 // warp_size, 1))


def _configure(
    p: PlanBuilder, name: str, problem: Problem, lanes: int, num_warps: int, fill: int, unroll: int = 4
) -> dict[str, int]:
    """LANES threads lie along memory, each with a vector. Splitting aims at FILL programs for each SM."""
    default = dict(LANES=lanes, UNROLL=unroll if len(problem.sources) == 1 else 2, FILL=fill, num_warps=num_warps)
    dtype, aligned = problem.sources[0].data.dtype, problem.is_aligned
    return p.config(
        name, default, key=p.schema.key, dtype=dtype, outputs=problem.outputs, length=problem.length, aligned=aligned
    )


def _splits(p: PlanBuilder, programs: int, chunks: int, fill: int) -> int:
    """As many as fill the device, and take equally many chunks each."""
    wanted = min(max(fill * p.hardware.sm_count // programs, 1), chunks, _MOST_SPLITS)
    return cdiv(chunks, cdiv(chunks, wanted))


def _by_elements(p: PlanBuilder, problem: Problem, may_split: bool, out: int, red: int, num_warps: int = 4) -> Tiling:
    """Without vectors. A thread has one or two states, so its registers go into loads in flight."""
    default = dict(
        OUT=out,
        RED=red,
        UNROLL=4 if problem.length <= 4 or (out * red > 256 and problem.length < 64) else 8,
        FILL=8,
        num_warps=num_warps,
    )
    features = dict(outputs=problem.outputs, length=problem.length, inner=problem.is_inner)
    config = p.config("reduce_elements", default, key=p.schema.key, dtype=problem.sources[0].data.dtype, **features)
    out, red, unroll = config["OUT"], config["RED"], config["UNROLL"]
    chunks = cdiv(problem.length, red * unroll)
    parts = _splits(p, cdiv(problem.outputs, out), chunks, config["FILL"]) if may_split and chunks > 8 else 1
    return Tiling(out, red, unroll, config["num_warps"], parts)


def _column_tile(problem: Problem, sms: int) -> tuple[int, int, int]:
    """For `_by_elements`. A warp lies along adjacent outputs, and where those run out, along the reduced dim."""
    outputs, length, is_short_run = problem.outputs, problem.length, problem.kept[-1] < _SHORTEST_RUN
    enough = (256 if length <= 32 else 1024 if length <= 128 else 2048) * sms  # for a thread to take whole columns
    if length < _SHORTEST_ROW or (outputs >= enough and not is_short_run):
        return 512 if outputs >= 2048 * sms else 256, 1, 4
    if length <= 64 and is_short_run and outputs >= 384 * sms:
        return 128, 4, 4
    if length <= 64:
        return 64 if outputs >= 256 * sms and not is_short_run else 32, 4, 4
    if outputs <= 4:
        return (2, 128, 8) if outputs <= 2 else (4, 64, 8)
    if is_short_run and length <= 256:
        return 8, 16, 4
    if is_short_run or outputs <= 16 or (length <= 2048 and outputs < 32 * sms):
        return 8, 32, 8
    return 64 if outputs >= 512 else 32, 8, 8


def _along_rows(p: PlanBuilder, problem: Problem, may_split: bool) -> Tiling:
    outputs, sms = problem.outputs, p.hardware.sm_count
    (first, *others) = problem.sources
    windowed = not problem.is_aligned and not others and first.reduced == (1,)
    if not (problem.is_aligned or windowed) and problem.length <= 512:
        lanes = 4 if problem.length <= 64 and outputs >= 64 * sms else 32
        return _by_elements(p, problem, may_split, 128 // lanes, lanes)
    vectors = cdiv(problem.length, problem.vector)
    # A second launch costs about as much as four more trips to memory in the first.
    loads = vectors if problem.is_aligned or windowed else problem.length
    splits = may_split and outputs < 6 * sms and loads > (8192 if outputs < 2 * sms else 4096)
    # Given enough rows, few lanes are best: each thread then has more elements to set against the final combining.
    if vectors <= 16 or (vectors <= 64 and outputs >= 256 * sms):
        lanes = 4
    elif vectors <= 256 and outputs >= 128 * sms:
        lanes = 8
    elif vectors <= 128 or (vectors <= 1024 and outputs >= 32 * sms):
        lanes = 32
    else:
        lanes = 512 if vectors > 1024 and outputs < 2 * sms and not splits else 128
    name = "reduce_rows_split" if splits else "reduce_rows"
    config = _configure(p, name if may_split else "reduce_partials", problem, lanes, max(lanes // 32, 4), 8)
    lanes, unroll, num_warps = config["LANES"], config["UNROLL"], config["num_warps"]
    out = max(32 * num_warps // lanes, 1)
    parts = _splits(p, cdiv(outputs, out), cdiv(vectors, lanes * unroll), config["FILL"]) if splits else 1
    return Tiling(out, lanes * problem.vector, unroll, num_warps, parts, windowed=windowed)


def _down_columns(p: PlanBuilder, problem: Problem, may_split: bool) -> Tiling:
    length, vector, sms = problem.length, problem.vector, p.hardware.sm_count
    vectors = cdiv(problem.outputs, vector)
    (first, *others) = problem.sources
    is_large = vectors * length > 4096 * sms
    windowed = not problem.is_aligned and not others and first.kept == (1,) and len(problem.reduced) == 1
    windowed = windowed and may_split and is_large and length >= _SHORTEST_PHASED and vectors >= 8
    phases = vector if windowed else 1
    rows = cdiv(length, phases)
    is_shallow = may_split and not is_large and length <= 256 and (length >= _SHORTEST_ROW or vectors < 128 * sms)
    if not problem.is_aligned and problem.kept[-1] < _SHORTEST_RUN and length > 64 and problem.outputs >= 256 * sms:
        # A warp has 8 outputs to itself, so nothing is combined across warps, and a thread has many elements.
        return _by_elements(p, problem, may_split, 32, 4)._replace(transposed=True)
    if not windowed and (is_shallow or not problem.is_aligned):  # with vectors, a thread would mostly combine states
        return _by_elements(p, problem, may_split, *_column_tile(problem, sms))
    unroll = 4
    if windowed and vectors >= 512:  # a wide window has few sectors that another shares
        lanes, num_warps, unroll = 128, 4, 8
    elif rows < _SHORTEST_ROW or (rows <= 64 and vectors >= 256 * sms):
        lanes, num_warps = 128, 4
    elif is_large and not windowed and (length <= 512 or 64 * sms <= vectors < 128 * sms):
        lanes, num_warps, unroll = 8, 1 if vectors >= 192 * sms else 2, 8  # combining across many warps is slow
    elif vectors * phases >= 64 * sms:
        lanes, num_warps = 32, 4
    elif rows <= 256 and is_large:
        lanes, num_warps = 16, 4
    elif vectors >= 8 and (is_large or rows <= 128):
        lanes, num_warps = 8, 8
    else:
        lanes, num_warps = min(vectors, 2), 8
    name = "reduce_partials" if not may_split else "reduce_misaligned_columns" if windowed else "reduce_columns"
    config = _configure(p, name, problem, lanes, num_warps, 4, unroll)
    lanes, unroll, num_warps = config["LANES"], config["UNROLL"], config["num_warps"]
    out, red = lanes * vector, max(32 * num_warps // lanes, 1)
    if problem.outputs <= 4:
        out, red = 4, red * max(out // 4, 1)
    programs, chunks = cdiv(problem.outputs, out) * phases, max(cdiv(rows, red * unroll), 1)
    parts = _splits(p, programs, chunks, config["FILL"]) if may_split and chunks > 4 else 1
    return Tiling(out, red, unroll, num_warps, parts, phases, windowed)
