"""`KERNEL_REGISTRY`, the registry's public interface, and `OpSlot`, a dispatch point for users' own model code."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.devices.detection import normalise_target
from flag_gems.runtime.dispatch import direct, external
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation, join_key
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.composed import always_routed

Kernel = Callable[..., Any]
Name = str | int | enum.Enum | torch.device
Names = Name | Iterable[Name] | None

EAGER, AUTO = "eager", "auto"
MODEL_KERNEL = "model_kernel"  # an op whose variants are the kernel types, and whose names are the device types


def load_kernels() -> None:
    """Register the built-in kernels, and put the `flag_gems::` ops on the dispatcher if there is a device for them."""
    state = get_backend_state()
    state.load()
    if state.vendor is not None:
        get_overrides().install_own()


def _as_text(name: Name) -> str:
    return name.type if isinstance(name, torch.device) else str(name.value if isinstance(name, enum.Enum) else name)


def _as_set(names: Names) -> frozenset[str]:
    listed = () if names is None else [names] if isinstance(names, Name) else names
    return frozenset(_as_text(each).lower() for each in listed)


def _as_archs(names: Names) -> frozenset[str]:
    """The registry matches architectures by name, so this machine's target (sm_90) also adds its name (hopper)."""
    archs = frozenset(map(normalise_target, _as_set(names)))
    state = get_backend_state()
    target = normalise_target(os.environ.get("ARCH", "")) if state.arch_source == "ARCH" else None
    return archs | {state.arch} if state.arch and (target or (state.found and state.found.target)) in archs else archs


def _declared_key(op: str, variant: str) -> str | None:
    key = join_key(op, variant)
    return key if key in DECLARED else None


def _obstacle(implementation: Implementation) -> str | None:
    """Why it cannot run on this machine."""
    if implementation.obstacle:
        return implementation.obstacle
    state = get_backend_state()
    for what, wanted, present in (
        ("device", implementation.devices, state.device_name),
        ("vendor", implementation.vendors, state.vendor_name),
        ("architecture", implementation.archs, state.arch),
    ):
        if wanted and present not in wanted:
            return f"it needs the {what} {' or '.join(sorted(wanted))}, and this machine has {present or 'none'}"
    return "it needs an accelerator" if implementation.name == "triton" and state.vendor is None else None


def _load_providers() -> None:
    get_backend_state().load()
    for provider in REGISTRY.providers:
        provider()


def _usual(op: str, variant: str) -> list[Implementation]:
    """The implementations that can run here and are not external, best first."""
    state = get_backend_state()
    return [each for each in REGISTRY.candidates(op, variant, state.vendor_name, state.arch) if not _obstacle(each)]


