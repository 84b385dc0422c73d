"""The causal convolution in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fused.state_pool import on_rows
from flag_gems.runtime.dispatch.reference import gradients, widened

Maybe = Tensor | None


def causal_conv1d(x: Tensor, weight: Tensor, bias: Maybe, seq_idx: Maybe, silu: bool) -> Tensor:
    length, width = x.shape[2], weight.shape[1]
    padded = F.pad(widened(x), (width - 1, 0))
    out = padded.new_zeros(()) if bias is None else bias[:, None]
    for tap in range(width):
        shifted = padded[..., tap : tap + length]
        if seq_idx is not None:
            is_same = F.pad(seq_idx, (width - 1, 0))[:, tap : tap + length] == seq_idx
            shifted = shifted.where(is_same[:, None], 0)
        out = out + shifted * weight[:, tap, None]
    return (F.silu(out) if silu else out).to(x.dtype)


def causal_conv1d_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, seq_idx: Maybe, silu: bool
) -> tuple[Tensor, ...]:
    def forward(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return causal_conv1d(x, w, None if bias is None else b, seq_idx, silu)

    inputs = [x, weight, x.new_empty(0) if bias is None else bias]
    return tuple(each.to(like.dtype) for each, like in zip(gradients(forward, inputs, grad), inputs))


def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Maybe, silu: bool, indices: Maybe = None
) -> Tensor:
    if indices is not None:
        return on_rows(lambda rows: causal_conv1d_update(x, rows, weight, bias, silu), state, indices)
    joined = torch.cat([state, x], 2)
    state.copy_(joined[..., x.shape[2] :])
    out = causal_conv1d(joined, weight, bias, None, silu)[..., state.shape[2] :]
    return x.new_empty(x.mT.shape).mT.copy_(out)
