"""Cases for the ops that choose and append a decoding step's tokens."""

from __future__ import annotations

import math

import torch

from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import Cases, cases


@cases("sample_tokens")
def draws(t: Tensors) -> Cases:
    floats = t.of(torch.float32)
    tied = (t(2, 4200) * 2).round()
    tied[0, :3000] = -math.inf
    yield own("sample_tokens", tied, None, 1.0, 0, 1.0, 0.0, None)
    yield own("sample_tokens", t(3, 140)[:, ::2], None, 1.0, 0, 1.0, 0.0, floats(3, 70))
    for logits, *options in (
        (tied, 0.7, 0, 0.6, 0.0),
        (t(2, 2100) * 3, 1.3, 50, 0.9, 0.0),
        (t(1, 67), 1.0, 5, 1.0, 0.0),
        (t(2, 67) * 2, 2.0, 100, 1.0, 0.2),
    ):
        yield own("sample_tokens", logits, floats(*logits.shape).abs() + 0.01, *options, floats(*logits.shape))


@cases("append_tokens")
def appends(t: Tensors) -> Cases:
    tokens, flags = t(130) % 5, t.of(torch.bool)
    yield own("append_tokens", tokens, t(130, 3)[:, 1], flags(130), tokens[:2].clone(), t(1))
    yield own("append_tokens", t(1), t(1), flags(1), None, None)
