"""The ops of a decoding step in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fused.activation.reference import gated
from flag_gems.ops.matmul.weight_only import dequantise_int4
from flag_gems.runtime.dispatch.reference import widened

Maybe = Tensor | None


def norm(x: Tensor, weight: Tensor, eps: float, offset: float, residual: Maybe = None) -> Tensor:
    y = (F.rms_norm(widened(x), weight.shape, eps=eps) * (widened(weight) + offset)).to(x.dtype)
    return y if residual is None else y + residual


def _project(x: Tensor, weight: Tensor, scales: Maybe, bias: Maybe) -> Tensor:
    if scales is None:
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    wide = widened(x)
    if weight.ndim == 4:
        y = F.linear(wide, dequantise_int4(weight, scales).to(wide.dtype))
    else:
        y = F.linear(wide, weight.to(wide.dtype)) * scales
    return (y if bias is None else y + bias).to(x.dtype)


def linear(
    x: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor], biases: Sequence[Tensor], norm_weight: Maybe,
    eps: float, offset: float, activation: str | None, residual: Maybe,
) -> Tensor:  # fmt: skip
    if norm_weight is not None:
        x = norm(x, norm_weight, eps, offset)
    absent = [None] * len(weights)
    parts = [_project(x, *each) for each in zip(weights, scales or absent, biases or absent, strict=True)]
    y = torch.cat(parts, 1) if activation is None else gated(parts[0], parts[1], activation)
    return y if residual is None else y + residual


def rotate(x: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: bool) -> Tensor:
    y = widened(x[..., :width])
    if cos.shape[1] != width:
        cos, sin = (each.repeat_interleave(2, 1) if interleaved else each.repeat(1, 2) for each in (cos, sin))
    if interleaved:
        turned = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-y[..., width // 2 :], y[..., : width // 2]], -1)
    return torch.cat([(y * cos[:, None] + turned * sin[:, None]).to(x.dtype), x[..., width:]], -1)


def attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor, mask: Maybe, window: int,
    scale: float, softcap: float, sinks: Maybe, cos: Maybe, sin: Maybe, rotated: int, interleaved: bool,
    q_weight: Maybe, k_weight: Maybe, eps: float, offset: float,
) -> Tensor:  # fmt: skip
    def prepare(x: Tensor, weight: Maybe) -> Tensor:
        x = x if weight is None else norm(x, weight, eps, offset)
        return x if cos is None or sin is None else rotate(x, cos, sin, rotated, interleaved)

    capacity, position = keys.shape[2], position.reshape(1).long()
    keys.index_copy_(2, position % capacity, prepare(k, k_weight)[:, :, None])
    values.index_copy_(2, position % capacity, v[:, :, None])
    age = (position - torch.arange(capacity, device=q.device)) % capacity  # of the token in each slot
    seen = ((age <= position) & (age < (window or capacity)))[None]
    if mask is not None:
        seen = seen & (mask[:, (position - age).clamp(0, mask.shape[1] - 1)] | (age == 0))
    grouped = widened(prepare(q, q_weight)).unflatten(1, (keys.shape[1], -1))
    logits = grouped @ widened(keys).mT * scale
    logits = (torch.tanh(logits / softcap) * softcap if softcap else logits).where(seen[:, None, None], -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(*grouped.shape[1:3], 1).expand(len(q), -1, -1, -1)], -1)
    weights = logits.softmax(-1)[..., :capacity].where(seen[:, None, None], 0)
    return (weights @ widened(values).where(seen[:, None, :, None], 0)).flatten(1, 2).to(q.dtype)


def experts(x: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, chosen: Tensor, activation: str) -> Tensor:
    total = torch.zeros_like(widened(x))
    for share, expert in zip(shares.unbind(1), chosen.unbind(1), strict=True):
        index = expert.clamp(0, len(down) - 1)
        gate, up = (gate_up[index] @ x[:, :, None]).chunk(2, 1)
        y = widened(down[index]) @ widened(gated(gate, up, activation))
        total += (y[:, :, 0] * share[:, None]).where((index == expert)[:, None], 0)
    return total.to(x.dtype)
