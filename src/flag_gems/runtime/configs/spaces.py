"""Search spaces in FlagGems' `tune_configs.yaml` format, and the switch for wider ones."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable
from typing import Any

from flag_gems.runtime.configs.rules import LAUNCH_OPTIONS, Config, checked
from flag_gems.runtime.storage.yaml_files import Items, Table

MOST_CONFIGS = 10_000  # in one search space
EVERY_NAME = "*"

widened: frozenset[str] | None = None  # set by `flagtune`; until then the environment decides


def expand_space(entries: Items) -> list[Config]:
    """The configs of one name, each flat: kernel constants beside launch options."""
    configs: list[Config] = []
    for entry in entries:
        axes = _axes(entry) if entry.spelling("gen") else [[_flat(entry)]]
        count = len(configs) + math.prod(map(len, axes))
        if count > MOST_CONFIGS:
            raise entry.error(f"{count} configs, which is more than the limit of {MOST_CONFIGS} for a search space")
        product = [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*axes)]
        configs += reversed(product)
    return configs


def _constants(table: Table) -> Config:
    return {key: checked(table, key, value) for key, value in table.items()}


def _beside_meta(table: Table) -> dict[Any, Any]:
    """By key, what it sets: a launch option, in any letter case, or else the kernel's constant of just that name."""
    options = {table.spelling(option): option for option in LAUNCH_OPTIONS}
    return {key: options.get(key, key) for key in table if key != table.spelling("META")}


def _flat(entry: Table) -> Config:
    meta = entry.get(entry.spelling("META"))
    if meta is not None and not isinstance(meta, Table):
        raise entry.error(f"`META` takes a mapping, not {meta!r}", entry.spelling("META"))
    others = {name: checked(entry, key, entry[key]) for key, name in _beside_meta(entry).items()}
    return {**(_constants(meta) if meta else {}), **others}


def _axes(entry: Table) -> list[list[Config]]:
    """Of an entry in the generated form: for each parameter, or for `META` as a whole, its choices."""

    def choices(table: Table, key: str) -> list[Any]:
        value = table[key]
        if isinstance(value, str):
            if entry.spelling(value) is None:
                raise table.error(f"param_map names the list {value!r}, which is missing", key)
            value = entry[entry.spelling(value)]
        return value if isinstance(value, list) else [value]

    parameters = entry.get(entry.spelling("param_map"))
    if not isinstance(parameters, Table):
        raise entry.error("an entry with `gen` needs a `param_map` mapping", entry.spelling("gen"))
    meta_key = parameters.spelling("META")
    meta, axes, sources = parameters.get(meta_key), [], {}
    if isinstance(meta, Table):
        sources = {key: (meta, key) for key in meta}
    elif meta is not None:
        if not all(isinstance(each, Table) for each in choices(parameters, meta_key)):
            raise parameters.error("`META` takes a mapping, or a list of mappings", meta_key)
        axes.append([_constants(each) for each in choices(parameters, meta_key)])
    sources |= {name: (parameters, key) for key, name in _beside_meta(parameters).items()}
    return axes + [[{name: checked(*source, each)} for each in choices(*source)] for name, source in sources.items()]


def distinct(configs: Iterable[Config]) -> list[Config]:
    return list({repr(sorted(each.items())): each for each in configs}.values())


def with_neighbours(configs: list[Config]) -> list[Config]:
    """And each of them with half and twice the warps, and with one stage less and more, where it sets those."""
    wider = list(configs)
    for config in configs:
        if warps := config.get("num_warps"):
            wider += [{**config, "num_warps": each} for each in (warps // 2, warps * 2) if 1 <= each <= 16]
        if stages := config.get("num_stages"):
            wider += [{**config, "num_stages": each} for each in (stages - 1, stages + 1) if each]
    return distinct(wider)[:MOST_CONFIGS]


def flag(variable: str) -> bool | None:
    """None if the environment variable is unset or empty."""
    text = os.environ.get(variable, "").strip().lower()
    if text and text not in ("1", "true", "on", "yes", "0", "false", "off", "no"):
        raise ValueError(f"{variable}={os.environ[variable]!r} is neither 0 nor 1")
    return text in ("1", "true", "on", "yes") if text else None


def names_in(text: str) -> frozenset[str]:
    return frozenset(text.lower().replace(",", " ").replace(";", " ").split())


def is_widened(*names: str) -> bool:
    """Whether the wider space is switched on for any of `names`."""
    chosen = widened
    if chosen is None:
        is_on, listed = flag("USE_FLAGTUNE"), names_in(os.environ.get("FLAGTUNE_INCLUDE", ""))
        chosen = frozenset() if is_on is False else listed or frozenset([EVERY_NAME] if is_on else [])
    return EVERY_NAME in chosen or any(name.lower() in chosen for name in names)
