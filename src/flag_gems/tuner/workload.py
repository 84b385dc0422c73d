"""A workload: the distinct calls that a program made, described well enough to make up similar inputs."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flag_gems.harness.calls import AtenCall
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.describe import describe, leaves
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.schema import Role
from flag_gems.runtime.storage.files import write_whole
from flag_gems.tuner import contents
from flag_gems.tuner.contents import Description

FORMAT_VERSION = 1
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class RecordedCall(NamedTuple):
    key: str
    arguments: list[Any]  # as `encode` gives them
    settings: dict[str, str]  # those of `ambient.READERS` that its plan read
    calls: int = 1

    def __str__(self) -> str:
        return f"{self.key}({', '.join(map(_show, self.arguments))})"

    def for_planner(self, device_type: str) -> Call:
        """Needs no device."""
        described: list[Description] = []

        def stand_in(tensor: Description) -> torch.Tensor:
            contents.check(tensor, math.prod(tensor["shape"]))
            described.append(tensor)
            return _empty(tensor, "meta")

        schema = schema_for(self.key)
        arguments = _decode(self.arguments, stand_in, torch.Generator)
        call = describe(schema, arguments, device_type, pretend=True)
        slots = [slot for slot, each in enumerate(leaves(schema, arguments)) if isinstance(each, torch.Tensor)]
        on_host = {slot: tensor for slot, tensor in zip(slots, described) if tensor.get("host")}
        for spec in leaves(schema, call.arguments):
            if type(spec) is TensorSpec and spec.operand_index in on_host:
                spec.on_host = True
                if not spec.shape:
                    call.host_values[spec.operand_index] = on_host[spec.operand_index]["values"][0]
        return call

    def with_data(self, device: str) -> AtenCall:
        arguments = _decode(self.arguments, lambda tensor: _filled(tensor, device), lambda: None)
        return AtenCall(self.key, tuple(arguments))


def encode(value: Any, device_type: str) -> Any:
    """An argument as JSON holds it. Reads no tensor's data."""
    if isinstance(value, torch.Tensor):
        layout = {"dtype": str(value.dtype)[6:], "shape": list(value.shape), "strides": list(value.stride())}
        unusual = {"offset": value.data_ptr() % 16 // value.itemsize, "host": value.device.type != device_type}
        return layout | {name: each for name, each in unusual.items() if each}
    if isinstance(value, (list, tuple)):
        return [encode(each, device_type) for each in value]
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value)[6:]}
    if isinstance(value, torch.device):
        return {"device": value.type}
    return {"generator": True} if isinstance(value, torch.Generator) else value


def without_numbers(key: str, arguments: Sequence[Any]) -> str:
    """What calls have in common that differ only in a learning rate or the like."""

    def blank(value: Any) -> Any:
        return [blank(each) for each in value] if type(value) is list else value if type(value) is dict else type(value)

    roles = schema_for(key).roles
    return repr([key, *(each if role is Role.VALUE else blank(each) for role, each in zip(roles, arguments))])


def add_contents(encoded: Any, value: Any, argument: str) -> None:
    """Adds a summary of its data to the description of each tensor in the argument of that name."""
    if isinstance(value, (list, tuple)):
        for pair in zip(encoded, value):
            add_contents(*pair, argument)
    elif isinstance(value, torch.Tensor) and value.numel():
        is_number = encoded.get("host") and not value.ndim  # a planner may ask for its value
        encoded.update({"values": [value.item()]} if is_number else contents.summarise(value, argument))


def _decode(value: Any, tensor: Callable[[Description], Any], generator: Callable[[], Any]) -> Any:
    if isinstance(value, list):
        return [_decode(each, tensor, generator) for each in value]
    if not isinstance(value, dict):
        return value
    if "torch" in value:
        return _constant(value["torch"])
    return (
        torch.device(value["device"]) if "device" in value else generator() if "generator" in value else tensor(value)
    )


def _constant(name: str) -> Any:
    if not isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
        raise ValueError(f"{name!r} is not a dtype, a layout or a memory format")
    return getattr(torch, name)


