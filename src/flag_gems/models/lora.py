"""The LoRA kernel: PEFT's linear layers run fused. Their state is read at each call, and none of it is copied."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from flag_gems.fused.binding import autocast
from flag_gems.fused.lora.linear import Layer, Settings, lora_linear
from flag_gems.fused.lora.products import DTYPES
from flag_gems.models import patching
from flag_gems.models.functions import Function
from flag_gems.models.kernel import AWAITS_ADAPTER, KernelType, ModuleKernel
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import Patch, is_ours, is_plain_linear, original_class
from flag_gems.runtime.adapters.torch_private import has_hooks, is_under_dispatch_mode, registered_in
from flag_gems.runtime.dispatch.slots import load_kernels

_HOME = "peft.tuners.lora.layer"
# All that PEFT's `forward` names. Another release that names more may compute something else.
_KNOWN_NAMES = frozenset(
    "_check_forward_args pop VARIANT_KWARG_KEYS disable_adapters merged unmerge base_layer _mixed_batch_forward dtype "
    "lora_A keys active_adapters lora_B lora_dropout scaling _cast_input_dtype weight lora_variant forward to".split()
)
_DROPOUT = nn.Dropout.forward if is_stock(nn.Dropout.forward) else None


def _adapter(module: Any) -> tuple[Layer, Settings] | None:
    """What PEFT's layer computes in its present state. None if its own code must run."""
    children = registered_in(module)
    downs, ups, dropouts = (registered_in(children[each]) for each in ("lora_A", "lora_B", "lora_dropout"))
    names = [name for name in module.active_adapters if name in downs]
    if len(names) != 1 or module.disable_adapters or module.merged or names[0] in module.lora_variant:
        return None
    (name,), base = names, children["base_layer"]
    down, up, dropout, scale = downs[name], ups[name], dropouts[name], module.scaling[name]
    if not (is_plain_linear(base) and is_plain_linear(down) and is_plain_linear(up)) or has_hooks(dropout):
        return None
    is_dropout = type(dropout) is nn.Dropout and nn.Dropout.forward is _DROPOUT and not dropout.inplace
    rate = dropout.p if is_dropout and dropout.training else 0
    if not ((is_dropout or type(dropout) is nn.Identity) and 0 <= rate < 1 and isinstance(scale, (int, float))):
        return None
    a, b, casts = down.weight, up.weight, getattr(module, "cast_input_dtype_enabled", True)
    if not (casts and a.dtype is b.dtype and a.dtype in DTYPES and down.bias is None and up.bias is None):
        return None
    return Layer(base.weight, base.bias, a, b), Settings(a.shape[0], a.dtype, scale, rate)


def _bypass(module: Any) -> tuple[Layer, Settings | None] | None:
    """What a call of the module would compute, if it would do nothing else."""
    cls = type(module)
    if not hasattr(cls, "gems_lora"):
        return (Layer(module.weight, module.bias), None) if is_plain_linear(module) else None
    is_intact = cls.forward is cls.gems_entry and cls.gems_base.forward is cls.gems_entry.__wrapped__
    return _adapter(module) if is_intact and not has_hooks(module) else None


def _run(found: Sequence[tuple[Layer, Any]], x: Any, second: Any = None, activation: str | None = None) -> Any:
    """None if the modules' own code must run, which also gives PyTorch's error for an invalid call."""
    settings = {each for _, each in found} - {None}
    # A dispatch mode, as of selective checkpointing, may skip ops, and ours write to their arguments.
    if len(settings) != 1 or is_under_dispatch_mode():
        return None
    if not (is_ours(x) and x.layout is torch.strided and not x.is_nested and x.ndim and x.numel()):
        return None
    (common,), layers, device, dtype = settings, [layer for layer, _ in found], x.device, x.dtype
    if common.dropout and not x.is_contiguous():  # stock's mask follows the order in memory
        return None
    rounds = common.dtype is torch.bfloat16
    if torch.is_autocast_enabled(device.type) and dtype in DTYPES:
        dtype = torch.get_autocast_dtype(device.type)
        rounds = dtype is torch.bfloat16
        if activation and x.dtype is not dtype:
            return None
        x = x.to(dtype)
        layers = [Layer(*autocast(layer.weight, layer.bias), layer.down, layer.up) for layer in layers]
    width = x.shape[-1] // 2 if activation and second is None else x.shape[-1]
    for weight, bias, down, up in layers:
        fits = weight.dtype is dtype and weight.shape[1] == width and weight.device == device
        if not (
            fits and (bias is None or bias.dtype is dtype) and (down is None or down.device == up.device == device)
        ):
            return None
    return lora_linear(layers, common, rounds, x, second, activation) if dtype in DTYPES else None


def project(modules: Sequence[Any], x: Any, second: Any = None, activation: str | None = None) -> Any:
    """Each module applied to the input that `lora_linear` describes. None unless some have adapters, and all fuse."""
    if torch.compiler.is_compiling() or not any(hasattr(type(each), "gems_lora") for each in modules):
        return None
    found: list[Any] = [_bypass(each) for each in modules]
    return _run(found, x, second, activation) if all(found) else None


def _forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` fuses PEFT's code by itself."""
    if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
        if (found := _adapter(self)) and (results := _run([found], args[0])):
            return results[0]
    return own(self, *args, **kwargs)


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT adds an adapter by putting a layer of its own in the place of the base layer."""
    if type(child).__module__ == _HOME and getattr(getattr(child, "base_layer", None), AWAITS_ADAPTER, False):
        verdict = LoRAKernel.examine(child)
        if isinstance(verdict, dict) and not patching.has_foreign_forward(child):
            load_kernels()
            patching.patch(child, KernelType.LORA, verdict)


@functools.cache
def _watch_new_children() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


class LoRAKernel(ModuleKernel):
    type = KernelType.LORA

    @classmethod
    def examine(cls, module: Any) -> Patch | str | None:
        found = original_class(module)
        if not (hasattr(module, "lora_A") and hasattr(module, "base_layer")):
            return None
        if (found.__module__, found.__name__) != (_HOME, "Linear") or type(module.base_layer) is not nn.Linear:
            return "its base layer is no plain nn.Linear"
        is_own = getattr(found.forward, "__globals__", {}).get("__name__") == _HOME
        if not (is_own and _KNOWN_NAMES.issuperset(found.forward.__code__.co_names)):
            return "its forward differs from that of PEFT 0.22"
        if module.lora_A and all(name in module.lora_variant or module.lora_bias[name] for name in module.lora_A):
            return "its adapter has a bias, or is a variant such as DoRA"
        return dict(gems_forward=_forward, gems_lora=True)

    @classmethod
    def anticipate(cls, model: nn.Module) -> None:
        _watch_new_children()
        for module in model.modules():
            if type(module) is nn.Linear:
                vars(module)[AWAITS_ADAPTER] = True
