"""Splits GQA groups among the dK/dV programs, where few keys and KV heads would leave SMs idle.

    dK = sum of dK_i over the splits i of a group, and dV likewise

Each split writes to a head of its own in a scratch tensor, and a second kernel adds them in a fixed order.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import tiles
from flag_gems.ops.attention.problem import Attention, Gradients
from flag_gems.runtime.planning.builder import PlanBuilder

_BLOCK = 32
_ITEMS_PER_SM = 1.5  # with fewer, the longest items of a causal mask decide the time


@triton.jit(do_not_specialize=["splits", "heads", "keys"])
def gems_attention_sum_splits(grad_k, grad_v, partial_k, partial_v, splits, heads, keys, BLOCK: tl.constexpr):
    """One program takes BLOCK keys of one KV head."""
    blocks = tl.cdiv(keys, BLOCK)
    flat, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    batch, head = flat // heads, flat % heads
    dk, dv = tl.zeros((BLOCK, grad_k.block), tl.float32), tl.zeros((BLOCK, grad_v.block), tl.float32)
    for split in range(splits):
        dk += tiles.load_tile(partial_k, batch, head * splits + split, first, keys, BLOCK).to(tl.float32)
        dv += tiles.load_tile(partial_v, batch, head * splits + split, first, keys, BLOCK).to(tl.float32)
    tiles.store_tile(grad_k, batch, head, first, keys, dk)
    tiles.store_tile(grad_v, batch, head, first, keys, dv)


def split_groups(p: PlanBuilder, a: Attention, into: Gradients, block: int) -> tuple[int, Gradients]:
    """The number of splits for programs that hold `block` keys, and where they write."""
    batch, kv_heads, keys, _ = a.k.shape
    items, wanted = batch * kv_heads * cdiv(keys, block), _ITEMS_PER_SM * p.hardware.sm_count
    if a.group <= 1 or items >= wanted or a.q.itemsize > 4:
        return 1, into
    splits = next((n for n in range(2, a.group) if not a.group % n and n * items >= wanted), a.group)
    k, v = (p.empty((batch, kv_heads * splits, keys, x.shape[3]), x.dtype) for x in (a.k, a.v))
    return splits, into._replace(k=k, v=v)


def sum_splits(p: PlanBuilder, splits: int, partial: Gradients, into: Gradients) -> None:
    batch, heads, keys, _ = into.k.shape
    p.launch(
        gems_attention_sum_splits,
        batch * heads * cdiv(keys, _BLOCK) * (splits > 1),
        grad_k=tiles.matrices(into.k),
        grad_v=tiles.matrices(into.v),
        partial_k=tiles.matrices(partial.k),
        partial_v=tiles.matrices(partial.v),
        splits=splits,
        heads=heads,
        keys=keys,
        BLOCK=_BLOCK,
        num_warps=4,
    )
