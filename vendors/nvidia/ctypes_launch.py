"""launch.cpp's work through ctypes, for while that is being built.

Triton's own launcher is faster, but Triton 3.6 compiles one in C for each signature, in about half a second.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_uint32, c_void_p
from typing import Any

import torch

_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig: grid, block, shared memory, stream, attributes and their count
_ATTRIBUTE = struct.Struct("i4xI60x")  # CUlaunchAttribute
_COOPERATIVE, _DEPENDENT_LAUNCH = 2, 6
_MAP_BYTES = 128
_PROMOTE_128_BYTES = 2


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p(b"unknown CUDA error")
        _cuda().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"flag_gems could not launch a kernel: {(text.value or b'').decode()}")


def _ensure_context() -> None:
    """A thread has none until it first uses the runtime API."""
    context = c_void_p()
    _cuda().cuCtxGetCurrent(byref(context))
    if not context:
        device = torch.cuda.current_device()
        _check(_cuda().cuDevicePrimaryCtxRetain(byref(context), device) or _cuda().cuCtxSetCurrent(context))


@functools.cache
def _sets_wrong_flag() -> bool:
    version = c_int()
    _cuda().cuDriverGetVersion(byref(version))
    return version.value <= 13010


def _encode(words: Sequence[int], address: int, tensor_map: int) -> None:
    element_type, swizzle, rank = words[:3]
    sizes, box, byte_strides = (words[3 + part * rank : 3 + (part + 1) * rank] for part in range(3))
    layout = (c_int64 * rank)(*sizes), (c_int64 * rank)(*byte_strides), (c_uint32 * rank)(*box)
    options = (c_uint32 * rank)(*[1] * rank), 0, swizzle, _PROMOTE_128_BYTES, 0
    _check(
        _cuda().cuTensorMapEncodeTiled(c_void_p(tensor_map), element_type, rank, c_void_p(address), *layout, *options)
    )
    least_bytes = sizes[0] + sum((size - 1) * stride for size, stride in zip(sizes[1:], byte_strides))
    if _sets_wrong_flag() and least_bytes < 128 * 1024:  # see launch.cpp
        ctypes.c_uint64.from_address(tensor_map + 8).value &= ~(1 << 21)


def make_launch(
    kernel: Sequence[int], grid: Sequence[int], types: Sequence[str], descriptors: Sequence[Sequence[int]]
) -> Callable[..., None]:
    """A function of the stream and the flat parameters. `kernel` and `descriptors` are the native replay's words."""
    function, threads, shared_bytes, _, is_dependent, is_cooperative = kernel
    wanted = [_DEPENDENT_LAUNCH] * is_dependent + [_COOPERATIVE] * is_cooperative
    attributes = ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(each, 1) for each in wanted))
    described = [position for position, name in enumerate(types) if name.startswith("tensordesc")]
    ranks = dict(zip(described, (words[2] for words in descriptors)))
    # A descriptor is followed by its sizes and strides. Every kernel ends with two pointers to scratch.
    codes = "".join("d" if name == "fp64" else "q" * (1 + 2 * ranks.get(at, 0)) for at, name in enumerate(types)) + "qq"
    values, pointers = struct.Struct(codes), c_void_p * len(codes)
    storage = ctypes.c_char * (values.size + _MAP_BYTES * (len(described) + 1))

    def launch(stream: int, *parameters: Any) -> None:
        _ensure_context()
        memory, flat = storage(), list(parameters)
        start = ctypes.addressof(memory)
        addresses = list(range(start, start + values.size, 8))
        tensor_map, added = (start + values.size + _MAP_BYTES - 1) & -_MAP_BYTES, 0
        for position, words in zip(described, descriptors):
            host = parameters[position]
            _encode(words, host.base, tensor_map)
            flat[position + added : position + added + 1] = (0, *host.shape, *host.strides)
            addresses[position + added] = tensor_map
            tensor_map, added = tensor_map + _MAP_BYTES, added + 2 * len(host.shape)
        values.pack_into(memory, 0, *flat, 0, 0)
        config = _CONFIG.pack(*grid, threads, 1, 1, shared_bytes, stream, ctypes.addressof(attributes), len(wanted))
        _check(_cuda().cuLaunchKernelEx(config, c_void_p(function), pointers(*addresses), None))

    return launch
