"""The forward kernel of layer, RMS and group norm, for rows that fit in registers. It reads each row once.

    y = (x - mean) * rstd * weight + bias,  rstd = 1 / sqrt(mean((x - mean)^2) + eps)

The variance is the two-pass algorithm on shifted data (Chan, Golub and LeVeque, 1983). RMS norm has no mean.

A program holds ROWS rows as PIECES tiles of [ROWS, BLOCK]. With 3, 5 or 7 pieces, lengths such as 768 and 5,120 leave
no lane idle, and the pieces are added up within each thread before the one reduction across threads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import elementwise, indexing, maths
from flag_gems.engines.arguments import Integer, Integers
from flag_gems.engines.layout import cdiv, coalesce, next_power_of_2
from flag_gems.engines.lines import in_pieces
from flag_gems.ops.normalization.parameters import Parameter, inverse_deviation, load_pivot, load_wide, sums_exactly
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Multiple, Number, Opaque, TensorSpec
from flag_gems.runtime.planning.symbolic import gcd
from flag_gems.runtime.planning.variants import Constant

LONGEST_FORWARD = 65536  # bytes of a row
_LONGEST_SHORT = 256


class Rows(NamedTuple):
    """Contiguous rows that start wherever `shape` and `strides` put them."""

    data: TensorSpec
    shape: Integers
    strides: Integers


class Channels(NamedTuple):
    """For group norm: row r has the `per_row` weights from `r % groups * per_row` on, each for `span` elements."""

    groups: Integer
    per_row: Integer
    span: Integer
    run: Constant  # a constant that divides `span`: so many neighbours share one load of their weight


def as_rows(p: PlanBuilder, x: TensorSpec, dims: int) -> Rows:
    """The last `dims` dims of `x` as rows. Copies `x` if those are not contiguous."""
    outer = x.ndim - dims
    if not x.as_strided(x.shape[outer:], x.strides[outer:]).is_contiguous():
        x = elementwise.contiguous(p, x)
    shape, (strides,) = coalesce(x.shape[:outer], [x.strides[:outer]], reorder=False)
    return Rows(x, Opaque(shape), strides)


def tiling(p: PlanBuilder, length: int, vector: int, per_thread: int, least_warps: int) -> dict[str, int]:
    """ROWS, BLOCK, PIECES and num_warps that give a thread about `per_thread` elements, in loads of `vector`."""
    warp = p.hardware.warp_size
    if length % 8 and length <= _LONGEST_SHORT:
        block, pieces = in_pieces(length)
        each = 2 if per_thread >= 4 * pieces else 1
        return {"ROWS": each * least_warps * warp // block, "BLOCK": block, "PIECES": pieces, "num_warps": least_warps}
    padded = max(next_power_of_2(length), 32)
    block, pieces = padded, 1
    if length > 2048 or (length > 256 and (length % 128 == 0 or length % 8)):  # other lengths share few variants
        eighths = cdiv(length, padded // 8)
        pieces = {6: 3, 8: 1}.get(eighths, eighths)
        block = padded // next_power_of_2(pieces)
    if vector > 1 and pieces * vector > 3 * per_thread:
        vector //= 2
    each = max(vector, next_power_of_2(per_thread // pieces + 1) // 2)  # of one piece
    warps = min(max(block // (each * warp), least_warps), 1024 // warp)
    return {"ROWS": max(warps * warp * each // block, 1), "BLOCK": block, "PIECES": pieces, "num_warps": warps}


def aligned_like_rows(parameters: tuple[Parameter, ...], vector: int) -> tuple[Any, ...]:
    """Hides the parameters' alignment if the rows have none, so that the compiler gives both the same layout."""
    return tuple(map(Opaque, parameters)) if vector == 1 else parameters


@triton.jit
def row_starts(source, row):
    return source.data + indexing.offsets(row, source.shape, source.strides)


@triton.jit
def load_pieces(start, present, length, BLOCK: tl.constexpr, PIECES: tl.constexpr):
    """A tuple of [ROWS, BLOCK] tiles. `start` and `present` are [ROWS, 1]."""
    pieces = ()
    for i in tl.static_range(PIECES):
        column = i * BLOCK + tl.arange(0, BLOCK)[None, :]
        pieces += (load_wide(start + column, present & (column < length)),)
    return pieces


@triton.jit
def row_mean(tile, length):
    total = tl.sum(tile, 1, keep_dims=True)
    return maths.divide(total, tl.cast(length, total.dtype))


@triton.jit
def _subtract(pieces, value, length):
    """Columns beyond `length` stay zero."""
    results = ()
    for i in tl.static_range(len(pieces)):
        column = i * pieces[i].shape[1] + tl.arange(0, pieces[i].shape[1])[None, :]
        results += (tl.where(column < length, pieces[i] - value, 0.0),)
    return results


@triton.jit
def _center(pieces, length):
    """The pieces minus their row's mean, and that mean."""
    total = pieces[0]
    for i in tl.static_range(1, len(pieces)):
        total += pieces[i]
    mean = row_mean(total, length)
    return _subtract(pieces, mean, length), mean


@triton.jit
def mean_square(pieces, length):
    total = pieces[0] * pieces[0]
    for i in tl.static_range(1, len(pieces)):
        total += pieces[i] * pieces[i]
    return row_mean(total, length)


