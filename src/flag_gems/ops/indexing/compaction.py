"""Stream compaction: `nonzero`, `masked_select` and `masked_scatter`.

    rank[i] = count(mask[j] != 0 for j < i)

The prefix sum is a reduce-then-scan in two launches, and a program takes one contiguous chunk of the mask in each. The
first counts the chunk's nonzero elements. The second adds up the earlier counts, scans the chunk and moves the data.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.elementwise import as_bits
from flag_gems.engines.indexing import offsets, unravel
from flag_gems.engines.layout import broadcast_shape, cdiv, coalesce, index_type
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import REAL
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

RESIZED = "the output has to be resized"

BLOCK = tl.constexpr(1024)
# Each program adds up the counts before its own, so no launch has to scan them.
MAX_CHUNKS = tl.constexpr(2048)


class _Flat(NamedTuple):
    """A tensor, addressed by flat row-major index."""

    data: TensorSpec
    shape: Opaque
    strides: Shape | Opaque


def _flat(x: TensorSpec) -> _Flat:
    shape, (strides,) = coalesce(x.shape, [x.strides], reorder=False)
    return _Flat(x, Opaque(shape), (1,) if strides == (1,) or x.numel <= 1 else Opaque(strides))


@triton.jit
def _at(flat, index):
    return flat.data + offsets(index, flat.shape, flat.strides)


@triton.jit
def _chunk(n, blocks, INDEX: tl.constexpr):
    """Where this program's chunk begins, and how many blocks it has."""
    start = tl.program_id(0).to(INDEX) * blocks * BLOCK
    return start, tl.minimum(blocks, (n - start + BLOCK - 1) // BLOCK).to(tl.int32)


@triton.jit(do_not_specialize=["blocks"])
def gems_count_nonzero(counts, mask, n, blocks, INDEX: tl.constexpr):
    start, blocks = _chunk(n, blocks, INDEX)
    count = tl.zeros((4 * BLOCK,), tl.int32)
    for block in range(0, blocks, 4):
        within = block * BLOCK + tl.arange(0, 4 * BLOCK)
        live = (start + within < n) & (within < blocks * BLOCK)
        count += (tl.load(_at(mask, start + within), live, 0) != 0).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(count))


@triton.jit
def store_coordinates(operands, index, rank, chosen, live, capacity):
    out, shape, rank_stride, dim_stride = operands
    coordinates = unravel(index, shape)
    for dim in tl.static_range(len(shape)):
        tl.store(
            out + rank * rank_stride + dim * dim_stride.to(rank.dtype), coordinates[dim], chosen & (rank < capacity)
        )


@triton.jit
def select(operands, index, rank, chosen, live, capacity):
    out, x = operands
    tl.store(out + rank, tl.load(_at(x, index), live), chosen & (rank < capacity))


@triton.jit
def scatter_from_source(operands, index, rank, chosen, live, capacity):
    out, x, source = operands
    values = tl.load(_at(source, rank), chosen & (rank < capacity))
    tl.store(_at(out, index), tl.where(chosen, values, tl.load(_at(x, index), live)), live)


@triton.jit(debug=True, do_not_specialize=["blocks", "capacity"])
def gems_rank_nonzero(
    operands, counts, mask, n, blocks, capacity, MOVE: tl.constexpr, ALL: tl.constexpr, INDEX: tl.constexpr
):
    """With ALL, it is an error if there are more nonzero elements than `capacity`."""
    start, blocks = _chunk(n, blocks, INDEX)
    earlier = tl.arange(0, MAX_CHUNKS)
    before = tl.sum(tl.load(counts + earlier, earlier < tl.program_id(0), 0).to(INDEX))
    for block in range(blocks):
        index = start + block * BLOCK + tl.arange(0, BLOCK)
        chosen = tl.load(_at(mask, index), index < n, 0) != 0
        MOVE(operands, index, before + tl.cumsum(chosen.to(tl.int32), 0) - 1, chosen, index < n, capacity)
        before += tl.sum(chosen.to(INDEX))
    if ALL:
        tl.device_assert(before <= capacity, "the mask has more elements than the source")


def _chunks(mask: TensorSpec) -> tuple[int, int]:
    """The number of chunks, and the blocks in each."""
    blocks = max(cdiv(mask.numel, BLOCK.value * MAX_CHUNKS.value), 1)
    return cdiv(mask.numel, blocks * BLOCK.value), blocks


