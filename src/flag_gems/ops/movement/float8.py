"""Casts to and from the 8-bit floats, held as uint8.

A GPU's own conversion, where it has one, saturates. Stock's gives infinity in e5m2, and NaN or 448 in e4m3fn.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from flag_gems.engines.elementwise import as_bits, map_elements
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FP8
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.variants import constant

_DIGITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}  # of the mantissa
# Newer releases of PyTorch saturate e4m3fn instead.
_SATURATES = not math.isnan(torch.tensor(1e3, dtype=torch.float8_e4m3fn, device="cpu").tolist())  # type: ignore[arg-type]
_OVERFLOW = {torch.float8_e4m3fn: 0x7E if _SATURATES else 0x7F, torch.float8_e5m2: 0x7C}


@triton.jit
def _decode(byte, DIGITS: tl.constexpr):
    """Both formats are a float16 cut short, e4m3fn with another bias."""
    bits = byte.to(tl.uint16)
    if DIGITS == 2:
        return (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True).to(tl.float32) * 256
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), value)


@triton.jit
def _encode(x, DIGITS: tl.constexpr, OVERFLOW: tl.constexpr):
    """Rounds to nearest even."""
    bias: tl.constexpr = 7 if DIGITS == 3 else 15
    dropped: tl.constexpr = 23 - DIGITS
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Added to a float whose last place is the smallest subnormal number, it is rounded by the addition.
    subnormal = (size + 2.0 ** (24 - bias - DIGITS)).to(tl.int32, bitcast=True) & 0xFF
    byte = tl.where(size < 2.0 ** (1 - bias), subnormal, tl.minimum(normal, OVERFLOW))
    return tl.where(x != x, 0x7F, byte) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def _cast(x, FROM: tl.constexpr, TO: tl.constexpr, OVERFLOW: tl.constexpr):
    if FROM:
        x = _decode(x, FROM)
    if TO:
        x = _encode(x, TO, OVERFLOW)
    return x


def cast(p: PlanBuilder, out: TensorSpec, source: TensorSpec) -> None:
    """By way of float32, as stock does."""
    formats = (_DIGITS.get(source.dtype, 0), _DIGITS.get(out.dtype, 0), _OVERFLOW.get(out.dtype, 0))
    casts = [(None, None if source.dtype in FP8 else torch.float32), *[(None, None)] * 3]
    out, source = (as_bits(each) if each.dtype in FP8 else each for each in (out, source))
    map_elements(p, _cast, (out,), (source, *map(constant, formats)), label="cast", casts=casts)
