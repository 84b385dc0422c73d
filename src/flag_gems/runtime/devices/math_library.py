"""What `libdevice` means in a kernel: a vendor's replacements over the functions of its Triton."""

from __future__ import annotations

import hashlib
import inspect
import types
from typing import Any

from flag_gems.runtime.declines import Unsupported
from flag_gems.runtime.vendor import Vendor, optional_module

# A function that is at least as exact, for a library that lacks the first.
_SUBSTITUTES = {"rint": "nearbyint", **{f"fast_{name}f": name for name in ("cos", "exp", "log", "sin", "tan")}}


class MathLibrary:
    def __init__(self, vendor: Vendor) -> None:
        self._missing = frozenset(vendor.missing_math)
        self._own = optional_module(f"{vendor.package}.maths")
        name = vendor.triton_extra_name
        self._named = optional_module(f"triton.language.extra.{name}.libdevice") if name else None
        source = inspect.getsource(self._own) if self._own else ""
        described = repr((name, sorted(self._missing), source)).encode()
        # Part of the key of Triton's cache, which does not see these choices.
        self.digest = hashlib.sha256(described).hexdigest() if source or self._missing else ""

    def over(self, backends: Any) -> types.ModuleType:
        """The module for a compiler whose own choice is `backends`, if it has one. A missing function declines."""

        def find(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            for each in (name, _SUBSTITUTES.get(name, name)):
                library = None if each in self._missing else self._named or backends
                for module in (self._own, library):
                    if hasattr(module, each):
                        return getattr(module, each)
            raise Unsupported(f"the math function {name}")

        module = types.ModuleType("flag_gems_libdevice")
        module.__getattr__ = find  # type: ignore[method-assign]
        return module
