"""What is kept for a model between calls of `generate`: a few small steps with their graphs, and the last reason."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from flag_gems.models.generation.capture import GraphPool

KEPT_BYTES = 256 << 20  # of the steps' buffers
KEPT_STEPS = 8


def is_small(size: int) -> bool:
    """Whether a step is kept. Any other is captured again in each call."""
    return size <= KEPT_BYTES // 2


@dataclass
class Kept:
    fingerprint: Any = None  # of the model, when the rest was made
    steps: dict[Hashable, Any] = field(default_factory=dict)  # `FixedStep`s, the most recently used last
    verdicts: dict[Hashable, str | None] = field(default_factory=dict)  # of the trial runs, by signature
    forms: dict[Hashable, Any] = field(default_factory=dict)  # what `fused_twin` has recognised
    failures: int = 0  # steps that raised
    pools: dict[tuple[torch.device, bool], GraphPool] = field(default_factory=dict)

    def pool(self, device: torch.device, size: int) -> GraphPool:
        """Where to capture a step of that size."""
        key = device, is_small(size)
        if key not in self.pools:
            self.pools[key] = GraphPool.borrow(*key)
            weakref.finalize(self, self.pools[key].give_back).atexit = False
        return self.pools[key]

    def trim(self, room: int = 0) -> None:
        """Drop the oldest steps until `room` more bytes fit, or none is left."""
        while self.steps and (
            len(self.steps) > KEPT_STEPS or room + sum(each.size for each in self.steps.values()) > KEPT_BYTES
        ):
            del self.steps[next(iter(self.steps))]


_kept: weakref.WeakKeyDictionary[nn.Module, Kept] = weakref.WeakKeyDictionary()
reasons: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()  # for each model's last call


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[Kept]:
    """For one call alone: a second thread meanwhile starts from nothing. After an exception nothing is kept."""
    kept = _kept.pop(model, None) or Kept()
    yield kept
    kept.trim()
    for pool in kept.pools.values():
        pool.trim(KEPT_BYTES // 2)
    _kept[model] = kept


def forget(model: nn.Module) -> None:
    _kept.pop(model, None)
    reasons.pop(model, None)
