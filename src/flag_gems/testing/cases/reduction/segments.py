"""`segment_reduce` and its backward."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import Cases, cases, reference


def _both_ways(t: Tensors, data: torch.Tensor, reduce: str, **options: Any) -> Cases:
    forward = call("segment_reduce", data, reduce, unsafe=options.pop("unsafe", False), **options)
    yield forward
    out = forward()
    yield call("_segment_reduce_backward", t(*out.shape), out, data, reduce, **options)


@cases("segment_reduce", "segment_reduce_backward")
def segments(t: Tensors) -> Cases:
    lengths = torch.tensor([3, 0, 1, 90, 2, 5, 0, 40, *[2] * 14], device=t.device)  # two are much longer than the rest
    rows = int(lengths.sum())
    offsets = torch.tensor([[2, 2, 7, 9], [0, 5, 6, 11]], dtype=torch.int32, device=t.device)
    for reduce in ("sum", "mean", "max", "min", "prod") if t.dtype is torch.float32 else ("mean", "max"):
        data = t(rows, 70) / 8 + 1 if reduce == "prod" else t(rows, 70).round()  # with ties
        data[0, 0], data[5:7, 1], data[8, 1:3], data[9:11, 3] = 0, 0, torch.nan, torch.nan
        yield from _both_ways(t, data, reduce, lengths=lengths)
        if reduce in ("mean", "prod"):
            yield from _both_ways(t, t(11, 2).t(), reduce, offsets=offsets, axis=1, initial=1.5)
    yield from _both_ways(t, t(rows + 9), "sum", lengths=lengths, unsafe=True)
    if t.dtype is torch.float32:  # enough short segments for each thread to take its own
        many = t.indices(5, 600 if t.on_cpu else 30000)
        for columns in (7,) if t.on_cpu else (7, 20, 64):
            yield from _both_ways(t, t(int(many.sum()), columns), "max", lengths=many)
    yield from _both_ways(t, t(0, 3), "max", lengths=lengths[:2] * 0)
    yield call("segment_reduce", t(rows + 1), "sum", lengths=lengths)
    yield call("segment_reduce", t(3), "sum", lengths=torch.tensor([4, -1], device=t.device))
    yield call("_segment_reduce_backward", t(2), t(2), t(3), "median", lengths=lengths[:2])
    yield call("flag_gems::_reduce_segments", t(rows, 70), "mean", lengths, None)


@reference("flag_gems::_reduce_segments")
def _reduced(data: torch.Tensor, reduce: str, lengths: torch.Tensor, initial: float | None) -> Any:
    out = torch.segment_reduce(data, reduce, lengths=lengths, axis=lengths.ndim - 1, initial=initial)
    return out, lengths.new_zeros((), dtype=torch.int32)
