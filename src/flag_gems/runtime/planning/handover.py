"""For an op that a plan serves in most calls, and Python in the rest, such as `x[indices]` when an index is a mask.

The planner raises `HandOver`. Either replay then passes the call to a composed op that has the same arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import DECLARED, NAMESPACE, op, schema_for
from flag_gems.runtime.declines import Decline

_PREFIX = f"{NAMESPACE}::_composed_"  # as in replay.cpp


class HandOver(Decline):
    """The call goes to the function that `takes_over` declared for its key, and not to stock."""


def takes_over(*keys: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare what runs when a planner of the aten `keys` hands over: a function of the key and the real arguments."""

    def declare(fn: Callable[..., Any]) -> Callable[..., Any]:
        for key in keys:
            schema = str(torch_private.schema_of(schema_for(key).overload)).replace("aten::", _PREFIX, 1)
            options: dict[str, Any] = dict(family=DECLARED[key].family, composed=True, listed=False)
            op(schema, name=DECLARED[key].name, **options)(functools.partial(fn, key))
        return fn

    return declare


def hand_over(key: str, arguments: Sequence[Any]) -> Any:
    schema = schema_for(_PREFIX + key)
    args, kwargs = schema.unbind(arguments)
    return schema.overload(*args, **kwargs)
