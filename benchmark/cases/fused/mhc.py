"""The mHC ops against their eager formulas, in the suite `fused`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flag_gems
from flag_gems.benchmark.case import Case, kind
from flag_gems.benchmark.cases.fused.serving import near
from flag_gems.fused.mhc import reference
from flag_gems.harness.tensors import Tensors

HIDDEN = 4096
SETTINGS = (1e-6, 1e-6, 1e-6, 2.0, 20)


@kind("fused mhc", "fused")
def connections(t: Tensors) -> Iterator[Case]:
    floats = t.of(torch.float32)

    def before(tokens: int) -> Any:
        return t(tokens, 4, HIDDEN), floats(24, 4 * HIDDEN) / 128, floats(3), floats(24), *SETTINGS

    def after(tokens: int) -> Any:
        return t(tokens, HIDDEN), t(tokens, 4, HIDDEN), floats(tokens, 4), floats(tokens, 4, 4)

    def all_near(ours: Any, theirs: Any) -> bool:
        return all(near(a.flatten(), b.flatten()) for a, b in zip(ours, theirs))

    def eager_post(x: Tensor, streams: Tensor, *mixes: Tensor) -> Tensor:
        return reference.mhc_post(streams, x, *mixes)

    for tokens in (4096, 16):
        label = f"{tokens} x 4 x {HIDDEN}"
        yield Case(f"pre {label}", partial(before, tokens), flag_gems.mhc_pre, check=all_near, stock=reference.mhc_pre)
        yield Case(f"post {label}", partial(after, tokens), flag_gems.mhc_post, check=near, stock=eager_post)


@kind("fused sinkhorn", "fused")
def sinkhorn(t: Tensors) -> Iterator[Case]:
    def logits() -> Tensor:
        return t.of(torch.float32)(16384, 4, 4)

    def converged() -> Any:
        return reference.sinkhorn(logits(), 50)[0], logits(), 8

    yield Case("forward 16384 x 4 x 4", lambda: (logits(), 20), flag_gems.sinkhorn_forward, stock=reference.sinkhorn)
    yield Case("backward 16384 x 4 x 4", converged, flag_gems.mhc_bwd, check=near, stock=reference.sinkhorn_backward)
