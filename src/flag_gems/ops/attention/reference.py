"""Attention in plain PyTorch: the tests' oracle, and what runs a valid call to our own ops that no kernel takes.

It builds the whole (queries, keys) matrix of scores, in float32 for the half types.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.attention.row_stats import COARSE_LSE
from flag_gems.runtime.dispatch.reference import widened
from flag_gems.runtime.planning.dtypes import compute_type

_UINT32 = 2**32 - 1


class Rules(NamedTuple):
    """How Q K^T becomes scores. The fields are those of `problem.Attention`."""

    bias: Tensor | None = None
    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    bottom_right: bool = False
    softcap: float = 0.0
    slopes: Tensor | None = None

    def scale_for(self, q: Tensor) -> float:
        return (q.shape[3] or 1) ** -0.5 if self.scale is None else self.scale


def _scores_and_operands(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, and K and V for each query head, with zeros for the keys that no query sees."""
    queries, keys = q.shape[2], k.shape[2]
    ahead = torch.arange(keys, device=q.device) - torch.arange(queries, device=q.device)[:, None]
    distance = ahead - (keys - queries if rules.bottom_right else 0)
    hidden = torch.zeros_like(distance, dtype=torch.bool)
    if rules.window_left is not None:
        hidden = hidden | (distance < -rules.window_left)
    if rules.window_right is not None:
        hidden = hidden | (distance > rules.window_right)
    if rules.bias is not None and rules.bias.dtype is torch.bool:
        hidden = hidden | ~rules.bias
    unused = hidden.all(-2)[..., None]
    k, v = (widened(x).repeat_interleave(q.shape[1] // x.shape[1], 1).masked_fill(unused, 0) for x in (k, v))

    s = widened(q) @ k.mT * rules.scale_for(q)
    if rules.softcap:
        s = rules.softcap * torch.tanh(s / rules.softcap)
    if rules.slopes is not None:
        s = s - rules.slopes[..., None, None] * (ahead - (keys - queries)).abs()
    if rules.bias is not None and rules.bias.dtype is not torch.bool:
        s = s + rules.bias.to(s.dtype)
    return s.masked_fill(hidden, -math.inf), k, v


def _with_sinks(s: Tensor, sinks: Tensor | None) -> Tensor:
    return s if sinks is None else torch.cat([s, sinks.to(s.dtype)[:, None, None].expand(*s.shape[:3], 1)], 3)


def _softmax(s: Tensor) -> Tensor:
    """The softmax, with zeros for a query that sees no key."""
    is_empty = (s == -math.inf).all(3, keepdim=True)
    return s.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0)


def attend(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, *, sinks: Tensor | None = None, dropout: Tensor | None = None,
    empty_row_lse: float = math.inf,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the logsumexp. `dropout` multiplies the probabilities."""
    s, _, v = _scores_and_operands(q, k, v, rules)
    s = _with_sinks(s, sinks)
    p, lse = _softmax(s)[..., : k.shape[2]], s.logsumexp(3)
    out = (p if dropout is None else p * dropout) @ v
    return out.to(q.dtype), lse.masked_fill(lse == -math.inf, empty_row_lse)


def gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rules: Rules,
    dropout: Tensor | float = 1.0, sinks: Tensor | None = None, grad_lse: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """dQ, dK, dV and the widened dS, by the kernels' formulas. Autograd can differentiate them again.

    With `sinks`, dS has a last column for them.
    """
    s, head_k, head_v = _scores_and_operands(q, k, v, rules)
    s, keys = _with_sinks(s, sinks), k.shape[2]
    p, grad, scale, lse = _softmax(s), widened(grad), rules.scale_for(q), lse[..., None]
    if not s.requires_grad:  # as the kernels do; a second derivative must see how the logsumexp depends on s
        p = torch.where(lse.isfinite() & (lse.abs() > COARSE_LSE.value), p, (s - lse).exp())
    dp = F.pad(grad @ head_v.mT * dropout, (0, s.shape[3] - keys))
    ds = p * (dp - ((grad * out).sum(3) - grad_lse)[..., None])
    grad_product = ds[..., :keys] * scale
    if rules.softcap:
        grad_product = grad_product * (1 - torch.tanh(widened(q) @ head_k.mT * scale / rules.softcap) ** 2)
    by_head = grad_product.mT @ widened(q), (p[..., :keys] * dropout).mT @ grad
    dk, dv = (x.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1])).sum(2).to(q.dtype) for x in by_head)
    return (grad_product @ head_k).to(q.dtype), dk, dv, ds


def _fmix32(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _UINT32
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _UINT32
    return x ^ (x >> 16)


def _dropout_factors(state: Tensor, probability: float, q: Tensor, keys: int, first_sequence: int) -> Tensor:
    """The mask of `dropout_mask.py`, bit for bit, so that either pass may be a kernel. int64s hold the uint32s."""
    seed, block = state[0], state[1] >> 2
    flat_head = torch.arange(q.shape[0] * q.shape[1], device=q.device).view(*q.shape[:2], 1, 1)
    flat_head = flat_head + first_sequence * q.shape[1]
    c0, c1, c2, c3 = block & _UINT32, block >> 32, flat_head, torch.zeros_like(flat_head)
    for step in range(10):  # Philox4x32-10
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        k0, k1 = seed + step * 0x9E3779B9, (seed >> 32) + step * 0xBB67AE85
        c0, c1, c2, c3 = (x & _UINT32 for x in ((b >> 32) ^ c1 ^ k0, b, (a >> 32) ^ c3 ^ k1, a))
    rows, columns = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(keys, device=q.device)
    bits = _fmix32(_fmix32((rows + c0) & _UINT32) ^ _fmix32(columns ^ c1))
    kept = (bits >> 8) >= int(probability * 2**24)
    return kept.to(compute_type(q.dtype)) / (1 - probability or 1)


class _Part(NamedTuple):
    """A sequence, or all of a dense batch. `queries` and `keys` index (batch, heads, tokens)."""

    sequence: int
    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    rules: Rules


def _parts(q: Tensor, k: Tensor, rules: Rules, *lengths: Tensor | None) -> Iterator[_Part]:
    seqused_k, leftpad_k, cu_seqlens_q, cu_seqlens_k = lengths
    every = slice(None)
    if all(each is None for each in lengths):
        yield _Part(0, (every,) * 3, (every,) * 3, rules)
    elif cu_seqlens_q is not None and cu_seqlens_k is not None:
        for i in range(len(cu_seqlens_q) - 1):
            queries, keys = _sequence(cu_seqlens_q, i, q.shape[2]), _sequence(cu_seqlens_k, i, k.shape[2])
            own_rules = rules._replace(slopes=_slopes_of(rules.slopes, i))
            yield _Part(i, (every, every, queries), (every, every, keys), own_rules)
    else:
        for i in range(len(q)):
            end = k.shape[2] if seqused_k is None else int(seqused_k[i])
            _check(0 <= end <= k.shape[2], "seqused_k")
            own, first = slice(i, i + 1), 0 if leftpad_k is None else min(max(int(leftpad_k[i]), 0), end)
            shift = 0 if rules.bottom_right else first
            own_rules = rules._replace(
                bias=None if rules.bias is None else rules.bias.expand(*q.shape[:3], k.shape[2])[own, ..., first:end],
                window_left=None if rules.window_left is None else rules.window_left + shift,
                window_right=None if rules.window_right is None else rules.window_right - shift,
                slopes=_slopes_of(rules.slopes, i),
            )
            yield _Part(i, (own, every, every), (own, every, slice(first, end)), own_rules)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, scale: float | None,
    window_left: int | None, window_right: int | None, bottom_right: bool, softcap: float, slopes: Tensor | None,
    seqused_k: Tensor | None, may_split: bool, sinks: Tensor | None, *other_lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    rules = Rules(mask, scale, window_left, window_right, bottom_right, softcap, slopes)
    state = torch.randint(2**62, (2,), device=q.device) if dropout_p else None
    out, lse = attend(q, k[:, :, :0], v[:, :, :0], Rules(), sinks=sinks)  # for the tokens outside of every sequence
    for part in _parts(q, k, rules, seqused_k, *other_lengths):
        own_q, own_k, own_v = q[part.queries], k[part.keys], v[part.keys]
        dropout = None if state is None else _dropout_factors(state, dropout_p, own_q, own_k.shape[2], part.sequence)
        out[part.queries], lse[part.queries] = attend(own_q, own_k, own_v, part.rules, sinks=sinks, dropout=dropout)
    return out, lse, state


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor, state: Tensor | None,
    dropout_p: float, scale: float | None, causal: bool, mask_grad: bool, window_left: int | None,
    window_right: int | None, bottom_right: bool, softcap: float, slopes: Tensor | None, seqused_k: Tensor | None,
    sinks: Tensor | None, leftpad_k: Tensor | None, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    grad_lse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    rules = Rules(mask, scale, window_left, 0 if causal else window_right, bottom_right, softcap, slopes)
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    grad_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse
    grad_mask = mask.new_zeros((*q.shape[:3], k.shape[2])) if mask_grad and mask is not None else None
    grad_sinks = None if sinks is None else grad_lse.clone()  # outside of every sequence, the logsumexp is the sink
    for part in _parts(q, k, rules, seqused_k, leftpad_k, cu_seqlens_q, cu_seqlens_k):
        own, own_k, own_v = part.queries, k[part.keys], v[part.keys]
        dropout = 1.0 if state is None else _dropout_factors(state, dropout_p, q[own], own_k.shape[2], part.sequence)
        dq[own], dk[part.keys], dv[part.keys], ds = gradients(
            grad[own], q[own], own_k, own_v, out[own], lse[own], part.rules, dropout, sinks, grad_lse[own]
        )
        if grad_mask is not None:
            grad_mask[(*own, part.keys[2])] = ds[..., : own_k.shape[2]].to(grad_mask.dtype)
        if grad_sinks is not None:
            grad_sinks[own] = ds[..., -1]
    return dq, dk, dv, grad_mask, grad_sinks


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None, block_table: Tensor | None, max_queries: int, max_keys: int, scale: float | None,
    window_left: int | None, window_right: int | None, softcap: float, slopes: Tensor | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=compute_type(q.dtype))
    for i in range(len(cu_seqlens_q) - 1):
        own = _sequence(cu_seqlens_q, i, len(q))
        if cu_seqlens_k is not None:
            own_k, own_v = (x[_sequence(cu_seqlens_k, i, len(k))] for x in (k, v))
        else:
            assert block_table is not None and seqused_k is not None
            keys, page_size = int(seqused_k[i]), k.shape[1]
            _check(0 <= keys <= page_size * block_table.shape[1], "seqused_k")
            first = 0 if window_left is None else max(keys - len(q[own]) - window_left, 0)
            positions = torch.arange(first if len(q[own]) else keys, keys, device=q.device)
            pages = block_table[i, positions // page_size]
            _check(bool(((pages >= 0) & (pages < len(k))).all()), "block table entry")
            own_k, own_v = (x[pages, positions % page_size] for x in (k, v))
        rules = Rules(None, scale, window_left, window_right, True, softcap, _slopes_of(slopes, i))
        own_q, own_k, own_v = (x.transpose(0, 1)[None] for x in (q[own], own_k, own_v))
        result, lse[:, own] = attend(own_q, own_k, own_v, rules, sinks=sinks)
        out[own] = result[0].transpose(0, 1)
    return lse


def _slopes_of(slopes: Tensor | None, sequence: int) -> Tensor | None:
    return slopes[sequence] if slopes is not None and slopes.ndim == 2 else slopes


def _sequence(cu_seqlens: Tensor, i: int, limit: int) -> slice:
    first, end = cu_seqlens[i : i + 2].tolist()
    _check(0 <= first <= end <= limit, "cumulative sequence lengths")
    return slice(first, end)


def _check(is_in_range: bool, name: str) -> None:
    if not is_in_range:
        raise RuntimeError(f"{name} out of range")
