"""Progress on stderr: a bar on a terminal if rich is installed, and otherwise a plain line now and then."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator

SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def progress(total: int, description: str) -> Iterator[Callable[..., None]]:
    """`with progress(n, "tuning") as advance:`, and then `advance()` or `advance(label)` after each of `n` steps.

    No thread draws the bar, so the block may fork, and nothing runs beside a measurement.
    """
    if total and sys.stderr.isatty() and importlib.util.find_spec("rich"):
        with _bar(total, description) as advance:
            yield advance
    else:
        yield _Lines(total, description).advance


@contextlib.contextmanager
def _bar(total: int, description: str) -> Iterator[Callable[..., None]]:
    from rich import progress as parts
    from rich.console import Console

    bar = parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        parts.MofNCompleteColumn(),
        parts.TimeElapsedColumn(),
        parts.TextColumn("{task.fields[label]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # results then scroll above the bar; piped ones stay in their pipe
    )
    with bar:
        task = bar.add_task(description, total=total, label="")
        yield lambda label="": bar.update(task, advance=1, label=label, refresh=True)


class _Lines:
    def __init__(self, total: int, description: str) -> None:
        self._total, self._description = total, description
        self._done = 0
        self._began = self._last_line = time.monotonic()

    def advance(self, label: str = "") -> None:
        self._done += 1
        now = time.monotonic()
        if now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            line = f"{self._description}: {self._done}/{self._total} after {now - self._began:.0f} s  {label}"
            print(line.rstrip(), file=sys.stderr, flush=True)
