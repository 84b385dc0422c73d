"""Joins, rearrangements and factories."""

from __future__ import annotations

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import REAL
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 3, 1, 2)


@cases("cat")
def joins(t: Tensors) -> Cases:
    heads = t(2, 9, 3, 32).transpose(1, 2)
    yield call("cat", [heads[..., 16:], heads[..., :16]], -1)
    yield call("cat", [t(2, 3, 7, 16), t(2, 1, 3, 16).transpose(1, 2)], -2)
    yield call("cat", [t(2, 3, 7, 16), heads[..., :16]], 2)
    yield call("cat", [t(0), heads], 2)
    yield call("cat", [t(3, 5), t(3, 1), t(3, 0), t(1, 4).expand(3, 4)], 1)
    yield call("cat", [t(70, 131), t.unaligned(70, 120)], 1)
    yield call("cat", [t(70, 131), t(70, 1), t(70, 90)[:, 3:], t(1, 33).expand(70, 33), t(70, 17)], 1)
    yield call("cat", [t(300, 39)[:, 1:-1], t(1, 37), t(1, 37).expand(20, 37), t(130, 50)[:, 13:]])
    yield call("cat", [t(1000 + i) for i in range(18)])
    yield call("cat", [t(130, 131).t(), t(2, 130)])
    yield call("cat", [t(12, 2, 8, 62).transpose(2, 3) for _ in range(5)], 1)
    yield call("cat", [t(i % 3 + 1) for i in range(70)])
    yield call("cat", [t(2, i % 2 + 1, 3, 16).transpose(0, 2) for i in range(9)], 1)
    yield call("cat", [_channels_last(t(2, 3, 4, 16)), _channels_last(t(2, 3, 4, 32))], 1)
    yield call("cat", [_channels_last(t(2, 3, 4, 5)), t(2, 5, 3, 4)])
    yield call("cat", [t(0), t(0)])
    yield call("cat", [t(2, 3), t(3, 3)], 1)
    if t.dtype in REAL:
        yield call("cat", [t(2, 3), t.of(torch.int32)(1, 3), t.of(torch.float16)(0)])
    if not t.on_cpu:
        yield call("cat", [t(301, 64 * (i % 2 + 1)) for i in range(19)], 1)
        yield call("cat", [t(1030, 1031).t(), t(2, 1030)])


@cases("stack")
def stacks(t: Tensors) -> Cases:
    yield call("stack", [t() for _ in range(5)])
    for dim in (0, 1, -1):
        yield call("stack", [t(5, 16), t(16, 5).t()], dim)
    yield call("stack", [_channels_last(t(2, 3, 4, 5)) for _ in range(2)], 2)
    yield call("stack", [t(3, 16) for _ in range(9)], 1)
    yield call("stack", [t(3) for _ in range(9)])
    if not t.on_cpu:
        yield call("stack", list(t(300, 1001)))
        yield call("stack", list(t(20, 10001)), 1)
    yield call("stack", [t(0), t(0)])
    yield call("stack", [t(2), t(3)])


@cases("chunk_cat")
def chunks(t: Tensors) -> Cases:
    yield call("_chunk_cat", [t(8, 16), t(5, 3), t(7), t(6, 4).t()], 0, 4)
    yield call("_chunk_cat", [t(2, 5, 3), t(2, 6, 1)], -2, 3)


@cases("flip")
def flips(t: Tensors) -> Cases:
    for dims in ((0,), (1,), (-1,), (0, 2), ()):
        yield call("flip", t(3, 5, 32), dims)
    yield call("flip", t(131, 130).t(), (0,))
    yield call("flip", t(3, 4), (0, -2))


@cases("roll")
def rolls(t: Tensors) -> Cases:
    for shifts, dims in (((2,), (1,)), ((-16,), (2,)), ((7, -1, 3), (0, 2, 0)), ((37,), ())):
        yield call("roll", t(3, 5, 32), shifts, dims)
    yield call("roll", t(130, 133)[:, 2:], (5,), (1,))
    yield call("roll", t(4, 5).t(), (3,))


