"""Copies, casts and fills."""

from __future__ import annotations

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import FLOATS, FP8, REAL
from flag_gems.testing.hooks import Cases, cases


@cases("copy", "to_copy", "clone")
def copies(t: Tensors) -> Cases:
    for source in (
        t(40),
        t(150, 130).t(),
        t(4, 8, 5, 6).permute(0, 3, 1, 2)[:, 1:],
        t(1, 9).expand(5, 9),
        t(),
        t(0, 2),
    ):
        yield call("copy_", t(*source.shape), source)
        yield call("clone", source)
        yield call("_to_copy", source, memory_format=torch.contiguous_format)
    for source in (t(1401, 3, 4).transpose(0, 2), t(3, 4, 1401).transpose(0, 2), t(301, 3, 4, 5).permute(1, 0, 3, 2)):
        yield call("clone", source, memory_format=torch.contiguous_format)
    yield call("clone", t(2, 3, 4, 5), memory_format=torch.channels_last)
    yield call("clone", t(2, 3), memory_format=torch.channels_last)
    yield call("copy_", t(4, 3), t(3))
    yield call("copy_", t(3), t(4))
    if t.dtype in REAL and t.dtype is not torch.bool:
        yield call("copy_", t(4), torch.ops.aten._neg_view(t(4))).but(declined=True)


@cases("to_copy")
def casts(t: Tensors) -> Cases:
    for dtype in REAL if t.dtype in REAL else ():
        # Casting a float that is out of an integer type's range is undefined.
        overflows = t.dtype.is_floating_point and not dtype.is_floating_point and dtype is not torch.bool
        yield call("_to_copy", t(40).abs() * 9 if overflows else t.special().repeat(8), dtype=dtype)


@cases("to_copy")
def float8_casts(t: Tensors) -> Cases:
    if t.dtype in FP8:
        every = torch.arange(256, dtype=torch.uint8, device=t.device).view(t.dtype)
        for dtype in (torch.bfloat16, torch.float32, torch.bool, *FP8):
            yield call("_to_copy", every, dtype=dtype).but(tolerance=0)
    elif t.dtype in FLOATS:
        # Every value with one bit more than either format holds, so every tie, and the float16 on each side of it.
        ties = torch.arange(-(2**15), 2**15, 64, device=t.device)
        near = torch.cat([ties, ties + 1, ties + 63]).short().view(torch.float16)
        for dtype in FP8:
            yield call("_to_copy", torch.cat([near.to(t.dtype), t.special().repeat(8)]), dtype=dtype).but(tolerance=0)
    else:
        yield call("_to_copy", t.special().repeat(8), dtype=FP8[0]).but(tolerance=0)


@cases("fill", "zero")
def fills(t: Tensors) -> Cases:
    for x in (t(40), t(2051), t(9, 8)[:, 1:4], t(1, 4).expand(3, 4), t()):
        yield call("zero_", x)
        yield call("fill_.Scalar", x, 3)
    for value in (1, 2.5, -1, True, 300, 1e10, float("-inf"), float("nan")):
        yield call("fill_.Scalar", t(8), value)
    yield call("fill.Scalar", t(4, 6).t(), 2)
    for key in ("fill_.Tensor", "fill.Tensor"):
        yield call(key, t(8), t())
        yield call(key, t(8), t().cpu())
        yield call(key, t(8), t(1))
