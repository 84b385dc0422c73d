"""A router's choice of experts and their weights, with the gradient of the logits.

With s the chosen scores, w their weights, g the weights' gradient and f the factor:

    softmax        dlogits = scatter(g w) - softmax(logits) sum(g w)
    renormalised   dlogits = scatter(w (g - sum(g w) / f))
    sigmoid        dlogits = scatter(ds s (1 - s)),  ds = g f, or renormalised (g f - sum(g w)) / sum(s)
    given scores   dlogits = scatter(ds)
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.fused.binding import autograd_function, needs_grad
from flag_gems.fused.moe.topk import grouped_topk, topk_softmax

MOST_EXPERTS = 1024


class Routing(NamedTuple):
    k: int
    renormalises: bool
    factor: float = 1.0
    groups: int = 1  # as in `grouped_topk`
    kept: int = 1
    is_scored: bool = False  # with a correction: the logits are the scores already, and get no sigmoid


def _choose(logits: Tensor, correction: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    k, renormalises, factor, groups, kept, is_scored = routing
    if correction is not None:
        weights, ids = grouped_topk(logits, groups, kept, k, renormalises, factor, correction, int(not is_scored))
        return weights, ids.long()
    weights = logits.new_empty((len(logits), k), dtype=torch.float32)
    ids, sources = (torch.empty_like(weights, dtype=torch.int64) for _ in range(2))
    topk_softmax(weights, ids, sources, logits, renormalises)
    return weights if factor == 1 else weights * factor, ids


def _forward(ctx: Any, logits: Tensor, correction: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    weights, ids = _choose(logits, correction, routing)
    ctx.save_for_backward(logits, weights, ids)
    ctx.routing, ctx.is_corrected = routing, correction is not None
    return weights, ids


def _backward(ctx: Any, grad: Tensor, unused: Any) -> tuple[Tensor | None, ...]:
    (logits, weights, ids), routing = ctx.saved_tensors, ctx.routing
    weighted = grad * weights
    total, dense = weighted.sum(1, keepdim=True), torch.zeros_like(logits, dtype=weights.dtype)
    if ctx.is_corrected:
        scores, grad = logits.gather(1, ids).float(), grad * routing.factor
        scores = scores if routing.is_scored else scores.sigmoid()
        grad = (grad - total) / (scores.sum(1, keepdim=True) + 1e-20) if routing.renormalises else grad
        chosen = grad if routing.is_scored else torch.ops.aten.sigmoid_backward(grad, scores)
    elif routing.renormalises:
        chosen = weighted.addcmul(weights, total, value=-1 / routing.factor)
    else:
        chosen, dense = weighted, logits.softmax(1, dtype=weights.dtype) * -total
    return dense.scatter_add(1, ids, chosen), None, None


_route = autograd_function("route", _forward, _backward)


def route(logits: Tensor, correction: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """The float32 weights and int64 ids. Scores are the softmax, or with a correction the sigmoid, of (T, E) logits."""
    return (_route if needs_grad(logits) else _choose)(logits, correction, routing)
