"""Which attention a fixed step runs. It must take a 4-d mask, which flash-attn's does not.

For one query, flash-attn computes what `sdpa` does, unless the model caps its scores or has sinks.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from flag_gems.models.generation.errors import require
from flag_gems.runtime.adapters.torch_private import shallow_copy


def _is_flash(config: Any) -> bool:
    name = getattr(config, "_attn_implementation", None) or ""
    return name.startswith(("flash_attention_", "kernels-community/flash-attn", "kernels-community/vllm-flash-attn"))


def mask_dtype(model: Any, config: Any) -> torch.dtype:
    """Raises `NotCapturable` if no attention with a mask stands for the model's."""
    name = config._attn_implementation
    if name == "eager":
        return model.dtype
    is_replaceable = model._supports_sdpa and model._supports_attention_backend and _is_flash(config)
    is_capped = getattr(config, "attn_logit_softcapping", None)
    require(name == "sdpa" or (is_replaceable and not is_capped), f"attn_implementation is {name!r}, not 'sdpa'")
    return torch.bool


def with_sdpa(module: nn.Module) -> nn.Module:
    """The module, or a copy that shares its weights and whose configs say `sdpa` for flash-attn."""
    changed = {name: twin for name, child in module.named_children() if (twin := with_sdpa(child)) is not child}
    config = vars(module).get("config")
    if not (changed or _is_flash(config)):
        return module
    module = shallow_copy(module, changed)
    if _is_flash(config):
        config = vars(module)["config"] = copy.copy(config)
        vars(config)["_attn_implementation_internal"] = "sdpa"  # the setter would change the shared sub-configs too
        require(not _is_flash(config), "the model's config does not let sdpa stand for flash-attn")
    return module
