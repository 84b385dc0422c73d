"""bfloat16 and the 8-bit floats for NumPy, which has none of them: held as bits, rounded to nearest even."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np


def is_narrow(dtype: Any) -> bool:
    return getattr(dtype, "name", None) in ("bf16", "fp8e4nv", "fp8e4b8", "fp8e5")


@functools.cache
def _byte_values(name: str) -> Any:
    bits = np.arange(256, dtype=np.uint16)
    if name == "fp8e5":
        return (bits << 8).view(np.float16).astype(np.float32)
    values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).view(np.float16).astype(np.float32) * 256
    if name == "fp8e4b8":  # e4m3fnuz: the bias is one greater, and the pattern of -0 is the only NaN
        return np.where(bits == 0x80, np.float32("nan"), values / 2)
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), values)


def decode(bits: Any, dtype: Any) -> Any:
    if dtype.name == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return _byte_values(dtype.name)[bits]


def encode(values: Any, dtype: Any) -> Any:
    values = np.array(values, dtype=np.float32)
    if dtype.name == "bf16":
        bits = values.view(np.uint32)
        return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    # A GPU's conversion saturates at the largest finite value.
    steps = _byte_values(dtype.name)[:128]
    steps = steps[np.isfinite(steps)]
    size = np.abs(values)
    above = np.clip(np.searchsorted(steps, size), 1, len(steps) - 1)
    middle = (steps[above - 1] + steps[above]) / 2
    bits = np.where((size < middle) | ((size == middle) & (above % 2 == 1)), above - 1, above)
    if dtype.name == "fp8e4b8":
        return np.where(np.isnan(values), 0x80, bits | ((np.signbit(values) & (bits > 0)) << 7)).astype(np.uint8)
    return (np.where(np.isnan(values), 0x7F, bits) | (np.signbit(values) << 7)).astype(np.uint8)
