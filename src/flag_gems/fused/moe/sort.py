"""A stable counting sort of (token, choice) pairs by expert, which is also vLLM's `moe_align_block_size`.

Pair `t * k + j` is token t's j-th choice. One kernel counts each expert's pairs in each segment of the input. A second
takes the prefix sum of the counts and scatters the pairs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.moe import reference
from flag_gems.fused.rows import writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

ID_DTYPES = (torch.int32, torch.int64, torch.uint32)

Spec = TensorSpec
_BLOCK = 1024
_MOST_SEGMENTS = 8


class Order(NamedTuple):
    """What to write, all int32. Each expert's range of rows is padded to a multiple of the block size."""

    places: Spec | None = None  # each pair's row in the sorted order; -1 if its expert is out of range
    ends: Spec | None = None  # of each expert's rows
    sorted_ids: Spec | None = None  # the pair in each row; padding holds the number of pairs
    blocks: Spec | None = None  # each block's expert; -1 for an unused block
    total: Spec | None = None


@triton.jit
def _load_experts(ids, local_ids, index, end, experts, known):
    """An id that is out of range becomes `experts`, the dummy expert."""
    chosen = tl.load(ids + index, index < end, 0).to(tl.int32)
    if local_ids is not None:
        chosen = tl.load(local_ids + chosen, (chosen >= 0) & (chosen < known), -1).to(tl.int32)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, experts)


