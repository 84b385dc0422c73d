"""Capturing steps in CUDA graphs, and the memory that their intermediates live in."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from flag_gems.runtime.adapters.torch_private import stop_allocating_to_pool

GENERATOR = threading.Lock()  # held while the default generator is used, or swapped for a copy
_CAPTURING = threading.Lock()
_idle: dict[tuple[torch.device, bool], list[GraphPool]] = collections.defaultdict(list)
_broken: list[torch.cuda.CUDAGraph | None] = []  # PyTorch's allocators go on pointing at a graph whose capture failed


class GraphPool:
    """Captures graphs that never run at the same time, and so share the memory for their intermediates.

    cuBLAS gets a workspace for each stream that it meets, which stays allocated until torch.compile clears them all.
    So pools are recycled with their streams, and one whose graphs outlive a call is `lasting`: it is never released,
    and the workspace in it can go to nobody else.
    """

    def __init__(self, device: torch.device, is_lasting: bool) -> None:
        self.device, self.is_lasting = device, is_lasting
        self._stream = torch.cuda.Stream(device, priority=-1)  # programs take theirs from the other priority's ring
        self._user = torch.cuda.current_stream(device)
        self._renew()

    @classmethod
    def borrow(cls, device: torch.device, is_lasting: bool) -> GraphPool:
        try:
            return _idle[device, is_lasting].pop()
        except IndexError:
            return cls(device, is_lasting)

    def give_back(self) -> None:
        self.trim(0)
        _idle[self.device, self.is_lasting].append(self)

    def _renew(self) -> None:
        self._id, self._reserved = torch.cuda.graph_pool_handle(), 0
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool lives as long as one of its graphs

    def trim(self, most_bytes: int) -> None:
        if self._reserved > most_bytes and not self.is_lasting:
            self._renew()

    def capture(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Records `step` without running it. `torch.cuda.graph` would also synchronise, and empty the allocator."""
        user = torch.cuda.current_stream(self.device)
        if user != self._user:
            user.wait_stream(self._user)
            self._user = user
        with _CAPTURING, torch.cuda.stream(self._stream):
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._capture(step)
            torch.cuda.empty_cache()  # the allocator cannot do that for itself during a capture
            return self._capture(step)

    def _capture(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        # A capture claims the default generator's state, and other threads could not sample. Let it claim a copy.
        generator = torch.cuda.default_generators[self.device.index]
        with GENERATOR:
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(self._id, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
        try:
            return graph, step()
        finally:
            self._end(graph)
            self._reserved += max(0, torch.cuda.memory_reserved(self.device) - before)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # some releases have done it
                stop_allocating_to_pool(self.device.index, self._id)  # or no cached memory would ever be freed again
            _broken.extend([graph, self._latest])
            self._renew()
            raise
        self._latest = graph