def _empty(tensor: Description, device: str) -> torch.Tensor:
    shape, strides, offset = tensor["shape"], tensor["strides"], tensor.get("offset", 0)
    extent = TensorSpec(0, tuple(shape), tuple(strides), torch.uint8).extent
    storage = torch.empty(offset + extent, dtype=_constant(tensor["dtype"]), device=device)
    return storage.as_strided(shape, strides, offset)


def _filled(tensor: Description, device: str) -> torch.Tensor:
    out = _empty(tensor, "cpu" if tensor.get("host") else device)
    values = contents.make_up(tensor, out.numel(), out.dtype, out.device)
    once = tuple(slice(None) if stride else slice(1) for stride in out.stride())
    out[once] = values.view(out.shape)[once].to(out.dtype)
    return out


def _show(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_show, value[:4]))}{f', ... {len(value)} in all' * (len(value) > 4)}]"
    if isinstance(value, dict):
        return f"{value['dtype']}{value['shape']}" if "dtype" in value else str(next(iter(value.values())))
    return f"{value:.3g}" if isinstance(value, float) else repr(value)


def _set_precision(backend: Any, value: str) -> None:
    backend.fp32_precision = "tf32" if value == "True" else "ieee"


_WRITERS: dict[str, Callable[[str], None]] = {
    "default_dtype": lambda value: torch.set_default_dtype(_constant(value[6:])),
    # The flag alone: `use_deterministic_algorithms` would import the compiler.
    "deterministic": lambda value: torch.set_deterministic_debug_mode(int(value == "True")),
    "matmul_tf32": lambda value: _set_precision(torch.backends.cuda.matmul, value),
    "conv_tf32": lambda value: _set_precision(torch.backends.cudnn.conv, value),  # type: ignore[attr-defined]
    "cudnn": lambda value: setattr(torch.backends.cudnn, "enabled", value == "True"),
}


def settings_now(names: Any = _WRITERS) -> dict[str, str]:
    return {name: str(ambient.READERS[name]()) for name in names if name in _WRITERS}


@contextlib.contextmanager
def under(settings: dict[str, str]) -> Iterator[None]:
    before = {name: value for name, value in settings_now(settings).items() if value != settings[name]}
    try:
        for name in before:
            _WRITERS[name](settings[name])
        yield
    finally:
        for name, value in before.items():
            _WRITERS[name](value)


def save(calls: Sequence[RecordedCall], path: Path) -> None:
    lines = ",\n".join(json.dumps(each._asdict()) for each in calls)
    write_whole(path, f'{{"version": {FORMAT_VERSION}, "calls": [\n{lines}\n]}}\n')


def load(path: Path) -> list[RecordedCall]:
    """The ops must have been loaded. Calls of others, such as a script's own, are left out with a warning."""
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not a workload ({error.msg})") from None
    except (ValueError, RecursionError) as error:  # not text, a number of absurd length, or nested too deeply
        raise ValueError(f"{path}: not a workload ({error})") from None
    if not isinstance(content, dict) or not isinstance(content.get("calls"), list):
        raise ValueError(f"{path}: not a workload. Record one with --save")
    if content.get("version") not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ValueError(f"{path}: format version {content.get('version')!r}, but this release reads {FORMAT_VERSION}")
    calls = []
    for number, entry in enumerate(content["calls"], 1):
        try:
            call = RecordedCall(**entry)
            if call.key not in DECLARED:
                notices.warn_once(f"unknown {call.key}", f"{path}: leaving out {call.key}, which is not one of our ops")
                continue
            if is_own(call.key):
                call.arguments.extend(schema_for(call.key).defaults_after(len(call.arguments)))
            if len(call.arguments) != len(schema_for(call.key).names) or call.calls < 0:
                raise ValueError(f"it does not fit this PyTorch's {call.key}")
            with under(dict(call.settings)):
                call.for_planner("cpu")
        except (TypeError, ValueError, LookupError, RuntimeError, ArithmeticError, AttributeError) as error:
            problem = str(error).partition("\n")[0][:200]
            raise ValueError(f"{path}: call {number} is malformed ({type(error).__name__}: {problem})") from None
        calls.append(call)
    return calls
