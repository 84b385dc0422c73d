"""What a module computes, for kernels that build on the others."""

from __future__ import annotations

from typing import Any

from torch import nn

from flag_gems.models.patching import is_opaque
from flag_gems.models.recognition.dense_moe import dense_moe_of
from flag_gems.models.recognition.experts import experts_of
from flag_gems.models.recognition.mlps import mlp_of
from flag_gems.models.recognition.norms import norm_of
from flag_gems.models.recognition.routers import router_of
from flag_gems.models.rope import rotations_in


def recognised(module: nn.Module) -> Any:
    """A `Norm`, `GatedMLP`, `Activation`, `Experts` or another part of an MoE, the `Rotation` that it calls, or None.

    The module need not be patched. The answer is for float32 input, and says nothing of the module's hooks.
    """
    if is_opaque(module):
        return None
    found = [norm_of(module), mlp_of(module), experts_of(module), dense_moe_of(module), router_of(module)]
    return next((each for each in (*found, *rotations_in(module).values()) if isinstance(each, tuple)), None)
