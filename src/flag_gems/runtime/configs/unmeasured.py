"""On a GPU that nobody has measured, the default policy leaves matmul, convolution and attention to stock.

Their speed depends on tile sizes that suit the GPU, and the vendor's libraries are tuned for it. Two things turn a call
on: a result that `flag-gems tune` stored, or a rule in `wins.yaml`, which `flag-gems tune --export` writes.
"""

from __future__ import annotations

import functools

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.data import Tuning
from flag_gems.runtime.configs.store import Store
from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.planning import ambient

UNMEASURED = "not measured to beat stock on this GPU: run `flag-gems tune`"

_COMPUTE_BOUND_FAMILIES = ("matmul", "conv", "attention")
# How the names of those families' configs begin. A rule in `wins.yaml` has such a name.
COMPUTE_BOUND_CONFIGS = ("matmul", "matvec", "grouped_mm", "conv_forward", "conv_backward", "attention")


def is_compute_bound(key: str) -> bool:
    """Whether `key` is an aten overload that needs a measurement before it replaces stock's kernel."""
    return key in DECLARED and DECLARED[key].family in _COMPUTE_BOUND_FAMILIES and not is_own(key)


def stays_with_stock(kind: str, device: torch.device) -> bool:
    """For a model kernel: whether to keep the model's own "attention", "grouped_mm" or "matmul" on `device`.

    A model kernel serves every shape, so it needs a measured win of that kind, and no measured loss.
    """
    state = get_backend_state()
    tuning = state.tuning
    if tuning.wins_everywhere or ambient.policy != "fastest" or state.vendor is None:
        return False
    if not torch_private.has_stock_kernel("mm", state.vendor.dispatch_key):  # the model's own code needs at least this
        return False
    index = -1 if device.index is None else device.index
    return not _only_wins(kind, tuning, tuning.store(state.driver, index))


@functools.lru_cache(64)
def _only_wins(kind: str, tuning: Tuning, store: Store) -> bool:
    verdicts = [
        not winner.stock
        for key, classes in store.winners.items()
        if is_compute_bound(key) and _kind_of(key) == kind
        for winners in classes.values()
        for winner in winners
    ]
    if verdicts:
        return all(verdicts)
    has_wins, has_losses = (any(name.startswith(kind) for name in rules) for rules in (tuning.wins, tuning.routing))
    return has_wins and not has_losses


def _kind_of(key: str) -> str:
    declaration = DECLARED[key]
    if declaration.name == "grouped_mm":
        return declaration.name
    return "matmul" if declaration.family == DECLARED["mm"].family else declaration.family
