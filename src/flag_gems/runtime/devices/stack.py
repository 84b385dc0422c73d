"""Which releases of PyTorch and Triton are installed, and whether the kernels can run on them."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path

import torch

Release = tuple[int, ...]  # major and minor

OLDEST_TORCH = (2, 9)
OLDEST_TRITON = (3, 3)


def _release(version: str) -> Release:
    return tuple(map(int, version.split(".")[:2]))


def _spelled(release: Release) -> str:
    return ".".join(map(str, release))


@functools.cache
def triton_release() -> Release | None:
    """None without Triton. Importing it takes a third of a second, and vendors ship it under other package names."""
    found = importlib.util.find_spec("triton")
    if found is None or found.origin is None:
        return None
    stated = re.search(r"""^__version__ = ["'](\d+\.\d+)""", Path(found.origin).read_text("utf-8"), re.MULTILINE)
    return _release(stated[1] if stated else importlib.import_module("triton").__version__)


def why_unusable() -> str | None:
    """What to tell the user if the kernels cannot run on this stack."""
    torch_release, triton = _release(torch.__version__), triton_release()
    if triton is None:
        return "Triton is not installed. Install your device vendor's build, or else: pip install triton"
    if torch_release < OLDEST_TORCH or triton < OLDEST_TRITON:
        return (
            f"the kernels need at least torch {_spelled(OLDEST_TORCH)} and Triton {_spelled(OLDEST_TRITON)}, "
            f"but this is torch {_spelled(torch_release)} with Triton {_spelled(triton)}"
        )
    return None
