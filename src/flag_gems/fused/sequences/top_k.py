"""Top-k within a range of each row, as the indexer of DeepSeek's sparse attention needs it.

Each range is copied to the front of a scratch row and padded with -inf. aten's top-k kernels then select from those
rows. They break ties towards the front, so padding is chosen only after the whole range.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous, map_elements
from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import forward_only
from flag_gems.fused.rows import as_rows, row_start, writes
from flag_gems.fused.sequences import reference
from flag_gems.ops.sorting.topk import select_into
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec
_BLOCK = 2048


class _Sizes(NamedTuple):
    width: Opaque
    padded: int
    rows_per_end: Opaque


@triton.jit
def gems_top_k_ranges(scratch, lengths, logits, starts, ends, sizes, BLOCK: tl.constexpr):
    blocks = tl.cdiv(sizes.padded, BLOCK)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    first = 0 if starts is None else tl.minimum(tl.maximum(tl.load(starts + row).to(tl.int64), 0), sizes.width)
    last = tl.load(ends + row // sizes.rows_per_end) - (sizes.rows_per_end - 1 - row % sizes.rows_per_end)
    length = tl.maximum(tl.minimum(last, sizes.width) - first, 0)
    col = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(row_start(logits, row) + (first + col) * logits.step, col < length, float("-inf"))
    tl.store(scratch + row * sizes.padded + col, values, col < sizes.padded)
    tl.store(lengths + row, length, block == 0)


@triton.jit
def _within(index, length):
    return tl.where(index < length, index, -1)


@op(
    "flag_gems::top_k_per_row(Tensor logits, Tensor? starts, Tensor ends, int rows_per_end, Tensor(a!) indices) -> ()",
    reference=reference.top_k_per_row,
    name="top_k_per_row",
    dtypes=FLOATS,
    opinfos=[],
)
def plan(p: PlanBuilder, logits: Spec, starts: Spec | None, ends: Spec, rows_per_end: int, indices: Spec) -> None:
    valid(logits.ndim == indices.ndim == 2 and indices.shape[0] == logits.shape[0], "indices must be (rows, k)")
    (rows, width), k = logits.shape, indices.shape[1]
    valid(rows_per_end > 0 and ends.shape == (cdiv(rows, rows_per_end),), "a row or a sequence lacks its end")
    valid(starts is None or starts.shape == (rows,), "a row lacks its start")
    integers = (ends, indices, starts or ends)
    valid(all(each.dtype in (torch.int32, torch.int64) for each in integers), "bounds and indices are int32 or int64")
    writes(p, indices)
    if not indices.numel:
        return
    padded = cdiv(max(width, k), 8) * 8
    scratch, lengths = p.empty((rows, padded), logits.dtype), p.empty((rows, 1), torch.int64)
    p.launch(
        gems_top_k_ranges, rows * cdiv(padded, _BLOCK), scratch=scratch, lengths=lengths, logits=as_rows(logits),
        starts=Opaque(starts and contiguous(p, starts)), ends=Opaque(contiguous(p, ends)),
        sizes=_Sizes(Opaque(width), padded, Opaque(rows_per_end)), BLOCK=_BLOCK,
    )  # fmt: skip
    best = p.empty((rows, k), torch.int64)
    select_into(p, p.empty((rows, k), logits.dtype), best, scratch, 1, True)
    map_elements(p, _within, [indices], [best, lengths], label="top_k_per_row")


_top_k_per_row = forward_only("top_k_per_row")


def _operands(logits: Tensor, indices: Tensor, rows: int, strides: tuple[int, int], k: int) -> tuple[Tensor, Tensor]:
    if logits.ndim != 2 or indices.ndim != 2 or not (0 <= rows <= len(logits) and 0 <= k <= indices.shape[1]):
        raise ValueError(
            f"logits {list(logits.shape)} and indices {list(indices.shape)} lack {rows} rows, or {k} places"
        )
    if any(size > 1 and given != own for size, given, own in zip(logits.shape, strides, logits.stride())):
        raise ValueError(f"stride0 and stride1 are {strides}, but the logits' strides are {logits.stride()}")
    return logits[:rows], indices[:rows, :k]


def top_k_per_row_prefill(
    logits: Tensor, row_starts: Tensor, row_ends: Tensor, indices: Tensor, num_rows: int, stride0: int, stride1: int,
    top_k: int,
) -> None:  # fmt: skip
    """Fill `indices` with the places of the largest of `logits[i, start:end]`, best first, counted from the start.

    A range shorter than `top_k` is followed by -1.
    """
    logits, indices = _operands(logits, indices, num_rows, (stride0, stride1), top_k)
    _top_k_per_row(logits, row_starts[:num_rows], row_ends[:num_rows], 1, indices)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    top_k: int,
) -> None:
    """As for prefill. A sequence has `next_n` rows: the last sees `seq_lens` logits, and each earlier one a logit less.

    `seq_lens` may also be (sequences, next_n), with each row's own length.
    """
    logits, indices = _operands(logits, indices, num_rows, (stride0, stride1), top_k)
    rows_per_end = next_n if seq_lens.ndim == 1 else 1
    _top_k_per_row(logits, None, seq_lens.flatten()[: cdiv(num_rows, max(rows_per_end, 1))], rows_per_end, indices)
