"""The ways in which a scatter writes: a plain store, a hardware atomic, or a compare-and-swap loop.

All have one signature, so that a kernel can take any of them as a constant.
"""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines.maths import convert


@triton.jit
def store(targets, values, mask, COMBINE: tl.constexpr):
    tl.store(targets, convert(values, targets.dtype.element_ty), mask)


@triton.jit
def atomic_add(targets, values, mask, COMBINE: tl.constexpr):
    tl.atomic_add(targets, convert(values, targets.dtype.element_ty), mask, sem="relaxed")


@triton.jit
def _atomic_extreme(targets, values, mask, LARGEST: tl.constexpr):
    """For 32- and 64-bit types. Positive floats order as signed integers, and negative ones in reverse as unsigned."""
    seen = tl.load(targets, mask, 0)  # a stale value can only cause a needless atomic
    mask &= (seen == seen) & ~(values <= seen if LARGEST else values >= seen)
    if values.dtype.is_floating():
        width: tl.constexpr = values.dtype.primitive_bitwidth
        signed: tl.constexpr = tl.int32 if width == 32 else tl.int64
        unsigned: tl.constexpr = tl.uint32 if width == 32 else tl.uint64
        # A NaN gets the bits that beat every other value.
        values = tl.where(values != values, 2 ** (width - 1) - 1 if LARGEST else -1, values.to(signed, bitcast=True))
        below = targets.to(tl.pointer_type(unsigned)), values.to(unsigned, bitcast=True), mask & (values < 0)
        if LARGEST:
            tl.atomic_min(*below, sem="relaxed")
        else:
            tl.atomic_max(*below, sem="relaxed")
        targets, mask = targets.to(tl.pointer_type(signed)), mask & (values >= 0)
    if LARGEST:
        tl.atomic_max(targets, values, mask, sem="relaxed")
    else:
        tl.atomic_min(targets, values, mask, sem="relaxed")


@triton.jit
def atomic_max(targets, values, mask, COMBINE: tl.constexpr):
    _atomic_extreme(targets, values, mask, True)


@triton.jit
def atomic_min(targets, values, mask, COMBINE: tl.constexpr):
    _atomic_extreme(targets, values, mask, False)


@triton.jit
def compare_and_swap(targets, values, mask, COMBINE: tl.constexpr):
    """A CAS loop for any COMBINE, on 16 bits or more. `atomic_cas` has no mask, so idle lanes swap in what is there."""
    dtype: tl.constexpr = targets.dtype.element_ty
    width: tl.constexpr = dtype.primitive_bitwidth
    bits: tl.constexpr = tl.int16 if width == 16 else tl.int32 if width == 32 else tl.int64
    words = targets.to(tl.pointer_type(bits))
    seen = tl.load(words, mask, 0, volatile=True)
    wanted = convert(COMBINE(convert(seen.to(dtype, bitcast=True), values.dtype), values), dtype).to(bits, bitcast=True)
    pending = mask & (wanted != seen)
    while tl.max(pending.to(tl.int32)) > 0:
        found = tl.atomic_cas(words, seen, tl.where(pending, wanted, seen), sem="relaxed")
        pending = pending & (found != seen)
        seen = found
        combined = COMBINE(convert(seen.to(dtype, bitcast=True), values.dtype), values)
        wanted = convert(combined, dtype).to(bits, bitcast=True)
        pending = pending & (wanted != seen)
