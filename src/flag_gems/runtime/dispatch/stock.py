"""Hands a call from a Python override to the kernel that it replaced."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.declines import Decline, Invalid, Unsupported
from flag_gems.runtime.dispatch.reference import REFERENCES
from flag_gems.runtime.observe import record
from flag_gems.runtime.observe.counters import tally
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.schema import Role, Schema

OVERLAP = Invalid("operands overlap")
_GENERATED = re.compile(r"/Register\w+\.cpp:")  # PyTorch's own kernels, which are never unregistered


class _Thread(threading.local):
    depth = 0  # of stock kernels entered through us


thread = _Thread()


def refusal_message(key: str, decline: object, has_stock: bool) -> str:
    if is_own(key):
        return f"{key}: {decline}, and the policy is 'strict'" if has_stock else f"{key}: {decline}"
    why = "the policy is 'strict'" if has_stock else "PyTorch has none for this device either"
    return f"flag_gems has no kernel for this call of {key} ({decline}), and {why}"


def run_reference(key: str, reason: str, *args: Any) -> Any:
    """Run an own op's reference where autograd sees it, and count `reason` in `stats()`. The `strict` policy raises."""
    if ambient.policy == "strict":
        raise NotImplementedError(refusal_message(key, reason, has_stock=True))
    record.count(tally(key, reason))
    with torch.autocast(args[0].device.type, enabled=False):
        return REFERENCES[key](*args)


class Stock:
    """The kernel beneath one of our overrides."""

    def __init__(self, schema: Schema, dispatch_key: str) -> None:
        self.schema = schema
        self.dispatch_key = dispatch_key
        self.kernel: Any = None
        self._table = ""  # the op's registrations when `kernel` was captured
        self._keyset = torch_private.keyset(dispatch_key)
        self._tensors = [i for i, role in enumerate(schema.roles) if role is Role.TENSOR]

    def capture(self) -> None:
        """Call this before overriding."""
        # Each `get_kernel` leaks 58 bytes, so it is skipped for PyTorch's own kernel if the table is unchanged.
        # Another library's kernel may have been registered again from the same line, which the table does not show.
        table = torch_private.dispatch_table(self.schema.key)
        if table == self._table and _GENERATED.search(repr(self.kernel)):
            return
        self._table = table
        exists = torch_private.has_stock_kernel(self.schema.key, self.dispatch_key)
        self.kernel = torch.library.get_kernel(self.schema.overload, self.dispatch_key) if exists else None

    def take_over(self, arguments: Sequence[Any], decline: Decline) -> Any:
        """Count a declined call, and run it in stock or raise."""
        key = self.schema.key
        self.count(decline)
        # Beneath one of our own ops lies its reference, which is only for valid calls.
        if self.kernel is None or (is_own(key) and not isinstance(decline, Unsupported)):
            error = NotImplementedError if isinstance(decline, Unsupported) else RuntimeError
            raise error(refusal_message(key, decline, has_stock=False))
        thread.depth += 1
        try:
            return self.run(arguments)
        finally:
            thread.depth -= 1

    def run(self, arguments: Sequence[Any]) -> Any:
        args, kwargs = self.schema.unbind(arguments)
        call = functools.partial(self.kernel.call_boxed, self._keyset, *args, **kwargs)
        if any(type(arguments[i]) in (bool, int, float, complex) for i in self._tensors):
            return torch_private.with_numbers_as_tensors(call)
        return call()

    def count(self, decline: Decline) -> None:
        counted = tally(self.schema.key, str(decline))
        if ambient.policy == "strict" and isinstance(decline, Unsupported) and not thread.depth and self.kernel:
            raise NotImplementedError(refusal_message(self.schema.key, decline, has_stock=True))
        record.count(counted)
