"""Named locks between the processes that share a file. The system releases them when their holder dies."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import time
from pathlib import Path
from typing import BinaryIO

from flag_gems.runtime.concurrency import interrupts

_POLL_SECONDS = 0.01


class Claims:
    """Each name is one byte of an empty file. Where that cannot be locked, every claim succeeds."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def close(self) -> None:
        """Releases all of this process's claims on the file."""
        if self._file:
            self._file.close()
            self._file = None

    def claim(self, name: str, patience: float = 0) -> bool:
        """False if another process still has it after `patience` seconds."""
        offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")
        deadline = time.monotonic() + patience
        while True:
            try:
                self._file = self._file or self._path.open("ab")
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                return True
            except OSError as error:
                if not self._file or error.errno not in (errno.EACCES, errno.EAGAIN):
                    return True
            if time.monotonic() >= deadline or interrupts.is_pending():
                return False
            time.sleep(_POLL_SECONDS)
