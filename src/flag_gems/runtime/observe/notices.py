"""The library's warnings."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings

_given: set[str] = set()


class GemsWarning(UserWarning):
    """Something was ignored or replaced by a slower alternative. Results are unaffected."""


class KernelFailureWarning(GemsWarning):
    """A kernel could not be imported, planned, compiled or loaded. A more general one, or PyTorch's, ran instead."""


def warn(message: str, category: type[Warning] = GemsWarning) -> None:
    """The warning points at the nearest caller outside the library."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    depth = sum(1 for _ in itertools.takewhile(lambda name: name.partition(".")[0] == "flag_gems", modules))
    warnings.warn(f"flag_gems: {message}", category, stacklevel=depth + 1)


def warn_once(topic: str, message: str, category: type[Warning] = GemsWarning) -> None:
    """A warning that a filter turns into an error is raised every time: the tuner rejects failing configs by that."""
    if topic not in _given:
        warn(message, category)
        _given.add(topic)
