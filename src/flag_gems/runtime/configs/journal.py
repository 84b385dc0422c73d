"""A folder of records that any number of processes add to, and that outlives a kill, damage and a read-only disk.

Each writer appends to a file of its own, so nothing is locked and nothing is rewritten. A record is one line of JSON
behind its CRC-32, so a torn or damaged line costs only itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flag_gems.runtime.observe import notices

FORMAT_VERSION = 1

Record = dict[str, Any]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.failed = False  # some record could not be written
        self._file, self._writer = folder, -1
        self._newest = 0

    def read(self) -> list[Record]:
        """Oldest first. What cannot be read is passed over, with a warning."""
        records: list[Record] = []
        try:
            files = sorted(each for each in self.folder.iterdir() if each.suffix == ".jsonl")
        except (FileNotFoundError, NotADirectoryError):
            return records
        except OSError as error:
            notices.warn_once(str(self.folder), f"ignoring the tuning results in {self.folder}: {error.strerror}")
            return records
        for file in files:
            try:
                records += _read_file(file)
            except OSError as error:
                notices.warn_once(str(file), f"ignoring the tuning results in {file}: {error.strerror}")
        records.sort(key=lambda each: each["time"])
        self._newest = max([self._newest, *(each["time"] for each in records[-1:])])
        return records

    def add(self, records: Iterable[Record]) -> None:
        lines = []
        for record in records:
            self._newest = max(time.time_ns(), self._newest + 1)  # later than what was read, whatever the clock says
            text = json.dumps({"version": FORMAT_VERSION, "time": self._newest, **record}, separators=(",", ":"))
            lines.append(f"{zlib.crc32(text.encode()):08x} {text}\n")
        if not lines:
            return
        if self._writer != os.getpid():
            self._file, self._writer = self.folder / f"{uuid.uuid4().hex}.jsonl", os.getpid()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as stream:
                stream.write("".join(lines).encode())
        except OSError as error:
            self.failed, self._writer = True, -1  # a later record must not continue a torn line
            notices.warn_once(f"write {self.folder}", f"cannot keep tuning results in {self.folder}: {error.strerror}")


def _read_file(file: Path) -> list[Record]:
    records, damaged, foreign = [], [], []
    lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for number, line in enumerate(lines, 1):
        record = _parse(line.strip())
        if record is None:
            if line.strip() and number < len(lines):  # the last may be unfinished, or still being written
                damaged.append(number)
        elif record.get("version") != FORMAT_VERSION or type(record.get("time")) is not int:
            foreign.append(record.get("version"))
        else:
            records.append(record)
    if damaged:
        notices.warn_once(str(file), f"{file}, line {damaged[0]}: ignoring {len(damaged)} damaged tuning results")
    if foreign:
        problem = f"format version {foreign[0]!r}, but this release reads version {FORMAT_VERSION}"
        notices.warn_once(f"version of {file}", f"{file}: ignoring {len(foreign)} tuning results of {problem}")
    return records


def _parse(line: str) -> Record | None:
    checksum, _, text = line.partition(" ")
    if checksum == f"{zlib.crc32(text.encode()):08x}":
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(text)
            return record if isinstance(record, dict) else None
    return None