class KernelRegistry:
    """Named implementations of each (op, variant). Variants of an op differ in their maths or their signature."""

    def register(
        self,
        op: str,
        variant: str,
        name: str,
        fn: Kernel,
        *,
        devices: Names = (),
        vendors: Names = (),
        archs: Names = (),
        external: bool = False,
    ) -> None:
        """Add `fn`, for the device types, vendors and architectures given, or for any. Warns if it replaces one.

        A device may be a `DeviceType`, and an architecture a target such as `"sm_90"`, `90` or `"gfx942"`.

        An `external` kernel runs only when it is named or preferred, and may raise `flag_gems.extern.Decline` before
        it writes. The kernel of a dispatcher op, such as `("add", "Tensor")`, is always external, and receives all the
        arguments of the op's schema by position.
        """
        if name in (EAGER, AUTO):
            raise ValueError(f"the name {name!r} is reserved")
        if not callable(fn):
            raise TypeError(f"a kernel must be callable, not {type(fn).__name__}")
        get_backend_state().load()
        key = _declared_key(op, variant)
        for each in REGISTRY.implementations(op, variant):
            if each.name == name and key and not each.external:
                raise ValueError(f"{name!r} is one of the planners of {key}: choose another name")
            if each.name == name:
                notices.warn(f"the kernel {name!r} of ({op!r}, {variant!r}) is replaced")
        limits = _as_set(vendors), _as_archs(archs), _as_set(devices)
        REGISTRY.add(op, variant, Implementation(name, fn, *limits, external=external or bool(key)))

    def unregister(self, op: str, variant: str, name: str) -> None:
        REGISTRY.remove(op, variant, name)

    def prefer(self, op: str, variant: str, name: str | None) -> None:
        """Make `name` what `"auto"` gives, and what the op's override tries first. None restores the usual order."""
        if name in (AUTO, EAGER):
            raise ValueError(f"{name!r} is no kernel's name. None restores the usual order")
        if name is not None:
            self._find(op, variant, name)
            key = join_key(op, variant)
            if key not in DECLARED and torch_private.find_overload(key):
                notices.warn(f"the aten op {key} is not overridden, so only an OpSlot will use {name!r}")
            elif key in DECLARED and key in always_routed():
                notices.warn(f"the default policy does not override {key}: enable it with policy='triton'")
        REGISTRY.prefer(op, variant, name)

    def list_available(self, op: str, variant: str) -> list[str]:
        """The names that can run here, best first.

        The preferred one comes first. Then come those for the architecture, the vendor, the device type and any
        machine, the newest first in each group. External ones come last.
        """
        _load_providers()
        preferred = REGISTRY.preferred(op, variant)
        ordered = [*([preferred] if preferred else []), *_usual(op, variant)]
        ordered += [each for each in REGISTRY.implementations(op, variant) if each.external]
        return list(dict.fromkeys(each.name for each in ordered if not _obstacle(each)))

    def resolve(self, op: str, variant: str, name: str) -> Kernel | None:
        """The kernel called `name`. `"eager"` gives None, and `"auto"` the best one here, or None if none can run."""
        if name == EAGER:
            return None
        chosen = self._find(op, variant, name)
        if chosen is None:
            return None
        if key := _declared_key(op, variant):
            if get_backend_state().vendor is None:
                raise RuntimeError(f"{key} is a dispatcher op, whose kernels need an accelerator")
            return direct.slot_kernel(key, chosen if chosen.external else None)
        if not chosen.external:
            return chosen.fn
        usual = _usual(op, variant)
        return external.slot_kernel(join_key(op, variant), chosen, usual[0].fn if usual else None)

    def _find(self, op: str, variant: str, name: str) -> Implementation | None:
        load_kernels()
        available, usual = self.list_available(op, variant), _usual(op, variant)
        named = {each.name: each for each in REGISTRY.implementations(op, variant)}
        if not named:
            variants = REGISTRY.variants(op)
            known = f"its variants are {', '.join(map(repr, variants))}" if variants else "the op is unknown"
            raise KeyError(f"no kernel is registered for ({op!r}, {variant!r}): {known}. Choose from: {EAGER!r}")
        if name == AUTO:
            preferred = REGISTRY.preferred(op, variant)
            return preferred if preferred and preferred.name in available else usual[0] if usual else None
        choices = f"Choose from: {', '.join(map(repr, [*available, AUTO, EAGER]))}"
        if name not in named:
            raise KeyError(f"({op!r}, {variant!r}) has no kernel called {name!r}. {choices}")
        if name not in available:
            raise RuntimeError(
                f"the kernel {name!r} of ({op!r}, {variant!r}) is unusable: {_obstacle(named[name])}. {choices}"
            )
        key = _declared_key(op, variant)
        if key and not named[name].external and name != usual[0].name:
            raise RuntimeError(f"{key} is a dispatcher op, which always tries {usual[0].name!r} first. {choices}")
        return named[name]

    def get_kernel(self, kernel_type: enum.Enum | str, device_type: enum.Enum | str) -> Any:
        """The `MetaKernel` class that is registered for a `KernelType` and a `DeviceType`, or None."""
        registered = REGISTRY.implementations(MODEL_KERNEL, _as_text(kernel_type))
        return next((each.fn for each in registered if each.name == _as_text(device_type)), None)


KERNEL_REGISTRY = KernelRegistry()


def _is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


class OpSlot:
    """Made at a modelling file's top level, and bound once the configuration is known.

    In `forward`: `if slot.use_non_eager_impl: return slot(x, weight, eps)`, and then the eager code.
    """

    def __init__(self, op: str, variant: str) -> None:
        self.op = op
        self.variant = variant
        self._name: str | None = None
        self._kernel: Kernel | None = None

    def bind(self, name: str) -> None:
        """Resolve `name` in `KERNEL_REGISTRY`. If that fails, the slot stays as it was."""
        kernel = KERNEL_REGISTRY.resolve(self.op, self.variant, name)
        if self._name not in (None, name) and _is_first_rank():
            notices.warn(f"{self!r} is rebound to {name!r}, which changes every model that shares the slot")
        self._name, self._kernel = name, kernel

    @property
    def use_non_eager_impl(self) -> bool:
        return self._kernel is not None

    def bound_kernel(self) -> Kernel | None:
        """None while the slot is unbound or eager."""
        return self._kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._kernel is None:
            raise RuntimeError(f"{self!r} has no kernel to call: bind() one, or check use_non_eager_impl first")
        return self._kernel(*args, **kwargs)

    def __repr__(self) -> str:
        state = "unbound" if self._name is None else f"bound to {self._name!r}"
        if self._kernel is not None:
            state += f" ({getattr(self._kernel, '__name__', self._kernel)})"
        return f"OpSlot({self.op!r}, {self.variant!r}, {state})"
