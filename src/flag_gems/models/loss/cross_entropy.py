"""The cross entropy of lazy logits, computed from their source."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from flag_gems.fused.binding import autograd_function
from flag_gems.fused.loss.cross_entropy import REDUCTIONS
from flag_gems.fused.loss.linear_cross_entropy import fused_linear_cross_entropy
from flag_gems.models.loss.recipe import Layout, Step, fold, replay
from flag_gems.models.loss.source import Source

_BUILT_IN_NODE = re.compile(r"[A-Za-z]+Backward\d")
_FUSED_OPTIONS = ("ignore_index", "reduction", "label_smoothing")


def _has_plain_history(logits: Tensor, source: Source) -> bool:
    """Whether only PyTorch's derivatives lie between them and the layer. A custom function may change a gradient."""
    node: Any = logits.grad_fn
    while node is not None and _BUILT_IN_NODE.fullmatch(type(node).__name__) and node.next_functions:
        node = node.next_functions[0][0]
    return hasattr(node, "source") and node.source() is source


def _route_forward(ctx: Any, loss: Tensor, logits: Tensor, source: Source, *recipe: Any) -> Tensor:
    ctx.source, ctx.recipe = weakref.ref(source), recipe
    ctx.set_materialize_grads(False)
    return loss.clone()


def _route_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    """To the fused loss, or if somebody watches the gradient of the logits, through them as in the model's own code."""
    source, (steps, layout, target, options) = ctx.source(), ctx.recipe
    if grad is None or source is None or not source.is_observed():
        return grad, *[None] * 6
    keeps_graph = torch.is_grad_enabled()
    head = source.differentiable() if keeps_graph else None
    with torch.enable_grad():
        logits = layout.view(replay(head.logits() if head else source.logits(), steps)).requires_grad_()
        loss = cross_entropy(logits.to(grad.dtype), target, **options)
    return None, *torch.autograd.grad(loss, logits, grad, create_graph=keeps_graph), *[None] * 5


_route = autograd_function("loss_of_logits", _route_forward, _route_backward)


def lazy_cross_entropy(
    logits: Tensor, source: Source, steps: Sequence[Step], target: Tensor, options: dict[str, Any]
) -> Tensor | None:
    """`cross_entropy(logits, target, **options)`, or None if that takes the logits themselves."""
    options = {name: value for name, value in options.items() if value is not None}
    reduction, layout, device_type = options.get("reduction", "mean"), Layout.of(logits), logits.device.type
    if options.keys() - _FUSED_OPTIONS or reduction not in REDUCTIONS or logits.ndim < 2:
        return None
    if type(target) is not Tensor or (target.dtype, target.device) != (torch.int64, logits.device):
        return None
    if target.shape != (logits.shape[0], *logits.shape[2:]) or not logits.numel():
        return None
    needs_grad = logits.requires_grad and torch.is_grad_enabled()
    if needs_grad and not _has_plain_history(logits, source):
        return None
    shape, strides = ([each[0], *each[2:], each[1]] for each in layout[:2])  # classes last
    widens = torch.is_autocast_enabled(device_type) and logits.itemsize == 2
    with torch.set_grad_enabled(needs_grad), torch.autocast(device_type, enabled=False):
        head = source.differentiable()
        folded = head and fold(head, steps, Layout(shape, strides, layout.offset))
        if folded is None:
            return None
        (x, weight, bias), scale, cap = folded
        labels = target.reshape(-1).to(x.device)
        # A reduced loss computes its gradients at once, which is wasted on an evaluation that left gradients on.
        waits = needs_grad and not source.is_training
        settings = {**options, "reduction": "none"} if waits else options
        loss = fused_linear_cross_entropy(x, weight, labels, bias, softcap=cap, logit_scale=scale, **settings)
        if reduction == "none":
            loss = loss.view(target.shape)
        elif waits:
            loss = loss.sum() / ((labels != options.get("ignore_index", -100)).sum() if reduction == "mean" else 1)
        loss = loss.to(logits.device, torch.float32 if widens else logits.dtype)
    return _route(loss, logits, source, steps, layout, target, options) if needs_grad else loss
