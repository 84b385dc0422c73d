"""The MoE ops in plain PyTorch. Those that loop over the experts read the group sizes on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fused.moe.gate import Gate
from flag_gems.fused.quantization.reference import dequantise, quantise, quantise_groups
from flag_gems.runtime.dispatch.reference import gradients, widened

Maybe = Tensor | None


def _expert_ids(ids: Tensor, experts: int) -> Tensor:
    """Flat, with `experts` for a choice that is out of range."""
    if ids.dtype not in (torch.int32, torch.int64, torch.uint32):
        raise TypeError(f"expert ids must be int32, int64 or uint32, not {ids.dtype}")
    ids = ids.flatten().long()
    return ids.where((ids >= 0) & (ids < experts), experts)


class _Permutation:
    """Sorts the (token, choice) pairs by expert. Those of no expert come last."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self.shape, flat = ids.shape, _expert_ids(ids, experts)
        self.order = flat.argsort(stable=True)
        self.counts = torch.bincount(flat, minlength=experts + 1)
        self.sizes = self.counts.tolist()
        self.inverse = self.order.argsort()
        self.is_assigned = flat < experts

    def permute(self, x: Tensor) -> Tensor:
        return x[self.order // max(self.shape[1], 1)]

    def by_expert(self, rows: Tensor, layer: Callable[[int, Tensor], Tensor]) -> Tensor:
        *groups, unassigned = rows.split(self.sizes)
        results = torch.cat([layer(expert, group) for expert, group in enumerate(groups)])
        return F.pad(results, (0, 0, 0, len(unassigned)))

    def with_bias(self, rows: Tensor, bias: Maybe) -> Tensor:
        if bias is None:
            return rows
        return self.by_expert(rows, lambda expert, group: (group + bias[expert]).to(rows.dtype))

    def unpermute(self, y: Tensor, weights: Maybe) -> Tensor:
        choices = widened(y[self.inverse]).unflatten(0, self.shape)
        return (choices if weights is None else choices * weights[..., None]).sum(1).to(y.dtype)


def experts(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, b1: Maybe, b2: Maybe, transposed: bool,
    *gate: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    routing = _Permutation(ids, len(w1))
    first, second = ((w.mT if transposed else w).unbind() for w in (w1, w2))
    gate_up = routing.by_expert(routing.permute(x), lambda expert, rows: F.linear(rows, first[expert]))
    hidden = Gate(*gate).apply(routing.with_bias(gate_up, b1))
    y = routing.with_bias(routing.by_expert(hidden, lambda expert, rows: F.linear(rows, second[expert])), b2)
    places = routing.inverse.where(routing.is_assigned, -1).view(ids.shape)
    return routing.unpermute(y, weights), gate_up, places.int(), routing.counts[:-1].cumsum(0).int()


def experts_backward(grad: Tensor, trains_weights: bool, trains_biases: bool, *rest: Any) -> tuple[Tensor, ...]:
    x, w1, w2, weights, ids, b1, b2, *options = rest[3:]
    biases = [x.new_zeros(len(w1), 1) if each is None else each for each in (b1, b2)]
    operands = (x, w1, w2, weights, *biases)
    grads = gradients(lambda *wide: experts(*wide[:4], ids, wide[4], wide[5], *options)[0], operands, grad)
    wanted = (True, trains_weights, trains_weights, True, *[trains_biases and each is not None for each in (b1, b2)])
    return tuple(
        [each.to(like.dtype) if wants else x.new_empty(0) for each, like, wants in zip(grads, operands, wanted)]
    )


def grouped_linear(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    return torch.cat(list(map(F.linear, x.tensor_split(ends[:-1].tolist()), w.unbind())))


def grouped_linear_backward(grad: Tensor, trains_weights: bool, x: Tensor, w: Tensor, ends: Tensor) -> Any:
    grad_x, grad_w = gradients(lambda x, w: grouped_linear(x, w, ends), (x, w), grad)
    return grad_x.to(x.dtype), grad_w.to(w.dtype) if trains_weights else w.new_empty(0)


def _quantised_layer(w: Tensor, quantises: bool, block: Sequence[int], *extras: Maybe) -> Callable[..., Tensor]:
    w_scale, x_scale, bias = extras
    if w_scale is not None:
        w_scale = w_scale.view(*w_scale.shape, *[1] * (3 - w_scale.ndim)).expand(len(w), -1, -1)

    def layer(expert: int, x: Tensor) -> Tensor:
        rows, span = widened(x), block[1] or x.shape[1]
        if quantises and x_scale is not None:
            rows = quantise(x, x_scale, w.dtype).float() * x_scale
        elif quantises:
            rows = dequantise(*quantise_groups(x, span, 1e-10, w.dtype, False, False), (1, span))
        matrix = w[expert] if w_scale is None else dequantise(w[expert], w_scale[expert], block)
        y = F.linear(rows, matrix.to(rows.dtype))
        return (y if bias is None else y + bias[expert]).to(x.dtype)

    return layer


def _unpacked(levels: Tensor, dim: int, size: int, is_packed: bool) -> Tensor:
    if is_packed:
        levels = torch.stack([levels & 15, levels >> 4], dim + 1).flatten(dim, dim + 1)
    return levels.narrow(dim, 0, size)


def dequantise_weights(w: Tensor, scales: Tensor, zeros: Maybe, depth: int) -> Tensor:
    """One expert's [N, depth] weights in float32 or wider. weight_only.py describes the formats."""
    is_packed, is_mxfp4 = w.shape[-1] != depth, scales.dtype is torch.uint8
    if w.dtype is not torch.uint8 and (w.dtype is not torch.int8 or is_packed):
        raise TypeError(f"expected uint8 weights, or int8 ones with one to a byte, not {w.dtype}")
    if is_mxfp4 and not (is_packed and depth == 32 * scales.shape[-1] == 2 * w.shape[-1]):
        raise ValueError(f"MXFP4 rows of {depth} weights have {depth / 2:g} bytes and {depth / 32:g} scales")
    levels = _unpacked(w, w.ndim - 1, depth, is_packed).unflatten(-1, (scales.shape[-1], -1))
    if is_mxfp4:
        exponent, fraction = (levels >> 1 & 3).float(), (levels & 1).float()
        values = torch.where(exponent > 0, (2 + fraction) * 2**exponent / 4, fraction / 2)
        powers = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
        return (values.where(levels < 8, -values) * powers[..., None]).flatten(-2)
    middle = 0 if w.dtype is torch.int8 else 8 if is_packed else 128
    zero = middle if zeros is None else _unpacked(zeros, 0, len(w), is_packed)[..., None]
    return ((levels.float() - zero) * widened(scales)[..., None]).flatten(-2)


def _weight_only_layer(w: Tensor, scales: Tensor, zeros: Maybe, bias: Maybe) -> Callable[..., Tensor]:
    def layer(expert: int, x: Tensor) -> Tensor:
        matrix = dequantise_weights(w[expert], scales[expert], None if zeros is None else zeros[expert], x.shape[1])
        y = F.linear(widened(x), widened(matrix.to(x.dtype)))
        return (y if bias is None else y + bias[expert]).to(x.dtype)

    return layer


def served_experts(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, weighs_input: bool, local_ids: Maybe,
    quantises: bool, block: Sequence[int], *extras: Any,
) -> Tensor:  # fmt: skip
    layers = [_quantised_layer(w, quantises, block, *rest) for w, rest in ((w1, extras[:3]), (w2, extras[3:6]))]
    return _serve(x, len(w1), layers, weights, ids, Gate(*extras[6:]), weighs_input, local_ids)


def weight_only_experts(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, weighs_input: bool, local_ids: Maybe, *extras: Any
) -> Tensor:
    layers = [_weight_only_layer(w1, *extras[:3]), _weight_only_layer(w2, *extras[3:6])]
    return _serve(x, len(w1), layers, weights, ids, Gate(*extras[6:]), weighs_input, local_ids)


def _serve(
    x: Tensor, count: int, layers: Sequence[Callable[..., Tensor]], weights: Tensor, ids: Tensor, gate: Gate,
    weighs_input: bool, local_ids: Maybe,
) -> Tensor:  # fmt: skip
    if local_ids is not None:
        ids = F.pad(local_ids.long(), (0, 1), value=-1)[_expert_ids(ids, len(local_ids))].view(ids.shape)
    routing = _Permutation(ids, count)
    rows = routing.permute(x)
    if weighs_input:
        rows = (widened(rows) * weights.flatten()[routing.order, None]).to(x.dtype)
    y = routing.by_expert(gate.apply(routing.by_expert(rows, layers[0])), layers[1])
    return routing.unpermute(y, None if weighs_input else weights)


def moe_sum(y: Tensor, result: Tensor) -> None:
    result.copy_(widened(y).sum(1))


def moe_align(
    ids: Tensor, experts: int, block_size: int, labels: Maybe, sorted_ids: Tensor, blocks: Tensor, total: Tensor
) -> None:
    routing, start = _Permutation(ids.reshape(-1, 1), experts), 0
    sorted_ids.fill_(ids.numel())
    blocks.fill_(-1)
    for expert, group in enumerate(routing.order.split(routing.sizes)[:-1]):
        end = start - len(group) // -block_size * block_size
        sorted_ids[start : start + len(group)] = group
        blocks[start // block_size : end // block_size] = expert if labels is None else labels[expert]
        start = end
    total.fill_(start)


def _top_k(scores: Tensor, k: int) -> Tensor:
    """Among equal scores the first wins, and NaN counts as lowest."""
    return scores.masked_fill(scores.isnan(), -torch.inf).argsort(dim=-1, descending=True, stable=True)[..., :k]


def topk_softmax(logits: Tensor, renormalise: bool, weights: Tensor, ids: Tensor, sources: Tensor) -> None:
    tokens, k = ids.shape
    best = _top_k(logits, k)
    chosen = widened(logits).softmax(1).gather(1, best)
    weights.copy_(chosen / chosen.sum(1, keepdim=True) if renormalise else chosen)
    ids.copy_(best)
    sources.copy_(torch.arange(tokens * k, device=ids.device).view(k, tokens).t())


def topk_softplus_sqrt(
    logits: Tensor, renormalise: bool, factor: float, bias: Maybe, words: Maybe, table: Maybe, weights: Tensor,
    ids: Tensor, sources: Tensor,
) -> None:  # fmt: skip
    values = F.softplus(widened(logits)).sqrt()
    if words is not None and table is not None:
        best = table.long().index_select(0, words.long())
    else:
        best = _top_k(values if bias is None else values + bias, ids.shape[1])
    chosen = values.gather(1, best)
    total = chosen.sum(1, keepdim=True)
    weights.copy_((chosen / total.where(total > 0, 1) if renormalise else chosen) * factor)
    ids.copy_(best)
    sources.copy_(torch.arange(ids.numel(), device=ids.device).view(ids.shape))


def grouped_topk(
    logits: Tensor, bias: Tensor, groups: int, kept: int, k: int, sigmoid: bool, renormalise: bool, factor: float
) -> tuple[Tensor, Tensor]:
    values = widened(logits).sigmoid() if sigmoid else widened(logits)
    scores = (values + bias).unflatten(1, (groups, logits.shape[1] // groups))
    group_scores = scores.gather(2, _top_k(scores, 2)).sum(2)
    dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(1, _top_k(group_scores, kept), False)
    ids = _top_k(scores.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
    weights = values.gather(1, ids)
    return ((weights / (weights.sum(1, keepdim=True) + 1e-20) if renormalise else weights) * factor).float(), ids.int()
