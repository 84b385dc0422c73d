"""`flip`, `roll`, constant padding, and the gradients of `slice` and `select`. Along each dim:

    flip: out[i] = x[size - 1 - i]
    roll: out[i] = x[(i - shift) % size]
    pad:  out[i] = x[i - before] if that is in bounds, and else the fill value

A program writes one block of the dense output, in 16-byte vectors where the layout allows.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.elementwise import as_bits
from flag_gems.engines.indexing import divisors, unravel_by
from flag_gems.engines.layout import cdiv, index_type, like_strides, suggested_strides
from flag_gems.engines.maths import convert
from flag_gems.ops.movement.cat import SMALL, is_transposed
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Int64, Number, Opaque, Shape, TensorSpec
from flag_gems.runtime.planning.symbolic import gcd

FLIP, ROLL, PAD = map(tl.constexpr, range(3))


@triton.jit
def gems_shift(
    out, x, divisors, dims, n, fill, MODE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    """`out` is dense. `dims` has the source's size and stride, and the move, for each dim; all count vectors."""
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    coordinates = unravel_by(index, divisors)
    offset, inside = index * 0, index < n
    for dim in tl.static_range(len(dims)):
        size, stride, move = dims[dim]
        at = coordinates[dim] - move
        if MODE == FLIP:  # the move is to the last element, or else none
            at = tl.abs(at)
        elif MODE == ROLL:
            at = tl.where(at < 0, at + size, at)
        else:
            inside = inside & (at >= 0) & (at < size)
        offset += at * stride
    values = tl.load(x + offset * LANES + lane, inside, convert(fill, x.dtype.element_ty))
    tl.store(out + index * LANES + lane, values, index < n)


