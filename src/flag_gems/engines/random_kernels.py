"""The device code of `random.draw`, and the samplers that turn Philox's words into numbers as cuRAND does."""

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.indexing import offsets
from flag_gems.engines.maths import convert, libdevice
from flag_gems.runtime.planning.variants import Constant


class Tile(NamedTuple):
    RUN: Constant  # adjacent elements that one of stock's threads writes together
    PIECES: Constant  # its runs in one round
    BLOCK: Constant  # stock's threads in one of our programs
    ADJACENT: Constant  # stock's threads in one of our threads


@triton.jit
def seed_and_offset(state):
    # No branch here: where an address and the int64 loaded from it meet in one variable, Triton 3.6 gives them one
    # register, and zeroes it before the load.
    is_captured = state.captured != 0
    seed = tl.load(state.seed.to(tl.pointer_type(tl.int64)), is_captured, 0)
    offset = tl.load(state.offset.to(tl.pointer_type(tl.int64)), is_captured, 0) + state.graph_offset
    return tl.where(is_captured, seed, state.seed), tl.where(is_captured, offset, state.offset)


@triton.jit
def resolve(state):
    """The seed, and the number of the first unused block of four words."""
    seed, offset = seed_and_offset(state)
    return seed, offset.to(tl.uint64, bitcast=True) >> 2


@triton.jit
def philox(seed, block, thread):
    """The four words of one block of each thread's stream."""
    low = thread.to(tl.uint32)
    high = (thread >> 32).to(tl.uint32) if thread.dtype == tl.int64 else tl.zeros_like(low)
    zero = tl.zeros_like(low)
    return tl.philox(seed, zero + block.to(tl.uint32), zero + (block >> 32).to(tl.uint32), low, high)


@triton.jit
def unit_float(word):
    """In (0, 1]."""
    return tl.fma(word.to(tl.float32), 2.0**-32, 2.0**-33)


@triton.jit
def unit_double(low, high):
    bits = low.to(tl.uint64) ^ (high.to(tl.uint64) << 21)
    return tl.fma(bits.to(tl.float64), tl.full((), 2.0**-53, tl.float64), tl.full((), 2.0**-54, tl.float64))


@triton.jit
def words(a, b, c, d):
    return a, b, c, d


@triton.jit
def long_words(a, b, c, d):
    return (a.to(tl.uint64) << 32) | b.to(tl.uint64), (c.to(tl.uint64) << 32) | d.to(tl.uint64)


@triton.jit
def uniform_floats(a, b, c, d):
    return unit_float(a), unit_float(b), unit_float(c), unit_float(d)


@triton.jit
def uniform_doubles(a, b, c, d):
    return unit_double(a, b), unit_double(c, d)


@triton.jit
def _polar(first, second):
    turn: tl.constexpr = 6.2831854820251465 * 2.0**-32  # float32's 2 pi
    return maths.sqrt(-2.0 * libdevice.log(unit_float(first))), tl.fma(second.to(tl.float32), turn, turn / 2)


@triton.jit
def normal_floats(a, b, c, d):
    r, angle = _polar(a, b)
    s, other = _polar(c, d)
    return tl.sin(angle) * r, tl.cos(angle) * r, tl.sin(other) * s, tl.cos(other) * s


@triton.jit
def stock_normal_floats(a, b, c, d):
    """With the hardware's sine and cosine, which not every vendor's libdevice offers."""
    r, angle = _polar(a, b)
    s, other = _polar(c, d)
    first = libdevice.fast_sinf(angle) * r, libdevice.fast_cosf(angle) * r
    return first[0], first[1], libdevice.fast_sinf(other) * s, libdevice.fast_cosf(other) * s


@triton.jit
def normal_doubles(a, b, c, d):
    radius = tl.sqrt(-2.0 * libdevice.log(unit_double(a, b)))
    half_turns = 2.0 * unit_double(c, d)
    return libdevice.sinpi(half_turns) * radius, libdevice.cospi(half_turns) * radius


