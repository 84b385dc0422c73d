"""Latent and sparse attention in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened

Maybe = Tensor | None


def _tokens(cache: Tensor, block_table: Maybe) -> tuple[Tensor, Tensor]:
    """The cache as [batch, tokens, ...], and which of those tokens lie in a page that exists."""
    if block_table is None:
        return cache, torch.ones(cache.shape[:2], dtype=torch.bool, device=cache.device)
    exists = (block_table >= 0) & (block_table < len(cache))
    pages = cache if len(cache) else cache.new_zeros(1, *cache.shape[1:])
    return pages[block_table.long() * exists].flatten(1, 2), exists.repeat_interleave(cache.shape[1], 1)


def attention(
    q_latent: Tensor, q_rope: Tensor, latents: Tensor, ropes: Tensor, block_table: Maybe, lengths: Maybe,
    indices: Maybe, mask: Maybe, sinks: Maybe, scale: float, causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    keys, exists = _tokens(torch.cat([latents, ropes], -1), block_table)
    (batch, queries), tokens = q_latent.shape[:2], keys.shape[1]
    place = torch.arange(tokens if indices is None else indices.shape[2], device=keys.device)
    limit = place.new_full((batch,), len(place)) if lengths is None else lengths.clamp(0, len(place))
    limit = limit[:, None] if limit.ndim == 1 else limit
    later = torch.arange(queries - 1, -1, -1, device=keys.device) * causal
    counts = (place < (limit - later)[:, :, None]).int()  # how often each query lists each token
    if indices is not None:
        listed = indices.long().where((indices >= 0) & (indices < tokens), tokens)
        counts = counts.new_zeros(batch, queries, tokens + 1).scatter_add(2, listed, counts)[..., :tokens]
    counts = counts * (exists[:, None] if mask is None else exists[:, None] & mask)
    keys, counts = widened(keys).where(counts.any(1)[..., None], 0), counts[:, :, None]
    logits = torch.einsum("bshd,btd->bsht", widened(torch.cat([q_latent, q_rope], -1)), keys) * scale
    logits = logits.where(counts > 0, -torch.inf)
    peak, is_empty = F.pad(logits, (0, 1), value=-torch.inf).amax(-1), ~(counts > 0).any(-1)
    weights = (logits - peak.where(~is_empty, 0)[..., None]).exp() * counts
    total = weights.sum(-1)
    divisor = total if sinks is None else total + (sinks - peak).exp()
    out = (
        torch.einsum("bsht,btd->bshd", weights, keys[..., : latents.shape[2]]) / divisor.where(~is_empty, 1)[..., None]
    )
    return (
        out.to(q_latent.dtype).contiguous(),
        (peak + total.log()).where(~is_empty, torch.inf).contiguous(),
        peak.contiguous(),
    )


def indexer_logits(
    q: Tensor, keys: Tensor, weights: Tensor, scales: Maybe, block_table: Maybe, starts: Maybe, ends: Maybe, width: int
) -> Tensor:
    if not q.is_floating_point():
        raise TypeError(f"expected floating-point queries, not {q.dtype}")
    dtype = torch.float64 if q.dtype is torch.float64 else torch.float32
    wide, exists = _tokens(keys.to(dtype), block_table)
    logits = wide.new_zeros(*q.shape[:2], wide.shape[1])
    for head, weight in zip(q.to(dtype).unbind(2), weights.to(dtype).unbind(2)):  # all at once would not fit in memory
        logits = logits + (head @ wide.mT).relu() * weight[..., None]
    if scales is not None:
        logits = logits * _tokens(scales.to(dtype), block_table)[0][:, None]
    token, is_seen = torch.arange(wide.shape[1], device=q.device), exists[:, None]
    if starts is not None:
        is_seen = is_seen & (token >= starts[..., None])
    if ends is not None:
        is_seen = is_seen & (token < ends[..., None])
    return F.pad(logits.where(is_seen, -torch.inf), (0, width - len(token)), value=-torch.inf).contiguous()


def gather_latents(
    out: Tensor,
    places: Tensor,
    values: Tensor,
    scales: Tensor,
    ropes: Tensor,
    indices: Tensor,
    lengths: Maybe,
    first: int,
) -> None:
    if not out.is_floating_point():
        raise TypeError(f"expected a floating-point output, not {out.dtype}")
    place = torch.arange(indices.shape[1], device=out.device)
    exists = (indices >= 0) & (indices < values.shape[0] * values.shape[1])
    exists = exists if lengths is None else exists & (place < lengths[:, None])
    index = indices.long() * exists
    where = index // values.shape[1], index % values.shape[1]
    chosen = values.view(torch.uint8)[where].view(values.dtype) if values.itemsize == 1 else values[where]
    factors = scales[where] if scales.is_floating_point() else (scales[where].int() << 23).view(torch.float32)
    latents = (chosen.float().unflatten(2, (scales.shape[2], -1)) * factors[..., None]).flatten(2)
    out.copy_(torch.cat([latents, ropes[where].to(latents.dtype)], 2).where(exists[..., None], 0))
    places.copy_((first + place).where(exists, -1))


def gather_sequences(out: Tensor, cache: Tensor, block_table: Tensor, bounds: Tensor) -> None:
    tokens, exists = _tokens(cache, block_table)
    place = torch.arange(tokens.shape[1], device=out.device) + bounds[:-1, None]
    exists = exists & (bounds[:-1, None] >= 0) & (place < bounds[1:, None].clamp(max=len(out)))
    out[place[exists]] = tokens[exists]


def list_visible(mask: Tensor) -> tuple[Tensor, Tensor]:
    if mask.dtype is not torch.bool:
        raise TypeError(f"expected a bool mask, not {mask.dtype}")
    is_hidden, order = (~mask).byte().sort(stable=True)
    return order.where(is_hidden == 0, -1).int().contiguous(), mask.sum(-1, dtype=torch.int32).contiguous()
