"""The exclusion file: a selection file that `enable(unused=path)` reads. Verifying only ever adds to it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.dispatch.names import keys_by_name
from flag_gems.runtime.dispatch.registry import split_key
from flag_gems.runtime.dispatch.selection import read_names
from flag_gems.runtime.storage.files import write_whole
from flag_gems.runtime.storage.yaml_files import FORMAT_VERSION, comments_in, text_of

_NEW_FILE = f"# For flag_gems.enable(unused=<this file>), from `flag-gems verify`.\nversion: {FORMAT_VERSION}\n"


def names_to_exclude(ops: Iterable[str]) -> list[str]:
    """Selectors for all the overloads of `ops`, which share their kernels, and for no other. A fused op has none."""
    ops = set(ops)
    keys = {key for key, declaration in DECLARED.items() if declaration.name in ops and not is_own(key)}
    known = keys_by_name()
    return sorted({name if keys.issuperset(known[name]) else f"{name}.{rest}" for name, rest in map(split_key, keys)})


def read(path: Path) -> list[str]:
    """Raises unless `add` could extend the file, so that a long run does not end with nowhere to write."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: there is no folder {path.parent}")
    if not os.access(path.resolve().parent, os.W_OK):
        raise PermissionError(f"{path}: its folder cannot be written. Choose another file with -o")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    return (read_names(path, "exclude") if path.exists() else None) or []


def add(path: Path, reasons: dict[str, str]) -> None:
    """Excludes each op in `reasons`, or makes a file with an empty list. Several processes may do so at once."""
    import fcntl

    path = path.resolve()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(folder, fcntl.LOCK_EX)
        present = read(path)
        new = {name: why for op, why in reasons.items() for name in names_to_exclude([op]) if name not in present}
        if new or not path.exists():
            write_whole(path, _extended(path, present, new))
    finally:
        os.close(folder)


def _extended(path: Path, present: list[str], new: dict[str, str]) -> str:
    """Appends to the file's own text, which keeps its layout. Where that would mean something else, writes it anew."""
    text = (text_of(path.read_bytes()) if path.exists() else _NEW_FILE).rstrip().expandtabs(1)
    text = "".join(f"{line}\n" for line in text.splitlines())
    old: Any = yaml.safe_load(text) or {}
    if isinstance(old, dict):
        section = next((name for name in old if str(name).strip().lower() == "exclude"), "exclude")
        wanted: Any = {**old, section: [*present, *new]}
    else:
        wanted = [*present, *new]
    if not new:
        return text + "exclude: []\n"
    lines = [f"- {name}  # {json.dumps(why[:160])[1:-1]}\n" for name, why in new.items()]
    head = text.replace("exclude: []", "exclude:") + ("" if "exclude" in old or old and present else "exclude:\n")
    for indent in ("  ", "", "    "):
        candidate = head + "".join(indent + line for line in lines)
        with contextlib.suppress(yaml.YAMLError):
            if yaml.safe_load(candidate) == wanted:
                return candidate
    comments = [f"{comment}\n" for _, comment, _ in comments_in(path)]
    return "".join(comments) + yaml.safe_dump(wanted, sort_keys=False)
