"""The public attention functions. They run our kernels whether or not the library is enabled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops import direct
from flag_gems.ops.attention.autograd import attend, needs_grad
from flag_gems.ops.attention.problem import LARGEST_HEAD
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.dispatch.overrides import get_overrides

_ops = torch.ops.flag_gems
_DECODING_QUERIES = 64  # up to this many in each sequence, packed GQA and split-KV are faster


@torch_private.constant_for_compiler
def _has_kernels(device_type: str) -> bool:
    """Whether our kernels run on such a device. If so, the private ops are installed by the time it returns."""
    state = get_backend_state()
    return state.vendor is not None and state.device_name == device_type and get_overrides() is not None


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
        query, key, value, attn_mask = (autocast(each, device_type) for each in (query, key, value, attn_mask))
    heads, key_heads, value_heads = _head_count(query), _head_count(key), _head_count(value)
    window = None, 0 if is_causal else None
    same_heads = key_heads == value_heads and (enable_gqa or key_heads == heads)
    if query.ndim == key.ndim == value.ndim == 4 and same_heads and query.shape[0] == key.shape[0] == value.shape[0]:
        return attend(query, key, value, attn_mask, dropout_p=dropout_p, scale=scale, window=window)[0]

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
    out = attend(*operands, attn_mask, dropout_p=dropout_p, scale=scale, window=window)[0]
    return out.view((*batch, *out.shape[1:])[-max(query.ndim, key.ndim, value.ndim) :])


@torch_private.constant_for_compiler
def _has_float64_kernels() -> bool:
    return get_backend_state().driver.capabilities.masked_float64_dot


def _exceeds_limits(query: Tensor, value: Tensor) -> bool:
    is_too_wide = query.shape[-1] > LARGEST_HEAD or value.shape[-1] > LARGEST_HEAD
    return is_too_wide or (query.dtype is torch.float64 and not _has_float64_kernels())


def autocast(x: Any, device_type: str) -> Any:
    eligible = x is not None and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(device_type)) if eligible else x


def _window(left: int | None, right: int | None, causal: bool) -> tuple[int | None, int | None]:
    """A negative side, like None, has no limit."""
    before, after = (None if side is None or side < 0 else side for side in (left, right))
    return before, 0 if causal else after


def _require(name: str, query: Tensor, **given: bool) -> None:
    """Raise for what `name` cannot do. `given` maps each unsupported argument to whether the caller used it."""
    used = [argument for argument, is_used in given.items() if is_used]
    if used:
        raise NotImplementedError(f"{name} does not support {', '.join(used)}")
    if not _has_kernels(query.device.type):
        raise RuntimeError(f"{name} has no kernel for tensors on {query.device}")


def _attend_tokens_first(operands: Sequence[Tensor], cu_seqlens: tuple[Any, Any], **options: Any) -> tuple[Any, ...]:
    is_packed = cu_seqlens[0] is not None
    if any(each.ndim != 4 - is_packed for each in operands):
        raise RuntimeError(f"q, k and v must be ({'' if is_packed else 'batch, '}tokens, heads, size)")
    q, k, v = ((each.unsqueeze(0) if is_packed else each).transpose(1, 2) for each in operands)
    out, lse, state = attend(q, k, v, bottom_right=True, cu_seqlens=cu_seqlens, **options)
    out = out.transpose(1, 2)
    return (out.squeeze(0), lse.squeeze(0), state) if is_packed else (out, lse, state)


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

    With cumulative lengths, the tensors are (tokens, heads, size). Returns the output, the logsumexp, dropout's seed
    and offset, and an empty debug mask. `max_q` and `max_k` are not needed.
    """
    _require(
        "flash_attention_forward",
        query,
        return_debug_mask=return_debug_mask,
    )
    out, lse, state = _attend_tokens_first(
        (query, key, value),
        (cumulative_sequence_length_q, cumulative_sequence_length_k),
        dropout_p=dropout_p,
        scale=scale,
        window=_window(window_size_left, window_size_right, is_causal),
        softcap=softcap,
        slopes=alibi_slopes,
        seqused_k=seqused_k,
        may_split=not disable_splitkv,
    )
    seed, offset = query.new_empty(2, dtype=torch.int64) if state is None else state
    return out, lse, seed, offset, query.new_empty(0)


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
    trains = dropout_p != 0 or needs_grad(q, k, v, s_aux, alibi_slopes)
    if trains and block_table is not None:
        raise NotImplementedError("flash_attn_varlen_func has no gradient and no dropout_p with a block_table")
    _require(
        "flash_attn_varlen_func",
        q,
        q_v=q_v is not None,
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
    window = _window(left, right, causal)
    if trains or (block_table is None and out is None and max_seqlen_q > _DECODING_QUERIES):
        options = dict(scale=softmax_scale, window=window, softcap=softcap, slopes=alibi_slopes, sinks=s_aux)
        result, lse, _ = _attend_tokens_first(
            (q, k, v), (cu_seqlens_q, cu_seqlens_k), dropout_p=dropout_p, seqused_k=seqused_k, **options
        )
        if out is not None and (out.shape, out.dtype) != (result.shape, result.dtype):
            raise RuntimeError("out has the wrong shape or dtype")
        out = result if out is None else out.copy_(result)
        return (out, lse) if return_softmax_lse else out
    if out is None:
        out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    max_keys = 1 << max(int(max_seqlen_k) - 1, 0).bit_length()  # so that a growing cache keeps its plan
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, int(max_seqlen_q), max_keys
    lse = _ops._ragged_attention(q, k, v, out, *lengths, softmax_scale, *window, softcap, alibi_slopes, s_aux)
    return (out, lse) if return_softmax_lse else out
