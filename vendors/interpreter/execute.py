"""Runs one launch in Triton's interpreter. With `patching`, `repairs` and `shortcuts`, this adapts its private API.

It needs no TRITON_INTERPRET, which would have to be set before Triton's first import and affects every Triton user.
Instead `triton.language` is patched for the length of a launch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.locks import fork_safe_lock
from flag_gems.runtime.planning.variants import Constant, Variant
from flag_gems.vendors.interpreter import libdevice, logic, patching, repairs, shortcuts

_lock = fork_safe_lock()  # the interpreter's state is global


@functools.cache
def _rewritten(fn: Callable[..., Any]) -> Callable[..., Any]:
    rewriter = interpreter.FunctionRewriter(fn)
    rewriter.ast_transformer = logic.Transformer(rewriter.ast_transformer)
    fn.__globals__.update(logic.FUNCTIONS)  # as Triton adds its own names
    return rewriter.rewrite_ast()


def _call_device_function(jit: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(jit.fn)(*args, **kwargs)


@functools.cache
def _patches() -> list[patching.Change]:
    """Finding them takes far longer than a launch."""
    patches = patching.Patches()
    patches.add(JITFunction, "__call__", _call_device_function)
    patches.add(interpreter.InterpretedFunction, "__call__", _call_device_function)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):  # methods such as x.sum()
            patches.add(tl.tensor, name, functools.partialmethod(_rewritten(member.fn)))
    repairs.apply(patches.add, _rewritten)
    shortcuts.apply(patches.add)
    libdevice.apply()
    return patches.take_off()


def _scalar(value: Any, type_name: str) -> Any:
    dtype = triton_private.triton_type(type_name)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _argument(entry: Any, parameters: Iterator[Any]) -> Any:
    if isinstance(entry, Constant):
        return triton_private.constant_value(entry.value)
    if isinstance(entry, tuple):
        return triton_private.rebuild(entry, [_argument(item, parameters) for item in entry])
    value = next(parameters)
    if not entry.startswith("tensordesc"):
        name, _, divisor = entry.partition(":")
        assert not divisor or value % int(divisor) == 0, f"{value} was promised to be a multiple of {divisor}"
        return _scalar(value, name)
    return interpreter.interpreter_semantic.make_tensor_descriptor(
        base=_scalar(value.base, "*" + entry[len("tensordesc<") : entry.index("[")]),
        shape=[_scalar(size, "i32") for size in value.shape],
        strides=[*(_scalar(stride, "i64") for stride in value.strides[:-1]), tl.constexpr(value.strides[-1])],
        block_shape=[tl.constexpr(size) for size in value.block_shape],
    )


def execute(
    variant: Variant, grid: tuple[int, ...], spans: dict[int, int] | None, *parameters: Any, poisons: bool = True
) -> None:
    """`spans` has the bytes that each pointer parameter may reach, by position. An access outside them raises.

    With `poisons`, a masked load without `other` gives NaN or -1. Users' kernels count on the zeros that NVIDIA gives.
    """
    builder = interpreter.interpreter_builder
    with interrupts.deferred(), _lock, np.errstate(all="ignore"):
        patches = _patches()
        for owner, name, value, _ in patches:
            setattr(owner, name, value)
        try:
            repairs.allow_memory(None if spans is None else _ranges(spans, parameters), poisons)
            repairs.set_debug(bool(triton_private.as_jit(variant.kernel).debug))
            remaining = iter(parameters)
            arguments = [_argument(entry, remaining) for entry in variant.signature]
            kernel = _rewritten(variant.kernel.fn)
            builder.set_grid_dim(*grid)
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                builder.set_grid_idx(x, y, z)
                kernel(*arguments)
        finally:
            patching.undo(patches)


def _ranges(spans: dict[int, int], parameters: tuple[Any, ...]) -> list[tuple[int, int]]:
    starts = {position: int(getattr(parameters[position], "base", parameters[position])) for position in spans}
    return [(starts[position], starts[position] + length) for position, length in spans.items()]
