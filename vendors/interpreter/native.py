"""A `GemsDriver` written in Python, through which the native replay runs in the interpreter."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from flag_gems.runtime.adapters.triton_private import HostDescriptor
from flag_gems.runtime.planning.variants import runtime_types
from flag_gems.vendors.interpreter.execute import execute

if TYPE_CHECKING:
    from flag_gems.vendors.interpreter.driver import InterpreterDriver

_Words = POINTER(c_int64)
_C_TYPES: dict[str, Any] = {"i32": ctypes.c_int32, "i64": c_int64, "fp64": ctypes.c_double}


class _Table(ctypes.Structure):
    _fields_ = [
        ("exchange_device", CFUNCTYPE(c_int, c_int)),
        ("current_stream", CFUNCTYPE(c_void_p, c_int)),
        ("allocator", c_void_p),
        ("launch", CFUNCTYPE(c_void_p, _Words, _Words, c_void_p, POINTER(c_void_p))),
        ("encode_descriptor", CFUNCTYPE(c_void_p, _Words, c_void_p, _Words)),
        ("reserve_random", c_void_p),
    ]


class NativeTable:
    """Tests subclass it to record what the native replay asks of a vendor."""

    def __init__(self, driver: InterpreterDriver) -> None:
        self._driver = driver
        self._error: Any = None
        self._table = _Table(
            **{name: kind(getattr(self, name)) for name, kind, *_ in _Table._fields_ if kind is not c_void_p}
        )
        self.address = ctypes.addressof(self._table)

    def exchange_device(self, device: int) -> int:
        return device

    def current_stream(self, device: int) -> int:
        return 0

    def launch(self, words: Any, grid: Any, stream: int | None, parameters: Any) -> int | None:
        variant = self._driver.numbered_kernels[words[0]].variant
        addresses = iter(parameters[i] for i in range(2**31))

        def read(name: str) -> Any:
            if not name.startswith("tensordesc"):
                return _C_TYPES.get(name, c_uint64).from_address(next(addresses)).value
            address, rank, *block = (c_int64 * 16).from_address(next(addresses))
            shape, strides = [read("i32") for _ in range(rank)], [read("i64") for _ in range(rank)]
            return HostDescriptor(address, shape, strides, block[:rank])

        try:
            execute(variant, tuple(grid[:3]), None, *map(read, runtime_types(variant.signature)))
        except BaseException as error:
            self._error = ctypes.create_string_buffer(f"{type(error).__name__}: {error}".encode())
            return ctypes.addressof(self._error)
        return None

    def encode_descriptor(self, words: Any, address: int, descriptor: Any) -> None:
        for position, word in enumerate([address, *words[: words[0] + 1]]):
            descriptor[position] = word
