"""Triton's disk cache: keys that are the same in every process, a folder that may move, and a hook on a miss."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.runtime.cache import FileCacheManager
from triton.runtime.jit import DependenciesFinder

_thread = threading.local()


class _Manager(FileCacheManager):
    def get_group(self, filename: str) -> dict[str, str] | None:
        found = self._files_beside(filename)
        if found is None and (on_miss := getattr(_thread, "on_miss", None)):
            on_miss(self.key)
            found = self._files_beside(filename)
        return found

    def _files_beside(self, filename: str) -> dict[str, str] | None:
        """Triton lists a kernel's files by their absolute paths, which are stale once the cache has moved."""
        listing = self.get_file(f"__grp__{filename}")
        if listing is None:
            return None
        files = {name: self.get_file(name) for name in json.loads(Path(listing).read_bytes()).get("child_paths", ())}
        return files if files and all(files.values()) else None


def folder() -> Path | None:
    """None if the user has a cache manager of their own, or Triton is older than 3.4."""
    if not hasattr(triton, "knobs") or triton.knobs.cache.manager_class not in (None, _Manager):
        return None
    return Path(triton.knobs.cache.dir)


@contextmanager
def managed(on_miss: Callable[[str], None]) -> Iterator[None]:
    """`on_miss` gets the key of a kernel that this thread is about to compile. It may wait for it, or raise."""
    if folder() is None:
        yield
        return
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class, _thread.on_miss = _Manager, on_miss
        try:
            yield
        finally:
            _thread.on_miss = None


@contextmanager
def callees_hashed_first() -> Iterator[None]:
    """Triton 3.6 counts a callee's constants into a function's hash only if the callee has been hashed before.

    A kernel's place in the cache would then depend on what else the process has compiled.
    """
    update = DependenciesFinder._update_hash

    def hash_and_update(finder: Any, callee: Any) -> None:
        getattr(callee, "cache_key", None)
        update(finder, callee)

    DependenciesFinder._update_hash = hash_and_update
    try:
        yield
    finally:
        DependenciesFinder._update_hash = update


@contextmanager
def moved_to(path: str) -> Iterator[None]:
    if not hasattr(triton, "knobs"):
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=path):
            yield
    else:
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = path
            yield


def hash_installation() -> None:
    """Every cache key includes this hash, which Triton keeps, and which takes most of a second."""
    triton.runtime.cache.triton_key()
