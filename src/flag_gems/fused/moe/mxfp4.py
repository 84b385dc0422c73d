"""Experts with MXFP4 weights, as gpt-oss's checkpoints store them. weight_only.py describes the format."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from flag_gems.fused.binding import autograd_function, needs_grad
from flag_gems.fused.moe.fused_experts import weight_only_experts
from flag_gems.fused.moe.gate import GPT_OSS, Gate


def _refuse(ctx: Any, grad: Tensor) -> NoReturn:
    raise NotImplementedError("MXFP4 experts have no backward pass. To train, dequantise them and use moe_experts")


_without_backward = autograd_function("mxfp4_experts", lambda ctx, *args: weight_only_experts(*args), _refuse)


def mxfp4_experts(
    hidden_states: Tensor, w1_blocks: Tensor, w1_scales: Tensor, w2_blocks: Tensor, w2_scales: Tensor,
    topk_weights: Tensor, topk_ids: Tensor, activation: str = "silu", *, w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None, interleaved: bool = True, limit: float | None = GPT_OSS.limit,
    alpha: float = GPT_OSS.alpha, offset: float = GPT_OSS.offset,
) -> Tensor:  # fmt: skip
    """`moe_experts` for inference, with gpt-oss's gate by default.

    Blocks are (E, N, K / 32, 16) or (E, N, K / 2), and scales (E, N, K / 32). All four are uint8.
    """
    if any(each.dtype is not torch.uint8 for each in (w1_blocks, w1_scales, w2_blocks, w2_scales)):
        raise TypeError("MXFP4 blocks and scales must be uint8")
    gate = Gate(activation, "interleaved" if interleaved else "gate_first", limit, alpha, offset)
    operands = (
        hidden_states, w1_blocks.flatten(2), w2_blocks.flatten(2), topk_weights, topk_ids, False, None,
        w1_scales, None, w1_bias, w2_scales, None, w2_bias, *gate,
    )  # fmt: skip
    tracks = needs_grad(*operands) and not torch.compiler.is_compiling()
    return (_without_backward if tracks else weight_only_experts)(*operands)
