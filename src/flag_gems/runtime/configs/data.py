"""Tuning data: heuristics, routing and search spaces, from the architecture's, the vendor's and the generic layer."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flag_gems.runtime.configs import for_authors, spaces
from flag_gems.runtime.configs.rules import Computed, Config, Rule, read_rule
from flag_gems.runtime.configs.store import Store, folder_for, gpu_name
from flag_gems.runtime.storage.yaml_files import Table, entries_of, read_lists, read_table

EVERY_CALL = "all"  # in `wins.yaml`: every compute-bound call that `routing.yaml` does not leave to stock

_LAUNCH_DEFAULTS = {"num_warps": 4, "num_stages": 2, "num_ctas": 1, "maxnreg": None}
_NO_STORE = Store(None)
_PYTHON_MODULES = ("heuristics", "heuristics_config_utils")  # the second is FlagGems' name


class Tuning:
    def __init__(self, layers: Sequence[str]) -> None:
        self.layers = layers
        self.folders = [Path(importlib.import_module(layer).__path__[0]) for layer in layers]
        self.files: list[Path] = []
        self.heuristics: dict[str, list[Rule | Computed]] = {}
        self.routing: dict[str, list[Rule]] = {}
        self.wins: dict[str, list[Rule]] = {}  # compute-bound calls that were measured faster than stock
        self._functions: dict[str, dict[str, Any]] = {}
        for layer, folder in zip(layers, self.folders):
            self._read_rules(folder, "heuristics.yaml", self.heuristics)
            self._read_rules(folder, "routing.yaml", self.routing)
            self._read_functions(layer)
        # A measurement holds for one architecture, so the layers beneath it pass on no wins.
        self._read_rules(self.folders[0], "wins.yaml", self.wins)
        self.wins_everywhere = self.is_measured_win(EVERY_CALL, {})
        self._spaces: dict[str, list[Table]] = {}  # by file name
        self.stores: dict[int, Store] = {}  # by device index
        self._is_trying = False
        self.forced: dict[str, Config] = {}  # by name; see `trying`
        self.consulted: list[tuple[str, dict[str, Any], Config]] | None = None  # (name, features, config)

    def find(self, filename: str) -> list[Path]:
        """In each layer that has it, the most specific first."""
        return [file for folder in self.folders if (file := find_file(folder, filename))]

    def _read_rules(self, folder: Path, filename: str, rules: dict[str, list[Any]]) -> None:
        if file := find_file(folder, filename):
            self.files.append(file)
            for name, entries in read_lists(file).items():
                rules.setdefault(name, []).extend(read_rule(entry, rules is self.heuristics) for entry in entries)

    def _read_functions(self, layer: str) -> None:
        for module in _PYTHON_MODULES:
            if importlib.util.find_spec(f"{layer}.{module}"):
                for name, functions in importlib.import_module(f"{layer}.{module}").HEURISTICS_CONFIGS.items():
                    self._functions.setdefault(name, functions)
                    self.heuristics.setdefault(name.lower(), []).append(Computed(functions))

    def store(self, driver: Any, index: int) -> Store:
        """What `flag-gems tune` and `Kernel.autotune` found for a device. It is read once."""
        if self._is_trying:
            return _NO_STORE
        if index not in self.stores:
            self.stores[index] = Store(folder_for(gpu_name(driver, index), self.layers[0]))
        return self.stores[index]

    @contextlib.contextmanager
    def trying(self, forced: dict[str, Config]) -> Iterator[list[tuple[str, dict[str, Any], Config]]]:
        """What is planned meanwhile takes `forced` configs in the place of stored ones. Yields what it consults."""
        before = self.forced, self.consulted, self.stores, self._is_trying
        self.forced, self.consulted, self.stores, self._is_trying = forced, [], {}, True
        try:
            yield self.consulted
        finally:
            self.forced, self.consulted, self.stores, self._is_trying = before

    def routes_to_stock(self, name: str, features: Mapping[str, Any]) -> bool:
        for rule in self.routing.get(name, ()):
            if rule.matches(features):
                return True
        return False

    def is_measured_win(self, name: str, features: Mapping[str, Any]) -> bool:
        return any(rule.matches(features) for rule in self.wins.get(name, ()))

    def config(self, name: str, default: Config, features: dict[str, Any], tuned: Config | None = None) -> Config:
        config = default
        for rule in self.heuristics.get(name, ()):
            if rule.matches(features):
                config = rule.apply(default, features)
                break
        if tuned:
            config = {**config, **tuned}
        if name in self.forced:
            config = {**config, **self.forced[name]}
        if self.consulted is not None:
            self.consulted.append((name, features, config))
        return config

    def _space_in(self, filename: str, name: str) -> list[Config]:
        """From the most specific layer that has `name`. Other names are not read: one may only hold a YAML anchor."""
        if filename not in self._spaces:
            self._spaces[filename] = [read_table(file, folds=False) for file in self.find(filename)]
        for table in self._spaces[filename]:
            if (key := table.spelling(name)) is not None:
                return spaces.expand_space(entries_of(table, key))
        return []

    def search_space(self, name: str, wide: bool | None = None) -> list[Config]:
        """Unless `wide` says which, `flagtune` chooses between the ordinary space and the wider one."""
        configs = self._space_in("tune_configs.yaml", name)
        return self.widen(name, configs) if (spaces.is_widened(name) if wide is None else wide) else configs

    def widen(self, name: str, configs: list[Config]) -> list[Config]:
        """`configs`, and those of `expand_configs.yaml` or else their neighbours."""
        more = self._space_in("expand_configs.yaml", name)
        return spaces.distinct(configs + more) if more else spaces.with_neighbours(configs)

    def triton_configs(self, name: str, wide: bool | None = None) -> list[Any]:
        import triton

        own = self._space_in("tune_configs.yaml", name)
        space = for_authors.users_space(name) or own or for_authors.shared_space(name)
        configs = []
        for flat in self.widen(name, space) if (spaces.is_widened(name) if wide is None else wide) else space:
            constants = {key: value for key, value in flat.items() if key not in _LAUNCH_DEFAULTS}
            options = {option: flat.get(option, default) for option, default in _LAUNCH_DEFAULTS.items()}
            configs.append(triton.Config(constants, **options))
        return configs

    def python_heuristics(self, name: str) -> dict[str, Any] | None:
        """`HEURISTICS_CONFIGS[name]` from the most specific layer that has it."""
        found = (for_authors.users_heuristics(), self._functions, for_authors.SHARED_HEURISTICS)
        return next((each[name] for each in found if name in each), None)


def find_file(folder: Path, filename: str) -> Path | None:
    """`filename`, or else the same in another letter case or with `.yml`."""
    if (folder / filename).is_file():
        return folder / filename
    spellings = (filename, filename.replace(".yaml", ".yml"))
    return next((each for each in sorted(folder.glob("*.[yY]*")) if each.name.lower() in spellings), None)
