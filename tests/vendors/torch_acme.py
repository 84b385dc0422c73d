"""Stands in for a vendor's PyTorch extension: a PrivateUse1 device `acme`, with the least that a new chip has.

Its memory is the host's. It can allocate, view and copy, and has no arithmetic at all.
"""

import ctypes

import torch
from torch.utils import backend_registration, dlpack

backend_registration._setup_privateuseone_for_python_backend("acme")

_CPU, _EXTENSION = 1, 12  # DLPack's device types
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_library = torch.library.Library("aten", "IMPL")


def _relabelled(tensor, device_type):
    """The same memory, as a tensor of another device. A DLTensor's device type follows its data pointer."""
    capsule = dlpack.to_dlpack(tensor.detach())
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = device_type
    return dlpack.from_dlpack(capsule)


def _by_cpu_kernel(name):
    """Views touch no data, so the CPU's kernels serve any device."""
    kernel, keys = torch.library.get_kernel(f"aten::{name}", "CPU"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *args: kernel.call_boxed(keys, *args)


as_strided = _by_cpu_kernel("as_strided")


def empty_strided(size, stride, dtype=None, **options):
    extent = 1 + sum(max(length - 1, 0) * step for length, step in zip(size, stride))
    return as_strided(_relabelled(torch.empty(extent, dtype=dtype), _EXTENSION), size, stride, 0)


def empty(size, dtype=None, **options):
    return empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def copy_from(source, destination, non_blocking=False):
    to, what = (each if each.is_cpu else _relabelled(each, _CPU) for each in (destination, source))
    to.copy_(what)
    return destination


for _name, _kernel in {
    "empty.memory_format": empty,
    "empty_strided": empty_strided,
    "_copy_from": copy_from,
    "as_strided": as_strided,
    "view": _by_cpu_kernel("view"),
    "_reshape_alias": _by_cpu_kernel("_reshape_alias"),
    "_local_scalar_dense": lambda x: x.cpu().item(),
}.items():
    _library.impl(_name, _kernel, "PrivateUse1")
