"""Calls a compiled kernel through the structures of gems_extern.h."""

from __future__ import annotations

import ctypes
import inspect
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import Unsupported, supported
from flag_gems.runtime.dispatch.external import needs_grad
from flag_gems.runtime.planning.schema import DTYPE_CODES
from flag_gems.runtime.replay.native.build import BuildError

VERSION = 1

_MOST_DIMS = 8
_NONE, _TENSOR, _INT, _FLOAT, _INTS, _STRING, _DTYPE = range(7)
_DONE, _DECLINED = range(2)
_VALUE = struct.Struct(f"qqQqdq{2 * _MOST_DIMS}q")
_ZEROS = (0,) * 2 * _MOST_DIMS
_CODES = {dtype: code for code, dtype in DTYPE_CODES.items()}


class _Call(ctypes.Structure):
    _fields_ = [
        ("stream", ctypes.c_void_p),
        ("arguments", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("values", ctypes.c_char_p),
        ("message", ctypes.c_char * 256),
    ]


def like_first(first: Tensor, *rest: Any) -> Tensor:
    """One output, with the shape and dtype of the first argument."""
    return torch.empty_like(first)


class CompiledKernel:
    """A function of a user's library. `outputs` makes the tensors that it writes, and they are the call's result."""

    def __init__(self, library: Path, symbol: str, outputs: Callable[..., Any], device_type: str) -> None:
        self.library, self.outputs, self.device_type = library, outputs, device_type
        self.__name__ = symbol
        try:
            loaded = ctypes.CDLL(str(library))
        except OSError as error:
            raise BuildError(f"the library of {symbol} cannot be loaded: {error}") from None
        if not hasattr(loaded, f"{symbol}_gems_version"):
            raise BuildError(f"the files define no GEMS_KERNEL({symbol})")
        if (version := loaded[f"{symbol}_gems_version"]()) != VERSION:
            raise BuildError(f"{symbol} was built with version {version} of gems_extern.h, not {VERSION}: rebuild it")
        self._function = loaded[symbol]
        self._function.argtypes = [ctypes.POINTER(_Call)]

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} for {self.device_type}, in {self.library}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            bound = inspect.signature(self.outputs).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{self.__name__} takes its arguments by position, not {', '.join(bound.kwargs)}")
            args = bound.args
        supported(not needs_grad(args), "a compiled kernel has no backward pass")
        strings: list[Any] = []  # alive until the call returns
        values = [_pack(each, strings) for each in args]
        result = self.outputs(*args)
        written = () if result is None else result if isinstance(result, (tuple, list)) else (result,)
        for each in written:
            if each is not None and not isinstance(each, Tensor):
                raise TypeError(f"{self.__name__}: `outputs` must return tensors, not {type(each).__name__}")
        values += [_pack(each, strings) for each in written]
        devices = {each.device for each in (*args, *written) if isinstance(each, Tensor)}
        supported(len(devices) == 1 and (device := devices.pop()).type == self.device_type, "an operand's device")
        call = _Call(None, len(args), len(written), b"".join(values))
        status = self._function(call) if device.index is None else self._on_device(call, device.index)
        if status != _DONE:
            message = call.message.decode(errors="replace") or f"status {status}"
            raise Unsupported(message) if status == _DECLINED else RuntimeError(f"{self.__name__}: {message}")
        if in_place := [each for each in written if isinstance(each, Tensor) and any(each is arg for arg in args)]:
            torch_private.bump_versions(in_place)
        return result

    def _on_device(self, call: _Call, index: int) -> int:
        state = get_backend_state()
        supported(state.device_name == self.device_type, "flag_gems does not run on this device")
        driver = state.driver
        call.stream = driver.current_stream(index)
        if driver.current_device() == index:
            return self._function(call)
        with driver.device_guard(index):
            return self._function(call)


def _pack(value: Any, strings: list[Any]) -> bytes:
    """A `GemsValue`."""
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested
        supported(is_plain and not value.is_conj() and not torch_private.lazy_bits(value), "an unusual tensor")
        supported(value.dtype in _CODES and value.ndim <= _MOST_DIMS, "an unusual dtype, or too many dims")
        rest = _ZEROS[value.ndim : _MOST_DIMS]
        layout = (value.ndim, *value.shape, *rest, *value.stride(), *rest)
        return _VALUE.pack(_TENSOR, _CODES[value.dtype], value.data_ptr(), 0, 0, *layout)
    if value is None:
        return _VALUE.pack(_NONE, 0, 0, 0, 0, 0, *_ZEROS)
    if isinstance(value, float):
        return _VALUE.pack(_FLOAT, 0, 0, 0, value, 0, *_ZEROS)
    if _is_integer(value):
        return _VALUE.pack(_INT, 0, 0, value, value, 0, *_ZEROS)
    if isinstance(value, (list, tuple)) and len(value) <= _MOST_DIMS and all(map(_is_integer, value)):
        return _VALUE.pack(_INTS, 0, 0, 0, 0, len(value), *value, *_ZEROS[len(value) :])
    if isinstance(value, str):
        strings.append(ctypes.create_string_buffer(value.encode()))
        return _VALUE.pack(_STRING, 0, ctypes.addressof(strings[-1]), 0, 0, 0, *_ZEROS)
    if isinstance(value, torch.dtype) and value in _CODES:
        return _VALUE.pack(_DTYPE, _CODES[value], 0, 0, 0, 0, *_ZEROS)
    raise Unsupported(f"a {type(value).__name__} that gems_extern.h cannot describe")


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63
