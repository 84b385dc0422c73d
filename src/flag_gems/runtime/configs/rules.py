"""The rules of `heuristics.yaml` and `routing.yaml`. They are data, and nothing in them is evaluated."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from flag_gems.runtime.storage.yaml_files import Table

Config = dict[str, Any]

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_FIELDS = ("when", "use", "keep", "why", "measured")  # the last three are for people and for `tune --export`


class Rule:
    """Matches when each feature is one of a set of values, or within an inclusive range."""

    __slots__ = ("among", "ranges", "use", "line", "_is_respelled")

    def __init__(self, when: Mapping[str, Any], use: Config, line: int = 0) -> None:
        """Each test in `when` is a list of values, or a mapping with `min` or `max`."""
        self.among = tuple((name, tuple(test)) for name, test in when.items() if not isinstance(test, Mapping))
        self.ranges = tuple(
            (name, test.get("min", -math.inf), test.get("max", math.inf))
            for name, test in when.items()
            if isinstance(test, Mapping)
        )
        self.use = use
        self.line = line
        self._is_respelled = False

    def matches(self, features: Mapping[str, Any]) -> bool:
        for name, values in self.among:
            if features.get(name) not in values:
                return False
        for name, low, high in self.ranges:
            if name not in features or not low <= features[name] <= high:
                return False
        return True

    def apply(self, default: Config, features: Mapping[str, Any]) -> Config:
        if not self._is_respelled:
            self.use, self._is_respelled = respelled(self.use, default), True
        return {**default, **self.use}


class Computed:
    """An entry of a layer's `HEURISTICS_CONFIGS`, in the place of a rule that always matches."""

    def __init__(self, functions: Mapping[str, Callable[[Config], Any]]) -> None:
        self._functions = functions

    def matches(self, features: Mapping[str, Any]) -> bool:
        return True

    def apply(self, default: Config, features: Mapping[str, Any]) -> Config:
        """As with `triton.heuristics`, each function sees what those before it returned."""
        config = dict(default)
        for key, function in self._functions.items():
            config[key] = function({**config, **features})
        return config


def respelled(config: Config, default: Config) -> Config:
    """With each key in the letter case that `default` gives it."""
    spelling = {key.lower(): key for key in (*LAUNCH_OPTIONS, *default)}
    return {key if key in default else spelling.get(key.lower(), key): value for key, value in config.items()}


def _unquoted(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def checked(table: Table, key: Any, value: Any) -> Any:
    """`value` for the `key` of `table`. A launch option's is a whole number; a kernel's constant is as written."""
    if not isinstance(key, str):
        raise table.error(f"a constant's name is a word, not {key!r}", key)
    if key.lower() not in LAUNCH_OPTIONS or value is None:
        return value
    number = int(value) if isinstance(value, float) and value.is_integer() else _unquoted(value)
    if type(number) is not int:
        raise table.error(f"{key!r} takes a whole number, not {value!r}", key)
    return number


def _read_use(table: Table) -> Config:
    for key, value in table.items():
        if not isinstance(value, (bool, int, float, str, type(None))):
            raise table.error(f"{key!r} takes one number, flag or word, not {value!r}", key)
    return {key: checked(table, key, _unquoted(value)) for key, value in table.items()}


def read_rule(entry: Table, has_use: bool) -> Rule:
    if unknown := [key for key in entry if str(key).strip().lower() not in _FIELDS]:
        raise entry.error(f"a rule is a mapping with {', '.join(map(repr, _FIELDS))}, not {unknown[0]!r}", unknown[0])
    entry = entry.folded()
    if entry.get("keep") not in (None, True, False):
        raise entry.error(f"`keep` is true or false, not {entry['keep']!r}. Give the reason as `why`", "keep")
    for key in ("when", "use"):
        value = entry.get(key)
        is_empty = value is None or (key == "use" and value in ([], ""))
        if not is_empty and not isinstance(value, Table):
            raise entry.error(f"`{key}` takes a mapping, not {value!r}", key)
    when = entry["when"].folded() if entry.get("when") else {}
    use = _read_use(entry["use"]) if has_use and entry.get("use") else {}
    return Rule({name: _read_test(when, name) for name in when}, use, entry.line)


def _read_test(when: Any, name: str) -> Any:
    test = when[name]
    if isinstance(test, Table):
        test = test.folded()
        if test.keys() - {"min", "max"}:
            raise test.error(f"the range of {name!r} takes only `min` and `max`")
        return {end: _read_bound(test, end) for end in test}
    values = test if isinstance(test, list) else [test]
    if any(isinstance(value, (list, dict, set)) for value in values):
        raise when.error(f"{name!r} takes a value, a list of values, or a range with `min` and `max`", name)
    if name == "dtype":
        values = [getattr(torch, str(value).lower().removeprefix("torch."), None) for value in values]
        if not all(isinstance(value, torch.dtype) for value in values):
            raise when.error(f"unknown dtype in {test!r}", name)
    words = [value for value in values if isinstance(value, str)]
    return [*values, *(word.lower() for word in words), *(int(word) for word in words if word.isdecimal())]


def _read_bound(test: Table, end: str) -> float:
    bound = test[end]
    try:
        return bound if type(bound) is int else float(bound)  # YAML takes 1e6 for a word
    except (TypeError, ValueError):
        raise test.error(f"`{end}` takes a number, not {bound!r}", end) from None
