"""Spoils valid calls, for the ops that have no error inputs in PyTorch's OpInfos."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from flag_gems.harness.calls import AtenCall
from flag_gems.testing.conformance import stock_error


def rejected_by_stock(calls: Iterable[AtenCall]) -> Iterator[AtenCall]:
    """Each is one of `calls` with one argument changed."""
    for call in calls:
        for position, (name, value) in enumerate(zip(call.schema.names, call.arguments)):
            for spoiled in _spoiled(name, call.schema.types[position], value, position in call.schema.written):
                changed = call.but(arguments=(*call.arguments[:position], spoiled, *call.arguments[position + 1 :]))
                if stock_error(changed) is not None:
                    yield changed


def _spoiled(name: str, kind: str, value: Any, is_written: bool) -> Iterator[Any]:
    if name in ("dim", "dims"):
        yield [99] if "[" in kind else 99
    elif name in ("n", "steps") and isinstance(value, int):
        yield -1
    elif name == "pad":
        yield [*value, 1]
    elif name == "memory_format":
        yield torch.channels_last_3d
    elif name in ("size", "output_size") and isinstance(value, (list, tuple)) and value:
        yield [-2] * len(value)
    elif isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
        yield []
    elif isinstance(value, torch.Tensor):
        if is_written and value.numel() > 1:
            yield value.new_zeros(()).expand(value.shape)  # its elements overlap
        yield value.detach().to(torch.float64 if value.dtype is not torch.float64 else torch.float32)
        yield value.new_zeros((2, 1, 1, 1, 1, 1, *(size + 1 for size in value.shape)))
