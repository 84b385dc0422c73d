"""Remembers the types that Triton's interpreter would work out again for every operation, at 40% of its time."""

from __future__ import annotations

import operator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from flag_gems.vendors.interpreter.patching import FIRST_OPERAND, SEMANTIC
from flag_gems.vendors.interpreter.repairs import Patch


def apply(patch: Patch) -> None:
    """A type's name identifies it, and hashes far faster."""
    init_block, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_type, broadcast = interpreter._get_np_dtype, SEMANTIC.broadcast_impl_value
    blocks: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_types: dict[str, Any] = {}

    def make_block(self: Any, element: Any, shape: Any) -> None:
        key = element.name, tuple(map(operator.index, shape))
        if key not in blocks:
            init_block(self, element, shape)
            blocks[key] = {**vars(self), "sizes": key[1]}
        vars(self).update(blocks[key])

    def make_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def find_numpy_type(type: Any) -> Any:
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def broadcast_if_needed(*args: Any) -> tuple[Any, Any]:
        a, b = args[FIRST_OPERAND], args[FIRST_OPERAND + 1]
        return (a, b) if getattr(a.type, "sizes", 0) == getattr(b.type, "sizes", 1) else broadcast(*args)

    def equal(self: Any, other: Any) -> bool:
        return self.name == other.name if isinstance(other, tl.dtype) else equal_otherwise(self, other)

    equal_otherwise = tl.dtype.__eq__
    patch(tl.block_type, "__init__", make_block)
    patch(tl.block_type, "to_ir", lambda self, builder: self)
    patch(tl.tensor, "__init__", make_tensor)
    patch(tl.dtype, "__eq__", equal)
    patch(interpreter, "_get_np_dtype", find_numpy_type)
    patch(SEMANTIC, "broadcast_impl_value", broadcast_if_needed)
