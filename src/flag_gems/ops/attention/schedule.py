"""The tile scheduler: maps a program's index to a (batch, head, tile), in an order that reuses K and V in L2."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv

_CACHED_BYTES = 16 * 2**20  # of operands that concurrent programs share; a third of a large last-level cache


class Reciprocal(NamedTuple):
    """Division by an invariant integer as a multiplication and a shift (Granlund and Montgomery, 1994)."""

    multiplier: int
    shift: int


class Schedule(NamedTuple):
    """Programs go through `section` heads at a time, so that concurrent ones share K and V in L2."""

    tiles: int  # of each head
    heads: int  # in each batch entry
    total: int  # heads in all
    section: int
    last_section: int  # the index of the last section, which may have fewer heads
    per_section_items: Reciprocal
    per_section_heads: Reciprocal
    per_last_heads: Reciprocal
    per_heads: Reciprocal


def _reciprocal(divisor: int) -> Reciprocal:
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    multiplier = ((2**shift - divisor) << 32) // divisor + 1
    return Reciprocal(multiplier - 2**32 * (multiplier >= 2**31), shift)


def schedule(tiles: int, batch: int, heads: int, bytes_per_head: int, least_items: int = 1) -> Schedule:
    """A section has at least `least_items`, even if its operands then outgrow the cache."""
    total = batch * heads
    sections = min(cdiv(total * bytes_per_head, _CACHED_BYTES), total * tiles // least_items)
    section = max(1, cdiv(total, max(1, sections)))
    last = (total - 1) // section
    divisors = section * tiles, section, total - last * section, heads
    return Schedule(tiles, heads, total, section, last, *map(_reciprocal, divisors))


@triton.jit
def _divide(n, reciprocal):
    """For an int32 n >= 0. A real division would put some twenty dependent instructions before the first load."""
    n = n.to(tl.uint32)
    return ((tl.umulhi(n, reciprocal.multiplier.to(tl.uint32)) + n) >> reciprocal.shift.to(tl.uint32)).to(tl.int32)


@triton.jit
def locate(index, order):
    """(batch, head, rank, section) of a work item. A section runs tile `rank` of all its heads, then the next."""
    section = _divide(index, order.per_section_items)
    first = section * order.section
    within = index - first * order.tiles
    is_last = section == order.last_section
    rank = tl.where(is_last, _divide(within, order.per_last_heads), _divide(within, order.per_section_heads))
    flat = first + within - rank * tl.minimum(order.section, order.total - first)
    batch = _divide(flat, order.per_heads)
    return batch, flat - batch * order.heads, rank, section
