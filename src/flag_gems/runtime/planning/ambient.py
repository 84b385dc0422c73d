"""Process-wide settings that can change an op's answer. A plan is guarded on those that its planner read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private

POLICIES = ("fastest", "triton", "strict")

policy = "fastest"  # set by `scopes`

# The native replay reads the same settings, by their position here.
READERS: dict[str, Callable[[], Any]] = {
    "routing": lambda: policy == "fastest",
    "default_dtype": torch.get_default_dtype,
    "deterministic": torch.are_deterministic_algorithms_enabled,
    "matmul_tf32": lambda: torch_private.float32_precision("matmul") == "tf32",
    "conv_tf32": lambda: torch_private.float32_precision("conv") == "tf32",
    "cudnn": lambda: torch.backends.cudnn.enabled,
}
