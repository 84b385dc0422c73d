"""Importing this lets LLaMA-Factory's config say `kernel_config: {name: flag_gems}`."""

from __future__ import annotations

from llamafactory.v1.utils.plugin import BasePlugin
from torch import nn

from flag_gems.integrations.loading import apply_before_placement
from flag_gems.models import KernelType


@BasePlugin("flag_gems").register()  # all kinds of plugin share one registry
def apply_flag_gems(model: nn.Module, include_kernels: str | bool | None = None) -> nn.Module:
    """`include_kernels` is `auto`, false, or names such as `rmsnorm,loss`."""
    if include_kernels in (None, True, "auto"):
        return apply_before_placement(model)
    kinds = {each.value: each for each in KernelType}
    names = str(include_kernels or "").replace(",", " ").split()
    if unknown := [name for name in names if name not in kinds]:
        raise ValueError(f"include_kernels has no {unknown[0]!r}: expected auto, or some of {', '.join(kinds)}")
    return apply_before_placement(model, [kinds[name] for name in names])
