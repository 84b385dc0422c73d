"""PyTorch's OpInfo samples as a source of aten calls."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from flag_gems.harness.calls import AtenCall, backward, collect


def missing_packages() -> list[str]:
    """Of those that PyTorch's samples need."""
    return [name for name in ("numpy", "expecttest") if not importlib.util.find_spec(name)]


@functools.cache
def all_opinfos() -> dict[str, list[Any]]:
    """By name, and by `name.variant`. The foreach ones are included. Empty if a package is missing."""
    if missing_packages():
        return {}
    from torch.testing._internal import common_methods_invocations as db

    torch.backends.__allow_nonbracketed_mutation_flag = True  # type: ignore[attr-defined]  # the import freezes them
    lists = [
        db.op_db,
        *(value for name, value in vars(db).items() if name.startswith("foreach_") and name.endswith("_db")),
    ]
    by_name: dict[str, list[Any]] = {}
    for info in (info for each in lists for info in each):
        for name in {info.name, info.full_name}:
            by_name.setdefault(name, []).append(info)
    return by_name


def spread(items: Sequence[Any], most: int | None) -> Sequence[Any]:
    """At most `most` of `items`, evenly spaced."""
    if most is None or len(items) <= most:
        return items
    return [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]


def samples(info: Any, device: str, dtype: torch.dtype, most: int | None = None) -> Sequence[Any]:
    """Seeded. Their tensors require gradients if the op has a backward for `dtype`."""
    if dtype not in info.supported_dtypes(device):
        return []
    torch.manual_seed(0)
    grad = info.supports_autograd and dtype.is_floating_point and dtype in info.supported_backward_dtypes(device)
    return spread(list(info.sample_inputs(device, dtype, requires_grad=grad)), most)


def apply(info: Any, sample: Any) -> Any:
    function: Callable[..., Any] = info.method_variant if info.name.startswith("_foreach") else info.op
    options = {name: value for name, value in sample.kwargs.items() if name not in ("disable_fastpath", "zero_size")}
    return function(sample.input, *sample.args, **options)


def opinfo_calls(
    names: Iterable[str], keys: Container[str], device: str, dtype: torch.dtype, most: int | None
) -> Iterator[AtenCall]:
    """The calls of `keys` that the named OpInfos' samples make, forward and backward."""
    for info in (info for name in names for info in all_opinfos().get(name, ())):
        for sample in samples(info, device, dtype, most):
            yield from collect(lambda: backward(apply(info, sample)), keys, may_fail=True)  # noqa: B023


def error_calls(names: Iterable[str], keys: Container[str], device: str) -> Iterator[AtenCall]:
    for info in (info for name in names for info in all_opinfos().get(name, ())):
        for error in info.error_inputs(device) if info.error_inputs_func else ():
            yield from collect(functools.partial(apply, info, error.sample_input), keys, may_fail=True)
