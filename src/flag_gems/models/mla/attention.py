"""Stands in for transformers' `sdpa` function where it pays to attend to the latents, or to the chosen keys alone.

Sparse models fold the indexer's choice into the mask. We list each query's keys from that mask, so the answer is right
whatever made it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from flag_gems.fused.binding import autocast, needs_grad
from flag_gems.fused.mla.attention import is_narrow, latent_attention
from flag_gems.fused.mla.listing import list_visible
from flag_gems.models.attention.deferred import resolved
from flag_gems.models.attention.kernel import SDPA_HOME, FlashInterface
from flag_gems.models.mla.expansion import Expansion, take_expansion
from flag_gems.models.origins import are_original
from flag_gems.models.patching import is_ours, is_unmeasured
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.dtypes import HALVES

_FEW_QUERIES = 16  # up to this many, expanding the cache costs more than attention itself
_CHUNK = 1024  # queries of a long prompt. It bounds the absorbed queries and their lists of keys.
_ROWS = 64  # fewer heads cost a query as much as this many


def _listed(mask: Tensor, batch: int, queries: int) -> dict[str, Any]:
    indices, counts = list_visible(mask)
    return dict(indices=indices.expand(batch, queries, -1), lengths=counts.expand(batch, queries))


def _on_latents(q: Tensor, expansion: Expansion, mask: Tensor | None, is_sparse: bool, scale: float) -> Tensor:
    """q is [batch, heads, queries, size], and the result [batch, queries, heads, size]."""
    latents, ropes, up, down = autocast(expansion.latents, expansion.ropes, *expansion.matrices())
    (batch, heads, queries, _), nope = q.shape, up.shape[1]
    out = q.new_empty(queries, batch, heads, down.shape[1])  # so that the rows of a chunk have one stride
    for first in range(0, queries, _CHUNK):
        chunk = slice(first, first + _CHUNK)
        some, shown = q[:, :, chunk], mask if mask is None or mask.shape[1] == 1 else mask[:, chunk]
        if shown is not None and is_sparse:
            options = _listed(shown, batch, some.shape[2])
        else:
            options = dict(mask=None if shown is None else shown.expand(batch, -1, -1))
        absorbed = torch.bmm(some[..., :nope].transpose(0, 1).flatten(1, 2), up).unflatten(1, (batch, -1))
        parts = absorbed.permute(1, 2, 0, 3), some[..., nope:].transpose(1, 2), latents, ropes
        attended = latent_attention(*parts, scale, **options)[0].permute(2, 1, 0, 3).flatten(1, 2)
        torch.bmm(attended, down.mT, out=out[chunk].flatten(0, 1).transpose(0, 1))
    return out.transpose(0, 1).contiguous()


def _on_chosen_keys(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For one query on a cache of expanded keys. Each head is a sequence whose latents are its values."""
    batch, heads, _, size = q.shape
    q, k, v = q.reshape(-1, 1, 1, size), k.flatten(0, 1), v.flatten(0, 1)
    shown = mask if len(mask) == 1 else mask[:, None].expand(-1, heads, -1, -1).flatten(0, 1)
    out = latent_attention(q.new_zeros(len(q), 1, 1, v.shape[2]), q, v, k, scale, **_listed(shown, len(q), 1))[0]
    return out.view(batch, 1, heads, -1)


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> bool:
    if not (is_ours(q) and q.ndim == k.ndim == 4 and q.numel() and k.numel()) or needs_grad(q):
        return False
    (batch, heads, queries, size), tokens = q.shape, k.shape[2]
    if mask is not None:
        shapes = [(rows, 1, columns, tokens) for rows in (1, batch) for columns in (1, queries)]
        if not (is_ours(mask) and mask.dtype is torch.bool and mask.shape in shapes and mask.device == q.device):
            return False
    shapes_match = k.shape == (batch, heads, tokens, size) and v.shape[:3] == k.shape[:3]
    return shapes_match and q.dtype is k.dtype is v.dtype and q.dtype in (*HALVES, torch.float32)


def _choose(module: Any, q: Tensor, k: Tensor, v: Tensor, expansion: Expansion | None, mask: Tensor | None) -> Any:
    """A function of the scale that attends, or None if the model's own way is faster."""
    (heads, queries, size), tokens = q.shape[1:], k.shape[2]
    chosen = getattr(module.config, "index_topk", 0) if hasattr(module, "indexer") else 0
    is_sparse = mask is not None and 0 < (chosen or 0) < tokens
    if expansion is None:
        fits = is_sparse and queries == 1 and is_ours(k) and is_ours(v) and not needs_grad(k, v)
        pays = fits and is_narrow(v.shape[3], size) and tokens > 2 * chosen
        return functools.partial(_on_chosen_keys, q, k, v, mask) if pays and mask is not None else None
    if queries <= _FEW_QUERIES:
        pays = tokens > queries and (queries == 1 or mask is not None)
    else:
        is_faster = is_sparse and q.dtype in HALVES and tokens * min(heads, _ROWS) > chosen * _ROWS
        pays = is_faster or (is_sparse and ambient.policy != "fastest")
    fits = is_narrow(expansion.latents.shape[2], expansion.ropes.shape[2])
    return functools.partial(_on_latents, q, expansion, mask, is_sparse) if pays and fits else None


def _attention(own: Callable[..., Any], is_sdpa: bool, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4:
        (q,), (k, v, mask) = autocast(args[0]), args[1:]
        expansion, scale = take_expansion(k, v), kwargs.get("scaling")
        does_more = kwargs.get("dropout") or kwargs.get("output_attentions") or kwargs.get("position_bias") is not None
        if is_sdpa and not (module.training or does_more) and _fits(q, k, v, mask):
            attend = _choose(module, q, k, v, expansion, None if mask is None else mask[:, 0])
            if attend and not is_unmeasured("flag_gems::latent_attention", "attention", q.device):
                return attend(q.shape[3] ** -0.5 if scale is None else scale), None
    return own(module, *map(resolved, args[:3]), *args[3:], **kwargs)


class LatentInterface(FlashInterface):
    """Puts our function around `sdpa` instead. The original may itself be the flash attention kernel's interface."""

    def _wrapped(self, name: str, stock: Any, eager: Any) -> Any:  # type: ignore[override]
        if is_compiling() or name != "sdpa":
            return stock
        return functools.partial(_attention, stock, are_original(SDPA_HOME, self._original.get(name)))
