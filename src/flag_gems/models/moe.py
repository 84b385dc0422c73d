"""The MoE kernel: all of a layer's experts in one op, and its router's choice in another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.moe.experts import moe_experts
from flag_gems.fused.moe.routing import route
from flag_gems.fused.moe.steps import DTYPES, MOST_EXPERTS
from flag_gems.models.functions import Function
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.mlp import run_mlp
from flag_gems.models.patching import Patch, is_ours, is_unmeasured
from flag_gems.models.recognition.calls import match_call
from flag_gems.models.recognition.experts import GATE, Experts, experts_of, follows_interface, gate_specimen
from flag_gems.models.recognition.mlps import GatedMLP, match_mlp
from flag_gems.models.recognition.routers import Router, match_router, router_of
from flag_gems.models.recognition.specimen import specimen_of


def _experts_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    found, w1, w2 = self.gems_experts, self.gate_up_proj, self.down_proj
    if len(args) == 3 and not kwargs and w1.dtype in DTYPES and is_ours(w1) and is_ours(w2) and all(map(is_ours, args)):
        if self.gems_gate.holds(self) and follows_interface(self):
            if not is_unmeasured("flag_gems::experts", "grouped_mm", w1.device):
                x, ids, weights = args
                w1, w2 = (w1.mT, w2.mT) if found.transposed else (w1, w2)
                return moe_experts(x, w1, w2, weights, ids, found.gate.activation)
    return own(self, *args, **kwargs)


def _gate(self: Any, gate_up: Tensor) -> Tensor:
    mlp, _ = match_call(match_mlp, self.gems_gate, self, (gate_up,), {})
    return getattr(self.gems_base, GATE)(self, gate_up) if mlp is None else run_mlp(self, mlp, gate_up)


def _router_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    """Autocast rounds the scores, which changes the choice. The compiler fuses the model's own code."""
    if torch.compiler.is_compiling():
        return own(self, *args, **kwargs)
    router, tensors = match_call(match_router, self.gems_router, self, args, kwargs)
    if router is None or torch.is_autocast_enabled(tensors[0].device.type) or router.dtype not in DTYPES:
        return own(self, *args, **kwargs)
    weight, bias, correction = (name and getattr(self, name) for name in router[:3])
    operands = [each.to(router.dtype) for each in (tensors[0].flatten(0, -2), weight, bias) if each is not None]
    logits = torch.nn.functional.linear(*operands)
    weights, ids = route(logits, correction, router.routing)
    values = dict(logits=logits, weights=weights, ids=ids)
    return tuple([values[name].to(dtype) for name, dtype in router.results])


class MoEKernel(ModuleKernel):
    type = KernelType.MOE

    @classmethod
    def examine(cls, module: Any) -> Patch | str | None:
        found = experts_of(module) or router_of(module)
        if isinstance(found, Router):
            return dict(gems_forward=_router_forward, gems_router=specimen_of(module))
        if not isinstance(found, Experts):
            return found
        w1 = module.gate_up_proj
        if w1.dtype not in DTYPES or len(w1) > MOST_EXPERTS:
            return f"its weights are no 16- or 32-bit floats, or it has more than {MOST_EXPERTS} experts"
        if found.has_bias or found.gate != GatedMLP(None, None, found.gate.activation, "gate_first"):
            return {GATE: _gate, "gems_gate": gate_specimen(module)}  # transformers' grouped matmuls stay
        return dict(gems_forward=_experts_forward, gems_experts=found, gems_gate=gate_specimen(module))
