"""Keeps Python's garbage collector out of loading, which makes many objects and little garbage."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_IMMORTAL = 2000  # up to so many objects are frozen although the program has not called `gc.freeze`


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """What is made inside counts as old. Otherwise it would soon cause a walk over the user's whole heap."""
    if not gc.isenabled():
        yield
        return
    gc.collect(1)  # the program's own young garbage must not wait for such a walk
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() <= _IMMORTAL:
            gc.freeze()
            gc.unfreeze()
        gc.enable()
