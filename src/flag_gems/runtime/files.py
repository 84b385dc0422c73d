"""Writes a file so that nobody ever finds half of it."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
from pathlib import Path


def write_whole(path: Path, content: str | bytes) -> None:
    """The file is either as it was or complete, whenever this process is killed. Text is written as UTF-8."""
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{target.name}.{platform.node()}.{os.getpid()}")  # machines may share the folder
    try:
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