@cases("constant_pad_nd")
def pads(t: Tensors) -> Cases:
    for pad in ((0, 1), (16, 32), (0, 0, 2, -1), (-1, -2), (1, 2, 3, 4, 1, 0), (-32, 2), (-33, 2)):
        yield call("constant_pad_nd", t(3, 5, 32), pad, 1)
    yield call("constant_pad_nd", _channels_last(t(2, 3, 4, 16)), (1, 1, 1, 1), -0.0)
    yield call("constant_pad_nd", (t(131, 130) if t.on_cpu else t(1031, 1030)).t(), (1, 1), 2.5)
    yield call("constant_pad_nd", t(4), (1, 1), 1e10)


@cases("slice_backward", "select_backward")
def slice_gradients(t: Tensors) -> Cases:
    yield call("slice_backward", t(2, 9, 3, 16).transpose(1, 2), (2, 3, 9, 32), 3, 16, 2**63 - 1, 1)
    yield call("slice_backward", t(130, 130), (130, 133), -1, 1, -2, 1)
    yield call("slice_backward", t(3, 4), (8, 4), 0, 1, 8, 3)
    yield call("slice_backward", t(0, 4), (8, 4), 0, 5, 2, 1)
    yield call("select_backward", t(3, 16), (3, 5, 16), 1, -2)
    yield call("select_backward", t(1).expand(7), (7, 3), 1, 0)
    yield call("select_backward", t(3), (3, 2), 1, 2)


@cases("unfold_backward")
def window_gradients(t: Tensors) -> Cases:
    for size, step in ((5, 2), (2, 3), (3, 3)):
        yield call("unfold_backward", t(3, (50 - size) // step + 1, 9, size), (3, 50, 9), 1, size, step)


@cases("repeat", "narrow_copy")
def repeats(t: Tensors) -> Cases:
    yield call("repeat", t(16, 40).t(), (3, 2, 5))
    yield call("repeat", t(), ())
    yield call("repeat", t(2, 3), (2,))
    yield call("narrow_copy", t(5, 9), 1, -4, 3)


@cases("tril", "triu")
def triangles(t: Tensors) -> Cases:
    for key in ("tril", "triu"):
        yield call(key, t(2, 2, 35, 136), 3)
        yield call(key, t(131, 130).t(), -2)
        yield call(key, t(1, 5), 2)
        yield call(key, t(5, 1), -1)
        yield call(key, t(3, 3), 2**40)
        yield call(key, t(0, 3))
        yield call(key, t(3))
        yield call(key, t(3, 7, 5), -1)


@cases("eye")
def identities(t: Tensors) -> Cases:
    yield call("eye.out", 5, out=t(0))
    for shape in ((130, 136), (1, 4), (4, 1), (1, 1), (0, 3)):
        yield call("eye.m_out", *shape, out=t(*shape))
    yield call("eye.m_out", 3, 4, out=t(4, 3).t())
    yield call("eye.out", -1, out=t(0))


EXPECTED_DECLINES["arange"] = EXPECTED_DECLINES["range"] = {"fractional bounds for integers"}


@cases("arange", "range")
def progressions(t: Tensors) -> Cases:
    for key in ("arange.start_out", "range.out"):
        for bounds in ((0, 100, 1), (90, 3, -7), (4, 4, 1), (0.0, 9.0, 2.0), (0.5, 7, 1.25), (0, 3, 0), (3, 0, 1)):
            yield call(key, *bounds, out=t(0))
        yield call(key, 1, 2100, 1, out=t.of(torch.int64)(0))
    yield call("arange.start_out", 0, 5, 1, out=t(10)[::2])
    yield call("arange.start_out", 2**60, 2**60 + 7, 3, out=t.of(torch.int64)(0))


@cases("linspace", "logspace")
def spaced(t: Tensors) -> Cases:
    for steps in (0, 1, 2, 5, 1100):
        yield call("linspace.out", 3, 100.5, steps, out=t(0))
    yield call("linspace.out", 50, 1, 8, out=t(16)[::2])
    yield call("linspace.out", 0, 1, -1, out=t(0))
    for steps in (1, 4, 30):
        yield call("logspace.out", 1, 3, steps, 2.5, out=t(0))
    if t.dtype.is_floating_point:
        yield call("logspace.out", 1, float("inf"), 1, 2.5, out=t(0))
