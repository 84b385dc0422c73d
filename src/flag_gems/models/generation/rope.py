"""Dynamic and long RoPE read the largest position in each step, to see whether their frequencies must change.

That waits for the host. But the host can work out for how many steps they will not, and leave the check out of those.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from torch import Tensor, nn
from transformers import modeling_rope_utils

from flag_gems.runtime.adapters.torch_private import shallow_copy


def _unchecked_forward(module: nn.Module) -> Any:
    """The `forward` under transformers' `dynamic_rope_update`, if the module is of a type that this checks."""
    kind, forward = vars(module).get("rope_type"), type(module).forward
    if not (isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")):
        return None
    while hasattr(forward, "__wrapped__"):
        if forward.__globals__ is vars(modeling_rope_utils):
            return forward.__wrapped__
        forward = forward.__wrapped__
    return None


def steps_until_change(modules: list[Any], position_ids: Tensor | None, length: int) -> float:
    """`position_ids` are the first step's, and `length` tokens are cached."""
    steps = math.inf
    for module in filter(_unchecked_forward, modules):
        position = length if position_ids is None else int(position_ids.max())
        if module.rope_type != "longrope":
            steps = min(steps, int(module.max_seq_len_cached) - position)
        else:  # it changes once, and some models then drop their cache, going by its length
            last = module.config.rope_parameters["original_max_position_embeddings"]
            steps = steps if min(position, length) > last else min(steps, last - max(position, length))
    return steps


def without_checks(module: nn.Module) -> nn.Module:
    """The module, or a copy that shares its weights and whose RoPE keeps the frequencies that it has."""
    if forward := _unchecked_forward(module):
        return shallow_copy(module, {}, functools.partial(forward, module))
    changed = {name: copy for name, child in module.named_children() if (copy := without_checks(child)) is not child}
    return shallow_copy(module, changed) if changed else module
