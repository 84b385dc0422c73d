"""Variable-length batches and the paged KV cache: where a sequence's tokens are, and checks of those indices."""

from __future__ import annotations

from typing import Literal, NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.variants import Constant


class Lengths(NamedTuple):
    """int32 tensors on the device. With `cu_seqlens_q`, the sequences lie end to end in one batch entry."""

    cu_seqlens_q: TensorSpec | Literal[False] = False
    cu_seqlens_k: TensorSpec | Literal[False] = False
    seqused_k: TensorSpec | Literal[False] = False  # where each sequence's keys end
    leftpad_k: TensorSpec | Literal[False] = False  # and where they start, in a batch entry of their own


class Varlen(NamedTuple):
    """A variable-length batch, as its planner sees it."""

    batch: int  # the number of sequences
    max_queries: int
    max_keys: int
    lengths: Lengths
    block_table: TensorSpec | None = None  # (sequences, pages). With it, the first dim of K and V counts pages.


class Pages(NamedTuple):
    table: TensorSpec
    stride: int  # of the table's rows
    total: int  # pages in the cache
    size: Constant  # tokens in a page


@triton.jit
def sequence_range(cu_seqlens, sequence, limit):
    """(first token, length) of a sequence, which must end by `limit`."""
    first, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    is_valid = (first >= 0) & (first <= end) & (end <= limit)
    tl.device_assert(is_valid, "cumulative sequence lengths out of range")
    return tl.where(is_valid, first, 0), tl.where(is_valid, end - first, 0)


@triton.jit
def check_pages(pages, sequence, start, stop):
    """Assert that the keys in [start, stop) have pages. In the main loop, this would prevent pipelining."""
    for first in range(start // pages.size, tl.cdiv(stop, pages.size), 128):
        entries = first + tl.arange(0, 128)
        pointers = pages.table + sequence.to(tl.int64) * pages.stride + entries
        page = tl.load(pointers, entries * pages.size < stop, other=0)
        tl.device_assert((page >= 0) & (page < pages.total), "block table entry out of range")


@triton.jit
def look_up_pages(pages, sequence, columns, stop):
    """(the page of each key in `columns`, whether the key may be loaded)."""
    pointers = pages.table + sequence.to(tl.int64) * pages.stride + columns // pages.size
    page = tl.load(pointers, columns < stop, other=-1)
    return page, (page >= 0) & (page < pages.total)
