"""A tensor whose values are computed only if somebody uses them, such as a square mask that no kernel of ours needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.adapters.torch_private import hidden_from_compiler, tree_map, version_of

_METADATA = (
    *(getattr(Tensor, name).__get__ for name in "shape ndim dtype device is_cuda is_cpu layout is_sparse".split()),
    *(getattr(Tensor, name) for name in "size dim numel stride storage_offset is_floating_point __hash__".split()),
    torch.is_floating_point,
)


class Deferred(Tensor):
    """Stands for `compute()`. Any use beyond its metadata gets that tensor instead."""

    compute: Callable[[], Tensor]
    computed: Tensor | None
    first_version: int | None  # None for an inference tensor, which has no version

    @classmethod
    def of(cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
        deferred = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        deferred.compute, deferred.computed = compute, None
        return deferred

    @hidden_from_compiler
    def value(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute()
            self.first_version = None if self.computed.is_inference() else version_of(self.computed)
        return self.computed

    def may_have_changed(self) -> bool:
        """Whether somebody may have written to it. Reading must not count: checkpointing repeats earlier calls."""
        if self.computed is None:
            return False
        return self.first_version is None or version_of(self.computed) != self.first_version

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        if function is Tensor.to and isinstance(args[0], cls) and args[1:2] == (args[0].device,) and len(args) == 2:
            if not any((kwargs or {}).values()):  # as Accelerate's hooks move every argument
                return args[0]
        args, kwargs = tree_map(resolved, (args, kwargs or {}))
        return function(*args, **kwargs)


def resolved(x: Any) -> Any:
    return x.value() if isinstance(x, Deferred) else x