@op("flag_gems::_count_stretches(Tensor mask) -> Tensor", name="nonzero", opinfos=[])
def count_chunks(p: PlanBuilder, mask: TensorSpec) -> TensorSpec:
    programs, blocks = _chunks(mask)
    counts = p.empty((programs,), torch.int32)
    p.launch(
        gems_count_nonzero,
        programs,
        counts=counts,
        mask=_flat(mask),
        n=mask.numel,
        blocks=blocks,
        INDEX=index_type(mask),
    )
    return counts


def _rank(
    p: PlanBuilder,
    move: Any,
    operands: Any,
    mask: TensorSpec,
    counts: TensorSpec | None,
    capacity: int,
    *others: TensorSpec,
) -> None:
    programs, blocks = _chunks(mask)
    if counts is None:
        counts = count_chunks(p, mask) if programs > 1 else p.empty((1,), torch.int32)
    valid(counts.dtype is torch.int32 and counts.numel >= programs, "the counts are not this mask's")
    p.launch(
        gems_rank_nonzero,
        programs,
        operands=operands,
        counts=elementwise.contiguous(p, counts),
        mask=_flat(mask),
        n=mask.numel,
        blocks=blocks,
        capacity=capacity,
        MOVE=move,
        ALL=move is scatter_from_source,
        INDEX=index_type(mask, *others),
    )


def _coordinates(p: PlanBuilder, out: TensorSpec, x: TensorSpec, counts: TensorSpec | None) -> TensorSpec:
    if out.numel:
        _rank(p, store_coordinates, Opaque((out, x.shape, *out.strides)), x, counts, out.shape[0], out)
    return out


@op("flag_gems::_nonzero_into(Tensor x, Tensor counts, int size) -> Tensor", name="nonzero", opinfos=[])
def nonzero_into(p: PlanBuilder, x: TensorSpec, counts: TensorSpec, size: int) -> TensorSpec:
    return _coordinates(p, p.output((size, x.ndim), torch.int64, (1, size)), x, counts)


@op("nonzero", composed=True)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    supported(x.dtype in REAL, "an unusual dtype")
    counts = torch.ops.flag_gems._count_stretches.default(x)
    return torch.ops.flag_gems._nonzero_into.default(x, counts, sum(counts.tolist()))


@op("nonzero_static", "nonzero_static.out", declines="an `out=` that has to be resized")
def nonzero_static(p: PlanBuilder, x: TensorSpec, size: int, fill_value: int = -1) -> TensorSpec:
    valid(size >= 0, "a negative size")
    given, transposes = p.destination(), p.stock.transposes_nonzero_static
    # Stock would resize it to the transposed shape.
    valid(not transposes or given is None or given.shape == (size, x.ndim), RESIZED)
    is_transposed = transposes and given is None
    out = p.output((size, x.ndim), torch.int64, (1, size) if is_transposed else None, any_layout=True)
    elementwise.fill(p, out, fill_value)
    return _coordinates(p, out, x, None)


@op(
    "flag_gems::_select_into(Tensor x, Tensor mask, Tensor counts, int size) -> Tensor",
    name="masked_select",
    opinfos=[],
)
def select_into(p: PlanBuilder, x: TensorSpec, mask: TensorSpec, counts: TensorSpec, size: int) -> TensorSpec:
    out = p.output((size,), x.dtype)
    if size:
        _rank(p, select, (as_bits(out), _flat(as_bits(x.expand(mask.shape)))), mask, counts, size, x)
    return out


@op("masked_select", composed=True)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    valid(mask.dtype is torch.bool and mask.device == x.device, "the mask is not bool, or is elsewhere")
    supported(x.dtype in REAL, "an unusual dtype")
    if mask.shape != x.shape:
        mask = mask.expand(broadcast_shape([tuple(x.shape), tuple(mask.shape)]))
    counts = torch.ops.flag_gems._count_stretches.default(mask)
    return torch.ops.flag_gems._select_into.default(x, mask, counts, sum(counts.tolist()))


@op("masked_scatter", "masked_scatter_")
def masked_scatter(p: PlanBuilder, x: TensorSpec, mask: TensorSpec, source: TensorSpec) -> TensorSpec:
    valid(mask.dtype is torch.bool and source.dtype is x.dtype, "the mask is not bool, or the source has another dtype")
    shape = broadcast_shape([x.shape, mask.shape])
    out = p.output(shape, x.dtype, any_layout=True)
    tensors = out, x.expand(shape), source if source.numel else x
    _rank(
        p,
        scatter_from_source,
        [_flat(as_bits(each)) for each in tensors],
        mask.expand(shape),
        None,
        source.numel,
        *tensors,
    )
    return out
