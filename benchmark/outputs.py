"""The files that a run is written to. Their names' endings say in which form."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from flag_gems.benchmark import results, table
from flag_gems.benchmark.results import Run
from flag_gems.runtime.storage.files import write_whole

_AS_THEY_COME = {".json": results.as_json, ".csv": results.as_csv, ".log": table.as_text}
_PLOTS = (".svg", ".png")
_AT_THE_END = (".html", *_PLOTS)


class Outputs:
    """Checks the names at once, so that no run is made only to be lost. Writes nothing before the first result."""

    def __init__(self, names: Sequence[str]) -> None:
        self.files = [Path(name).expanduser() for name in names]
        for file in self.files:
            if file.suffix.lower() not in (*_AS_THEY_COME, *_AT_THE_END):
                raise ValueError(f"{file}: the name must end in one of {', '.join((*_AS_THEY_COME, *_AT_THE_END))}")
            if file.suffix.lower() in _AT_THE_END and not importlib.util.find_spec("matplotlib"):
                raise ValueError(f"{file}: plots need matplotlib: pip install matplotlib")
            if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
                raise ValueError(f"{file}: cannot be written. It is a folder, or its folder is missing or read-only")

    @property
    def need_models(self) -> bool:
        return any(file.suffix.lower() in _PLOTS for file in self.files)

    def update(self, run: Run) -> None:
        for file in self.files:
            if encode := _AS_THEY_COME.get(file.suffix.lower()):
                write_whole(file, encode(run))

    def finish(self, run: Run) -> None:
        self.update(run)
        for file in self.files:
            if file.suffix.lower() in _AT_THE_END:
                write_whole(file, _drawn(run, file.suffix.lower()))


def _drawn(run: Run, suffix: str) -> str | bytes:
    from flag_gems.benchmark import plots, report

    return report.as_html(run) if suffix == ".html" else plots.encode(plots.headline(run), suffix[1:])
