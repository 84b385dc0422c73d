"""Group norm that reads its input from memory once, although a group is more than one program can hold.

The programs of a group each post the moments of a part on a board, wait for the others', and finish their part from
registers or the cache. Nothing promises that they run at the same time, so one that has waited long enough works
out the missing moments itself.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, maths
from flag_gems.engines.layout import cdiv
from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_wide
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import Number, Opaque, TensorSpec

_PATIENCE = 512  # looks at the board, of about half a microsecond each


@triton.jit
def _bounds(part, stretch, start, end):
    return tl.maximum(part * stretch, start), tl.minimum((part + 1) * stretch, end)


@triton.jit
def _places(part, stretch, start, end, BLOCK: tl.constexpr, VECTOR: tl.constexpr):
    """Offsets and masks of a part's whole vectors, and of the few elements before and after them."""
    low, high = _bounds(part, stretch, start, end)
    first, last = tl.cdiv(low, VECTOR) * VECTOR, high // VECTOR * VECTOR
    body, side = first + tl.arange(0, BLOCK), tl.arange(0, 32)
    edge = tl.where(side < VECTOR, first - 1 - side, last + side - VECTOR)
    return body, body < last, edge, (edge >= low) & (edge < high)


@triton.jit
def _load_part(x, places, RAGGED: tl.constexpr):
    body = load_wide(x + places[0], places[1])
    return body, load_wide(x + places[2], places[3]) if RAGGED else 0.0


@triton.jit
def _post(board, part, values, places, bounds, RAGGED: tl.constexpr):
    """The mean and the sum of squared deviations go in one word, which is never negative."""
    total = tl.sum(values[0]) + (tl.sum(values[1]) if RAGGED else 0.0)
    average = maths.divide(total, tl.maximum(bounds[1] - bounds[0], 1).to(tl.float32))
    spread = tl.sum(tl.where(places[1], (values[0] - average) * (values[0] - average), 0.0))
    if RAGGED:
        spread += tl.sum(tl.where(places[3], (values[1] - average) * (values[1] - average), 0.0))
    high = (spread.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.int64)
    word = (high << 32) | average.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(board + part, word, sem="relaxed")
    return word


@triton.jit
def _of_channels(values, column, length, pixels, VECTOR: tl.constexpr, STRADDLES: tl.constexpr):
    """The weight or bias of the vectors that begin at `column`, flattened. One may straddle two channels."""
    channel = column // pixels
    shared = load_wide(values + channel, column < length)[:, None]
    if STRADDLES:
        boundary = (channel + 1) * pixels
        following = load_wide(values + channel + 1, boundary < length)[:, None]
        shared = tl.where(tl.arange(0, VECTOR)[None, :] < (boundary - column)[:, None], shared, following)
    return tl.reshape(tl.broadcast_to(shared, (column.shape[0], VECTOR)), (column.shape[0] * VECTOR,))