@triton.jit
def gems_moe_count(counts, ids, local_ids, sizes, BLOCK: tl.constexpr):
    """One program for each expert and segment of the pairs."""
    n, span, experts, known = sizes
    expert, segment = tl.program_id(0), tl.program_id(1)
    end = tl.minimum(segment * span + span, n)
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(segment * span, end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        found += ((_load_experts(ids, local_ids, index, end, experts, known) == expert) & (index < end)).to(tl.int32)
    tl.store(counts + segment * experts + expert, tl.sum(found))


@triton.jit
def _fill(target, start, end, value, part, parts, BLOCK: tl.constexpr):
    for first in range(start + part * BLOCK, end, parts * BLOCK):
        index = first + tl.arange(0, BLOCK)
        tl.store(target + index, value, index < end)


@triton.jit
def gems_moe_scatter(
    places, ends, sorted_ids, blocks, total, counts, ids, local_ids, labels, sizes, capacity,
    LANES: tl.constexpr, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Same grid as the counting kernel, plus a dummy expert for unassigned pairs and the unused tail."""
    n, span, experts, known = sizes
    block_size, most_ids, most_blocks = capacity
    expert, segment, segments = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    lane, part = tl.arange(0, LANES), tl.arange(0, SEGMENTS)[:, None]
    table = tl.load(counts + part * experts + lane[None, :], (part < segments) & (lane < experts)[None, :], 0)
    lengths = tl.sum(table, 0)
    first = tl.sum(tl.where(lane < expert, tl.cdiv(lengths, block_size) * block_size, 0))
    length = tl.sum(tl.where(lane == expert, lengths, 0))
    place = first + tl.sum(tl.where((lane == expert)[None, :] & (part < segment), table, 0))
    is_real, end = expert < experts, tl.minimum(segment * span + span, n)
    for start in range(segment * span, end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        mine = (_load_experts(ids, local_ids, index, end, experts, known) == expert) & (index < end)
        at = place + tl.cumsum(mine.to(tl.int32), 0) - 1
        if places is not None:
            tl.store(places + index, tl.where(is_real, at, -1), mine)
        if sorted_ids is not None:
            tl.store(sorted_ids + at, index, mine & is_real & (at < most_ids))
        place += tl.sum(mine.to(tl.int32))
    last = first + tl.cdiv(length, block_size) * block_size
    if ends is not None:
        tl.store(ends + expert, last, is_real & (segment == 0))
    if sorted_ids is not None:
        label = tl.where(is_real, expert, -1)
        if labels is not None:
            label = tl.load(labels + expert, is_real, -1).to(tl.int32)
        last_id = tl.where(is_real, tl.minimum(last, most_ids), most_ids)
        last_block = tl.where(is_real, tl.minimum(last // block_size, most_blocks), most_blocks)
        _fill(sorted_ids, first + length, last_id, n, segment, segments, BLOCK)
        _fill(blocks, first // block_size, last_block, label, segment, segments, BLOCK)
        tl.store(total, first, (expert == experts) & (segment == 0))


def counting_sort(
    p: PlanBuilder,
    order: Order,
    ids: Spec,
    experts: int,
    block_size: int = 1,
    local_ids: Spec | None = None,
    labels: Spec | None = None,
) -> None:
    """`local_ids` renumbers the experts before the sort, and `labels` those in `order.blocks` after it."""
    valid(
        all(each.dtype in ID_DTYPES for each in (ids, local_ids, labels) if each),
        "expert ids must be int32, int64 or uint32",
    )
    valid(experts > 0 and block_size > 0, "the number of experts and the block size must be positive")
    valid(ids.numel + experts * block_size < 2**30, "there are too many tokens")
    segments = min(max(cdiv(ids.numel, 4 * _BLOCK), 1), _MOST_SEGMENTS)
    sizes = Opaque(
        (ids.numel, cdiv(ids.numel, segments * _BLOCK) * _BLOCK, experts, local_ids.numel if local_ids else 0)
    )
    capacity = Opaque((block_size, *[each.numel if each else 0 for each in (order.sorted_ids, order.blocks)]))
    counts = p.empty((segments, experts), torch.int32)
    inputs = dict(
        counts=counts, ids=Opaque(contiguous(p, ids)), local_ids=Opaque(local_ids and contiguous(p, local_ids)),
        sizes=sizes, BLOCK=_BLOCK,
    )  # fmt: skip
    p.launch(gems_moe_count, (experts, segments), **inputs)
    p.launch(
        gems_moe_scatter, (experts + 1, segments),
        places=Opaque(order.places), ends=Opaque(order.ends), sorted_ids=Opaque(order.sorted_ids),
        blocks=Opaque(order.blocks), total=Opaque(order.total), labels=Opaque(labels and contiguous(p, labels)),
        capacity=capacity, LANES=max(next_power_of_2(experts), 32), SEGMENTS=_MOST_SEGMENTS, **inputs,
    )  # fmt: skip


@op(
    "flag_gems::moe_align(Tensor ids, int experts, int block_size, Tensor? labels, Tensor(a!) slots, Tensor(b!) blocks,"
    " Tensor(c!) total) -> ()",
    reference=reference.moe_align,
    name="moe_align_block_size",
    dtypes=ID_DTYPES[:2],
    checks_own_dtypes=True,
    opinfos=[],
)
def plan_align(p: PlanBuilder, ids: Spec, experts: int, block_size: int, labels: Spec | None, *outs: Spec) -> None:
    valid(all(each.dtype is torch.int32 for each in outs) and outs[2].numel == 1, "the outputs must be int32")
    valid(labels is None or labels.shape == (experts,), "expert_map needs an entry for each expert")
    writes(p, *outs)
    targets = [each if each.is_contiguous() else p.empty(each.shape, each.dtype) for each in outs]
    p.staged += [(out, target) for out, target in zip(outs, targets) if out is not target]
    counting_sort(p, Order(None, None, *targets), ids, experts, block_size, labels=labels)


_align = forward_only("moe_align")


def moe_align_block_size(
    topk_ids: Tensor, block_size: int, num_experts: int, expert_map: Tensor | None = None, pad_sorted_ids: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs sorted by expert and padded to blocks with `topk_ids.numel()`, each block's expert, and the length.

    Blocks that are not used get the expert -1. `expert_map` renumbers the blocks' experts.
    """
    most = topk_ids.numel() + num_experts * (block_size - 1)
    blocks = cdiv(most, block_size)
    lengths = (blocks * block_size if pad_sorted_ids else most, blocks, 1)
    results: Any = tuple([topk_ids.new_empty(length, dtype=torch.int32) for length in lengths])
    _align(topk_ids, num_experts, block_size, expert_map, *results)
    return results


def moe_align_block_size_triton(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """`moe_align_block_size` into the last three arguments. Its second and third are the other way round."""
    _align(topk_ids, num_experts, block_size, None, sorted_token_ids, expert_ids, num_tokens_post_pad)
