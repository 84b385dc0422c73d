"""The names that code uses, which tell what it may read, and whether a trace would show all that it does."""

from __future__ import annotations

import functools
import inspect
from types import CodeType
from typing import Any

from flag_gems.models.functions import global_names, instructions
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.runtime import device

MOST_WORDS = 300  # a norm or an MLP, with all that it calls, has under a hundred
# These have effects, or read state or sizes, that a trace would not show.
_IMPURE = frozenset(
    """
    append extend insert update setdefault pop setattr print open warn warning warning_once random environ getenv time
    is_grad_enabled is_inference_mode_enabled get_default_dtype globals vars eval exec apply next range __dict__
    """.split()
)
AUTOCAST = frozenset({"is_autocast_enabled", "get_autocast_dtype", "get_autocast_gpu_dtype"})  # a trace has it off
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR")


@functools.lru_cache(4096)
def strings_of(code: CodeType) -> frozenset[str]:
    constants = [each.argval for each in instructions(code) if each.opname == "LOAD_CONST"]
    return frozenset(each for each in constants if isinstance(each, str) and each.isidentifier())


@functools.lru_cache(4096)
def words_of(code: CodeType) -> frozenset[str]:
    """Whatever the code may use as the name of an attribute, and the builtins that its statements amount to."""
    words = {"isinstance"} if "type" in global_names(code) else set()
    for each in instructions(code):
        if each.opname in _STORES or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars):
            words.add("setattr")
        elif each.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            words.add("setitem")
        elif "_FAST" not in each.opname and isinstance(each.argval, str) and each.argval.isidentifier():
            words.add(each.argval)
    return frozenset(words)


def has_effects(function: Any) -> bool:
    """Whether its own code already fails `check_pure`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and not _IMPURE.isdisjoint(words_of(code))


def check_pure(words: set[str], has_leaves: bool, has_containers: bool) -> None:
    impure = words & {*_IMPURE, *["isinstance"] * has_leaves, *["setitem"] * has_containers}
    if device.name != "cpu" and {"device", "type", device.name} <= words:  # a trace runs on the CPU
        impure.add("device.type")
    if impure:
        raise Unrecognised(f"it uses {min(impure)}, which a trace cannot follow")
    if len(words) > MOST_WORDS:
        raise Unrecognised("it calls too much code to follow")
