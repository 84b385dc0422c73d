"""Latent attention under the names of FlashMLA and FlagGems, where a key is one row: latent, then RoPE."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.mla.attention import latent_attention
from flag_gems.fused.mla.gather import gather_latents

_V32_BYTES, _V4_BYTES = 656, 584  # of a token in FlashMLA's FP8 caches


class FlashMLASchedMeta:
    """Holds nothing: each call shares out its keys on the device, so lengths may change between calls."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The `tile_scheduler_metadata` and `num_splits` of `flash_mla_with_kvcache`."""
    return FlashMLASchedMeta(), None


def only_head(cache: Tensor, ndim: int) -> Tensor:
    if cache.ndim != ndim or cache.shape[-2] != 1:
        raise ValueError(f"expected {ndim} dims, with one KV head before the last, not {list(cache.shape)}")
    return cache.squeeze(-2)


def _attend(q: Tensor, cache: Tensor, latent: int, scale: float | None, **options: Any) -> tuple[Tensor, ...]:
    if not 0 < latent <= q.shape[-1] == cache.shape[-1]:
        raise ValueError(f"q has heads of {q.shape[-1]} and the cache of {cache.shape[-1]}, with values of {latent}")
    parts = [part for each in (q, cache) for part in each.split([latent, q.shape[-1] - latent], -1)]
    return latent_attention(*parts, q.shape[-1] ** -0.5 if scale is None else scale, **options)  # type: ignore[call-arg, arg-type]


def flash_mla(
    q: Tensor, block_table: Tensor, blocked_k: Tensor, max_seqlen_pad: int, block_size: int, b: int, s_q: int,
    cache_seqlens: Tensor, h_q: int, h_kv: int, d: int, dv: int, causal: bool,
) -> Tensor:  # fmt: skip
    """q (b, s_q, h_q, d) attends to pages of (block_size, 1, d), whose first `dv` columns are the values."""
    if h_kv != 1 or q.shape != (b, s_q, h_q, d):
        raise ValueError(f"expected h_kv 1 and q of {[b, s_q, h_q, d]}, not {h_kv} and {list(q.shape)}")
    cache = blocked_k.reshape(-1, block_size, d)
    return _attend(q, cache, dv, None, block_table=block_table, lengths=cache_seqlens, causal=causal)[0]


