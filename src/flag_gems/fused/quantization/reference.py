"""Quantisation and the block-scaled matmul in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.fused.quantization.formats import LARGEST
from flag_gems.runtime.dispatch.reference import widened


def _largest(dtype: torch.dtype) -> float:
    if dtype not in LARGEST:
        raise TypeError(f"expected an fp8 dtype or int8, not {dtype}")
    return LARGEST[dtype]


def quantise(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    x = (widened(x).float() / scale.float()).clamp(-_largest(dtype), _largest(dtype))
    return (x.round() if dtype is torch.int8 else x).to(dtype)


def dequantise(values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """A matrix in float32. It has a scale for each block, or one along a dim where `scales` has size 1."""
    for dim, span in zip((-2, -1), block):
        if scales.shape[dim] > 1:
            scales = scales.repeat_interleave(span, dim).narrow(dim, 0, values.shape[dim])
    return values.float() * scales.float()


def quantise_groups(
    x: Tensor, size: int, eps: float, dtype: torch.dtype, column_major: bool, powers: bool
) -> tuple[Tensor, Tensor]:
    groups = widened(x).float().unflatten(-1, (x.shape[-1] // size, size))
    # Dividing by a tensor rounds correctly. PyTorch would multiply by the reciprocal of a number.
    scales = groups.abs().amax(-1).clamp(min=eps) / groups.new_full((1,), _largest(dtype))
    if powers:  # any bit of the fraction carries into the exponent
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return quantise(groups, scales[..., None], dtype).flatten(-2), scales


def quantise_groups_into(x: Tensor, size: int, eps: float, powers: bool, result: Tensor, scales: Tensor) -> None:
    for target, source in zip((result, scales), quantise_groups(x, size, eps, result.dtype, False, powers)):
        target.copy_(source)


def scaled_matmul(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, block: Sequence[int], result: Tensor
) -> None:
    _largest(a.dtype)
    product = dequantise(a, a_scales, (1, block[1])) @ dequantise(b, b_scales, block).t()
    result.copy_(product if bias is None else product + bias)
