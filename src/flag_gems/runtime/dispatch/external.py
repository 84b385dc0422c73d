"""Calls an external kernel, and hands the calls that it declines to the kernel that would have run without it.

`flag_gems.stats()` has a row for each, such as `mm [cutlass]`, with the calls that it took and those that it passed on.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import schema_for
from flag_gems.runtime.declines import Decline
from flag_gems.runtime.dispatch.registry import Implementation
from flag_gems.runtime.observe.counters import tally

Kernel = Callable[..., Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inside: set[str] = set()  # the keys whose external kernel is running


_thread = _Thread()


def needs_grad(arguments: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for each in arguments:
            if each.requires_grad if isinstance(each, torch.Tensor) else type(each) is list and needs_grad(each):
                return True
    return False


def slot_kernel(key: str, implementation: Implementation, fallback: Kernel | None) -> Kernel:
    row, fn = f"{key} [{implementation.name}]", implementation.fn
    taken = tally(row)

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            result = fn(*args, **kwargs)
        except Decline as decline:
            reason = str(decline)
        else:
            taken.python += 1
            return result
        tally(row, reason).python += 1
        if fallback is None:
            raise NotImplementedError(f"{row} declined the call ({reason}), and the op has no other kernel")
        return fallback(*args, **kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(run) if is_dynamo_compiling() else run)(*args, **kwargs)

    kernel.__name__ = implementation.name
    return kernel


def dispatcher_kernel(key: str, implementation: Implementation, fallback: Kernel | None) -> Kernel:
    """As `slot_kernel`, beneath autograd. The kernel may call its own op, which then goes straight to `fallback`."""
    schema, fn = schema_for(key), implementation.fn

    def beneath(*arguments: Any) -> Any:
        assert fallback is not None
        args, kwargs = schema.unbind(arguments)
        return fallback(*args, **kwargs)

    def without_autograd(*arguments: Any) -> Any:
        if needs_grad(arguments):
            with torch.no_grad():
                return fn(*arguments)
        return fn(*arguments)

    run = slot_kernel(key, Implementation(implementation.name, without_autograd), fallback and beneath)

    @torch_private.hidden_from_compiler
    def kernel(*args: Any, **kwargs: Any) -> Any:
        inside = _thread.inside
        if key in inside and fallback:
            return fallback(*args, **kwargs)
        try:
            inside.add(key)
            return run(*schema.bind(args, kwargs))
        finally:
            inside.discard(key)

    return kernel