@triton.jit(do_not_specialize=["mean", "rstd", "weight", "bias", "groups", "pixels", "parts", "patience"])
def gems_group_norm_shared(
    y, mean, rstd, x, weight, bias, board, groups, pixels, length, parts, stretch, patience, eps,
    BLOCK: tl.constexpr, THREADS: tl.constexpr, VECTOR: tl.constexpr, RAGGED: tl.constexpr, STRADDLES: tl.constexpr,
):  # fmt: skip
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    origin = row.to(tl.int64) * length // VECTOR * VECTOR
    start = (row.to(tl.int64) * length - origin).to(tl.int32) if RAGGED else 0
    end = start + length
    x, y, board = x + origin, y + origin, board + row * parts
    places = _places(part, stretch, start, end, BLOCK, VECTOR)
    body, edge = _load_part(x, places, RAGGED)
    own = _post(board, part, (body, edge), places, _bounds(part, stretch, start, end), RAGGED)

    # A slot for each thread: the reductions over them then span all warps, which therefore leave the loop together.
    slot = tl.arange(0, THREADS)
    words = tl.where(slot == part, own, tl.where(slot < parts, -1, 0))
    is_waiting, looks = parts > 1, 0
    while is_waiting & (looks < patience):
        words = tl.where(words < 0, tl.load(board + slot, words < 0, other=0, volatile=True), words)
        is_waiting = tl.max((words < 0).to(tl.int32)) > 0
        looks += 1
    if is_waiting:
        for other in range(parts):
            if tl.max(((slot == other) & (words < 0)).to(tl.int32)) > 0:
                theirs, bounds = _places(other, stretch, start, end, BLOCK, VECTOR), _bounds(other, stretch, start, end)
                word = _post(board, other, _load_part(x, theirs, RAGGED), theirs, bounds, RAGGED)
                words = tl.where(slot == other, word, words)
        if STRADDLES:
            body, edge = _load_part(x, places, RAGGED)  # so that it takes no registers above
    # Reading again frees registers for a fourth program on each processor, unless straddled weights use them up.
    if not STRADDLES:
        body, edge = _load_part(x, places, RAGGED)

    low, high = _bounds(slot, stretch, start, end)
    sizes = tl.maximum(high - low, 0).to(tl.float32)
    means, spreads = words.to(tl.int32).to(tl.float32, bitcast=True), (words >> 32).to(tl.int32)
    n = tl.cast(length, tl.float32)
    average = maths.divide(tl.sum(means * sizes), n)
    spread = tl.sum(spreads.to(tl.float32, bitcast=True) + (means - average) * ((means - average) * sizes))
    scale = inverse_deviation(maths.divide(spread, n), eps)
    if part == 0:
        tl.store(mean + row, average)
        tl.store(rstd + row, scale)

    first = row % groups * (length // pixels)
    column = (
        tl.cdiv(tl.maximum(part * stretch, start), VECTOR) * VECTOR - start + tl.arange(0, BLOCK // VECTOR) * VECTOR
    )
    body = (body - average) * scale
    if weight is not None:
        body *= _of_channels(weight + first, column, length, pixels, VECTOR, STRADDLES)
    if bias is not None:
        body += _of_channels(bias + first, column, length, pixels, VECTOR, STRADDLES)
    tl.store(y + places[0], body, places[1])
    if RAGGED:
        edge, channel = (edge - average) * scale, first + (places[2] - start) // pixels
        if weight is not None:
            edge *= load_wide(weight + channel, places[3])
        if bias is not None:
            edge += load_wide(bias + channel, places[3])
        tl.store(y + places[2], edge, places[3])


def normalize(
    p: PlanBuilder,
    results: tuple[TensorSpec, TensorSpec, TensorSpec],
    x: TensorSpec,
    affine: tuple[Parameter, Parameter],
    pixels: int,
    eps: Number | float,
) -> bool:
    """Fill the contiguous y, and the [batch, groups] mean and rstd. False if the call needs another kernel."""
    count, groups = results[1].numel, results[1].shape[1]
    length, vector = x.numel // count, 16 // x.itemsize
    ragged, straddles = length % 8 != 0, pixels % 8 != 0
    default = {"BLOCK": 8192, "num_warps": 4, "shortest": 4096 if straddles else 65536 // x.itemsize}
    config = p.config("group_norm_shared", default, length=length, rows=count, dtype=x.dtype, straddles=straddles)
    threads, padded = config["num_warps"] * p.hardware.warp_size, length + ragged * (vector - 1)
    parts = cdiv(padded, config["BLOCK"])
    if length <= config["shortest"] or parts > min(threads, p.hardware.processors):
        return False
    if x.dtype is torch.float64 or not p.hardware.has_int64 or pixels < vector or not x.aligned:
        return False
    board, stretch = p.empty((count, parts), torch.int64), cdiv(padded, parts * 64) * 64
    if parts > 1:
        elementwise.fill(p, board, -1)
    patience = 1 if p.device_type == "cpu" else _PATIENCE  # the interpreter runs one program at a time
    sizes = (groups, pixels, Opaque(length) if ragged else length, parts, stretch, patience)
    constants = (config["BLOCK"], threads, vector, ragged, straddles)
    options = {name: config[name] for name in ("num_warps", "maxnreg") if name in config}
    operands = (*results, x, *affine, board, *sizes, eps, *constants)
    p.launch(gems_group_norm_shared, count * parts, *operands, **options)
    return True
