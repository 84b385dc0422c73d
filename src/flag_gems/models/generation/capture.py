"""Capturing a step in a CUDA graph, after a trial run has shown that it never involves the host."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.models.generation.errors import NotCapturable
from flag_gems.runtime.adapters.torch_private import TorchDispatchMode, key_of, schema_of, tree_leaves

_CAPTURING = threading.Lock()


def _draws_random_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    names = [each.name for each in schema_of(func).arguments]
    return "dropout_p" not in names or bool({**dict(zip(names, args, strict=False)), **kwargs}.get("dropout_p"))


def _reads_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    if torch.Tag.dynamic_output_shape in func.tags:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in func.tags


class Trial(TorchDispatchMode):
    """Raises `NotCapturable` at the first op that a replay could not repeat. A failed capture is harder to undo."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if _draws_random_numbers(func, args, kwargs):
            raise NotCapturable(f"the step draws random numbers ({key_of(func)}); is the model in training mode?")
        if any(each.device == self.device for each in tensors):
            if _reads_values(func, args, kwargs):
                raise NotCapturable(f"the step waits for the host ({key_of(func)})")
            if func is torch.ops.aten.lift_fresh.default and self.device.type != "cpu":
                raise NotCapturable("the step copies from the host (torch.tensor)")
        devices = {each.device for each in tensors if each.ndim or not each.is_cpu or key_of(func) == "copy_"}
        if key_of(func) == "_to_copy":
            devices |= {tensors[0].device, kwargs.get("device") or tensors[0].device}
        if len({each.type for each in devices}) > 1:
            raise NotCapturable(f"the step copies between the host and the device ({key_of(func)})")
        return func(*args, **kwargs)


class GraphPool:
    """Captures graphs that never run at the same time, and so share the memory for their intermediates."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reserved = 0  # bytes
        # cuBLAS keeps a workspace for each stream. On a stream of our own it is allocated inside the pool.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool lives as long as one of its graphs

    def capture(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Records `step` without running it. `torch.cuda.graph` would also synchronise, and empty the allocator."""
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        with _CAPTURING, torch.cuda.stream(self._stream):
            self._begin(graph)
            try:
                result = step()
            finally:
                graph.capture_end()
        self._latest = graph
        self.reserved += max(0, torch.cuda.memory_reserved(self.device) - before)
        return graph, result

    def _begin(self, graph: torch.cuda.CUDAGraph) -> None:
        # A capture claims the default generator's state, and other threads could not sample. Let it claim a copy.
        generator = torch.cuda.default_generators[self.device.index]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(self._latest and self._latest.pool(), capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
