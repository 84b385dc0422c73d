"""Random numbers in a user's kernel that follow `torch.manual_seed`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language import uint_to_uniform_float

from flag_gems.runtime.backend import get_backend_state

__all__ = ["philox_backend_seed_offset", "uint_to_uniform_float", "uniform"]


def philox_backend_seed_offset(increment: int, generator: torch.Generator | None = None) -> tuple[int, int]:
    """The generator's seed and offset. The offset then advances by `increment`, rounded up to a multiple of 4."""
    driver = get_backend_state().driver
    generator = generator or driver.default_generator(driver.current_device())
    state = driver.reserve_random(generator, triton.cdiv(increment, 4) * 4)
    if state is None:
        raise RuntimeError("a seed and an offset need a Philox generator, and cannot be read in a graph capture")
    return state[:2]


@triton.jit
def uniform(seed, philox_offset, offset):
    """Four floats in [0, 1) for each counter `philox_offset + offset`."""
    counter = tl.cast(philox_offset, tl.int64) + offset
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(seed, low, high, low * 0, low * 0)
    return uint_to_uniform_float(a), uint_to_uniform_float(b), uint_to_uniform_float(c), uint_to_uniform_float(d)
