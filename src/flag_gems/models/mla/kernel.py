"""Finds the modules that expand latents to keys and values, and their indexers."""

from __future__ import annotations

import inspect

from torch import nn

from flag_gems.models.decoding.forms import INTERFACE
from flag_gems.models.functions import can_edit, methods_used
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.mla.attention import LatentInterface
from flag_gems.models.mla.expansion import METHOD, PROJECTION, lazily, only_rearranges
from flag_gems.models.mla.indexer import with_lazy_scores
from flag_gems.models.patching import Patch, Rewrite, Swap, globals_used, original_class
from flag_gems.models.recognition.tracing import isolated


class MLAKernel(ModuleKernel):
    type = KernelType.MLA

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        base = original_class(module)
        if hasattr(module, "index_topk") and hasattr(module, "weights_proj"):
            inner = inspect.unwrap(base.forward)
            if can_edit(base.forward) and with_lazy_scores(inner) is not inner:
                return dict(forward=Rewrite(with_lazy_scores))
            return "its scores are not those of DeepSeek-V3.2's indexer"
        if not hasattr(module, PROJECTION):
            return None
        if not (can_edit(methods_used(base).get(METHOD)) and INTERFACE in globals_used(module)):
            return f"it does not call {METHOD} and transformers' attention interface"
        if isolated(only_rearranges, module) is not True:
            return f"its {METHOD} does more than apply {PROJECTION}"
        return {METHOD: Rewrite(lazily), INTERFACE: Swap(LatentInterface)}
