"""The fused matmuls in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.fused.activation.reference import gated, gated_backward
from flag_gems.runtime.dispatch.reference import widened

LEAST_GATE = 2.0**-60
LEAST_VALUE = 2.0**-100  # of the activation, for `up` to be recovered from the product


def matmul_bias_relu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    if not a.dtype == b.dtype == bias.dtype:
        raise RuntimeError("the operands' dtypes differ")
    return widened(bias).addmm(widened(a), widened(b)).relu().to(a.dtype)


def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    gate = x @ gate_weight.t()
    gate = torch.where(gate.abs() < LEAST_GATE, torch.where(gate > 0, LEAST_GATE, -LEAST_GATE).to(gate.dtype), gate)
    return gate, gated(gate, x @ up_weight.t(), activation)


def gated_linear_backward(grad: Tensor, down_weight: Tensor, gate: Tensor, product: Tensor, activation: str) -> Tensor:
    value = gated(widened(gate), gate.new_ones(()), activation)
    up = torch.where(value.abs() < LEAST_VALUE, 0, product / value)
    return torch.cat(gated_backward(grad @ down_weight, gate, up, activation, None, False)[:2], 1).to(grad.dtype)


def merged_linear(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    if not weights:
        raise RuntimeError("the weights must be one or more matrices")
    return [torch.mm(x, each.t()) for each in weights]


def summed_matmul(lefts: Sequence[Tensor], rights: Sequence[Tensor], addend: Tensor | None) -> Tensor:
    total = torch.mm(torch.cat([*lefts], 1), torch.cat([*rights]))
    return total if addend is None else total.add_(addend)
