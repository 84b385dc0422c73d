"""Where a function comes from, to tell the code of transformers from another library's replacement for it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

from flag_gems.runtime.adapters.torch_private import constant_for_compiler


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def is_stock(function: Any) -> bool:
    """Whether it and the decorators round it are those of transformers and PyTorch."""
    homes = [getattr(each, "__globals__", {}).get("__name__", type(each).__module__) for each in _layers(function)]
    return all(home.partition(".")[0] in ("transformers", "torch", "kernels") for home in homes)


@functools.lru_cache(64)
def _is_defined_in(function: Any, home: str) -> bool:
    return is_stock(function) and getattr(inspect.unwrap(function), "__globals__", {}).get("__name__", home) == home


@constant_for_compiler
def are_original(home: str, *functions: Any) -> bool:
    """Whether nothing has replaced these functions of transformers' module `home`. Cheap enough for every call."""
    return all(isinstance(each, Hashable) and _is_defined_in(each, home) for each in functions)
