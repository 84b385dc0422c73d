"""Which settings are in force: those of the latest call in the innermost block. A change is all or nothing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import record, watch
from flag_gems.runtime.planning import ambient


class CommandOptions(NamedTuple):
    """What `flag-gems run` was given. It holds whatever the script enables."""

    excluded: frozenset[str] = frozenset()  # keys
    policy: str | None = None


@dataclass(frozen=True)
class Settings:
    keys: frozenset[str] = frozenset()
    policy: str = "fastest"
    recorder: record.Recorder | None = None
    is_on: bool = False
    command: CommandOptions = CommandOptions()


class _Call(NamedTuple):
    """A call such as `enable()`. While its `Scope` lives, it may still turn out to have opened a block."""

    settings: Settings
    scope: Callable[[], Scope | None]


@dataclass(eq=False)
class _Block:
    settings: Settings
    calls: list[_Call] = field(default_factory=list)  # made inside it, the latest last

    @property
    def latest(self) -> Settings:
        return self.calls[-1].settings if self.calls else self.settings


_blocks = [_Block(Settings())]  # the first is the process's own; each `with` adds one
_standing_recorder: record.Recorder | None = None  # from `setup_flaggems_logging`
applied = _blocks[0].settings


def _apply() -> None:
    global applied
    settings = _blocks[-1].latest
    recorder = settings.recorder or _standing_recorder
    is_changed = settings != applied or (ambient.policy, record.active) != (settings.policy, recorder)
    ambient.policy, record.active = settings.policy, recorder
    if is_changed and get_backend_state().vendor:
        overrides = get_overrides()
        overrides.launcher.settings_changed()
        watch.taps(overrides.dispatch_key).set_keys(settings.keys, overrides.set_keys)
    applied = settings


def _change(do: Callable[[], None], undo: Callable[[], None]) -> None:
    """Undoes the change if it raises, which includes a signal's handler that ran at its end."""
    is_done = False
    try:
        with interrupts.deferred(), LOCK:
            do()
            is_done = True
            _apply()
    except BaseException:
        if is_done:
            with interrupts.deferred(), LOCK:
                undo()
                _apply()
        raise


class Blocks:
    """A context manager that may be entered many times, and on several threads at once."""

    def __init__(self) -> None:
        self._open: list[_Block] = []

    def _push(self, settings: Settings) -> None:
        self._open.append(_Block(settings))
        _blocks.append(self._open[-1])

    def _pop(self) -> None:
        _blocks.remove(self._open.pop())  # not always the last: threads may leave their blocks in any order

    def _enter(self, settings: Settings) -> None:
        _change(lambda: self._push(settings), self._pop)

    def _leave(self, done: list[bool]) -> None:
        with interrupts.deferred(), LOCK:
            if not done:
                done.append(True)
                self._pop()
                _apply()

    __exit__ = interrupts.ExitMethod(_leave)


class Scope(Blocks):
    """What `enable`, `only_enable` and `disable` return. They have taken effect; a `with` block undoes that on exit."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        _change(self._add_call, self._withdraw_call)

    def __enter__(self) -> None:
        self._enter(self._settings)

    def _add_call(self) -> None:
        calls = _blocks[-1].calls
        # A call whose scope is gone can never be withdrawn, so it hides the earlier ones for good.
        del calls[: max((at for at, call in enumerate(calls) if call.scope() is None), default=0)]
        calls.append(_Call(self._settings, weakref.ref(self)))

    def _withdraw_call(self) -> None:
        for block in _blocks:
            block.calls = [call for call in block.calls if call.scope() is not self]

    def _push(self, settings: Settings) -> None:
        self._withdraw_call()
        super()._push(settings)


def open_logs() -> list[record.Recorder]:
    """The recorders that write now, or will again when a block ends."""
    recorders = [_standing_recorder, *(block.latest.recorder for block in _blocks[:])]
    return [each for each in recorders if each]


def set_standing_recorder(recorder: record.Recorder | None) -> None:
    global _standing_recorder
    with interrupts.deferred(), LOCK:
        _standing_recorder = recorder
        _apply()


def observe(observer: watch.Observer, wanted: bool = True) -> None:
    """Start or stop showing `observer` the calls that reach our kernels, whatever is enabled now or later."""
    with interrupts.deferred(), LOCK:
        others = tuple(each for each in watch.observers if each != observer)
        watch.observers = (*others, observer) if wanted else others
        if get_backend_state().vendor:
            overrides = get_overrides()
            watch.taps(overrides.dispatch_key).set_keys(applied.keys, overrides.set_keys)
