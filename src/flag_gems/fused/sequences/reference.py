"""The ops on rows of different lengths, in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened


def _is_token(lengths: Tensor, longest: int) -> Tensor:
    if lengths.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"lengths must be int32 or int64, not {lengths.dtype}")
    return torch.arange(longest, device=lengths.device) < lengths[:, None]


def pad_sequences(x: Tensor, lengths: Tensor, longest: int, pad: float) -> Tensor:
    return x.new_full((len(lengths), longest, x.shape[1]), pad).index_put((_is_token(lengths, longest),), x)


def unpad_sequences(padded: Tensor, lengths: Tensor, total: int) -> Tensor:
    return padded[_is_token(lengths, padded.shape[1])].view(total, padded.shape[2])


def top_k_per_row(logits: Tensor, starts: Tensor | None, ends: Tensor, rows_per_end: int, indices: Tensor) -> None:
    (rows, width), k = logits.shape, indices.shape[1]
    row = torch.arange(rows, device=logits.device)
    first = torch.zeros_like(row) if starts is None else starts.long().clamp(0, width)
    last = (ends[row // rows_per_end] - (rows_per_end - 1 - row % rows_per_end)).clamp(max=width)
    position, lengths = torch.arange(max(width, k), device=logits.device), (last - first)[:, None]
    values = F.pad(widened(logits), (0, 1)).gather(1, (first[:, None] + position).clamp(max=width))
    best = values.masked_fill(position >= lengths, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
    indices.copy_(best.where(best < lengths, -1))
