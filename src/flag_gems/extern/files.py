"""A user's `.cu`, `.cc` or `.o` file as a kernel."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flag_gems.extern import toolchain
from flag_gems.extern.calls import CompiledKernel, like_first
from flag_gems.extern.store import get_store
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import schema_for
from flag_gems.runtime.dispatch.registry import join_key
from flag_gems.runtime.dispatch.slots import KERNEL_REGISTRY
from flag_gems.runtime.dispatch.switch import PathLike


def load(
    files: PathLike | Sequence[PathLike],
    symbol: str,
    *,
    flags: str | Sequence[PathLike] = (),
    outputs: Callable[..., Any] = like_first,
    device: str | None = None,
) -> CompiledKernel:
    """Build `files`, or find them in the cache, and return their `GEMS_KERNEL(symbol)` as a function of tensors.

    Args:
        flags: for the compiler and the linker. A string is split as a shell would split it, with nothing expanded.
        outputs: takes the call's arguments, and returns the tensor or tensors to write: new ones, or arguments.
        device: the type of the tensors' device. Defaults to `"cuda"` for CUDA code, and else to `"cpu"`.

    Raises:
        BuildError: with the compiler's message.
    """
    given = [files] if isinstance(files, (str, os.PathLike)) else files
    paths = [Path(each).expanduser().absolute() for each in given]
    toolchain.check_files(paths)
    if not callable(outputs):
        raise TypeError(f"outputs must be a function of the call's arguments, not {type(outputs).__name__}")
    words = shlex.split(flags) if isinstance(flags, str) else [os.fspath(each) for each in flags]
    library = toolchain.build(paths, words, get_store().target)
    return CompiledKernel(
        library, symbol, outputs, device or ("cuda" if any(map(toolchain.needs_nvcc, paths)) else "cpu")
    )


def register(
    op: str, variant: str, name: str, files: PathLike | Sequence[PathLike], symbol: str, **options: Any
) -> CompiledKernel:
    """`load` a kernel, and add it to `KERNEL_REGISTRY` as an external implementation of (`op`, `variant`)."""
    key = join_key(op, variant)
    if "outputs" not in options and torch_private.find_overload(key):
        schema = schema_for(key)
        if schema.in_place:
            options["outputs"] = lambda first, *rest: first
        elif schema.written or schema.returns != ("Tensor",):
            raise ValueError(f"{key} does not return one new tensor, so `outputs` has to say what the kernel writes")
    kernel = load(files, symbol, **options)
    KERNEL_REGISTRY.register(op, variant, name, kernel, external=True)
    return kernel
