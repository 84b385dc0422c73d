"""Gives one module other methods, by making it an instance of a subclass that has the same name.

Unlike a bound method stored on the instance, that survives `copy.deepcopy`, pickling and `DataParallel`, and makes no
reference cycle that would keep the parameters alive.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from flag_gems.models import old_pickles
from flag_gems.models.functions import (
    Function,
    can_edit,
    edited,
    entry_of,
    globals_of,
    methods_used,
    with_globals,
    with_own_code,
)
from flag_gems.models.origins import is_stock
from flag_gems.runtime import device
from flag_gems.runtime.adapters.torch_private import constant_for_compiler, has_hooks, is_transforming, registered_in
from flag_gems.runtime.configs.unmeasured import UNMEASURED, stays_with_stock
from flag_gems.runtime.dispatch.slots import load_kernels
from flag_gems.runtime.observe import record
from flag_gems.runtime.observe.counters import tally

Patch = dict[str, Any]
_Patches = tuple[tuple[Hashable, tuple[tuple[str, Any], ...]], ...]  # by who made them

_LINEAR = nn.Linear.forward if is_stock(nn.Linear.forward) else None
_ON_DEVICE = f"is_{device.name}"


@dataclass(frozen=True)
class Swap:
    """In a patch, under the name of a global: the module's methods see `make(value)` for it."""

    make: Function


@dataclass(frozen=True)
class Rewrite:
    """In a patch, under the name of a method: the module has `edit(method)` for it, inside the method's decorators."""

    edit: Function


def parts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The named modules, and the attention processors of diffusers."""
    for name, module in model.named_modules():
        yield name, module
        processor = vars(module).get("processor")
        if callable(processor) and type(type(processor).__call__) is FunctionType:
            yield f"{name}.processor".lstrip("."), processor


def original_class(module: Any) -> Any:
    """The class without our patches. A wrapper such as `fully_shard` may have subclassed the class that we made."""
    return getattr(type(module), "gems_base", type(module))


def is_opaque(module: Any) -> bool:
    """Whether we must neither inspect nor copy it: TorchScript, a lazy module without weights yet, or a module whose
    finaliser would run for the copy."""
    is_unbuilt = isinstance(module, nn.Module) and any(map(is_lazy, registered_in(module).values()))
    return is_unbuilt or isinstance(module, torch.jit.ScriptModule) or hasattr(type(module), "__del__")


def _patches(module: Any) -> _Patches:
    return getattr(type(module), "gems_patches", ())


def is_patched(module: Any, owner: Hashable) -> bool:
    return owner in dict(_patches(module))


def globals_used(module: Any) -> dict[str, Any]:
    """The globals that a `Swap` can reach: those of the module's `forward`, and of the methods that it calls."""
    methods = filter(can_edit, methods_used(original_class(module)).values())
    return {name: value for method in methods for name, value in globals_of(method).items()}


def has_foreign_forward(module: Any) -> bool:
    """Whether a call never reaches the `forward` of its class. Accelerate's hooks do reach it."""
    cls, stored = type(module), vars(module)
    if "forward" in stored and not any(_is_method(each, module, cls.forward) for each in stored.values()):
        return True
    ours = next((each for each in cls.__mro__ if "gems_base" in vars(each)), cls)
    return getattr(cls, entry_of(cls)) is not getattr(ours, entry_of(cls))


def _is_method(value: Any, module: Any, function: Any) -> bool:
    return type(value) is MethodType and value.__self__ is module and value.__func__ is function


def patch(module: Any, owner: Hashable, attributes: Patch) -> None:
    """Give the module these class attributes, which must be hashable and can be pickled.

    `gems_forward(self, own, *args, **kwargs)` replaces `forward`, where `own(self, ...)` is the former one. See also
    `Swap` and `Rewrite`.
    """
    patches = {**dict(_patches(module)), owner: tuple(attributes.items())}
    _set_class(module, _subclass(original_class(module), tuple(patches.items())))


def unpatch(module: Any) -> None:
    if _patches(module):
        _set_class(module, original_class(module))


def _replace_ours(cls: Any, new: Any) -> Any:
    if "gems_base" in vars(cls) or not hasattr(cls, "gems_base"):
        return new
    bases = tuple(_replace_ours(each, new) if hasattr(each, "gems_base") else each for each in cls.__bases__)
    return type(cls)(cls.__name__, bases, dict(vars(cls)))


def _set_class(module: Any, new: Any) -> None:
    former = getattr(type(module), "forward", None)
    module.__class__ = _replace_ours(type(module), new)
    for name, value in list(vars(module).items()):  # a wrapper such as Accelerate's keeps the method that it found
        if _is_method(value, module, former):
            vars(module)[name] = MethodType(type(module).forward, module)


