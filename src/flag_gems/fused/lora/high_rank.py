"""The functions of products.py as ordinary matmuls, for ranks at which arithmetic costs more than memory does.

They compute in the dtype of the inputs, which is then that of `hidden` too. The matmuls apply the scale and add to the
result, so only dropout takes passes of its own.
"""

from __future__ import annotations

import torch
from torch import Tensor

from flag_gems.fused.lora.reference import Tensors, masked
from flag_gems.runtime.backend import get_backend_state

# The thin kernels multiply in bfloat16, so float16 operands cost them three products.
_MOST_THIN = {torch.bfloat16: 32, torch.float16: 0, torch.float32: 16}


def is_high(rank: int, dtype: torch.dtype) -> bool:
    default = dict(MOST_THIN=_MOST_THIN[dtype])
    return rank > get_backend_state().tuning.config("lora_rank", default, dict(dtype=dtype))["MOST_THIN"]


def _factor(weight: Tensor, like: Tensor, transposed: bool) -> Tensor:
    return (weight.t() if transposed else weight).to(like.dtype)


def shrink(xs: Tensors, weights: Tensors, masks: Tensor | None, scale: float, transposed: bool, rounds: bool) -> Tensor:
    unread, products = weights[0].new_empty((), dtype=xs[0].dtype), []
    for i, weight in enumerate(weights):
        x = masked(xs[i % len(xs)], masks, i)
        products.append(torch.addmm(unread, x, _factor(weight, x, not transposed), beta=0, alpha=scale).to(x.dtype))
    return torch.stack(products) if len(products) > 1 else products[0].unsqueeze(0)


def expand(
    outs: Tensors, hidden: Tensor, weights: Tensors, masks: Tensor | None, transposed: bool, rounds: bool
) -> None:
    for i, weight in enumerate(weights):
        out, factor = outs[i % len(outs)], _factor(weight, hidden, transposed)
        if masks is None:
            out.addmm_(hidden[i], factor)
        else:
            out.addcmul_(hidden[i] @ factor, masks[i])


def expanded(
    like: Tensor, adds: bool, hidden: Tensor, weights: Tensors, masks: Tensor | None, transposed: bool, rounds: bool
) -> Tensor:
    """For one adapter, and with `adds` no masks."""
    factor = _factor(weights[0], hidden, transposed)
    result = torch.addmm(like.to(hidden.dtype), hidden[0], factor) if adds else masked(hidden[0] @ factor, masks, 0)
    return result.to(like.dtype)


def weight_gradients(
    xs: Tensors, hidden: Tensor, weights: Tensors, masks: Tensor | None, transposed: bool, rounds: bool
) -> list[Tensor]:
    inputs = (masked(xs[i % len(xs)], masks, i) for i in range(len(weights)))
    products = (x.t() @ hidden[i] if transposed else hidden[i].t() @ x for i, x in enumerate(inputs))
    return [each.to(like.dtype) for each, like in zip(products, weights)]
