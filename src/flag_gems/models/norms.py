"""The RMSNorm kernel: each norm becomes one op, and takes in the residual add before it where there is one."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from flag_gems.fused.normalization.norm import model_rms_norm
from flag_gems.models.families import recognise
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.patching import Patch, is_ours
from flag_gems.models.projections import recomputable_norm
from flag_gems.runtime.adapters.torch_private import has_hooks

_NORM_NAMES = "dtype to torch float32 pow mean rsqrt variance_epsilon weight _norm float type_as".split()
_LAYER_NAMES = """
    input_layernorm self_attn post_attention_layernorm pre_feedforward_layernorm mlp post_feedforward_layernorm
""".split()


def _norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    weight = self.weight
    if is_ours(hidden_states) and is_ours(weight):
        return model_rms_norm(hidden_states, weight, getattr(self, self.gems_eps), self.gems_style)
    return self.gems_eager(hidden_states)


def _can_bypass(norm: Any, x: Tensor) -> bool:
    return type(norm).forward is _norm_forward and not has_hooks(norm) and is_ours(x) and is_ours(norm.weight)


def _input_norm(norm: Any, x: Tensor) -> Tensor:
    if _can_bypass(norm, x):
        return recomputable_norm(x, norm.weight, getattr(norm, norm.gems_eps), norm.gems_style)
    return norm(x)


def _add_and_norm(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    if _can_bypass(norm, x) and is_ours(residual):
        return model_rms_norm(x, norm.weight, getattr(norm, norm.gems_eps), norm.gems_style, residual)
    total = residual + x
    return norm(total), total


def _layer_forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args:  # their order depends on the family, and models pass keywords
        return self.gems_eager(hidden_states, *args, **kwargs)
    attended = self.self_attn(hidden_states=_input_norm(self.input_layernorm, hidden_states), **kwargs)[0]
    if self.gems_sandwich:
        attended = self.post_attention_layernorm(attended)
        normed, total = _add_and_norm(self.pre_feedforward_layernorm, attended, hidden_states)
        return total + self.post_feedforward_layernorm(self.mlp(normed))
    normed, total = _add_and_norm(self.post_attention_layernorm, attended, hidden_states)
    return total + self.mlp(normed)


class RMSNormKernel(ModuleKernel):
    type = KernelType.RMSNORM

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        if not module.__class__.__name__.endswith(("RMSNorm", "DecoderLayer")):
            return None
        is_norm = module.__class__.__name__.endswith("RMSNorm")
        family = recognise(module, _NORM_NAMES if is_norm else _LAYER_NAMES)
        if isinstance(family, str):
            return family
        if not is_norm:
            return dict(forward=_layer_forward, gems_sandwich=family.sandwich)
        eps = "eps" if family.norm_style == "gemma" else "variance_epsilon"
        return dict(forward=_norm_forward, gems_style=family.norm_style, gems_eps=eps)
