"""The LoRA kernel: PEFT's linear layers run fused. Their state is read at each call, and none of it is copied."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.binding import autocast
from flag_gems.fused.lora.linear import Layer, Settings, add_adapter, lora_linear
from flag_gems.fused.lora.products import DTYPES
from flag_gems.models import patching
from flag_gems.models.functions import Function
from flag_gems.models.kernel import AWAITS_ADAPTER, KernelType, ModuleKernel
from flag_gems.models.origins import is_stock
from flag_gems.models.overwriting import COPIES, exposed_in, safe_to_keep, with_copies
from flag_gems.models.patching import Patch, is_ours, is_plain_linear, original_class, runs_only_ours
from flag_gems.runtime.adapters.torch_private import dispatch_modes, has_hooks, registered_in
from flag_gems.runtime.dispatch.slots import load_kernels

_HOME = "peft.tuners.lora."
_PLAIN = "layer.Linear.forward"
_FORWARDS = (_PLAIN, "bnb.Linear4bit.forward", "bnb.Linear8bitLt.forward")
# All that those name. A release of PEFT that names more may compute something else.
_KNOWN_NAMES = frozenset(
    "_check_forward_args pop VARIANT_KWARG_KEYS disable_adapters merged unmerge base_layer _mixed_batch_forward dtype "
    "lora_A keys active_adapters lora_B lora_dropout scaling _cast_input_dtype weight lora_variant forward to "
    "clone torch is_autocast_enabled".split()
)
_DROPOUT = nn.Dropout.forward if is_stock(nn.Dropout.forward) else None


class _Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    settings: Settings


def _adapter(module: Any) -> _Adapter | None:
    """What PEFT's layer adds to its base layer in its present state. None if its own code must run."""
    children = registered_in(module)
    downs, ups, dropouts = (registered_in(children[each]) for each in ("lora_A", "lora_B", "lora_dropout"))
    names = [name for name in module.active_adapters if name in downs]
    if len(names) != 1 or module.disable_adapters or module.merged or names[0] in module.lora_variant:
        return None
    down, up, dropout, scale = (each[names[0]] for each in (downs, ups, dropouts, module.scaling))
    if not (is_plain_linear(down) and is_plain_linear(up)) or has_hooks(dropout):
        return None
    is_dropout = type(dropout) is nn.Dropout and nn.Dropout.forward is _DROPOUT and not dropout.inplace
    rate = dropout.p if is_dropout and dropout.training else 0
    if not ((is_dropout or type(dropout) is nn.Identity) and 0 <= rate < 1 and isinstance(scale, (int, float))):
        return None
    a, b, casts = down.weight, up.weight, getattr(module, "cast_input_dtype_enabled", True)
    is_usual = casts and a.dtype is b.dtype and a.dtype in DTYPES and a.device == b.device
    if not (is_usual and a.is_contiguous() and b.is_contiguous() and down.bias is None and up.bias is None):
        return None
    return _Adapter(a, b, Settings(a.shape[0], a.dtype, scale, rate))


def _takes(x: Any, adapter: _Adapter) -> bool:
    if not (is_ours(x) and x.layout is torch.strided and not x.is_nested):
        return False
    # Another library's dispatch mode, as of selective checkpointing, may skip ops, and ours write to their arguments.
    if any(not type(each).__module__.startswith("flag_gems.") for each in dispatch_modes()):
        return False
    is_usual = x.ndim > 0 and x.numel() > 0 and x.dtype in DTYPES and x.device == adapter.down.device
    return is_usual and (x.is_contiguous() or not adapter.settings.dropout)  # stock's mask follows the memory


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _fused(bases: Sequence[Any], adapters: Sequence[Any], x: Any, second: Any = None, activation: Any = None) -> Any:
    """For plain base layers. None if the modules' own code must run, which also gives an invalid call its error."""
    first, *others = filter(None, adapters)
    if not _takes(x, first) or any(each.settings != first.settings for each in others):
        return None
    cast, layers = _autocast_dtype(x), []
    if cast and activation and x.dtype is not cast:
        return None
    dtype, width = cast or x.dtype, x.shape[-1] // 2 if activation and second is None else x.shape[-1]
    for base, adapter in zip(bases, adapters):
        weight, bias = autocast(base.weight, base.bias) if cast else (base.weight, base.bias)
        fits = weight.dtype is dtype and (bias is None or bias.dtype is dtype) and weight.shape[1] == width
        if not (fits and weight.device == x.device):
            return None
        layers.append(Layer(weight, bias, adapter.down, adapter.up) if adapter else Layer(weight, bias))
    return lora_linear(layers, first.settings, cast or first.settings.dtype, x.to(dtype), second, activation)


