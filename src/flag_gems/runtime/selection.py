"""Turns a user's selector, a list of names or a YAML file, into aten keys."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flag_gems.runtime import notices, torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.names import keys_by_name
from flag_gems.runtime.yaml_files import Items, Table, read_yaml

Selector = str | os.PathLike[str] | Iterable[str] | None

_SECTIONS = ("include", "exclude")


def all_keys() -> frozenset[str]:
    return frozenset(key for keys in keys_by_name().values() for key in keys)


def select(include: Selector, exclude: Selector) -> frozenset[str]:
    """The keys that `include` names (None: all that the vendor uses), less those that `exclude` names."""
    included = _used_by_vendor() if include is None else _resolve(include, "include")
    excluded = None if exclude is None else _resolve(exclude, "exclude")
    return (all_keys() if included is None else included) - (excluded or frozenset())


def _used_by_vendor() -> frozenset[str]:
    vendor = get_backend_state().vendor
    if vendor is None:
        return all_keys()
    used = (
        all_keys() if vendor.only_ops is None else frozenset(key for name in vendor.only_ops for key in _keys_for(name))
    )
    return used - {key for name in vendor.unused_ops for key in _keys_for(name)}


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
    return None if names is None else frozenset(key for name in names for key in _keys_for(*name))


def _is_path(text: str) -> bool:
    if _normalise(text) in keys_by_name():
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
            raise holder.error(f"`{section}` must be a list of op names, and {holder[item]!r} is none", item)
        # Names without their dashes or brackets arrive as one string.
        names += [(name, f"{holder.where(item)}: ") for name in (holder[item] or "").replace(",", " ").split()]
    return names


def _normalise(name: str) -> str:
    name = re.sub(r"^(torch\.ops\.)?(aten(::|\.))?", "", name.strip(), flags=re.IGNORECASE)
    known = keys_by_name()
    return name if name in known else next((each for each in known if each.lower() == name.lower()), name)


def _keys_for(name: Any, where: str = "") -> list[str]:
    if not isinstance(name, str):
        raise TypeError(f"an op's name is a string, not {type(name).__name__}: {name!r}")
    name = _normalise(name)
    known = keys_by_name()
    if name in known:
        return known[name]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
    is_aten = name.replace(".", "").isidentifier() and torch_private.variants_of(name.partition(".")[0])
    what = "is not overridden" if is_aten else "is no op's name"
    notices.warn(f"{where}ignoring {name!r}, which {what}. The nearest match is {nearest[0]!r}")
    return []
