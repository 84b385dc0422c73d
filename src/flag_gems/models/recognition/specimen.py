"""A weightless snapshot of all that a module's or a function's code can read, and the guard that it still holds."""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Hashable, MutableMapping, MutableSequence
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from flag_gems.models.functions import globals_of
from flag_gems.models.patching import is_opaque, original_class
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.words import AUTOCAST, MOST_WORDS, check_pure, strings_of, words_of
from flag_gems.runtime.adapters.torch_private import constant_for_compiler, has_hooks, registered_in
from flag_gems.runtime.concurrency import interrupts

_VALUES = (type(None), int, float, str, torch.dtype, torch.device, enum.Enum)
# Their functions are not looked into. The trace sees what they do to tensors.
_LIBRARIES = re.compile(r"torch(?!\.nn\.modules)\b|(transformers|diffusers)\.utils")
_MISSING = object()

SPECIMENS: dict[str, Specimen] = {}  # not by an int, which torch.compile makes symbolic once it has seen two
_KNOWN: dict[Hashable, list[Specimen]] = {}


def _is_value(value: Any) -> bool:
    return isinstance(value, _VALUES) or (isinstance(value, tuple) and all(map(_is_value, value)))


def _is_comparable(value: Any) -> bool:
    if type(value) in (list, dict):
        return all(map(_is_comparable, value.values() if isinstance(value, dict) else value))
    return _is_value(value) or type(value) in (FunctionType, BuiltinFunctionType)


def _is_inlined(child: nn.Module) -> bool:
    """An activation is traced with its parent. A child with state of its own, or dropout, is a leaf."""
    is_leaf = isinstance(child, Leaf) or is_opaque(child) or type(child).__name__.startswith("Dropout")
    return not (is_leaf or registered_in(child))


class Leaf(nn.Module):
    """Stands for a child in a trace, which sets `answer`."""

    answer: Callable[..., Any]

    def __init__(self, child: Any) -> None:
        super().__init__()
        self.widths = widths_of(child)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.answer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unrecognised(f"it reads {name} of a child")


def widths_of(child: Any) -> tuple[int | None, int | None]:
    """The lengths of a row of its input and of its result, where it tells them."""
    if isinstance(child, Leaf):
        return child.widths
    found = [
        next((getattr(child, name) for name in names if isinstance(getattr(child, name, None), int)), None)
        for names in (("in_features", "nx"), ("out_features", "nf"))
    ]
    return found[0], found[1]


