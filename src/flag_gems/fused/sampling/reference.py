"""The logit penalties in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened


def penalise(logits: Tensor, in_prompt: Tensor, in_output: Tensor, penalties: Tensor) -> None:
    x, penalties = widened(logits), penalties[:, None]
    logits.copy_(torch.where(in_prompt | in_output, torch.where(x > 0, x / penalties, x * penalties), x))
