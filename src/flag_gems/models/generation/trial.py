"""The trial run that shows whether a step involves the host, before it is captured."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.models.generation.errors import NotCapturable
from flag_gems.runtime.adapters.torch_private import TorchDispatchMode, key_of, schema_of, tree_leaves


def _draws_random_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return key_of(func) == "flag_gems::lora_dropout_masks"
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