class Specimen:
    """Modules that agree in all that their code reads share one, and with it their traces. See `specimen_of`."""

    def __init__(self, target: Any, method: str) -> None:
        self.method = method
        self.words: set[str] = set()
        self._strings: set[str] = set()
        self._has_containers = False
        self._shared: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # attributes of classes and global objects
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._attributes: dict[str, Any] = {}  # by their path from the module
        self._absent: list[tuple[str, str]] = []
        self.inlined: dict[str, type] = {}  # the children that a trace enters
        self.leaves: dict[str, tuple[int | None, int | None]] = {}  # each one's input and output width
        self._followed: set[int] = set()
        self.tensors: dict[str, tuple[int, ...]] = {}  # the shapes of those that it reads, by name
        self.is_module = isinstance(target, nn.Module)
        size = -1
        while size != len(self.words):  # each round may find code that names more attributes
            size = len(self.words)
            self._followed.clear()
            self._absent.clear()
            self.blank = self._copy_module(target, "") if self.is_module else self._follow(target)
        self._readers = tuple([(tuple(path.split(".")), value) for path, value in self._attributes.items()])
        self._unset = frozenset({method, *self.words} - {"forward", *vars(self.blank)} if self.is_module else ())
        self._children = tuple([(tuple(path.split(".")), cls) for path, cls in self.inlined.items()])
        self.asks_for_autocast = bool(self.words & AUTOCAST)
        self._scopes = tuple(self._globals.values())
        self._holders = tuple(self._shared.values())
        self.verdicts: dict[Hashable, Any] = {}
        self.name = str(id(self))
        SPECIMENS[self.name] = self

    def __reduce__(self) -> Any:
        return specimen_of, (self.blank, self.method)

    def __deepcopy__(self, memo: Any) -> Specimen:
        return self

    def _follow(self, value: Any) -> Any:
        """Notes what a function, or an object that the code can reach without the module, refers to."""
        inner = getattr(value, "__func__", None) or (value.fget if isinstance(value, property) else value)
        if _is_value(inner) or id(inner) in self._followed or len(self.words) > MOST_WORDS:
            return value
        self._has_containers |= isinstance(inner, (MutableMapping, MutableSequence))
        self._followed.add(id(inner))
        if isinstance(inner, functools.partial):
            self._follow(inner.func)
        elif isinstance(inner, FunctionType):
            self._follow_function(inner)
        elif isinstance(inner, nn.Module) and not isinstance(inner, torch.jit.ScriptModule):
            self._follow(type(inner).forward)
        elif isinstance(inner, ModuleType):
            if inner.__name__.partition(".")[0] not in ("torch", "numpy", *sys.stdlib_module_names):
                self._follow_attributes(inner, vars(inner))
        elif not isinstance(inner, Tensor) and type(inner).__module__ != "logging":
            self._follow_attributes(inner, self.words if hasattr(inner, "__dict__") else ())
        return value

    def _follow_attributes(self, holder: Any, names: Any) -> None:
        for name in sorted(self.words.intersection(names)):
            self._follow_attribute(holder, name)

    def _follow_attribute(self, holder: Any, name: str) -> None:
        value = inspect.getattr_static(holder, name, _MISSING)
        if (_is_value(value) or isinstance(value, FunctionType)) and getattr(holder, name) is value:
            self._shared[id(holder), name] = (holder, name, value)
        if value is not _MISSING and value is not vars(nn.Module).get(name):
            self._follow(value)

    def _follow_function(self, function: Any) -> None:
        if not _LIBRARIES.match(function.__globals__.get("__name__", "")):
            self.words |= words_of(function.__code__)
            self._strings |= strings_of(function.__code__)
            for name, value in ({} if hasattr(function, "__wrapped__") else globals_of(function)).items():
                if not isinstance(value, ModuleType):
                    kept = copy.copy(value) if _is_comparable(value) else value
                    self._globals[id(function.__globals__), name] = (function.__globals__, name, kept)
                self._follow(value)
        for cell in function.__closure__ or ():
            if cell != CellType():
                self._follow(cell.cell_contents)

    def _copy_module(self, module: nn.Module, path: str) -> nn.Module:
        cls = original_class(module)
        entry = "forward" if path else self.method
        bases = [each for each in cls.__mro__ if each not in (nn.Module, object)]
        self._follow_attribute(cls, entry)
        for base in bases:  # `super()` reaches methods that the class hides
            self._follow_attributes(base, vars(base))
        self._follow_attributes(cls, [name for base in bases for name in vars(base)])
        blank = object.__new__(cls)
        nn.Module.__init__(blank)
        own = _own_attributes(module)
        for name in sorted(self.words - vars(blank).keys() - {"forward"}):
            value = own.get(name)
            if inspect.ismethod(value) and value.__self__ is module:  # as some of transformers' activations keep
                vars(blank)[name] = MethodType(self._copy(value.__func__, f"{path}{name}.__func__"), blank)
            elif name in own or (not hasattr(cls, name) and _has(module, name)):
                vars(blank)[name] = self._copy(getattr(module, name), path + name)
            elif not hasattr(cls, name):
                self._absent.append((path, name))
                self._note_missing(path, {name})
        return blank

    def _copy(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            self.tensors[path] = tuple(value.shape)
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        if isinstance(value, nn.Module):
            if not _is_inlined(value):
                self.leaves[path] = widths_of(value)
                return Leaf(value)
            self.inlined[path] = original_class(value)
            return self._copy_module(value, f"{path}.")
        if isinstance(value, functools.partial) and _is_comparable([value.func, value.args, value.keywords]):
            # No two partials are equal, but their parts are.
            parts = [self._copy(getattr(value, name), f"{path}.{name}") for name in ("func", "args", "keywords")]
            return functools.partial(parts[0], *parts[1], **parts[2])
        self._has_containers |= isinstance(value, (MutableMapping, MutableSequence))
        if _is_comparable(value):
            self._attributes[path] = copy.copy(value) if type(value) in (list, dict) else self._follow(value)
            return self._attributes[path]
        if path.count(".") > 3:
            return None
        names = [name for name in sorted(self.words) if not name.startswith("__") and _has(value, name)]
        self._note_missing(f"{path}.", self.words.difference(names))
        return SimpleNamespace(**{name: self._copy(getattr(value, name), f"{path}.{name}") for name in names})

    def _note_missing(self, path: str, names: set[str]) -> None:
        """The code may ask whether these exist."""
        if self.words & {"getattr", "hasattr"}:
            self._attributes.update({path + name: _MISSING for name in sorted(names & self._strings)})

    def holds(self, module: Any = None, heeds_hooks: bool = True) -> bool:
        """Whether nothing that the code reads has changed, apart from tensors and leaves. Cheap enough for a call."""
        if not _scopes_hold(self.name):
            return False
        if not self.is_module:
            return True
        for path, cls in self._children:
            child = _read(module, path)
            if original_class(child) is not cls or (heeds_hooks and has_hooks(child)):
                return False
        for path, value in self._readers:
            now = _read(module, path)
            if type(now) is not type(value) or now != value:
                return False
        return is_compiling() or self._unset.isdisjoint(vars(module))

    def _describes(self, module: Any) -> bool:
        if not self.is_module:
            return self.holds()
        try:
            tensors = {path: getattr(operator.attrgetter(path)(module), "shape", None) for path in self.tensors}
            leaves = {path: operator.attrgetter(path)(module) for path in self.leaves}
            if tensors != self.tensors or not self.holds(module, heeds_hooks=False):
                return False
        except AttributeError:
            return False
        if any(not isinstance(each, nn.Module) or _is_inlined(each) for each in leaves.values()):
            return False
        holders = {"": module, **{f"{path}.": operator.attrgetter(path)(module) for path in self.inlined}}
        present = {path: _own_attributes(each) for path, each in holders.items()}
        is_alike = all(widths_of(each) == self.leaves[path] for path, each in leaves.items())
        return is_alike and not any(name in present[path] for path, name in self._absent)

    def check_pure(self, follows_loops: bool = False) -> None:
        harmless = {"range", *["append"] * (not self._has_containers)} if follows_loops else set()
        check_pure(self.words - harmless, bool(self.leaves), self._has_containers)


def _has(holder: Any, name: str) -> bool:
    """We ask for names that the code may never read. The `__getattr__` of diffusers raises `KeyError` for some."""
    try:
        return hasattr(holder, name)
    except Exception:
        return False


def _read(holder: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        holder = getattr(holder, name, _MISSING)
    return holder


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), **registered_in(module)}


@constant_for_compiler
def _scopes_hold(specimen_name: str) -> bool:
    specimen = SPECIMENS[specimen_name]
    for scope, name, value in specimen._scopes:
        now = scope.get(name)
        if now is not value and not (_is_comparable(now) and type(now) is type(value) and now == value):
            return False
    for holder, name, value in specimen._holders:
        if getattr(holder, name, None) is not value:
            return False
    return True


def specimen_of(target: Any, method: str = "forward") -> Specimen:
    """The specimen of a module, patched or not, or of a function."""
    known = _KNOWN.setdefault((original_class(target) if isinstance(target, nn.Module) else target, method), [])
    found = next((each for each in reversed(known) if each._describes(target)), None)
    if found is None:
        with interrupts.deferred():  # `_has` catches every exception
            known.append(found := Specimen(target, method))
    return found
