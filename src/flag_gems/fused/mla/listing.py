"""Lists the keys that each row of a sparse mask shows, in order, for `latent_attention` to gather."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import forward_only
from flag_gems.fused.mla import reference
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec

_BLOCK = 4096


@triton.jit(do_not_specialize=["mask", "tokens", "run"])
def gems_list_visible(indices, counts, mask, tokens, run, BLOCK: tl.constexpr):
    """A program lists a run of a row. It counts the earlier runs itself, which is cheaper than another launch."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    begin, earlier = tl.program_id(1) * run, tl.zeros((BLOCK,), tl.int32)
    for base in tl.range(0, begin, BLOCK, loop_unroll_factor=2):
        earlier += (tl.load(mask + row * tokens + base + lane) != 0).to(tl.int32)
    count = tl.sum(earlier)
    for base in range(begin, tl.minimum(begin + run, tokens), BLOCK):
        token = base + lane
        shown = (tl.load(mask + row * tokens + token, token < tokens, 0) != 0).to(tl.int32)
        so_far = count + tl.cumsum(shown, 0)
        place = tl.where(shown != 0, so_far - 1, tokens - 1 - (token - so_far))  # hidden keys fill the row from its end
        tl.store(indices + row * tokens + place, tl.where(shown != 0, token, -1), token < tokens)
        count += tl.sum(shown)
    tl.store(counts + row, count, begin + run >= tokens)


@op(
    "flag_gems::list_visible(Tensor mask) -> (Tensor, Tensor)",
    reference=reference.list_visible,
    name="list_visible",
    dtypes=(torch.bool,),
    checks_own_dtypes=True,
    opinfos=[],
    declines="no keys",
)
def plan(p: PlanBuilder, mask: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    """Each row of the indices holds -1 after its count."""
    valid(mask.ndim > 0 and mask.dtype is torch.bool, "the mask must be bool, and have a dim of keys")
    supported(mask.numel and mask.shape[-1] < 2**30, "no keys")
    indices, counts = p.empty(mask.shape, torch.int32), p.empty(mask.shape[:-1], torch.int32)
    tokens = mask.shape[-1]
    run = cdiv(tokens, _BLOCK * min(cdiv(2 * p.hardware.sm_count, counts.numel), 32)) * _BLOCK
    p.launch(
        gems_list_visible, (counts.numel, cdiv(tokens, run)), indices=indices, counts=counts, mask=contiguous(p, mask),
        tokens=tokens, run=run, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    return indices, counts


def _fake(mask: Tensor) -> tuple[Tensor, Tensor]:
    return mask.new_empty(mask.shape, dtype=torch.int32), mask.new_empty(mask.shape[:-1], dtype=torch.int32)


list_visible = forward_only("list_visible", _fake)
