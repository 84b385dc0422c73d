"""The ops of a decoding step and the weight-only matmuls, at Llama-8B's sizes, in the suite `decoding`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.decoding import int4_weight, int8_weight

HIDDEN, INNER = 4096, 14336
_SHAPES = [(m, n, k) for m in (1, 16, 64, 1024) for n, k in ((INNER, HIDDEN), (HIDDEN, INNER))]


def _near(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm())


@kind("_weight_int4pack_mm", "decoding")
def int4_matmuls(t: Tensors) -> Iterator[Case]:
    def run(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, words, 128, scales)

    for m, n, k in _SHAPES:
        yield Case(f"{m} x {n} x {k}", lambda m=m, n=n, k=k: (t(m, k), *int4_weight(t, n, k, 4, 128)), run, check=_near)  # type: ignore[misc]


@kind("_weight_int8pack_mm", "decoding")
def int8_matmuls(t: Tensors) -> Iterator[Case]:
    def run(x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(x, values, scales)

    for m, n, k in _SHAPES[:6]:
        yield Case(f"{m} x {n} x {k}", lambda m=m, n=n, k=k: (t(m, k), *int8_weight(t, n, k)), run, check=_near)  # type: ignore[misc]


@kind("fused decode_linear", "decoding")
def gated_projections(t: Tensors) -> Iterator[Case]:
    def run(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        from flag_gems.fused.decoding.linear import decode_linear

        return decode_linear(x, [gate, up], [], [], norm, 1e-5, 0.0, "silu", None)

    def eager(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        x = F.rms_norm(x, norm.shape, norm, 1e-5)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    for m in (1, 8, 64):

        def make(m: int = m) -> Any:
            return t(m, HIDDEN), t(HIDDEN), t(INNER, HIDDEN) / 64, t(INNER, HIDDEN) / 64

        yield Case(f"norm, gate and up of {m} rows", make, run, check=_near, stock=eager)
