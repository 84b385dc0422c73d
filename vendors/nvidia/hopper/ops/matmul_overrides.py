"""On Hopper, products and convolutions keep their generic planners and give them other kernels."""

from __future__ import annotations

import functools
import inspect

from flag_gems.runtime.declare import DECLARED, override
from flag_gems.runtime.registry import REGISTRY, split_key
from flag_gems.vendors.nvidia.hopper.ops.grouped_mm import multiply_groups
from flag_gems.vendors.nvidia.hopper.ops.matmul import multiply

_KERNELS = {"multiply": multiply, "multiply_groups": multiply_groups}  # by the planners' keyword arguments


def _override(key: str) -> None:
    generic = REGISTRY.candidates(*split_key(key), None, None)[0].fn
    if kernels := {name: _KERNELS[name] for name in inspect.signature(generic).parameters if name in _KERNELS}:
        override(key, vendor="nvidia", arch="hopper")(functools.partial(generic, **kernels))


for _key, _declaration in DECLARED.items():
    if _declaration.family in ("products", "conv"):
        _override(_key)
