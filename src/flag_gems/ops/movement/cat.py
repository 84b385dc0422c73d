"""`cat` and `stack`.

For a few inputs, or narrow ones, a program writes one block of the output, and selects for each element the input that
it comes from. Stores are therefore coalesced however short the inputs' rows are. The rest go to `cat_by_piece`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.indexing import divisors, dot, unravel_by
from flag_gems.engines.layout import cdiv, channels_last_strides, coalesce, index_type, looks_channels_last
from flag_gems.engines.promotion import promote_types
from flag_gems.engines.transposing import find_transposition
from flag_gems.ops.movement.cat_by_piece import Joining, join_by_piece
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import NotOurs, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FP8, REAL
from flag_gems.runtime.planning.operands import Int64, Opaque, Shape, TensorSpec, contiguous_strides
from flag_gems.runtime.planning.symbolic import gcd

SMALL = 1 << 14  # accesses, below which a launch takes as long whatever the kernel
_MEDIUM = 1 << 21
_LONG_COPY = 1 << 20  # elements, from which a copy takes several times as long as its launch
_SHORTEST_RUN = 128  # bytes of one piece in the result. Separate copies of less would each write parts of its sectors
_FEW = 8  # inputs, among which it is cheap to select for each vector
_SECTOR, _SHORTEST_PIECE = 32, 16  # bytes and elements of a run, below which `cat_by_piece` writes parts of sectors
_GROUPS = (2, 4, 8, 16)  # inputs per launch. A shorter group repeats its last piece.


class _Piece(NamedTuple):
    data: TensorSpec | Opaque
    strides: Opaque  # of the leading dims, as far as the pieces differ in them
    start: Opaque  # along the axis
    lead: Int64  # the offset that `start` has in this piece


@triton.jit
def gems_cat(
    out,
    strides,
    pieces,
    common_strides,
    divisors,
    n,
    AXIS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Sizes and strides count vectors of LANES elements."""
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    coordinates = unravel_by(index, divisors)
    source, own_strides = pieces[0].data, pieces[0].strides
    for i in tl.static_range(1, len(pieces)):
        is_reached = coordinates[AXIS] >= pieces[i].start
        source = tl.where(is_reached, pieces[i].data - pieces[i].lead * LANES, source)
        chosen = ()
        for dim in tl.static_range(len(own_strides)):
            chosen = chosen + (tl.where(is_reached, pieces[i].strides[dim], own_strides[dim]),)
        own_strides = chosen
    source += dot(coordinates, own_strides + common_strides) * LANES
    tl.store(out + dot(coordinates, strides) * LANES + lane, tl.load(source + lane, index < n), index < n)


def _merge_dims(tensors: Sequence[TensorSpec], dim: int) -> tuple[list[int], list[list[int]], int, int]:
    """The fewest dims that address the result, `tensors[0]`, and its pieces.

    Returns their sizes, each tensor's strides, the axis that `dim` became, and how many steps along it were one.
    """
    shape, order = tensors[0].shape, tensors[0].strides
    sizes, kept, axis, scale = [1], [dim], 0, 1  # a merged dim has the strides of its innermost part
    dims = [d for d, size in enumerate(shape) if size > 1 or d == dim]
    for d in sorted(dims, key=order.__getitem__, reverse=True):
        size, outer = shape[d], kept[-1]
        if d == dim:
            axis, merges = len(sizes), False
        elif sizes == [1]:
            merges = True
        else:
            merges = all(x.strides[outer] == x.strides[d] * size or x.shape[outer] == 1 for x in tensors)
        if merges:
            sizes[-1], kept[-1] = sizes[-1] * size, d
            scale *= size if axis == len(sizes) - 1 > 0 else 1
        else:
            sizes.append(size)
            kept.append(d)
    return sizes, [[each.strides[d] for d in kept] for each in tensors], axis, scale


def is_transposed(piece: TensorSpec, out: TensorSpec) -> bool:
    """Whether the piece is large and the tiled copy's case, which then makes up for a launch of its own."""
    if piece.numel < _LONG_COPY:
        return False
    if coalesce(piece.shape, [out.strides])[0][-1] * out.itemsize < _SHORTEST_RUN:
        return False
    return find_transposition(*coalesce(piece.shape, [out.strides, piece.strides])) is not None


def join(p: PlanBuilder, out: TensorSpec, pieces: Sequence[TensorSpec], dim: int) -> None:
    """Copy `pieces` into consecutive slices of `out` along `dim`."""
    if any(each.on_host for each in pieces):
        raise NotOurs("an operand is on the CPU")
    pieces = [each for each in pieces if each.numel]
    if len(pieces) > 1 and not any(each.dtype is not out.dtype or is_transposed(each, out) for each in pieces):
        return _join_alike(p, out, pieces, dim)
    start = 0
    for each in pieces:
        elementwise.copy(p, out.narrow(dim, start, each.shape[dim]), each)
        start += each.shape[dim]


