"""Copies of a call's operands that take no more memory than the call can reach.

Nothing here asks a workload's tensor for its storage. That would give the storage a second owner for good, and autograd
would stop accumulating into it in place.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from flag_gems.harness.calls import AtenCall, laid_out_like, with_lazy_bits_of
from flag_gems.runtime import torch_device_fn

_ALIGNMENT = 64
_MOST_TO_KEEP = 2**30  # bytes


@dataclass
class Region:
    """Bytes of one storage, and the tensors that lie in them. A layer's slice of a cache costs only that slice."""

    start: int
    end: int
    tensors: list[torch.Tensor]
    is_written: bool

    @property
    def size(self) -> int:
        return self.end - self.start

    def as_bytes(self) -> torch.Tensor:
        first = _plain(self.tensors[0])
        unmarked = with_lazy_bits_of(first, first)  # each bit is its own inverse
        return unmarked.as_strided((1,), (1,)).view(torch.uint8).as_strided((self.size,), (1,))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor).detach()


def _storage_address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize


def extent(tensor: torch.Tensor) -> int:
    """The elements from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def regions(call: AtenCall) -> list[Region]:
    """Tensors whose memory overlaps share one."""
    written = {id(each) for each in call.written}
    found: list[Region] = []
    in_memory = [each for each in call.tensors if each.numel() and each.data_ptr()]
    for tensor in sorted(in_memory, key=lambda each: (_storage_address(each), each.data_ptr())):
        start = tensor.data_ptr()
        end = start + extent(tensor) * tensor.itemsize
        if not found or start >= found[-1].end or _storage_address(found[-1].tensors[0]) != _storage_address(tensor):
            found.append(Region(start, end, [], False))
        found[-1].end = max(found[-1].end, end)
        found[-1].tensors.append(tensor)
        found[-1].is_written |= id(tensor) in written
    return found


def copy(call: AtenCall, wanted: Callable[[Region], bool] = lambda region: True) -> AtenCall:
    """Keeps strides, alignment and aliasing. Tensors outside the `wanted` regions become views of the same data."""
    new: dict[int, torch.Tensor] = {}
    for region in regions(call):
        if not wanted(region):
            new.update({id(each): _plain(each) for each in region.tensors})
            continue
        padding = region.start % _ALIGNMENT
        buffer = torch.empty(padding + region.size, dtype=torch.uint8, device=region.tensors[0].device)
        buffer[:padding] = 0
        buffer[padding:] = region.as_bytes()
        for each in region.tensors:
            offset = (padding + each.data_ptr() - region.start) // each.itemsize
            new[id(each)] = laid_out_like(each, buffer.untyped_storage(), offset)

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():  # an empty `out=` is resized, so it needs a storage of its own
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        return new.get(id(tensor), tensor)

    return call.map_tensors(replace)


@contextlib.contextmanager
def giving_back() -> Iterator[None]:
    """The allocator would keep what a large check took, and NCCL or another process could not have it."""
    reserved = getattr(torch_device_fn, "memory_reserved", int)
    before = reserved()
    try:
        yield
    finally:
        if reserved() - before > _MOST_TO_KEEP:
            torch_device_fn.empty_cache()


def room() -> int:
    """The bytes that can still be allocated on the current device."""
    if hasattr(torch_device_fn, "mem_get_info"):
        cached = torch_device_fn.memory_reserved() - torch_device_fn.memory_allocated()
        return torch_device_fn.mem_get_info()[0] + cached
    with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
        for line in lines:
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
