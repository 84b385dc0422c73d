"""Which providers are on, and why the others are off."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from flag_gems.extern import cutlass, flashinfer
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.devices.detection import normalise_target
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation
from flag_gems.runtime.observe import notices
from flag_gems.runtime.vendor import known_vendors


class _Provider(NamedTuple):
    obstacle: Callable[[str | None], str | None]  # why it cannot serve a target; imports nothing
    kernels: Mapping[tuple[str, str], Callable[..., Any]]  # by op and variant
    load: Callable[[], object] = lambda: None


_PROVIDERS = {
    "flashinfer": _Provider(flashinfer.obstacle, flashinfer.KERNELS, flashinfer.library),
    "faster_transformer": _Provider(
        lambda target: "FasterTransformer is no longer developed, and is not supported", {}
    ),
    "cutlass": _Provider(cutlass.obstacle, cutlass.KERNELS),
}
_NOT_ENABLED = "flag_gems.extern.enable() has not turned it on"


@dataclass
class Store:
    """The providers' state. `reasons` has an entry for each one that is off."""

    target: str | None = None
    configured: bool = False
    reasons: dict[str, str] = field(default_factory=lambda: dict.fromkeys(_PROVIDERS, _NOT_ENABLED))

    @property
    def flashinfer(self) -> bool:
        return "flashinfer" not in self.reasons

    @property
    def faster_transformer(self) -> bool:
        return "faster_transformer" not in self.reasons

    @property
    def cutlass(self) -> bool:
        return "cutlass" not in self.reasons

    cutlass_gemm = cutlass_group_gemm = cutlass

    def __str__(self) -> str:
        states = [
            f"{name}: off ({self.reasons[name]})" if name in self.reasons else f"{name}: on" for name in _PROVIDERS
        ]
        return "\n".join([f"target: {self.target or 'no GPU'}", *states])


def machine_target() -> str | None:
    found = get_backend_state().found
    return found.target if found else None


_store = Store(machine_target())
_lock = threading.RLock()


def get_store() -> Store:
    """The one `Store` of this process."""
    return _store


def enable(
    target: str | torch.device | None = None,
    flashinfer: bool | None = None,
    faster_transformer: bool | None = None,
    cutlass: bool | None = None,
) -> Store:
    """Offer the providers' kernels by name. Nothing runs them until it binds or prefers that name.

    Args:
        target: such as `"sm_90a"`, `"hopper"` or `"gfx942"`. Defaults to this machine's GPU.
        flashinfer, faster_transformer, cutlass: one that is left at None is wanted unless another is True.
    """
    wishes = dict(flashinfer=flashinfer, faster_transformer=faster_transformer, cutlass=cutlass)
    for name, wish in wishes.items():
        if wish is not None and not isinstance(wish, bool):
            raise TypeError(f"{name} must be True, False or None, not {wish!r}")
    chosen, by_default = _read_target(target), not any(wishes.values())
    reasons = {
        name: _PROVIDERS[name].obstacle(chosen) if wish or (wish is None and by_default) else _NOT_ENABLED
        for name, wish in wishes.items()
    }
    with _lock:
        _store.target, _store.configured = chosen, False
        _store.reasons = {name: reason for name, reason in reasons.items() if reason}
        # An override that prefers a provider's kernel looks nothing up, so it would not notice.
        if any(each.name in _PROVIDERS for each in REGISTRY.preferences().values()):
            configure()
    return _store


def configure() -> None:
    """Import the providers that are on, and register their kernels. The first look-up in the registry calls this."""
    with _lock:
        if _store.configured:
            return
        get_backend_state().load()
        failures = []
        for name, provider in _PROVIDERS.items():
            obstacle = _store.reasons.get(name) or provider.obstacle(machine_target())
            if not obstacle:
                try:
                    provider.load()
                except Exception as error:  # whatever another library's import raises
                    obstacle = _store.reasons[name] = f"importing it failed: {type(error).__name__}: {error}"
                    failures.append(f"the provider {name} is off: {obstacle}")
            for (op, variant), kernel in provider.kernels.items():
                if all(each.fn is kernel for each in REGISTRY.implementations(op, variant) if each.name == name):
                    REGISTRY.add(op, variant, Implementation(name, kernel, external=True, obstacle=obstacle or ""))
        _store.configured = True
    for failure in failures:
        notices.warn(failure)


def _read_target(target: str | torch.device | None) -> str | None:
    """In the spelling `sm_90` or `gfx942`, or None for no GPU."""
    if target is not None and not isinstance(target, (str, torch.device)):
        raise TypeError(f"the target must be a string such as 'sm_90a', not {target!r}")
    text = "auto" if target is None else normalise_target(str(target))
    if text in ("auto", "cuda", get_backend_state().device_name):
        return machine_target()
    if text == "cpu":
        return None
    if re.fullmatch(r"sm_\d+|gfx[0-9a-f]+", text):
        return text
    candidates = [f"sm_{major}0" for major in range(7, 13)] + ["gfx942", "gfx950", "gfx1100"]
    patterns = [vendor.archs[text] for vendor in known_vendors().values() if text and text in vendor.archs]
    for candidate in candidates:
        if any(re.fullmatch(pattern, candidate) for pattern in patterns):
            return candidate
    raise ValueError(f"{target!r} is no target. Give one such as 'sm_90a', 'hopper' or 'gfx942', or None for this GPU")


REGISTRY.providers.append(configure)
