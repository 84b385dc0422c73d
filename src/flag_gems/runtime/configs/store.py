"""What tuning found on this GPU with this Triton: for each class of calls, its configs and whether stock is faster."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flag_gems.runtime.configs.journal import Journal, Record
from flag_gems.runtime.configs.rules import Config
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.replay.native.build import cache_root

_EXACT_UP_TO = 8


class Winner(NamedTuple):
    op: str  # an overload's key, or a `Kernel`'s name
    calls: str  # see `call_class`
    settings: dict[str, str]  # those of `ambient.READERS` that the plan depends on, as text
    configs: dict[str, Config]  # by name: what to change
    stock: bool | None = None  # whether stock is faster; None leaves that to the routing rules


def _rounded(size: int) -> str:
    """Up to a power of two. A size that is no multiple of 8 rules out wide loads, so it gets a class of its own."""
    return str(size) if size <= _EXACT_UP_TO else f"{1 << (size - 1).bit_length()}{'~' if size & 7 else ''}"


def call_class(arguments: Sequence[Any]) -> str:
    """Such as `bfloat16[4096,512~] -1 False`: dtypes, rounded sizes, layouts and flags, but no number's value."""
    return " ".join(map(_class_of, arguments))


def _class_of(value: Any) -> str:
    if type(value) is TensorSpec:
        text = f"{str(value.dtype)[6:]}[{','.join(map(_rounded, value.shape))}]"
        if not value.is_contiguous():
            order = sorted(range(value.ndim), key=lambda dim: -value.strides[dim])
            text += "".join([str(dim) if value.strides[dim] else "*" for dim in order]) + "+" * (not value.is_dense())
        return text if value.aligned else text + "~"
    if type(value) is list:  # of operands
        total = sum([each.numel for each in value if type(each) is TensorSpec])
        return f"<{_rounded(len(value))} {_rounded(total)} {call_class(value[:2])}>"
    if type(value) is tuple:
        return f"({call_class(value)})"
    if isinstance(value, int) and not isinstance(value, bool):
        return _rounded(value)
    return str(value) if value is None or isinstance(value, (bool, str, torch.dtype, torch.memory_format)) else "_"


def gpu_name(driver: Any, index: int) -> str:
    ask = getattr(getattr(driver, "device_module", None), "get_device_name", None)
    return ask(index) if ask and index >= 0 else getattr(driver, "device_type", "cpu")


def folder_for(gpu: str, layer: str) -> Path:
    """`layer` is the most specific package of kernels: `ARCH` can choose others for the same GPU."""
    import triton

    name = f"{gpu}-{layer.rpartition('.')[2]}-triton-{triton.__version__}"
    return cache_root() / "config_cache" / re.sub(r"[^\w.-]+", "_", name)


class Store:
    def __init__(self, folder: Path | None) -> None:
        """Without a folder it is empty, and keeps nothing."""
        self.journal = Journal(folder) if folder else None
        self.winners: dict[str, dict[str, list[Winner]]] = {}  # by op and class, the newest first
        for record in self.journal.read() if self.journal else ():
            if winner := _winner_in(record):
                self._remember(winner)
            else:
                notices.warn_once(f"record in {folder}", f"ignoring a tuning result in {folder} that lacks a field")

    @property
    def size(self) -> int:
        return sum(len(winners) for classes in self.winners.values() for winners in classes.values())

    def find(self, op: str, arguments: Sequence[Any], settings: dict[str, Any]) -> Winner | None:
        """Adds the settings that decide the answer to `settings`, which are a plan's guards."""
        for winner in self.winners[op].get(call_class(arguments), ()) if op in self.winners else ():
            now = {name: ambient.READERS[name]() for name in winner.settings}
            settings.update(now)
            if all(str(value) == winner.settings[name] for name, value in now.items()):
                return winner
        return None

    def add(self, winners: Iterable[Winner]) -> None:
        """Each replaces an earlier one for the same calls."""
        new = [winner for winner in winners if self._remember(winner)]
        if self.journal:
            self.journal.add(winner._asdict() for winner in new)

    def _remember(self, winner: Winner) -> bool:
        """Whether that changes anything."""
        earlier = self.winners.get(winner.op, {}).get(winner.calls, [])
        others = [each for each in earlier if each.settings != winner.settings]
        is_empty = not winner.configs and winner.stock is None
        now = others if is_empty else [winner, *others]
        if winner in earlier or now == earlier:
            return False
        self.winners.setdefault(winner.op, {})[winner.calls] = now
        return True


def _winner_in(record: Record) -> Winner | None:
    kinds: tuple[Any, ...] = (str, str, dict, dict, (bool, type(None)))
    if not all(isinstance(record.get(field), kind) for field, kind in zip(Winner._fields, kinds)):
        return None
    winner = Winner(*map(record.get, Winner._fields))  # type: ignore[arg-type]
    if is_own(winner.op) and winner.op in DECLARED:
        added = schema_for(winner.op).defaults_after(len(winner.calls.split()))
        winner = winner._replace(calls=f"{winner.calls} {call_class(added)}".rstrip())
    is_usable = winner.settings.keys() <= ambient.READERS.keys() and all(
        type(c) is dict for c in winner.configs.values()
    )
    return winner if is_usable else None