def _fp8_parts(cache: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The FP8 values, their scales and the RoPE part of each token."""
    data = only_head(cache, 4)
    if cache.itemsize != 1 or (size, data.shape[2]) not in ((576, _V32_BYTES), (512, _V4_BYTES)):
        raise ValueError(
            f"an FP8 cache has {_V32_BYTES} bytes a token for heads of 576, or {_V4_BYTES} for 512, not"
            f" {data.shape[2]} of {cache.dtype} for {size}"
        )
    data, page = data.view(torch.uint8), data.shape[1]
    if size == 576:
        values, scales, ropes = data.split([512, 16, 128], 2)
        scales = scales.view(torch.float32)
    else:  # a page has all its tokens first, and then all their exponents
        tokens, scales = (each.unflatten(1, (page, -1)) for each in data.flatten(1).split([576 * page, 8 * page], 1))
        (values, ropes), scales = tokens.split([448, 128], 2), scales[..., :7]
    return values.view(torch.float8_e4m3fn), scales, ropes.view(torch.bfloat16)


def _attend_to_fp8(
    q: Tensor,
    sources: list[tuple[Tensor, Tensor, Tensor | None]],
    latent: int,
    scale: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, ...]:
    """Each source is a cache, the indices into it, and how many of those each sequence uses."""
    (batch, queries, _, size), first = q.shape, 0
    keys = q.new_empty(batch * queries, sum(indices.shape[-1] for _, indices, _ in sources), size)
    places = q.new_empty(keys.shape[:2], dtype=torch.int32)
    for cache, indices, lengths in sources:
        own = slice(first, first + indices.shape[-1])
        lengths = lengths if lengths is None or queries == 1 else lengths[:, None].expand(-1, queries).flatten()
        gather_latents(keys[:, own], places[:, own], *_fp8_parts(cache, size), indices.flatten(0, 1), lengths, first)
        first = own.stop
    results = _attend(q.flatten(0, 1)[:, None], keys, latent, scale, indices=places[:, None], sinks=sinks)
    return tuple(each.view(batch, queries, *each.shape[2:]) for each in results)


def flash_mla_with_kvcache(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_seqlens: Tensor | None, head_dim_v: int,
    tile_scheduler_metadata: Any = None, num_splits: Any = None, softmax_scale: float | None = None,
    causal: bool = False, is_fp8_kvcache: bool = False, indices: Tensor | None = None, attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None, extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None, extra_topk_length: Tensor | None = None, out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """q (batch, queries, heads, d) attends to a cache of (pages, tokens, 1, d). The lse is (batch, heads, queries).

    `indices` (batch, queries, chosen) are slots of the whole cache, in place of `block_table` and `cache_seqlens`. With
    them the cache may be FP8, and a second FP8 cache may add keys. The scheduler's two arguments are not needed.
    """
    has_extra = extra_k_cache is not None
    if has_extra != (extra_indices_in_kvcache is not None) or (extra_topk_length is not None and not has_extra):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache go together, and extra_topk_length needs both")
    if has_extra and not is_fp8_kvcache:
        raise ValueError("extra_k_cache needs is_fp8_kvcache")
    options: dict[str, Any] = dict(sinks=attn_sink, causal=causal)
    if indices is None:
        if block_table is None or cache_seqlens is None or is_fp8_kvcache or topk_length is not None:
            raise ValueError("without indices, give block_table and cache_seqlens, and no FP8 cache or topk_length")
        options.update(block_table=block_table, lengths=cache_seqlens)
        result, lse, _ = _attend(q, only_head(k_cache, 4), head_dim_v, softmax_scale, **options)
    elif causal or any(
        each.shape[:-1] != q.shape[:2] for each in (indices, extra_indices_in_kvcache) if each is not None
    ):
        raise ValueError("indices must be (batch, queries, chosen), and causal must be False with them")
    elif is_fp8_kvcache:
        sources: Any = [(k_cache, indices, topk_length), (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)]
        result, lse, _ = _attend_to_fp8(q, sources[: 1 + has_extra], head_dim_v, softmax_scale, attn_sink)
    else:
        pages = torch.arange(len(k_cache), dtype=torch.int32, device=q.device).expand(len(q), -1)
        options.update(block_table=pages, lengths=topk_length, indices=indices)
        result, lse, _ = _attend(q, only_head(k_cache, 4), head_dim_v, softmax_scale, **options)
    if out is not None and (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError(f"out must be {list(result.shape)} of {result.dtype}, not {list(out.shape)} of {out.dtype}")
    return result if out is None else out.copy_(result), lse.transpose(1, 2).contiguous()


def flash_mla_sparse_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512, attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """q (queries, heads, d) attends to the rows of kv (tokens, 1, d) that `indices` (queries, 1, chosen) lists.

    Returns the output, each row's largest logit, and its logsumexp.
    """
    cache = only_head(kv, 3).expand(len(q), -1, -1)
    out, lse, largest = _attend(q[:, None], cache, d_v, sm_scale, indices=indices, lengths=topk_length, sinks=attn_sink)
    return out[:, 0], largest[:, 0], lse[:, 0]


def triton_sparse_mla_fwd_interface(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float | None = None, return_p_sum: bool = False, d_v: int = 512
) -> tuple[Tensor, Tensor]:
    """q (batch, queries, heads, d), kv (batch, tokens, groups, d), and `indices` (batch, queries, groups, chosen).

    Query i ignores indices above i. The logsumexp is in base 2 and in q's dtype, and -inf for a row without keys.
    """
    if return_p_sum or not q.ndim == kv.ndim == indices.ndim == 4 or q.shape[2] % kv.shape[2]:
        raise ValueError("expected 4-d tensors with equal groups of heads, and return_p_sum False")
    indices = indices.where(indices <= torch.arange(q.shape[1], device=q.device)[:, None, None], -1)
    groups = zip(q.chunk(kv.shape[2], 2), kv.unbind(2), indices.unbind(2), strict=True)
    results = [_attend(heads, cache, d_v, sm_scale, indices=chosen)[:2] for heads, cache, chosen in groups]
    out, lse = results[0] if len(results) == 1 else (torch.cat(each, 2) for each in zip(*results))
    return out, (lse / math.log(2)).where(lse != math.inf, -math.inf).to(q.dtype)
