"""Turning the library on and off. Overrides are process-wide, and the innermost scope decides."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.devices import stack
from flag_gems.runtime.dispatch import scopes
from flag_gems.runtime.dispatch.names import function_names, keys_by_name
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.dispatch.scopes import CommandOptions, Scope, Settings
from flag_gems.runtime.dispatch.selection import Selector, all_keys, select
from flag_gems.runtime.observe import notices
from flag_gems.runtime.observe.record import Recorder
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.composed import always_routed
from flag_gems.runtime.precision_register import PrecisionCheckRegister

PathLike = str | os.PathLike[str]

aten_lib = torch.library.Library("aten", "IMPL")  # accepted for compatibility; nothing is registered with it


class registrar:
    """Stands for FlagGems' default registrar."""


_DEFAULT_REGISTRAR = registrar
_is_in_stock: dict[str, bool] = {}  # by key


def _with_indispensable(keys: frozenset[str]) -> frozenset[str]:
    """Adds the keys that these need, such as their backward's, wherever stock has no kernel for them."""
    dispatch_key = get_overrides().dispatch_key
    # Each is asked about before it is first overridden: afterwards our kernel would count as stock's.
    for key in {key for each in DECLARED.values() for key in each.needs} - _is_in_stock.keys():
        _is_in_stock.setdefault(key, torch_private.has_stock_kernel(key, dispatch_key))
    return keys | {other for key in keys for other in DECLARED[key].needs if not _is_in_stock[other]}


def _settings(include: Selector, exclude: Selector, policy: str | None) -> Settings:
    """Checks everything before anything changes."""
    command = scopes.applied.command
    policy = command.policy if policy is None else policy
    chosen = os.environ.get("GEMS_POLICY", "").strip().lower() or "fastest" if policy is None else policy
    if chosen not in ambient.POLICIES:
        source = "GEMS_POLICY" if policy is None else "policy"
        raise ValueError(f"{source}={chosen!r} is no policy. Choose from: {', '.join(ambient.POLICIES)}")
    if get_backend_state().vendor is None:
        message = "found no accelerator, so nothing is enabled. "
        message += "Set GEMS_VENDOR=interpreter to run the kernels on the CPU"
        if problem := stack.why_unusable():
            message = f"nothing is enabled, and PyTorch's own kernels run: {problem}"
        notices.warn_once("no accelerator", message)
        return Settings()
    get_overrides()  # loads the ops that selectors name
    keys = select(include, exclude)
    if include is not None and (overruled := keys & command.excluded):
        names = ", ".join(sorted({DECLARED[key].name for key in overruled}))
        notices.warn_once(f"overruled {names}", f"the options of `flag-gems run` leave these ops to PyTorch: {names}")
    keys -= command.excluded
    if chosen == "fastest":
        keys -= always_routed()
    # Without `record`, an inner scope goes on writing the outer one's log.
    return Settings(_with_indispensable(keys), chosen, scopes.applied.recorder, is_on=True, command=command)


def _recorded(settings: Settings, once: bool, path: PathLike | None, earlier: Recorder | None = None) -> Settings:
    if not settings.is_on:
        return settings
    return replace(settings, recorder=Recorder(path, once, scopes.open_logs(), earlier))


def _check_compatibility(lib: Any, registrar: Any) -> None:
    if lib is not None and not isinstance(lib, torch.library.Library):
        raise TypeError(f"the first argument is a torch.library.Library, not {lib!r}. Pass selectors by keyword")
    if registrar not in (None, _DEFAULT_REGISTRAR, PrecisionCheckRegister):
        raise TypeError("custom registrar classes are not supported")


def enable(
    lib: Any = aten_lib,
    unused: Selector = None,
    registrar: Any = registrar,
    record: bool = False,
    once: bool = False,
    path: PathLike | None = None,
    *,
    policy: str | None = None,
) -> Scope:
    """Replace PyTorch's operators with Triton kernels, until `disable()` or the end of the `with` block.

    Args:
        unused: ops to leave to PyTorch: names, or the path of a YAML file with an `exclude` list.
        record: log each call to `path` (default `~/.flaggems/oplist.log`); with `once`, only the first of each op.
        policy: `"fastest"`, `"triton"` or `"strict"`. Defaults to `GEMS_POLICY`, and then to `"fastest"`.
    """
    _check_compatibility(lib, registrar)
    settings = _settings(None, unused, policy)
    return Scope(_recorded(settings, once, path) if record else settings)


def only_enable(
    lib: Any = aten_lib,
    include: Selector = None,
    registrar: Any = registrar,
    record: bool = False,
    once: bool = False,
    path: PathLike | None = None,
    *,
    policy: str | None = None,
) -> Scope:
    """As `enable`, for only the ops in `include`: names, or the path of a YAML file with an `include` list."""
    _check_compatibility(lib, registrar)
    settings = _settings("default" if include is None else include, None, policy)
    return Scope(_recorded(settings, once, path) if record else settings)


def disable() -> Scope:
    """Give every operator back to PyTorch, until the next `enable()` or the end of the `with` block."""
    return Scope(Settings(command=scopes.applied.command))


def enable_for_script(include: Selector, exclude: Selector, policy: str | None) -> None:
    """For `flag-gems run`: what the selectors leave out stays out, whatever the script enables later."""
    settings = _settings(include, None, policy)
    if settings.is_on:
        excluded = all_keys() - select(keys_by_name() if include is None else include, exclude)
        keys = _with_indispensable(settings.keys - excluded)
        settings = replace(settings, keys=keys, command=CommandOptions(excluded, policy))
    Scope(settings)


class use_gems(scopes.Blocks):
    """A reusable context manager that enables the ops in `include`, if it is given, or else all but `exclude`."""

    def __init__(
        self,
        exclude: Selector = None,
        include: Selector = None,
        record: bool = False,
        once: bool = False,
        path: PathLike | None = None,
        *,
        policy: str | None = None,
    ) -> None:
        # An empty `include` beside an `exclude` is how FlagGems' users spell "no include".
        selectors = (None, exclude) if exclude and not include else (include, None)
        super().__init__()
        self._selection: tuple[Any, ...] = (*selectors, policy)
        self._log = (once, path) if record else None
        self._recorder: Recorder | None = None  # of the last entry

    def __enter__(self) -> None:
        settings = _settings(*self._selection)
        if self._log:
            settings = _recorded(settings, *self._log, self._recorder)
            self._recorder = settings.recorder
        self._enter(settings)


def is_on() -> bool:
    """Whether a selection is in force, if only an empty one."""
    return scopes.applied.is_on


def all_registered_keys() -> list[str]:
    """The aten keys that are overridden now, such as `add.Tensor`."""
    return sorted(scopes.applied.keys)


def all_registered_ops() -> list[str]:
    """A function name for each of `all_registered_keys()`, so with repeats."""
    return [function_names(key)[0] for key in all_registered_keys()]


def setup_flaggems_logging(path: PathLike | None = None, record: bool = True, once: bool = False) -> None:
    """Log calls whether or not the library is enabled, which covers direct calls. `record=False` stops that."""
    scopes.set_standing_recorder(Recorder(path, once, scopes.open_logs()) if record else None)
