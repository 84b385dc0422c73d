"""The bookkeeping of a decoding step, in one launch.

column = where(unfinished, tokens, pad);    unfinished &= column not in eos
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import forward_only
from flag_gems.fused.rows import one_each, row_start, writes
from flag_gems.fused.sampling import reference
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec
_BLOCK = 128


@triton.jit(do_not_specialize=["rows", "ends", "eos_step"])
def gems_append_tokens(tokens, column, unfinished, eos, pad, rows, ends, eos_step, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = row < rows
    token, goes_on = tl.load(row_start(tokens, row), exists, 0), tl.load(row_start(unfinished, row), exists, 0) != 0
    if pad is not None:
        token = tl.where(goes_on, token, tl.load(pad))
    tl.store(row_start(column, row), token, exists)
    if eos is not None:
        for index in range(ends):
            goes_on &= token != tl.load(eos + index * eos_step)
        tl.store(row_start(unfinished, row), goes_on, exists)


@op(
    "flag_gems::append_tokens(Tensor tokens, Tensor(a!) column, Tensor(b!) unfinished, Tensor? eos, Tensor? pad) -> ()",
    reference=reference.append_tokens,
    name="append_tokens",
    dtypes=(torch.int64,),
    opinfos=[],
)
def plan(p: PlanBuilder, tokens: Spec, column: Spec, unfinished: Spec, eos: Spec | None, pad: Spec | None) -> None:
    valid(tokens.ndim == 1 and tokens.shape == column.shape == unfinished.shape, "expected one entry for each row")
    ids = [each for each in (tokens, column, eos, pad) if each is not None]
    valid(all(each.dtype is torch.int64 and each.ndim == 1 for each in ids), "token ids must be 1-d int64 tensors")
    valid(unfinished.dtype is torch.bool, "unfinished must be bool")
    valid(pad is None or pad.numel == 1, "pad must be one token")
    writes(p, column, unfinished)
    p.launch(
        gems_append_tokens, cdiv(tokens.numel, _BLOCK),
        tokens=one_each(tokens), column=one_each(column), unfinished=one_each(unfinished),
        eos=eos and Opaque(eos), pad=pad and Opaque(pad), rows=tokens.numel,
        ends=eos.numel if eos else 0, eos_step=eos.strides[0] if eos else 0, BLOCK=_BLOCK,
    )  # fmt: skip


append_tokens = forward_only("append_tokens")
