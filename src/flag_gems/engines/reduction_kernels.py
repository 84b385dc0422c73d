"""The Triton kernel of `reduction.reduce`: out[i] = finish(combine over j of map(x[i, j])).

A program takes OUT outputs and loops over the reduced range in tiles of RED, with one accumulator for each element of
the tile. It ends with one tree reduction across threads. If there are too few outputs to fill the GPU, the range is
split among programs, as in split-K, and a second launch of this kernel combines their states. There are no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Integers
from flag_gems.engines.indexing import coalesced, offsets
from flag_gems.engines.maths import convert
from flag_gems.runtime.adapters.triton_private import function_in
from flag_gems.runtime.planning.operands import Shape, TensorSpec
from flag_gems.runtime.planning.variants import Constant


class Source(NamedTuple):
    """An input. Here and below, the upper-case fields are compile-time constants."""

    data: TensorSpec
    kept: Shape  # strides over `Walk.kept`
    reduced: Shape  # and over `Walk.reduced`
    ROUND: Constant  # a dtype that the value passes through
    COMPUTE: Constant


class Target(NamedTuple):
    data: TensorSpec
    kept: Shape
    part: int  # the stride between the partial results of one output


class Walk(NamedTuple):
    kept: Integers  # shapes, whose outermost sizes are not read
    reduced: Integers
    outputs: Integer  # their products
    length: Integer
    reach: Integer  # `length`, rounded up to whole vectors if that is safe to load


class Tile(NamedTuple):
    OUT: Constant
    RED: Constant
    UNROLL: Constant  # tiles loaded before the first is used
    AXIS: Constant  # the reduced one. Memory runs along axis 1.
    WINDOW: Constant  # if not 0, loads begin at the multiple of this many elements that precedes a row's first
    SCALAR: Constant  # there are no vectors to load
    COMPACT: Constant  # mask every tile, rather than compile a second copy of the reducer for whole ones
    INDEX: Constant


@triton.jit
def _as_tuple(values):
    if isinstance(values, tl.tensor):
        return (values,)
    else:
        return values


@triton.jit
def _advance(state, position, loaded, ins, map_args, MAP: tl.constexpr, STEP: tl.constexpr, COMBINE: tl.constexpr):
    values = ()
    for i in tl.static_range(len(ins)):
        values = values + (convert(convert(loaded[i], ins[i].ROUND), ins[i].COMPUTE),)
    args = _like(map_args[0], state[0].dtype)
    if STEP is not None:
        return _as_tuple(STEP(*(state + (position,) + values + args + map_args[1])))
    else:
        if MAP is not None:
            values = _as_tuple(MAP(*(values + args + map_args[1])))
        return _as_tuple(COMBINE(*(state + values)))


@triton.jit
def _select(mask, new, old):
    chosen = ()
    for i in tl.static_range(len(old)):
        chosen = chosen + (tl.where(mask, new[i], old[i]),)
    return chosen


@triton.jit
def _like(args, dtype: tl.constexpr):
    """Float arguments arrive as float64."""
    cast = ()
    for i in tl.static_range(len(args)):
        if args[i].dtype.is_floating() and dtype.is_floating():
            cast = cast + (args[i].to(dtype),)
        else:
            cast = cast + (args[i],)
    return cast


@triton.jit
def _window(pointer, offset, WINDOW: tl.constexpr):
    """The aligned address before `pointer + offset`, and the number of elements between the two."""
    lead = (pointer.to(tl.int64) % 16).to(tl.int32) // (16 // WINDOW)
    base = tl.multiple_of(pointer - lead, 16)
    return base + (offset + lead) // WINDOW * WINDOW, (offset + lead) % WINDOW


@triton.jit
def fold(
    outs,
    ins,
    walk,
    tile,
    start,
    map_args,
    finish_args,
    MAP: tl.constexpr,
    STEP: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
):
    """Each element of an OUT x RED tile has its own state until the end, so that the loop needs no communication.

    The grid is (blocks of outputs, parts of the reduced range, phases). `start` has a (dtype, value) for each state.
    The arguments of the functions come as (numbers, constants): assigning a tuple would turn constants into numbers.
    """
    out = tl.expand_dims(tl.program_id(0).to(tile.INDEX) * tile.OUT + tl.arange(0, tile.OUT), tile.AXIS)
    lanes = tl.expand_dims(tl.arange(0, tile.RED), 1 - tile.AXIS)
    length, reach, end, wanted = walk.length, walk.reach, walk.length, out < walk.outputs
    PHASES: tl.constexpr = tile.WINDOW if tile.WINDOW and tile.AXIS == 0 else 1
    HEAD: tl.constexpr = tile.WINDOW if tile.AXIS == 1 else 0
    phase, shift = tl.program_id(2), 0
    if PHASES > 1:  # every WINDOW-th row of a matrix has the same misalignment, and a program takes only those
        first, skipped = _window(ins[0].data, phase.to(tile.INDEX) * ins[0].reduced[0], tile.WINDOW)
        rows, wanted = (first + out,), out < (walk.outputs + skipped + PHASES - 1) // PHASES * PHASES
        out -= skipped
        length = (length - phase + PHASES - 1) // PHASES
        reach, end = length, length
    elif HEAD:
        first, shift = _window(ins[0].data, offsets(out, walk.kept, ins[0].kept), tile.WINDOW)
        rows, reach, end = (first,), (length + shift + HEAD - 1) // HEAD * HEAD, length + HEAD - 1
    else:
        rows = ()
        for i in tl.static_range(len(ins)):
            rows = rows + (ins[i].data + offsets(out, walk.kept, ins[i].kept),)

    state = ()
    for i in tl.static_range(len(start)):
        state = state + (tl.full((out + lanes).shape, start[i][1], start[i][0]),)
    CHUNK: tl.constexpr = tile.RED * tile.UNROLL
    for chunk in range(tl.program_id(1), tl.cdiv(end, CHUNK), tl.num_programs(1)):
        begin = tl.cast(chunk, tile.INDEX) * CHUNK
        loaded = ()
        for u in tl.static_range(tile.UNROLL):
            index, values = begin + u * tile.RED + lanes, ()
            for i in tl.static_range(len(ins)):
                offset = offsets(index * PHASES, walk.reduced, ins[i].reduced)
                pointers = coalesced(rows[i], offset, 1 if tile.SCALAR else None)
                values = values + (tl.load(pointers, wanted & (index < reach), other=0),)
            loaded = loaded + (values,)
        for u in tl.static_range(tile.UNROLL):
            at = begin + u * tile.RED
            along = at + lanes - shift
            position = along * PHASES + phase if PHASES > 1 else along
            if not tile.COMPACT and ((at >= HEAD) & (at + tile.RED <= length)):
                state = _advance(state, position, loaded[u], ins, map_args, MAP, STEP, COMBINE)
            elif tile.COMPACT or at < end:
                advanced = _advance(state, position, loaded[u], ins, map_args, MAP, STEP, COMBINE)
                state = _select((along >= 0) & (along < length), advanced, state)

    if len(state) == 1:
        results = (tl.reduce(state[0], tile.AXIS, function_in(COMBINE)),)
    else:
        results = tl.reduce(state, tile.AXIS, function_in(COMBINE))
    if FINISH is not None:
        results = _as_tuple(FINISH(*(results + _like(finish_args[0], start[0][0]) + finish_args[1])))
    part = tl.program_id(1) * PHASES + phase
    for i in tl.static_range(len(outs)):
        result = tl.expand_dims(convert(results[i], outs[i].data.dtype.element_ty), tile.AXIS)
        pointers = outs[i].data + part * outs[i].part + offsets(out, walk.kept, outs[i].kept)
        tl.store(pointers, result, (out >= 0) & (out < walk.outputs))


checked_fold = triton.jit(fold.fn, debug=True)  # keeps the `tl.device_assert`s of a reducer's functions
