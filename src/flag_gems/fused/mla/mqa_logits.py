"""The indexer and its cache, under the names and conventions of DeepGEMM, vLLM and FlagGems.

Logits outside a query's range are always -inf, so `clean_logits` changes nothing, and no call needs a schedule.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.kv_cache.write import reshape_and_cache_flash
from flag_gems.fused.mla.flash_mla import only_head
from flag_gems.fused.mla.gather import gather_sequences
from flag_gems.fused.mla.indexer import indexer_logits
from flag_gems.fused.quantization.per_token_group import per_token_group_quant_fp8
from flag_gems.fused.sequences.top_k import top_k_per_row_prefill


def _without_scale(q: tuple[Tensor, Tensor | None]) -> Tensor:
    if q[1] is not None:
        raise NotImplementedError("queries with scales are FP4, which has no kernel: pass (FP8 queries, None)")
    return q[0]


def _page_parts(cache: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The bytes of each token's values and of its scales, where a page has all its values first."""
    if cache.dtype is not torch.uint8 or cache.ndim < 3 or cache.shape[-1] <= size or (cache.shape[-1] - size) % 4:
        raise ValueError(f"expected a uint8 cache of {size} bytes and float32 scales a token, not {list(cache.shape)}")
    pages, page = cache.shape[:2]
    values, scales = cache.view(pages, page * cache.shape[-1]).tensor_split([page * size], 1)
    return values.unflatten(1, (page, -1)), scales.unflatten(1, (page, -1))


def fp8_mqa_logits(
    q: Tensor, kv: tuple[Tensor, Tensor], weights: Tensor, cu_seqlen_ks: Tensor, cu_seqlen_ke: Tensor,
    clean_logits: bool = True,
) -> Tensor:  # fmt: skip
    """(queries, keys) logits of q (queries, heads, d) and `kv`: keys (keys, d) and their scales. Query i has the keys
    from `cu_seqlen_ks[i]` to before `cu_seqlen_ke[i]`."""
    ranges: dict[str, Any] = dict(starts=cu_seqlen_ks[None], ends=cu_seqlen_ke[None])
    return indexer_logits(q[None], kv[0][None], weights[None], scales=kv[1].reshape(1, -1), **ranges)[0]


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None], kv: tuple[Tensor, Tensor], weights: Tensor, cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor, clean_logits: bool = True,
) -> Tensor:  # fmt: skip
    """As `fp8_mqa_logits`, with q as (FP8 queries, None)."""
    return fp8_mqa_logits(_without_scale(q), kv, weights, cu_seqlen_ks, cu_seqlen_ke)


def _paged(
    q: Tensor, keys: Tensor, scales: Tensor | None, weights: Tensor, lengths: Tensor, block_table: Tensor, width: int
) -> Tensor:
    """One length for a sequence is that of its last query, and each earlier query has a key less."""
    if lengths.ndim == 1:
        lengths = lengths[:, None]
        lengths = lengths if q.shape[1] == 1 else lengths + torch.arange(1 - q.shape[1], 1, device=q.device)
    if scales is not None:
        keys, scales = keys.view(q.dtype), scales.view(torch.float32).squeeze(2)
    weights = weights.unflatten(0, q.shape[:2])
    logits = indexer_logits(q, keys, weights, scales=scales, block_table=block_table, ends=lengths, width=width)
    return logits.flatten(0, 1)


def fp8_paged_mqa_logits(
    q: Tensor, kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_tables: Tensor, max_model_len: int
) -> Tensor:
    """(batch * next_n, max_model_len) logits of q (batch, next_n, heads, d). The cache is uint8 (pages, tokens, 1,
    d + 4), where each token's values are followed by its float32 scale."""
    keys, scales = only_head(kv_cache, 4).split([q.shape[-1], 4], 2)
    return _paged(q, keys, scales, weights, context_lens, block_tables, max_model_len)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None], kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_tables: Tensor,
    schedule_metadata: Any, max_model_len: int, clean_logits: bool = False,
) -> Tensor:  # fmt: skip
    """As `fp8_paged_mqa_logits`, with q as (FP8 queries, None), on the cache that `indexer_k_quant_and_cache` writes.

    Here one length for a sequence holds for all its queries.
    """
    queries = _without_scale(q)
    queries = queries[:, None] if queries.ndim == 3 else queries
    lengths = (context_lens[:, None] if context_lens.ndim == 1 else context_lens).expand(queries.shape[:2])
    return _paged(queries, *_page_parts(kv_cache, queries.shape[-1]), weights, lengths, block_tables, max_model_len)


def bf16_paged_mqa_logits(
    q: Tensor, kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_table: Tensor, schedule_metadata: Any,
    max_context_len: int, clean_logits: bool = False, logits_dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    """As `fp8_paged_mqa_logits`, on a cache of (pages, tokens, 1, d) in q's dtype."""
    keys = kv_cache if kv_cache.ndim == 3 else only_head(kv_cache, 4)
    return _paged(q, keys, None, weights, context_lens, block_table, max_context_len).to(logits_dtype)


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_size: int, num_sms: int) -> Tensor:
    """A `schedule_metadata` of DeepGEMM's shape, for callers that keep one. No kernel here reads it."""
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, scale_fmt: str | None
) -> None:
    """Quantise k (tokens, d) into a uint8 cache of (pages, tokens, d + 4 * groups). A negative slot is skipped.

    A page has all its tokens' FP8 values, and then their float32 scales. `"ue8m0"` makes those powers of two.
    """
    quantised = per_token_group_quant_fp8(k, quant_block_size, 1e-4, scale_ue8m0=scale_fmt == "ue8m0")
    words: Any = [each.view(torch.float32).unsqueeze(-2) for each in (*quantised, *_page_parts(kv_cache, k.shape[-1]))]
    reshape_and_cache_flash(*words, slot_mapping, "auto", None, None)  # type: ignore[call-arg]


def cp_gather_indexer_k_quant_cache(
    k_cache: Tensor, k_fp8: Tensor, k_fp8_scale: Tensor, block_table: Tensor, cu_seqlen: Tensor
) -> None:
    """Copy sequence i out of that cache, to rows `cu_seqlen[i]` to `cu_seqlen[i + 1]` of `k_fp8` and `k_fp8_scale`."""
    for out, cache in zip((k_fp8, k_fp8_scale), _page_parts(k_cache, k_fp8.shape[-1])):
        gather_sequences(out.view(torch.uint8), cache, block_table, cu_seqlen)


def bucket_sort_topk(inputs: Tensor, starts: Tensor, ends: Tensor, topk: int) -> Tensor:
    """The int32 columns of the largest of `inputs[i, starts[i]:ends[i]]`. A shorter range is followed by -1."""
    indices = inputs.new_empty((len(inputs), topk), dtype=torch.int32)
    top_k_per_row_prefill(inputs, starts, ends, indices, len(inputs), inputs.stride(0), inputs.stride(1), topk)
    return (indices + starts.int().clamp(min=0)[:, None]).where(indices >= 0, -1)
