"""Scans."""

from __future__ import annotations

import functools

import torch

from flag_gems.benchmark.case import kind_by_shapes


def _close_sums(ours: torch.Tensor, stock: torch.Tensor) -> bool:
    """A running sum passes through zero, where only its absolute error is small."""
    return bool((ours - stock).abs().max() <= 1e-3 * stock.abs().max())


_kind = functools.partial(kind_by_shapes, dtype=torch.float32)
_LARGE, _MID = [(6400, 4096), (2001, 14336), (511, 50257)], [(1024, 768), (257, 4096)]

_kind("cumsum, last dim (fp32)", lambda x: x.cumsum(-1), check=_close_sums, memory=_LARGE, mid=_MID)
_kind("cumsum, first dim (fp32)", lambda x: x.cumsum(0), check=_close_sums, memory=_LARGE, mid=_MID)
_kind(
    "cumsum, few lines (fp32)",
    lambda x: x.cumsum(-1),
    check=_close_sums,
    other=[(1, 128256), (8, 151936), (1, 4000000), (1, 25000000)],
)
_kind("cumsum, few columns (fp32)", lambda x: x.cumsum(0), check=_close_sums, other=[(32768, 64), (25001, 1023)])
_kind("cumsum, short lines (int64)", lambda x: x.cumsum(-1), dtype=torch.int64, other=[(4, 2048), (200000, 60)])
_kind(
    "cumsum, middle dim (fp32)",
    lambda x: x.cumsum(1),
    check=_close_sums,
    other=[(20000, 16, 24), (2, 4, 1000000), (64, 256, 512), (100000, 24, 3), (1000000, 4)],
)
_kind("cummax", lambda x: x.cummax(-1), other=[(2048, 4096)])
_kind("logcumsumexp", lambda x: x.logcumsumexp(-1), other=[(2048, 4096)])
