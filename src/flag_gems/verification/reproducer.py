"""Writes the few lines that repeat a call on the data that it had."""

from __future__ import annotations

import contextlib
import keyword
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from flag_gems.accuracy.agreement import pieces
from flag_gems.harness.calls import AtenCall, tensors_in
from flag_gems.runtime.adapters.torch_private import qualified
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.dispatch.registry import split_key
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.replay.native.build import cache_root
from flag_gems.verification import copies
from flag_gems.verification.report import announce

MOST_TO_SPELL_OUT = 48  # elements
MOST_TO_SAVE = 2**29  # bytes


def reproducer(call: AtenCall, policy: str, options: dict[str, Any], has_data: bool = True) -> str:
    """A script that fails for as long as the kernel is wrong. `options` are those of `verify`."""
    variables: dict[str, Any] = {}  # the arguments that hold data
    arguments = []
    for position, (name, value) in enumerate(zip(call.schema.names, call.arguments)):
        if any(each.numel() for each in tensors_in(value)):
            new = "x" if name == "self" else name
            text = next((earlier for earlier, each in variables.items() if each is value), new)
            variables[text] = value
        else:
            text = _literal(value, _empty)
        arguments.append(text if position < call.schema.positional else f"{name}={text}")
    name, variant = split_key(call.key)
    operator = f"torch.ops.{qualified(name).replace('::', '.')}"
    operator = f"getattr({operator}, {variant!r})" if keyword.iskeyword(variant) else f"{operator}.{variant}"
    enabling = f"flag_gems.only_enable(include={[] if is_own(name) else [f'{name}.{variant}']}, policy={policy!r})"
    verifying = f"flag_gems.verify({', '.join(f'{name}={value!r}' for name, value in options.items())})"
    inputs = (_spelled_out(call, variables) or _saved(call.key, variables)) if has_data and variables else None
    return "\n".join(
        [
            "import torch, flag_gems",
            *_settings(),
            *(inputs or _drawn(variables, has_data)),
            f"with {enabling}, {verifying} as report:",
            f"    {operator}({', '.join(arguments)})",
            "report.assert_agrees()",
        ]
    )


def _settings() -> list[str]:
    changed = {
        f"torch.set_default_dtype({torch.get_default_dtype()})": torch.get_default_dtype() is not torch.float32,
        "torch.use_deterministic_algorithms(True, warn_only=True)": ambient.READERS["deterministic"](),
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'": ambient.READERS["matmul_tf32"](),
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'": not ambient.READERS["conv_tf32"](),
        "torch.backends.cudnn.enabled = False": not ambient.READERS["cudnn"](),
    }
    return [line for line, applies in changed.items() if applies]


def _literal(value: Any, code: Callable[[torch.Tensor], str]) -> str:
    if isinstance(value, torch.Tensor):
        return code(value)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_literal(each, code) for each in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, torch.Generator):
        return f"torch.Generator({value.device.type!r})"
    return repr(value.type if isinstance(value, torch.device) else value)


def _empty(tensor: torch.Tensor) -> str:
    """A loaded tensor could not be resized, as an empty `out=` is."""
    return f"torch.empty({list(tensor.shape)}, dtype={tensor.dtype}, device={tensor.device.type!r})"


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """From the last aligned address before the tensor to its end."""
    lead = min(tensor.data_ptr() % 16 // tensor.itemsize, int(tensor.storage_offset()))
    return tensor.as_strided((lead + copies.extent(tensor),), (1,), tensor.storage_offset() - lead)


def _assignments(variables: dict[str, Any], flat: Callable[[torch.Tensor], str]) -> list[str]:
    """`flat` gives the code for a tensor's `_memory`."""

    def code(tensor: torch.Tensor) -> str:
        if not tensor.numel():
            return _empty(tensor)
        lead = tensor.storage_offset() - _memory(tensor).storage_offset()
        return f"{flat(tensor)}.as_strided({list(tensor.shape)}, {list(tensor.stride())}{f', {lead}' if lead else ''})"

    return [f"{name} = {_literal(value, code)}" for name, value in variables.items()]


def _spelled_out(call: AtenCall, variables: dict[str, Any]) -> list[str] | None:
    def flat(tensor: torch.Tensor) -> str:
        values = _literal(_memory(tensor).tolist(), _empty)
        return f"torch.tensor({values}, dtype={tensor.dtype}, device={tensor.device.type!r})"

    tensors = [each for each in tensors_in(variables) if each.numel()]
    if len(copies.regions(call)) < len(tensors):  # some overlap
        return None
    return _assignments(variables, flat) if sum(len(_memory(each)) for each in tensors) <= MOST_TO_SPELL_OUT else None


def _saved(key: str, variables: dict[str, Any]) -> list[str] | None:
    tensors = tensors_in(variables)
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    if sum(sizes.values()) > MOST_TO_SAVE:
        return None
    path = None
    try:
        folder = (cache_root() / "verify").absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, path = tempfile.mkstemp(".pt", key.replace("::", ".") + "-", folder)  # with mode 0o600
        with os.fdopen(handle, "wb") as file:
            torch.save(list(variables.values()), file)
    except (OSError, RuntimeError):
        with contextlib.suppress(OSError):
            if path:
                Path(path).unlink()
        return None
    with contextlib.suppress(OSError, ValueError):  # the script may have closed stderr
        announce(f"saved the tensors of this {key} call in {path}. Only you can read it; delete it when you are done")
    moved = {str(each.device): each.device.type for each in tensors if each.device.index}
    return [f"[{', '.join(variables)}] = torch.load({path!r}{f', map_location={moved}' if moved else ''})"]


def _drawn(variables: dict[str, Any], has_data: bool) -> list[str]:
    def flat(tensor: torch.Tensor) -> str:
        low, high = 0.0, float(tensor.is_floating_point())
        if has_data:
            sample = tensor[next(pieces(tensor.shape))].double().nan_to_num(0, 0, 0).clamp(-1e37, 1e37)
            low, high = sample.min().item(), sample.max().item()
        size = f"[{len(_memory(tensor))}], device={tensor.device.type!r}"
        if tensor.is_floating_point():
            return f"torch.empty({size}).uniform_({low:.4g}, {high:.4g}).to({tensor.dtype})"
        return f"torch.randint({int(low)}, {int(high) + 1}, {size}).to({tensor.dtype})"

    note = ["# The inputs could not be saved. These have their layout."] if variables else []
    return note + _assignments(variables, flat)
