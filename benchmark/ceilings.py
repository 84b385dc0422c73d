"""The roofline: stock's best bandwidth and flop rate on this device, and the minimum time for a case."""

from __future__ import annotations

import functools

import torch

import flag_gems
from flag_gems.benchmark.timing import Contender, Run, time_on_device
from flag_gems.harness.tensors import Tensors


def _seconds(run: Run) -> float:
    return time_on_device({"stock": Contender(run)})["stock"]


@functools.cache
def bytes_per_second() -> float:
    """Of a large copy, counting what is read and what is written."""
    source = torch.randn(2**27, device=flag_gems.device)
    return 2 * source.nbytes / _seconds(functools.partial(torch.empty_like(source).copy_, source))


@functools.cache
def flops_per_second(dtype: str) -> float:
    """Of a large matmul, or of a float16 one if stock has none in that dtype."""
    t = Tensors(flag_gems.device, getattr(torch, dtype))
    size = 8192 if t.dtype.itemsize <= 2 else 4096
    a, b = t(size, size), t(size, size).T
    run: Run = functools.partial(torch.ops.aten._int_mm if t.dtype is torch.int8 else torch.mm, a, b)
    if dtype.startswith("float8"):
        one = torch.ones((), device=t.device)
        run = functools.partial(torch.ops.aten._scaled_mm, a, b, one, one, out_dtype=torch.half, use_fast_accum=True)
    try:
        return 2 * size**3 / _seconds(run)
    except (RuntimeError, ValueError):
        if t.dtype is torch.float16:
            raise
        return flops_per_second("float16")


def floor(traffic: int, flops: float, dtype: str) -> float:
    return max(traffic / bytes_per_second(), flops and flops / flops_per_second(dtype))
