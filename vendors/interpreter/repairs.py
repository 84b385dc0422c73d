"""Makes Triton's interpreter compute what compiled code computes, and stop at a stray memory access."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from flag_gems.runtime.adapters import triton_backports, triton_private
from flag_gems.vendors.interpreter import narrow_floats
from flag_gems.vendors.interpreter.patching import FIRST_OPERAND, SEMANTIC

Patch = Callable[[Any, str, Any], None]

_allowed: list[tuple[int, int]] | None = None
_poisons = True
_OPTIONS = {
    debug: dataclasses.replace(interpreter.interpreter_builder.options, debug=debug, sanitize_overflow=False)
    for debug in (False, True)
}


def allow_memory(ranges: list[tuple[int, int]] | None, poisons: bool) -> None:
    global _allowed, _poisons
    _allowed, _poisons = ranges, poisons


def set_debug(debug: bool) -> None:
    """As in compiled code, `tl.device_assert` is checked only in a kernel with `debug=True`."""
    interpreter.interpreter_builder.options = _OPTIONS[debug]


def _check_access(pointers: Any, mask: Any, slack: int) -> None:
    """A load may touch all of the 16-byte words that its tensor begins and ends in."""
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    if _allowed is None or not addresses.size:
        return
    ranges = [(start & ~slack, (end + slack) & ~slack) for start, end in _allowed]
    low, high = int(addresses.min()), int(addresses.max())
    if any(start <= low and high < end for start, end in ranges):
        return
    if not np.any([(addresses >= start) & (addresses < end) for start, end in ranges], axis=0).all():
        raise RuntimeError(f"a kernel {'read' if slack else 'wrote'} outside the tensors that it was given")


def _repair_memory(patch: Patch) -> None:
    load, store, atomic = (
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
        InterpreterBuilder.create_atomic_rmw,
    )

    lower_load, has_other = SEMANTIC.load, False

    def note_other(*args: Any, **named: Any) -> Any:
        nonlocal has_other
        other = args[FIRST_OPERAND + 2]
        has_other = other is not None  # the builder is given None for a single zero too, which is false here
        return lower_load(*args, **named)

    def checked_load(self: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **named: Any) -> Any:
        _check_access(pointers, mask, 15)
        if other is None and not has_other and _poisons:  # undefined on a GPU, so not zero here
            dtype = pointers.get_element_ty()
            filler = np.array(-1, np.int64).reshape(1).view(interpreter._get_np_dtype(dtype))[0]
            other = TensorHandle(np.full(pointers.data.shape, filler), dtype)
        return load(self, pointers, mask, other, *rest, **named)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _check_access(pointers, mask, 0)
        return store(self, pointers, value, mask, *rest)

    def checked_atomic(self: Any, kind: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _check_access(pointers, mask, 0)
        if value.dtype.scalar not in (tl.bfloat16, tl.float16):
            return atomic(self, kind, pointers, value, mask, *rest)
        memory, stored_as = interpreter._interpreter, value.data.dtype

        def read(addresses: Any, wanted: Any) -> Any:
            zeros = np.zeros(addresses.shape, stored_as)
            return TensorHandle(memory.load(addresses, wanted, zeros, stored_as), value.dtype.scalar)

        before = read(pointers.data, mask.data)
        for lane in zip(*np.nonzero(mask.data)):  # one at a time, since lanes may share an address
            address, addend, wanted = (each.data[lane].reshape(1) for each in (pointers, value, mask))
            memory.store(
                address, self.create_fadd(read(address, wanted), TensorHandle(addend, value.dtype)).data, wanted
            )
        return before

    def device_assert(self: Any, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise RuntimeError(f"device-side assert triggered: {message}")

    patch(SEMANTIC, "load", note_other)
    patch(InterpreterBuilder, "create_masked_load", checked_load)
    patch(InterpreterBuilder, "create_masked_store", checked_store)
    patch(InterpreterBuilder, "create_atomic_rmw", checked_atomic)
    patch(InterpreterBuilder, "create_assert", device_assert)


def _repair_arithmetic(patch: Patch) -> None:
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def widen(x: Any) -> Any:
        dtype = x.dtype.scalar
        return TensorHandle(narrow_floats.decode(x.data, dtype), tl.float32) if narrow_floats.is_narrow(dtype) else x

    def convert(self: Any, x: Any, to: Any, rounding: Any = None) -> Any:
        if narrow_floats.is_narrow(to.scalar):
            return TensorHandle(narrow_floats.encode(widen(x).data, to.scalar), to.scalar)
        return cast(self, widen(x), to)

    def binary_op(self: Any, a: Any, b: Any, op: Any) -> Any:
        if a.data.dtype == bool and op in (np.add, np.subtract):  # one-bit arithmetic wraps
            op = np.logical_xor
        result = binary(self, widen(a), widen(b), op)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return convert(self, result, a.dtype) if narrow_floats.is_narrow(a.dtype.scalar) else result

    fma = InterpreterBuilder.create_fma

    def narrow_fma(self: Any, a: Any, b: Any, c: Any) -> Any:
        result = fma(self, widen(a), widen(b), widen(c))
        return convert(self, result, c.dtype) if narrow_floats.is_narrow(c.dtype.scalar) else result

    patch(InterpreterBuilder, "create_fma", narrow_fma)
    patch(InterpreterBuilder, "cast_impl", convert)
    patch(InterpreterBuilder, "create_fp_to_fp", convert)
    patch(InterpreterBuilder, "binary_op", binary_op)
    patch(InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest))
    patch(InterpreterBuilder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
    patch(InterpreterBuilder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    patch(InterpreterBuilder, "get_bf16", lambda self, x: convert(self, self.get_fp64(x), tl.bfloat16))
    if not hasattr(InterpreterBuilder, "get_int1_ty"):  # Triton 3.3 forgot it, and then `~mask` fails
        patch(InterpreterBuilder, "get_int1_ty", lambda self: tl.int1)
        all_ones = InterpreterBuilder.get_all_ones_value
        patch(
            InterpreterBuilder,
            "get_all_ones_value",
            lambda self, dtype: self.get_int1(True) if dtype == tl.int1 else all_ones(self, dtype),
        )
    if hasattr(InterpreterBuilder, "create_fneg"):
        patch(
            InterpreterBuilder,
            "create_fneg",
            lambda self, x: convert(self, self.unary_op(widen(x), np.negative), x.dtype),
        )
    patch(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))


def _repair_reductions(patch: Patch, rewritten: Callable[[Any], Any]) -> None:
    """Custom reductions and scans combine whole arrays in log n steps. The interpreter's own go element by element."""

    def combine(self: Any, inputs: Any, left: list[Any], right: list[Any]) -> list[Any]:
        tensors = [self.to_tensor(data, x.dtype) for side in (left, right) for data, x in zip(side, inputs)]
        results = rewritten(self.combine_fn.fn)(*tensors)
        results = results if isinstance(results, (tuple, tl.tuple)) else (results,)
        return [np.broadcast_to(result.handle.data, left[0].shape) for result in results]

    def reduce(self: Any, inputs: Any) -> list[Any]:
        rank = inputs[0].handle.data.ndim
        arrays = [
            x.handle.data.ravel() if self.axis is None else np.moveaxis(x.handle.data, self.axis, 0) for x in inputs
        ]
        while len(arrays[0]) > 1:
            half = len(arrays[0]) // 2  # out of order, as on a GPU: the function has to be commutative
            arrays = combine(self, inputs, [a[half:] for a in arrays], [a[:half] for a in arrays])
        if self.keep_dims:
            arrays = [a.reshape([1] * rank) if self.axis is None else np.moveaxis(a, 0, self.axis) for a in arrays]
        return [self.to_tensor(a if self.keep_dims else a[0], x.dtype) for a, x in zip(arrays, inputs)]

    def scan(self: Any, inputs: Any) -> list[Any]:
        arrays = [np.moveaxis(x.handle.data, self.axis, 0) for x in inputs]
        step = 1
        while step < len(arrays[0]):
            combined = combine(self, inputs, [np.roll(a, step, 0) for a in arrays], arrays)  # blocks keep their size
            arrays = [np.concatenate([a[:step], new[step:]]) for a, new in zip(arrays, combined)]
            step *= 2
        return [self.to_tensor(np.moveaxis(a, 0, self.axis), x.dtype) for a, x in zip(arrays, inputs)]

    own_reduce = interpreter.ReduceOps.apply_impl

    def apply_reduce(self: Any, inputs: Any) -> Any:
        if self.combine_fn is tl.standard._sum_combine and not narrow_floats.is_narrow(inputs[0].dtype):
            return own_reduce(self, inputs)
        return reduce(self, inputs)

    def apply_to_tuple(self: Any, inputs: Any) -> Any:
        """Before Triton 3.6, what this returns depends on the function that combines."""
        if not isinstance(inputs, tuple):
            return apply_to_tuple(self, (inputs,))[0]
        results = self.apply_impl(inputs)
        return tuple(results) if isinstance(results, (list, tuple)) else (results,)

    if triton_private.NEEDS_BACKPORTS:
        patch(interpreter.ReduceScanOpInterface, "apply", apply_to_tuple)
    patch(interpreter.ReduceOps, "apply_impl", apply_reduce)
    patch(interpreter.ScanOps, "generic_scan", scan)


def _repair_histogram(patch: Patch) -> None:
    """Gives Triton 3.3's the mask that `triton_backports` gives it in compiled code."""
    unmasked = tl.histogram

    def histogram(x: Any, bins: Any, mask: Any = None) -> Any:
        return unmasked(x, bins) if mask is None else triton_backports.masked_histogram(x, bins, mask)

    patch(tl, "histogram", histogram)


def apply(patch: Patch, rewritten: Callable[[Any], Any]) -> None:
    _repair_memory(patch)
    _repair_arithmetic(patch)
    _repair_reductions(patch, rewritten)
    if triton_private.VERSION == (3, 3):
        _repair_histogram(patch)
