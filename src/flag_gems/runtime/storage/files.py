"""Writes a file so that nobody ever finds half of it."""

from __future__ import annotations

import contextlib
import shutil
import uuid
from pathlib import Path


def write_whole(path: Path, content: str | bytes) -> None:
    """The file is either as it was or complete, whenever this process is killed. Text is written as UTF-8."""
    target = path.resolve()  # a link stays a link
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")  # threads, processes and machines may share the folder
    try:
        with partial.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, partial)  # first, so that private content is never readable by others
            stream.write(content.encode(errors="replace") if isinstance(content, str) else content)
        partial.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