def _join_alike(p: PlanBuilder, out: TensorSpec, pieces: list[TensorSpec], dim: int) -> None:
    tensors = [out, *pieces]
    sizes, strides, axis, scale = _merge_dims(tensors, dim)
    lengths = [each.shape[dim] * scale for each in pieces]
    along_rows = axis == len(sizes) - 1
    lanes = 16 // out.itemsize
    steps = [stride for each in strides for stride in each[sizes[0] == 1 : -1]] + (
        lengths if along_rows else sizes[-1:]
    )
    if gcd(*steps) % lanes or not all(x.aligned and s[-1] == 1 for x, s in zip(tensors, strides)):
        lanes = 1
    else:
        sizes[-1] //= lanes
        lengths = [length // lanes for length in lengths] if along_rows else lengths
        strides = [[*[stride // lanes for stride in each[:-1]], 1] for each in strides]

    accesses = out.numel // lanes
    run = math.prod(sizes[axis:]) * lanes // len(pieces)  # the elements of a piece that lie together in the result
    if len(pieces) > _FEW:
        by_piece = run * out.itemsize >= _SECTOR or accesses <= SMALL * len(pieces)  # else launches are long anyway
    else:
        by_piece = len(pieces) > 2 and lanes == 1 and accesses > SMALL and run >= _SHORTEST_PIECE
    if by_piece:
        return join_by_piece(p, Joining(out, pieces, sizes, strides, axis, lengths, lanes))
    # Each access spends three instructions on every piece of its launch, and one more for each stride that differs.
    most = 16 if lanes > 1 or accesses <= _MEDIUM else 8
    differing = len(sizes)
    if accesses > SMALL and all(each[1:] == strides[1][1:] for each in strides[2:]):
        differing = 1
    config = {"BLOCK": 128, "num_warps": 4}
    if accesses > SMALL:
        default = {"BLOCK": 256 if lanes > 1 else 1024, "num_warps": 4}
        config = p.config("cat", default, lanes=lanes, pieces=len(pieces), row=sizes[-1])
    index, group_size = index_type(*tensors), next(size for size in _GROUPS if size >= min(len(pieces), most))
    pointers = [elementwise.as_bits(each) if lanes > 1 else Opaque(elementwise.as_bits(each)) for each in pieces]
    done = 0  # along `dim`
    for first in range(0, len(pieces), most):
        group, sizes[axis], span = [], 0, 0
        for i in range(first, min(first + most, len(pieces))):
            start, own = sizes[axis], strides[i + 1]
            group.append(_Piece(pointers[i], Opaque(own[:differing]), Opaque(start), Int64(start * own[axis])))
            sizes[axis] += lengths[i]
            span += pieces[i].shape[dim]
        group += group[-1:] * (group_size - len(group))
        target, n = elementwise.as_bits(out.narrow(dim, done, span) if done else out), math.prod(sizes)
        p.launch(
            gems_cat,
            cdiv(n, config["BLOCK"]),
            out=target if lanes > 1 else Opaque(target),
            strides=Opaque(strides[0]),
            pieces=group,
            common_strides=Opaque(strides[1][differing:]),
            divisors=Opaque(divisors(sizes)),
            n=Opaque(n),
            AXIS=axis,
            LANES=lanes,
            INDEX=index,
            **config,
        )
        done += span


def _joined_strides(shape: Shape, tensors: Sequence[TensorSpec]) -> Shape:
    return channels_last_strides(shape) if all(map(looks_channels_last, tensors)) else contiguous_strides(shape)


def _result(p: PlanBuilder, tensors: Sequence[TensorSpec], shape: Shape, strides: Shape) -> TensorSpec:
    dtype = functools.reduce(promote_types, {each.dtype for each in tensors})
    return p.output(shape, dtype, strides, any_layout=True, casts=True)


@op("cat", "cat.out", dtypes=(*REAL, *FP8), opinfos=["cat", "hstack", "vstack"])
def cat(p: PlanBuilder, tensors: list[TensorSpec], dim: int = 0) -> TensorSpec:
    valid(tensors and all(each.shape for each in tensors), "no tensors, or a 0-dim one")
    pieces = [each for each in tensors if each.shape != (0,)]  # stock skips these, whatever the others' shape
    shape: Shape = (0,)
    if pieces:
        dim = pieces[0].wrap_dim(dim)
        before, after = pieces[0].shape[:dim], pieces[0].shape[dim + 1 :]
        for each in pieces:
            valid(each.ndim > dim and each.shape[:dim] == before and each.shape[dim + 1 :] == after, "shapes differ")
        shape = (*before, sum([each.shape[dim] for each in pieces]), *after)
    valid(pieces or dim in (0, -1), "dim out of range")
    out = _result(p, tensors, shape, _joined_strides(shape, tensors))
    join(p, out, tensors, dim)
    return out


@op("stack", "stack.out", dtypes=(*REAL, *FP8))
def stack(p: PlanBuilder, tensors: list[TensorSpec], dim: int = 0) -> TensorSpec:
    valid(tensors and all(each.shape == tensors[0].shape for each in tensors), "no tensors, or shapes differ")
    common = tensors[0].shape
    dim = tensors[0].unsqueeze(0).wrap_dim(dim)
    shape = (*common[:dim], len(tensors), *common[dim:])
    pieces = [x.as_strided((*common[:dim], 1, *common[dim:]), (*x.strides[:dim], 1, *x.strides[dim:])) for x in tensors]
    if dim == len(common):
        strides = _joined_strides(shape, pieces)
    else:  # stock joins along `dim`, and then splits it
        joined = _joined_strides((*common[:dim], len(tensors) * common[dim], *common[dim + 1 :]), tensors)
        strides = (*joined[:dim], joined[dim] * max(common[dim], 1), *joined[dim:])
    out = _result(p, tensors, shape, strides)
    join(p, out, pieces, dim)
    return out
