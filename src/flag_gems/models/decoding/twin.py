"""A model's twin for decoding steps: shallow copies of its modules, which share its weights and run fused kernels.

The model itself is never changed, so its other calls and other threads pay nothing. A module with hooks keeps its own
`forward`, and so does one that is not recognised, but their children may still be fused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flag_gems.fused.decoding.linear import DTYPES, LONGEST_NORM
from flag_gems.fused.moe.gate import Gate
from flag_gems.models import lora
from flag_gems.models.decoding.delta_net import DeltaNetForward, is_delta_net
from flag_gems.models.decoding.experts import ExpertsForward
from flag_gems.models.decoding.forms import INTERFACE
from flag_gems.models.decoding.layers import AttentionForward, Forms, LayerForward
from flag_gems.models.decoding.projections import LinearForward, MLPForward, NormForward, weight_of
from flag_gems.models.functions import globals_of
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import has_foreign_forward, is_ours, is_unmeasured, original_class
from flag_gems.models.recognition.experts import Experts, experts_of, gate_specimen, uses_interface
from flag_gems.models.recognition.mlps import GatedMLP, mlp_of
from flag_gems.models.recognition.norms import Norm, norm_of
from flag_gems.models.recognition.specimen import specimen_of
from flag_gems.runtime.adapters.torch_private import has_hooks, registered_in, shallow_copy

_MOST_INTERPRETED = 2**20  # weights. The interpreter takes about a second to read as many.


def _recognise(module: nn.Module) -> Any:
    if has_foreign_forward(module):
        return None
    if original_class(module) is nn.Linear:
        return nn.Linear if is_stock(nn.Linear.forward) else None
    if is_delta_net(module):
        return DeltaNetForward
    forward = original_class(module).forward
    if {"past_key_values", "cache"} & inspect.signature(forward).parameters.keys():
        if hasattr(module, "config_class"):  # a whole model
            return None
        return AttentionForward if INTERFACE in globals_of(forward) else LayerForward
    return experts_of(module) or norm_of(module) or mlp_of(module)


def _norm_forward(module: nn.Module, norm: Norm) -> NormForward | None:
    is_plain = not (norm.bias or norm.gate or norm.group_size or norm.adds or norm.per_head)
    weight = getattr(module, norm.weight) if norm.weight else None
    if norm.style == "layer" or not is_plain or weight is None or not is_ours(weight):
        return None
    fits = weight.dtype in DTYPES and weight.is_contiguous() and len(weight) <= LONGEST_NORM
    return NormForward(module, specimen_of(module), norm, weight) if fits else None


def _mlp_forward(module: nn.Module, mlp: GatedMLP) -> MLPForward | None:
    is_plain = mlp.packing in (None, "gate_first") and mlp.limit is None and mlp.gate_scale == 1
    if not (mlp.gate and mlp.up and mlp.down and is_plain):
        return None
    heads = [module.get_submodule(name) for name in dict.fromkeys((mlp.gate, mlp.up))]
    return MLPForward(module, specimen_of(module), mlp, heads, module.get_submodule(mlp.down))


def _fused_forward(module: Any, found: Any, name: str, forms: Forms) -> Callable[..., Any] | None:
    if found is nn.Linear:
        weight = weight_of(module)
        return weight and LinearForward(module, module.weight, weight)
    if isinstance(found, Norm):
        return _norm_forward(module, found)
    if isinstance(found, GatedMLP):
        return _mlp_forward(module, found)
    if isinstance(found, Experts):
        is_plain = found == Experts(Gate(found.gate.activation)) and uses_interface(module)
        return ExpertsForward(module, gate_specimen(module), found.gate.activation) if is_plain else None
    return found(module, name, forms) if found in (AttentionForward, DeltaNetForward, LayerForward) else None


def _twin(module: nn.Module, name: str, forms: Forms) -> nn.Module:
    # Such a `forward` is bound to the module itself, and PEFT's `ParamWrapper` parametrizes its child for each call.
    if "forward" in vars(module) or hasattr(module, "parameter_name"):
        return module
    if lora.is_fused(module):  # with its group, it takes fewer launches than its three linear layers would
        return module
    if name not in forms:
        forms[name] = _recognise(module)
    children = {key: each for key, each in registered_in(module).items() if isinstance(each, nn.Module)}
    twins = {key: _twin(each, f"{name}.{key}", forms) for key, each in children.items()}
    if any(twins[key] is not each for key, each in children.items()):
        module = shallow_copy(module, twins)
    forward = None if has_hooks(module) else _fused_forward(module, forms[name], name, forms)
    return shallow_copy(module, {}, forward) if forward else module


def fused_twin(model: nn.Module, forms: Forms, device: torch.device) -> nn.Module:
    """Call it as the model, without gradients. Attention is fused if the cache has a `gems_layer(index, mask)`.

    `forms` keeps what was recognised for the next twin. It refers to no module, and holds until the model changes.
    """
    if torch.is_autocast_enabled(device.type) or is_unmeasured("flag_gems::decode_linear", "matmul", device):
        return model
    is_too_slow = device.type == "cpu" and sum(each.numel() for each in model.parameters()) > _MOST_INTERPRETED
    return model if is_too_slow else _twin(model, "", forms)