def _bypass(module: Any) -> tuple[nn.Module, _Adapter | None] | None:
    """The plain linear layer and the adapter that a call of the module would run, if it would do nothing else."""
    cls = type(module)
    if getattr(cls, "gems_lora", None) != _PLAIN:
        return (module, None) if is_plain_linear(module) else None
    is_intact = runs_only_ours(module) and cls.gems_base.forward is cls.gems_entry.__wrapped__
    base, adapter = module.base_layer, is_intact and _adapter(module)
    return (base, adapter) if adapter and is_plain_linear(base) else None


def is_fused(module: Any) -> bool:
    """Whether it is a LoRA layer that `project` takes in its present state."""
    return hasattr(type(module), "gems_lora") and _bypass(module) is not None


def project(modules: Sequence[Any], x: Any, second: Any = None, activation: str | None = None) -> Any:
    """Each module applied to the input that `lora_linear` describes. None unless some have adapters, and all fuse."""
    if torch.compiler.is_compiling() or not any(hasattr(type(each), "gems_lora") for each in modules):
        return None
    found: list[Any] = [_bypass(each) for each in modules]
    if not all(found):
        return None
    adapted = next(each for each in modules if hasattr(type(each), "gems_lora"))
    bases, adapters = zip(*found)
    return _fused(bases, adapters, x if activation else safe_to_keep(adapted, x), second, activation)


def _after_base(module: Any, adapter: _Adapter, x: Tensor) -> Tensor:
    """The base layer runs its own code, as it is quantised, has hooks or stores its weight in another way."""
    result, cast, (down, up, settings) = module.base_layer(x), _autocast_dtype(x), adapter
    if module.gems_lora != _PLAIN and torch.is_autocast_enabled():  # PEFT's layers for bitsandbytes then do not cast
        settings = settings._replace(dtype=x.dtype)
    if _takes(result, adapter) and result.shape == (*x.shape[:-1], up.shape[0]):
        return add_adapter(result, x.to(cast or x.dtype), down, up, settings, cast or down.dtype)
    x = nn.functional.dropout(x.to(settings.dtype), settings.dropout)
    return (result + x @ down.t() @ up.t() * settings.scale).to(result.dtype)


def _forward(self: Any, own: Function, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` fuses PEFT's code by itself."""
    adapter = len(args) == 1 and not kwargs and not torch.compiler.is_compiling() and _adapter(self)
    if adapter and is_plain_linear(base := self.base_layer):
        if results := _fused([base], [adapter], safe_to_keep(self, args[0])):
            return results[0]
    elif adapter and _takes(args[0], adapter) and args[0].shape[-1] == adapter.down.shape[1]:
        return _after_base(self, adapter, safe_to_keep(self, args[0]))
    return own(self, *args, **kwargs)


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT adds an adapter by putting a layer of its own in the place of the base layer."""
    if type(child).__module__.startswith(_HOME) and hasattr(getattr(child, "base_layer", None), AWAITS_ADAPTER):
        verdict = LoRAKernel.examine(child)
        if isinstance(verdict, dict) and not patching.has_foreign_forward(child):
            load_kernels()
            if getattr(child.base_layer, AWAITS_ADAPTER) == COPIES:
                verdict[COPIES] = True
            patching.patch(child, KernelType.LORA, verdict)


@functools.cache
def _watch_new_children() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


class LoRAKernel(ModuleKernel):
    type = KernelType.LORA

    @classmethod
    def examine(cls, module: Any) -> Patch | str | None:
        if not (hasattr(module, "lora_A") and hasattr(module, "base_layer")):
            return None
        forward = original_class(module).forward
        home = getattr(forward, "__globals__", {}).get("__name__", "")
        kind = f"{home.removeprefix(_HOME)}.{getattr(forward, '__qualname__', '')}"
        if kind not in _FORWARDS:
            return "it is not PEFT's layer for nn.Linear or bitsandbytes"
        if not (_KNOWN_NAMES.issuperset(forward.__code__.co_names) and hasattr(module, "lora_variant")):
            return "its forward differs from that of PEFT 0.22"
        if module.lora_A and all(name in module.lora_variant or module.lora_bias[name] for name in module.lora_A):
            return "its adapter has a bias, or is a variant such as DoRA"
        return dict(gems_forward=_forward, gems_lora=kind)

    @classmethod
    def survey(cls, model: nn.Module) -> Iterator[tuple[str, Any, Patch | str]]:
        return with_copies(model, super().survey(model), "gems_lora")

    @classmethod
    def anticipate(cls, model: nn.Module) -> None:
        _watch_new_children()
        exposed = exposed_in(model)
        for module in model.modules():
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # GPT-2's linear layer
                vars(module)[AWAITS_ADAPTER] = COPIES if id(module) in exposed else True
