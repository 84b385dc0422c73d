"""Turns a user's selector, a list of names or a YAML file, into aten keys."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flag_gems.runtime import notices, torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.names import keys_by_name
from flag_gems.runtime.yaml_files import read_yaml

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
    if isinstance(selector, str) and selector == "default":
        shipped = get_backend_state().tuning.find("enable_configs.yaml")
        names = _read(shipped[0], section) if shipped else None
    elif isinstance(selector, os.PathLike) or (isinstance(selector, str) and _is_path(selector)):
        names = _read(selector, section)
        if names is None and section == "include":
            notices.warn(f"{os.fspath(selector)} has no `include` list, so it selects no op")
            names = []
    elif isinstance(selector, str):
        names = [selector]
    elif isinstance(selector, Iterable):
        names = list(selector)
    else:
        raise TypeError(f"a selector is a list of op names or a YAML file's path, not {type(selector).__name__}")
    return None if names is None else frozenset(key for name in names for key in _keys_for(name))


def _is_path(text: str) -> bool:
    if _normalise(text) in keys_by_name():
        return False
    return text.lower().endswith((".yaml", ".yml")) or os.sep in text or Path(text).is_file()


def _read(path: str | os.PathLike[str], section: str) -> list[str] | None:
    content = read_yaml(path)
    if isinstance(content, dict):
        sections = {str(name).strip().lower(): names for name, names in content.items()}
        unknown = [name for name in sections if name not in _SECTIONS]
        if unknown:
            raise ValueError(f"{os.fspath(path)}: unknown key {unknown[0]!r}; expected `include` or `exclude`")
        content = sections.get(section)
    if content is None:
        return None
    names = [content] if isinstance(content, str) else content
    if not isinstance(names, list) or not all(name is None or isinstance(name, str) for name in names):
        raise ValueError(f"{os.fspath(path)}: `{section}` must be a list of op names")
    return [name for name in names if name]


def _normalise(name: str) -> str:
    return name.strip().removeprefix("torch.ops.").removeprefix("aten::").removeprefix("aten.")


def _keys_for(name: Any) -> list[str]:
    if not isinstance(name, str):
        raise TypeError(f"an op's name is a string, not {type(name).__name__}: {name!r}")
    name = _normalise(name)
    known = keys_by_name()
    if name in known:
        return known[name]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
    is_aten = name.replace(".", "").isidentifier() and torch_private.variants_of(name.partition(".")[0])
    what = "is not overridden" if is_aten else "is no op's name"
    notices.warn(f"ignoring {name!r}, which {what}. The nearest match is {nearest[0]!r}")
    return []
