"""The aten ops, by family. Each op's direct call is an attribute here and on `flag_gems`."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable
from typing import Any, TypeVar

from flag_gems.runtime.dispatch.left_out import ADVICE, no_such_name

F = TypeVar("F", bound=Callable[..., Any])

_OPERATOR = re.compile(r"__i?(and|or|xor|[lr]shift)__")
_SPELLED_OUT: dict[str, Callable[..., Any]] = {}


def direct(name: str) -> Callable[[F], F]:
    """Make the decorated function the direct call `name`, where its signature is not the aten op's."""
    return lambda fn: _SPELLED_OUT.setdefault(name, fn)  # type: ignore[return-value]


def function(name: str) -> Callable[..., Any] | None:
    from flag_gems.runtime.dispatch.direct import direct_call

    if name in ADVICE or (name.startswith("__") and not _OPERATOR.fullmatch(name)):
        return None
    derived = direct_call(name)  # loads the ops
    return _SPELLED_OUT.get(name, derived)


def __getattr__(name: str) -> Any:
    fused = importlib.import_module("flag_gems.fused")  # FlagGems keeps some of these among its ops
    found = None
    if not any(module.name == name for module in pkgutil.iter_modules(__path__)):
        found = getattr(fused, name) if name in fused.__all__ else function(name)
    if found is None:
        raise no_such_name(__name__, name)
    globals()[name] = found
    return found
