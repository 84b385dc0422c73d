"""Turning the library on and off. Overrides are process-wide, and the innermost scope decides."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.runtime import ambient, notices, torch_private, watch
from flag_gems.runtime import record as recording
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.composed import always_routed
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.names import function_names
from flag_gems.runtime.overrides import get_overrides
from flag_gems.runtime.precision_register import PrecisionCheckRegister
from flag_gems.runtime.selection import Selector, select

PathLike = str | os.PathLike[str]

aten_lib = torch.library.Library("aten", "IMPL")  # accepted for compatibility; nothing is registered with it


class registrar:
    """Stands for FlagGems' default registrar."""


_DEFAULT_REGISTRAR = registrar


@dataclass(frozen=True)
class _Settings:
    keys: frozenset[str] = frozenset()
    policy: str = "fastest"
    recorder: recording.Recorder | None = None
    is_on: bool = False


@dataclass(eq=False)
class _Frame:
    settings: _Settings


_frames = [_Frame(_Settings())]  # the first is the process's own; each `with` block adds one
_applied = _frames[0].settings
_lock = threading.RLock()
_is_in_stock: dict[str, bool] = {}  # by key
_standing_recorder: recording.Recorder | None = None  # from `setup_flaggems_logging`


def _apply() -> None:
    global _applied
    settings = _frames[-1].settings
    previous = recording.active
    ambient.policy, recording.active = settings.policy, settings.recorder or _standing_recorder
    if previous and previous is not recording.active:
        previous.close()
    if get_backend_state().vendor and (settings != _applied or previous is not recording.active):
        overrides = get_overrides()
        overrides.launcher.settings_changed()
        watch.taps(overrides.dispatch_key).set_keys(settings.keys, overrides.set_keys)
    _applied = settings


def observe(observer: watch.Observer, wanted: bool = True) -> None:
    """Start or stop showing `observer` the calls that reach our kernels, whatever is enabled now or later."""
    with _lock:
        others = tuple(each for each in watch.observers if each != observer)
        watch.observers = (*others, observer) if wanted else others
        if get_backend_state().vendor:
            overrides = get_overrides()
            watch.taps(overrides.dispatch_key).set_keys(_applied.keys, overrides.set_keys)


def _push(settings: _Settings) -> _Frame:
    _frames.append(_Frame(settings))
    _apply()
    return _frames[-1]


def _pop(frame: _Frame) -> None:
    with _lock:
        _frames.remove(frame)  # not always the last: threads may leave their blocks in any order
        _apply()


class Scope:
    """What `enable`, `only_enable` and `disable` return. They have taken effect; a `with` block undoes that on exit."""

    def __init__(self, settings: _Settings) -> None:
        self._settings = settings
        self._entered: list[_Frame] = []
        with _lock:
            frame = _frames[-1]
            self._replaced: tuple[_Frame, _Settings] | None = frame, frame.settings
            frame.settings = settings
            _apply()

    def __enter__(self) -> None:
        with _lock:
            if self._replaced:
                # The call turns out to have opened a block, so the enclosing frame gets its settings back.
                frame, before = self._replaced
                self._replaced = None
                if frame.settings is self._settings:
                    frame.settings = before
            self._entered.append(_push(self._settings))

    def __exit__(self, *exception: object) -> None:
        _pop(self._entered.pop())


def _needed_and_not_in_stock(dispatch_key: str) -> set[str]:
    """Asks about each key once, before it is first overridden: afterwards our kernel would count as stock's."""
    for key in {key for each in DECLARED.values() for key in each.needs} - _is_in_stock.keys():
        _is_in_stock[key] = torch_private.has_stock_kernel(key, dispatch_key)
    return {key for key, exists in _is_in_stock.items() if not exists}


def _settings(
    include: Selector, exclude: Selector, policy: str | None, record: bool, once: bool, path: PathLike | None
) -> _Settings:
    """Checks everything before anything changes."""
    chosen = os.environ.get("GEMS_POLICY", "").strip().lower() or "fastest" if policy is None else policy
    if chosen not in ambient.POLICIES:
        source = "GEMS_POLICY" if policy is None else "policy"
        raise ValueError(f"{source}={chosen!r} is no policy. Choose from: {', '.join(ambient.POLICIES)}")
    if get_backend_state().vendor is None:
        notices.warn_once(
            "no accelerator",
            "found no accelerator, so nothing is enabled. Set GEMS_VENDOR=interpreter to run the kernels on the CPU",
        )
        return _Settings()
    indispensable = _needed_and_not_in_stock(get_overrides().dispatch_key)
    keys = select(include, exclude)
    if chosen == "fastest":
        keys -= always_routed()
    keys |= {other for key in keys for other in DECLARED[key].needs if other in indispensable}
    # Without `record`, an inner scope goes on writing the outer one's log.
    outer = _frames[-1].settings.recorder
    return _Settings(keys, chosen, recording.Recorder(path, once) if record else outer, is_on=True)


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
    return Scope(_settings(None, unused, policy, record, once, path))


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
    return Scope(_settings("default" if include is None else include, None, policy, record, once, path))


def disable() -> Scope:
    """Give every operator back to PyTorch, until the next `enable()` or the end of the `with` block."""
    return Scope(_Settings())


class use_gems:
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
        self._arguments: tuple[Any, ...] = (*selectors, policy, record, once, path)
        self._entered: list[_Frame] = []

    def __enter__(self) -> None:
        settings = _settings(*self._arguments)
        with _lock:
            self._entered.append(_push(settings))

    def __exit__(self, *exception: object) -> None:
        _pop(self._entered.pop())


def is_on() -> bool:
    """Whether a selection is in force, if only an empty one."""
    return _applied.is_on


def all_registered_keys() -> list[str]:
    """The aten keys that are overridden now, such as `add.Tensor`."""
    return sorted(_applied.keys)


def all_registered_ops() -> list[str]:
    """A function name for each of `all_registered_keys()`, so with repeats."""
    return [function_names(key)[0] for key in all_registered_keys()]


def setup_flaggems_logging(path: PathLike | None = None, record: bool = True, once: bool = False) -> None:
    """Log calls whether or not the library is enabled, which covers direct calls. `record=False` stops that."""
    global _standing_recorder
    with _lock:
        _standing_recorder = recording.Recorder(path, once) if record else None
        _apply()