def _subclass(base: Any, patches: _Patches) -> Any:
    methods = methods_used(base)
    swaps = {name for _, attributes in patches for name, value in attributes if isinstance(value, Swap)}
    swapped = [id(inspect.unwrap(each).__globals__.get(name)) for each in methods.values() for name in sorted(swaps)]
    return _make_subclass(base, patches, getattr(base, entry_of(base)), (*methods.values(), *swapped))


@functools.cache
def _make_subclass(base: Any, patches: _Patches, original: Any, *identities: Hashable) -> Any:
    """Once somebody replaces a method or a swapped global, `identities` differ, and later patches build on theirs."""

    def reduce(module: Any, protocol: int) -> Any:
        return _restore, (base, patches), getattr(module, "__getstate__", lambda: vars(module))()

    items = [item for _, attributes in patches for item in attributes]
    namespace = {name: value for name, value in items if not isinstance(value, (Swap, Rewrite))}
    swaps = [(name, value.make) for name, value in items if isinstance(value, Swap)]
    makers = {name: functools.partial(_in_turn, [make for key, make in swaps if key == name]) for name, _ in swaps}
    entry = entry_of(base)
    for name, method in {**methods_used(base), entry: original}.items():
        ours = method
        for key, value in items:
            if key == name and isinstance(value, Rewrite):
                ours = edited(ours, value.edit)
        if makers and can_edit(method) and makers.keys() & globals_of(method):
            ours = edited(ours, functools.partial(with_globals, makers=makers))
        for key, value in items:
            if key == "gems_forward" and name == entry:
                ours = _around(ours, value)
        if ours is not method:
            namespace.setdefault(name, _until_replaced(base, name, method, ours))
    namespace.update(gems_base=base, gems_patches=patches, __reduce_ex__=reduce, __prepare_scriptable__=_scriptable)
    namespace.update(gems_entry=namespace.get(entry, original))
    namespace.update(__module__=base.__module__, __qualname__=base.__qualname__, __doc__=base.__doc__)
    return type(base)(base.__name__, (base,), namespace)


def _in_turn(makers: list[Function], value: Any) -> Any:
    """Several kernels may swap one global. Each wraps what the earlier ones made."""
    return functools.reduce(lambda made, make: make(made), makers, value)


def _scriptable(module: Any) -> Any:
    """`torch.jit.script` compiles source code. It gets a twin with the original class and the same parameters."""
    twin = object.__new__(original_class(module))
    vars(twin).update(vars(module), _modules=dict(vars(module)["_modules"]))
    return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin


def _around(own: Function, replacement: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, own, *args, **kwargs)

    return with_own_code(forward)


def _until_replaced(base: Any, name: str, original: Function, ours: Function) -> Function:
    """It has the original's signature, from which `Trainer` and `generate` read which arguments to pass."""

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        present = getattr(base, name)
        return (ours if present is original else present)(self, *args, **kwargs)

    return with_own_code(method)


def _restore(base: Any, patches: _Patches) -> nn.Module:
    """Unpickling may be this process's first use of the library, on a machine with no accelerator."""
    load_kernels()
    return object.__new__(base if device.vendor_name is None else _subclass(base, patches))


def __getattr__(name: str) -> Any:
    if name != "_new_instance":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return old_pickles.restorer()


def is_ours(tensor: Any) -> bool:
    """Whether fused ops take it. A model may have moved to another device, or hold sharded or quantised tensors."""
    is_plain = type(tensor) is torch.Tensor or type(tensor) is nn.Parameter
    return is_plain and getattr(tensor, _ON_DEVICE) and not is_transforming() and not torch.jit.is_tracing()


@constant_for_compiler
def is_unmeasured(key: str, kind: str, on: torch.device) -> bool:
    """Whether the model's own code must do the work of the compute-bound op `key`. If so, `stats()` says why."""
    stays = stays_with_stock(kind, on)
    if stays:
        record.count(tally(key, UNMEASURED))
    return stays


def runs_only_ours(module: Any) -> bool:
    """Whether calling a patched module runs the `forward` that we gave it, and no more."""
    cls = type(module)
    return cls.forward is cls.gems_entry and cls.__call__ is nn.Module.__call__ and not has_hooks(module)


def is_plain_linear(module: Any) -> bool:
    """Whether calling it is `linear(x, weight, bias)` and no more. An adapter or a hook may be added at any time."""
    return (
        type(module) is nn.Linear and nn.Linear.forward is _LINEAR and not has_hooks(module) and is_ours(module.weight)
    )
