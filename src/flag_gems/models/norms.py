"""The norm kernel: each norm becomes one op, which takes in the residual add before it or the modulation after it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.normalization.gated import gated_rms_norm
from flag_gems.fused.normalization.norm import norm, norm_and_input, sum_and_norm
from flag_gems.models.functions import Function, can_edit
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.mlp import mlp_and_add
from flag_gems.models.overwriting import with_copies
from flag_gems.models.patching import Patch, Rewrite, is_ours, original_class, runs_only_ours
from flag_gems.models.projections import mark_recomputable, project
from flag_gems.models.recognition.calls import match_call
from flag_gems.models.recognition.mlps import GatedMLP, mlp_of
from flag_gems.models.recognition.norms import Norm, match_norm, norm_of
from flag_gems.models.recognition.specimen import specimen_of
from flag_gems.models.rewriting import Fusions
from flag_gems.runtime.adapters.torch_private import has_hooks
from flag_gems.runtime.dispatch.reference import widened


def _match(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    found, tensors = match_call(match_norm, module.gems_norm, module, args, kwargs)
    if found is None or (found.heeds_autocast and torch.is_autocast_enabled(tensors[0].device.type)):
        return None, tensors
    if found.per_head and tensors[0].shape[-2] != getattr(module, found.weight).shape[0]:
        return None, tensors
    # The code after a norm of channels may count on its result having the input's strides.
    return found if tensors[0].stride(-1) == 1 and tensors[0].shape == tensors[-1].shape else None, tensors


def _parameters(module: Any, found: Norm) -> tuple[Any, Any]:
    weight: Any = found.weight and getattr(module, found.weight)
    bias = found.bias and getattr(module, found.bias)
    return widened(weight) + 1 if found.offset and found.style != "gemma" else weight, bias


def _run(module: Any, found: Norm, x: Tensor, second: Any = None) -> Any:
    weight, bias = _parameters(module, found)
    if found.gate:
        options = (found.eps, found.gate, not found.gates_input, found.group_size)
        return gated_rms_norm(x, second, weight, *options).to(found.dtype)
    if found.per_head:
        return norm(x.movedim(-2, 0), None, weight, bias, found.eps, found.style).movedim(0, -2).contiguous()
    result = (sum_and_norm if found.returns_sum else norm)(x, second, weight, bias, found.eps, found.style)
    if second is None and not found.transposed and not has_hooks(module):  # a hook may free the weight
        mark_recomputable(result, x, weight, bias, found.eps, found.style)
    return result


def _norm_forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    found, tensors = _match(self, args, kwargs)
    if found is None:
        return own(self, *args, **kwargs)
    if self.gems_copies and torch.is_grad_enabled():
        tensors = [each.clone() for each in tensors]
    if found.transposed and len(tensors) == 1 and tensors[0].ndim == 4 and not found.per_head:
        return _run(self, found, tensors[0].transpose(1, 2)).transpose(1, 2)
    return _run(self, found, *tensors)


def _bypass(module: Any, x: Any) -> Norm | None:
    """What a call of the child would compute, if it would do nothing else."""
    cls = type(module)
    if not hasattr(cls, "gems_norm") or cls.gems_copies or not runs_only_ours(module):
        return None
    found = _match(module, (x,), {})[0]
    return None if found is None or found.per_head or found.transposed else found


def _has_rows(x: Any) -> bool:
    return is_ours(x) and x.layout is torch.strided and not x.is_nested and x.ndim > 0 and x.stride(-1) == 1


def add_and_norm(module: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """`module(a + b)` and `a + b`."""
    if _has_rows(a) and _has_rows(b) and a.shape == b.shape:
        dtype = torch.promote_types(a.dtype, b.dtype)
        is_float = a.is_floating_point() and b.is_floating_point()
        found = _bypass(module, a if a.dtype == dtype else b) if is_float and dtype in (a.dtype, b.dtype) else None
        if found is not None:
            return sum_and_norm(a, b, *_parameters(module, found), found.eps, found.style)
    total = a + b
    return module(total), total


def norm_and_keep(module: Any, x: Any) -> tuple[Any, Any]:
    """`module(x)` and `x`."""
    trains = _has_rows(x) and x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    found = _bypass(module, x) if trains else None
    if found is None:
        return module(x), x
    options = (*_parameters(module, found), found.eps, found.style)
    normed, kept = norm_and_input(x, *options)
    mark_recomputable(normed, x, *options)
    return normed, kept


def _by_sample(factor: Any, x: Tensor) -> bool:
    if not (is_ours(factor) and factor.is_floating_point() and factor.ndim == x.ndim > 2):
        return False
    return factor.shape == (x.shape[0], *[1] * (x.ndim - 2), x.shape[-1]) and factor.dtype == x.dtype


def modulate(module: Any, x: Any, scale: Any, shift: Any) -> Any:
    """`module(x) * scale + shift`, as diffusion transformers condition each sample."""
    found = _bypass(module, x) if _has_rows(x) and _by_sample(scale, x) and _by_sample(shift, x) else None
    if found is None or found.dtype != x.dtype:
        return module(x) * scale + shift
    (weight, bias), scale, shift = _parameters(module, found), scale.flatten(1), shift.flatten(1)
    if bias is not None:
        shift = widened(bias) * scale + shift
    if weight is not None:
        scale = (widened(weight) + 1 if found.style == "gemma" else widened(weight)) * scale
    return norm(x, None, scale, shift, found.eps, "layer" if found.style == "layer" else "rms")


def _examine_parent(module: nn.Module) -> Patch | None:
    children = dict(module.named_children())
    norms = [name for name, child in children.items() if isinstance(norm_of(child), Norm)]
    linears = [name for name, child in children.items() if hasattr(child, "in_features")]
    forward = original_class(module).forward
    if not (norms or len(linears) > 1) or not can_edit(forward) or isinstance(mlp_of(module), GatedMLP):
        return None
    mlps = tuple([name for name, child in children.items() if isinstance(mlp_of(child), GatedMLP)])
    fusions = Fusions(tuple(norms), tuple(linears), add_and_norm, modulate, project, mlps, mlp_and_add, norm_and_keep)
    return dict(forward=Rewrite(fusions)) if fusions.change(forward) else None


class RMSNormKernel(ModuleKernel):
    type = KernelType.RMSNORM

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        found = norm_of(module)
        if isinstance(found, Norm):
            return dict(gems_forward=_norm_forward, gems_norm=specimen_of(module), gems_copies=False)
        return found or _examine_parent(module)

    @classmethod
    def survey(cls, model: nn.Module) -> Iterator[tuple[str, Any, Patch | str]]:
        return with_copies(model, super().survey(model), "gems_norm")
