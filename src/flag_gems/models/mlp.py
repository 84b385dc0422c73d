"""The SwiGLU kernel, which serves every gated MLP, and activations that are written out in several ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flag_gems.fused.activation import reference
from flag_gems.fused.activation.gated import gated, packed_gated
from flag_gems.fused.binding import needs_grad
from flag_gems.models.functions import Function
from flag_gems.models.fused_mlp import fused_mlp
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.overwriting import COPIES, with_copies
from flag_gems.models.patching import Patch, is_ours, runs_only_ours
from flag_gems.models.projections import project, project_gated, project_packed
from flag_gems.models.recognition.calls import match_call
from flag_gems.models.recognition.mlps import Activation, GatedMLP, match_activation, match_mlp, mlp_of, unpack
from flag_gems.models.recognition.specimen import specimen_of
from flag_gems.runtime.adapters.torch_private import has_hooks


def _product(mlp: GatedMLP, operands: list[Tensor], down: nn.Module | None) -> Tensor:
    """Of gate and up, or of the tensor that holds both, and then `down` of that."""
    is_fusable = all(is_ours(each) and each.is_floating_point() for each in operands)
    is_plain = is_fusable and mlp.limit is None
    if is_plain and mlp.packing == "gate_first" and mlp.gate_scale == 1:
        return project_packed(operands[0], mlp.activation, down) if down else packed_gated(operands[0], mlp.activation)
    gate, up = unpack(operands[0], mlp.packing) if mlp.packing else operands
    gate = gate if mlp.gate_scale == 1 else gate * mlp.gate_scale
    if is_plain and down and gate.shape == up.shape and gate.dtype == up.dtype:
        return project_gated(gate, up, mlp.activation, down)
    product = (gated if is_fusable else reference.gated)(gate, up, mlp.activation, mlp.limit)
    return down(product) if down else product


def _in_epilogues(module: Any, mlp: GatedMLP, x: Tensor, down: Any, residual: Tensor | None = None) -> Tensor | None:
    is_plain = mlp.packing in (None, "gate_first") and mlp.limit is None and mlp.gate_scale == 1
    if not (is_plain and down and mlp.gate and mlp.up):
        return None
    layers = [getattr(module, name) for name in dict.fromkeys((mlp.gate, mlp.up))]
    if hasattr(type(module), COPIES) and x.requires_grad and not needs_grad(*layers[0].parameters()):
        return None
    return fused_mlp(x, layers, mlp.activation, down, residual)


def _through_down(module: Any, mlp: GatedMLP, x: Tensor, down: nn.Module | None) -> Tensor:
    if (y := _in_epilogues(module, mlp, x, down)) is not None:
        return y
    if mlp.gate is None:
        operands = [x]
    elif mlp.packing:
        operands = [getattr(module, mlp.gate)(x)]
    else:
        operands = project(x, *[getattr(module, name) for name in mlp.projections])
        operands = operands if mlp.projections[0] == mlp.gate else operands[::-1]
    return _product(mlp, operands, down)


def run_mlp(module: Any, mlp: GatedMLP, x: Tensor) -> Tensor:
    has_down = bool(mlp.tail) and mlp.tail[0][0] == "child"
    y = _through_down(module, mlp, x, getattr(module, mlp.tail[0][1]) if has_down else None)
    for kind, value in mlp.tail[1:] if has_down else mlp.tail:
        y = getattr(module, value)(y) if kind == "child" else y * value if kind == "scale" else F.dropout(y, value)
    return y


def mlp_and_add(module: Any, x: Any, residual: Any) -> Any:
    """`residual + module(x)`."""
    is_direct = hasattr(type(module), "gems_mlp") and runs_only_ours(module)
    if is_direct and is_ours(x) and is_ours(residual) and not torch.compiler.is_compiling():
        mlp = match_call(match_mlp, module.gems_mlp, module, (x,), {})[0]
        if mlp and [kind for kind, _ in mlp.tail] == ["child"] and _are_alike(x, residual):
            if (y := _in_epilogues(module, mlp, x, getattr(module, mlp.tail[0][1]), residual)) is not None:
                return y
    return residual + module(x)


def _are_alike(x: Tensor, other: Tensor) -> bool:
    is_dense = other.layout is torch.strided and not other.is_nested and other.is_contiguous()
    return is_dense and (other.shape, other.dtype, other.device) == (x.shape, x.dtype, x.device)


def _mlp_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    mlp, tensors = match_call(match_mlp, self.gems_mlp, self, args, kwargs)
    return own(self, *args, **kwargs) if mlp is None else run_mlp(self, mlp, tensors[0])


def _activation_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    activation, tensors = match_call(match_activation, self.gems_mlp, self, args, kwargs)
    if activation is None or (activation.heeds_autocast and torch.is_autocast_enabled(tensors[0].device.type)):
        return own(self, *args, **kwargs)
    x = tensors[0]
    if activation.name != "relu_squared":
        return reference.ACTIVATIONS[activation.name](x)
    return gated(x, x, "relu", None) if x.is_contiguous() else own(self, *args, **kwargs)


class SwiGLUKernel(ModuleKernel):
    type = KernelType.SWIGLU

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        found = mlp_of(module)
        if not isinstance(found, (GatedMLP, Activation)):
            return found
        specimen = specimen_of(module)
        if any(has_hooks(module.get_submodule(path)) for path in specimen.inlined):
            return "its activation has hooks"
        return dict(
            gems_forward=_mlp_forward if isinstance(found, GatedMLP) else _activation_forward, gems_mlp=specimen
        )

    @classmethod
    def survey(cls, model: nn.Module) -> Iterator[tuple[str, Any, Patch | str]]:
        return with_copies(model, super().survey(model), "gems_mlp")
