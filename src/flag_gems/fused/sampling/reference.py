"""The sampling ops in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened


def penalise(logits: Tensor, in_prompt: Tensor, in_output: Tensor, penalties: Tensor) -> None:
    x, penalties = widened(logits), penalties[:, None]
    logits.copy_(torch.where(in_prompt | in_output, torch.where(x > 0, x / penalties, x * penalties), x))


def sample_tokens(
    logits: Tensor, noise: Tensor | None, temperature: float, top_k: int, top_p: float, min_p: float,
    scores: Tensor | None,
) -> Tensor:  # fmt: skip
    _, vocabulary = logits.shape
    x = logits if logits.dtype is torch.float64 else logits.float()
    if noise is not None:
        x = x / temperature
        if 0 < top_k < vocabulary:
            x = x.masked_fill(x < x.topk(top_k).values[:, -1:], -math.inf)
        if top_p != 1:
            ascending, order = x.sort(stable=True)
            is_dropped = ascending.softmax(1).cumsum(1) <= 1 - top_p
            is_dropped[:, -1] = False
            x = x.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)
        x = x.masked_fill((x - x.amax(1, keepdim=True)).exp() < min_p, -math.inf)
    if scores is not None:
        scores.copy_(x)
    return (x if noise is None else x.softmax(1) / noise).argmax(1)


def append_tokens(tokens: Tensor, column: Tensor, unfinished: Tensor, eos: Tensor | None, pad: Tensor | None) -> None:
    if tokens.dtype is not torch.int64:
        raise RuntimeError("token ids must be int64")
    column.copy_(tokens if pad is None else torch.where(unfinished, tokens, pad))
    if eos is not None:
        unfinished &= (column[:, None] != eos).all(1)
