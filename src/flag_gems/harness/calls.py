"""An aten call held as data, and ways to collect and copy such calls."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import schema_for
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.schema import Schema

T = TypeVar("T")

# These ops update their running statistics, although their schemas do not say so.
_UNDECLARED_WRITES = dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), (3, 4))


@dataclass(frozen=True)
class AtenCall:
    key: str
    arguments: tuple[Any, ...]  # all of them, in the schema's order
    declined: bool = False  # the call is valid, and is meant to go to stock
    faults: bool = False  # it trips a device-side assert, after which a GPU process is unusable
    tolerance: float = 1.0  # scales the error allowed

    @property
    def schema(self) -> Schema:
        return schema_for(self.key)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.arguments)

    @property
    def written(self) -> list[torch.Tensor]:
        undeclared = _UNDECLARED_WRITES.get(self.key.partition(".")[0], ())
        return tensors_in([self.arguments[position] for position in (*undeclared, *self.schema.written)])

    def __call__(self) -> Any:
        args, kwargs = self.schema.unbind(self.arguments)
        return self.schema.overload(*args, **kwargs)

    def __str__(self) -> str:
        return f"{self.key}({', '.join(map(_show, self.arguments))})"

    def outputs(self, returned: Any) -> list[torch.Tensor]:
        """The results, and then the written arguments that are not among them."""
        results = tensors_in(returned)
        return results + [each for each in self.written if not any(each is result for result in results)]

    def but(self, **changes: Any) -> AtenCall:
        return replace(self, **changes)

    def map_tensors(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> AtenCall:
        return self.but(arguments=tuple(_map_tensors(fn, self.arguments)))

    def in_float64(self, device: str | None = None) -> AtenCall:
        """On copies, with float64 for every float tensor and dtype."""

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            dtype = torch.complex128 if tensor.is_complex() else tensor.dtype
            dtype = torch.float64 if tensor.is_floating_point() else dtype
            return tensor.to(device or tensor.device, dtype, copy=True)

        arguments = self.map_tensors(widen).arguments
        is_float = [isinstance(each, torch.dtype) and each.is_floating_point for each in arguments]
        return self.but(arguments=tuple(torch.float64 if wide else each for each, wide in zip(arguments, is_float)))

    def copy(self) -> AtenCall:
        """On copies of the tensors' whole storages, so that strides, alignment and aliasing stay as they are."""
        storages: dict[Any, torch.UntypedStorage] = {}

        def duplicate(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_meta or tensor.layout != torch.strided or not tensor.data_ptr():
                return tensor if tensor.numel() else torch.empty_like(tensor).as_strided(tensor.shape, tensor.stride())
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.clone()
            return laid_out_like(tensor, storages[storage.data_ptr()], int(tensor.storage_offset()))

        with torch.no_grad():
            return self.map_tensors(duplicate)


def call(key: str, *args: Any, **kwargs: Any) -> AtenCall:
    """`call("add.Tensor", x, y, alpha=2)`."""
    return AtenCall(key, schema_for(key).bind(args, kwargs))


def _map_tensors(fn: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Not a closure: a recursive one is a cycle, which would keep the copies that `fn` holds until it is collected."""
    if isinstance(value, (list, tuple)):
        return [_map_tensors(fn, item) for item in value]
    return fn(value) if isinstance(value, torch.Tensor) else value


def laid_out_like(tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int) -> torch.Tensor:
    """A plain tensor over `storage`, with the dtype, sizes, strides and lazy bits of `tensor`."""
    new = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, offset, tensor.shape, tensor.stride())
    return with_lazy_bits_of(tensor, new)


def with_lazy_bits_of(tensor: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._neg_view(new) if tensor.is_neg() else new.conj() if tensor.is_conj() else new


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in torch_private.tree_leaves(value) if isinstance(each, torch.Tensor)]


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        layout = "" if value.is_contiguous() else f" strides {list(value.stride())}"
        offset = f" offset {value.storage_offset()}" if value.storage_offset() else ""
        return f"<{str(value.dtype)[6:]}{list(value.shape)}{layout}{offset} {value.device.type}>"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_show, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    return repr(value)


def quietly(code: Callable[[], T]) -> T:
    """`code()` without warnings, which the suite's odd inputs draw from stock. A failure of our kernel is raised.

    Under `torch.ops`, PyTorch's C++ prints its warnings itself. While a tensor's method runs, it hands them to Python.
    """
    results = []

    def body(element: float) -> float:
        results.append(code())
        return element

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", notices.KernelFailureWarning)
        torch.empty(1, dtype=torch.float32, device="cpu").apply_(body)
    return results.pop()


class _Collector(torch_private.TorchDispatchMode):
    def __init__(self, keys: Container[str]) -> None:
        super().__init__()
        self.keys = keys
        self.calls: list[AtenCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = torch_private.key_of(func)
        if key in self.keys and all(each.layout == torch.strided for each in tensors_in((args, kwargs))):
            self.calls.append(call(key, *args, **(kwargs or {})).copy())
        return func(*args, **(kwargs or {}))


def collect(code: Callable[[], Any], keys: Container[str], may_fail: bool = False) -> list[AtenCall]:
    """The calls of `keys` that `code` makes, backward ones included. Calls inside a stock kernel are not seen."""
    failures = contextlib.suppress(Exception) if may_fail else contextlib.nullcontext()
    collector = _Collector(keys)

    def collecting() -> None:
        with failures, collector:
            code()

    quietly(collecting)
    return collector.calls


def backward(result: Any) -> None:
    """Backpropagate random gradients from every tensor in `result` that takes one."""
    outputs = [each for each in tensors_in(result) if each.requires_grad and each.is_floating_point()]
    if outputs:
        torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])
