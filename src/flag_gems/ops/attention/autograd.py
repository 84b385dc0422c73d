"""`attend`: the private attention op with its gradients, for the public functions and the model kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flag_gems.ops.attention.own_ops import ATTENTION_BACKWARD
from flag_gems.runtime.dispatch.reference import SECOND_DERIVATIVE
from flag_gems.runtime.dispatch.stock import run_reference

_ops = torch.ops.flag_gems


class _Attention(torch.autograd.Function):
    """Takes the arguments of `flag_gems::_attention`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, k, v, mask, dropout_p, scale, before, after, from_end, softcap, slopes, key_counts = arguments[:12]
        out, lse, random_state = _ops._attention(*arguments)
        ctx.save_for_backward(q, k, v, mask, out, lse, random_state, slopes, key_counts, *arguments[13:])
        ctx.settings = dropout_p, scale, before, after, from_end, softcap
        if not is_compiling():
            ctx.set_materialize_grads(False)
        return out, lse, random_state

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: Any) -> Any:  # type: ignore[override]
        q, k, v, mask, out, lse, random_state, slopes, key_counts, sinks, *lengths = ctx.saved_tensors
        dropout_p, scale, *window_and_softcap = ctx.settings
        arguments = (
            *(torch.zeros_like(out) if grad is None else grad, q, k, v, mask, out, lse, random_state, dropout_p, scale),
            *(False, ctx.needs_input_grad[3], *window_and_softcap, slopes, key_counts, sinks, *lengths, grad_lse),
        )
        if torch.is_grad_enabled():  # `create_graph=True`
            *grads, grad_mask, grad_sinks = run_reference(ATTENTION_BACKWARD, SECOND_DERIVATIVE, *arguments)
        else:
            *grads, grad_mask, grad_sinks = _ops._attention_backward(*arguments)
        grad_mask = None if grad_mask is None else grad_mask.sum_to_size(mask.shape)
        grad_sinks = grad_sinks.sum((0, 2)).to(sinks.dtype) if ctx.needs_input_grad[13] else None
        return *grads, grad_mask, *[None] * 9, grad_sinks, None, None, None


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, dropout_p: float = 0.0, scale: float | None = None,
    window: tuple[int | None, int | None] = (None, None), bottom_right: bool = False, softcap: float = 0.0,
    slopes: Tensor | None = None, sinks: Tensor | None = None, seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None, cu_seqlens: tuple[Tensor | None, Tensor | None] = (None, None),
    may_split: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """(out, lse, dropout's state) for (batch, heads, tokens, size) operands. See `own_ops.attention`."""
    if needs_grad(slopes):
        raise NotImplementedError("alibi_slopes have no gradient: detach them")
    arguments = (
        *(q, k, v, mask, dropout_p, scale, *window, bottom_right, softcap, slopes, seqused_k, may_split, sinks),
        *(leftpad_k, *cu_seqlens),
    )
    return (_Attention.apply if needs_grad(q, k, v, mask, sinks) else _ops._attention)(*arguments)
