"""Applies the kernels to each model that a program loads: `flag-gems run --kernels`."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from flag_gems.integrations.imports import after_import
from flag_gems.models import KernelType
from flag_gems.runtime import device
from flag_gems.runtime.dispatch.slots import KERNEL_REGISTRY

_LOADERS = {  # a class and those of its class methods that return a model
    "transformers.modeling_utils": ("PreTrainedModel", "from_pretrained", "_from_config"),
    "diffusers.models.modeling_utils": ("ModelMixin", "from_pretrained"),
}
_inside = threading.local()
_DONE: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def apply_before_placement(model: nn.Module, kinds: Collection[KernelType] = tuple(KernelType)) -> nn.Module:
    """`apply_kernels` for a model that a trainer will move to the accelerator. Until then it runs its own code."""
    for kind in KernelType:
        kernel = KERNEL_REGISTRY.get_kernel(kind, device.name)
        if kind in kinds and kernel is not None and kernel.fits(model):
            model = kernel.apply(model)
    return model


def _then_apply(function: Callable[..., Any], model_of: Callable[..., nn.Module | None]) -> Callable[..., Any]:
    """Only the outermost call counts: loading a model also builds and moves its parts."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(_inside, "call", False):
            return function(*args, **kwargs)
        _inside.call = True
        try:
            result = function(*args, **kwargs)
            model = model_of(result, *args)
            if model is not None:
                _DONE.update(apply_before_placement(model).modules())
            return result
        finally:
            _inside.call = False

    return wrapper


def _loaded(result: Any, *args: Any) -> nn.Module:
    return result[0] if isinstance(result, tuple) else result  # with `output_loading_info`


def _arrived(model: nn.Module, *args: Any) -> nn.Module | None:
    """Offloading moves the same modules again and again."""
    is_new = model not in _DONE and not isinstance(model, torch.jit.ScriptModule)
    return model if is_new and any(each.device.type == device.name for each in model.parameters()) else None


def _wrap_loaders(module: Any) -> None:
    name, *methods = _LOADERS[module.__name__]
    cls = getattr(module, name)
    for method in methods:
        setattr(cls, method, classmethod(_then_apply(getattr(cls, method).__func__, _loaded)))


def _wrap_adapters(module: Any) -> None:
    tuner = module.BaseTuner
    tuner.inject_adapter = _then_apply(tuner.inject_adapter, lambda _, self, *args: self.model)


@functools.cache
def apply_to_loaded_models() -> None:
    """To what transformers and diffusers load, again once PEFT has added adapters, and to any module that is moved."""
    for name in _LOADERS:
        after_import(name, _wrap_loaders)
    after_import("peft.tuners.tuners_utils", _wrap_adapters)
    for name in {"to", device.name} & vars(nn.Module).keys():
        setattr(nn.Module, name, _then_apply(getattr(nn.Module, name), _arrived))
