"""The aten ops, by family. Each op's direct call is an attribute here and on `flag_gems`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_SPELLED_OUT: dict[str, Callable[..., Any]] = {}


def direct(name: str) -> Callable[[F], F]:
    """Make the decorated function the direct call `name`, where its signature is not the aten op's."""
    return lambda fn: _SPELLED_OUT.setdefault(name, fn)  # type: ignore[return-value]


def function(name: str) -> Callable[..., Any] | None:
    from flag_gems.runtime.dispatch.direct import direct_call

    derived = direct_call(name)  # loads the ops
    return _SPELLED_OUT.get(name, derived)


def __getattr__(name: str) -> Any:
    is_family = any(module.name == name for module in pkgutil.iter_modules(__path__))
    found = None if name.startswith("__") or is_family else function(name)
    if found is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return found
