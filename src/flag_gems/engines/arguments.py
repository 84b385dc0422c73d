"""Types for the fields of a NamedTuple that a planner passes to a kernel."""

from collections.abc import Callable
from typing import Any

from flag_gems.runtime.planning.operands import Int64, Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant

Pointer = TensorSpec | Opaque
Integer = int | Opaque | Multiple | Int64 | Constant
Integers = tuple[Integer, ...] | Opaque  # a shape, or strides
DeviceFunction = Callable[..., Any]  # a `@triton.jit` function
