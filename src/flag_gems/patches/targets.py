"""Checks that one of vLLM's ops or functions is what we know it as, and puts our kernel in front of it.

vLLM's own kernel takes every call that ours declines, and every call that uses an argument which we do not know.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import NAMESPACE, schema_for
from flag_gems.runtime.declines import Unsupported, supported
from flag_gems.runtime.dispatch import external
from flag_gems.runtime.dispatch.registry import Implementation
from flag_gems.runtime.dispatch.stock import Stock
from flag_gems.runtime.planning.schema import Schema

Kernel = Callable[..., Any]

_EXTENSIONS = ("_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch")

_lock = threading.RLock()
_patched_ops: dict[str, Any] = {}  # holds each one's registrations, which would end with their last reference
_wrappers: set[Kernel] = set()


class Skipped(Exception):
    """The target has moved or changed."""


class OpPatch(NamedTuple):
    schema: str  # the newest that we know. `kernel` has defaults for the arguments that earlier ones lack
    kernel: Kernel
    fake: Kernel | None = None  # an op without results needs none

    @property
    def target(self) -> str:
        return self.schema.partition("(")[0]


class FunctionPatch(NamedTuple):
    module: str
    path: str  # within the module, such as `RMSNorm.forward_cuda`
    kernel: Kernel  # takes the arguments that it knows, by vLLM's names
    ignored: tuple[str, ...] = ()  # arguments that do not change the result

    @property
    def target(self) -> str:
        return f"{self.module}.{self.path}"


def load_extensions() -> None:
    """One that was loaded after we had defined its ops would abort the process."""
    if importlib.util.find_spec("vllm"):
        for name in _EXTENSIONS:
            with contextlib.suppress(ImportError):
                importlib.import_module(f"vllm.{name}")


def _declining(kernel: Kernel) -> Kernel:
    """Our ops refuse a call before they write, in an error that starts with their name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except RuntimeError as error:
            if not str(error).startswith(f"{NAMESPACE}::"):
                raise
            raise Unsupported(str(error).partition("\n")[0]) from None

    return call


def _is_unused(value: Any, default: Any) -> bool:
    return value is None or (type(value) is type(default) and value == default)


def patch_op(patch: OpPatch) -> None:
    vendor, key = get_backend_state().vendor, patch.target
    assert vendor is not None
    namespace, _, definition = patch.schema.partition("::")
    with _lock:
        if key in _patched_ops:
            return
        library = torch.library.Library(namespace, "FRAGMENT")
        if torch_private.find_overload(key) is None:
            library.define(definition)
            if patch.fake and not importlib.util.find_spec("vllm"):  # which registers its own
                torch.library.register_fake(key, patch.fake, lib=library)
        schema = schema_for(key)
        known = check_schema(patch, schema)

        def kernel(*arguments: Any) -> Any:
            for position in range(known, len(arguments)):
                supported(_is_unused(arguments[position], schema.defaults[position]), schema.names[position])
            return patch.kernel(*arguments[:known])

        theirs = Stock(schema, vendor.dispatch_key)
        theirs.capture()
        fallback = theirs.kernel and (lambda *args, **kwargs: theirs.run(schema.bind(args, kwargs)))
        in_front = external.dispatcher_kernel(key, Implementation(NAMESPACE, _declining(kernel)), fallback)
        _patched_ops[key] = library, torch_private.register_kernel(key, in_front, vendor.dispatch_key)


def check_schema(patch: OpPatch, schema: Schema) -> int:
    """How many of the op's arguments we know. Those that follow must be optional."""
    arguments, _, returns = patch.schema.partition("(")[2].partition(") -> ")
    ours = [
        (name, type_name, bool(written))
        for type_name, written, name in re.findall(r"(\w+)(!?)\?? (\w+)(?:=[^,]*)?(?:,|$)", arguments)
    ]
    theirs = [(name, schema.types[i], i in schema.written) for i, name in enumerate(schema.names)]
    declared = torch_private.schema_of(schema.overload)
    needed = sum(each.default is each.empty for each in inspect.signature(patch.kernel).parameters.values())
    fits = len(theirs) >= needed and theirs[: len(ours)] == ours[: len(theirs)]
    fits &= all(each.has_default_value() or "Optional" in str(each.type) for each in declared.arguments[len(ours) :])
    if not fits or len(schema.returns) != returns.count("Tensor"):
        raise Skipped(f"its schema has changed, to {declared}")
    return min(len(ours), len(theirs))


def patch_function(patch: FunctionPatch) -> None:
    *owners, name = patch.path.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(patch.module))
        original = getattr(owner, name)
        parameters = inspect.signature(original).parameters
    except Exception as error:  # whatever vLLM's import raises on this platform
        raise Skipped(f"{type(error).__name__}: {error}") from None
    if original in _wrappers:
        return
    ours = inspect.signature(patch.kernel).parameters
    missing = [each.name for each in ours.values() if each.default is each.empty and each.name not in parameters]
    if missing or any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        raise Skipped(f"its parameters have changed, to ({', '.join(parameters)})")
    defaults = {each.name: each.default for each in parameters.values()}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(defaults, args), **kwargs)
        for unknown in given.keys() - ours.keys():
            value = given.pop(unknown)
            supported(unknown in patch.ignored or _is_unused(value, defaults.get(unknown)), unknown)
        return patch.kernel(**given)

    in_front = external.slot_kernel(f"vllm.{patch.path}", Implementation(NAMESPACE, _declining(kernel)), original)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # vLLM's compiler passes match its own code, whose `torch.ops` are ours in any case.
        return (original if is_compiling() else in_front)(*args, **kwargs)

    _wrappers.add(wrapper)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
