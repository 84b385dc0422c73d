"""The MoE kernel: all of a layer's experts in one op, and its router's choice in another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.binding import autocast
from flag_gems.fused.loss.chunks import is_capturing
from flag_gems.fused.moe.experts import run_experts
from flag_gems.fused.moe.grouped_linear import grouped_linear
from flag_gems.fused.moe.routing import route
from flag_gems.fused.moe.steps import DTYPES
from flag_gems.models.functions import Function
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.overwriting import safe_to_keep, with_copies
from flag_gems.models.patching import Patch, is_ours, is_unmeasured, original_class
from flag_gems.models.recognition.calls import match_call
from flag_gems.models.recognition.dense_moe import (
    DenseMoE,
    dense_moe_of,
    match_batched,
    match_block,
    match_sparse_scores,
)
from flag_gems.models.recognition.experts import (
    Experts,
    GroupedLinear,
    experts_of,
    gate_specimen,
    is_as_declared,
    match_experts,
    match_grouped_linear,
    uses_interface,
)
from flag_gems.models.recognition.routers import SCORES, Router, match_router, router_of
from flag_gems.models.recognition.specimen import Specimen, specimen_of
from flag_gems.runtime.adapters.torch_private import has_hooks


def _takes(x: Tensor, w: Tensor, *others: Tensor | None) -> bool:
    if not all(each is None or (is_ours(each) and each.dtype in DTYPES) for each in (x, w, *others)):
        return False
    is_cast = x.dtype is w.dtype or torch.is_autocast_enabled(x.device.type)
    return is_cast and not is_unmeasured("flag_gems::experts", "grouped_mm", x.device)


def _run(module: Any, found: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
    w1, w2 = getattr(module, found.w1), getattr(module, found.w2)
    b1, b2 = (getattr(module, name) if name else None for name in (found.b1, found.b2))
    if not _takes(x, w1, w2, b1, b2):
        return None
    count, has_identities = len(w2), len(w1) > len(w2)
    if has_identities:
        w1, b1 = w1[:count], b1 if b1 is None else b1[:count]
    result = run_experts(safe_to_keep(module, x), w1, w2, weights, ids, b1, b2, found.transposed, found.gate)
    return result + (x * weights.where(ids >= count, 0).sum(1, keepdim=True)).to(x.dtype) if has_identities else result


def _experts_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    is_ready = len(args) == 3 and not kwargs and all(map(is_ours, args)) and is_as_declared(self, self.gems_gate)
    result = _run(self, self.gems_experts, *args) if is_ready else None
    return own(self, *args, **kwargs) if result is None else result


def _traced_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    found, result = match_call(match_experts, self.gems_specimen, self, args, kwargs)[0], None
    if found is not None and len(args[0]) == len(args[1]) == len(args[2]) > 0:
        result = _run(self, found, args[0], *(args[:0:-1] if args[1].is_floating_point() else args[1:]))
    return own(self, *args, **kwargs) if result is None else result


def _grouped_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    """The counts are copied from the host, which a CUDA graph could not repeat."""
    if len(args) == 2 and type(args[1]) in (list, tuple) and not (torch.compiler.is_compiling() or is_capturing()):
        (x, counts), (found, _) = args, match_call(match_grouped_linear, self.gems_specimen, self, args[:1], kwargs)
        if found and _takes(x, w := getattr(self, found.weight)) and len(counts) == len(w):
            if all(type(each) is int and each >= 0 for each in counts) and sum(counts) == len(x):
                ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device="cpu")
                operands = autocast(x, w.mT if found.transposed else w)
                return grouped_linear(*operands, ends.to(x.device, non_blocking=True))
    return own(self, *args, **kwargs)


def _match_child(matcher: Any, specimen: Specimen, child: Any, x: Tensor) -> Any:
    is_same = original_class(child) is type(specimen.blank) and not has_hooks(child)
    is_same = is_same and type(child).__call__ is nn.Module.__call__
    return match_call(matcher, specimen, child, (x,), {})[0] if is_same else None


def _dense_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    block, _ = match_call(match_block, self.gems_specimen, self, args, kwargs)
    if block is None or not args[0].numel():
        return own(self, *args, **kwargs)
    router, experts, x = getattr(self, block.router), getattr(self, block.experts), args[0].flatten(0, -2)
    k = _match_child(match_sparse_scores, self.gems_parts[0], router, x)
    found = _match_child(match_batched, self.gems_parts[1], experts, x)
    if not (k and found and _takes(x, getattr(experts, found.w1), getattr(experts, found.w2))):
        return own(self, *args, **kwargs)
    scores, logits = router(x)
    weights, ids = scores.topk(k, sorted=False)
    rows = (x[:, None] * weights[..., None]).flatten(0, 1)
    routed: Any = _run(experts, found, rows, ids.view(-1, 1), rows.new_ones(len(rows), 1))
    out = getattr(self, block.shared)(x)
    return (out + (routed if k == 1 else routed.unflatten(0, (-1, k)).sum(1))).to(out.dtype), logits


def _router_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    """Autocast rounds the scores, which changes the choice. The compiler fuses the model's own code."""
    if torch.compiler.is_compiling():
        return own(self, *args, **kwargs)
    router, tensors = match_call(match_router, self.gems_router, self, args, kwargs)
    if router is None or torch.is_autocast_enabled(tensors[0].device.type) or router.dtype not in DTYPES:
        return own(self, *args, **kwargs)
    weight, bias, correction = (name and getattr(self, name) for name in router[:3])
    operands = [each.to(router.dtype) for each in (tensors[0].flatten(0, -2), weight, bias) if each is not None]
    logits = nn.functional.linear(*operands)
    scores = SCORES[router.scores](logits.to(router.scores_dtype)) if router.routing.is_scored else logits
    weights, ids = route(scores, correction, router.routing)
    values = dict(logits=logits, weights=weights, ids=ids)
    return tuple([values[name].to(dtype) for name, dtype in router.results])


class MoEKernel(ModuleKernel):
    type = KernelType.MOE

    @classmethod
    def survey(cls, model: nn.Module) -> Iterator[tuple[str, Any, Patch | str]]:
        covered: list[nn.Module] = []
        for name, module, verdict in with_copies(model, super().survey(model), "gems_forward"):
            if isinstance(verdict, dict) and verdict["gems_forward"] is _dense_forward:
                covered = list(module.children())
            if module not in covered or not isinstance(verdict, str):
                yield name, module, verdict

    @classmethod
    def examine(cls, module: Any) -> Patch | str | None:
        if type(module).__module__ == "flag_gems.integrations.mxfp4":  # its own code is our kernel
            return None
        found = dense_moe_of(module) or experts_of(module) or router_of(module)
        if isinstance(found, Router):
            return dict(gems_forward=_router_forward, gems_router=specimen_of(module))
        if isinstance(found, DenseMoE):
            parts = tuple([specimen_of(getattr(module, name)) for name in (found.router, found.experts)])
            return dict(gems_forward=_dense_forward, gems_specimen=specimen_of(module), gems_parts=parts)
        if isinstance(found, Experts) and uses_interface(module):
            return dict(gems_forward=_experts_forward, gems_experts=found, gems_gate=gate_specimen(module))
        if isinstance(found, (Experts, GroupedLinear)):
            forward = _traced_forward if isinstance(found, Experts) else _grouped_forward
            return dict(gems_forward=forward, gems_specimen=specimen_of(module))
        return found
