"""Runs a function once a module has been imported, without importing it: the script may first have to set it up."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self.name, self.then, self.is_searching = name, then, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.then)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, then: Callable[[ModuleType], object]) -> None:
        self.loader, self.then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.then(module)


def after_import(name: str, then: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


@functools.cache
def register_plugins() -> None:
    """Lets the configs of LLaMA-Factory and VeOmni name us, if the program imports one of them."""
    for trainer, plugin in (("llamafactory.v1.utils.plugin", "llamafactory"), ("veomni.ops", "veomni")):
        after_import(trainer, lambda _, name=plugin: importlib.import_module(f"{__package__}.{name}"))  # type: ignore[misc]
