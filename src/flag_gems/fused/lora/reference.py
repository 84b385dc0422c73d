"""LoRA's thin matmuls and its dropout in plain PyTorch. A list of one tensor is shared by all the adapters."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened

Tensors = Sequence[Tensor]


def _operand(x: Tensor, rounds: bool) -> Tensor:
    return widened(x).bfloat16().to(widened(x).dtype) if rounds else widened(x)


def masked(x: Tensor, masks: Tensor | None, adapter: int) -> Tensor:
    return x if masks is None else x.where(masks[adapter], 0)


def _product(a: Tensor, b: Tensor, rounds: bool) -> Tensor:
    a, b = _operand(a, rounds), _operand(b, rounds)
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype) @ b.to(dtype)


def dropout_masks(x: Tensor, count: int, rate: float, dtype: torch.dtype) -> Tensor:
    ones = x.new_ones(x.shape, dtype=dtype)
    return torch.stack([torch.dropout(ones, rate, True) != 0 for _ in range(count)])


def shrink(xs: Tensors, weights: Tensors, masks: Tensor | None, scale: float, transposed: bool, rounds: bool) -> Tensor:
    products = [
        _product(masked(xs[i % len(xs)], masks, i), weight if transposed else weight.t(), rounds)
        for i, weight in enumerate(weights)
    ]
    return scale * torch.stack(products)


def _terms(hidden: Tensor, weights: Tensors, masks: Tensor | None, transposed: bool, rounds: bool) -> list[Tensor]:
    products = [_product(hidden[i], each.t() if transposed else each, rounds) for i, each in enumerate(weights)]
    return [masked(each, masks, i) for i, each in enumerate(products)]


def expand(
    outs: Tensors, hidden: Tensor, weights: Tensors, masks: Tensor | None, transposed: bool, rounds: bool
) -> None:
    terms = _terms(hidden, weights, masks, transposed, rounds)
    for i, out in enumerate(outs):
        out.add_(sum(terms[i :: len(outs)]))


def expanded(
    like: Tensor, adds: bool, hidden: Tensor, weights: Tensors, masks: Tensor | None, transposed: bool, rounds: bool
) -> Tensor:
    start = like if adds else like.new_zeros(like.shape)
    return sum(_terms(hidden, weights, masks, transposed, rounds), start).to(like.dtype).contiguous()


def weight_gradients(
    xs: Tensors, hidden: Tensor, weights: Tensors, masks: Tensor | None, transposed: bool, rounds: bool
) -> list[Tensor]:
    products = [_product(hidden[i].t(), masked(xs[i % len(xs)], masks, i), rounds) for i in range(len(weights))]
    return [(each.t() if transposed else each).to(like.dtype).contiguous() for each, like in zip(products, weights)]


def matmul(
    out: Tensor, xs: Tensors, bases: Tensors, bias: Tensor | None, hidden: Tensor, weights: Tensors, transposed: bool,
    rounds: bool,
) -> None:  # fmt: skip
    terms = [_product(x, base.t() if transposed else base, False) for x, base in zip(xs, bases, strict=True)]
    terms += _terms(hidden, weights, None, transposed, rounds)
    out.copy_(sum(terms, 0 if bias is None else bias))  # type: ignore[arg-type]
