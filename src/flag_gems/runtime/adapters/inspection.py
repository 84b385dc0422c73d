"""Shortcuts for what Triton and PyTorch ask of `inspect` while the ops load. The answers are the same."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

_FUNCTION = re.compile(r"(?:[@ )].*\n)*def .*\n(?:\n*[ )].*\n)+")  # its decorators, and all that is indented after it


@contextlib.contextmanager
def inspecting_quickly() -> Iterator[None]:
    """`@triton.jit` tokenises each function to find its end, and `register_fake` resolves every module's path."""
    getsourcelines, getmodule = inspect.getsourcelines, inspect.getmodule

    def lines_by_indentation(function: Any) -> tuple[list[str], int]:
        is_ours = type(function) is FunctionType and function.__module__.startswith("flag_gems.")
        if is_ours and "." not in function.__qualname__ and not hasattr(function, "__wrapped__"):
            first = function.__code__.co_firstlineno
            if found := _FUNCTION.match("".join(linecache.getlines(function.__code__.co_filename)[first - 1 :])):
                return found[0].splitlines(keepends=True), first
        return getsourcelines(function)

    def module_by_name(value: Any, *filename: Any) -> Any:
        name = value.f_globals.get("__name__", "") if type(value) is FrameType else ""
        return sys.modules.get(name) or getmodule(value, *filename)

    vars(inspect).update(getsourcelines=lines_by_indentation, getmodule=module_by_name)
    try:
        yield
    finally:
        vars(inspect).update(getsourcelines=getsourcelines, getmodule=getmodule)