def _shift(
    p: PlanBuilder, out: TensorSpec, x: TensorSpec, moves: Sequence[int], mode: tl.constexpr, fill: Number | None = None
) -> TensorSpec:
    """`out` is dense, and is filled where it is larger than `x`."""
    if not out.numel:
        return out
    dims: list[list[int]] = []  # the result's size, the source's size and stride, and the move
    for dim in sorted(range(out.ndim), key=out.strides.__getitem__, reverse=True):
        size, length, stride, move = out.shape[dim], x.shape[dim], x.strides[dim], moves[dim]
        if size == 1:
            continue
        stays = size == length and not move
        if dims and stays and (dims[-1][1] == 1 or dims[-1][2] == size * stride) and not (mode is FLIP and dims[-1][3]):
            dims[-1] = [dims[-1][0] * size, dims[-1][1] * size, stride, dims[-1][3] * size]
        else:
            dims.append([size, length, stride, move])
    *outer, (size, length, stride, move) = dims = dims or [[1, 1, 1, 0]]
    lanes = 16 // x.itemsize
    divides = gcd(size, length, move, *[each[2] for each in outer]) % lanes == 0
    if divides and stride == 1 and x.aligned and out.aligned and not (mode is FLIP and move):
        dims = [*[[a, b, c // lanes, d] for a, b, c, d in outer], [size // lanes, length // lanes, 1, move // lanes]]
    else:
        lanes = 1
    n, config = out.numel // lanes, {"BLOCK": 128, "num_warps": 4}
    if n > SMALL:
        default = {"BLOCK": 256 if lanes > 1 else 1024, "num_warps": 4}
        config = p.config("shift", default, numel=out.numel, lanes=lanes, itemsize=x.itemsize)
    tensors = (out, x) if fill is not None else (as_bits(out), as_bits(x))
    constants = dict(MODE=mode.value, LANES=lanes, INDEX=index_type(out, x), **config)
    target, source = tensors if lanes > 1 else map(Opaque, tensors)
    p.launch(
        gems_shift,
        cdiv(n, config["BLOCK"]),
        out=target,
        x=source,
        divisors=Opaque(divisors([each[0] for each in dims])),
        dims=Opaque([each[1:] for each in dims]),
        n=Opaque(n),
        fill=Int64(0) if fill is None else fill,
        **constants,
    )
    return out


@op("flip", opinfos=["flip", "fliplr"])
def flip(p: PlanBuilder, x: TensorSpec, dims: Shape) -> TensorSpec:
    flipped = {x.wrap_dim(dim) for dim in dims}
    valid(len(flipped) == len(dims), "a dim appears twice")
    moves = [size - 1 if dim in flipped else 0 for dim, size in enumerate(x.shape)]
    return _shift(p, p.output(x.shape, x.dtype, like_strides(x)), x, moves, FLIP)


@op("roll")
def roll(p: PlanBuilder, x: TensorSpec, shifts: Shape, dims: Shape = ()) -> TensorSpec:
    valid(len(shifts) == max(len(dims), 1) and (x.shape or not dims), "shifts and dims do not match")
    follows_format = p.stock.keeps_channels_last and dims
    out = p.output(x.shape, x.dtype, suggested_strides(x.shape, x) if follows_format else None)
    target = out
    if not dims:
        target, dims = out.as_strided((x.numel,), (1,)), (0,)
        x = x.view(target.shape) or elementwise.contiguous(p, x).as_strided(target.shape, (1,))
    moves = [0] * x.ndim
    for shift, dim in zip(shifts, map(x.wrap_dim, dims)):
        moves[dim] = (moves[dim] + shift) % max(x.shape[dim], 1)
    _shift(p, target, x, moves, ROLL)
    return out


def embed(
    p: PlanBuilder, out: TensorSpec, x: TensorSpec, starts: Sequence[int], fill: Number | None = None
) -> TensorSpec:
    """Write all of the dense `out`: `x` from `starts` on, and `fill` or zero around it."""
    if x.numel and not is_transposed(x, out):
        return _shift(p, out, x, starts, PAD, fill)
    elementwise.fill(p, out, 0 if fill is None else fill)
    elementwise.copy(p, out.as_strided(x.shape, out.strides, sum(a * b for a, b in zip(starts, out.strides))), x)
    return out


@op("constant_pad_nd", opinfos=["constant_pad_nd", "nn.functional.pad.constant"])
def constant_pad_nd(p: PlanBuilder, x: TensorSpec, pad: Shape, value: Number) -> TensorSpec:
    valid(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, "the padding has the wrong length")
    kept, shape, starts = x, list(x.shape), [0] * x.ndim
    for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2]):
        length = x.shape[dim] + min(before, 0) + min(after, 0)
        valid(length >= 0, "the padding removes more than there is")
        kept = kept.narrow(dim, max(-before, 0), length)
        shape[dim], starts[dim] = shape[dim] + before + after, max(before, 0)
    if all(each <= 0 for each in pad):
        out = p.output(shape, x.dtype, like_strides(kept))
        elementwise.copy(p, out, kept)
        return out
    valid(value.fits(x.dtype), "the value overflows")
    fill = value.as_float() if x.dtype.is_floating_point else value
    return embed(p, p.output(shape, x.dtype, suggested_strides(shape, x)), kept, starts, fill)


def _new_gradient(p: PlanBuilder, grad: TensorSpec, shape: Shape, dim: int) -> tuple[TensorSpec, int]:
    valid(shape and min(shape) >= 0, "the input has no dims, or a negative size")
    out = p.output(shape, grad.dtype)
    return out, out.wrap_dim(dim)


@op("slice_backward", opinfos=["slice", "narrow"])
def slice_backward(
    p: PlanBuilder, grad: TensorSpec, shape: Shape, dim: int, start: int, end: int, step: int
) -> TensorSpec:
    valid(step > 0, "the step is not positive")
    out, dim = _new_gradient(p, grad, shape, dim)
    taken = range(shape[dim])[start:end:step]
    grad = grad.expand((*shape[:dim], len(taken), *shape[dim + 1 :]))
    if step == 1 or len(taken) <= 1:
        return embed(p, out, grad, [taken.start * (each == dim) for each in range(out.ndim)])
    strides = [stride * step if each == dim else stride for each, stride in enumerate(out.strides)]
    elementwise.fill(p, out, 0)
    elementwise.copy(p, out.as_strided(grad.shape, strides, taken.start * out.strides[dim]), grad)
    return out


@op("select_backward", opinfos=["select"])
def select_backward(p: PlanBuilder, grad: TensorSpec, shape: Shape, dim: int, index: int) -> TensorSpec:
    out, dim = _new_gradient(p, grad, shape, dim)
    valid(-shape[dim] <= index < shape[dim], "index out of range")
    grad = grad.expand(shape[:dim] + shape[dim + 1 :]).unsqueeze(dim)
    return embed(p, out, grad, [index % shape[dim] * (each == dim) for each in range(out.ndim)])
