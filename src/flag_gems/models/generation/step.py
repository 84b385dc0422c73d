"""One decoding step over fixed buffers: the model's own forward, run as it is or replayed from a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from flag_gems.models.generation.cache import FixedCache, Layout
from flag_gems.models.generation.errors import require

_CONSTANTS = (bool, int, float, str, type(None))
# `generate` gives every new token the same one of each.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# The sizes of images and videos. Once a step has position ids and no pixels, nothing reads them.
_OF_THE_PROMPT = ("_grid_thw", "second_per_grid_ts")


class Signature(NamedTuple):
    """How the model is called in a step."""

    cache_name: str
    takes_mask: bool
    constants: tuple[tuple[str, Hashable], ...]
    tensors: tuple[tuple[str, torch.Size, torch.dtype], ...]


def signature_of(inputs: dict[str, Any]) -> Signature:
    """`inputs` come from `prepare_inputs_for_generation`, with the tokenizer of any stop strings."""
    caches, constants, tensors = [], [], []
    for name, value in inputs.items():
        if isinstance(value, Cache):
            caches.append(name)
        elif name in ("input_ids", "position_ids", *_TOKEN_TYPES) and isinstance(value, Tensor):
            value = value[..., -1:] if name == "mm_token_type_ids" else value
            require(value.shape[-1] == 1 and not value.is_floating_point(), f"{name} is not one integer for each row")
            tensors.append((name, value.shape, value.dtype))
        elif name not in ("attention_mask", "tokenizer") and not name.endswith(_OF_THE_PROMPT):
            require(isinstance(value, _CONSTANTS) or value == {}, f"each step is passed {name}")
            constants += [(name, value)] if value != {} else []
    require(len(caches) == 1, "the model keeps no transformers Cache")
    require(inputs.get("input_ids") is not None, "the steps are not passed input_ids")
    return Signature(caches[0], "attention_mask" in inputs, tuple(constants), tuple(tensors))


class FixedStep:
    """The buffers of a step, and its graph once it has one. It holds no reference to the model."""

    def __init__(self, signature: Signature, layout: Layout, capacity: int, device: torch.device, size: int) -> None:
        self.signature, self.size = signature, size
        self.inputs = {name: torch.zeros(shape, dtype=dtype, device=device) for name, shape, dtype in signature.tensors}
        positions = self.inputs.get("position_ids")
        # The cache's length and the position ids share a buffer, so that one launch advances both.
        self._counters = torch.zeros(
            2 + (0 if positions is None else positions.numel()), dtype=torch.long, device=device
        )
        if positions is not None:
            self.inputs["position_ids"] = self._counters[2:].view(positions.shape)  # 16-byte aligned
        self.cache = FixedCache(layout, capacity, self._counters[0])
        self.graph: Any = None
        self.logits: Tensor | None = None  # where the graph leaves them
        self.has_run = False

    def start(self, inputs: dict[str, Any], length: int, steps_since: int) -> None:
        """Take over from `inputs`, which were prepared `steps_since` steps ago. The cache holds `length` tokens."""
        for name, buffer in self.inputs.items():
            buffer.copy_(inputs[name][..., -1:])
        self._counters.add_(steps_since)
        self.cache.position.fill_(length)
        self.cache.take(inputs[self.signature.cache_name], length, inputs.get("attention_mask"))

    def run(self, model: nn.Module) -> Tensor:
        """The logits that follow `inputs["input_ids"]`, as (B, V)."""
        device_type = self._counters.device.type
        arguments = {**dict(self.signature.constants), **self.inputs, self.signature.cache_name: self.cache}
        if self.cache.masks or self.signature.takes_mask:
            arguments["attention_mask"] = self.cache.attention_mask()
        with contextlib.ExitStack() as stack:
            if torch.is_autocast_enabled(device_type):  # a weight's cached cast would be freed under the graph
                stack.enter_context(torch.autocast(device_type, cache_enabled=False))
            self.cache.open_slot()
            logits = model(**arguments, return_dict=True).logits[:, -1]
        self._counters.add_(1)
        return logits