@triton.jit
def _load(ins, sizes, index, n, MASKED: tl.constexpr):
    values = ()
    for i in tl.static_range(len(ins)):
        pointers = ins[i].data + offsets(index, sizes, ins[i].strides)
        values = values + (tl.load(pointers, index < n, 0) if MASKED else tl.load(pointers),)
    return values


@triton.jit
def _finish(outs, sample, inputs, numbers, sizes, index, n, FN: tl.constexpr, MASKED: tl.constexpr):
    results = FN(sample, outs[0].data.dtype.element_ty, *(inputs + numbers))
    for i in tl.static_range(len(outs)):
        value = convert(results if len(outs) == 1 else results[i], outs[i].data.dtype.element_ty)
        tl.store(outs[i].data + offsets(index, sizes, outs[i].strides), value, index < n if MASKED else None)


@triton.jit
def _interleave(samples, first: tl.constexpr, step: tl.constexpr, RUN: tl.constexpr):
    if step == RUN:
        return samples[first]
    else:
        return tl.join(_interleave(samples, first, 2 * step, RUN), _interleave(samples, first + step, 2 * step, RUN))


@triton.jit
def _draw_block(
    outs,
    ins,
    numbers,
    sizes,
    n,
    gap,
    seed,
    block,
    thread,
    start,
    SAMPLE: tl.constexpr,
    FN: tl.constexpr,
    RUN: tl.constexpr,
    PIECES: tl.constexpr,
    MASKED: tl.constexpr,
):
    index = start + tl.arange(0, thread.numel * RUN)
    index = tl.max_contiguous(index, thread.shape[0] * RUN)  # a wider store would move samples between threads
    inputs = ()
    for piece in tl.static_range(PIECES):
        inputs = inputs + (_load(ins, sizes, index + piece * gap, n, MASKED),)
    samples = SAMPLE(*philox(seed, block, thread))
    if RUN == 8:
        samples = samples + SAMPLE(*philox(seed, block + 1, thread))
    for piece in tl.static_range(PIECES):
        sample = _interleave(samples, piece * RUN, 1, RUN).reshape(thread.shape[0], thread.shape[1], RUN)
        sample = sample.permute(1, 0, 2).reshape(index.shape)
        _finish(outs, sample, inputs[piece], numbers, sizes, index + piece * gap, n, FN, MASKED)


@triton.jit(debug=True)
def draw(
    outs,
    ins,
    numbers,
    sizes,
    n,
    threads,
    state,
    skipped,
    SAMPLE: tl.constexpr,
    FN: tl.constexpr,
    tile,
    RAGGED: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program does what BLOCK of stock's threads do in one round of their loop.

    Each of our threads stands for ADJACENT neighbours among them, so that its samples are those of one wide store.
    """
    RUN: tl.constexpr = tile.RUN
    PIECES: tl.constexpr = tile.PIECES
    BLOCK: tl.constexpr = tile.BLOCK
    ADJACENT: tl.constexpr = tile.ADJACENT
    first, turn = tl.program_id(0).to(INDEX) * BLOCK, tl.program_id(1).to(INDEX)
    start, gap = (turn * PIECES * threads + first) * RUN, threads * RUN
    if start < n:
        seed, block = resolve(state)
        block += (skipped + turn * (2 if RUN == 8 else 1)).to(tl.uint64)
        thread = first + tl.arange(0, ADJACENT)[:, None] + tl.arange(0, BLOCK // ADJACENT)[None, :] * ADJACENT
        # A mask that can end inside a vector would cost every block its wide accesses, so RAGGED compiles both ways.
        overhangs = start + (PIECES - 1) * gap + BLOCK * RUN > n
        for masked in tl.static_range(0 if RAGGED else 1, 2):
            if not RAGGED or overhangs.to(tl.int32) == masked:
                _draw_block(
                    outs, ins, numbers, sizes, n, gap, seed, block, thread, start, SAMPLE, FN, RUN, PIECES, masked
                )
