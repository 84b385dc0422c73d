"""Where a clamp passes its gradient on. At the bound itself torch 2.11 does, and torch 2.16 does not."""

from __future__ import annotations

import threading
from typing import Any

import torch
import triton
import triton.language as tl


def _passes_at_bound() -> bool:
    """Asked in a new thread, which has none of the importer's modes and hooks, such as checkpointing's."""
    answers = []

    def differentiate() -> None:
        one: Any = torch.ones(1, device="cpu", requires_grad=True)
        answers.append(bool(one.clamp(max=1).grad_fn(one)))  # without the engine, which a later fork could not use

    thread = threading.Thread(target=differentiate)
    thread.start()
    thread.join()
    return answers[0]


_PASSES_AT_BOUND = tl.constexpr(_passes_at_bound())


@triton.jit
def is_unclamped(x, limit):
    return x <= limit if _PASSES_AT_BOUND else x < limit
