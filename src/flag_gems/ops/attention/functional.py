"""The public attention functions. They run our kernels whether or not the library is enabled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops import direct
from flag_gems.ops.attention.own_ops import ATTENTION_BACKWARD
from flag_gems.ops.attention.problem import LARGEST_HEAD
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.dispatch.reference import SECOND_DERIVATIVE
from flag_gems.runtime.dispatch.stock import run_reference

_ops = torch.ops.flag_gems


@torch_private.constant_for_compiler
def _has_kernels(device_type: str) -> bool:
    """Whether our kernels run on such a device. If so, the private ops are installed by the time it returns."""
    state = get_backend_state()
    return state.vendor is not None and state.device_name == device_type and get_overrides() is not None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, scale: Any, causal: bool
    ) -> Tensor:
        out, lse, random_state = _ops._attention(q, k, v, mask, dropout_p, scale, None, 0 if causal else None)
        ctx.save_for_backward(q, k, v, mask, out, lse, random_state)
        ctx.settings = dropout_p, scale, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        q, k, v, mask, out, lse, random_state = ctx.saved_tensors
        arguments = grad, q, k, v, mask, out, lse, random_state, *ctx.settings, ctx.needs_input_grad[3]
        if torch.is_grad_enabled():  # `create_graph=True`
            *grads, grad_mask = run_reference(ATTENTION_BACKWARD, SECOND_DERIVATIVE, *arguments)
        else:
            *grads, grad_mask = _ops._attention_backward(*arguments)
        return *grads, None if grad_mask is None else grad_mask.sum_to_size(mask.shape), None, None, None


def _in_four_dims(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    return x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:])


def _head_count(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


@direct("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` in our kernels, whichever backend PyTorch would pick, and with dropout.

    Head sizes above 256, float64 on a GPU, and tensors on other devices, go to PyTorch.
    """
    device_type = query.device.type
    if not _has_kernels(device_type) or min(query.ndim, key.ndim, value.ndim) < 2 or _exceeds_limits(query, value):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if torch.is_autocast_enabled(device_type):
        query, key, value, attn_mask = (_autocast(each, device_type) for each in (query, key, value, attn_mask))
    heads, key_heads, value_heads = _head_count(query), _head_count(key), _head_count(value)
    same_heads = key_heads == value_heads and (enable_gqa or key_heads == heads)
    if query.ndim == key.ndim == value.ndim == 4 and same_heads and query.shape[0] == key.shape[0] == value.shape[0]:
        return _Attention.apply(query, key, value, attn_mask, dropout_p, scale, is_causal)

    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    if not enable_gqa:
        heads = torch.broadcast_shapes((heads,), (key_heads,), (value_heads,))[0]
    kv_heads = math.lcm(key_heads, value_heads)
    key, value = (
        x.repeat_interleave(kv_heads // _head_count(x), -3) if 1 < _head_count(x) < kv_heads else x
        for x in (key, value)
    )
    if attn_mask is not None and attn_mask.ndim > 3:
        attn_mask = _in_four_dims(attn_mask, batch, _head_count(attn_mask))
    operands = (
        _in_four_dims(query, batch, heads),
        _in_four_dims(key, batch, kv_heads),
        _in_four_dims(value, batch, kv_heads),
    )
    out = _Attention.apply(*operands, attn_mask, dropout_p, scale, is_causal)
    return out.view((*batch, *out.shape[1:])[-max(query.ndim, key.ndim, value.ndim) :])


@torch_private.constant_for_compiler
def _has_float64_kernels() -> bool:
    return get_backend_state().driver.capabilities.masked_float64_dot


def _exceeds_limits(query: Tensor, value: Tensor) -> bool:
    is_too_wide = query.shape[-1] > LARGEST_HEAD or value.shape[-1] > LARGEST_HEAD
    return is_too_wide or (query.dtype is torch.float64 and not _has_float64_kernels())


def _autocast(x: Any, device_type: str) -> Any:
    eligible = x is not None and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(device_type)) if eligible else x


def _window(left: int | None, right: int | None, causal: bool) -> tuple[int | None, int | None]:
    """A negative side, like None, has no limit."""
    before, after = (None if side is None or side < 0 else side for side in (left, right))
    return before, 0 if causal else after


def _require(name: str, operands: Sequence[Tensor], **given: bool) -> None:
    """Raise for what `name` cannot do. `given` maps each unsupported argument to whether the caller used it."""
    used = [argument for argument, is_used in given.items() if is_used]
    if used:
        raise NotImplementedError(f"{name} does not support {', '.join(used)}")
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        raise NotImplementedError(f"{name} has no backward pass: call it under torch.no_grad()")
    if not _has_kernels(operands[0].device.type):
        raise RuntimeError(f"{name} has no kernel for tensors on {operands[0].device}")


@direct("flash_attention_forward")
def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cumulative_sequence_length_q: Tensor | None,
    cumulative_sequence_length_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    disable_splitkv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Attention on (batch, tokens, heads, size) tensors, with causal masks and windows aligned bottom-right.

    Returns the output, the logsumexp, dropout's seed and offset, and an empty debug mask. `max_q` and `max_k` follow
    from the shapes.
    """
    _require(
        "flash_attention_forward",
        (query, key, value),
        cumulative_sequence_length_q=cumulative_sequence_length_q is not None,
        cumulative_sequence_length_k=cumulative_sequence_length_k is not None,
        return_debug_mask=return_debug_mask,
    )
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    window = _window(window_size_left, window_size_right, is_causal)
    out, lse, state = _ops._attention(
        q, k, v, None, dropout_p, scale, *window, True, softcap, alibi_slopes, seqused_k, not disable_splitkv
    )
    seed, offset = query.new_empty(2, dtype=torch.int64) if state is None else state
    return out.transpose(1, 2), lse, seed, offset, query.new_empty(0)


@direct("flash_attn_varlen_func")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Any = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    s_aux: Tensor | None = None,
    num_splits: int = 0,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    fa_version: int = 2,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over sequences laid end to end, with vLLM's argument order. See docs/attention.md.

    The result is always `deterministic`.
    """
    _require(
        "flash_attn_varlen_func",
        (q, k, v),
        q_v=q_v is not None,
        dropout_p=dropout_p != 0,
        return_attn_probs=return_attn_probs,
        scheduler_metadata=scheduler_metadata is not None,
        q_descale=q_descale is not None,
        k_descale=k_descale is not None,
        v_descale=v_descale is not None,
        num_splits=num_splits != 0,
        cp_world_size=cp_world_size != 1,
        cp_rank=cp_rank != 0,
        cp_tot_seqused_k=cp_tot_seqused_k is not None,
        fa_version=fa_version != 2,
    )
    left, right = (None, None) if window_size is None else window_size
    if out is None:
        out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    max_keys = 1 << max(int(max_seqlen_k) - 1, 0).bit_length()  # so that a growing cache keeps its plan
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, int(max_seqlen_q), max_keys
    lse = _ops._ragged_attention(
        q, k, v, out, *lengths, softmax_scale, *_window(left, right, causal), softcap, alibi_slopes, s_aux
    )
    return (out, lse) if return_softmax_lse else out
