"""Opens a whole model that was pickled by release 0.1.0 after `apply_kernels`. It comes back without kernels."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from flag_gems.runtime.observe import notices

# The pickle refers to these functions of that release, so they must resolve. None of them is called.
_FUNCTIONS = {
    "attention": "_forward",
    "causal_loss": "_forward",
    "mlp": "_forward",
    "moe": "_forward",
    "norms": "_layer_forward",
}


def restorer() -> Callable[..., nn.Module]:
    """What such a pickle calls `patching._new_instance`, which it looks up before any of `_FUNCTIONS`."""
    sys.modules.setdefault(f"{__package__}.causal_loss", ModuleType("causal_loss"))
    for module, name in _FUNCTIONS.items():
        vars(importlib.import_module(f"{__package__}.{module}")).setdefault(name, None)
    return _without_kernels


def _without_kernels(base: Any, patches: Any) -> nn.Module:
    notices.warn_once("old pickle", "this model was saved by flag_gems 0.1.0: call apply_kernels(model) again")
    return object.__new__(base)
