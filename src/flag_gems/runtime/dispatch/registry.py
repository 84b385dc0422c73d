"""The one registry: named implementations of each (op, variant), and which machines each one supports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Implementation:
    name: str
    fn: Callable[..., Any]
    vendors: frozenset[str] = frozenset()  # empty: any
    archs: frozenset[str] = frozenset()
    devices: frozenset[str] = frozenset()  # device types, for an OpSlot's kernels
    external: bool = False  # `fn` takes real tensors and may decline. It runs only when it is named or preferred
    obstacle: str = ""  # why the library that provides it cannot be used

    def supports(self, vendor: str | None, arch: str | None) -> bool:
        return (not self.vendors or vendor in self.vendors) and (not self.archs or arch in self.archs)


class Registry:
    """For an aten overload such as `add.Tensor`, the op is `add` and the variant `Tensor`. Our `fn` is its planner."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], dict[str, Implementation]] = {}
        self._preferred: dict[tuple[str, str], str] = {}
        self.listeners: list[Callable[[str, str], None]] = []  # told of each (op, variant) that changes
        self.providers: list[Callable[[], None]] = []  # each registers its kernels, before a user looks one up

    def add(self, op: str, variant: str, implementation: Implementation) -> None:
        named = self._entries.setdefault((op, variant), {})
        named.pop(implementation.name, None)
        named[implementation.name] = implementation
        self._changed(op, variant)

    def remove(self, op: str, variant: str, name: str) -> None:
        del self._entries[op, variant][name]
        if self._preferred.get((op, variant)) == name:
            del self._preferred[op, variant]
        self._changed(op, variant)

    def prefer(self, op: str, variant: str, name: str | None) -> None:
        if name is None:
            self._preferred.pop((op, variant), None)
        else:
            self._preferred[op, variant] = name
        self._changed(op, variant)

    def preferred(self, op: str, variant: str) -> Implementation | None:
        """The one that the user chose, unless its provider has been turned off."""
        name = self._preferred.get((op, variant))
        chosen = None if name is None else self._entries[op, variant].get(name)
        return None if chosen is None or chosen.obstacle else chosen

    def preferences(self) -> dict[str, Implementation]:
        """Each `preferred`, by key."""
        return {join_key(*each): chosen for each in list(self._preferred) if (chosen := self.preferred(*each))}

    def implementations(self, op: str, variant: str) -> list[Implementation]:
        return list(self._entries.get((op, variant), {}).values())

    def variants(self, op: str) -> list[str]:
        return [variant for (name, variant), named in self._entries.items() if name == op and named]

    def candidates(self, op: str, variant: str, vendor: str | None, arch: str | None) -> list[Implementation]:
        """Those that support the machine, in the order architecture, vendor, generic; among equals, newest first.

        External ones are left out.
        """
        named = reversed(self.implementations(op, variant))
        usable = [each for each in named if each.supports(vendor, arch) and not each.external]
        return sorted(usable, key=lambda each: (not each.archs, not each.vendors, not each.devices))

    def _changed(self, op: str, variant: str) -> None:
        for listener in self.listeners:
            listener(op, variant)


REGISTRY = Registry()


def split_key(key: str) -> tuple[str, str]:
    op, _, variant = key.partition(".")
    return op, variant or "default"


def join_key(op: str, variant: str) -> str:
    return op if variant == "default" else f"{op}.{variant}"