@triton.jit
def _parameter(values, channels, row, start, length, BLOCK: tl.constexpr):
    """[ROWS, BLOCK] of a weight or bias. A load of one row's worth would get another layout, and need converting."""
    ROWS: tl.constexpr = row.shape[0]
    if channels is None:
        column = tl.broadcast_to(start + tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
        return load_wide(values + column, column < length)
    else:
        RUNS: tl.constexpr = BLOCK // channels.run
        column = start + tl.arange(0, RUNS)[None, :] * channels.run
        channel = (row % channels.groups).to(tl.int32) * channels.per_row + column // channels.span
        if channels.run == 1:
            return load_wide(indexing.coalesced(values, channel, 1), column < length)
        else:
            shared = tl.reshape(load_wide(values + channel, column < length), (ROWS, RUNS, 1))
            return tl.reshape(tl.broadcast_to(shared, (ROWS, RUNS, channels.run)), (ROWS, BLOCK))


@triton.jit(do_not_specialize=["count", "mean", "rstd"])
def rows(
    y, mean, rstd, x, weight, bias, channels, count, length, eps,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = index[:, None]
    present = row < count
    pieces = load_pieces(row_starts(x, row), present, length, BLOCK, PIECES)
    if mean is not None:
        if sums_exactly(x.data.dtype.element_ty, BLOCK * PIECES):
            pieces, average = _center(pieces, length)
        else:
            start = row_starts(x, index)  # 1-d, or a thread would repeat the load for each element of its vector
            pivot = load_pivot(start, start + (length - 1), index < count)[:, None]
            pieces, average = _center(_subtract(pieces, pivot, length), length)
            average += pivot
    scale = inverse_deviation(mean_square(pieces, length), eps)
    for i in tl.static_range(PIECES):
        column = i * BLOCK + tl.arange(0, BLOCK)[None, :]
        value = pieces[i] * scale
        if weight is not None:
            value *= _parameter(weight, channels, row, i * BLOCK, length, BLOCK)
        if bias is not None:
            value += _parameter(bias, channels, row, i * BLOCK, length, BLOCK)
        tl.store(y + row * length + column, value, present & (column < length))
    if mean is not None:
        tl.store(mean + row, average, present)
    tl.store(rstd + row, scale, present)


def normalize(
    p: PlanBuilder,
    label: str,
    results: tuple[TensorSpec, Parameter, TensorSpec],
    x: Rows,
    affine: tuple[Parameter, Parameter],
    eps: Number | float,
    channels: Channels | None = None,
) -> None:
    """Fill the contiguous `results`: y, mean and rstd. Without a mean, this is RMS norm."""
    y, mean, rstd = results
    count, length = rstd.numel, y.numel // rstd.numel
    strides: Any = x.strides
    hinted: Integer
    vector, hinted = 1 if length % 8 else 16 // y.itemsize, length
    if length % 8 == 4 and length > _LONGEST_SHORT and channels is None and gcd(*strides) % 4 == 0:
        vector, hinted = min(4, 16 // y.itemsize), Multiple(length, 4)
        x = x._replace(strides=tuple([Multiple(each, 4) for each in strides]))
    per_thread = 32 if length * y.itemsize <= 32768 else 64
    if length % 8 and length <= 4096 * vector:  # with narrow loads, an element takes more instructions
        per_thread = 16 if y.numel >= 2**19 or length > 1024 else 8
    default = {"per_thread": per_thread, "least_warps": 4}
    config = p.config("norm_rows", default, length=length, rows=count, dtype=y.dtype, ragged=length % 8 != 0)
    tile = tiling(p, length, vector, config["per_thread"], config["least_warps"])
    tile |= {"maxnreg": config["maxnreg"]} if "maxnreg" in config else {}
    weight, bias = aligned_like_rows(affine, vector)
    p.launch(
        rows, cdiv(count, tile["ROWS"]), y=y, mean=mean, rstd=rstd, x=x, weight=weight, bias=bias, channels=channels,
        count=count, length=hinted, eps=eps, label=label, **tile,
    )  # fmt: skip


def sum_parameter_gradients(
    p: PlanBuilder, dweight: Parameter, dbias: Parameter, weight_sums: Parameter, bias_sums: Parameter
) -> None:
    """Reduce the programs' partial sums, each [parts, length], to those of dweight and dbias that are given."""
    given = [each for each in (weight_sums, bias_sums) if each]
    if given:
        parts, length = given[0].shape
        p.launch(
            column_totals, (cdiv(length, 16), len(given)), dweight=dweight, dbias=dbias, weight_sums=weight_sums,
            bias_sums=bias_sums, parts=parts, length=length, PARTS=256, BLOCK=16, label="norm",
        )  # fmt: skip


@triton.jit(do_not_specialize=["parts"])
def column_totals(dweight, dbias, weight_sums, bias_sums, parts, length, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds up the [parts, length] sums in a fixed order."""
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if dweight is not None:
        if dbias is None or tl.program_id(1) == 0:
            _column_total(dweight, weight_sums, column, parts, length, PARTS)
    if dbias is not None:
        if dweight is None or tl.program_id(1) == 1:
            _column_total(dbias, bias_sums, column, parts, length, PARTS)


@triton.jit
def _column_total(out, sums, column, parts, length, PARTS: tl.constexpr):
    total = tl.zeros((PARTS, column.shape[0]), sums.dtype.element_ty)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[:, None].to(tl.int64)
        total += tl.load(sums + part * length + column[None, :], (part < parts) & (column < length)[None, :], other=0.0)
    tl.store(out + column, tl.sum(total, 0), column < length)
