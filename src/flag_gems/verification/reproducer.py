"""Writes the few lines that repeat a call on the data that it had."""

from __future__ import annotations

import contextlib
import keyword
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from flag_gems.runtime import ambient
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.native.build import cache_root
from flag_gems.runtime.registry import split_key
from flag_gems.runtime.torch_private import qualified
from flag_gems.testing.calls import AtenCall
from flag_gems.verification import copies

MOST_TO_SPELL_OUT = 48  # elements
MOST_TO_SAVE = 2**29  # bytes


def reproducer(call: AtenCall, policy: str, options: dict[str, Any], has_data: bool = True) -> str:
    """A script that fails for as long as the kernel is wrong. `options` are those of `verify`."""
    names: dict[int, str] = {}
    for name, value in zip(call.schema.names, call.arguments):
        name = "x" if name == "self" else f"{name}_" if keyword.iskeyword(name) else name
        for position, each in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(each, torch.Tensor):
                names.setdefault(id(each), name if each is value else f"{name}{position}")
    tensors = {names[id(each)]: each for each in call.tensors if each.numel()}
    names.update({id(each): _empty(each) for each in call.tensors if not each.numel()})
    args, kwargs = call.schema.unbind(call.arguments)
    spelled = [_literal(each, names) for each in args] + [f"{n}={_literal(v, names)}" for n, v in kwargs.items()]
    operator = ".".join(split_key(qualified(call.key))).replace("::", ".")
    namespace_and_name, _, variant = operator.rpartition(".")
    if keyword.iskeyword(variant):
        operator = f"getattr(torch.ops.{namespace_and_name}, {variant!r})"
    else:
        operator = f"torch.ops.{operator}"
    verifying = f"flag_gems.verify({', '.join(f'{name}={value!r}' for name, value in options.items())})"
    include = [] if is_own(call.key) else [".".join(split_key(call.key))]
    return "\n".join(
        [
            "import torch, flag_gems",
            *_settings(),
            *(has_data and (_spelled_out(call, tensors) or _saved(call, tensors)) or _drawn(tensors, has_data)),
            f"with flag_gems.only_enable(include={include}, policy={policy!r}), {verifying} as report:",
            f"    {operator}({', '.join(spelled)})",
            "report.assert_agrees()",
        ]
    )


def _settings() -> list[str]:
    changed = {
        f"torch.set_default_dtype({torch.get_default_dtype()})": torch.get_default_dtype() is not torch.float32,
        "torch.use_deterministic_algorithms(True, warn_only=True)": ambient.READERS["deterministic"](),
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'": ambient.READERS["matmul_tf32"](),
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'": not ambient.READERS["conv_tf32"](),
    }
    return [line for line, applies in changed.items() if applies]


def _literal(value: Any, names: dict[int, str]) -> str:
    if isinstance(value, torch.Tensor):
        return names[id(value)]
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_literal(each, names) for each in value)}]"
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


def _laid_out(flat: str, tensor: torch.Tensor) -> str:
    lead = tensor.storage_offset() - _memory(tensor).storage_offset()
    return f"{flat}.as_strided({list(tensor.shape)}, {list(tensor.stride())}{f', {lead}' if lead else ''})"


def _spelled_out(call: AtenCall, tensors: dict[str, torch.Tensor]) -> list[str] | None:
    is_shared = any(len({id(each) for each in region.tensors}) > 1 for region in copies.regions(call))
    if is_shared or sum(len(_memory(each)) for each in tensors.values()) > MOST_TO_SPELL_OUT:
        return None
    lines = []
    for name, each in tensors.items():
        flat = f"torch.tensor({_literal(_memory(each).tolist(), {})}, dtype={each.dtype}, device={each.device.type!r})"
        lines.append(f"{name} = {_laid_out(flat, each)}")
    return lines


def _saved(call: AtenCall, tensors: dict[str, torch.Tensor]) -> list[str] | None:
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors.values()}
    if not tensors or sum(sizes.values()) > MOST_TO_SAVE:
        return None
    path = None
    try:
        folder = (cache_root() / "verify").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        handle, path = tempfile.mkstemp(".pt", call.key.replace("::", ".") + "-", folder)
        with os.fdopen(handle, "wb") as file:
            torch.save(list(tensors.values()), file)
    except (OSError, RuntimeError):
        with contextlib.suppress(OSError):
            if path:
                Path(path).unlink()
        return None
    moved = {str(each.device): each.device.type for each in tensors.values() if each.device.index}
    return [f"[{', '.join(tensors)}] = torch.load({path!r}{f', map_location={moved}' if moved else ''})"]


def _drawn(tensors: dict[str, torch.Tensor], has_data: bool) -> list[str]:
    lines = ["# The inputs could not be saved. These have their layout."] if tensors else []
    for name, each in tensors.items():
        low, high, where = 0.0, float(each.is_floating_point()), f"device={each.device.type!r}"
        if has_data:
            sample = each[next(copies.pieces(each.shape))].double().nan_to_num(0, 0, 0).clamp(-1e37, 1e37)
            low, high = sample.min().item(), sample.max().item()
        if each.is_floating_point():
            flat = f"torch.empty({len(_memory(each))}, {where}).uniform_({low:.4g}, {high:.4g})"
        else:
            flat = f"torch.randint({int(low)}, {int(high) + 1}, [{len(_memory(each))}], {where})"
        lines.append(f"{name} = {_laid_out(f'{flat}.to({each.dtype})', each)}")
    return lines
