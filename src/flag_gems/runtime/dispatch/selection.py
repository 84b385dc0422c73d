"""Turns a user's selector, a list of names or a YAML file, into aten keys."""

from __future__ import annotations

import difflib
import os
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.dispatch.names import keys_by_name
from flag_gems.runtime.observe import notices
from flag_gems.runtime.storage.yaml_files import Items, Table, read_yaml

Selector = str | os.PathLike[str] | Iterable[str] | None

_SECTIONS = ("include", "exclude")
_MOST_WARNINGS = 5  # each searches all names for the nearest
_MOST_UNKNOWN = 50  # a file with more unknown words than this, and than op names, is some other file
_LONGEST_NAME = 80


def all_keys() -> frozenset[str]:
    return frozenset(key for keys in keys_by_name().values() for key in keys)


def select(include: Selector, exclude: Selector) -> frozenset[str]:
    """The keys that `include` names (None: all that the vendor uses), less those that `exclude` names."""
    included = _used_by_vendor() if include is None else _resolve(include, "include")
    excluded = None if exclude is None else _resolve(exclude, "exclude")
    return (all_keys() if included is None else included) - (excluded or frozenset())


def _used_by_vendor() -> frozenset[str]:
    state = get_backend_state()
    vendor = state.vendor
    if vendor is None:
        return all_keys()
    if vendor.arch_unused_ops:
        state.ask_device()
    used = all_keys() if vendor.only_ops is None else _keys_for((name, "") for name in vendor.only_ops)
    return used - _keys_for((name, "") for name in vendor.unused_on(state.arch))


def _resolve(selector: Any, section: str) -> frozenset[str] | None:
    """None where the selector leaves the matter open."""
    names: list[tuple[Any, str]] | None  # each with where it was written
    if isinstance(selector, str) and selector == "default":
        shipped = get_backend_state().tuning.find("enable_configs.yaml")
        names = _read(shipped[0], section) if shipped else None
    elif isinstance(selector, os.PathLike) or (isinstance(selector, str) and _is_path(selector)):
        names = _read(selector, section)
        if names is None and section == "include":
            notices.warn(f"{os.fspath(selector)} has no `include` list, so it selects no op")
            names = []
    elif isinstance(selector, Iterable):
        names = [(name, "") for name in ([selector] if isinstance(selector, str) else selector)]
    else:
        raise TypeError(f"a selector is a list of op names or a YAML file's path, not {type(selector).__name__}")
    return None if names is None else _keys_for(names)


def _is_path(text: str) -> bool:
    if _normalise([text])[0] in keys_by_name():
        return False
    return text.lower().endswith((".yaml", ".yml")) or os.sep in text or Path(text).is_file()


def read_names(path: str | os.PathLike[str], section: str) -> list[str] | None:
    """The names in a selection file's `include` or `exclude` list, or in a bare list. None if it has neither."""
    names = _read(path, section)
    return None if names is None else [name for name, _ in names]


def _read(path: str | os.PathLike[str], section: str) -> list[tuple[Any, str]] | None:
    holder: Any = read_yaml(path)
    if isinstance(holder, Table):
        holder = holder.folded(_SECTIONS)
        if holder.get(section) is None:
            return None
        holder = holder[section] if isinstance(holder[section], Items) else holder
    if holder is None:
        return None
    names = []
    for item in [section] if isinstance(holder, Table) else range(len(holder)):
        if not isinstance(holder[item], (str, type(None))):
            raise holder.error(f"`{section}` must be a list of op names, not {holder[item]!r}", item)
        # Names without their dashes or brackets arrive as one string.
        names += [(name, f"{holder.where(item)}: ") for name in (holder[item] or "").replace(",", " ").split()]
    spelled = dict(zip(_normalise([name for name, _ in names]), names))
    unknown = [written for name, written in spelled.items() if name not in keys_by_name() and not _is_aten(name)]
    if len(unknown) > max(_MOST_UNKNOWN, len(spelled) // 2):
        name, where = unknown[0]
        problem = f"{len(unknown)} of its {len(spelled)} words are not ops, starting with {name[:_LONGEST_NAME]!r}"
        raise ValueError(f"{where}this is not a list of op names: {problem}")
    return names


def _normalise(names: Iterable[Any]) -> list[str]:
    """Each without `aten::` or the like, and in the letter case of the op that it names."""
    known = keys_by_name()
    by_lower_case: dict[str, str] = {}  # built only if needed, since `enable()` comes through here
    normalised = []
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"an op's name is a string, not {type(name).__name__}: {name!r}")
        name = re.sub(r"^(torch\.ops\.)?(aten(::|\.))?", "", name.strip(), flags=re.IGNORECASE)
        if name not in known and not by_lower_case:
            by_lower_case = {each.lower(): each for each in reversed(known)}
        normalised.append(name if name in known else by_lower_case.get(name.lower(), name))
    return normalised


def _is_aten(name: str) -> bool:
    return name.replace(".", "").isidentifier() and bool(torch_private.variants_of(name.partition(".")[0]))


def _keys_for(names: Iterable[tuple[Any, str]]) -> frozenset[str]:
    """Each name comes with where it was written. Those that select nothing get a warning."""
    names, known = list(names), keys_by_name()
    places = dict(zip(_normalise(name for name, _ in names), (where for _, where in names)))
    ignored = [name for name in places if name not in known]
    for name in ignored[:_MOST_WARNINGS]:
        [nearest] = difflib.get_close_matches(name[:_LONGEST_NAME], known, n=1, cutoff=0)
        what = "is not overridden" if _is_aten(name) else "is not an op"
        notices.warn(f"{places[name]}ignoring {name[:_LONGEST_NAME]!r}, which {what}. The nearest match is {nearest!r}")
    if rest := ignored[_MOST_WARNINGS:]:
        listed = textwrap.shorten(", ".join(rest), 1000, placeholder=" ...")
        notices.warn(f"{places[rest[0]]}ignoring {len(rest)} more names that select no op: {listed}")
    return frozenset(key for name in places for key in known.get(name, ()))
