"""Gives one module other methods, by making it an instance of a subclass that has the same name.

Unlike a bound method stored on the instance, that survives `copy.deepcopy`, pickling and `DataParallel`, and makes no
reference cycle that would keep the parameters alive.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch
from torch import nn

from flag_gems.runtime import device
from flag_gems.runtime.adapters.torch_private import constant_for_compiler, has_hooks, is_transforming
from flag_gems.runtime.configs.unmeasured import UNMEASURED, stays_with_stock
from flag_gems.runtime.dispatch.slots import load_kernels
from flag_gems.runtime.observe import record
from flag_gems.runtime.observe.counters import tally

Patch = dict[str, Any]  # class attributes, which must be hashable and can be pickled
_Patches = tuple[tuple[Hashable, tuple[tuple[str, Any], ...]], ...]  # by who made them

_ON_DEVICE = f"is_{device.name}"


def original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("gems_base", type(module))


def _patches(module: nn.Module) -> _Patches:
    return vars(type(module)).get("gems_patches", ())


def is_patched(module: nn.Module, owner: Hashable) -> bool:
    return owner in dict(getattr(type(module), "gems_patches", ()))


def inherits_patches(module: nn.Module) -> bool:
    """Whether a wrapper such as `fully_shard` has subclassed the class that we gave it."""
    return not _patches(module) and hasattr(type(module), "gems_patches")


def patch(module: nn.Module, owner: Hashable, attributes: Patch) -> None:
    """The former `forward` stays available as `gems_eager`."""
    patches = {**dict(_patches(module)), owner: tuple(attributes.items())}
    module.__class__ = _subclass(original_class(module), tuple(patches.items()))


def unpatch(module: nn.Module) -> None:
    cls: Any = type(module)
    if not hasattr(cls, "gems_patches"):
        return
    if _patches(module):
        module.__class__ = original_class(module)
    elif any("gems_base" in vars(base) for base in cls.__bases__):  # `fully_shard` has subclassed our class
        bases = tuple(vars(base).get("gems_base", base) for base in cls.__bases__)
        module.__class__ = type(cls)(cls.__name__, bases, dict(vars(cls)))
    for name, value in list(vars(module).items()):  # a wrapper such as Accelerate's keeps the method that it found
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is cls.forward:
            vars(module)[name] = MethodType(type(module).forward, module)


@functools.cache
def _subclass(base: Any, patches: _Patches) -> Any:
    def reduce(module: nn.Module, protocol: int) -> Any:
        return _new_instance, (base, patches), module.__getstate__()

    namespace = {name: value for _, attributes in patches for name, value in attributes}
    namespace.update(gems_base=base, gems_patches=patches, gems_eager=base.forward, __reduce_ex__=reduce)
    namespace.update(gems_home=base.__module__)  # a further subclass has another `__module__`
    namespace.update(__module__=base.__module__, __qualname__=base.__qualname__, __doc__=base.__doc__)
    if "gems_forward" in namespace:
        namespace["forward"] = _with_signature_of(base.forward, namespace["gems_forward"])
    return type(base)(base.__name__, (base,), namespace)


def _with_signature_of(original: Any, replacement: Any) -> Any:
    """For a whole model: `Trainer` and `generate` read from its signature which arguments to pass."""

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, original, *args, **kwargs)

    return forward


def _new_instance(base: Any, patches: _Patches) -> nn.Module:
    """Unpickling may be this process's first use of the library, on a machine with no accelerator."""
    load_kernels()
    return object.__new__(base if device.vendor_name is None else _subclass(base, patches))


def is_ours(tensor: Any) -> bool:
    """Whether fused ops take it. A model may have moved to another device, or hold sharded or quantised tensors."""
    is_plain = type(tensor) is torch.Tensor or type(tensor) is nn.Parameter
    return is_plain and getattr(tensor, _ON_DEVICE) and not is_transforming()


@constant_for_compiler
def is_unmeasured(key: str, kind: str, on: torch.device) -> bool:
    """Whether the model's own code must do the work of the compute-bound op `key`. If so, `stats()` says why."""
    stays = stays_with_stock(kind, on)
    if stays:
        record.count(tally(key, UNMEASURED))
    return stays


def is_plain_linear(module: Any) -> bool:
    """Whether calling it is `linear(x, weight, bias)` and no more. An adapter or a hook may be added at any time."""
    return type(module) is nn.Linear and not has_hooks(module) and is_ours(module.weight)
