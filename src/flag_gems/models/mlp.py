"""The SwiGLU kernel, which serves GeGLU too."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from flag_gems.models.families import activation_of, recognise
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.patching import Patch, is_ours
from flag_gems.models.projections import project, project_gated

UNKNOWN_ACTIVATION = "its activation has hooks, or is none of SiLU, GELU and ReLU"


def _forward(self: Any, x: Tensor) -> Tensor:
    activation = activation_of(self.act_fn)
    if activation is None or not is_ours(x):
        return self.gems_eager(x)
    gate, up = project(x, self.gate_proj, self.up_proj)
    if not is_ours(gate):
        return self.down_proj(self.act_fn(gate) * up)
    return project_gated(gate, up, activation, self.down_proj)


class SwiGLUKernel(ModuleKernel):
    type = KernelType.SWIGLU

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        if not module.__class__.__name__.endswith(("MLP",)):
            return None
        family = recognise(module, ("gate_proj", "up_proj", "down_proj", "act_fn"))
        if isinstance(family, str):
            return family
        return dict(forward=_forward) if activation_of(module.act_fn) else UNKNOWN_ACTIVATION
