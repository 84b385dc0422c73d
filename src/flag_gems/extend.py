"""The interface for adding an op or a vendor from another package. See docs/adding-an-op.md and adding-a-vendor.md.

Names load on first use, because a vendor's descriptor imports this module while flag_gems itself is being imported.
"""

from __future__ import annotations

import importlib
from typing import Any

_PUBLIC = {
    "runtime.declare": ("op", "override"),
    "runtime.declines": ("supported", "valid"),
    "runtime.planning.builder": ("PlanBuilder",),
    "runtime.planning.operands": ("Descriptor", "Int64", "Multiple", "Number", "Opaque", "TensorSpec"),
    "runtime.planning.dtypes": ("FLOATS", "HALVES", "INTEGERS", "NUMERIC", "REAL"),
    "runtime.dispatch.slots": ("load_kernels",),
    "engines.pointwise": ("Pointwise", "pointwise"),
    "engines.elementwise": ("map_elements",),
    "runtime.vendor": ("Detection", "Limits", "Vendor"),
    "runtime.devices.capabilities": ("Capabilities", "StockConventions"),
    "runtime.devices.driver": ("Driver", "Hardware", "TritonDriver"),
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}. It has {', '.join(__all__)}")
    value = globals()[name] = getattr(importlib.import_module(f"flag_gems.{_MODULES[name]}"), name)
    return value
