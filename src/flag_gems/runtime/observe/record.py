"""`record=`: a log of the calls that reach our overrides."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.observe import notices
from flag_gems.runtime.observe.counters import Tally
from flag_gems.runtime.replay.native.build import default_cache_root

_FORMATTER = logging.Formatter("[%(levelname)s] %(name)s.%(funcName)s: %(message)s\n")

_logger = logging.getLogger("flag_gems")


class Recorder:
    """Writes a line for each call, or with `once` for the first of each overload and outcome.

    The file is emptied first, unless one of `others` has it open, or this recorder continues an `earlier` one.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        once: bool,
        others: Iterable[Recorder],
        earlier: Recorder | None = None,
    ) -> None:
        self.file = default_cache_root() / "oplist.log" if path is None else Path(path).expanduser().absolute()
        self.file.parent.mkdir(parents=True, exist_ok=True)
        keeps = any(each and each.file == self.file for each in (earlier, *others))
        if not keeps:
            self.file.write_bytes(b"")
        self._has_failed = False
        self._seen: set[Tally] | None = earlier._seen if earlier else set() if once else None

    def log(self, outcome: Tally) -> None:
        if self._seen is None or outcome not in self._seen:
            with interrupts.deferred():  # `logging` swallows exceptions
                if self._seen is not None:
                    self._seen.add(outcome)
                self._write(outcome)

    def _write(self, outcome: Tally) -> None:
        declaration = DECLARED.get(outcome.key)  # a direct call also counts the ops that we lack
        name = declaration.name if declaration else outcome.key.partition(".")[0]
        if outcome.reason is None:
            message = f"GEMS {name.upper()} ({outcome.key})"
        else:
            message = f"STOCK {name.upper()} ({outcome.key}): {outcome.reason}"
        source = f"flag_gems.ops.{declaration.family}" if declaration else "flag_gems.ops"
        entry = _logger.makeRecord(source, logging.DEBUG, __file__, 0, message, (), None, name)
        for handler in _logger.handlers:
            handler.handle(entry)
        if not self._has_failed:
            try:
                with self.file.open("ab", buffering=0) as stream:  # so nothing is left to close when a block ends
                    stream.write(_FORMATTER.format(entry).encode())
            except OSError as error:
                self._has_failed = True
                notices.warn(f"the log {self.file} ends here, because it cannot be written: {error.strerror}")


active: Recorder | None = None  # set by `scopes`


def count(outcome: Tally) -> None:
    outcome.python += 1
    if recorder := active:  # another thread may switch it off
        recorder.log(outcome)
