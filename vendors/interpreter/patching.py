"""Patches to `triton.language` that can be listed and undone, whichever release of Triton makes them."""

from __future__ import annotations

from typing import Any

import triton.language as tl
from triton.language import semantic
from triton.runtime import interpreter

from flag_gems.runtime.adapters import triton_private

ABSENT = object()

# What turns `tl` calls into builder calls: a class since Triton 3.4, and before that a module of functions.
SEMANTIC: Any = getattr(semantic, "TritonSemantic", semantic)
FIRST_OPERAND = 0 if SEMANTIC is semantic else 1  # after `self`

Change = tuple[Any, str, Any, Any]  # owner, attribute, value while interpreting, value otherwise


class Patches:
    """Begins with those of Triton's interpreter."""

    def __init__(self) -> None:
        class Namespace:
            __globals__ = {"tl": tl, "core": tl.core}

        self._originals: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        if triton_private.NEEDS_BACKPORTS:  # these releases keep no record of what they patch
            classes = [each for each in vars(tl.core).values() if isinstance(each, type)]
            before = [(owner, dict(vars(owner))) for owner in (tl, tl.core, tl.math, *classes)]
            interpreter._patch_lang(Namespace)
            for owner, was in before:
                for name in [name for name, value in vars(owner).items() if value is not was.get(name, ABSENT)]:
                    self._originals[id(owner), name] = owner, name, was.get(name, ABSENT)
        else:
            scope = interpreter._patch_lang(Namespace)
            patched = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
            scope.restore()
            for owner, name, value in patched:
                self.add(owner, name, value)

    def add(self, owner: Any, name: str, value: Any) -> None:
        self._originals.setdefault((id(owner), name), (owner, name, vars(owner).get(name, ABSENT)))
        setattr(owner, name, value)

    def take_off(self) -> list[Change]:
        changes = [(owner, name, getattr(owner, name), was) for owner, name, was in self._originals.values()]
        undo(changes)
        return changes


def undo(changes: list[Change]) -> None:
    for owner, name, _, original in changes:
        delattr(owner, name) if original is ABSENT else setattr(owner, name, original)
