"""Recognises the experts of an MoE layer, through transformers' `ExpertsInterface`.

A class that uses it declares how its weights are laid out, and has the activation in a method that can be traced.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, NamedTuple

import torch

from flag_gems.models.origins import is_stock
from flag_gems.models.patching import original_class
from flag_gems.models.recognition.calls import Call, Kind, verdict
from flag_gems.models.recognition.mlps import GatedMLP, match_mlp
from flag_gems.models.recognition.specimen import Specimen, specimen_of

GATE = "_apply_gate"
_INTEGRATION = "transformers.integrations.moe"
_GENERIC = ("grouped_mm", "batched_mm")


class Experts(NamedTuple):
    """`forward(x, ids, weights)`, with the weights `gate_up_proj` (E, 2I, H) and `down_proj` (E, H, I)."""

    gate: GatedMLP  # what lies between the two matmuls
    transposed: bool  # the last two dims of both weights have changed places
    has_bias: bool  # `gate_up_proj_bias` and `down_proj_bias`


def follows_interface(module: Any) -> bool:
    """Whether the code that its config selects is that of transformers, which keeps to what the class declares."""
    name = module.config._experts_implementation
    if name in (None, "eager"):
        return module.__module__.startswith("transformers.models.")
    return name in _GENERIC or is_stock(sys.modules[_INTEGRATION].ALL_EXPERTS_FUNCTIONS.get(name))


def gate_specimen(module: Any) -> Specimen:
    return specimen_of(module, GATE)


def experts_of(module: Any) -> Experts | str | None:
    forward = original_class(module).forward
    if not hasattr(module, "is_concatenated"):
        is_named_so = type(module).__name__.endswith("Experts")
        return "it does not use transformers' experts interface" if is_named_so else None
    if getattr(forward, "__globals__", {}).get("__name__") != _INTEGRATION:
        return "something else has replaced its forward"
    is_eager = module.config._experts_implementation in (None, "eager")
    if not follows_interface(module) or (is_eager and not is_stock(inspect.unwrap(forward))):
        return "its experts_implementation is not one of transformers' own"
    if not module.has_gate:
        return "its experts have no gate"
    width = module.gate_up_proj.shape[2 if module.is_transposed else 1]
    gate = verdict(match_mlp, gate_specimen(module), Call((Kind(torch.float32, 2, width),)))
    return gate if isinstance(gate, str) else Experts(gate, module.is_transposed, module.has_bias)
