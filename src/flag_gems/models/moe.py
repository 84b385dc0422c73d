"""The MoE kernel: all of a layer's experts in one op. The router stays as it is."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from flag_gems.fused.moe.experts import DTYPES, MOST_EXPERTS, moe_experts
from flag_gems.models.families import activation_of, recognise
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.mlp import UNKNOWN_ACTIVATION
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import Patch, is_ours, is_unmeasured

_NAMES = """
    torch zeros_like no_grad nn functional one_hot num_experts permute greater sum nonzero where linear gate_up_proj
    chunk act_fn down_proj index_add_ to dtype
""".split()
_INTEGRATION = "transformers.integrations.moe"
_STOCK = (None, "eager", "grouped_mm", "batched_mm")


def _has_foreign_function(experts: Any) -> bool:
    """Whether the config selects a function that someone has added to transformers' `ExpertsInterface`."""
    name, functions = experts.config._experts_implementation, sys.modules[_INTEGRATION].ALL_EXPERTS_FUNCTIONS
    return name not in _STOCK and name in functions and not is_stock(functions[name])


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    w1, w2, activation = self.gate_up_proj, self.down_proj, activation_of(self.act_fn)
    takes = w1.dtype in DTYPES and is_ours(hidden_states) and is_ours(w1) and is_ours(w2)
    if activation and takes and not _has_foreign_function(self):
        if not is_unmeasured("flag_gems::experts", "grouped_mm", w1.device):
            return moe_experts(hidden_states, w1, w2, top_k_weights, top_k_index, activation)
    return self.gems_eager(hidden_states, top_k_index, top_k_weights)


class MoEKernel(ModuleKernel):
    type = KernelType.MOE

    @classmethod
    def examine(cls, module: Any) -> Patch | str | None:
        if not module.__class__.__name__.endswith(("Experts",)):
            return None
        family = recognise(module, _NAMES)
        if isinstance(family, str):
            return family
        if _has_foreign_function(module):
            return "its experts_implementation is not one of transformers' own"
        if module.has_bias or module.is_transposed or not (module.has_gate and module.is_concatenated):
            return "its weights are not laid out as (experts, gate and up, hidden)"
        if module.gate_up_proj.dtype not in DTYPES or len(module.gate_up_proj) > MOST_EXPERTS:
            return f"its weights are no 16- or 32-bit floats, or it has more than {MOST_EXPERTS} experts"
        return dict(forward=_forward) if activation_of(module.act_fn) else UNKNOWN_ACTIVATION
